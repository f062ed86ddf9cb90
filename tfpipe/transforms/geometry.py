"""Steps that move pixels. Neighbouring ones become one map, and so one resampling."""

import abc
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tfpipe.arguments import as_list, check_int, is_list
from tfpipe.core.steps import Context, Draws, NumberedStep, Operation, Step
from tfpipe.errors import UsageError
from tfpipe.imaging import sides
from tfpipe.transforms import amounts
from tfpipe.transforms.amounts import PerAxis, Size, between
from tfpipe.transforms.moving import Move, Resampling, scaling
from tfpipe.transforms.pictures import Frame, Keys, MovingStep

_LEAST_SCALE = 0.01
_MOST_CELLS = 64
_MOST_CELLS_OF_A_VOLUME = 16


def about_centre(linear: np.ndarray, sizes: np.ndarray, shifts: np.ndarray | float) -> np.ndarray:
    """The matrices that apply `linear` about the centre, which the result has moved by `shifts`."""
    centres = sizes / 2
    moved = (linear * (centres + shifts)[:, None]).sum(axis=2)
    matrices = scaling(np.ones(sizes.shape), centres - moved)
    matrices[:, :-1, :-1] = linear
    return matrices


def rotation(degrees: np.ndarray, rank: int = 2, about: int = 2) -> np.ndarray:
    """The linear maps that turn an image anticlockwise, or a volume `about` one of its axes."""
    first = (about + 1) % 3
    second = (about + 2) % 3
    linear = np.tile(np.eye(rank), (len(degrees), 1, 1))
    linear[:, first, first] = linear[:, second, second] = np.cos(np.radians(degrees))
    linear[:, first, second] = np.sin(np.radians(degrees))
    linear[:, second, first] = -linear[:, first, second]
    return linear


def pivots_of(axes: str) -> str:
    """The axes that pictures turn about: all of a volume's, or the one across a plane."""
    if len(axes) == 3:
        return axes
    return next(axis for axis in "xyz" if axis not in axes)


def rotation_by(degrees: np.ndarray) -> np.ndarray:
    """`degrees` is `(1, examples)` for images, and `(3, examples)` for volumes."""
    if len(degrees) == 1:
        return rotation(degrees[0])
    x, y, z = (rotation(of_axis, 3, axis) for axis, of_axis in enumerate(degrees))
    return x @ y @ z


class GeometryStep(MovingStep):
    is_geometry = True
    is_augmentation = True
    resizes = False
    stretches = False  # whether it may change the proportions of pixels
    swaps_sides = False

    @abc.abstractmethod
    def move(self, draws: Draws, frame: Frame) -> Move: ...

    def fuses_with(self, later: Step) -> bool:
        return isinstance(later, GeometryStep) and self.has_fields_of(later)

    def operation(self, steps: Sequence[NumberedStep], context: Context) -> Operation:
        return Resampling(steps, context)


class Flip(GeometryStep):
    """Mirrors along each of `axes`, such as `"x"` or `"xy"`, each with the chance `p`.

    "x" runs from left to right, in an image and in a scan. An image's "y" runs from top to bottom.
    A scan's "y" runs from back to front, and its "z" from the feet to the head.

    Mirroring "x" swaps the labels and masks that are named left and right. `pairs` says so in place
    of the names: labels as in `[(1, 2)]`, masks as in `[("a", "b")]`, or with several masks
    `{"organs": [(1, 2)]}`. A name whose other side is missing, or that may be a heart's chamber,
    raises `UsageError` without `pairs`. `pairs=[]` swaps nothing.
    """

    def __init__(
        self, axes: str | Sequence[str], p: float = 0.5, *, pairs: Any = None, keys: Keys = None
    ) -> None:
        super().__init__(p, keys)
        is_text = isinstance(axes, str) or (is_list(axes) and all(isinstance(a, str) for a in axes))
        letters = "".join(as_list(axes)).lower() if is_text else ""
        if not letters or not set(letters) <= set("xyz"):
            raise UsageError(f"Flip takes the axes 'x', 'y' or 'z', as in 'xy'; not {axes!r:.100}.")
        self.axes = "".join(sorted(set(letters)))
        self.pairs = sides.checked_pairs(pairs)

    @property
    def swaps_sides(self) -> bool:  # type: ignore[override]
        return "x" in self.axes and self.p > 0

    def axes_in(self, frame: Frame) -> str:
        for axis in self.axes:
            if axis not in frame.axes:
                raise UsageError(
                    f"Flip can't mirror {axis!r}: these pictures have the axes {frame.axes[0]!r} "
                    f"and {frame.axes[1]!r}."
                )
        return self.axes

    def coins(self, draws: Draws) -> np.ndarray:
        """Whether each example is mirrored along x, y and z."""
        return draws.uniform(3) < self.p

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        coins = self.coins(draws)
        axes = self.axes_in(frame)
        mirrored = np.zeros(sizes.shape, bool)
        for axis in axes:
            mirrored[:, frame.axes.index(axis)] = coins["xyz".index(axis)]
        matrices = scaling(np.where(mirrored, -1, 1), mirrored * sizes)
        return Move(matrices, sizes, swaps_sides=coins[0] & ("x" in axes))


