"""Which of a batch's rows or labels are real, and the sum of a loss over them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tfpipe.errors import UsageError


class Weights(NamedTuple):
    """A weight for each row or each label, and the number that a mean divides by on this rank."""

    values: torch.Tensor
    count: torch.Tensor


def weights_of(batch: Any, has_padded_labels: bool) -> Weights:
    """`batch` is a dict, a tuple of `supervised`, or the weight from such a tuple."""
    if isinstance(batch, Mapping):
        valid = batch["valid"]
        weight = batch.get("sample_weight", valid).float()
        if weight.ndim > 1 and (has_padded_labels or weight[0].numel() > 1):
            return Weights(weight, weight.sum())
        return Weights(weight.flatten(), valid.sum().float())
    weight = batch if torch.is_tensor(batch) else batch[2]
    if isinstance(weight, Mapping):
        first, *others = weight.values()
        if others and any(of_target[0].numel() > 1 for of_target in weight.values()):
            raise UsageError("Each target has its own weights. Pass weight[NAME] as the batch.")
        weight = first
    is_filler = weight.flatten(0)[:: weight[0].numel()].signbit()  # its weight is -0.0
    return weights_of({"valid": ~is_filler, "sample_weight": weight}, has_padded_labels)


def weighted_sum(losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Axes of `losses` beyond those of `weights` are averaged."""
    if not losses.ndim:
        raise UsageError(
            "The loss is one number, which may count filler rows. Compute it with "
            "reduction='none'. If it is the mean over the real labels already, use rescale()."
        )
    if losses.numel() == weights.numel():
        losses = losses.reshape(weights.shape)
    elif losses.shape[: weights.ndim] == weights.shape:
        losses = losses.flatten(weights.ndim).mean(-1)
    else:
        raise UsageError(
            f"The losses have the shape {tuple(losses.shape)}, and the batch's weights "
            f"{tuple(weights.shape)}. Give a loss for each weight."
        )
    weights = weights.to(losses.device)
    return torch.where(weights != 0, losses * weights, 0).sum()  # padding may have any loss
