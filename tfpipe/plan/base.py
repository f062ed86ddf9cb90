"""The basic plan, a full permutation in each epoch, which all other plans subclass."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from tfpipe.errors import UsageError, check_choice, check_int
from tfpipe.parallel import threaded
from tfpipe.plan.randomness import AUGMENT, ORDER, RUNS, permutation, random_bits
from tfpipe.plan.rows import Packs, Rows, spans
from tfpipe.world import World

FOREVER = 2**62  # the count of epochs or examples that stands for no end
_SMALL_WINDOW, _WINDOW = 2**17, 2**21  # rows that are laid out at a time: an eighth of an epoch
_MOST_WINDOWS = 64  # per epoch, since each window hashes every example's number
_STRETCH = 2**14  # a rank's rows that are taken from a window at a time


@dataclass(frozen=True)
class Layout:
    """Some steps' global batches, end to end: step `s` is `index[bounds[s]:bounds[s + 1]]`."""

    index: np.ndarray
    valid: np.ndarray
    bounds: np.ndarray
    widths: np.ndarray | None = None  # the length that each step's sequences are padded to
    packs: Packs | None = None  # the texts in each row


class Cells(NamedTuple):
    """The cells (a row of a step) that one data set fills in an epoch.

    Cell `i` is in `step[i]`, where it is number `row[i]` of the data set's `rows[i]` rows.
    """

    step: np.ndarray
    row: np.ndarray
    rows: np.ndarray

    @classmethod
    def of_batches(cls, count: int, rows: int) -> "Cells":
        """The first `count` cells of an epoch whose batches all belong to one data set."""
        return cls(*np.divmod(np.arange(count), rows), np.full(count, rows))