class Affine(GeometryStep):
    """Rotates and scales about the centre, and then shifts. Each amount is drawn uniformly.

    - `rotate`: degrees either way, or a range. Positive angles turn an image anticlockwise.
      A volume turns about each of its axes, by an angle of its own.
    - `scale`: the share by which it grows or shrinks, or a range of factors. Above 1 enlarges.
    - `shift`: a share of each side either way, or a range. It is drawn for each axis.
    - `fill`, `mask_fill`: what images and masks show beyond their edges. By default that is 0, or a
      scan's `pad_value`. An image with a mask is reflected instead, so the mask gains no label.

    The three amounts may also be given by axis, as in `rotate={"z": 15}` or `rotate=(0, 0, 15)`.
    """

    def __init__(
        self,
        rotate: PerAxis = 0,
        scale: PerAxis = 0,
        shift: PerAxis = 0,
        *,
        fill: float | None = None,
        mask_fill: int | None = None,
        p: float = 1,
        keys: Keys = None,
    ) -> None:
        super().__init__(p, keys, fill, mask_fill)
        self.rotate = amounts.per_axis("rotate", rotate, partial(amounts.either_way, most=360))
        self.scale = amounts.per_axis("scale", scale, partial(amounts.factors, least=_LEAST_SCALE))
        self.shift = amounts.per_axis("shift", shift, partial(amounts.either_way, most=1))

    @property
    def uses_spacing(self) -> bool:  # type: ignore[override]
        return self.rotate != (0, 0)

    @property
    def stretches(self) -> bool:  # type: ignore[override]
        return isinstance(self.scale, dict) and self.scale != dict.fromkeys(self.scale, (1, 1))

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        rank = sizes.shape[1]
        pivots = pivots_of(frame.axes)
        chosen, uniform = self.chances(draws, 1 + rank + len(pivots))

        def drawn(name: str, axes: str, none: float, numbers: np.ndarray) -> np.ndarray:
            limits = amounts.for_axes(name, getattr(self, name), axes, (none, none))
            return np.where(chosen, list(map(between, limits, numbers)), none)

        degrees = drawn("rotate", pivots, 0, uniform[[0, *range(2 + rank, len(uniform))]])
        scales = drawn("scale", frame.axes, 1, uniform[[1] * rank])
        shifts = drawn("shift", frame.axes, 0, uniform[2 : 2 + rank]).T * sizes
        linear = frame.in_pixels(rotation_by(degrees)) / scales.T[:, None]
        return Move(about_centre(linear, sizes, shifts), sizes)


