"""`for_transformers`, against each model's own loss on the texts one by one."""

import csv
import functools

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers

import tfpipe
from tests.support import shared
from tests.text.test_files import hub
from tfpipe import DataError, UsageError
from tfpipe.text import for_transformers
from tfpipe.torch import Loader

GPT2, T5 = "distilbert/distilgpt2", "google-t5/t5-small"
BERT, SMOL = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
PADDED, LEFT, PACKED = {"buckets": 2}, {"padding_side": "left", "buckets": 2}, {"pack": 48}
LAYOUTS = pytest.mark.parametrize("layout", [PADDED, LEFT, PACKED], ids=["right", "left", "packed"])
ATTENTION = pytest.mark.parametrize("attention", ["eager", "sdpa"])
TINY = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TWO_ROWS = {"global_batch_size": 2}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.2}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@functools.lru_cache(1)
def pretrained(kind, name, attention, **options):
    hub(name)
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{kind}")
    options |= {"attn_implementation": attention, "dtype": torch.float32}
    return auto.from_pretrained(name, **options), transformers.AutoTokenizer.from_pretrained(name)


def tiny(kind, family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY, initializer_range=0.2, **options)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()


@pytest.fixture(scope="module")
def texts():
    with open(shared("text/banking77/test.csv"), newline="") as file:
        return [row["text"] for row in csv.DictReader(file) if len(row["text"]) < 120][::300]


ROWS = [np.random.default_rng(n).integers(3, 99, 2 + n * 5 % 13).tolist() for n in range(9)]


def loss_of(model, data):
    """The mean over an epoch's labels, from the model's own loss."""
    loader = Loader(data)
    steps = [(model(**for_transformers(b, model)).loss, loader.count(b)) for b in loader]
    return float(sum(loss * count for loss, count in steps if count) / sum(n for _, n in steps))


def one_by_one(model, examples, counts=None):
    """`examples` are the model's own keywords for single texts."""
    losses = [model(**{k: torch.tensor([v]) for k, v in one.items()}).loss for one in examples]
    return pytest.approx(np.average(losses, weights=counts), abs=1e-4)


def as_language_model(model, rows):
    examples = [{"input_ids": row, "labels": row} for row in rows]
    return one_by_one(model, examples, [len(row) - 1 for row in rows])


@pytest.mark.thorough
@LAYOUTS
@ATTENTION
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_causal_models(name, attention, layout, texts):
    model, tokenizer = pretrained("CausalLM", name, attention)
    table = pa.table({"text": texts})
    data = tfpipe.from_text(table, tokenizer, next_token=True, global_batch_size=4, **layout)
    rows = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts).input_ids]
    assert loss_of(model, data) == as_language_model(model, rows)


@pytest.mark.thorough
@LAYOUTS
@ATTENTION
def test_chats_count_only_answers(attention, layout, texts):
    model, tokenizer = pretrained("CausalLM", SMOL, attention)
    chats, examples = [], []
    for question, answer in zip(texts[:4], ["Yes.", "No, never.", "Soon", "Call us."], strict=True):
        asked = [{"role": "system", "content": "Hi"}, {"role": "user", "content": question[:40]}]
        chats.append([*asked, {"role": "assistant", "content": answer}])
        ids = tokenizer.apply_chat_template(chats[-1]).input_ids
        start = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids)
        examples.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    layout = {"pack": 80} if layout is PACKED else layout
    table = pa.table({"messages": chats})
    data = tfpipe.from_text(table, tokenizer, messages="messages", global_batch_size=3, **layout)
    counts = [sum(label != -100 for label in one["labels"]) for one in examples]
    assert loss_of(model, data) == one_by_one(model, examples, counts)


@pytest.mark.thorough
@pytest.mark.parametrize("layout", [PADDED, LEFT], ids=["right", "left"])
@ATTENTION
def test_t5(attention, layout, texts):
    model, tokenizer = pretrained("Seq2SeqLM", T5, attention)
    sources = [f"summarize: {text}" for text in texts]
    targets = [" ".join(text.split()[: 2 + n]) for n, text in enumerate(texts)]
    table = pa.table({"text": sources, "short": targets})
    data = tfpipe.from_text(table, tokenizer, target="short", global_batch_size=4, **layout)
    examples = [dict(tokenizer(a, text_target=b)) for a, b in zip(sources, targets, strict=True)]
    counts = [len(one["labels"]) for one in examples]
    assert loss_of(model, data) == one_by_one(model, examples, counts)


