"""`concat` and `mix`: several pipelines as one."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tfpipe import tables
from tfpipe.core import scan_preparation
from tfpipe.core.blocks import (
    Block,
    Ragged,
    SharedBlock,
    as_ragged,
    as_rows,
    each_row,
    split_steps,
    step_of_rows,
)
from tfpipe.core.damage import SkipLog
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import Rows
from tfpipe.core.source import (
    NESTING,
    Field,
    Source,
    ThreadedSource,
    check_reserved_names,
    read_ahead,
)
from tfpipe.core.steps import SCANS
from tfpipe.errors import DataError, UsageError
from tfpipe.plan import mixing, packing
from tfpipe.plan.order import Plan
from tfpipe.storage import identity
from tfpipe.tables import columns

PART = "source"  # the field and the column that tell the parts apart
_IDLE = 1024  # requests without a row for a part, after which it stops reading ahead


def concat(parts: Sequence[Pipeline]) -> Pipeline:
    """Returns a pipeline of all the parts' examples, shuffled together.

    Batches gain the field `source`, which is the number of each row's part. `index` numbers the
    parts' sources end to end. The first part gives `seed` and `remainder`, and the result is
    shuffled if any part is.

    It raises `UsageError` if a part is a stream, or if the parts differ in batch size, world,
    fields, classes, `pack`, `supervised` or `on_error`.
    """
    parts = _checked_parts(parts, "concat")
    return _joined_pipeline(parts, _joined_plan(parts, None))


def mix(parts: Sequence[Pipeline], weights: Sequence[float] | None = None) -> Pipeline:
    """Like `concat`, but every global batch holds the parts in the shares of `weights`.

    `weights` has a number above 0 for each part, and the default is equal shares. Each part is
    drawn without replacement, and reshuffled when it runs out. An epoch lasts until every part has
    been seen once, so the other parts repeat.

    It raises `UsageError` for wrong weights, and wherever `concat` does.
    """
    parts = _checked_parts(parts, "mix")
    if weights is None:
        weights = [1] * len(parts)
    return _joined_pipeline(parts, _joined_plan(parts, weights))


def _checked_parts(parts: Any, name: str) -> list[Pipeline]:
    if not (isinstance(parts, Sequence) and parts and all(isinstance(p, Pipeline) for p in parts)):
        raise UsageError(f"{name} takes a list of pipelines, as in {name}([a, b]).")

    def settings(part: Pipeline) -> dict[str, object]:
        return {
            "global_batch_size": part.global_batch_size,
            "world": f"rank {part.world.rank} of {part.world.size}",
            "pack": getattr(part.plan, "pack", None),
            "supervised": part.targets or "none",
            "on_error": "skip" if part.skip_log else "raise",
        }

    _check_equal([settings(part) for part in parts], "Build the parts alike.")
    return list(parts)


def _joined_plan(parts: list[Pipeline], weights: Any) -> Plan:
    plans = [part.plan for part in parts]
    if packing.slots_of(plans[0]):
        return packing.joined(plans, weights)
    return mixing.joined(plans, weights)


def _joined_pipeline(parts: list[Pipeline], plan: Plan) -> Pipeline:
    if _can_share_work(parts):
        joined = parts[0]
        source = JoinedSource([part.source for part in parts])
    else:
        joined = replace(parts[0], parser=None, maps=())
        source = JoinedSource([with_its_work(part) for part in parts])
    selection = None
    if any(part.selection is not None for part in parts):
        numbers = [part.index + start for part, start in zip(parts, source.starts, strict=True)]
        selection = np.concatenate(numbers)
    pairs = zip(parts, source.starts, strict=True)
    left_out = [part.left_out + start for part, start in pairs if part.left_out is not None]
    return replace(
        joined,
        plan=plan,
        source=source,
        selection=selection,
        draws_places=any(part.draws_places for part in parts),
        left_out=np.concatenate(left_out) if left_out else None,
        skip_log=joined.skip_log and SkipLog(),
    )


def _can_share_work(parts: list[Pipeline]) -> bool:
    """Whether the parts' parser and maps can run once, on the joined batch."""
    first = parts[0]
    if any((part.parser, part.maps) != (first.parser, first.maps) for part in parts):
        return False
    fields = _original_fields(first.source)
    return not first.maps or all(_original_fields(part.source) == fields for part in parts)


