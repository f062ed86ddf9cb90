"""Pipelines in PyTorch's training loops."""

from tfpipe.errors import import_extra

import_extra("torch", "torch")

from tfpipe.torch.loader import Loader  # noqa: E402

__all__ = ["Loader"]
