"""2D slices of 3D scans."""

from typing import TYPE_CHECKING

from tfpipe import lazy

if TYPE_CHECKING:
    from tfpipe.volumes.augmentation import augment
    from tfpipe.volumes.export import save_predictions
    from tfpipe.volumes.folds import split_patients
    from tfpipe.volumes.manifest import read_patients
    from tfpipe.volumes.selection import Foreground

__all__ = ["Foreground", "augment", "read_patients", "save_predictions", "split_patients"]

_HOMES = {
    "Foreground": "selection",
    "augment": "augmentation",
    "read_patients": "manifest",
    "save_predictions": "export",
    "split_patients": "folds",
}
__getattr__ = lazy.exports(__name__, _HOMES)
