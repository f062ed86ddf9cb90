"""From a model's channels to a mask: the likeliest class, or regions; and the largest parts."""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfpipe.arguments import check_choice
from tfpipe.chunks import inference, saving
from tfpipe.errors import DataError, UsageError, as_data_error, import_extra
from tfpipe.imaging.header import check_held
from tfpipe.imaging.values import Treatment
from tfpipe.imaging.volume import Box, Volume, describe_box

_ROUNDING = 0.002  # by which a probability may leave 0 to 1
_OFF_ONE = 0.03  # by which the sum of a softmax may miss 1, as in bfloat16


@dataclass(frozen=True)
class Classing:
    """The arguments of `segment` that say what is written."""

    output: str | None
    threshold: float | None
    largest_component: bool

    def __post_init__(self) -> None:
        if self.output is not None:
            check_choice("output", self.output, inference.OUTPUTS)

    def steps(self, target: Treatment) -> list[dict[str, Any]]:
        """For the history. A further key would go unnoticed beside a stored step that lacks it."""
        output = self.output or ("regions" if target.regions else "argmax")
        step = {"step": "classes", "output": output, "threshold": self.threshold}
        return [step, {"step": "largest component"}] if self.largest_component else [step]

    def of(self, scores: Volume, target: Treatment, target_channels: int, name: str) -> Volume:
        """`target` is how the mask was treated that the model has learnt, with so many channels."""
        channels = scores.shape[3]
        if self.output not in (None, "argmax"):
            if self.threshold is not None or self.largest_component:
                raise UsageError("threshold and largest_component are for classes, not channels.")
            dtype = np.dtype(self.output)
            convert = functools.partial(inference.converted, output=self.output, dtype=dtype)
            return replace(
                scores, dtype=dtype, labels=False, fetch=lambda b: convert(scores.fetch(b), box=b)
            )

        groups: Sequence[Sequence[int]] = [[label] for label in range(1, max(channels, 2))]
        order: Sequence[int] = [1] * (channels == 1)
        if target.regions and target.order and self.output is None:
            if channels != len(target.regions):
                raise UsageError(
                    f"Training had {len(target.regions)} regions, and the model gives {channels} "
                    "channels. If those are classes, pass output='argmax'."
                )
            groups, order = target.regions, target.order
        if self.threshold is not None and not order:
            raise UsageError(
                "threshold is for regions, or the classes of a model with one channel."
            )
        dtype = np.min_scalar_type(max(order, default=channels - 1))

        def classes(box: Box) -> np.ndarray:
            block = scores.fetch(box)
            if order:
                return self._painted(block, order, dtype, f"{describe_box(box)} of {name}")
            if self.output is None:
                _check_exclusive(block, may_be_logits=target_channels == 1)
            return inference.converted(block, "argmax", dtype, box)

        mask = replace(
            scores, shape=(*scores.shape[:3], 1), dtype=dtype, labels=True, fetch=classes
        )
        return _with_largest_parts(mask, groups, name) if self.largest_component else mask

    def _painted(
        self, block: np.ndarray, order: Sequence[int], dtype: np.dtype, place: str
    ) -> np.ndarray:
        """Each channel that is above the threshold covers the earlier ones."""
        if not np.isfinite(block).all():
            raise DataError(f"The model's output isn't finite in {place}. Check its input.")
        if self.threshold is None and not _are_probabilities(block):
            raise DataError(
                f"The model gives {block.min():.4g} to {block.max():.4g} in {place}, so it is no "
                "probability. For logits, give a threshold of 0."
            )
        mask = np.zeros((*block.shape[:3], 1), dtype)
        for channel, label in enumerate(order):
            mask[block[..., channel] > (0.5 if self.threshold is None else self.threshold)] = label
        return mask


def _are_probabilities(block: np.ndarray) -> bool:
    return bool(block.min() >= -_ROUNDING and block.max() <= 1 + _ROUNDING)


def _check_exclusive(block: np.ndarray, may_be_logits: bool) -> None:
    """Logits can't show whether classes overlap, so the training's mask decides."""
    if _are_probabilities(block):
        is_exclusive = np.abs(block.sum(axis=3) - 1).max() <= _OFF_ONE
    else:
        is_exclusive = may_be_logits or not np.isfinite(block).all()  # which has its own error
    if not is_exclusive:
        raise UsageError(
            "The model's channels don't add up to 1, so they may not be one class for each voxel. "
            "Write them with output='float32', or ask for output='argmax'."
        )


def _with_largest_parts(mask: Volume, groups: Sequence[Sequence[int]], name: str) -> Volume:
    """Each group of labels keeps its largest part. Voxels that touch at a corner are connected."""
    ndimage = import_extra("scipy.ndimage", "volumes")
    with as_data_error(f"{name}, for largest_component,"):
        check_held(mask.shape)

    @functools.cache
    def whole() -> np.ndarray:
        labels = saving.to_array(mask, None)
        for group in groups:
            is_in_group = np.isin(labels[..., 0], group)
            for box in ndimage.find_objects(is_in_group.view(np.uint8)):
                parts, _ = ndimage.label(is_in_group[box], np.ones((3, 3, 3)))
                largest = 1 + np.bincount(parts.ravel())[1:].argmax()
                labels[box][(parts > 0) & (parts != largest)] = 0
        return labels

    def fetch(box: Box) -> np.ndarray:
        with turn:  # so that only the first thread computes it
            return whole()[box]

    turn = threading.Lock()
    return replace(mask, fetch=fetch)
