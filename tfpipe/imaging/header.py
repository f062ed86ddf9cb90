"""What is known of a stored volume before its voxels are read."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from tfpipe.errors import DataError
from tfpipe.imaging.geometry import NiftiForms
from tfpipe.imaging.volume import UNKNOWN_SIZE, Fetch, Triple, affine_or_default
from tfpipe.storage import folders

MAX_HELD = 2**31  # values that are decoded at once


@dataclass(frozen=True, eq=False)
class Header:
    """A stored volume of any format. It holds no voxels and no open file.

    Attributes:
        shape: x, y, z and channels, in the file's own order.
        parts: Every file that the voxels depend on. A store lists none, and has `content`.
        open: Gives a function from a z, y, x box to its `(z, y, x, channels)` values.
        whole: Whether `open` decodes all voxels.
        affine: From voxels to RAS millimetres, if the format has an orientation.
        voxel_size, offset, labels: As in `Volume`.
        content: Gives text that changes when a store's blocks do. Only stores have it.
        stamps, real_parts: Each part's stamp, and its path without links. By default, as they are.
    """

    path: Path
    shape: tuple[int, ...]
    parts: tuple[Path, ...]
    open: Callable[[], Fetch]
    whole: bool = False
    affine: np.ndarray | None = None
    forms: NiftiForms | None = None
    voxel_size: tuple[float, ...] = UNKNOWN_SIZE
    offset: Triple = (0, 0, 0)
    labels: bool | None = None
    content: Callable[[], str] | None = None
    stamps: list[tuple[int, ...]] = field(default_factory=list, repr=False)
    real_parts: list[str] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        if min(self.shape) < 1:
            raise ValueError(f"it has no voxels: its shape is {self.shape}")
        if self.whole:
            check_held(self.shape)
        affine = np.eye(4) if self.placed is None else self.placed
        if not (np.isfinite(affine).all() and np.linalg.det(affine[:3, :3])):
            raise ValueError("its header gives no usable spacing and orientation")
        if not self.stamps:
            self.stamps.extend(map(folders.stamp, self.parts))

    @property
    def name(self) -> str:
        """The path as text, with the two slashes of a URL, which `Path` reduces to one."""
        return re.sub(r"^(\w+):/", r"\1://", str(self.path))

    @property
    def placed(self) -> np.ndarray | None:
        """The affine, else one from the voxel size. None if the format gives neither."""
        known = self.affine is not None or self.voxel_size != UNKNOWN_SIZE
        if not known:
            return None
        return affine_or_default(self.affine, self.voxel_size, self.offset)

    @cached_property
    def cache_keys(self) -> list[list[object]]:
        if self.content:
            return [[self.name, self.content()]]
        real_parts = self.real_parts or map(folders.real_path, self.parts)
        return [[part, *stamp] for part, stamp in zip(real_parts, self.stamps, strict=True)]

    def check_unchanged(self, planes: slice = slice(None)) -> None:
        """Raises `DataError` if a file changed. With a file for each z, it checks only `planes`."""
        is_folder = self.path not in self.parts
        if is_folder and len(self.parts) == self.shape[2]:
            checked = planes
        else:
            checked = slice(None)
        for part, stamp in zip(self.parts[checked], self.stamps[checked], strict=True):
            if folders.stamp(part) != stamp:
                raise changed_error(part)


def changed_error(name: object) -> DataError:
    return DataError(f"{name} was moved or changed after it was opened. Start again.")


def check_held(shape: tuple[int, ...]) -> None:
    """Raises `ValueError` if the shape is too large to decode at once."""
    if math.prod(shape) > MAX_HELD:
        raise ValueError(
            f"its shape {shape} is above the limit of {MAX_HELD:,} values that are read at once"
        )


def check_type(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise ValueError(f"its voxels are {dtype}, not real numbers")


def four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape as three sides and channels. All axes after the third count as channels."""
    sizes = (*map(int, shape), 1, 1, 1)
    return (*sizes[:3], math.prod(sizes[3:]))


def reversed_sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """x, y, z and channels as z, y, x and channels, or the reverse."""
    return (*shape[2::-1], shape[3])