@pytest.mark.thorough
@LAYOUTS
@ATTENTION
def test_bert_fills_masks(attention, layout, texts):
    model, tokenizer = pretrained("MaskedLM", BERT, attention)
    examples = []
    for ids in map(np.array, tokenizer(texts).input_ids):
        masked = np.arange(len(ids)) % 4 == 2
        inputs, labels = np.where(masked, tokenizer.mask_token_id, ids), np.where(masked, ids, -100)
        examples.append({"input_ids": inputs.tolist(), "labels": labels.tolist()})
    data = tfpipe.from_text(pa.Table.from_pylist(examples), global_batch_size=4, **layout)
    counts = [sum(label != -100 for label in one["labels"]) for one in examples]
    assert loss_of(model, data) == one_by_one(model, examples, counts)


@pytest.mark.thorough
@LAYOUTS
@ATTENTION
def test_bert_classifies_pairs(attention, layout, texts):
    model, tokenizer = pretrained("SequenceClassification", BERT, attention, num_labels=3)
    labels = [n % 3 for n in range(len(texts))]
    table = pa.table({"a": texts, "b": ["is it so"] * len(texts), "label": labels})
    data = tfpipe.from_text(table, tokenizer, text=["a", "b"], global_batch_size=4, **layout)
    inputs = [dict(tokenizer(text, "is it so")) for text in texts]
    examples = [one | {"labels": label} for one, label in zip(inputs, labels, strict=True)]
    assert loss_of(model, data) == one_by_one(model, examples)
    alone = [model(**tokenizer(text, "is it so", return_tensors="pt")).logits[0] for text in texts]
    np.testing.assert_allclose(tfpipe.predict(model, data), alone, atol=1e-4)


@LAYOUTS
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("mpt", {}),
        ("opt", {"word_embed_proj_dim": 32, "ffn_dim": 32}),
        ("gpt_neox", {"intermediate_size": 32}),
        ("mistral", {"sliding_window": 4, "num_key_value_heads": 1, "intermediate_size": 32}),
        ("gemma2", {"sliding_window": 4, "num_key_value_heads": 1, "intermediate_size": 32}),
    ],
)
def test_other_causal_models(family, options, layout):
    model = tiny("CausalLM", family, **options)
    data = tfpipe.from_sequences(ROWS, next_token=True, global_batch_size=4, **layout)
    assert loss_of(model, data) == as_language_model(model, ROWS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["bloom", "mamba", "bart"])
def test_a_model_that_mixes_packed_texts_is_refused(family, dtype):
    model = tiny("CausalLM", family, **(BART if family == "bart" else {})).to(dtype)
    packed = tfpipe.from_sequences(ROWS, next_token=True, global_batch_size=4, pack=48)
    with pytest.raises(UsageError, match=r"can't keep packed texts apart.*without pack="):
        loss_of(model, packed)
    if dtype == torch.float32 and family != "bart":
        padded = tfpipe.from_sequences(ROWS, next_token=True, global_batch_size=4, **LEFT)
        assert loss_of(model, padded) == as_language_model(model, ROWS)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_half_precision_packs_too(name, texts):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    build = functools.partial(tfpipe.from_text, pa.table({"text": texts[:4]}), name, end_id=None)
    padded, packed = (build(next_token=True, global_batch_size=2, **o) for o in (PADDED, PACKED))
    assert loss_of(model, packed) == pytest.approx(loss_of(model, padded), abs=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_robertas_positions_start_behind_its_padding(dtype):
    batch = next(tfpipe.from_sequences(ROWS, pack=48, global_batch_size=1).batches())
    model = tiny("MaskedLM", "roberta").to(dtype)
    assert for_transformers(batch, model)["position_ids"][0, :2].tolist() == [2, 3]


def test_a_model_that_does_not_shift_its_labels():
    model = tiny("CausalLM", "bart", **BART)
    data = tfpipe.from_sequences(ROWS, next_token=True, global_batch_size=4)
    examples = [{"input_ids": row[:-1], "labels": row[1:]} for row in ROWS]
    assert loss_of(model, data) == one_by_one(model, examples, [len(row) - 1 for row in ROWS])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_last_label_of_a_window_or_a_piece_counts(family, tmp_path):
    model = tiny("CausalLM", family, max_position_embeddings=8)
    ids = [token for row in ROWS for token in row][:29]
    np.save(tmp_path / "ids.npy", ids)
    pieces = [torch.tensor(ids[start : start + 9]) for start in range(0, 28, 8)]
    logits = torch.cat([model(input_ids=piece[None, :-1]).logits[0] for piece in pieces])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:])).item()
    windows = tfpipe.from_tokens(tmp_path / "ids.npy", 8, global_batch_size=3)
    split = tfpipe.from_sequences([ids], next_token=True, pack=8, global_batch_size=3)
    assert [loss_of(model, windows), loss_of(model, split)] == pytest.approx(
        [expected] * 2, abs=1e-4
    )


