"""Computes an evaluation's figures from the runs' scores, and the warnings that go with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.chexnet import dataset, metrics, runs, sets
from tfpipe.chexnet.metrics import Figures
from tfpipe.chexnet.run_folder import Validation
from tfpipe.chexnet.runs import Run
from tfpipe.chexnet.sets import Sets
from tfpipe.core.pipeline import Pipeline


@dataclass(frozen=True)
class Result:
    """The scores of one run, or of an ensemble's members, on one split."""

    members: list[Run]
    sets: Sets
    split: str
    images: Pipeline
    each: list[np.ndarray]  # each run's scores, for the classes of `sets`

    @property
    def scores(self) -> np.ndarray:
        return np.mean(self.each, axis=0)

    @property
    def matched(self) -> list[int]:
        """The indices of the runs' classes that the data has too."""
        return [self.sets.classes.index(name) for name in self.sets.matched()]

    def figures(
        self,
        validations: list[Validation | None],
        rule: str,
        groups: Mapping[str, Mapping[str, np.ndarray]],
        draws: int,
        seed: int,
    ) -> Figures:
        places, names = self.matched, self.sets.matched()
        labels = self.images.columns[dataset.LABEL][:, places]
        patients = sets.patients(self.images, len(self.sets.folders))

        def summarize(
            scores: np.ndarray, validated: list[Validation | None], rows: Any = slice(None)
        ) -> tuple[Figures, np.ndarray]:
            cuts = runs.thresholds(validated, len(self.sets.classes), rule)
            own = labels[rows], scores[rows][:, places]
            drawn = metrics.bootstrap(*own, patients[rows], draws, seed)
            sizes = {"count": len(own[0]), "patients": len(np.unique(patients[rows]))}
            return sizes | metrics.summary([*names], *own, [cuts[i] for i in places], drawn), drawn

        figures, mean = summarize(self.scores, validations)[0], self.scores
        unmatched = (
            name
            for member in self.members
            for at, name in enumerate(member.about["classes"])
            if at not in [member.places[place] for place in places]
        )
        figures["matched"] = names
        figures["unmatched"] = {"run": [*dict.fromkeys(unmatched)], "data": self.sets.unmatched()}
        if groups:
            figures["by"] = {
                column: {
                    value: summarize(mean, validations, rows)[0] for value, rows in own.items()
                }
                for column, own in groups.items()
            }
        if len(self.members) > 1:
            each = zip(self.members, self.each, validations, strict=True)
            alone = {member.folder: summarize(scores, [own]) for member, scores, own in each}
            (_, (base, theirs)), *others = alone.items()
            figures["runs"] = {name: own for name, (own, _) in alone.items()}
            figures["comparison"] = {
                name: metrics.difference(own, base, drawn - theirs) for name, (own, drawn) in others
            }
        return figures


def cautions(result: Result, figures: Figures, unvalidated: bool, is_own: bool) -> list[str]:
    found, split = result.sets, result.split
    lists = {
        "The data lacks these classes of the run": figures["unmatched"]["run"],
        "The run lacks these classes of the data": figures["unmatched"]["data"],
        f"No AUROC, since the {split} split has one label value only": [
            name for name, area in figures["auroc"].items() if area is None
        ],
        "No threshold, since the validation images have one label value only": [
            name for name, cut in figures["threshold"].items() if cut is None and not unvalidated
        ],
    }
    said = [f"{what}: {', '.join(names)}." for what, names in lists.items() if names]
    if unvalidated:
        said.append("No thresholds, since a run has no validation scores. Give --val-data.")
    used = {d for own in found.digests() for name, d in own.items() if split in (name, "all")}
    for member in result.members:
        about = member.about
        trained = ("train", "val") if about.get("fold") else ("train",)
        seen = {own[name] for own in about.get("data", ()) for name in trained}
        if used & seen and not (is_own and split in ("train", "val")):
            said.append(f"{member.folder} was trained on some of these images.")
        if {manifest["preparation"] for manifest in found.manifests} != {about["preparation"]}:
            said.append(
                f"Another release prepared the images of {member.folder}. 8-bit PNGs are the same, "
                "but deep images and large JPEGs differ."
            )
    return said
