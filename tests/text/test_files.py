import csv
import functools
import gzip
import json

import numpy as np
import pytest
import tokenizers
from PIL import Image

import tfpipe
from tests.support import (
    PYTHON,
    ROOT,
    batches,
    cached,
    mpirun,
    require,
    require_ranks,
    run,
    shared,
)
from tfpipe import DataError

BERT = "google-bert/bert-base-multilingual-cased"
TEXTS = ['say "hi", then\ngo; now', "NA", "null", "你好", ""]
NAMES = ["b", "none", "b", "a", "a"]


@functools.cache
def hub(name):
    try:
        return tokenizers.Tokenizer.from_pretrained(name)
    except OSError as error:
        require(False, f"the tokenizer {name}: {error}")


def encoder(tokenizer):
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def rows(data, field="token_ids"):
    found = {}
    for batch in batches(data.epoch(0)):
        for at, index in enumerate(batch["index"]):
            value = batch[field][at]
            found[index] = (value[batch["padding_mask"][at]] if value.ndim else value).tolist()
    return [found[index] for index in range(data.num_examples)]


def read(path, **options):
    data = tfpipe.from_text(path, str.encode, global_batch_size=2, **options)
    labels = [data.classes[n] for n in rows(data, "label")] if data.classes else None
    return [bytes(row).decode() for row in rows(data)], labels


@pytest.mark.parametrize(
    ("separator", "above", "options"),
    [
        (",", [["text", "label"]], {}),
        (";", [["Texts, second export"], [], ["Sentence", "CATEGORY", "", ""]], {}),
        ("\t", [["Frage", "Art"]], {"text": "frage", "label": "Art"}),
        (",", [["Frage", "Art"]], {"text": 0, "label": 1, "header": True}),
        (",", [], {"text": 0, "label": 1, "header": False}),
    ],
)
def test_tables(tmp_path, separator, above, options):
    with open(tmp_path / "t.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(
            [*above, *zip(TEXTS, NAMES, strict=True), []]
        )
    assert read(tmp_path / "t.csv", **options) == (TEXTS, NAMES)


def test_json_lines_and_plain_lines(tmp_path):
    lines = [
        json.dumps({"id": 1, "text": t, "label": n}) for t, n in zip(TEXTS, NAMES, strict=True)
    ]
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress("\r\n\n".join(lines).encode()))
    assert read(tmp_path / "t.jsonl.gz") == (TEXTS, NAMES)
    (tmp_path / "t.txt").write_bytes('text\r\n\n"a, b\u2028c\n'.encode())
    assert read(tmp_path / "t.txt") == (["text", '"a, b\u2028c'], None)


