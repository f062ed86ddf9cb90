"""The operations that move images and masks alike: the steps' maps, joined and applied once."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfpipe.core.requests import Cut, Cutter, InScan
from tfpipe.core.steps import (
    SPACING,
    Columns,
    Context,
    Draws,
    ExampleError,
    NumberedStep,
    Operation,
    Room,
)
from tfpipe.errors import UsageError
from tfpipe.transforms import amounts, resampling
from tfpipe.transforms.mirroring import SideSwap
from tfpipe.transforms.pictures import Frame, PictureOperation, room_for, space_of
from tfpipe.transforms.resampling import Bend, ImageResampler, MaskResampler
from tfpipe.transforms.volume_resampling import VolumeResampler, VolumeWarps


class Move(NamedTuple):
    """What a step does with each of some examples.

    Attributes:
        matrices: From positions in the result to those before the step, as in `resampling`.
        sizes: Of the results.
        shifts: The control points of a `Bend`, in pixels.
        swaps_sides: Whether left and right change places.
        spacings: The sides of the pixels, if the step states them anew.
    """

    matrices: np.ndarray
    sizes: np.ndarray
    shifts: np.ndarray | None = None
    swaps_sides: np.ndarray | bool = False
    spacings: np.ndarray | None = None

    def result_of(self, frame: Frame) -> Frame:
        spacings = self.spacings
        if spacings is None and frame.spacings is not None:
            in_millimetres = frame.spacings[:, :, None] * self.matrices[:, :-1, :-1]
            spacings = np.linalg.norm(in_millimetres, axis=1)
        return frame._replace(sizes=self.sizes, spacings=spacings)


def scaling(factors: np.ndarray, offsets: np.ndarray | float = 0) -> np.ndarray:
    """The matrices of `factors * position + offsets`."""
    count, axes = factors.shape
    matrices = np.zeros((count, axes + 1, axes + 1))
    matrices[:, :axes, :axes] = factors[:, None] * np.eye(axes)
    matrices[:, :axes, axes] = offsets
    matrices[:, axes, axes] = 1
    return matrices


class MovingOperation(PictureOperation):
    """Resamples an example's images and masks alike."""

    moves = True

    def __init__(self, steps: Sequence[NumberedStep], context: Context) -> None:
        super().__init__(steps, context, with_masks=True)
        rank = self.pictures.rank
        self.space = self.pictures.space or space_of(context.source, steps[0].step.name, rank)
        first, *others = self.names
        for name in others:
            if context.example[name].shape[:rank] != context.example[first].shape[:rank]:
                shapes = context.example[name].shape, context.example[first].shape
                raise UsageError(self._about_sizes(name, *shapes))

        fill = self._given("fill")
        mask_fill = self._given("mask_fill")
        is_given = fill is not None or mask_fill is not None
        # Only a scan's masks are known to have 0 as their background.
        self.reflects = bool(self.pictures.masks) and not is_given and self.space.pad_value is None
        if not self.reflects:
            fill = (self.space.pad_value or 0) if fill is None else fill
            mask_fill = mask_fill or 0
        self.resamplers: dict[str, Any] = {}
        for_images = VolumeResampler(fill, nearest=False) if rank == 3 else ImageResampler(fill)
        for_masks = VolumeResampler(mask_fill, True) if rank == 3 else MaskResampler(mask_fill)
        self.resamplers |= dict.fromkeys(self.pictures.images, for_images)
        self.resamplers |= dict.fromkeys(self.pictures.masks, for_masks)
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
        return Frame(sizes, self.space.axes, columns.get(SPACING))

    def warps(
        self,
        matrices: np.ndarray,
        sizes: np.ndarray,
        result_sizes: np.ndarray,
        bends: Sequence[Bend] = (),
        shrink: np.ndarray | float = 1,
    ) -> Any:
        """The resamplers' argument. `shrink` is as in `VolumeWarps`."""
        if self.pictures.rank == 2:
            return resampling.warps(matrices, sizes, result_sizes, self.reflects, bends)
        return VolumeWarps(result_sizes, matrices, np.broadcast_to(shrink, sizes.shape), bends)

    def resampled(self, columns: Columns, warps: Any, room: Room) -> Columns:
        changed = dict(columns)
        for name, resampler in self.resamplers.items():
            outs = room_for(room, name, columns[name], warps.sizes)
            is_done = resampler.together(outs, columns[name], warps)
            alone = partial(resampler.alone, outs, columns[name], warps)
            self.for_each(np.flatnonzero(~is_done).tolist(), alone)
            changed[name] = outs
        return changed