def with_its_work(part: Pipeline) -> Source:
    """A source of the pipeline's batches, as they are after its parser and maps."""
    if not (part.parser or part.maps):
        return part.source
    from tfpipe.core.mapped import MappedSource

    source = MappedSource(part._work)
    if source.preparation:
        source.preparation = scan_preparation.of_pipeline(part)
    return source


class _DividedRequest(NamedTuple):
    rows: Rows
    part: np.ndarray  # the part that each row belongs to
    asked: dict[int, Rows]  # the request to each part that has a row
    shared: SharedBlock


def _check_equal(of_parts: Sequence[Mapping[str, object]], remedy: str) -> None:
    """Raises `UsageError` if two parts have different values under one name."""
    first: dict[str, tuple[int, object]] = {}
    for number, settings in enumerate(of_parts):
        for name, value in settings.items():
            first_number, first_value = first.setdefault(name, (number, value))
            if first_value != value:
                raise UsageError(
                    f"The parts differ in {name}: part {first_number} has {first_value}, and part "
                    f"{number} has {value}. {remedy}"
                )


def _original_fields(source: Source) -> dict[str, tuple[object, object]]:
    """Each field's shape and type, except for the fields that an earlier join added."""
    fields = source.fields.items()
    return {name: (f.shape, f.dtype) for name, f in fields if name not in source.added}


def _common_classes(sources: Sequence[Source]) -> tuple[Any, ...] | None:
    """The longest of the sources' class lists, which the others must be the start of.

    With whole numbers as labels, a source that lacks the last classes has a shorter list.
    """
    longest = max((source.classes or () for source in sources), key=len)
    for number, source in enumerate(sources):
        for place, (name, other) in enumerate(zip(source.classes or (), longest, strict=False)):
            if name != other:
                raise UsageError(
                    f"The parts number their classes differently: class {place} is {name!r} in "
                    f"part {number}, and {other!r} in another. Give them the same classes."
                )
    return longest or None


