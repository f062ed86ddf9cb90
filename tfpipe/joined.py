"""Several sources as one."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tfpipe import tables
from tfpipe.blocks import Block, Ragged, SharedBlock, as_ragged, as_rows, steps_of
from tfpipe.errors import DataError, UsageError
from tfpipe.plan import Rows
from tfpipe.source import NESTING, Field, Source, ThreadedSource, check_fields, paced
from tfpipe.storage import cache
from tfpipe.tables import columns

PART = "source"  # the field and the column that tell the parts apart
_IDLE = 1024  # requests without a row for a part, after which it stops reading ahead


class _Request(NamedTuple):
    rows: Rows
    part: np.ndarray  # the part that each row belongs to
    asked: dict[int, Rows]  # the request to each part that has a row
    shared: SharedBlock


def check_equal(values: Sequence[Mapping[str, object]], remedy: str) -> None:
    """Raises `UsageError` if two parts have different values under one name."""
    first: dict[str, tuple[int, object]] = {}
    for number, own in enumerate(values):
        for name, value in own.items():
            other, theirs = first.setdefault(name, (number, value))
            if theirs != value:
                raise UsageError(
                    f"The parts differ in {name}: part {other} has {theirs}, and part {number} "
                    f"has {value}. {remedy}"
                )


def own_fields(source: Source) -> dict[str, tuple[object, object]]:
    """Each field's shape and type, except for the fields that an earlier join added."""
    fields = source.fields.items()
    return {name: (f.shape, f.dtype) for name, f in fields if name not in source.added}


def _common_classes(sources: Sequence[Source]) -> tuple[Any, ...] | None:
    """The longest of the sources' class lists, which the others must be the start of.

    With whole numbers as labels, a source that lacks the last classes has a shorter list.
    """
    longest = max((source.classes or () for source in sources), key=len)
    for number, source in enumerate(sources):
        for place, (own, other) in enumerate(zip(source.classes or (), longest, strict=False)):
            if own != other:
                raise UsageError(
                    f"The parts number their classes differently: class {place} is {own!r} in "
                    f"part {number}, and {other!r} in another. Give them the same classes."
                )
    return longest or None


