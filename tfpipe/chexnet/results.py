"""Trained runs as one ensemble: their scores, thresholds and figures, and the warnings on them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tfpipe.arguments import as_list
from tfpipe.chexnet import classes as class_names
from tfpipe.chexnet import dataset, metrics, run_folder
from tfpipe.chexnet.dataset import ConvertedSets
from tfpipe.chexnet.metrics import Figures
from tfpipe.chexnet.model import ModelChoice
from tfpipe.chexnet.run_folder import Validation
from tfpipe.core.pipeline import Pipeline
from tfpipe.errors import DataError, UsageError, some_names
from tfpipe.prediction import predict
from tfpipe.storage import PathLike

Thresholds = list[float | None]


@dataclass(frozen=True)
class TrainedRun:
    """A trained run. `places` has the output index of each class that all the runs share.

    With `flip`, a score is the mean of an image's and its mirror image's.
    """

    folder: str
    about: dict[str, Any]
    model: keras.Model
    places: list[int]
    flip: bool

    @property
    def classes(self) -> list[str]:
        return [self.about["classes"][place] for place in self.places]

    def scores(self, images: Pipeline) -> np.ndarray:
        scores = self._scores(self.model, images)
        if self.flip:
            return (scores + self.scores_of_mirrored(images)) / 2
        return scores

    def scores_of_mirrored(self, images: Pipeline) -> np.ndarray:
        return self._scores(lambda batch: self.model(batch[:, :, ::-1], training=False), images)

    def _scores(self, function: Callable[..., Any], images: Pipeline) -> np.ndarray:
        scores = predict(function, images, x="image")[:, self.places].astype(np.float64)
        if ((scores < 0) | (scores > 1)).any():
            raise DataError(f"The model of {self.folder} gives no probabilities. Add a sigmoid.")
        return scores

    def validation(self) -> Validation | None:
        stored = run_folder.validation(self.folder, self.flip)
        return stored and Validation(
            stored.images, stored.labels[:, self.places], stored.scores[:, self.places]
        )


def load_runs(
    runs: PathLike | Sequence[PathLike], model: ModelChoice | None, flip: bool = False
) -> list[TrainedRun]:
    folders = list(map(os.fspath, as_list(runs)))
    if not folders or len(set(map(os.path.realpath, folders))) < len(folders):
        raise UsageError("--run takes one or more runs, each once.")
    models = [run_folder.load_model(folder, model) for folder in folders]
    abouts = list(map(run_folder.about, folders))
    run_folder.check_model_is_used(model, abouts)
    places = np.array([class_names.places(abouts[0]["classes"], a["classes"]) for a in abouts])
    common = places[:, (places >= 0).all(axis=0)]
    if not common.size:
        raise UsageError(f"The runs {', '.join(folders)} have no class in common.")
    of_runs = zip(folders, abouts, models, common.tolist(), strict=True)
    return [TrainedRun(*of_run, flip) for of_run in of_runs]


def thresholds(validations: Sequence[Validation | None], count: int, rule: str) -> Thresholds:
    """Each class's threshold for the runs' mean score.

    If the runs were validated on different images, it is the mean of their own thresholds.
    """
    known = [validation for validation in validations if validation]
    if len(known) < len(validations):
        return [None] * count
    if len({validation.images for validation in known}) == 1:
        scores = np.mean([validation.scores for validation in known], axis=0)
        classes = zip(known[0].labels.T, scores.T, strict=True)
        return [metrics.best_threshold(label, score, rule) for label, score in classes]
    means: Thresholds = []
    for of_class in zip(*(thresholds([run], count, rule) for run in known), strict=True):
        cuts = [cut for cut in of_class if cut is not None]
        means.append(float(np.mean(cuts)) if cuts else None)
    return means


@dataclass(frozen=True)
class ScoredSplit:
    """The scores of one run, or of an ensemble's members, on one split."""

    members: list[TrainedRun]
    sets: ConvertedSets
    split: str
    images: Pipeline
    of_runs: list[np.ndarray]  # each run's scores, for the classes of `sets`

    @property
    def scores(self) -> np.ndarray:
        return np.mean(self.of_runs, axis=0)

    @property
    def matched(self) -> list[int]:
        """The indices of the runs' classes that the data has too."""
        return [self.sets.classes.index(name) for name in self.sets.matched()]

    @property
    def labels(self) -> np.ndarray:
        """Those of the `matched` classes."""
        return self.images.columns[dataset.LABEL][:, self.matched]

    @property
    def patients(self) -> np.ndarray:
        return dataset.patient_numbers(self.images, len(self.sets.folders))

    def figures(
        self,
        validations: list[Validation | None],
        rule: str,
        groups: Mapping[str, Mapping[str, np.ndarray]],
        draws: int,
        seed: int,
    ) -> Figures:
        places = self.matched
        names = self.sets.matched()
        labels = self.labels
        patients = self.patients

        def summarize(
            scores: np.ndarray, validated: list[Validation | None], rows: Any = slice(None)
        ) -> tuple[Figures, np.ndarray]:
            cuts = thresholds(validated, len(self.sets.classes), rule)
            truth = labels[rows]
            scores = scores[rows][:, places]
            drawn = metrics.bootstrap(truth, scores, patients[rows], draws, seed)
            drawn[:, ~metrics.has_enough_patients(truth, patients[rows])] = np.nan
            sizes = {"count": len(truth), "patients": len(np.unique(patients[rows]))}
            summary = metrics.summary([*names], truth, scores, [cuts[i] for i in places], drawn)
            return sizes | summary, drawn

        figures = summarize(self.scores, validations)[0]
        mean = self.scores
        unmatched = (
            name
            for member in self.members
            for output, name in enumerate(member.about["classes"])
            if output not in [member.places[place] for place in places]
        )
        figures["flip"] = self.members[0].flip
        figures["matched"] = names
        figures["unmatched"] = {"run": [*dict.fromkeys(unmatched)], "data": self.sets.unmatched()}
        if groups:
            figures["by"] = {}
            for column, masks in groups.items():
                of_values = {value: summarize(mean, validations, masks[value]) for value in masks}
                figures["by"][column] = {value: of_values[value][0] for value in masks}
        if len(self.members) > 1:
            figures["runs"] = {}
            figures["comparison"] = {}
            runs_alone = zip(self.members, self.of_runs, validations, strict=True)
            for member, scores, validation in runs_alone:
                alone, drawn = summarize(scores, [validation])
                figures["runs"][member.folder] = alone
                if member is self.members[0]:
                    first = alone
                    first_drawn = drawn
                else:
                    comparison = metrics.difference(alone, first, drawn - first_drawn)
                    figures["comparison"][member.folder] = comparison
        return figures


