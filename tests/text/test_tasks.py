"""Targets, answers and labels, against Hugging Face's own tokenizer calls."""

import csv
import functools
import json

import datasets
import keras
import numpy as np
import pytest
import transformers

import tfpipe
from tests.support import PYTHON, ROOT, batches, require, run, shared
from tests.text.test_files import hub
from tfpipe import DataError, UsageError
from tfpipe.text.length_buckets import PairPlan

T5, CASED, GPT2 = "google-t5/t5-small", "google-bert/bert-base-cased", "openai-community/gpt2"


def reference(name, **options):
    hub(name)
    return transformers.AutoTokenizer.from_pretrained(name, **options)


@functools.lru_cache(1)
def in_source_order(data):
    fields = next(data.batches()).keys() - {"index", "valid"}
    return tfpipe.predict(lambda batch: batch, data, x=list(fields))


def each(data, field, mask="padding_mask"):
    """Each example's values without padding. -100 stands for a label of weight 0."""
    found = in_source_order(data)
    values = found[field]
    if field == "label":
        values = np.where(found["sample_weight"] > 0, values, -100)
    return [row[real].tolist() for row, real in zip(values, found[mask], strict=True)]


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def news():
    with open(shared("text/ag_news/test.csv"), newline="") as file:
        return [{"body": body, "title": title} for _, title, body in csv.reader(file)]


@pytest.mark.thorough
@pytest.mark.parametrize("by_name", [True, False])
def test_t5s_targets(news, tmp_path, by_name):
    tokenizer = reference(T5)
    data = tfpipe.from_text(
        json_lines(tmp_path / "t.jsonl", news),
        T5 if by_name else tokenizer,
        text="body",
        target="title",
        max_length=90,
        max_target_length=20,
        global_batch_size=32,
    )
    sources = tokenizer([row["body"] for row in news], truncation=True, max_length=90)
    targets = tokenizer(text_target=[row["title"] for row in news], truncation=True, max_length=20)
    assert each(data, "token_ids") == sources.input_ids
    assert each(data, "label", "decoder_padding_mask") == targets.input_ids
    shifted = [[0, *ids[:-1]] for ids in targets.input_ids]
    assert each(data, "decoder_token_ids", "decoder_padding_mask") == shifted
    long = [len(tokenizer(r["body"])[0]) > 90 or len(tokenizer(r["title"])[0]) > 20 for r in news]
    assert data.truncated == sum(long) > 0
    assert len(data.shapes) <= 16 and data.padding_share < 0.14


def test_a_tokenizer_that_marks_its_targets(tmp_path):
    class Marking(type(reference(T5))):
        def _switch_to_target_mode(self):
            self.backend_tokenizer.post_processor = marked

        def _switch_to_input_mode(self):
            self.backend_tokenizer.post_processor = plain

    tokenizer = Marking.from_pretrained(T5)
    plain, marked = (reference(name).backend_tokenizer.post_processor for name in (T5, CASED))
    path = json_lines(tmp_path / "t.jsonl", [{"translation": {"en": "Good day", "de": "Tag"}}])
    columns = {"text": "translation.en", "target": "translation.de"}
    data = tfpipe.from_text(path, tokenizer, **columns, global_batch_size=1)
    expected = tokenizer("Good day", text_target="Tag")
    assert each(data, "token_ids") == [expected.input_ids]
    assert each(data, "label", "decoder_padding_mask") == [expected.labels]
    assert expected.labels[0] == 101


