"""Copies of the masks at lower resolutions, for a network with an output at each."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tfpipe.arguments import is_list
from tfpipe.core.blocks import load
from tfpipe.core.steps import Columns, Context, NumberedStep, Operation, Room
from tfpipe.errors import UsageError
from tfpipe.transforms import amounts, filters
from tfpipe.transforms.amounts import Size
from tfpipe.transforms.pictures import Keys, PictureOperation, PictureStep


class DeepSupervision(PictureStep):
    """Adds each mask at lower resolutions, by nearest neighbour. Put it after the geometry steps.

    Each of `factors` divides the sides, or has a number for each axis. With `(2, 4)`, the mask
    `label` gains `label_1` at half its size, and `label_2` at a quarter. A side that a factor
    doesn't divide is rounded up, as by a strided convolution.
    """

    def __init__(self, factors: Sequence[Size] = (2, 4), *, keys: Keys = None) -> None:
        super().__init__(1, keys)
        if not (is_list(factors) and len(factors)):
            raise UsageError(f"factors has one for each output, as in (2, 4); not {factors!r}.")
        self.factors = tuple(amounts.sides(factor, "A factor") for factor in factors)

    def operation(self, steps: Sequence[NumberedStep], context: Context) -> Operation:
        return _Subsampling(steps, context)


class _Subsampling(PictureOperation):
    def __init__(self, steps: Sequence[NumberedStep], context: Context) -> None:
        super().__init__(steps, context, with_masks=True)
        self.names = self.pictures.masks
        if not self.names:
            raise UsageError("DeepSupervision found no mask. Name it in transform(masks=[...]).")
        levels = list(enumerate(steps[0].step.factors, 1))
        self.copies = {f"{mask}_{level}": mask for mask in self.names for level, _ in levels}
        self.factors = {
            f"{mask}_{level}": factor for mask in self.names for level, factor in levels
        }
        for name in self.copies:
            if name in context.example:
                raise UsageError(f"DeepSupervision would replace the field {name!r}. Rename that.")

    def run(self, columns: Columns, row_bits: np.ndarray, room: Room) -> Columns:
        def smaller(masks: Any, sizes: np.ndarray, row: int) -> np.ndarray:
            return filters.subsampled(load(masks[row]), sizes[row].tolist())

        changed = dict(columns)
        for name, mask in self.copies.items():
            sizes = self.sizes(columns[mask])
            sizes = -(-sizes // amounts.sides_like(self.factors[name], sizes, "a factor"))
            changed[name] = self.for_each(range(len(sizes)), partial(smaller, columns[mask], sizes))
        return changed
