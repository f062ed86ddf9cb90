"""Each builder's `columns`, and what selections and joins keep of its way to batch."""

import csv
import json

import numpy as np
import pytest

import tfpipe
from tests.support import column, example, shared, write_records
from tests.volumes.common import save
from tfpipe import DataError, World, chexnet, sources, volumes
from tfpipe.imaging import reading
from tfpipe.records import builder
from tfpipe.tables.columns import from_cells


def listed(data):
    return {name: values.tolist() for name, values in data.columns.items()}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " 02", "-3"], np.array([1, 2, -3])),
        (["1.5", "2", "1e3"], np.array([1.5, 2, 1000])),
        (["1", "", "NA"], np.array([1, np.nan, np.nan])),
        (["1,5", "2,250", "3"], np.array([1.5, 2.25, 3])),
        (["1,200.5", "\N{FULLWIDTH DIGIT THREE}", "-inf"], np.array([1200.5, 3, -np.inf])),
        (["1.200,5", "2\N{NO-BREAK SPACE}000"], np.array([1200.5, 2000])),
        (["1.234", "2"], np.array([1.234, 2])),
        (["1,500", "3"], np.array(["1,500", "3"])),
        (["1", "one"], np.array(["1", "one"])),
        (["1_0", "inf"], np.array(["1_0", "inf"])),
        (["NA", ""], np.array(["NA", ""])),
        (
            ["12345678901234567", "12345678901234568"],
            np.array([str(12345678901234567 + n) for n in (0, 1)]),
        ),
    ],
)
def test_cells_become_numbers_only_where_that_is_certain(cells, expected):
    np.testing.assert_array_equal(from_cells("a", cells), expected, strict=True)


def test_a_column_that_is_nearly_numbers_says_why_it_is_text(capsys):
    from_cells("age", ["61", "47", "about 50"])
    from_cells("site", ["north", "south", "7"])
    from_cells("dose", ["2", "1,500"])
    first, second = capsys.readouterr().err.splitlines()
    assert "'age' is text, since 'about 50'" in first and "'1,500': its comma" in second


def test_a_manifests_other_columns(tmp_path):
    for name, depth in (("a", 2), ("b", 3), ("c", 1)):
        save(tmp_path / f"{name}.nii", np.ones((2, 2, depth), "f4"))
    rows = ["Patient;Age;Image;Site;Dose;Slice", "A;61;a.nii;N;0,5;7", "B;47;b.nii;S;2;8"]
    (tmp_path / "m.csv").write_text("\n".join([*rows, rows[2], "C;50;c.nii;S;1,25;9"]))
    data = tfpipe.from_volumes(
        tmp_path / "m.csv", {"A": [1, 0], "B": [], "C": [0]}, global_batch_size=2
    )
    assert listed(data) == {
        "patient": ["A", "A", "C"],
        "slice": [1, 0, 0],
        "age": [61, 61, 50],
        "site": ["N", "N", "S"],
        "dose": [0.5, 0.5, 1.25],
        "slice_1": [7, 7, 9],
    }
    assert data.columns["Age"].dtype == np.int64
    some = data.select([2, 0])
    written = volumes.save_predictions(
        some, np.array([5, 6])[:, None, None] + np.zeros((2, 2), int), tmp_path
    )
    found = {name: reading.read_voxels(reading.read_header(path)) for name, path in written.items()}
    assert {name: v[0, 0, :, 0].tolist() for name, v in found.items()} == {"A": [0, 6], "C": [5]}


@pytest.mark.parametrize(
    ("operation", "scans", "straddling"),
    [
        (lambda a, b: a.select(a.columns["slice"] % 2 == 0), 24, 0),
        (lambda a, b: a.split(3, by="patient")[0][0], 16, 0),
        (lambda a, b: a.select(np.random.default_rng(0).permutation(288)[:150]), 24, 7),
        (lambda a, b: a.sample(sources.weighted(1 + a.columns["slice"])), 24, 7),
        (lambda a, b: tfpipe.concat([a, b]), 48, 0),
        (lambda a, b: tfpipe.mix([a, b], [1, 1]), 48, 0),
        (lambda a, b: tfpipe.mix([a, b.select(range(96))], [3, 1]), 32, 0),
        (lambda a, b: tfpipe.mix([a, b.select(range(120))], [2, 1]), 34, 2 + 14),
    ],
)
def test_a_scan_is_still_read_once(tmp_path, reads, operation, scans, straddling):
    def cohort(name, rank):
        voxels = np.zeros((2, 2, 12), "f4")
        files = {
            f"{name}{n}": {"image": save(tmp_path / f"{name}{n}.nii", voxels)} for n in range(24)
        }
        return tfpipe.from_volumes(files, global_batch_size=16, world=World(rank, 2))

    for rank in range(2):
        list(operation(cohort("a", rank), cohort("b", rank)).batches())
    assert len(reads) == scans and reads.total() <= scans + straddling


