"""Steps that move pixels. Neighbouring ones become one map, and so one resampling."""

import abc
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfpipe.arguments import as_list, check_int, is_list
from tfpipe.core.steps import (
    SPACING,
    Columns,
    Context,
    Draws,
    ExampleError,
    NumberedStep,
    Operation,
    Room,
    Step,
)
from tfpipe.errors import UsageError
from tfpipe.transforms import amounts, resampling
from tfpipe.transforms.amounts import Amount, Size, between
from tfpipe.transforms.pictures import Keys, MovingStep, PictureOperation, plane_of, room_for
from tfpipe.transforms.resampling import Bend, ImageResampler, MaskResampler, Resampler, Warps

_LEAST_SCALE = 0.01


class Frame(NamedTuple):
    """The pictures of some examples, as a step finds them.

    Attributes:
        axes: The name of each axis.
        spacings: The sides of each example's pixels, for scans.
    """

    sizes: np.ndarray
    axes: str
    spacings: np.ndarray | None = None

    def in_pixels(self, linear: np.ndarray) -> np.ndarray:
        """Turns linear maps of millimetres into those of pixels, which need not be square."""
        if self.spacings is None:
            return linear
        return linear * (self.spacings[:, None, :] / self.spacings[:, :, None])

    def after(self, move: "Move") -> "Frame":
        if self.spacings is None:
            return Frame(move.sizes, self.axes)
        in_millimetres = self.spacings[:, :, None] * move.matrices[:, :-1, :-1]
        return Frame(move.sizes, self.axes, np.linalg.norm(in_millimetres, axis=1))


class Move(NamedTuple):
    """What a step does with each of some examples.

    Attributes:
        matrices: From positions in the result to those before the step, as in `resampling`.
        sizes: Of the results.
        shifts: The control points of a `Bend`, in pixels.
    """

    matrices: np.ndarray
    sizes: np.ndarray
    shifts: np.ndarray | None = None


def scaling(factors: np.ndarray, offsets: np.ndarray | float = 0) -> np.ndarray:
    """The matrices of `factors * position + offsets`."""
    count, axes = factors.shape
    matrices = np.zeros((count, axes + 1, axes + 1))
    matrices[:, range(axes), range(axes)] = factors
    matrices[:, :axes, axes] = offsets
    matrices[:, axes, axes] = 1
    return matrices


def about_centre(linear: np.ndarray, sizes: np.ndarray, shifts: np.ndarray | float) -> np.ndarray:
    """The matrices that apply `linear` about the centre, which the result has moved by `shifts`."""
    centres = sizes / 2
    moved = (linear * (centres + shifts)[:, None]).sum(axis=2)
    matrices = scaling(np.ones(sizes.shape), centres - moved)
    matrices[:, :-1, :-1] = linear
    return matrices


def rotation(degrees: np.ndarray) -> np.ndarray:
    """The linear maps that turn an image anticlockwise."""
    cos = np.cos(np.radians(degrees))
    sin = np.sin(np.radians(degrees))
    return np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)


class GeometryStep(MovingStep):
    is_augmentation = True
    rotates = False
    stretches = False  # whether it may change the proportions of pixels

    @abc.abstractmethod
    def move(self, draws: Draws, frame: Frame) -> Move: ...

    def fuses_with(self, later: Step) -> bool:
        return isinstance(later, GeometryStep) and later.keys == self.keys

    def operation(self, steps: Sequence[NumberedStep], context: Context) -> Operation:
        return Resampling(steps, context)


class Flip(GeometryStep):
    """Mirrors along each of `axes`, such as `"x"` or `"xy"`, each with the chance `p`.

    "x" runs from left to right, in an image and in a scan. An image's "y" runs from top to bottom.
    A scan's "y" runs from back to front, and its "z" from the feet to the head.
    """

    def __init__(self, axes: str | Sequence[str], p: float = 0.5, *, keys: Keys = None) -> None:
        super().__init__(p, keys)
        is_text = isinstance(axes, str) or (is_list(axes) and all(isinstance(a, str) for a in axes))
        letters = "".join(as_list(axes)).lower() if is_text else ""
        if not letters or not set(letters) <= set("xyz"):
            raise UsageError(f"Flip takes the axes 'x', 'y' or 'z', as in 'xy'; not {axes!r:.100}.")
        self.axes = "".join(sorted(set(letters)))

    def coins(self, draws: Draws) -> np.ndarray:
        """Whether each example is mirrored along x, y and z."""
        return draws.uniform(3) < self.p

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        axes = frame.axes
        coins = self.coins(draws)
        mirrored = np.zeros(sizes.shape, bool)
        for axis in self.axes:
            if axis not in axes:
                raise UsageError(
                    f"Flip can't mirror {axis!r}: these pictures have the axes {axes[0]!r} and "
                    f"{axes[1]!r}."
                )
            mirrored[:, axes.index(axis)] = coins["xyz".index(axis)]
        return Move(scaling(np.where(mirrored, -1, 1), mirrored * sizes), sizes)


