"""A full permutation each epoch, and what all other plans have in common with it."""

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

FOREVER = 2**62  # as a count of epochs or examples
_WINDOW = 2**21  # rows that are laid out at a time
_MOST_WINDOWS = 64  # in an epoch, since each one hashes every example's number


@dataclass(frozen=True)
class Layout:
    """Some steps' global batches, end to end: step `s` is `index[bounds[s]:bounds[s + 1]]`."""

    index: np.ndarray
    valid: np.ndarray
    bounds: np.ndarray
    widths: np.ndarray | None = None  # of each step's sequences
    packs: Packs | None = None  # the texts in each row


class Cells(NamedTuple):
    """Places in an epoch: each is `row` of the `rows` that one data set has in `step`."""

    step: np.ndarray
    row: np.ndarray
    rows: np.ndarray

    @classmethod
    def of_batches(cls, count: int, rows: int) -> "Cells":
        """The first `count` places of an epoch that one data set has to itself."""
        return cls(*np.divmod(np.arange(count), rows), np.full(count, rows))


@dataclass(frozen=True)
class Plan:
    """It numbers its examples from 0, and knows nothing else about them.

    A builder subclasses it where some examples are cheaper together. A plan that draws examples
    (`DrawnPlan`) asks the builder's plan, its `base`, to `deal` them.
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
    def rows_vary(self) -> bool:
        return False

    @property
    def slots(self) -> int | None:
        """Where a row packs several examples: the length of fields with an entry for each."""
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

    def count_together(self) -> None:
        """All ranks call this at once, so that a plan without a length can share the counting."""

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
        """Like `order`, for examples that will be dealt. A stretch of them is cheap to read."""
        return self.order(epoch, start, stop)

    def deal(self, examples: np.ndarray, cells: Cells, *key: int) -> np.ndarray:
        """Rearranges examples, which were drawn in random order, for the cells that they fill."""
        return examples

    def filler(self, order: np.ndarray, count: int) -> np.ndarray:
        """The epoch's start again, so that filler rows are as varied as real ones."""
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
            numbers: What the source calls each of the plan's examples.
        """

        def lay_out(window: tuple[int, range, int]) -> Iterator[Rows]:
            epoch, steps, first = window
            layout = self.layout(epoch, steps)
            sizes = np.diff(layout.bounds) // world.size
            cells = spans(layout.bounds[:-1] + sizes * world.rank, sizes)
            index = layout.index[cells] if numbers is None else numbers[layout.index[cells]]
            bits = self.bits(epoch, index, cells + steps.start * self.global_batch_size)
            packs = layout.packs and layout.packs.take(cells)
            if packs and numbers is not None:
                packs = replace(packs, texts=numbers[packs.texts])
            rows = Rows(index, layout.valid[cells], bits, epoch, sizes, layout.widths, packs=packs)
            return _in_blocks(rows, steps.start, first, block)

        windows = self._windows(epochs, skip)
        if not self.background:
            yield from (rows for window in windows for rows in lay_out(window))
            return
        with closing(threaded(lay_out, windows, 1, depth=2, name="plan")) as ready:
            yield from (rows for window in ready for rows in window)

    def _windows(self, epochs: range, skip: int) -> Iterator[tuple[int, range, int]]:
        """Each one's epoch and steps, and the first of them that is wanted."""
        total = self.steps_per_epoch
        length = max(_WINDOW // self.global_batch_size, -(-total // _MOST_WINDOWS))
        for epoch in epochs[skip // total :]:
            if self.windowed:
                for start in range(skip % total, total, length):
                    yield epoch, range(start, min(start + length, total)), start
            else:
                yield epoch, range(total), skip % total
            skip = 0


def _in_blocks(rows: Rows, offset: int, first: int, block: int) -> Iterator[Rows]:
    """`rows` begin at step `offset`. Blocks end at multiples of `block`, where runs end too."""
    bounds = np.concatenate([[0], np.cumsum(rows.sizes)])
    while (step := first - offset) < len(rows.sizes):
        first += block - first % block
        steps = slice(step, min(first - offset, len(rows.sizes)))
        yield rows.some(slice(bounds[steps.start], bounds[steps.stop]), steps)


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
        # Move the cuts between runs, so that the same examples don't always travel together.
        order = (order + int(random_bits(np.zeros(1), RUNS, self.seed, epoch)[0]) % count) % count
        cell = np.arange(high - low)
        dealt = np.empty_like(order)
        dealt[np.argsort(cell // group * rows + cell % rows, kind="stable")] = order
        return dealt[start - low : stop - low]