@LAYOUTS
@pytest.mark.parametrize("family", ["roberta", "distilbert", "llama"])
def test_a_label_for_each_token(family, layout):
    model = tiny("TokenClassification", family, num_labels=3)
    tags = [[token % 3 if token % 5 else -100 for token in row] for row in ROWS]
    data = tfpipe.from_sequences(ROWS, tags, global_batch_size=4, **layout)
    examples = [{"input_ids": a, "labels": b} for a, b in zip(ROWS, tags, strict=True)]
    counts = [sum(tag != -100 for tag in row) for row in tags]
    assert loss_of(model, data) == one_by_one(model, examples, counts)
    for row, logits in zip(ROWS, tfpipe.predict(model, data), strict=True):
        alone = model(input_ids=torch.tensor([row])).logits[0]
        np.testing.assert_allclose(logits[: len(row)], alone, atol=1e-4)


@LAYOUTS
@pytest.mark.parametrize("family", ["roberta", "gpt2"])
@pytest.mark.parametrize("kind", ["classes", "numbers", "flags"])
def test_a_label_for_each_text(kind, family, layout):
    ours = theirs = [n % 2 if kind == "classes" else n / 4 for n in range(9)]
    if kind == "flags":
        ours, theirs = [{"a"}, {"a", "b"}, {"b"}] * 3, [[1.0, 0.0], [1.0, 1.0], [0.0, 1.0]] * 3
    outputs = 1 if kind == "numbers" else 2
    model = tiny("SequenceClassification", family, num_labels=outputs, pad_token_id=1)
    data = tfpipe.from_sequences(ROWS, ours, global_batch_size=4, **layout)
    examples = [{"input_ids": a, "labels": b} for a, b in zip(ROWS, theirs, strict=True)]
    assert loss_of(model, data.without([2])) == one_by_one(model, examples[:2] + examples[3:])


@pytest.mark.parametrize("layout", [PADDED, PACKED], ids=["padded", "packed"])
@pytest.mark.parametrize("kind", ["CausalLM", "SequenceClassification"])
def test_a_rank_with_only_filler_has_no_gradient(kind, layout):
    model = tiny(kind, "gpt2", pad_token_id=1)
    labels = {"next_token": True} if kind == "CausalLM" else {"labels": [1]}
    loader = Loader(tfpipe.from_sequences(ROWS[1:2], global_batch_size=2, **labels, **layout))
    batch = {name: field[1:] for name, field in next(iter(loader)).items()}
    with torch.enable_grad():
        loss = loader.rescale(model(**for_transformers(batch, model)).loss, batch)
        loss.backward()
    assert loss == 0 and all((weight.grad == 0).all() for weight in model.parameters())


def test_prompts_that_are_padded_on_the_left_generate_as_alone():
    model = tiny("CausalLM", "gpt2", pad_token_id=0)
    data = tfpipe.from_sequences(ROWS[:3], padding_side="left", shuffle=False, global_batch_size=3)
    together = model.generate(**for_transformers(next(data.batches()), model), max_new_tokens=4)
    for row, generated in zip(ROWS, together, strict=False):
        alone = model.generate(torch.tensor([row]), max_new_tokens=4)
        assert generated[-4:].tolist() == alone[0, -4:].tolist()