class _Drawn(NamedTuple):
    warps: Any
    spacings: np.ndarray | None  # of the results
    swaps_sides: np.ndarray
    shrink: np.ndarray  # by the steps that resize


class Resampling(MovingOperation):
    """The geometry steps of one run.

    Attributes:
        is_cut: The source has resampled the pictures already.
    """

    is_cut = False

    def __init__(self, steps: Sequence[NumberedStep], context: Context) -> None:
        super().__init__(steps, context)
        self.stretches = any(step.stretches for _, step in steps)
        self.swap = None
        flips = [step for _, step in steps if step.swaps_sides and "x" in self.space.axes]
        if flips:
            pairs = flips[0].pairs
            if any(flip.pairs != pairs for flip in flips):
                raise UsageError(f"{self} resample together, so give them the same pairs.")
            self.swap = SideSwap(context, self.pictures, pairs)
            self.for_inference = {} if pairs is None else {"pairs": pairs}

        frame = self.frame({name: [context.example[name]] for name in self.names})
        self.size_before = frame.sizes[0]
        trial = self.draw(frame, np.zeros(1, np.uint64))
        self.size_after = trial.warps.sizes[0]
        self.pixel_growth = float(trial.shrink.mean())
        keeps_size = np.array_equal(self.size_after, self.size_before)
        if not (keeps_size and all(step.is_augmentation for _, step in steps)):
            self.prepares = self.names

    def split_for_source(self) -> tuple[Cutter, Operation]:
        rest = copy.copy(self)
        rest.is_cut = True
        return _Cutter(self), rest

    def frame_in_source(self, count: int, spacings: np.ndarray | None) -> Frame:
        return Frame(np.tile(self.size_before, (count, 1)), self.space.axes, spacings)

    def run(self, columns: Columns, row_bits: np.ndarray, room: Room) -> Columns:
        if self.is_cut:
            drawn = self.draw(self.frame_in_source(len(row_bits), columns.get(SPACING)), row_bits)
            changed = dict(columns)
        else:
            drawn = self.draw(self.frame(columns), row_bits)
            changed = self.resampled(columns, drawn.warps, room)
        if self.swap:
            for row in np.flatnonzero(drawn.swaps_sides):
                self.swap.apply({name: changed[name][row] for name in self.pictures.masks})
        if SPACING in columns:
            changed[SPACING] = drawn.spacings
        return changed

    def draw(self, first: Frame, row_bits: np.ndarray) -> _Drawn:
        frame = first._replace(swaps_sides=bool(self.swap))
        shrink = np.ones(frame.sizes.shape)
        matrices = scaling(shrink)
        swaps_sides = np.zeros(len(row_bits), bool)
        bends: list[Bend] = []
        for number, step in self.steps:
            move = step.move(Draws(row_bits, number), frame)
            matrices = matrices @ move.matrices
            swaps_sides ^= move.swaps_sides
            if step.resizes:
                shrink *= move.matrices.diagonal(0, 1, 2)[:, :-1]
            frame = move.result_of(frame)
            bends = [Bend(bend.shifts, bend.to_cells @ move.matrices) for bend in bends]
            if move.shifts is not None:
                bends.append(_bend(move.shifts, frame, matrices))
        warps = self.warps(matrices, first.sizes, frame.sizes, bends, shrink)
        return _Drawn(warps, frame.spacings, swaps_sides, shrink)


def _bend(points: np.ndarray, frame: Frame, matrices: np.ndarray) -> Bend:
    """`matrices` lead from the step's positions to the picture's. Cells are square in space."""
    shifts = matrices[:, :-1, :-1] @ points.reshape(*frame.sizes.shape, -1)
    cells = points.shape[-1] - 3
    cell_sides = (frame.sizes * frame.pixel_sides).max(axis=1, keepdims=True) / cells
    return Bend(shifts.reshape(points.shape), scaling(frame.pixel_sides / cell_sides))


@dataclass(frozen=True)
class _Cutter:
    operation: Resampling

    @property
    def names(self) -> list[str]:
        return self.operation.names

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.operation.size_after.tolist())

    def draw(self, row_bits: np.ndarray, spacings: np.ndarray) -> list[Cut]:
        frame = self.operation.frame_in_source(len(row_bits), spacings)
        warps = self.operation.draw(frame, row_bits).warps

        def cut(row: int, out: np.ndarray, name: str, scan: InScan) -> None:
            self.operation.resamplers[name].cut(out, scan, warps, row)

        return [partial(cut, row) for row in range(len(row_bits))]
