"""A run's training batches: how they are made, and one step of them drawn again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfpipe.chexnet import augmentation, dataset, run_folder
from tfpipe.chexnet.dataset import ConvertedSets, Folders
from tfpipe.console import table
from tfpipe.core.joins import mix
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed.world import World
from tfpipe.errors import UsageError
from tfpipe.plan import sampling
from tfpipe.plots import Inspection
from tfpipe.storage import PathLike, folders
from tfpipe.training import left_out

_MOST_DRAWN = 256


@dataclass(frozen=True)
class Batching:
    """What decides the batches, beside the data and their size. `run.json` holds these names."""

    seed: int
    run_length: int
    balanced: bool
    mix_weights: Sequence[float] | None
    augment: dict[str, float]

    def parts(
        self, converted: ConvertedSets, fold: list[int] | None, **options: object
    ) -> list[Pipeline]:
        return converted.parts("train", fold, seed=self.seed, run_length=self.run_length, **options)

    def augmented(self, parts: list[Pipeline]) -> Pipeline:
        if self.balanced:
            parts = [part.sample(sampling.balanced(part.columns[dataset.LABEL])) for part in parts]
        if self.mix_weights is None:
            images = dataset.joined(parts)
        else:
            images = mix(parts, self.mix_weights)
        return images.transform(*augmentation.augmentations(self.augment))


def inspect_step(run: PathLike, step: int, data: Folders | None) -> Inspection:
    """The global batch of that step. `data` says where the run's folders are now."""
    images = _training_images(run, data)
    since = left_out.read_since(Path(run)).get("train", {})
    batch = images.without([number for number in since if since[number] <= step]).batch_at(step)
    places = {number: place for place, number in enumerate(images.index.tolist())}
    classes = np.array(images.classes)

    rows = []
    pictures: dict[str, np.ndarray] = {}
    for row in np.flatnonzero(batch["valid"]).tolist():
        number = int(batch["index"][row])
        name, patient = (images.columns[c][places[number]] for c in (dataset.NAME, dataset.PATIENT))
        label = ", ".join(classes[batch["label"][row] == 1]) or "no class"
        rows.append([row, number, name, patient, label])
        if len(pictures) < _MOST_DRAWN:
            pictures[f"{name}\nrow {row}: {label}"] = batch["image"][row]
    epoch = step // images.steps_per_epoch + 1
    listed = table(["row", "index", "image", "patient", "labels"], rows)
    return Inspection(f"Step {step:,}, in epoch {epoch}:\n\n{listed}", [], pictures)


def _training_images(run: PathLike, data: Folders | None) -> Pipeline:
    if not folders.exists(Path(run, run_folder.ABOUT)):
        raise UsageError(
            f"--step takes a folder of `tfpipe train`, and {run} has no {run_folder.ABOUT}. For a "
            "run of your own, call the pipeline's batch_at."
        )
    about = run_folder.about(run)
    if "batching" not in about:
        raise UsageError(
            f"{run} doesn't say how its batches were made. Repeat its `tfpipe train` command, "
            "which adds that."
        )
    converted = dataset.gather_sets(data or about["folders"], known=about["match"])
    if converted.digests() != about["data"]:
        raise UsageError(
            f"{', '.join(converted.folders)} isn't the data of {run}. Give its --data."
        )
    batching = Batching(**about["batching"])
    size = about["global_batch_size"]
    return batching.augmented(
        batching.parts(converted, about["fold"], global_batch_size=size, world=World())
    )