@pytest.mark.parametrize("seed", range(90))
def test_any_plan_for_two_lengths(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(0, 40, size=(random.integers(9, 300), 2)) ** 2 // 20
    rows, multiple, most = random.integers(1, [9, 9, 6]).tolist()
    buckets = [most, (8, 20), None][seed % 3]
    budget, remainder = 200 * rows if buckets and seed % 2 else None, ["pad", "drop"][seed % 5 < 1]
    order = len(sizes), rows, seed, seed % 7 > 0, remainder
    plan = PairPlan(*order, buckets, 0.1, multiple, budget, *sizes.T)
    for epoch in range(2):
        layout = plan.layout(epoch)
        steps, real = np.diff(layout.bounds), layout.index[layout.valid]
        assert len(steps) == plan.steps_per_epoch and not (steps % rows).any()
        assert (
            len(set(real)) == len(real) == len(sizes) - (remainder == "drop") * (len(sizes) % rows)
        )
        assert layout.valid[: layout.bounds[-2] + 1].all()
        assert (sizes[layout.index] <= np.repeat(layout.widths, steps, axis=0)).all()
        assert layout.widths.min() > 0 and not (layout.widths % multiple).any()
        assert not budget or (steps * layout.widths.sum(axis=1)).max() <= budget
        assert buckets != most or len(np.unique(layout.widths, axis=0)) <= most + (not plan.shuffle)


def test_a_decoder_trains_on_its_targets():
    rows = [[1 + n % 4] * (1 + n % 5) for n in range(40)]
    targets = [[1, 2, 3][: 1 + n % 3] for n in range(40)]
    data = tfpipe.from_sequences(rows, targets=targets, global_batch_size=4, max_tokens=64)
    model = keras.Sequential([keras.layers.Embedding(4, 4), keras.layers.Softmax()])
    model.compile(keras.optimizers.Adam(0.3), "sparse_categorical_crossentropy")
    tfpipe.fit(
        model, data := data.supervised("decoder_token_ids", "label"), epochs=2, verbose=False
    )
    found = tfpipe.predict(model, data).argmax(-1)
    assert [found[n, : len(target)].tolist() for n, target in enumerate(targets)] == targets


@pytest.mark.thorough
@pytest.mark.parametrize("pack", [None, 256])
def test_the_loss_is_on_the_answer_alone(news, tmp_path, pack):
    tokenizer, rows = reference(GPT2), news[:200]
    path = json_lines(tmp_path / "t.jsonl", rows)
    options = {"text": "title", "global_batch_size": 4, "pack": pack}
    data = tfpipe.from_text(path, GPT2, answer="body", **options)
    prompts = tokenizer([row["title"] for row in rows]).input_ids
    answers = [[*tokenizer(row["body"]).input_ids, tokenizer.eos_token_id] for row in rows]
    pairs = list(zip(prompts, answers, strict=True))
    fields = ["token_ids", "label", "sample_weight"]
    found = tfpipe.predict(lambda batch: batch, data, x=fields)
    for (prompt, answer), ids, label, weight in zip(pairs, *map(found.get, fields), strict=True):
        assert ids[: len(prompt + answer)].tolist() == prompt + answer
        assert label[weight > 0].tolist() == answer and weight.argmax() == len(prompt) - 1

    data = tfpipe.from_text(path, tokenizer, next_token=True, **options)
    found = tfpipe.predict(lambda batch: batch, data, x=fields)
    labels = [
        a[b > 0].tolist() for a, b in zip(found["label"], found["sample_weight"], strict=True)
    ]
    assert labels == [[*prompt[1:], tokenizer.eos_token_id] for prompt in prompts]


def test_a_cut_answer_has_no_end_and_a_lost_one_is_reported(tmp_path, capsys):
    rows = [{"prompt": "ab", "reply": "cdef"}, {"prompt": "abcde", "reply": "f"}]
    path = json_lines(tmp_path / "t.jsonl", rows)
    data = tfpipe.from_text(
        path, str.encode, answer="reply", end_id=1, max_length=4, global_batch_size=2
    )
    assert each(data, "label") == [[-100, *b"cd", -100], [-100] * 4] and data.truncated == 2
    assert "1 prompts leave no room" in capsys.readouterr().err
    same = tfpipe.from_sequences([b"ab"], answers=[b"cd"], global_batch_size=1)
    assert each(same, "label") == each(data, "label")[:1]


@pytest.mark.thorough
@pytest.mark.parametrize("name", [CASED, T5, "FacebookAI/roberta-base"])
@pytest.mark.parametrize("most", [None, 24])
def test_word_labels(news, tmp_path, name, most):
    tokenizer = reference(name, **({"add_prefix_space": True} if "roberta" in name else {}))
    sentences = [[*row["body"].split()[:30], "Zürich", "你好", '"', "#"] for row in news[:300]]
    tags = [["B" if word.istitle() else "IO"[len(word) % 2] for word in s] for s in sentences]
    for number, part in enumerate((slice(1), slice(1, None))):
        blocks = ["-DOCSTART- -X- O\n"] + [
            "".join(f"{word} _ {tag}\n" for word, tag in zip(*own, strict=True))
            for own in zip(sentences[part], tags[part], strict=True)
        ]
        (tmp_path / f"{number}.conll").write_text("\n".join(blocks))
    data = tfpipe.from_text(tmp_path / "*.conll", name, max_length=most, global_batch_size=8)
    encoded = tokenizer(sentences, is_split_into_words=True, truncation=bool(most), max_length=most)
    words = [[-1 if w is None else w for w in encoded.word_ids(n)] for n in range(300)]
    assert each(data, "token_ids") == encoded.input_ids
    assert each(data, "word_ids") == words
    assert each(data, "label") == [
        [
            data.classes.index(own[word]) if word not in (-1, before) else -100
            for before, word in zip([-1, *row], row, strict=False)
        ]
        for row, own in zip(words, tags, strict=True)
    ]


@pytest.mark.system
def test_tokenizers_1_gives_the_same_tokens(news, tmp_path):
    require(
        (folder := ROOT / ".venv/tokenizers-1").exists(), "tokenizers 1, as .ci/run installs it"
    )
    path = json_lines(tmp_path / "t.jsonl", [r | {"words": r["body"].split()} for r in news[:200]])
    code = f"""
import tfpipe, tokenizers
print(tokenizers.__version__)
for name in {[T5, CASED, GPT2]}:
    for task in ({{"target": "title"}}, {{"answer": "title"}}, {{"text": "words"}}):
        options = {{"text": "body", "max_length": 60, "global_batch_size": 4}} | task
        data = tfpipe.from_text("{path}", name, **options)
        print("found", data.fingerprint, data.unknown_share, data.truncated)
"""
    new, usual = (run([PYTHON, "-c", code], env=env) for env in ({"PYTHONPATH": str(folder)}, {}))
    assert new.startswith("1.") and new.count("found") == 9
    assert new.splitlines()[1:] == usual.splitlines()[1:]


def test_a_tables_classes_keep_their_numbers():
    tags = datasets.List(datasets.ClassLabel(names=["O", "PER", "LOC"]))
    features = datasets.Features(
        {"tokens": datasets.List(datasets.Value("string")), "ner_tags": tags}
    )
    table = datasets.Dataset.from_dict({"tokens": [["ab", "c"]], "ner_tags": [[2, 0]]}, features)
    data = tfpipe.from_text(table, str.encode, pack=4, global_batch_size=1)
    assert data.classes == ("O", "PER", "LOC")
    (batch,) = data.batches()
    assert batch["label"].tolist() == [[2, 0, 0, 0]]
    assert batch["sample_weight"].tolist() == [[1, 0, 1, 0]]


def test_several_labels(tmp_path):
    (tmp_path / "cells.csv").write_text("text,label\nx,b|a\ny,\nz,c\n")
    (tmp_path / "flags.csv").write_text("text,a,b,c\nx,1,1,0\ny,0,0,0\nz,0,0,1\n")
    json_lines(
        tmp_path / "0.jsonl", [{"text": "x", "label": ["b", "a"]}, {"text": "y", "label": []}]
    )
    json_lines(tmp_path / "1.jsonl", [{"text": "z", "label": "c"}])
    options = {"global_batch_size": 3, "shuffle": False}
    for data in (
        tfpipe.from_text(tmp_path / "cells.csv", str.encode, label_separator="|", **options),
        tfpipe.from_text(tmp_path / "flags.csv", str.encode, label=["a", "b", "c"], **options),
        tfpipe.from_text(tmp_path / "*.jsonl", str.encode, **options),
        tfpipe.from_sequences([[1, 2], [], [3]], [{"b", "a"}, set(), {"c"}], **options),
    ):
        assert data.classes == ("a", "b", "c")
        flags = [[1, 1, 0], [0, 0, 0], [0, 0, 1]]
        assert next(data.batches())["label"].tolist() == data.columns["label"].tolist() == flags


@pytest.mark.parametrize(
    ("lists", "label"),
    [
        ([[0, 1, 0], [1, 1, 0]], None),
        ([[0.0, 1.0], [1.0, 0.0]], None),
        ([[0.2, 0.8], [0.5, -1]], None),
        ([[0.0, 2.0], [1.0, 2.0]], None),
        ([[1], [0, 1]], [[0, 1], [1, 1]]),
    ],
)
def test_lists_of_numbers_are_vectors_or_classes(tmp_path, lists, label):
    path = json_lines(tmp_path / "t.jsonl", [{"text": "x", "labels": own} for own in lists])
    data = tfpipe.from_text(path, str.encode, global_batch_size=2)
    np.testing.assert_allclose(data.columns["label"], label or lists)


def test_minus_one_among_classes(tmp_path):
    (path := tmp_path / "t.csv").write_text("text,label\na,0\nb,1\nc,-1\nd,2\ne,-1.0\nf,\n")
    options = {"global_batch_size": 2}
    with pytest.raises(DataError, match=r"line 7 has no label.*ignore_labels=\[''\]"):
        tfpipe.from_text(path, str.encode, **options)
    path.write_text(path.read_text()[:-3])
    with pytest.raises(DataError, match=r"t.csv, line 4: the label is -1.*ignore_labels=\[-1\]"):
        tfpipe.from_text(path, str.encode, **options)
    with pytest.raises(DataError, match=r"line 4: .*not in `classes`.*ignore_labels=\[-1\]"):
        tfpipe.from_text(path, str.encode, classes=range(3), **options)
    data = tfpipe.from_text(path, str.encode, ignore_labels=[-1], **options)
    assert data.index.tolist() == [0, 1, 3] and data.classes == (0, 1, 2)
    assert tfpipe.predict(lambda x: x, data, x="label").tolist() == [0, 1, 2]
    kept = tfpipe.from_text(path, str.encode, ignore_labels=[], **options)
    assert kept.columns["label"].tolist() == [0, 1, -1, 2, -1]


@pytest.mark.parametrize("mark", [-1, -100, -999])
def test_other_marks_and_their_remedy(mark):
    options = {"global_batch_size": 1}
    with pytest.raises(DataError, match=rf"Label 3 is {mark}.*ignore_labels=\[{mark}\]"):
        tfpipe.from_sequences([[1]] * 4, [0, 1, 2, mark], **options)
    data = tfpipe.from_sequences([[1] * 4], [[0, 1, 2, mark]], ignore_labels=[mark], **options)
    assert each(data, "label") == [[0, 1, 2, -100]]


@pytest.mark.parametrize("labels", [[-1, 1], [-2, -1, 0, 1, 2], [-1, -1], [-5, 10, 70]])
def test_negative_numbers_that_are_labels_stay(labels):
    data = tfpipe.from_sequences([[1]] * len(labels), labels, global_batch_size=1)
    assert data.columns["label"].tolist() == labels


def test_unknown_tokens_are_counted(tmp_path, capsys):
    texts = ["A plain sentence.", "患者は発熱を訴えた 😷", "ᚠᚢᚦ runes"]
    (tmp_path / "t.txt").write_text("\n".join(texts))
    for name in (CASED, T5):
        tokenizer = reference(name)
        ids = np.concatenate(tokenizer(texts).input_ids)
        data = tfpipe.from_text(tmp_path / "t.txt", name, global_batch_size=1)
        assert data.unknown_share == pytest.approx(np.mean(ids == tokenizer.unk_token_id))
        assert "unknown to the tokenizer" in capsys.readouterr().err
        assert tfpipe.concat([data.select([0])] * 2).unknown_share == 0
    assert tfpipe.from_text(tmp_path / "t.txt", GPT2, global_batch_size=1).unknown_share is None
    tfpipe.from_text(shared("text/banking77/test.csv"), CASED, global_batch_size=1)
    assert "unknown" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"targets": [[1]]}, DataError, "Sequence 1 or its target is missing"),
        ({"answers": [[1], "a"]}, DataError, "Sequence 1 or its answer"),
        ({"targets": 5}, UsageError, "lists of token ids"),
        ({"targets": [[1], [2]], "next_token": True}, UsageError, "only one of"),
        ({"labels": [0, 1], "answers": [[1], [2]]}, UsageError, "only one of"),
        ({"max_target_length": 3}, UsageError, "is for targets"),
        ({"labels": [0, 1], "ignore_labels": -1}, UsageError, "is a list"),
        ({"labels": [0, 0], "ignore_labels": [0]}, DataError, "leaves no text"),
        ({"labels": [{"a"}, "b"]}, DataError, "Label 1 is 'b'"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        batches(tfpipe.from_sequences([[1], [2]], global_batch_size=1, **options).epoch(0))
