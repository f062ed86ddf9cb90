"""`for_transformers`, which imports PyTorch only once it is called."""

from collections.abc import Mapping
from typing import Any

from tfpipe.errors import import_extra


def for_transformers(batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Returns the keyword arguments for `model(**...)`, as tensors on the model's device.

    `batch` is a text pipeline's, padded or packed, from `tfpipe.torch.Loader` or `batches()`.
    `model` is a PyTorch model of the transformers package, also inside `DistributedDataParallel`.
    Its `loss` is then the mean over the batch's real labels, as if each text had come alone.

    The result has `input_ids`, `attention_mask`, `labels` if the batch has any, and what else the
    model needs. To find that out, the first call may run the model on a few made-up tokens.

    It raises `UsageError` if the model can't keep packed texts apart, if a text is longer than it
    takes, or if the labels are not of its kind.
    """
    import_extra("torch", "torch")
    from tfpipe.text.transformers_batches import keywords_for

    return keywords_for(batch, model)