def cautions(result: ScoredSplit, figures: Figures, unvalidated: bool, is_own: bool) -> list[str]:
    converted = result.sets
    split = result.split
    has_enough = metrics.has_enough_patients(result.labels, result.patients)
    lists = {
        "The data lacks these classes of the run": figures["unmatched"]["run"],
        "The run lacks these classes of the data": figures["unmatched"]["data"],
        f"No AUROC, since the {split} split has one label value only": [
            name for name, area in figures["auroc"].items() if area is None
        ],
        f"No interval, since fewer than {metrics.FEWEST_PATIENTS} patients are positive or "
        "negative": [
            name
            for name, enough in zip(figures["auroc"], has_enough, strict=True)
            if figures["auroc"][name] is not None and not enough
        ],
        "No threshold, since the validation images have one label value only": [
            name for name, cut in figures["threshold"].items() if cut is None and not unvalidated
        ],
    }
    said = [f"{what}: {some_names(names)}." for what, names in lists.items() if names]
    if unvalidated:
        said.append("No thresholds, since a run has no validation scores. Give --val-data.")
    used = {
        d
        for digests in converted.digests()
        for name, d in digests.items()
        if split in (name, "all")
    }
    for member in result.members:
        about = member.about
        trained = ("train", "val") if about.get("fold") else ("train",)
        seen = {digests[name] for digests in about.get("data", ()) for name in trained}
        if used & seen and not (is_own and split in ("train", "val")):
            said.append(f"{member.folder} was trained on some of these images.")
        if {manifest["preparation"] for manifest in converted.manifests} != {about["preparation"]}:
            said.append(
                f"Another release prepared the images of {member.folder}. 8-bit PNGs are the same, "
                "but deep images and large JPEGs differ."
            )
    return said
