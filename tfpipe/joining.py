"""`concat` and `mix`: several pipelines as one."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError
from tfpipe.pipeline import Pipeline
from tfpipe.plan import Plan, Rows, mixing
from tfpipe.source import NESTING, Block, Field, Source, aligned_empty, check_fields
from tfpipe.storage import cache
from tfpipe.tables import columns

PART = "source"  # the field and the column that tell the parts apart
_IDLE = 1024  # requests without a row for a part, after which it stops reading ahead


def concat(parts: Sequence[Pipeline]) -> Pipeline:
    """All the parts' examples, shuffled together. The field `source` is each row's part.

    `index` counts on from one part's source to the next. The first part gives `seed` and
    `remainder`.
    """
    parts = _checked(parts, "concat")
    return _joined(parts, mixing.concatenated([part.plan for part in parts]))


def mix(parts: Sequence[Pipeline], weights: Sequence[float] | None = None) -> Pipeline:
    """Like `concat`, but every global batch holds the parts in the shares of `weights`.

    Each part is drawn without replacement, and reshuffled when it runs out. An epoch lasts until
    every part has been seen once, so the others repeat.

    Args:
        weights: A number above 0 for each part. The default is equal shares.
    """
    parts = _checked(parts, "mix")
    return _joined(parts, mixing.mixed([part.plan for part in parts], weights))


def _checked(parts: Any, name: str) -> list[Pipeline]:
    if not (isinstance(parts, Sequence) and parts and all(isinstance(p, Pipeline) for p in parts)):
        raise UsageError(f"{name} takes a list of pipelines, as in {name}([a, b]).")

    def settings(part: Pipeline) -> dict[str, object]:
        world = f"rank {part.world.rank} of {part.world.size}"
        own = {"global_batch_size": part.global_batch_size, "world": world}
        return own | {"supervised": part.targets or "none"}

    _check_equal([settings(part) for part in parts], "Build the parts alike.")
    return list(parts)


def _check_equal(values: Sequence[Mapping[str, object]], remedy: str) -> None:
    first: dict[str, tuple[int, object]] = {}
    for number, own in enumerate(values):
        for name, value in own.items():
            other, theirs = first.setdefault(name, (number, value))
            if theirs != value:
                raise UsageError(
                    f"The parts differ in {name}: part {other} has {theirs}, and part {number} "
                    f"has {value}. {remedy}"
                )


def _joined(parts: list[Pipeline], plan: Plan) -> Pipeline:
    first, sources = parts[0], [part.source for part in parts]
    # Work that all parts share runs once, on the joined batch.
    parser, maps = first.parser, first.maps
    alike = all((part.parser, part.maps) == (parser, maps) for part in parts)
    if not alike or (maps and any(_fields(s) != _fields(sources[0]) for s in sources)):
        from tfpipe.feed.computed import Computed

        parser, maps = None, ()
        sources = [Computed(part) if part.parser or part.maps else part.source for part in parts]
    source, selection = Joined(sources), None
    if any(part.selection is not None for part in parts):
        selection = np.concatenate([p.index + n for p, n in zip(parts, source.starts, strict=True)])
    return replace(first, plan=plan, source=source, parser=parser, maps=maps, selection=selection)


def _fields(source: Source) -> dict[str, tuple[object, object]]:
    """Without those that an earlier join has added."""
    fields = source.fields.items()
    return {name: (f.shape, f.dtype) for name, f in fields if name not in source.added}


def _common_classes(sources: Sequence[Source]) -> tuple[Any, ...] | None:
    """Whole numbers as labels give shorter lists where the last classes don't occur."""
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
        own = [{name: source.fields[name] for name in _fields(source)} for source in sources]
        names = dict.fromkeys(name for fields in own for name in fields)
        check_fields(names, "the parts", also=(PART,))
        titles = {name: f"the field {name.replace(NESTING, '.')!r}" for name in names}
        _check_equal(
            [{titles[name]: str(fields.get(name, "none")) for name in names} for fields in own],
            "Make them alike with the builders' options, or with map().",
        )
        _check_equal([source.conventions for source in sources], "Build the parts alike.")
        self.sources, self.fields = sources, {**own[0], PART: Field((), np.int64)}
        self.starts = np.cumsum([0, *map(len, sources[:-1])])
        self.identity = cache.digest([[source.identity, len(source)] for source in sources])
        self.classes, self.unit = _common_classes(sources), sources[0].unit
        self.conventions = {k: v for source in sources for k, v in source.conventions.items()}
        self.background = all(source.background for source in sources)
        self.rows_per_read = min(source.rows_per_read for source in sources)

    def __len__(self) -> int:
        return int(self.starts[-1]) + len(self.sources[-1])

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        """Those that all parts have."""
        own = [
            {name: values for name, values in source.columns.items() if name not in source.added}
            for source in self.sources
        ]
        common = [
            (name, columns.joined([theirs[name] for theirs in own]))
            for name, values in own[0].items()
            if all(name in theirs and theirs[name].shape[1:] == values.shape[1:] for theirs in own)
        ]
        part = np.repeat(np.arange(len(own)), list(map(len, self.sources)))
        return columns.named([(PART, part), *common])

    def facts(self) -> dict[str, object]:
        facts = enumerate(source.facts() for source in self.sources)
        return {f"part {number}, {k}": v for number, own in facts for k, v in own.items()}

    def locate(self, number: int) -> str:
        part = int(np.searchsorted(self.starts, number, "right")) - 1
        return self.sources[part].locate(number - int(self.starts[part]))

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        unanswered: deque[tuple[Rows, np.ndarray, dict[int, Rows]]] = deque()
        queues: list[deque[Rows]] = [deque() for _ in self.sources]

        def take_request() -> bool:
            if (rows := next(requests, None)) is None:
                return False
            part = np.searchsorted(self.starts, rows.index, "right") - 1
            asked = {n: _some(rows, part == n, self.starts[n]) for n in np.unique(part).tolist()}
            unanswered.append((rows, part, asked))
            for number, own in asked.items():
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
                rows, part, asked = unanswered.popleft()
                blocks = {number: next(readers[number]) for number in asked}
                names = [name for name in self.fields if name != PART]
                yield {name: self._merged(name, rows, part, asked, blocks) for name in names} | {
                    PART: part
                }

    def _merged(
        self,
        name: str,
        rows: Rows,
        part: np.ndarray,
        asked: dict[int, Rows],
        blocks: dict[int, Block],
    ) -> np.ndarray | list[np.ndarray]:
        pieces = {number: block[name] for number, block in blocks.items()}
        if not any(isinstance(piece, list) for piece in pieces.values()):
            return self._interleaved(name, part, pieces)
        steps = {number: iter(asked[number].by_step(piece)) for number, piece in pieces.items()}
        return [
            self._interleaved(name, own, {n: next(steps[n]) for n in set(own.tolist())})
            for own in rows.by_step(part)
        ]

    def _interleaved(
        self, name: str, part: np.ndarray, pieces: dict[int, np.ndarray]
    ) -> np.ndarray:
        if len(pieces) == 1:
            return next(iter(pieces.values()))
        shapes = [piece.shape[1:] for piece in pieces.values()]
        shape = tuple(map(max, zip(*shapes, strict=True)))
        merged = aligned_empty((len(part), *shape), self.fields[name].dtype)
        for number, piece in pieces.items():
            own = part == number
            if piece.shape[1:] == shape:
                merged[own] = piece
            elif (fill := self.sources[number].fields[name].fill) is not None:
                merged[own] = fill
                merged[(own, *map(slice, piece.shape[1:]))] = piece
            else:
                raise DataError(
                    f"In one batch, the parts give the field {name!r} the shapes {shapes}. Pad it "
                    "to one shape, or collate it with tfpipe.sources.pad."
                )
        return merged


def _some(rows: Rows, wanted: np.ndarray, start: int) -> Rows:
    """The request for one part, without the steps in which it has no row."""
    sizes = np.add.reduceat(wanted, np.cumsum(rows.sizes) - rows.sizes, dtype=np.int64)
    widths = None if rows.widths is None else rows.widths[sizes > 0]
    index, valid, bits = rows.index[wanted] - start, rows.valid[wanted], rows.bits[wanted]
    return Rows(index, valid, bits, rows.epoch, sizes[sizes > 0], widths)
