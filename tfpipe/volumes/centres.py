"""Where a patch lies: anywhere in its scan, or around a labelled voxel."""

import functools
import math

import numpy as np

from tfpipe.errors import DataError
from tfpipe.imaging.volume import Chunks, Fetch, Triple, sides
from tfpipe.plan import uniform
from tfpipe.volumes.patients import BLOCK

_LEAST, _MOST = 2**13, 2**18  # candidates of a class, by the scan's size
_MOST_CLASSES = 1024
_PATCH = 6  # the number of this random stream, beside the plan's; changing it moves all patches


def candidates(mask: Fetch, shape: Triple, name: str) -> np.ndarray:
    """For each class in the scan, a row of its voxels' flat indices, evenly spread over them all.

    A class is a label above 0 in one channel. In a soft mask, it is the values from 0.5 up.
    """
    blocks = Chunks(shape, BLOCK)

    @functools.lru_cache(1)
    def labelled(number: int) -> dict[tuple[int, int], np.ndarray]:
        found: dict[tuple[int, int], np.ndarray] = {}
        for channel, block in enumerate(mask(blocks[number]).T):  # most files have x fastest
            flat = np.ascontiguousarray(block >= 0.5 if block.dtype.kind == "f" else block).ravel()
            at = np.flatnonzero(flat > 0)
            at = at[np.argsort(flat[at], kind="stable")]
            cuts = np.flatnonzero(np.diff(flat[at])) + 1
            found |= {(channel, int(flat[own[0]])): own for own in np.split(at, cuts) if len(own)}
        return found

    counts: dict[tuple[int, int], int] = {}
    for number in range(len(blocks)):
        counts |= {kind: counts.get(kind, 0) + len(at) for kind, at in labelled(number).items()}
        if len(counts) > _MOST_CLASSES:
            raise DataError(
                f"{name} has over {_MOST_CLASSES:,} classes, too many for foreground=. If they "
                "number objects, give a mask of their classes."
            )
    kept = min(max(math.prod(shape) >> 14, _LEAST), _MOST)
    ranks = {kind: (np.arange(kept) + 0.5) * (counts[kind] / kept) // 1 for kind in sorted(counts)}
    chosen: dict[tuple[int, int], list[np.ndarray]] = {kind: [] for kind in ranks}
    for number, box in enumerate(blocks):
        for kind, at in labelled(number).items():
            own = ranks[kind][(ranks[kind] >= 0) & (ranks[kind] < len(at))].astype(np.int64)
            ranks[kind] -= len(at)
            places = zip(np.unravel_index(at[own], sides(box), "F"), box, strict=True)
            chosen[kind].append(np.ravel_multi_index([i + part.start for i, part in places], shape))
    rows = [np.concatenate(parts) for parts in chosen.values()]
    return np.array(rows, np.int64).reshape(-1, kept)


def draws(bits: np.ndarray) -> np.ndarray:
    """Four numbers from 0 to 1 for each row."""
    return np.stack([uniform(bits, _PATCH, number) for number in range(4)], axis=1)


def corner(shape: Triple, size: Triple, draw: np.ndarray, among: np.ndarray | None) -> np.ndarray:
    """A patch's first voxel. It is centred on one of the candidates `among`, if there are any."""
    last = np.maximum(np.subtract(shape, size), 0)
    if among is None or not among.shape[0]:
        return (draw[:3] * (last + 1)).astype(np.int64)
    centre = np.unravel_index(among[tuple((draw[:2] * among.shape).astype(int).tolist())], shape)
    return np.clip(np.subtract(centre, np.floor_divide(size, 2)), 0, last)
