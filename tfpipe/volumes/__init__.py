"""Slices and patches of 3D scans, and masks for whole scans."""

from typing import TYPE_CHECKING

from tfpipe import lazy

if TYPE_CHECKING:
    from tfpipe.preparation import save_preparation
    from tfpipe.segmentation.masks import segment
    from tfpipe.segmentation.scores import evaluate
    from tfpipe.volumes.augmentation import augment
    from tfpipe.volumes.cohort import median_spacing
    from tfpipe.volumes.export import save_predictions
    from tfpipe.volumes.folds import split_patients
    from tfpipe.volumes.manifest import read_patients
    from tfpipe.volumes.selection import Foreground

__all__ = [
    "Foreground",
    "augment",
    "evaluate",
    "median_spacing",
    "read_patients",
    "save_predictions",
    "save_preparation",
    "segment",
    "split_patients",
]

_HOMES = {
    "Foreground": "selection",
    "augment": "augmentation",
    "evaluate": ".segmentation.scores",
    "median_spacing": "cohort",
    "read_patients": "manifest",
    "save_predictions": "export",
    "save_preparation": ".preparation",
    "segment": ".segmentation.masks",
    "split_patients": "folds",
}
__getattr__ = lazy.exports(__name__, _HOMES)