class Joined(Source):
    """Several sources, numbered end to end."""

    added = (PART,)

    def __init__(self, sources: Sequence[Source]) -> None:
        own = [{name: source.fields[name] for name in own_fields(source)} for source in sources]
        names = dict.fromkeys(name for fields in own for name in fields)
        check_fields(names, "the parts", also=(PART,))
        titles = {name: f"the field {name.replace(NESTING, '.')!r}" for name in names}
        check_equal(
            [{titles[name]: str(fields.get(name, "none")) for name in names} for fields in own],
            "Make them alike with the builders' options, or with map().",
        )
        check_equal([source.conventions for source in sources], "Build the parts alike.")
        self.sources, self.fields = sources, {**own[0], PART: Field((), np.int64)}
        self.starts = np.cumsum([0, *map(len, sources[:-1])])
        self.identity = cache.digest([[source.identity, len(source)] for source in sources])
        self.classes, self.unit = _common_classes(sources), sources[0].unit
        self.conventions = {k: v for source in sources for k, v in source.conventions.items()}
        self.background = all(source.background for source in sources)
        self.padded = any(source.padded for source in sources)
        self.paces = [pace for source in sources for pace in source.paces]
        if all(source.preparation == sources[0].preparation for source in sources):
            self.preparation = sources[0].preparation
        self.rows_per_read = min(source.rows_per_read for source in sources)

    def __len__(self) -> int:
        return int(self.starts[-1]) + len(self.sources[-1])

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        """The columns that all parts have, and `source`."""
        own = [
            columns.Columns({k: v for k, v in source.columns.items() if k not in source.added})
            for source in self.sources
        ]
        common = []
        for name in own[0]:
            with suppress(KeyError):
                parts = [theirs[name] for theirs in own]
                if len({values.shape[1:] for values in parts}) == 1:
                    common.append((name, columns.joined(parts)))
        part = np.repeat(np.arange(len(own)), list(map(len, self.sources)))
        return columns.named([(PART, part), *common])

    def groups(self) -> Mapping[str, np.ndarray]:
        """An id is one person in all parts. Parts of the same data share their examples."""
        own = [{_group_title(k): v for k, v in s.groups().items()} for s in self.sources]
        found = {}
        for title in dict.fromkeys(title for groups in own for title in groups):
            parts = [
                groups[title].reshape(-1) if title in groups else _singly(number, len(source))
                for number, (source, groups) in enumerate(zip(self.sources, own, strict=True))
            ]
            found[title] = columns.joined(parts)
        first_starts: dict[str, int] = {}
        for source, start in zip(self.sources, self.starts, strict=True):
            first_starts.setdefault(source.identity, start)
        if len(first_starts) < len(self.sources):
            numbers = [first_starts[s.identity] + np.arange(len(s)) for s in self.sources]
            found["example"] = np.concatenate(numbers)
        return found

    def facts(self) -> dict[str, object]:
        facts = enumerate(source.facts() for source in self.sources)
        return {f"part {number}, {k}": v for number, own in facts for k, v in own.items()}

    def locate(self, number: int) -> str:
        part = int(np.searchsorted(self.starts, number, "right")) - 1
        return self.sources[part].locate(number - int(self.starts[part]))

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        pooled = [source for source in self.sources if isinstance(source, ThreadedSource)]
        if len(pooled) < len(self.sources):
            yield from self._read_apart(requests)
            return

        def block(rows: Rows) -> Block:
            request = self._divided(rows)
            return self._block(request, {n: readers[n](own) for n, own in request.asked.items()})

        with ExitStack() as stack:
            readers = [stack.enter_context(source.open()) for source in pooled]
            yield from paced(block, requests, max(s.workers for s in pooled), self.paces)

    def _read_apart(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        """Each part gets an iterator of its own rows, and reads ahead in its own way."""
        unanswered: deque[_Request] = deque()
        queues: list[deque[Rows]] = [deque() for _ in self.sources]

        def take_request() -> bool:
            if (rows := next(requests, None)) is None:
                return False
            unanswered.append(request := self._divided(rows))
            for number, own in request.asked.items():
                queues[number].append(own)
            return True

        def requests_for(number: int) -> Iterator[Rows]:
            idle = 0
            while queues[number] or (idle < _IDLE and take_request()):
                idle = 0 if queues[number] else idle + 1
                if queues[number]:
                    yield queues[number].popleft()

        def blocks_of(number: int) -> Generator[Block, None, None]:
            while True:  # a part that has stopped starts again when it is needed
                yield from self.sources[number].read(requests_for(number))

        with ExitStack() as stack:
            readers = [stack.enter_context(closing(blocks_of(n))) for n in range(len(queues))]
            while unanswered or take_request():
                request = unanswered.popleft()
                yield self._block(request, {n: next(readers[n]) for n in request.asked})

    def _block(self, request: _Request, blocks: dict[int, Block]) -> Block:
        block = {name: self._merged(name, request, blocks) for name in self.fields if name != PART}
        request.shared.arrays.clear()  # or a part that keeps its requests would keep this memory
        return block | {PART: request.part}

    def _divided(self, rows: Rows) -> _Request:
        """Splits a request into one for each part that has rows in it."""
        part = self.starts.searchsorted(rows.index, "right") - 1
        shared, asked = SharedBlock(len(part)), {}
        step = np.repeat(np.arange(len(rows.sizes)), rows.sizes)
        for number in np.bincount(part).nonzero()[0].tolist():
            (own,) = (part == number).nonzero()
            sizes = np.bincount(step[own], minlength=len(rows.sizes))
            widths = None if rows.widths is None else rows.widths[sizes > 0]
            each = rows.index[own] - self.starts[number], rows.valid[own], rows.bits[own]
            packs = rows.packs and rows.packs.take(own).within(int(self.starts[number]))
            asked[number] = Rows(*each, rows.epoch, sizes[sizes > 0], widths, (shared, own), packs)
        return _Request(rows, part, asked, shared)

    def _merged(
        self, name: str, request: _Request, blocks: dict[int, Block]
    ) -> np.ndarray | Ragged:
        field, pieces = self.fields[name], {number: block[name] for number, block in blocks.items()}
        if len(pieces) == 1:
            return next(iter(pieces.values()))
        if None in field.shape:
            ragged = {n: as_ragged(piece, request.asked[n].sizes) for n, piece in pieces.items()}
            return self._ragged(name, request, ragged)
        merged = request.shared.array(name, field.shape, field.dtype)
        for number, piece in pieces.items():
            if piece is not merged:
                merged[request.part == number] = as_rows(piece)
        return merged

    def _ragged(self, name: str, request: _Request, pieces: dict[int, Ragged]) -> Ragged:
        """Merges a field of varying shape, and pads each step to its largest part."""
        sizes, part = request.rows.sizes, request.part
        step = np.repeat(np.arange(len(sizes)), sizes)
        steps = {n: np.bincount(step[part == n]).nonzero()[0] for n in pieces}
        shapes = np.zeros((len(sizes), 1 + len(self.fields[name].shape)), np.int64)
        for number, piece in pieces.items():
            shapes[steps[number]] = np.maximum(shapes[steps[number]], piece.shapes)
        shapes[:, 0] = sizes
        owner = np.repeat(part.astype(np.int32), shapes[:, 1:].prod(axis=1)[step])
        values = np.empty(len(owner), self.fields[name].dtype)
        for number, piece in pieces.items():
            wanted = shapes[steps[number], 1:]
            if (piece.shapes[:, 1:] != wanted).any():
                piece = _padded(name, piece, wanted, self.sources[number].fields[name].fill)
            values[owner == number] = piece.values
        return Ragged(values, shapes)


def _group_title(title: str) -> str:
    """One title for `patient` and `Patient ID`."""
    return tables.key(title).removesuffix("id")


def _singly(part: int, count: int) -> np.ndarray:
    """A group for each example of a part."""
    return np.char.add(f"{part}\x1f", np.arange(count).astype(str))


def _padded(name: str, piece: Ragged, shapes: np.ndarray, fill: object) -> Ragged:
    if fill is None:
        raise DataError(
            f"In one batch, the parts give the field {name!r} different shapes. Pad it to one "
            "shape, or collate it with tfpipe.sources.pad."
        )
    steps = []
    for step, shape in zip(steps_of(piece, piece.shapes[:, 0]), shapes, strict=True):
        steps.append(np.full((len(step), *shape), fill, step.dtype))
        steps[-1][tuple(map(slice, step.shape))] = step
    return Ragged.of(steps)
