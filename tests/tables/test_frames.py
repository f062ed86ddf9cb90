"""Arrow's reader of whole columns gives what the reader of rows gives."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tfpipe import DataError, tables
from tfpipe.tables import arrow_csv, frames
from tfpipe.tables.columns import from_cells

CELLS = [
    "a",
    "b c",
    " 1 ",
    "",
    "",
    "2.5",
    "é",
    '"x, y; z"',
    '"say ""hi"""',
    '""',
    'a"b',
    "\xa0",
    "Id",
]
FAULTS = ['"open', '"a"b', '"two\nlines"', "a\rb", "a,b;c\td", "\ufeffa", "\0", "\n", "\udcff"]


def outcome(load):
    try:
        frame = load()
    except DataError as error:
        return str(error)
    return [
        [(column[row], column.lines[row]) for row in range(len(frame))] for column in frame.columns
    ]


def random_table(rng):
    separator = rng.choice(",;\t")
    width = rng.randint(2, 4)
    header = ["id", "b", "c", "d"][:width]
    rows = [[rng.choice(CELLS) for _ in header] for _ in range(rng.randint(1, 12))]
    if rng.random() < 0.4:
        rng.choice(rows)[rng.randrange(width)] = rng.choice(FAULTS)
    if rng.random() < 0.2:
        rows = [[*row, rng.choice(["", "", "", " ", "x"])] for row in rows]
    for extra in ([], [""] * width, ["a"], [title.upper() for title in header]):
        if rng.random() < 0.15:
            rows.insert(rng.randint(0, len(rows)), extra)
    title = rng.choice([[], [], [["A title"], []]])
    end = rng.choice(["\n", "\r\n"])
    lines = [separator.join(row) for row in [*title, header, *rows]]
    return end.join(lines) + rng.choice(["", end]), separator


def test_both_readers_give_the_same_cells_lines_and_errors(tmp_path, monkeypatch):
    # With samples this small, a fault may lie past them, and in any block.
    monkeypatch.setattr(arrow_csv, "_BLOCK", 20)
    monkeypatch.setattr(tables.reading, "SAMPLE", 3)
    rng = random.Random(0)
    path = tmp_path / "t.csv"
    by_arrow = 0

    def opened(separator):
        return tables.read(path, lambda rows: int(rows[0].cells == ["A title"]), separator)

    for _ in range(600):
        text, separator = random_table(rng)
        path.write_bytes(text.encode(errors="surrogateescape"))
        by_rows = outcome(lambda: frames.load(replace(opened(separator), body=None)))  # noqa: B023
        assert outcome(lambda: frames.load(opened(separator))) == by_rows, text  # noqa: B023
        if not isinstance(by_rows, str):
            by_arrow += frames._load_regular(opened(separator)) is not None
    assert by_arrow > 200


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "-2", "30"],
        ["1", "", "3"],
        ["1.", "2"],
        ["0.1", "213014.531", "-0.30000000000000004"],
        ["007", "7"],
        ["1.1", "1.10"],
        ["", ""],
        ["1", "NA"],
        ["1", "x", "y"],
        ["12345678901234567", "1"],
    ],
)
def test_numbers_are_typed_as_in_every_other_table(tmp_path, cells):
    (tmp_path / "t.csv").write_text("id,n\n" + "".join(f"x,{cell}\n" for cell in cells))
    column = frames.load(tables.read(tmp_path / "t.csv", lambda rows: 0)).columns[1]
    np.testing.assert_array_equal(column.typed(), from_cells("n", cells), strict=True)
