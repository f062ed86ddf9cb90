import gzip
import json
import os
import zipfile

import datasets
import numpy as np
import pandas
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tfpipe import DataError, UsageError
from tfpipe.text import arrow, inputs
from tfpipe.text.items import ReadOptions


def resolve(given, **options):
    return inputs.resolve(given, ReadOptions(**options))


def items(given, **options):
    return [item for one in resolve(given, **options) for item in one.items()]


def read(given, **options):
    return [(item.text, item.label) for item in items(given, **options)]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


def write_json(table, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))


WRITERS = {
    "t.parquet": pq.write_table,
    "t.feather": pyarrow.feather.write_feather,
    "t.arrow": write_stream,
    "t.jsonl": write_json,
}


@pytest.fixture(params=[*WRITERS, "table", "dataset", "folder"])
def stored(request, tmp_path):
    def store(**columns):
        table, path = pa.table(columns), tmp_path / request.param
        if request.param in ("table", "dataset"):
            return table if request.param == "table" else datasets.Dataset(table)
        if request.param == "folder":
            datasets.Dataset(table).save_to_disk(path, num_shards=len(table))
        else:
            WRITERS[request.param](table, path)
        return path

    return store


def test_texts_labels_and_other_columns(stored):
    given = stored(id=[7, 8], Sentence=["a\nb", ""], label=[" x ", None], ok=[True, False])
    assert read(given) == [("a\nb", "x"), ("", "")]
    assert read(given, text=(1, "sentence"), label="ok") == [(("a\nb",) * 2, "1"), (("", ""), "0")]
    np.testing.assert_equal(inputs.other_columns(resolve(given)), {"id": [7, 8], "ok": [1, 0]})
    assert read(stored(text=["a", "b"], label=[0.5, np.nan])) == [("a", "0.5"), ("b", "")]


def test_several_labels(stored):
    given = stored(text=["s", "t"], labels=[[1, 2], []], cut=["a| b", ""], x=[1, 0], y=[True] * 2)
    assert read(given) == [("s", ["1", "2"]), ("t", [])]
    assert read(given, label="cut", label_separator="|") == [("s", ["a", "b"]), ("t", [])]
    assert read(given, label=["y", "x"]) == [("s", ["y", "x"]), ("t", ["y"])]
    assert resolve(given, label=["y", "x"])[0].classes() == ["y", "x"]
    assert resolve(given)[0].classes() is None
    with pytest.raises(DataError, match=r"(row|line) 1 must be .*0 or 1 in column cut"):
        read(given, label=["x", "cut"])


def test_words(stored):
    given = stored(tokens=[["a", "b"]], pos_tags=[["N"]], ner_tags=[["O", "B"]])
    assert read(given) == [(["a", "b"], ["O", "B"])]
    with pytest.raises(DataError, match="1 has 2 words and 1 labels"):
        read(given, label="pos_tags")


def test_outputs(stored):
    given = stored(source=["a"], target=["b"], label=[1], translation=[{"en": "c", "de": "d"}])
    assert [item[1:3] + item[4:] for item in items(given, output="target")] == [("a", None, "b")]
    assert read(given, output="target", label=True) == [("a", "1")]
    (item,) = items(given, text="translation.en", output="translation.de")
    assert (item.text, item.output) == ("c", "d")
    assert read(stored(**{"a": [{"b": "inner"}], "a.b": ["own"]}), text="a.b") == [("own", None)]


@pytest.mark.parametrize("bad", [None, 5])
@pytest.mark.parametrize("options", [{"text": "bad"}, {"output": "bad"}])
def test_a_text_must_be_a_string(stored, bad, options):
    with pytest.raises(DataError, match=r"(row|line) 1 must be .*a string in column bad"):
        read(stored(text=["a"], bad=[bad]), **options)


def test_a_tables_flags_and_outputs(tmp_path):
    (path := tmp_path / "t.csv").write_text("prompt,answer,x,y\nq,a,1.0,TRUE\nr,,0,0\n")
    assert [(i.line, i.output) for i in items(path, output="answer")] == [(2, "a"), (3, "")]
    options = {"text": "prompt", "label": [3, "x"]}
    assert read(path, **options) == [("q", ["y", "x"]), ("r", [])]
    assert resolve(path, **options)[0].classes() == ["y", "x"]
    assert read(path, text="prompt", label="answer") == [("q", "a"), ("r", "")]
    with zipfile.ZipFile(tmp_path / "t.csv.zip", "w") as archive:
        archive.writestr("t.csv", "text,label\na,b\n")
    assert read(tmp_path / "t.csv.zip") == [("a", "b")]


def test_pasted_and_exported_files(tmp_path):
    (tmp_path / "t.tsv").write_text("```tsv\ntext\tlabel\na\tx\nb\ty\n```\n")
    assert read(tmp_path / "t.tsv") == [("a", "x"), ("b", "y")]
    pandas.DataFrame({"text": ["a"]}).to_json(tmp_path / "t.json", orient="records")
    with pytest.raises(DataError, match=r"line 1 .*JSON array"):
        read(tmp_path / "t.json")


