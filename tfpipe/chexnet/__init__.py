"""CheXNet: from chest X-rays and a label table to a model and its AUROCs."""

from typing import TYPE_CHECKING

from tfpipe import lazy

if TYPE_CHECKING:
    from tfpipe.chexnet.conversion import convert
    from tfpipe.chexnet.dataset import load, manifest
    from tfpipe.chexnet.evaluation import evaluate
    from tfpipe.chexnet.labels import read_labels
    from tfpipe.chexnet.losses import masked_loss
    from tfpipe.chexnet.metrics import auroc
    from tfpipe.chexnet.model import build_model
    from tfpipe.chexnet.prediction import predict
    from tfpipe.chexnet.presets import FINDINGS
    from tfpipe.chexnet.training import train

__all__ = [
    "FINDINGS",
    "auroc",
    "build_model",
    "convert",
    "evaluate",
    "load",
    "manifest",
    "masked_loss",
    "predict",
    "read_labels",
    "train",
]

_HOMES = {
    "FINDINGS": "presets",
    "auroc": "metrics",
    "build_model": "model",
    "convert": "conversion",
    "evaluate": "evaluation",
    "load": "dataset",
    "manifest": "dataset",
    "masked_loss": "losses",
    "predict": "prediction",
    "read_labels": "labels",
    "train": "training",
}
__getattr__ = lazy.exports(__name__, _HOMES)
