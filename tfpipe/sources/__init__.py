"""Samplers and a collate function, for pipelines over Python datasets and streams."""

from tfpipe.plan.sampling import balanced, weighted
from tfpipe.sources.items import pad

__all__ = ["balanced", "pad", "weighted"]