def test_class_names(tmp_path):
    names = datasets.ClassLabel(names=["no", "yes"])
    data = datasets.Dataset.from_dict(
        {"text": ["a", "b"], "label": [1, -1], "tokens": [["a"], []], "ner_tags": [[0], []]}
    )
    data = data.cast_column("label", names).cast_column("ner_tags", datasets.Sequence(names))
    data.to_parquet(tmp_path / "t.parquet")
    data.save_to_disk(tmp_path / "saved")
    for given in (data, tmp_path / "t.parquet", tmp_path / "saved"):
        assert read(given) == [("a", "yes"), ("b", "-1")]
        assert read(given, text="tokens") == [(["a"], ["no"]), ([], [])]
        for text in ("text", "tokens"):
            assert resolve(given, text=text)[0].classes() == ["no", "yes"]
        assert resolve(given, label=False)[0].classes() is None


def test_a_datasets_own_order_in_parts(monkeypatch):
    monkeypatch.setattr(arrow, "ROWS_PER_INPUT", 1500)
    data = datasets.Dataset.from_dict({"text": list(map(str, range(5000)))})
    data = data.shuffle(seed=1).select(range(4000)).filter(lambda row: row["text"][-1] != "0")
    assert [item[:2] for item in items(data)] == list(enumerate(data["text"], 1))
    keys = [json.dumps(one.key) for one in resolve(data)]
    assert len(set(keys)) == 3 and keys == [json.dumps(one.key) for one in resolve(data)]
    assert resolve(pa.table({"text": ["a"]}))[0].key is None


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_datasets_key_follows_its_rows(tmp_path, on_disk):
    data, word = datasets.Dataset.from_dict({"text": ["a", "b"]}), tmp_path / "word"
    if on_disk:
        data.save_to_disk(tmp_path / "saved")
        data = datasets.load_from_disk(tmp_path / "saved")
    for method, function in [
        (data.map, lambda row: {"text": word.read_text()}),
        (data.filter, lambda row: row["text"] == word.read_text()),
    ]:
        keys = []
        for text in "ab":
            word.write_text(text)
            keys.append(resolve(method(function, load_from_cache_file=False))[0].key)
        assert keys[0] != keys[1]


def test_arrow_types(tmp_path):
    frame = pandas.DataFrame({"text": ["a"], "label": pandas.Categorical(["x"]), "raw": [b"\0"]})
    frame.assign(when=pandas.Timestamp("2024-01-02"), many=[[1]]).to_parquet(tmp_path / "t.pq")
    assert read(tmp_path / "t.pq") == [("a", "x")]
    others = inputs.other_columns(resolve(tmp_path / "t.pq"))
    assert list(others) == ["when"] and others["when"][0].startswith("2024-01-02")


@pytest.mark.parametrize("stored", ["t.parquet", "t.feather", "table", "dataset"], indirect=True)
def test_other_columns_keep_their_arrow_types(stored):
    given = {
        "code": pa.array(["007", "7", None]),
        "large": pa.array([2**62, 2**62 + 1, 3]),
        "small": pa.array([1, 2, 3], pa.int16()),
        "score": pa.array([0.1, 0.2, 0.3], pa.float32()),
        "ok": pa.array([True, False, True]),
        "age": pa.array([1, None, 3]),
        "id": pa.array([2**62, None, 2**62 + 1]),
    }
    expected = {
        "code": np.array(["007", "7", ""]),
        "large": np.array([2**62, 2**62 + 1, 3]),
        "small": np.array([1, 2, 3], np.int16),
        "score": np.array([0.1, 0.2, 0.3], np.float32),
        "ok": np.array([True, False, True]),
        "age": np.array([1, np.nan, 3]),
        "id": np.array([str(2**62), "", str(2**62 + 1)]),
    }
    others = inputs.other_columns(resolve(stored(text=list("abc"), **given)))
    assert list(others) == list(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(others[name], values, strict=True)


def test_other_columns_of_inputs_that_differ(tmp_path):
    pq.write_table(
        pa.table({"text": ["a"], "n": [1], "mixed": [1], "once": [5]}), tmp_path / "0.pq"
    )
    pq.write_table(pa.table({"text": ["b", "c"]}), tmp_path / "1.pq")
    pq.write_table(pa.table({"text": ["d"], "n": [0.5], "mixed": ["2"]}), tmp_path / "2.pq")
    (tmp_path / "3.csv").write_text("text,n\ne,4\n")
    nan = np.nan
    expected = {"n": [1, nan, nan, 0.5], "mixed": [1, nan, nan, 2], "once": [5, nan, nan, nan]}
    np.testing.assert_equal(inputs.other_columns(resolve(tmp_path / "*.pq")), expected)
    with_csv = inputs.other_columns(resolve([tmp_path / "0.pq", tmp_path / "3.csv"]))
    np.testing.assert_equal(with_csv["n"], [1, 4])


def test_empty_shards(tmp_path):
    table = pa.table({"text": ["a"]})
    for number, part in enumerate([table[:0], pa.table({}), table]):
        pq.write_table(part, tmp_path / f"{number}.parquet")
    assert read(tmp_path / "*.parquet", text="text") == [("a", None)]


@pytest.mark.parametrize("name", ["t.parquet", "t.feather", "t.arrow"])
def test_a_file_that_is_cut_short(tmp_path, name):
    WRITERS[name](pa.table({"text": ["a", "b"]}), path := tmp_path / name)
    whole = path.read_bytes()
    for size in range(0, len(whole), 8):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match=name):
            read(path)