@dataclass(frozen=True)
class Plan:
    """The order of examples that are numbered from 0. It knows nothing else about them.

    A builder subclasses it where some examples are cheaper to read together. A plan that draws
    examples (`DrawnPlan`) asks the builder's plan, its `base`, to assign them to rows with `deal`.
    """

    num_examples: int
    global_batch_size: int
    seed: int = 0
    shuffle: bool = True
    remainder: str = "pad"

    def __post_init__(self) -> None:
        check_int("global_batch_size", self.global_batch_size)
        check_int("seed", self.seed, 0)
        check_choice("shuffle", self.shuffle, (True, False))
        check_choice("remainder", self.remainder, ("pad", "drop"))
        if self.remainder == "drop" and self.num_examples < self.global_batch_size:
            raise UsageError(
                f"{self.num_examples} examples don't fill a batch of {self.global_batch_size}, so "
                "remainder='drop' leaves nothing. Use remainder='pad' or a smaller batch."
            )

    @property
    def base(self) -> "Plan":
        """The builder's own plan over the same examples."""
        return self

    @property
    def size(self) -> int:
        """How many examples there are to draw from."""
        return self.base.num_examples

    @property
    def examples_per_epoch(self) -> int:
        return self.num_examples

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.num_examples, self.global_batch_size)
        return whole + bool(rest and self.remainder == "pad")

    @property
    def has_filler(self) -> bool:
        """Whether any batch may hold filler rows."""
        unknown = self.num_examples == FOREVER or self.slots or self.rows_vary
        return self.remainder == "pad" and bool(
            unknown or self.num_examples % self.global_batch_size
        )

    @property
    def rows_vary(self) -> bool:
        """Whether steps differ in their number of rows."""
        return False

    @property
    def slots(self) -> int | None:
        """If rows pack several examples, the length of fields that have an entry for each."""
        return None

    @property
    def windowed(self) -> bool:
        """Whether some steps can be laid out without the rest of their epoch."""
        return True

    @property
    def background(self) -> bool:
        """Whether another thread may work out the order while the user's loop runs."""
        return True

    def settings(self) -> dict[str, object]:
        """The options that decide the order, which a resume must keep."""
        held = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        del held["num_examples"]
        return {name: np.asarray(value).tolist() for name, value in held.items()}

    def as_earlier(self) -> "Plan":
        """The plan that the same arguments gave in tfpipe 0.2.0, whose runs keep their order."""
        return self

    def count_together(self) -> None:
        """Lets a stream's ranks share the counting of its steps. All ranks must call it at once."""

    def examples_in(self, epoch: int, steps: range) -> int:
        size, count = self.global_batch_size, self.num_examples
        return min(steps.stop * size, count) - min(steps.start * size, count)

    def length(self, epochs: range, skip: int) -> int | None:
        """How many steps `rows` gives, if that is known without reading."""
        return max(len(epochs) * self.steps_per_epoch - skip, 0)

    def once(self) -> "Plan":
        """The cheapest plan over the same examples that holds each of them once."""
        return replace(self, shuffle=False, remainder="pad")

    def select(self, positions: np.ndarray) -> "Plan":
        """The same kind of plan over those examples, which it numbers from 0 again."""
        return replace(self, num_examples=len(positions))

    def join(self, plans: Sequence["Plan"]) -> "Plan":
        """The same kind of plan over the examples of all `plans`, end to end."""
        return replace(self, num_examples=sum(plan.num_examples for plan in plans))

    def order(self, epoch: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The epoch's examples from place `start` to `stop`, without filler."""
        if not self.shuffle:
            return np.arange(start, self.num_examples if stop is None else stop)
        return permutation(self.num_examples, ORDER, self.seed, epoch, start=start, stop=stop)

    def draws(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """Like `order`, for a mixture to `deal`. Consecutive draws are cheap to read together."""
        return self.order(epoch, start, stop)

    def deal(self, examples: np.ndarray, cells: Cells, *key: int) -> np.ndarray:
        """Reorders randomly drawn examples among the `cells` that they fill, for cheap reading."""
        return examples

    def filler(self, order: np.ndarray, count: int) -> np.ndarray:
        """`count` examples from the epoch's start, so that filler is as varied as real rows."""
        return np.resize(order[:count], count)

    def widths(self, index: np.ndarray, bounds: np.ndarray) -> np.ndarray | None:
        """What each step's sequences are padded to."""
        return None

    def layout(self, epoch: int, steps: range | None = None) -> Layout:
        """The whole epoch, or some `steps` of it if the plan is `windowed`."""
        steps = steps or range(self.steps_per_epoch)
        bounds = np.arange(len(steps) + 1) * self.global_batch_size
        start = steps.start * self.global_batch_size
        index = self.order(epoch, start, min(start + int(bounds[-1]), self.num_examples))
        valid = np.arange(bounds[-1]) < len(index)
        if missing := len(valid) - len(index):
            first = self.order(epoch, 0, missing) if start else index
            index = np.concatenate([index, self.base.filler(first, missing)])
        return Layout(index, valid, bounds, self.base.widths(index, bounds))

    def bits(self, epoch: int, index: np.ndarray, places: np.ndarray) -> np.ndarray:
        """64 random bits for each row's augmentation."""
        return random_bits(index, AUGMENT, self.seed, epoch)

    def rows(
        self, world: World, epochs: range, skip: int, block: int, numbers: np.ndarray | None = None
    ) -> Generator[Rows, None, None]:
        """`world`'s contiguous slice of each global batch, `block` steps at a time.

        Args:
            skip: Steps to leave out at the start, which may be several epochs' worth.
            numbers: For a selection, each example's number in the source.
        """
        stretch = block * max(1, _STRETCH * world.size // (block * self.global_batch_size))

        def lay_out(window: tuple[int, range, int]) -> Iterator[Rows]:
            return requests(self.layout(*window[:2]), *window)

        def requests(layout: Layout, epoch: int, steps: range, first: int) -> Iterator[Rows]:
            for some in _cuts(range(first, steps.stop), stretch):
                start, stop = some.start - steps.start, some.stop - steps.start
                sizes = np.diff(layout.bounds[start : stop + 1]) // world.size
                cells = spans(layout.bounds[start:stop] + sizes * world.rank, sizes)
                index = layout.index[cells].astype(np.int64, copy=False)
                packs = layout.packs and layout.packs.take(cells)
                if numbers is not None:
                    index = numbers[index]
                    packs = packs and replace(packs, texts=numbers[packs.texts])
                bits = self.bits(epoch, index, cells + steps.start * self.global_batch_size)
                widths = None if layout.widths is None else layout.widths[start:stop]
                rows = Rows(index, layout.valid[cells], bits, epoch, sizes, widths, packs=packs)
                yield from _in_blocks(rows, some, block)

        windows = self._windows(epochs, skip)
        if not self.background:
            yield from (rows for window in windows for rows in lay_out(window))
            return
        with closing(threaded(lay_out, windows, 1, depth=2, name="plan")) as ready:
            yield from (rows for window in ready for rows in window)

    def _windows(self, epochs: range, skip: int) -> Iterator[tuple[int, range, int]]:
        """For each window of steps: its epoch, its steps, and the first of them to yield."""
        total = self.steps_per_epoch
        rows = min(max(self.num_examples // 8, _SMALL_WINDOW), _WINDOW)
        length = max(rows // self.global_batch_size, -(-total // _MOST_WINDOWS))
        for epoch in epochs[skip // total :]:
            if self.windowed:
                for start in range(skip % total, total, length):
                    yield epoch, range(start, min(start + length, total)), start
            else:
                yield epoch, range(total), skip % total
            skip = 0


def check_start(start_step: int, steps: int) -> None:
    """`steps` are those of all the epochs asked for. A finished run starts at their end."""
    if start_step > steps:
        raise UsageError(
            f"start_step={start_step:,} lies past the end, after {steps:,} steps. `epochs` counts "
            "from the run's start: raise it, or pass epochs=None."
        )


def _cuts(steps: range, every: int) -> Iterator[range]:
    """`steps`, cut at each multiple of `every`."""
    for start in range(steps.start - steps.start % every, steps.stop, every) if steps else ():
        yield range(max(start, steps.start), min(start + every, steps.stop))


def _in_blocks(rows: Rows, steps: range, block: int) -> Iterator[Rows]:
    """Cuts the `rows` of those steps into requests.

    Requests end at multiples of `block` steps, so that they don't split a `RunPlan`'s runs.
    """
    bounds = np.concatenate([[0], np.cumsum(rows.sizes)])
    for some in _cuts(steps, block):
        start, stop = some.start - steps.start, some.stop - steps.start
        yield rows.some(slice(bounds[start], bounds[stop]), slice(start, stop))


@dataclass(frozen=True)
class RunPlan(Plan):
    """Shuffles runs of neighbouring examples: for `run_length` steps, a row follows one run."""

    run_length: int = 1

    def order(self, epoch: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        if not self.shuffle or self.run_length == 1:
            return super().order(epoch, start, stop)
        count, rows, length = self.num_examples, self.global_batch_size, self.run_length
        stop, group = count if stop is None else stop, rows * length
        low, high = start - start % group, min(stop + -stop % group, count)
        runs = permutation(
            count // length, ORDER, self.seed, epoch, start=low // length, stop=high // length
        )
        order = np.arange(low, high)
        order[: len(runs) * length] = (runs[:, None] * length + np.arange(length)).ravel()
        # Shift the runs' boundaries in each epoch, so that runs hold different examples.
        order = (order + int(random_bits(np.zeros(1), RUNS, self.seed, epoch)[0]) % count) % count
        cell = np.arange(high - low)
        dealt = np.empty_like(order)
        dealt[np.argsort(cell // group * rows + cell % rows, kind="stable")] = order
        return dealt[start - low : stop - low]
