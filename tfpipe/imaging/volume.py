"""A volume whose voxels are read or computed on demand, and the boxes that it is cut into."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfpipe.arguments import check_int
from tfpipe.errors import UsageError

Box = tuple[slice, ...]  # a slice for each spatial axis, with its start and stop
Triple = tuple[int, ...]
Fetch = Callable[[Box], np.ndarray]  # gives a box's voxels, with the channels last

UNKNOWN_SIZE = (1.0, 1.0, 1.0)  # the voxel size of a source that states none

_clock = threading.local()


@dataclass(frozen=True)
class Volume:
    """A volume whose voxels are read or computed on demand.

    `open_volume` and the steps of `tfpipe.chunks` return one. Its `shape` is `(Z, Y, X, channels)`.
    `voxel_size` is in nanometres and `offset` in voxels, both along z, y and x. `affine` maps x, y,
    z to RAS millimetres, if the source has an orientation. `labels` says whether the values are
    classes, and is None where that is unknown.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    fetch: Fetch = field(repr=False)
    history: tuple[dict[str, Any], ...]  # the source and each step, by which a job is recognised
    voxel_size: tuple[float, ...] = UNKNOWN_SIZE
    offset: Triple = (0, 0, 0)
    labels: bool | None = None  # whether values are classes, which can't be averaged
    affine: np.ndarray | None = field(default=None, repr=False)  # from x, y, z to RAS millimetres
    within: tuple[Triple, Triple] | None = None  # a cut-out's corner, and its source's shape
    grid: Any = field(default=None, repr=False)  # a `grid.Axis` for z, y and x, after `infer`
    forms: Any = field(default=None, repr=False)  # the `NiftiForms` of a NIfTI source
    cost: int = 1  # values in memory for each voxel while it is computed, if above the channels
    inputs: tuple[str, ...] = field(default=(), repr=False)  # the files that it is read from

    def read(self, box: Box | None = None) -> np.ndarray:
        """Returns the `(z, y, x, channels)` voxels of `box`, which is three slices, or of all.

        The result may be the source's own memory, so copy it before you change it.
        """
        bounds = zip(box or (slice(None),) * 3, self.shape[:3], strict=True)
        with timing(self.history[-1]["step"]):
            return self.fetch(tuple(slice(*part.indices(size)[:2]) for part, size in bounds))

    def then(self, step: dict[str, Any], fetch: Fetch, **changes: Any) -> "Volume":
        """Returns the volume after a further step.

        `fetch` computes a box of the new volume. `step` is a JSON dict with the step's name under
        "step", and its settings; a resumed job compares it. `changes` are the attributes that
        differ.
        """
        return replace(self, fetch=fetch, history=(*self.history, step), **changes)

    def read_mirrored(self, box: Box) -> np.ndarray:
        """Like `read`, for a box that may reach past the faces, where the volume is mirrored."""
        places = [
            np.arange(part.start, part.stop) % (2 * n)
            for part, n in zip(box, self.shape, strict=False)
        ]
        places = [np.minimum(p, 2 * n - 1 - p) for p, n in zip(places, self.shape, strict=False)]
        block = self.read(tuple(slice(p.min(), p.max() + 1) for p in places))
        for axis, part in enumerate(box):
            if part.start < 0 or part.stop > self.shape[axis]:
                block = block.take(places[axis] - places[axis].min(), axis)
        return block


def affine_or_default(
    affine: np.ndarray | None, voxel_size: Sequence[float], offset: Any
) -> np.ndarray:
    """`affine`, or else one from the voxel size and offset, with x, y and z counting as RAS."""
    if affine is None:
        affine = np.diag([*np.divide(voxel_size[::-1], 1e6), 1])
        affine[:3, 3] = affine[:3, :3] @ offset[::-1]
    return affine


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape[:3])


def triple(
    name: str, value: int | Sequence[int], minimum: int = 1, order: str = "z, y and x"
) -> Triple:
    """Checks an option that is one whole number or three, and returns three."""
    values = list(np.ravel(value).tolist())
    if len(values) not in (1, 3):
        raise UsageError(f"{name} is one number, or three for {order}; not {value!r}.")
    for number in values:
        check_int(name, number, minimum)
    return tuple(values * (3 // len(values)))


def sides(box: Box) -> Triple:
    return tuple(part.stop - part.start for part in box)


def shifted(box: Box, by: Iterable[int]) -> Box:
    return tuple(slice(part.start + n, part.stop + n) for part, n in zip(box, by, strict=True))


def cropped_reader(read: Fetch, within: Box) -> Fetch:
    """Reads boxes of the part that lies `within`."""
    return lambda box: read(shifted(box, [part.start for part in within]))


def padded_reader(read: Fetch, place: Box, fill: np.ndarray) -> Fetch:
    """Reads boxes of a larger volume, in which `read`'s has that `place`.

    `fill` has the value of each channel around it.
    """

    def fetch(box: Box) -> np.ndarray:
        pairs = zip(box, place, strict=True)
        inside = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        own = shifted(inside, [-part.start for part in place])
        if inside == box:
            return read(own)
        block = np.tile(fill, (*sides(box), 1))
        if min(sides(inside)) > 0:
            block[shifted(inside, [-part.start for part in box])] = read(own)
        return block

    return fetch


@dataclass(frozen=True)
class Chunks(Sequence[Box]):
    """The boxes of the size `chunk` that cover `shape`, numbered with the last axis fastest."""

    shape: Triple
    chunk: Triple

    @property
    def counts(self) -> Triple:
        return tuple(-(-size // side) for size, side in zip(self.shape, self.chunk, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, number: Any) -> Any:
        if not 0 <= number < len(self):
            raise IndexError(number)
        places = zip(
            map(int, np.unravel_index(number, self.counts)), self.chunk, self.shape, strict=True
        )
        return tuple(
            slice(place * side, min((place + 1) * side, size)) for place, side, size in places
        )


def describe_box(box: Box) -> str:
    return ",".join(f"{part.start}:{part.stop}" for part in box)


@contextmanager
def timing(step: str) -> Iterator[None]:
    """Adds this thread's time to `step`, without the time of the steps inside it."""
    spent = vars(_clock).setdefault("spent", defaultdict(float))
    start = time.perf_counter()
    inner = sum(spent.values())
    try:
        yield
    finally:
        spent[step] += time.perf_counter() - start - (sum(spent.values()) - inner)


def take_timings() -> dict[str, float]:
    """This thread's seconds for each step since the last call."""
    return dict(vars(_clock).pop("spent", {}))
