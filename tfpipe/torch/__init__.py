"""Pipelines in PyTorch's training loops."""

from typing import TYPE_CHECKING, Any

from tfpipe.errors import import_extra

if TYPE_CHECKING:
    from tfpipe.torch.loader import Loader

__all__ = ["Loader"]


def __getattr__(name: str) -> Any:
    """PyTorch is imported on first use, so that `help(tfpipe)` works without it."""
    if name != "Loader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_extra("torch", "torch")
    from tfpipe.torch.loader import Loader

    return Loader
