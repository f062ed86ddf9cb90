"""What a source is asked to read: one rank's rows of a plan's steps."""

import abc
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from tfpipe.core.blocks import SharedBlock
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError
from tfpipe.memory import recycled_empty
from tfpipe.parallel import threaded_map
from tfpipe.plan.order import GlobalBatches, Packs, Plan, concat_ranges

_LEAST_WINDOW_ROWS = 2**17
_MOST_WINDOW_ROWS = 2**21
_MOST_WINDOWS = 64  # per epoch, since each window hashes every example's number
_STRETCH_ROWS = 2**14  # a rank's rows that are taken from a window at a time


class InScan(NamedTuple):
    """Where a patch lies. `read` gives the voxels of any box of the scan, which has that shape."""

    read: Callable[[tuple[slice, ...]], np.ndarray]
    shape: tuple[int, ...]
    corner: np.ndarray


Cut = Callable[[np.ndarray, str, InScan], None]  # fills the array with that field of one patch


class Cutter(Protocol):
    """The geometry steps for patches, which resample the fields `names` to `size`."""

    @property
    def names(self) -> Collection[str]: ...

    @property
    def size(self) -> tuple[int, ...]: ...

    def draw(self, row_bits: np.ndarray, spacings: np.ndarray) -> list[Cut]: ...


@dataclass(frozen=True)
class Rows:
    """One rank's rows for some consecutive steps of an epoch, end to end.

    Attributes:
        index: Each row's example, by its number in the source.
        valid: False on filler, which repeats a real example.
        bits: A random uint64 for each row's augmentation, the same on any number of ranks.
        sizes: How many rows each step has.
        widths: The length that each step's sequences are padded to, if the plan chooses it.
        packs: The texts in each row, if the plan packs them. `index` is then each row's first.
        epoch_bits: The bits for transforms, if `bits` are those of the first epoch.
        unstacked: The rows go to a transform, so a field may be a list of arrays of any sizes. It
            may also list lazy pictures: objects with a `shape` and a `dtype`, which the transform
            indexes with the box that it needs.
        faults: If it is a dict, damage is skipped. A source may then give a damaged row another
            row's content, and enter the error here under the row's place.
        step: The number of the first step, where damage is skipped.
        cutter: For a source that `cuts_patches`: it gives them moved, as this draws them.
        with_scans: For a source that `has_scans`: the block also gets the column `SCANS`.
    """

    index: np.ndarray
    valid: np.ndarray
    bits: np.ndarray
    epoch: int
    sizes: np.ndarray
    widths: np.ndarray | None = None
    shared: tuple[SharedBlock, np.ndarray] | None = None  # a join's block, and our rows in it
    packs: Packs | None = None
    epoch_bits: np.ndarray | None = None
    unstacked: bool = False
    faults: dict[int, DataError] | None = None
    step: int = 0
    cutter: Cutter | None = None
    with_scans: bool = False

    @property
    def transform_bits(self) -> np.ndarray:
        return self.bits if self.epoch_bits is None else self.epoch_bits

    def take(self, rows: slice, steps: slice) -> "Rows":
        """The request for a slice of the steps, which have that slice of the rows."""
        return Rows(
            # Copied, so that a batch which the user keeps doesn't keep the whole window in memory.
            index=self.index[rows].copy(),
            valid=self.valid[rows].copy(),
            bits=self.bits[rows],
            epoch=self.epoch,
            sizes=self.sizes[steps],
            widths=None if self.widths is None else self.widths[steps],
            packs=self.packs and self.packs.take(rows),
        )

    def split(self) -> list["Rows"]:
        """One request for the first step, and one for the others if there are any."""
        if len(self.sizes) == 1:
            return [self]
        first = self.take(slice(self.sizes[0]), slice(1))
        others = self.take(slice(self.sizes[0], None), slice(1, None))
        return [first, others]

    def with_content_of(self, rows: np.ndarray) -> "Rows":
        """The request in which each row is that one of `rows`."""
        return replace(
            self,
            index=self.index[rows],
            valid=self.valid[rows],
            bits=self.bits[rows],
            packs=self.packs and self.packs.take(rows),
            epoch_bits=None if self.epoch_bits is None else self.epoch_bits[rows],
        )

    def only(self, row: int) -> "Rows":
        """The request for one row, as a step of its own."""
        step = int(np.cumsum(self.sizes).searchsorted(row, "right"))
        widths = None if self.widths is None else self.widths[step : step + 1]
        single = self.with_content_of(np.array([row]))
        return replace(single, sizes=np.ones(1, np.int64), widths=widths, faults=None)

    def without(self, indexes: np.ndarray) -> "Rows":
        """The request in which those examples are filler."""
        if not self.packs:
            return replace(self, valid=self.valid & ~np.isin(self.index, indexes))
        kept = ~np.isin(self.packs.texts, indexes)
        has_texts = np.logical_or.reduceat(kept, self.packs.bounds[:-1])
        return replace(self, valid=self.valid & has_texts, packs=replace(self.packs, kept=kept))

    def examples_in(self, row: int) -> list[int]:
        if not self.packs:
            return [int(self.index[row])]
        packs = self.packs.take(np.array([row]))
        return packs.texts[packs.is_real(np.ones(1, bool))].tolist()

    def room(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike
    ) -> tuple[np.ndarray, Sequence[int]]:
        """An array to read a large field into and to yield, and each row's place in it.

        In a join, it is the joined batch itself, which saves a copy.
        """
        if self.shared is None:
            return recycled_empty((len(self.index), *shape), dtype), range(len(self.index))
        block, places = self.shared
        return block.array(name, shape, dtype), places.tolist()


