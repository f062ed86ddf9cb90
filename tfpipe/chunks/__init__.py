"""Inference over volumes too large for memory.

A `Volume` is computed a box at a time, on demand. Each step takes an array, a path or a `Volume`,
and returns a new `Volume`. `save` computes it. All sizes are z, y, x.
"""

from tfpipe.chunks.inference import infer, infer_volume
from tfpipe.chunks.progress import status
from tfpipe.chunks.saving import save
from tfpipe.chunks.scoring import evaluate
from tfpipe.chunks.steps import apply, crop, cutout, downsample, mask, normalize, threshold
from tfpipe.imaging.reading import open_volume
from tfpipe.imaging.volume import Volume

__all__ = [
    "Volume",
    "apply",
    "crop",
    "cutout",
    "downsample",
    "evaluate",
    "infer",
    "infer_volume",
    "mask",
    "normalize",
    "open_volume",
    "save",
    "status",
    "threshold",
]
