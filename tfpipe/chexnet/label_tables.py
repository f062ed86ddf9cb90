"""Reads a label table and those joined to it into one frame, with a row for each image or box."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial

from tfpipe import tables
from tfpipe.chexnet.names import is_image, without_suffix
from tfpipe.chexnet.presets import FINDINGS, IMAGE_TITLES, PATIENT_TITLES, Layout, completed, is_id
from tfpipe.errors import DataError, UsageError
from tfpipe.storage import PathLike
from tfpipe.tables import Row, Table, frames, key
from tfpipe.tables.frames import Column, Frame

_IDS = {key(title) for title in (*IMAGE_TITLES, *PATIENT_TITLES, "study id")}


def read(
    paths: Sequence[PathLike], given: Layout, on: Sequence[str]
) -> tuple[Frame, dict[str, int]]:
    """The joined frame, and how many rows of each joined table belong to no image."""
    named = [given.image_column, given.patient_column, given.findings_column]
    known = _IDS | {key(title) for title in [*named, *"=".join(on).split("=")] if title}
    rest = [_read_one(path, known) for path in paths]
    frame = next((f for f in rest if image_column(f, given)), rest[0])
    rest = [other for other in rest if other is not frame]
    unused = {}
    while rest:
        keyed = ((at, _keys(frame, other, given, on)) for at, other in enumerate(rest))
        at, keys = next(((at, keys) for at, keys in keyed if keys), (0, []))
        other = rest.pop(at)
        if not keys:
            raise UsageError(
                f"{other.path} has no key in common with {frame.path}. Name it with --join-on "
                f"COLUMN, or COLUMN=THEIRS. Their columns: {other.titles()}; {frame.titles()}."
            )
        frame, unused[other.path] = frames.join(frame, other, keys, _key_form)
    return frame, unused


def image_column(frame: Frame, given: Layout) -> Column | None:
    """The column of image names, found by its title, or else by its first cell's suffix."""
    if title := completed(given, frame).image_column:
        return frame.find(title)
    by_suffix = (column for column in frame.columns if is_image(column[0]))
    titled, listed = frame.find(*IMAGE_TITLES[:-1]), next(by_suffix, None)
    return titled or listed or frame.find(IMAGE_TITLES[-1])


def _read_one(path: PathLike, known: set[str]) -> Frame:
    table = tables.read(path, partial(_header, known), spaces=True)
    frame = frames.load(table if any(table.header) else _name_and_flags(table))
    if not len(frame):
        raise DataError(f"{path} has a header but no rows.")
    return frame


def _header(known: set[str], rows: list[Row]) -> int | None:
    """The index of the header among the first rows, or None. `known` has the usual titles."""
    data = next((i for i, row in enumerate(rows) if any(map(is_image, row.cells))), None)
    keys = [list(map(key, row.cells)) for row in rows[:data]]
    titled = [own for own in keys if len(own) > 1 and known.intersection(own)]
    if data is None:  # the names have no suffix, and a title above the header has fewer cells
        widest = max(titled or keys, key=len)
        is_data = not titled and (len(widest) < 2 or any(cell.isdigit() for cell in widest))
        return None if is_data else keys.index(widest)
    if titled:
        return keys.index(titled[-1])
    return data - 1 if data and len(rows[data - 1].cells) >= len(rows[data].cells) else None


def _name_and_flags(table: Table) -> Table:
    """Gives a header to a table whose rows are an image's name and NIH's 14 flags."""
    rows = list(itertools.dropwhile(lambda row: not is_image(row.cells[0]), table.rows))
    if not any(len(row.cells) >= 15 and all(row.cells[:15]) for row in rows):
        raise DataError(
            f"{table.path} is no label table. It needs a header row, with a column of image names "
            "and either findings or 0/1 columns; or rows of an image's name and 14 flags."
        )
    for line, cells in rows:
        if any(cells[15:]):
            raise DataError(f"{table.path}, line {line} has more than 14 flags. Add a header row.")
    cut = (Row(line, cells[:15]) for line, cells in rows)
    return Table(table.path, ["Image Index", *FINDINGS], cut)


def _keys(
    ours: Frame, theirs: Frame, given: Layout, on: Sequence[str]
) -> list[tuple[Column, Column]]:
    """The pairs of columns to join on: the user's, or else the images and ids in common."""

    def pairs(titles: Iterable[Sequence[str]]) -> list[tuple[Column, Column]]:
        found = ((ours.find(*both), theirs.find(*both[::-1])) for both in titles)
        return [(a, b) for a, b in found if a and b]

    if on:
        return pairs(title.split("=", 1) for title in on)
    ids = (c.title for c in theirs.columns if key(c.title) in _IDS or is_id(c.title))
    keys = pairs([title] for title in ids)
    a, b = image_column(ours, given), image_column(theirs, given)
    return [*keys, (a, b)] if a and b and (a, b) not in keys else keys


def _key_form(cell: str) -> str:
    return tables.identifier(without_suffix(cell.casefold()).replace("\\", "/"))
