"""Samplers and a collate function, for pipelines over Python datasets and streams."""

from tfpipe.core.items import pad
from tfpipe.plan.sampling import balanced, weighted

__all__ = ["balanced", "pad", "weighted"]