def test_numbers_as_labels(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\na,3\nb,1.0\n")
    assert read(tmp_path / "t.csv")[1] == [3, 1]
    (tmp_path / "t.csv").write_text("text,label\na,3\nb,-0.5\n")
    assert rows(tfpipe.from_text(tmp_path / "t.csv", str.encode, global_batch_size=1), "label") == [
        3,
        -0.5,
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "Frage,Art\nx,y\n", "no header with text.*line 1"),
        ("t.csv", "text,label\nx,a\ny,\n", "line 3 has no label"),
        (
            "t.csv",
            "text,label\nx,1\ny,2\nz,NA\n",
            "line 4: the label is 'NA', which may mean no label",
        ),
        ("t.csv", "text;label\nx;0,5\n", "Write decimals with a point"),
        ("t.csv", "text,label\nx,a\nx, y,a\nx,a\n", "line 3 has 3 cells"),
        ("t.csv", "text,label\n", "no texts"),
        ("t.csv", "label\na\n", "which column"),
        ("t.csv", "text,label\nx,good\ny,Good\n", "line 3: the label is 'Good', and an earlier"),
        ("t.jsonl", '{"text": "a"}\n{"text": null}\n', "line 2 must be"),
        ("t.jsonl", '{"text": "a"}\n{"txt": "b"}\n', "line 2 has no 'text'"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=message):
        read(tmp_path / name)


def test_tokenizing_happens_once_and_is_never_stale(tmp_path):
    calls = []

    def load(key):
        options = {"global_batch_size": 1, "cache_dir": tmp_path / "c", "tokenizer_key": key}
        return rows(
            tfpipe.from_text(tmp_path / "t.txt", lambda t: calls.append(t) or [len(t)], **options)
        )

    (tmp_path / "t.txt").write_text("abc")
    assert load("1") == load("1") == [[3]] and len(calls) == 1
    assert load("2") == load(None) == load(None) and len(calls) == 4
    for path in cached(tmp_path / "c"):
        path.write_bytes(path.read_bytes()[3:])
    assert load("1") == [[3]]
    (tmp_path / "t.txt").write_text("a\nb")
    assert load("1") == [[1], [1]]


def test_banking77_is_the_tokenizers_ids_in_few_shapes():
    path = shared("text/banking77/train.csv")
    with open(path, newline="") as file:
        expected = list(csv.DictReader(file))
    reference = encoder(hub(BERT)).encode_batch([row["text"] for row in expected])
    data = tfpipe.from_text(path, BERT, global_batch_size=32)
    assert rows(data) == [encoding.ids for encoding in reference]
    assert [data.classes[n] for n in rows(data, "label")] == [row["category"] for row in expected]
    assert data.padding_share <= 0.055 and len(data.shapes) <= 16


def test_pairs_are_cut_before_their_last_token(tmp_path):
    (tmp_path / "t.tsv").write_text("a\tb\none two\tthree\n" + "word " * 30 + "\tend\n")
    data = tfpipe.from_text(
        tmp_path / "t.tsv", hub(BERT), text=["a", "b"], max_length=9, global_batch_size=2
    )
    assert rows(data, "segment_ids") == [[0, 0, 0, 0, 1, 1], [0] * 7 + [1, 1]]
    assert data.truncated == 1 and [row[-1] for row in rows(data)] == [102, 102]


def test_robertas_zero_is_a_token(tmp_path):
    settings = json.loads(hub("FacebookAI/roberta-base").to_str())
    settings["truncation"] = {"max_length": 3, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    (tmp_path / "t.txt").write_text("one\none two three\n")
    data = tfpipe.from_text(tmp_path / "t.txt", tmp_path, global_batch_size=2, shuffle=False)
    (batch,) = batches(data.epoch(0))
    assert batch["token_ids"][0, [0, 2, 3, 4]].tolist() == [0, 2, 1, 1]
    assert batch["padding_mask"].tolist() == [[1, 1, 1, 0, 0], [1] * 5]


def test_inspect(cli, tmp_path):
    hub(BERT)
    options = ["--text", 1, 2, "--label", 0, "--no-header", "--out", tmp_path / "h.png"]
    assert "7,600 texts" in cli(
        "inspect", shared("text/ag_news/test.csv"), "--tokenizer", BERT, *options
    )
    assert Image.open(tmp_path / "h.png").width > 500


@pytest.mark.ranks
@pytest.mark.parametrize("options", [[], ["--pack"]], ids=["bucketed", "packed"])
def test_a_transformer_on_two_ranks(tmp_path, options):
    require_ranks("horovod")
    hub(BERT)
    folder = shared("text/banking77")
    script = [PYTHON, ROOT / "scripts/train_text.py", "--out", tmp_path, "--epochs", 1, *options]
    run([*mpirun(2), *script, "--train", folder / "train.csv", "--test", folder / "test.csv"])
    with open(tmp_path / "predictions.csv") as ours, open(folder / "test.csv", newline="") as truth:
        pairs = zip(csv.DictReader(ours), csv.DictReader(truth), strict=True)
        assert np.mean([a["prediction"] == b["category"] for a, b in pairs]) > 0.4


def test_zstandard_files_also_joined_and_cut(tmp_path):
    import pyarrow as pa

    lines = [b'{"text": "%d"}\n' % n * 500 for n in (1, 22)]
    packed = b"".join(pa.compress(part, "zstd", True) for part in lines)
    path = tmp_path / "t.jsonl.ZST"
    path.write_bytes(packed)
    assert tfpipe.from_text(path, str.encode, global_batch_size=2).lengths.sum() == 1500
    for damaged in (packed[:-5], b"plain text\n"):
        path.write_bytes(damaged)
        with pytest.raises(tfpipe.DataError, match=r"Can't read .*ZST"):
            tfpipe.from_text(path, str.encode, global_batch_size=2)


def test_one_large_file_shows_its_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tfpipe.console._LOG_EVERY", -1)
    (tmp_path / "t.txt").write_text("a\n" * 600)
    tfpipe.from_text(tmp_path / "t.txt", str.encode, global_batch_size=2)
    assert capsys.readouterr().err.splitlines() == [
        f"Tokenizing: {n} texts" for n in (256, 512, 600)
    ]
