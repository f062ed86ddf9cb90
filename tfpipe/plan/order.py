"""The basic plan, a full permutation in each epoch, which all other plans subclass."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from tfpipe.arguments import check_choice, check_int
from tfpipe.errors import UsageError
from tfpipe.plan.randomness import AUGMENT, ORDER, RUNS, permutation, random_bits

FOREVER = 2**62  # the count of epochs or examples that stands for no end


def concat_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges [start, start + size), end to end."""
    ends = np.cumsum(sizes)
    numbers = np.arange(ends[-1])
    numbers += np.repeat(starts - ends + sizes, sizes)
    return numbers


@dataclass(frozen=True)
class Packs:
    """Rows that each hold several texts. Row `r` has the entries `bounds[r]` to `bounds[r + 1]`.

    Attributes:
        texts: Each entry's text, by its number in the source.
        offsets, lengths: The range of the text's tokens, which is all unless it was cut in pieces.
        slots: More than the number of entries in any row of any epoch.
        first: The number that batches give to the source's text 0. It is above 0 in a join.
        kept: False for each entry that is left out, and so becomes padding. None if all are kept.
    """

    bounds: np.ndarray
    texts: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    width: int
    slots: int
    first: int = 0
    kept: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> "Packs":
        starts = self.bounds[:-1][rows]
        counts = self.bounds[1:][rows] - starts
        entries = concat_ranges(starts, counts)
        return Packs(
            bounds=np.append(0, np.cumsum(counts)),
            texts=self.texts[entries],
            offsets=self.offsets[entries],
            lengths=self.lengths[entries],
            width=self.width,
            slots=self.slots,
            first=self.first,
            kept=None if self.kept is None else self.kept[entries],
        )

    def is_real(self, valid: np.ndarray) -> np.ndarray:
        """For each entry, whether it is an example. `valid` has a bool for each row."""
        real = np.repeat(valid, np.diff(self.bounds))
        return real if self.kept is None else real & self.kept

    def within(self, first: int) -> "Packs":
        """For the part of a join whose texts begin at `first`."""
        return replace(self, texts=self.texts - first, first=self.first + first)

    def places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each entry's row, slot and first column. An empty text takes one column of padding."""
        row = np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))
        first_in_row = self.bounds[row]
        slot = np.arange(len(row)) - first_in_row
        columns = np.maximum(self.lengths, 1)
        columns_before = np.cumsum(columns) - columns
        return row, slot, columns_before - columns_before[first_in_row]


@dataclass(frozen=True)
class GlobalBatches:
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
    def rows_vary(self) -> bool:
        """Whether steps differ in their number of rows."""
        return False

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
        names = [option.name for option in fields(self) if option.repr]
        names.remove("num_examples")
        return {name: np.asarray(getattr(self, name)).tolist() for name in names}

    def examples_in(self, epoch: int, steps: range) -> int:
        start = min(steps.start * self.global_batch_size, self.num_examples)
        stop = min(steps.stop * self.global_batch_size, self.num_examples)
        return stop - start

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

    def layout(self, epoch: int, steps: range | None = None) -> GlobalBatches:
        """The whole epoch, or some `steps` of it if the plan is `windowed`."""
        steps = steps or range(self.steps_per_epoch)
        bounds = np.arange(len(steps) + 1) * self.global_batch_size
        start = steps.start * self.global_batch_size
        index = self.order(epoch, start, min(start + int(bounds[-1]), self.num_examples))
        valid = np.arange(bounds[-1]) < len(index)
        missing = len(valid) - len(index)
        if missing:
            epoch_start = self.order(epoch, 0, missing) if start else index
            index = np.concatenate([index, self.base.filler(epoch_start, missing)])
        return GlobalBatches(index, valid, bounds, self.base.widths(index, bounds))

    def bits(self, epoch: int, index: np.ndarray, places: np.ndarray) -> np.ndarray:
        """64 random bits for each row's augmentation."""
        return random_bits(index, AUGMENT, self.seed, epoch)


@dataclass(frozen=True)
class RunPlan(Plan):
    """Shuffles runs of neighbouring examples: for `run_length` steps, a row follows one run."""

    run_length: int = 1

    def steps_in_whole_runs(self, steps: int) -> int:
        """`steps`, rounded down so that a read of that many cuts no run. It is at least one run."""
        return max(steps // self.run_length, 1) * self.run_length

    def order(self, epoch: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        if not self.shuffle or self.run_length == 1:
            return super().order(epoch, start, stop)
        if stop is None:
            stop = self.num_examples

        # A group is `run_length` steps, and holds a whole run in each row. Lay out whole groups.
        group_size = self.global_batch_size * self.run_length
        low = start - start % group_size
        high = min(stop + -stop % group_size, self.num_examples)
        runs = permutation(
            self.num_examples // self.run_length,
            ORDER,
            self.seed,
            epoch,
            start=low // self.run_length,
            stop=high // self.run_length,
        )
        in_runs = (runs[:, None] * self.run_length + np.arange(self.run_length)).ravel()
        order = np.arange(low, high)  # the examples after the last whole run stay where they are
        order[: len(in_runs)] = in_runs

        # Shift the runs' boundaries in each epoch, so that runs hold different examples.
        shift = int(random_bits(np.zeros(1), RUNS, self.seed, epoch)[0]) % self.num_examples
        order = (order + shift) % self.num_examples

        cell = np.arange(high - low)
        run_of_cell = cell // group_size * self.global_batch_size + cell % self.global_batch_size
        dealt = np.empty_like(order)
        dealt[np.argsort(run_of_cell, kind="stable")] = order
        return dealt[start - low : stop - low]