def test_finding_out_leaves_the_model_the_batch_and_the_generator_alone():
    model = tiny("CausalLM", "gpt2").train()
    batch = next(iter(Loader(tfpipe.from_sequences(ROWS, next_token=True, pack=48, **TWO_ROWS))))
    before, state = {name: field.clone() for name, field in batch.items()}, torch.get_rng_state()
    for_transformers(batch, torch.compile(model))
    assert model.training and (torch.get_rng_state() == state).all()
    torch.testing.assert_close(batch, before)


@pytest.mark.parametrize(
    ("kind", "family", "options", "named"),
    [
        ("CausalLM", "gpt2", {"labels": [0, 1]}, "next_token=True"),
        ("CausalLM", "gpt2", {"labels": ROWS[1:3]}, "next_token=True"),
        ("CausalLM", "gpt2", {"targets": ROWS[:2]}, "answer= in place of target="),
        ("MaskedLM", "bert", {"next_token": True}, "would see"),
        ("MaskedLM", "bert", {"labels": [0, 1]}, "takes one for each token"),
        ("SequenceClassification", "bert", {"labels": ROWS[1:3]}, "takes one for each text"),
        ("Seq2SeqLM", "t5", {"next_token": True}, "with target="),
        ("Seq2SeqLM", "t5", {"pack": 48}, "can't keep packed"),
    ],
)
def test_labels_of_another_kind_are_refused(kind, family, options, named):
    with pytest.raises(UsageError, match=named):
        loss_of(tiny(kind, family), tfpipe.from_sequences(ROWS[1:3], **options, **TWO_ROWS))


def test_other_mistakes_are_named():
    model = tiny("CausalLM", "gpt2", max_position_embeddings=8)
    data = tfpipe.from_sequences(ROWS[1:3], next_token=True, **TWO_ROWS)
    batch = next(data.batches())
    with pytest.raises(UsageError, match=r"12 tokens.*at most 8.*max_length"):
        for_transformers(batch, model)
    with pytest.raises(UsageError, match="no weights but 0 and 1"):
        for_transformers(batch | {"sample_weight": batch["sample_weight"] / 2}, model)
    with pytest.raises(UsageError, match="Leave supervised"):
        for_transformers(next(data.supervised("token_ids", "label").batches()), model)
    with pytest.raises(UsageError, match="model of the transformers package"):
        for_transformers(batch, torch.nn.Linear(1, 1))


def test_predict_knows_a_models_class_names():
    model = tiny("SequenceClassification", "bert", id2label={0: "POSITIVE", 1: "NEGATIVE"})
    build = functools.partial(tfpipe.from_sequences, ROWS[:2], ["negative", "positive"], **TWO_ROWS)
    assert tfpipe.predict(model, build(classes=["positive", "negative"])).shape == (2, 2)
    with pytest.raises(UsageError, match="Class 0 was 'positive', and is 'negative'"):
        tfpipe.predict(model, build())


@pytest.mark.parametrize("given", ["name", "object", "folder", "file"])
def test_no_text_is_longer_than_the_tokenizers_model_takes(given, tmp_path):
    name = "google-bert/bert-base-multilingual-cased"
    hub(name)
    loaded = transformers.AutoTokenizer.from_pretrained(name)
    loaded.save_pretrained(tmp_path)
    ways = {"name": name, "object": loaded, "folder": tmp_path, "file": tmp_path / "tokenizer.json"}
    table = pa.table({"text": ["good " * 600, "good " * 510], "other": ["bad", "bad " * 511]})
    build = functools.partial(tfpipe.from_text, table, ways[given], **TWO_ROWS)
    for options in ({}, {"pack": 1024}, {"next_token": True}):
        with pytest.raises(DataError, match=r"^1 texts are longer than the 512 .* max_length=512"):
            build(**options)
    with pytest.raises(DataError, match="max_target_length=512"):
        build(target="other", max_length=512)
    assert build(max_length=512).lengths.tolist() == [512, 512]
    assert build(max_length=602).lengths.tolist() == [602, 512]
    assert build(next_token=True, pack=512).shapes == [(2, 512)]