def test_paths_and_patterns(tmp_path, monkeypatch):
    (folder := tmp_path / "run [2]").mkdir()
    for name in ("b", "a", "[ab]"):
        (folder / f"{name}.txt").write_text(name)
    monkeypatch.chdir(tmp_path)
    found = resolve(["run [2]/?.txt", "run [2]/[ab].txt"])
    monkeypatch.chdir(folder)
    assert [item.text for one in found for item in one.items()] == ["a", "b", "[ab]"]
    assert read(folder / "[b-c].txt") == [("b", None)]
    os.symlink("a.txt", "link.txt")
    for given, message in [("*.csv", "No file matches"), (["a.txt", "link.txt"], "same file")]:
        with pytest.raises(DataError, match=message):
            resolve(given)
    (folder / "a.txt").write_text("longer")
    with pytest.raises(DataError, match="changed after it was tokenized"):
        list(found[0].items())
    assert resolve("a.txt")[0].key != found[0].key


def test_what_is_no_corpus(tmp_path, monkeypatch):
    data = datasets.Dataset.from_dict({"text": ["a"]})
    (splits := datasets.DatasetDict(train=data)).save_to_disk(tmp_path / "splits")
    for given, message in [
        (splits, "one split"),
        (tmp_path / "splits", "several splits"),
        (data.to_iterable_dataset(), "streaming=True"),
        (data.with_transform(dict), "transform"),
        (data.to_pandas(), "not DataFrame"),
        ({"a.txt"}, "not set"),
        ([3], "not int"),
    ]:
        with pytest.raises(UsageError, match=message):
            resolve(given)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "xml"},
        {"text": [0, 1, 2]},
        {"text": 1.5},
        {"label": []},
        {"label": ["a", "a"]},
        {"output": ["a"]},
        {"separator": "||"},
        {"quoted": "no"},
        {"label_separator": ""},
        {"label_separator": "|", "label": False},
        {"format": "lines", "output": 1},
        {"format": "conll", "text": [0, 1]},
    ],
)
def test_wrong_options(tmp_path, options):
    (tmp_path / "t.csv").touch()
    with pytest.raises(UsageError, match="|".join([*options, "target"])):
        resolve(tmp_path / "t.csv", **options)


def test_conll(tmp_path):
    content = '-DOCSTART- -X- O\n\n# SYM O\n" Q O\n\n\n# sent_id = 2\nNew York\tN\tB-LOC\n'
    (tmp_path / "t.iob.gz").write_bytes(gzip.compress(content.encode()))
    expected = [(3, ["#", '"'], ["O", "O"]), (8, ["New York"], ["B-LOC"])]
    assert [item[:3] for item in items(tmp_path / "t.iob.gz")] == expected
    (path := tmp_path / "train.txt").write_text(content)
    assert read(path, format="conll", text=1, label=False) == [(["SYM", "Q"], None), (["N"], None)]
    for wrong, message in [("a O\nb\n", "line 2 has 1 columns"), ("1 a O\n2 b O\n", "counts")]:
        path.write_text(wrong)
        with pytest.raises(DataError, match=message):
            read(path, format="conll")


@pytest.mark.parametrize("name", ["t.conllu", "t.conll"])
def test_conllu(tmp_path, name):
    words = ["1-2 zum _ _", "1 zu zu ADP", "2 dem der DET", "2.1 ist sein AUX", "3 # # SYM"]
    content = "# any comment\n" + "".join(w.replace(" ", "\t") + "\t_" * 6 + "\n" for w in words)
    (path := tmp_path / name).write_text(content)
    assert read(path) == [(["zu", "dem", "#"], ["ADP", "DET", "SYM"])]
    assert read(path, text="LEMMA", label=0) == [(["zu", "der", "#"], ["1", "2", "3"])]
    with pytest.raises(DataError, match="no column 'ner'"):
        read(path, label="ner")
    path.write_text(content * 2)
    with pytest.raises(DataError, match="line 9 has the ID '1'"):
        read(path)
