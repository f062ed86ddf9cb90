"""What is known of a scan before its voxels are read."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MAX_VOXELS = 2**31


@dataclass(frozen=True)
class Header:
    path: Path
    shape: tuple[int, ...]  # x, y, z and channels, in the file's own order
    affine: np.ndarray | None  # from voxels to RAS millimetres, if the format has one
    parts: tuple[Path, ...]  # every file that the voxels depend on
    proxy: Any = None  # nibabel's account of where and how they are stored


def checked(header: Header) -> Header:
    """Raises ValueError for a header that no voxels should be read for."""
    if min(header.shape) < 1:
        raise ValueError(f"it has no voxels: its shape is {header.shape}")
    if math.prod(header.shape) > MAX_VOXELS:
        raise ValueError(
            f"its header claims the shape {header.shape}, above the limit of {MAX_VOXELS:,} voxels"
        )
    affine = header.affine
    if affine is not None and not (np.isfinite(affine).all() and np.linalg.det(affine[:3, :3])):
        raise ValueError("its header gives no usable spacing and orientation")
    return header


def four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Whatever follows z counts as channels."""
    sizes = (*map(int, shape), 1, 1, 1)
    return (*sizes[:3], math.prod(sizes[3:]))