@dataclass(frozen=True)
class UnsizedPlan(Plan, abc.ABC):
    """The plan of a stream. It must read the items to find its steps, so it makes the requests."""

    @abc.abstractmethod
    def requests(
        self, epochs: range, skip: int, steps_per_read: int
    ) -> Generator[Rows, None, None]:
        """Like `planned_requests`."""

    @abc.abstractmethod
    def first_rows(self, count: int) -> Rows:
        """Like the function `first_rows`."""

    @abc.abstractmethod
    def count_together(self) -> None:
        """Lets the ranks share the counting of the steps. All ranks must call it at once."""


class _Window(NamedTuple):
    """Consecutive steps of an epoch that are laid out together."""

    epoch: int
    steps: range
    first_wanted: int  # later than `steps.start` where a run resumes


def planned_requests(
    plan: Plan,
    world: World,
    epochs: range,
    skip: int,
    steps_per_read: int,
    selection: np.ndarray | None = None,
) -> Generator[Rows, None, None]:
    """`world`'s contiguous slice of each global batch, `steps_per_read` steps at a time.

    Args:
        skip: Steps to leave out at the start, which may be several epochs' worth.
        selection: Each of the plan's examples' number in the source, if those differ.
    """
    if isinstance(plan, UnsizedPlan):
        yield from plan.requests(epochs, skip, steps_per_read)
        return
    rows_per_read = steps_per_read * plan.global_batch_size
    steps_per_stretch = steps_per_read * max(1, _STRETCH_ROWS * world.size // rows_per_read)

    def lay_out(window: _Window) -> tuple[_Window, GlobalBatches]:
        return window, plan.layout(window.epoch, window.steps)

    windows = _windows(plan, epochs, skip)
    if plan.background:
        laid_out = threaded_map(lay_out, windows, 1, depth=2, name="plan")
    else:
        laid_out = (lay_out(window) for window in windows)
    with closing(laid_out):
        for window, batches in laid_out:
            for steps in _cut(range(window.first_wanted, window.steps.stop), steps_per_stretch):
                rows = _rows_of_rank(plan, world, window, batches, steps, selection)
                yield from _in_reads(rows, steps, steps_per_read)


def first_rows(plan: Plan, selection: np.ndarray | None, count: int) -> Rows:
    """A request for up to `count` examples of the first step. It is the same on every rank."""
    if isinstance(plan, UnsizedPlan):
        return plan.first_rows(count)
    with closing(planned_requests(plan, World(), range(1), 0, 1, selection)) as requests:
        rows = next(requests)
    count = min(count, int(rows.valid.sum()))
    return replace(rows.take(slice(count), slice(1)), sizes=np.array([count]))


def _windows(plan: Plan, epochs: range, skip: int) -> Iterator[_Window]:
    """A window is about an eighth of an epoch, if the plan can lay out less than all of it."""
    steps_per_epoch = plan.steps_per_epoch
    rows = min(max(plan.num_examples // 8, _LEAST_WINDOW_ROWS), _MOST_WINDOW_ROWS)
    length = max(rows // plan.global_batch_size, -(-steps_per_epoch // _MOST_WINDOWS))
    skipped_epochs, first_step = divmod(skip, steps_per_epoch)
    for epoch in epochs[skipped_epochs:]:
        if plan.windowed:
            for start in range(first_step, steps_per_epoch, length):
                yield _Window(epoch, range(start, min(start + length, steps_per_epoch)), start)
        else:
            yield _Window(epoch, range(steps_per_epoch), first_step)
        first_step = 0


def _rows_of_rank(
    plan: Plan,
    world: World,
    window: _Window,
    batches: GlobalBatches,
    steps: range,
    selection: np.ndarray | None,
) -> Rows:
    """`world`'s rows in some `steps` of a window, whose global batches are `batches`."""
    start = steps.start - window.steps.start
    stop = steps.stop - window.steps.start
    sizes = np.diff(batches.bounds[start : stop + 1]) // world.size
    cells = concat_ranges(batches.bounds[start:stop] + sizes * world.rank, sizes)
    index = batches.index[cells].astype(np.int64, copy=False)
    packs = batches.packs and batches.packs.take(cells)
    if selection is not None:
        index = selection[index]
        packs = packs and replace(packs, texts=selection[packs.texts])
    places_in_epoch = cells + window.steps.start * plan.global_batch_size
    return Rows(
        index=index,
        valid=batches.valid[cells],
        bits=plan.bits(window.epoch, index, places_in_epoch),
        epoch=window.epoch,
        sizes=sizes,
        widths=None if batches.widths is None else batches.widths[start:stop],
        packs=packs,
    )


def _in_reads(rows: Rows, steps: range, steps_per_read: int) -> Iterator[Rows]:
    """Cuts the `rows` of those steps into requests.

    Requests end at multiples of `steps_per_read`, so that they don't split a `RunPlan`'s runs.
    """
    bounds = np.concatenate([[0], np.cumsum(rows.sizes)])
    for read in _cut(steps, steps_per_read):
        start = read.start - steps.start
        stop = read.stop - steps.start
        yield rows.take(slice(bounds[start], bounds[stop]), slice(start, stop))


def _cut(steps: range, every: int) -> Iterator[range]:
    """`steps`, cut at each multiple of `every`."""
    if steps:
        for start in range(steps.start - steps.start % every, steps.stop, every):
            yield range(max(start, steps.start), min(start + every, steps.stop))


def check_start(start_step: int, steps: int) -> None:
    """`steps` are those of all the epochs asked for. A finished run starts at their end."""
    if start_step > steps:
        raise UsageError(
            f"start_step={start_step:,} lies past the end, after {steps:,} steps. `epochs` counts "
            "from the run's start: raise it, or pass epochs=None."
        )
