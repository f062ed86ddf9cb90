"""One grid of patches over the whole volume, so that no result depends on the chunks."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfpipe.imaging.volume import Triple, Volume

CHUNK_VALUES = 2**26  # voxels times channels in a default chunk


@dataclass(frozen=True)
class Axis:
    """The patches along one axis of a volume of that `size`."""

    size: int
    kept: int  # the length of a patch's output, after cropping
    overlap: int

    @cached_property
    def starts(self) -> np.ndarray:
        """Each patch's first voxel. The last patch moves back to end with the volume."""
        last = max(self.size - self.kept, 0)
        return np.append(np.arange(0, last, self.kept - self.overlap), last)

    @cached_property
    def weights(self) -> np.ndarray:
        """Each patch's blending weights. They add up to 1 at each voxel, also over all axes."""
        edge = np.minimum(np.arange(self.kept), np.arange(self.kept)[::-1]) + 0.5
        window = np.sin(np.pi / 2 * np.minimum(edge / max(self.overlap, 0.5), 1)) ** 2
        places = self.starts[:, None] + np.arange(self.kept)
        total = np.bincount(places.ravel(), np.tile(window, len(places)))
        return (window / total[places]).astype(np.float32)

    def touching(self, part: slice) -> range:
        """The numbers of the patches that overlap `part`."""
        first = np.searchsorted(self.starts, part.start - self.kept, "right")
        return range(first, np.searchsorted(self.starts, part.stop))

    def work(self, side: int) -> float:
        """How often a patch is computed, on average, if chunks have this side."""
        last = np.minimum(self.starts + self.kept, self.size) - 1
        return float(np.mean(last // side - self.starts // side + 1))


def repeated_share(grid: Sequence[Axis] | None, chunk: Triple) -> float:
    """Of the patches that are computed, the share that another chunk computes too."""
    return 1 - 1 / math.prod(map(Axis.work, grid or (), chunk))


def chunk_for(volume: Volume, unit: Triple) -> Triple:
    return default_chunk((*volume.shape[:3], max(volume.shape[3], volume.cost)), volume.grid, unit)


def default_chunk(shape: Sequence[int], grid: Sequence[Axis] | None, unit: Triple) -> Triple:
    """The multiple of `unit` that repeats the fewest patches, within a fixed amount of memory."""
    axes = grid or [Axis(size, min(size, 64), min(size, 64) // 2) for size in shape[:3]]
    options = []
    for axis, step in zip(axes, unit, strict=True):
        most = -(-axis.size // step)
        counts = {*range(1, min(most, 16) + 1), *(-(-most // cuts) for cuts in range(1, 9))}
        counts |= {min(most, round(16 * 1.2**power)) for power in range(20)}
        options.append(
            [(n * step, min(n * step, axis.size), axis.work(n * step)) for n in sorted(counts)]
        )

    def cost(choice: Sequence[tuple[int, int, float]]) -> tuple[float, ...]:
        _, lengths, works = zip(*choice, strict=True)
        return (
            max(math.prod(lengths) * shape[3], CHUNK_VALUES),
            math.prod(works),
            -math.prod(lengths),
        )

    return tuple(side for side, _, _ in min(itertools.product(*options), key=cost))
