"""2D slices of 3D scans."""

from tfpipe.volumes.augmentation import augment
from tfpipe.volumes.export import save_predictions
from tfpipe.volumes.folds import split_patients
from tfpipe.volumes.manifest import read_patients
from tfpipe.volumes.selection import Foreground

__all__ = ["Foreground", "augment", "read_patients", "save_predictions", "split_patients"]
