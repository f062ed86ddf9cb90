"""SplitMix64, written out because stored runs depend on it and NumPy's streams may change."""

import functools
import math

import numpy as np

# Independent random streams. Stored runs depend on these numbers.
ORDER, AUGMENT, RUNS, SPLIT, BATCHES, PARTS, STEPS = range(7)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 2**16  # hashes at a time, which fit the processor's cache


def _splitmix(state: np.ndarray, draws: np.ndarray) -> np.ndarray:
    x = draws + np.uint64(1)
    x *= _GOLDEN
    x += state
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


@functools.lru_cache(256)
def _state(key: tuple[int, ...]) -> np.ndarray:
    """The generator's state for a key. Keys that differ only at the end share cached work."""
    if not key:
        return np.zeros(1, np.uint64)
    return _splitmix(_state(key[:-1]), np.array([int(key[-1]) % 2**64], np.uint64))


def random_bits(items: np.ndarray, *key: int) -> np.ndarray:
    """A uint64 per item that depends on the item and `key` alone. Distinct items never tie."""
    return _splitmix(_state(key), items.astype(np.uint64))


def bits_before(bits: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Given `random_bits(items, *key)`, returns `random_bits(items - distance, *key)`."""
    x = bits.astype(np.uint64)
    # Undo the hash, last operation first.
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        x ^= (x >> np.uint64(shift)) ^ (x >> np.uint64(2 * shift))
        x *= np.uint64(pow(factor, -1, 2**64))
    return _splitmix(x, ~distance.astype(np.uint64))  # it adds 1, and ~d + 1 is -d


def uniform(items: np.ndarray, *key: int) -> np.ndarray:
    """Like `random_bits`, as floats from 0 up to 1."""
    return (random_bits(items, *key) >> np.uint64(11)) / 2.0**53


def permutation(count: int, *key: int, start: int = 0, stop: int | None = None) -> np.ndarray:
    """The numbers below `count`, sorted by their hashes, from place `start` to `stop`.

    Hashes are uniform, so those places hold the numbers whose hash lies in a known range. One pass
    counts the hashes below that range and keeps those inside it, and needs no memory for the rest.
    """
    stop = count if stop is None else min(stop, count)
    if 2 * (stop - start) >= count or count <= _BLOCK:
        bits = np.empty(count, np.uint64)
        for first in range(0, count, _BLOCK):
            last = min(first + _BLOCK, count)
            bits[first:last] = random_bits(np.arange(first, last), *key)
        return np.argsort(bits)[start:stop]
    state = _state(key)
    margin = 2 * math.isqrt(count)  # at least four standard deviations
    while True:
        low = np.uint64(max(start - margin, 0) * 2**64 // count)
        high = np.uint64(min((stop + margin) * 2**64 // count, 2**64 - 1))
        below = 0
        kept = []
        for first in range(0, count, _BLOCK):
            numbers = np.arange(first, min(first + _BLOCK, count), dtype=np.uint64)
            bits = _splitmix(state, numbers)
            is_below = bits < low
            below += int(np.count_nonzero(is_below))
            kept.append(numbers[(bits <= high) ^ is_below].view(np.int64))
        inside = np.concatenate(kept)
        if below <= start and stop <= below + len(inside):
            order = np.argsort(random_bits(inside, *key))
            return inside[order[start - below : stop - below]]
        margin *= 2


def seed_pairs(bits: np.ndarray) -> np.ndarray:
    """Two 32-bit seeds for each row, as int64."""
    return bits.astype("<u8").view("<u4").reshape(-1, 2).astype(np.int64)
