"""Trained runs as one ensemble: their common classes, their scores and their thresholds."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tfpipe.arguments import as_list
from tfpipe.chexnet import classes as class_names
from tfpipe.chexnet import metrics, run_folder
from tfpipe.chexnet.model import Model
from tfpipe.chexnet.run_folder import Validation
from tfpipe.core.pipeline import Pipeline
from tfpipe.errors import DataError, UsageError
from tfpipe.storage import PathLike
from tfpipe.training.prediction import predict

Thresholds = list[float | None]


@dataclass(frozen=True)
class Run:
    """A trained run. `places` has the output index of each class that all the runs share."""

    folder: str
    about: dict[str, Any]
    model: keras.Model
    places: list[int]

    @property
    def classes(self) -> list[str]:
        return [self.about["classes"][place] for place in self.places]

    def scores(self, images: Pipeline) -> np.ndarray:
        scores = predict(self.model, images, x="image")[:, self.places].astype(np.float64)
        if ((scores < 0) | (scores > 1)).any():
            raise DataError(f"The model of {self.folder} gives no probabilities. Add a sigmoid.")
        return scores

    def validation(self) -> Validation | None:
        stored = run_folder.validation(self.folder)
        return stored and Validation(
            stored.images, stored.labels[:, self.places], stored.scores[:, self.places]
        )


def load(runs: PathLike | Sequence[PathLike], model: Model | None) -> list[Run]:
    folders = list(map(os.fspath, as_list(runs)))
    if not folders or len(set(map(os.path.realpath, folders))) < len(folders):
        raise UsageError("--run takes one or more runs, each once.")
    models = [run_folder.load_model(folder, model) for folder in folders]
    abouts = list(map(run_folder.about, folders))
    places = np.array([class_names.places(abouts[0]["classes"], a["classes"]) for a in abouts])
    common = places[:, (places >= 0).all(axis=0)]
    if not common.size:
        raise UsageError(f"The runs {', '.join(folders)} have no class in common.")
    return list(map(Run, folders, abouts, models, common.tolist()))


def thresholds(validations: Sequence[Validation | None], count: int, rule: str) -> Thresholds:
    """Each class's threshold for the runs' mean score.

    If the runs were validated on different images, it is the mean of their own thresholds.
    """
    known = [own for own in validations if own]
    if len(known) < len(validations):
        return [None] * count
    if len({own.images for own in known}) == 1:
        scores = np.mean([own.scores for own in known], axis=0)
        each = zip(known[0].labels.T, scores.T, strict=True)
        return [metrics.best_threshold(label, score, rule) for label, score in each]
    of_runs = zip(*(thresholds([own], count, rule) for own in known), strict=True)
    found = ([one for one in own if one is not None] for own in of_runs)
    return [float(np.mean(own)) if own else None for own in found]
