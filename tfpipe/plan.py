"""Which example lands in which row of which step.

A plan is a pure function of the data's sizes, the seed, the epoch and the global batch size.
Its randomness is SplitMix64, spelled out here because the order must outlive NumPy's streams.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np

from tfpipe.errors import UsageError, check_choice, check_int
from tfpipe.world import World

# Independent random streams. Stored runs depend on these numbers.
ORDER, AUGMENT, RUNS, SPLIT, BATCHES = range(5)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _splitmix(state: np.ndarray, draws: np.ndarray) -> np.ndarray:
    x = state + (draws + np.uint64(1)) * _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def random_bits(items: np.ndarray, *key: int) -> np.ndarray:
    """A uint64 per item that depends on the item and `key` alone. Distinct items never tie."""
    state = np.zeros(1, np.uint64)
    for part in key:
        state = _splitmix(state, np.array([int(part) % 2**64], np.uint64))
    return _splitmix(state, items.astype(np.uint64))


def uniform(items: np.ndarray, *key: int) -> np.ndarray:
    """Like `random_bits`, as floats from 0 up to 1."""
    return (random_bits(items, *key) >> np.uint64(11)) / 2.0**53


def permutation(count: int, *key: int) -> np.ndarray:
    return np.argsort(random_bits(np.arange(count), *key))


@dataclass(frozen=True)
class Layout:
    """One epoch's global batches, end to end: step `s` is `index[bounds[s]:bounds[s + 1]]`."""

    index: np.ndarray
    valid: np.ndarray
    bounds: np.ndarray


@dataclass(frozen=True)
class Plan:
    """A full permutation each epoch. Subclasses override `order`, or `layout`."""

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
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.num_examples, self.global_batch_size)
        return whole + bool(rest and self.remainder == "pad")

    @property
    def rows_vary(self) -> bool:
        return False

    def settings(self) -> dict[str, object]:
        """The options that decide the order, which a resume must keep."""
        held = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        del held["num_examples"]
        return {name: np.asarray(value).tolist() for name, value in held.items()}

    def once(self) -> "Plan":
        """The cheapest plan over the same data that leaves no example out."""
        return replace(self, shuffle=False, remainder="pad")

    def order(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.num_examples)
        return permutation(self.num_examples, ORDER, self.seed, epoch)

    def layout(self, epoch: int) -> Layout:
        bounds = np.arange(self.steps_per_epoch + 1) * self.global_batch_size
        # Filler rows wrap round to the epoch's start, so that they are as varied as real ones.
        index = np.resize(self.order(epoch), bounds[-1])
        return Layout(index, np.arange(len(index)) < self.num_examples, bounds)

    def bits(self, rows: "Rows") -> np.ndarray:
        """64 random bits for each row's augmentation."""
        return random_bits(rows.index, AUGMENT, self.seed, rows.epoch)


def seed_pairs(bits: np.ndarray) -> np.ndarray:
    """Two 32-bit seeds for each row, as int64."""
    return bits.astype("<u8").view("<u4").reshape(-1, 2).astype(np.int64)


def parts(sizes: np.ndarray) -> list[slice]:
    ends = np.cumsum(sizes).tolist()
    return list(map(slice, [0, *ends], ends))


@dataclass(frozen=True)
class RunPlan(Plan):
    """Shuffles runs of neighbouring examples: for `run_length` steps, a row follows one run."""

    run_length: int = 1

    def order(self, epoch: int) -> np.ndarray:
        if not self.shuffle or self.run_length == 1:
            return super().order(epoch)
        count, rows, length = self.num_examples, self.global_batch_size, self.run_length
        runs = permutation(count // length, ORDER, self.seed, epoch)
        order = np.arange(count)
        order[: len(runs) * length] = (runs[:, None] * length + np.arange(length)).ravel()
        # Move the cuts between runs, so that the same examples don't always travel together.
        order = (order + int(random_bits(np.zeros(1), RUNS, self.seed, epoch)[0]) % count) % count
        cell = np.arange(count)
        window, row = cell // (rows * length), cell % rows
        dealt = np.empty_like(order)
        dealt[np.argsort(window * rows + row, kind="stable")] = order
        return dealt


@dataclass(frozen=True)
class Rows:
    """One rank's rows for some consecutive steps of an epoch, end to end."""

    plan: Plan
    layout: Layout
    epoch: int
    steps: range  # within the epoch
    sizes: np.ndarray  # of each step
    cells: np.ndarray  # places in the layout

    @property
    def index(self) -> np.ndarray:
        return self.layout.index[self.cells]

    @property
    def valid(self) -> np.ndarray:
        return self.layout.valid[self.cells]


def rank_rows(plan: Plan, world: World, start: int, stop: int, block: int = 1) -> Iterator[Rows]:
    """`world`'s contiguous slice of each global batch in steps [start, stop), `block` at a time."""
    per_epoch = plan.steps_per_epoch
    for epoch in range(start // per_epoch, -(-stop // per_epoch)):
        layout = plan.layout(epoch)
        sizes = np.diff(layout.bounds) // world.size
        firsts = layout.bounds[:-1] + sizes * world.rank
        step, last = max(start - epoch * per_epoch, 0), min(stop - epoch * per_epoch, per_epoch)
        while step < last:
            end = min(step - step % block + block, last)
            cells = spans(firsts[step:end], sizes[step:end])
            yield Rows(plan, layout, epoch, range(step, end), sizes[step:end], cells)
            step = end


def spans(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges [start, start + size), end to end."""
    ends = np.cumsum(sizes)
    return np.repeat(starts - ends + sizes, sizes) + np.arange(ends[-1])