class Elastic(GeometryStep):
    """Deforms smoothly, by a cubic spline through a grid of random shifts.

    - `shift`: the most by which a point of the grid moves along each axis, in millimetres for scans
      and otherwise in pixels. It may be given by axis, as in `Affine`. From 0.4 of a cell's side
      on, the picture may fold over itself.
    - `cells`: the grid's cells along the longest side: up to 64, or 16 in a volume.
    - `fill`, `mask_fill`: as in `Affine`.
    """

    uses_spacing = True

    def __init__(
        self,
        shift: PerAxis = 8,
        cells: int = 4,
        *,
        fill: float | None = None,
        mask_fill: int | None = None,
        p: float = 1,
        keys: Keys = None,
    ) -> None:
        super().__init__(p, keys, fill, mask_fill)
        self.shift = amounts.per_axis("shift", shift, partial(amounts.number, least=0))
        check_int("cells", cells)
        self.cells = int(amounts.number("cells", cells, 1, _MOST_CELLS))

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        rank = sizes.shape[1]
        if rank == 3:
            amounts.number("For a volume, cells", self.cells, 1, _MOST_CELLS_OF_A_VOLUME)
        points = self.cells + 3
        chosen, uniform = self.chances(draws, rank * points**rank)
        most = amounts.for_axes("shift", self.shift, frame.axes, 0) / frame.pixel_sides
        shifts = (chosen * between((-1, 1), uniform)).T.reshape(*sizes.shape, -1) * most[..., None]
        grids = shifts.reshape(*sizes.shape, *[points] * rank)
        return Move(scaling(np.ones(sizes.shape)), sizes, grids)


class RandomResizedCrop(GeometryStep):
    """Cuts out a random box and resizes it, as torchvision's transform of that name does.

    - `size`: the result's side, or each of its sides. None keeps each example's size.
    - `area`: the range of the box's share of the picture, from which it is drawn uniformly.
    - `aspect`: the range of its width over its height, whose logarithm is drawn uniformly.

    If ten draws give no box that fits, it takes the largest central one within `aspect`. An example
    that `p` leaves out is resized whole. For a volume, `area` is a share of its voxels, and
    `aspect` multiplies its own proportion of y to x; if no box fits, it is resized whole.
    """

    resizes = True
    stretches = True

    def __init__(
        self,
        size: Size | None,
        area: Sequence[float] = (0.08, 1),
        aspect: Sequence[float] = (3 / 4, 4 / 3),
        *,
        p: float = 1,
        keys: Keys = None,
    ) -> None:
        super().__init__(p, keys)
        self.size = None if size is None else amounts.sides(size)
        self.area = amounts.pair("area", area, _LEAST_SCALE**2, 1)
        self.aspect = amounts.pair("aspect", aspect, _LEAST_SCALE, 1 / _LEAST_SCALE)

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        chosen, uniform = self.chances(draws, amounts.box_draws(sizes))
        boxes, fits = amounts.box_sides(sizes, self.area, self.aspect, uniform)
        corners = amounts.box_corners(sizes, boxes, uniform)
        if sizes.shape[1] == 3:
            chosen &= fits
        elif not fits.all():
            narrowest, widest = self.aspect
            largest = np.rint(sizes[:, ::-1] * [1 / narrowest, widest]).clip(1, sizes)
            boxes[~fits] = largest[~fits]
            corners[~fits] = (sizes - boxes)[~fits] // 2
        boxes[~chosen] = sizes[~chosen]
        corners[~chosen] = 0
        result = sizes if self.size is None else amounts.sides_like(self.size, sizes)
        return Move(scaling(boxes / result, corners), result)


class Resize(GeometryStep):
    """Resizes the shortest side to `size`, and the others in proportion. A tuple gives each."""

    is_augmentation = False
    resizes = True

    def __init__(self, size: Size, *, keys: Keys = None) -> None:
        super().__init__(1, keys)
        self.size = amounts.sides(size)

    @property
    def stretches(self) -> bool:  # type: ignore[override]
        return not isinstance(self.size, int)

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        if isinstance(self.size, int):  # rounded down, as torchvision does
            result = sizes * self.size // sizes.min(axis=1, keepdims=True)
        else:
            result = amounts.sides_like(self.size, sizes)
        return Move(scaling(sizes / result), result)


class CenterCrop(GeometryStep):
    """Cuts out the middle. `size` is its side, or each of its sides.

    A smaller picture is padded, with `fill` and `mask_fill` as in `Affine`.
    """

    is_augmentation = False

    def __init__(
        self,
        size: Size,
        *,
        fill: float | None = None,
        mask_fill: int | None = None,
        keys: Keys = None,
    ) -> None:
        super().__init__(1, keys, fill, mask_fill)
        self.size = amounts.sides(size)

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        result = amounts.sides_like(self.size, sizes)
        spare = sizes - result
        corners = np.where(spare > 0, np.rint(spare / 2), -(-spare // 2))  # as torchvision rounds
        return Move(scaling(np.ones(sizes.shape), corners), result)
