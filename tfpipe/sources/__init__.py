"""Python datasets and streams. Workers import this package, so it must not import TensorFlow."""

from tfpipe.sources.items import pad
from tfpipe.sources.sampling import balanced, weighted

__all__ = ["balanced", "pad", "weighted"]