class JoinedSource(Source):
    """Several sources, numbered end to end."""

    added = (PART,)

    def __init__(self, sources: Sequence[Source]) -> None:
        of_parts = [
            {name: source.fields[name] for name in _original_fields(source)} for source in sources
        ]
        names = dict.fromkeys(name for fields in of_parts for name in fields)
        check_reserved_names(names, "the parts", also=(PART,))
        titles = {name: f"the field {name.replace(NESTING, '.')!r}" for name in names}
        _check_equal(
            [
                {titles[name]: str(fields.get(name, "none")) for name in names}
                for fields in of_parts
            ],
            "Make them alike with the builders' options, or with transform() or map().",
        )
        _check_equal([source.conventions for source in sources], "Build the parts alike.")
        self.sources = sources
        self.fields = {**of_parts[0], PART: Field((), np.int64)}
        self.starts = np.cumsum([0, *map(len, sources[:-1])])
        self.identity = identity.digest([[source.identity, len(source)] for source in sources])
        self.classes = _common_classes(sources)
        self.unit = sources[0].unit
        self.conventions = {k: v for source in sources for k, v in source.conventions.items()}
        self.background = all(source.background for source in sources)
        self.cuts_patches = all(source.cuts_patches for source in sources)
        self.has_scans = all(source.has_scans for source in sources)
        self.padded = any(source.padded for source in sources)
        self.read_timings = [timings for source in sources for timings in source.read_timings]
        if all(source.preparation == sources[0].preparation for source in sources):
            self.preparation = sources[0].preparation
        self.rows_per_read = min(source.rows_per_read for source in sources)

    def __len__(self) -> int:
        return int(self.starts[-1]) + len(self.sources[-1])

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        """The columns that all parts have, and `source`."""
        of_parts = [
            columns.Columns({k: v for k, v in source.columns.items() if k not in source.added})
            for source in self.sources
        ]
        common = []
        for name in of_parts[0]:
            with suppress(KeyError):
                parts = [of_part[name] for of_part in of_parts]
                if len({values.shape[1:] for values in parts}) == 1:
                    common.append((name, columns.joined(parts)))
        part = np.repeat(np.arange(len(of_parts)), list(map(len, self.sources)))
        return columns.named([(PART, part), *common])

    def groups(self) -> Mapping[str, np.ndarray]:
        """An id is one person in all parts. Parts of the same data share their examples."""
        of_parts = [{_group_title(k): v for k, v in s.groups().items()} for s in self.sources]
        joined = {}
        for title in dict.fromkeys(title for groups in of_parts for title in groups):
            parts = [
                groups[title].reshape(-1)
                if title in groups
                else _single_groups(number, len(source))
                for number, (source, groups) in enumerate(zip(self.sources, of_parts, strict=True))
            ]
            joined[title] = columns.joined(parts)
        first_starts: dict[str, int] = {}
        for source, start in zip(self.sources, self.starts, strict=True):
            first_starts.setdefault(source.identity, start)
        if len(first_starts) < len(self.sources):
            numbers = [first_starts[s.identity] + np.arange(len(s)) for s in self.sources]
            joined["example"] = np.concatenate(numbers)
        return joined

    def facts(self) -> dict[str, object]:
        facts = enumerate(source.facts() for source in self.sources)
        return {f"part {number}, {k}": v for number, of_part in facts for k, v in of_part.items()}

    def spacings(self, index: np.ndarray) -> np.ndarray | None:
        part = self.starts.searchsorted(index, "right") - 1
        spacings = None
        for number, source in enumerate(self.sources):
            of_part = source.spacings(index[part == number] - self.starts[number])
            if of_part is not None:
                if spacings is None:
                    spacings = np.ones((len(index), of_part.shape[1]))
                spacings[part == number] = of_part
        return spacings

    def locate(self, number: int) -> str:
        part = int(np.searchsorted(self.starts, number, "right")) - 1
        return self.sources[part].locate(number - int(self.starts[part]))

    def siblings(self, number: int) -> np.ndarray:
        part = int(np.searchsorted(self.starts, number, "right")) - 1
        return self.starts[part] + self.sources[part].siblings(number - int(self.starts[part]))

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        pooled = [source for source in self.sources if isinstance(source, ThreadedSource)]
        if len(pooled) < len(self.sources):
            yield from self._read_apart(requests)
            return

        def read_block(rows: Rows) -> Block:
            request = self._divided(rows)
            return self._block(
                request, {n: readers[n](part_rows) for n, part_rows in request.asked.items()}
            )

        with ExitStack() as stack:
            readers = [stack.enter_context(source.open()) for source in pooled]
            yield from read_ahead(
                read_block, requests, max(s.workers for s in pooled), self.read_timings
            )

    def _read_apart(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        """Each part gets an iterator of its own rows, and reads ahead in its own way."""
        unanswered: deque[_DividedRequest] = deque()
        queues: list[deque[Rows]] = [deque() for _ in self.sources]

        def take_request() -> bool:
            rows = next(requests, None)
            if rows is None:
                return False
            request = self._divided(rows)
            unanswered.append(request)
            for number, part_rows in request.asked.items():
                queues[number].append(part_rows)
            return True

        def requests_for(number: int) -> Iterator[Rows]:
            idle = 0
            while queues[number] or (idle < _IDLE and take_request()):
                if queues[number]:
                    idle = 0
                    yield queues[number].popleft()
                else:
                    idle += 1

        def blocks_of(number: int) -> Generator[Block, None, None]:
            while True:  # a part that has stopped starts again when it is needed
                yield from self.sources[number].read(requests_for(number))

        with ExitStack() as stack:
            readers = [stack.enter_context(closing(blocks_of(n))) for n in range(len(queues))]
            while unanswered or take_request():
                request = unanswered.popleft()
                yield self._block(request, {n: next(readers[n]) for n in request.asked})

    def _block(self, request: _DividedRequest, blocks: dict[int, Block]) -> Block:
        block = {name: self._merged(name, request, blocks) for name in self.fields if name != PART}
        if request.rows.with_scans:
            block[SCANS] = _listed(SCANS, request, {n: blocks[n][SCANS] for n in blocks})
        request.shared.arrays.clear()  # or a part that keeps its requests would keep this memory
        return block | {PART: request.part}

    def _divided(self, rows: Rows) -> _DividedRequest:
        """Splits a request into one for each part that has rows in it."""
        part = self.starts.searchsorted(rows.index, "right") - 1
        shared = SharedBlock(len(part))
        step = step_of_rows(rows.sizes)
        asked = {}
        for number in np.bincount(part).nonzero()[0].tolist():
            (places,) = (part == number).nonzero()
            start = int(self.starts[number])
            sizes = np.bincount(step[places], minlength=len(rows.sizes))
            asked[number] = Rows(
                index=rows.index[places] - start,
                valid=rows.valid[places],
                bits=rows.bits[places],
                epoch=rows.epoch,
                sizes=sizes[sizes > 0],
                widths=None if rows.widths is None else rows.widths[sizes > 0],
                shared=(shared, places),
                packs=rows.packs and rows.packs.take(places).within(start),
                epoch_bits=None if rows.epoch_bits is None else rows.epoch_bits[places],
                unstacked=rows.unstacked,
                cutter=rows.cutter,
                with_scans=rows.with_scans,
            )
        return _DividedRequest(rows, part, asked, shared)

    def _merged(
        self, name: str, request: _DividedRequest, blocks: dict[int, Block]
    ) -> np.ndarray | Ragged | list[Any]:
        field = self.fields[name]
        pieces = {number: block[name] for number, block in blocks.items()}
        if len(pieces) == 1:
            return next(iter(pieces.values()))
        if any(isinstance(piece, list) for piece in pieces.values()):
            return _listed(name, request, pieces)
        if None in field.shape:
            ragged = {n: as_ragged(piece, request.asked[n].sizes) for n, piece in pieces.items()}
            return self._ragged(name, request, ragged)
        merged = request.shared.array(name, field.shape, field.dtype)
        for number, piece in pieces.items():
            if piece is not merged:
                merged[request.part == number] = as_rows(piece)
        return merged

    def _ragged(self, name: str, request: _DividedRequest, pieces: dict[int, Ragged]) -> Ragged:
        """Merges a field of varying shape, and pads each step to its largest part."""
        sizes = request.rows.sizes
        part = request.part
        step = step_of_rows(sizes)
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


def _listed(name: str, request: _DividedRequest, pieces: dict[int, Any]) -> list[Any]:
    """Merges a field that some part has left unstacked."""
    rows: list[Any] = [None] * len(request.part)
    for number, piece in pieces.items():
        (places,) = (request.part == number).nonzero()
        is_shared = piece is request.shared.arrays.get(name)
        values = each_row(piece[places] if is_shared else piece, request.asked[number].sizes)
        for place, value in zip(places, values, strict=True):
            rows[place] = value
    return rows


def _group_title(title: str) -> str:
    """One title for `patient` and `Patient ID`."""
    return tables.key(title).removesuffix("id")


def _single_groups(part: int, count: int) -> np.ndarray:
    """A group for each example of a part."""
    return np.char.add(f"{part}\x1f", np.arange(count).astype(str))


def _padded(name: str, piece: Ragged, shapes: np.ndarray, fill: object) -> Ragged:
    if fill is None:
        raise DataError(
            f"In one batch, the parts give the field {name!r} different shapes. Pad it to one "
            "shape, or collate it with tfpipe.sources.pad."
        )
    steps = []
    for step, shape in zip(split_steps(piece, piece.shapes[:, 0]), shapes, strict=True):
        steps.append(np.full((len(step), *shape), fill, step.dtype))
        steps[-1][tuple(map(slice, step.shape))] = step
    return Ragged.of(steps)
