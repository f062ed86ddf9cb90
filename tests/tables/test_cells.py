"""A cell means the same in a text table, a manifest and a table of X-rays."""

import json

import numpy as np
import pytest

import tfpipe
from tests.volumes.common import save
from tfpipe import DataError, chexnet
from tfpipe.tables import columns


def of_texts(folder, cells, **options):
    (folder / "t.csv").write_text("\n".join(["text;label", *(f"x;{cell}" for cell in cells)]))
    data = tfpipe.from_text(folder / "t.csv", str.encode, global_batch_size=1, **options)
    return data.columns["label"].tolist()


def of_scans(folder, cells, **options):
    save(folder / "a.nii", np.ones((1, 1, 1), np.float32))
    rows = (f"P{number};a.nii;{cell}" for number, cell in enumerate(cells))
    (folder / "m.csv").write_text("\n".join(["patient;image;grade", *rows]))
    options |= {"label": "grade", "global_batch_size": len(cells), "shuffle": False}
    return next(tfpipe.from_volumes(folder / "m.csv", **options).batches())["grade"].tolist()


readers = pytest.mark.parametrize("read", [of_texts, of_scans])


@readers
@pytest.mark.parametrize(
    "cells",
    [
        ["1.1", "1.10", "1.2"],
        ["7", "007", "8"],
        ["none", "1", "2"],
        ["NA", "EU", "SA"],
        ["a", "A", "b"],
        ["1,500", "2,250", "3,125"],
        ["9007199254740993", "9007199254740992", "1"],
    ],
    ids=" ".join,
)
def test_a_guess_is_asked_and_classes_answer_it(tmp_path, read, cells):
    with pytest.raises(DataError, match="classes="):
        read(tmp_path, cells)
    assert read(tmp_path, cells, classes=cells) == [0, 1, 2]


@readers
@pytest.mark.parametrize(
    ("cells", "classes", "labels"),
    [
        (["1", "1.0", "+2", "2e0"], None, [1, 1, 2, 2]),
        (["0.5", "\N{MINUS SIGN}1.5", "1e1"], None, [0.5, -1.5, 10]),
        (["none", "mild", "severe"], None, [1, 0, 2]),
        (["Yes", "no", "YES."], ["no", "yes"], [1, 0, 1]),
        (["TRUE", "0", "1.0"], [False, True], [1, 0, 1]),
    ],
)
def test_what_is_clear_is_read_alike(tmp_path, read, cells, classes, labels):
    assert read(tmp_path, cells, classes=classes) == labels


@readers
def test_a_code_is_not_taken_for_a_listed_one(tmp_path, read):
    with pytest.raises(DataError, match=r"1\.10"):
        read(tmp_path, ["1.1", "1.10"], classes=["1.1", "1.2"])


@pytest.mark.parametrize(
    "cells", [["1.1", "1.10", "2.5"], ["none", "1", "2"], ["None", "0.5", "1"]]
)
def test_a_column_keeps_distinct_values_distinct(cells):
    assert columns.from_cells("grade", cells).tolist() == cells


def test_flags_and_missing_values(tmp_path):
    flags = ["1", "Yes", "TRUE", "1.0", "1,0", "0", "no", "False", "-0"]
    rows = "\n".join(f"{n};{n}.png;{flag}" for n, flag in enumerate(flags))
    (tmp_path / "t.csv").write_text(f"patient;image;Mass\n{rows}")
    options = {"text": "image", "label": ["Mass"], "global_batch_size": 1}
    texts = tfpipe.from_text(tmp_path / "t.csv", str.encode, **options).columns["label"]
    images = [example.label for example in chexnet.read_labels(tmp_path / "t.csv").examples]
    assert texts.tolist() == list(map(list, images)) == [[1]] * 5 + [[0]] * 4
    for missing in ("NA", "n/a", "#N/A", "NaN", "null"):
        (tmp_path / "t.csv").write_text(f"patient,image,Mass\n1,a,1\n2,b,{missing}\n3,c,0")
        assert chexnet.read_labels(tmp_path / "t.csv", blank="ignore").examples[1].label == (-1,)
        assert np.isnan(columns.from_cells("age", ["1", missing])[1])


def test_lists_and_numbers_that_may_mean_two_things(tmp_path):
    rows = [{"text": "x", "labels": labels} for labels in ([0, 2], [1, 2])]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(DataError, match=r"several classes or one vector.*classes=range\(3\)"):
        tfpipe.from_text(path, str.encode, global_batch_size=1)
    data = tfpipe.from_text(path, str.encode, global_batch_size=1, classes=range(3))
    assert data.columns["label"].tolist() == [[1, 0, 1], [0, 1, 1]]
    with pytest.raises(DataError, match="label_separator"):
        of_texts(tmp_path, ["1,2", "0,3"])
    with pytest.raises(DataError, match="ignore_labels"):
        of_texts(tmp_path, ["-1", "0", "1"])
    assert of_texts(tmp_path, ["-1", "0", "1"], ignore_labels=[]) == [-1, 0, 1]