class Affine(GeometryStep):
    """Rotates and scales about the centre, and then shifts. Each amount is drawn uniformly.

    - `rotate`: degrees either way, or a range. Positive angles turn an image anticlockwise.
    - `scale`: the share by which it grows or shrinks, or a range of factors. Above 1 enlarges.
    - `shift`: a share of each side either way, or a range. It is drawn for each axis.
    - `fill`, `mask_fill`: what images and masks show beyond their edges. By default that is 0, or a
      scan's `pad_value`. An image with a mask is reflected instead, so the mask gains no label.
    """

    def __init__(
        self,
        rotate: Amount = 0,
        scale: Amount = 0,
        shift: Amount = 0,
        *,
        fill: float | None = None,
        mask_fill: int | None = None,
        p: float = 1,
        keys: Keys = None,
    ) -> None:
        super().__init__(p, keys, fill, mask_fill)
        self.rotate = amounts.either_way("rotate", rotate, 360)
        self.scale = amounts.factors("scale", scale, _LEAST_SCALE)
        self.shift = amounts.either_way("shift", shift, 1)

    @property
    def rotates(self) -> bool:  # type: ignore[override]
        return any(self.rotate)

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        chosen, uniform = self.chances(draws, 4)
        degrees = np.where(chosen, between(self.rotate, uniform[0]), 0)
        scales = np.where(chosen, between(self.scale, uniform[1]), 1)
        shifts = np.where(chosen, between(self.shift, uniform[2:]), 0).T * sizes
        linear = frame.in_pixels(rotation(degrees)) / scales[:, None, None]
        return Move(about_centre(linear, sizes, shifts), sizes)


class Elastic(GeometryStep):
    """Deforms smoothly, by a cubic spline through a grid of random shifts.

    - `shift`: the most pixels by which a point of the grid moves along each axis. From 0.4 of a
      cell's side on, the picture may fold over itself.
    - `cells`: the grid's cells along the longer side.
    - `fill`, `mask_fill`: as in `Affine`.
    """

    def __init__(
        self,
        shift: float = 8,
        cells: int = 4,
        *,
        fill: float | None = None,
        mask_fill: int | None = None,
        p: float = 1,
        keys: Keys = None,
    ) -> None:
        super().__init__(p, keys, fill, mask_fill)
        self.shift = amounts.number("shift", shift, 0, amounts.MOST_SIDE)
        check_int("cells", cells)
        self.cells = int(amounts.number("cells", cells, 1, 64))

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        points = self.cells + 3
        chosen, uniform = self.chances(draws, 2 * points**2)
        shifts = chosen * between((-self.shift, self.shift), uniform)
        return Move(scaling(np.ones(sizes.shape)), sizes, shifts.T.reshape(-1, 2, points, points))


class RandomResizedCrop(GeometryStep):
    """Cuts out a random box and resizes it, as torchvision's transform of that name does.

    - `size`: the result's side, or its height and width. None keeps each example's size.
    - `area`: the range of the box's share of the picture, from which it is drawn uniformly.
    - `aspect`: the range of its width over its height, whose logarithm is drawn uniformly.

    If ten draws give no box that fits, it takes the largest central one within `aspect`. An example
    that `p` leaves out is resized whole.
    """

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
        chosen, uniform = self.chances(draws, amounts.BOX_DRAWS)
        boxes, fits = amounts.box_sides(sizes, self.area, self.aspect, uniform)
        corners = amounts.box_corners(sizes, boxes, uniform)
        if not fits.all():
            narrowest, widest = self.aspect
            largest = np.rint(sizes[:, ::-1] * [1 / narrowest, widest]).clip(1, sizes)
            boxes[~fits] = largest[~fits]
            corners[~fits] = (sizes - boxes)[~fits] // 2
        boxes[~chosen] = sizes[~chosen]
        corners[~chosen] = 0
        result = sizes if self.size is None else np.broadcast_to(self.size, sizes.shape)
        return Move(scaling(boxes / result, corners), result)


class Resize(GeometryStep):
    """Resizes the shorter side to `size`, and the other in proportion. A pair gives both sides."""

    is_augmentation = False

    def __init__(self, size: Size, *, keys: Keys = None) -> None:
        super().__init__(1, keys)
        both = amounts.sides(size)
        self.size = both if is_list(size) else both[0]

    @property
    def stretches(self) -> bool:  # type: ignore[override]
        return not isinstance(self.size, int)

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        if isinstance(self.size, int):  # rounded down, as torchvision does
            result = sizes * self.size // sizes.min(axis=1, keepdims=True)
        else:
            result = np.broadcast_to(self.size, sizes.shape)
        return Move(scaling(sizes / result), result)