def test_a_text_files_columns(tmp_path):
    rows = [
        {"id": 7, "text": "abc", "label": "y", "length": "long", "score": 0.5},
        {"id": 8, "text": "a", "label": "x", "length": "short"},
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with open(tmp_path / "t.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    expected = {"length": [2, 1], "label": [1, 0], "id": [7, 8], "length_1": ["long", "short"]}
    for name in ("t.csv", "t.jsonl"):
        data = tfpipe.from_text(tmp_path / name, str.encode, global_batch_size=2, max_length=2)
        np.testing.assert_equal(listed(data), expected | {"score": [0.5, np.nan]})
        assert [data.select([n]).truncated for n in (0, 1)] == [1, 0]
    data = tfpipe.from_text(tmp_path / "t.csv", str.encode, global_batch_size=2)
    (tmp_path / "t.csv").write_text("text,label\n")
    with pytest.raises(DataError, match="changed after"):
        listed(data)


def test_texts_are_bucketed_anew():
    path = shared("text/banking77/train.csv")
    data = tfpipe.from_text(path, str.encode, global_batch_size=32)
    short = data.select(data.columns["length"] < 40)
    rows = [[1] * length for length in short.lengths]
    assert short.shapes == tfpipe.from_sequences(rows, global_batch_size=32).shapes
    assert short.classes == data.classes and short.padding_share < 0.02
    rows += [[1] * length for length in data.lengths]
    together = tfpipe.from_sequences(rows, global_batch_size=32)
    assert tfpipe.concat([short, data]).shapes == together.shapes
    halves = data.split(shares=(0.8, 0.2), stratify="label")
    for drawn in (data.sample(sources.balanced(data.columns["label"])), tfpipe.mix(halves, [2, 1])):
        widths = {batch["token_ids"].shape[1] for batch in drawn.batches(3)}
        assert len(widths) <= 16 and drawn.padding_share < 0.25


def test_drawn_texts_keep_to_a_token_budget():
    rows = [[1] * (1 + n % 40) for n in range(400)]
    data = tfpipe.from_sequences(rows, global_batch_size=4, max_tokens=160)
    assert max(rows for rows, _ in data.select(range(200)).shapes) > 4
    for batch in tfpipe.mix([data, data.select(range(9))]).batches():
        assert batch["token_ids"].size <= 160
        assert batch["padding_mask"].sum(axis=1).tolist() == (1 + batch["index"] % 40).tolist()


def test_records_are_read_for_their_columns_once(tmp_path, monkeypatch):
    def write(name, numbers):
        records = [example(n=n, who=f"é{n}".encode(), v=[n, 0.5], big=bytes(2000)) for n in numbers]
        write_records(tmp_path / name, records)

    def build(*columns):
        return tfpipe.from_records(tmp_path / "part-*", global_batch_size=2, columns=columns)

    for name, numbers in (("part-0", [1, 2]), ("part-1", []), ("part-2", [30])):
        write(name, numbers)
    expected = {"n": [1, 2, 30], "who": ["é1", "é2", "é30"], "v": [[1, 0.5], [2, 0.5], [30, 0.5]]}
    assert listed(build(*expected)) == expected and listed(build()) == {}
    with monkeypatch.context() as patch:
        patch.delattr(builder, "all_records")
        assert listed(build(*expected)) == expected
    write("part-2", [31])
    assert build(*expected).columns["n"].tolist() == [1, 2, 31]
    write_records(tmp_path / "part-3", [example(n=0.5, v=[1.0, 2.0]), example(n=0.5, v=1.0)])
    for name, message in {
        "who": "part-3, record 0 has no feature 'who'",
        "big": "part-0, record 0, 'big' has over 1,024 bytes",
        "n": "another type or length in .*part-3",
        "v": "part-3, record 1, 'v' has another type or length",
    }.items():
        with pytest.raises(DataError, match=message):
            listed(build(name))


def test_converted_x_rays(converted, phantoms):
    data = chexnet.load(converted, global_batch_size=8, shuffle=False)
    table = {e.image: e for e in chexnet.read_labels(phantoms[1]).examples}
    expected = [table[name] for name in data.columns["image/filename"]]
    assert data.columns["patient"].tolist() == [e.patient for e in expected]
    np.testing.assert_array_equal(data.columns["label"], [e.label for e in expected])
    np.testing.assert_array_equal(data.columns["label"], column(list(data.batches()), "label"))
