"""Bin packing: which texts share a row. It is integer arithmetic, so every machine agrees."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from tfpipe.plan.randomness import ORDER, RUNS, permutation, random_bits

_PATTERNS = 2048  # rows that are worked out one by one; a larger corpus repeats each


def in_order(lengths: np.ndarray, width: int) -> np.ndarray:
    """The bounds of rows that keep the texts' order: a row ends where the next doesn't fit."""
    ends = np.cumsum(lengths)
    following = ends.searchsorted(ends - lengths + width, "right")
    bounds = [0]
    while bounds[-1] < len(lengths):
        bounds.append(int(following[bounds[-1]]))
    return np.array(bounds)


class Packer:
    """Packs texts whose lengths run from 1 to `width`, in another way for each key.

    The texts are sorted by length and cut into groups of `repeats`. Only each group's longest is
    packed, and every row that results stands for `repeats` rows. That wastes at most `repeats`
    rows, and makes the work in Python independent of the corpus's size.
    """

    def __init__(self, lengths: np.ndarray, width: int) -> None:
        self.lengths, self.width = lengths, width
        self.repeats = max(1, int(lengths.sum()) // width // _PATTERNS)
        self.groups = np.sort(lengths)[::-1][:: self.repeats].copy()

    def patterns(self, *key: int) -> list[list[int]]:
        """The patterns: for each packed row of groups, the lengths in it."""
        return list(_Stock(self.groups, key).rows(self.width))

    def rows(self, patterns: list[list[int]], *key: int) -> tuple[np.ndarray, np.ndarray]:
        """The texts in their rows' order, and the rows' bounds."""
        count, repeats = len(self.lengths), self.repeats
        texts = permutation(count, ORDER, *key)
        shortfall = (self.width - self.lengths).astype(np.min_scalar_type(self.width))
        texts = texts[np.argsort(shortfall[texts], kind="stable")]  # a radix sort, up to 16 bits
        group = np.empty(len(self.groups), np.int64)
        group[np.argsort(-np.concatenate(patterns), kind="stable")] = np.arange(len(group))
        copy, places, sizes, first = np.arange(repeats)[:, None], [], [], 0
        for pattern in patterns:
            place = group[first : (first := first + len(pattern))] * repeats + copy
            places.append(place[place < count])  # the last group may be short
            sizes.append((place < count).sum(axis=1))
        counts = np.concatenate(sizes)
        return texts[np.concatenate(places)], np.append(0, np.cumsum(counts[counts > 0]))


class _Stock:
    """The lengths that are still to be packed."""

    def __init__(self, lengths: np.ndarray, key: tuple[int, ...]) -> None:
        self.left, self.longest = np.bincount(lengths), int(lengths.max())
        self.shuffled = deque(lengths[permutation(len(lengths), RUNS, *key)].tolist())
        self.chances = iter(random_bits(np.arange(len(lengths)), RUNS, *key, 1).tolist())
        self.reserve = int(np.sort(lengths)[len(lengths) // 2]) * 3 // 2

    def rows(self, width: int) -> Iterator[list[int]]:
        """Each row starts with the longest text left, since that is the hardest to place later."""
        while self.longest:
            room = width - self.longest
            row = [self._take(self.longest)]
            while room and (more := self._random(room) or self._exact(room) or self._best(room)):
                row += more
                room -= sum(more)
            yield row

    def _take(self, length: int) -> int:
        self.left[length] -= 1
        while self.longest and not self.left[self.longest]:
            self.longest -= 1
        return length

    def _random(self, room: int) -> list[int]:
        """Any text that leaves room for about two more, which can then fill the row exactly."""
        while self.shuffled and not self.left[self.shuffled[0]]:
            self.shuffled.popleft()
        self.shuffled.rotate(-1)
        fits = self.shuffled and room - self.shuffled[-1] >= self.reserve
        return [self._take(self.shuffled[-1])] if fits else []

    def _exact(self, room: int) -> list[int]:
        """One or two texts that fill the row. Common lengths are the likeliest."""
        if room > 2 * self.longest:
            return []
        if room <= self.longest and self.left[room]:
            return [self._take(room)]
        short = np.arange(max(room - self.longest, 1), room // 2 + 1)
        ways = np.cumsum(self.left[short] * (self.left[room - short] - (2 * short == room)))
        if not len(ways) or not ways[-1]:
            return []
        first = int(short[ways.searchsorted(next(self.chances) % int(ways[-1]), "right")])
        return [self._take(room - first), self._take(first)]

    def _best(self, room: int) -> list[int]:
        """The longest text that fits."""
        fitting = self.left[: min(room, self.longest) + 1].nonzero()[0]
        return [self._take(int(fitting[-1]))] if len(fitting) else []