class CenterCrop(GeometryStep):
    """Cuts out the middle. `size` is its side, or its height and width.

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
        result = np.broadcast_to(self.size, sizes.shape)
        spare = sizes - result
        corners = np.where(spare > 0, np.rint(spare / 2), -(-spare // 2))  # as torchvision rounds
        return Move(scaling(np.ones(sizes.shape), corners), result)


class MovingOperation(PictureOperation):
    """Resamples an example's images and masks alike."""

    def __init__(self, steps: Sequence[NumberedStep], context: Context) -> None:
        super().__init__(steps, context, with_masks=True)
        self.plane = plane_of(context.source, steps[0].step.name)
        first, *others = self.names
        for name in others:
            if context.example[name].shape[:2] != context.example[first].shape[:2]:
                shapes = context.example[name].shape, context.example[first].shape
                raise UsageError(self._about_sizes(name, *shapes))

        fill = self._given("fill")
        mask_fill = self._given("mask_fill")
        is_given = fill is not None or mask_fill is not None
        # Only a scan's masks are known to have 0 as their background.
        self.reflects = bool(self.pictures.masks) and not is_given and self.plane.pad_value is None
        if not self.reflects:
            fill = (self.plane.pad_value or 0) if fill is None else fill
            mask_fill = mask_fill or 0
        self.resamplers: dict[str, Resampler] = {}
        self.resamplers |= dict.fromkeys(self.pictures.images, ImageResampler(fill))
        self.resamplers |= dict.fromkeys(self.pictures.masks, MaskResampler(mask_fill))
        for name, resampler in self.resamplers.items():
            amounts.check_fill(name, context.example[name].dtype, resampler.fill)

    def _given(self, option: str) -> Any:
        values = {getattr(step, option) for _, step in self.steps} - {None}
        if len(values) > 1:
            raise UsageError(f"{self} resample together, so give them the same {option}.")
        return next(iter(values), None)

    def _about_sizes(self, name: str, shape: Sequence[int], first_shape: Sequence[int]) -> str:
        return (
            f"{name!r} {tuple(shape)} can't move with {self.names[0]!r} {tuple(first_shape)}, "
            "whose size differs. If it must stay as it is, list the others in "
            "transform(..., images=[...], masks=[...])."
        )

    def frame(self, columns: Columns) -> Frame:
        first, *others = self.names
        sizes = self.sizes(columns[first])
        for name in others:
            differs = (self.sizes(columns[name]) != sizes).any(axis=1)
            if differs.any():
                row = int(differs.argmax())
                problem = self._about_sizes(name, *(columns[n][row].shape for n in (name, first)))
                raise ExampleError(row, f"failed in {self}: {problem}")
        return Frame(sizes, self.plane.axes, columns.get(SPACING))

    def resampled(self, columns: Columns, warps: Warps, room: Room) -> Columns:
        changed = dict(columns)
        for name, resampler in self.resamplers.items():
            outs = room_for(room, name, columns[name], warps.sizes)
            is_done = resampler.together(outs, columns[name], warps)
            alone = partial(resampler.alone, outs, columns[name], warps)
            self.for_each(np.flatnonzero(~is_done).tolist(), alone)
            changed[name] = outs
        return changed


class Resampling(MovingOperation):
    """The geometry steps of one run."""

    def __init__(self, steps: Sequence[NumberedStep], context: Context) -> None:
        super().__init__(steps, context)
        self.uses_spacing = any(step.rotates for _, step in steps)
        self.stretches = any(step.stretches for _, step in steps)
        frame = self.frame({name: [context.example[name]] for name in self.names})
        warps, _ = self._draw(frame, np.zeros(1, np.uint64))
        keeps_size = np.array_equal(warps.sizes, frame.sizes)
        if not (keeps_size and all(step.is_augmentation for _, step in steps)):
            self.prepares = self.names

    def run(self, columns: Columns, row_bits: np.ndarray, room: Room) -> Columns:
        warps, spacings = self._draw(self.frame(columns), row_bits)
        changed = self.resampled(columns, warps, room)
        if spacings is not None:
            changed[SPACING] = spacings
        return changed

    def _draw(self, first: Frame, row_bits: np.ndarray) -> tuple[Warps, np.ndarray | None]:
        """Also returns the results' spacings."""
        frame = first
        matrices = scaling(np.ones(frame.sizes.shape))
        bends: list[Bend] = []
        for number, step in self.steps:
            move = step.move(Draws(row_bits, number), frame)
            matrices = matrices @ move.matrices
            frame = frame.after(move)
            bends = [Bend(bend.shifts, bend.to_cells @ move.matrices) for bend in bends]
            if move.shifts is not None:
                bends.append(_bend(move, matrices))
        warps = resampling.warps(matrices, first.sizes, frame.sizes, self.reflects, bends)
        return warps, frame.spacings


def _bend(move: Move, matrices: np.ndarray) -> Bend:
    """`matrices` lead from the step's positions to the picture's."""
    assert move.shifts is not None
    shifts = (matrices[:, :2, :2, None, None] * move.shifts[:, None]).sum(axis=2)
    cells = move.shifts.shape[-1] - 3
    cell_sides = move.sizes.max(axis=1, keepdims=True) / cells
    return Bend(shifts, scaling(np.ones(move.sizes.shape) / cell_sides))
