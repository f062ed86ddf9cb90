"""AUROC per class, over a whole split."""

from pathlib import Path
from typing import Any

import numpy as np

from tfpipe import plots
from tfpipe.chexnet import dataset, run_folder
from tfpipe.console import say, table, warn
from tfpipe.errors import DataError, UsageError, check_int
from tfpipe.storage.cache import PathLike
from tfpipe.training import job
from tfpipe.training.prediction import predict


def evaluate(
    run: PathLike,
    data: PathLike,
    split: str = "test",
    *,
    batch_size: int = 16,
    backend: str = "auto",
) -> dict[str, Any]:
    """Scores the run's model, prints the AUROCs, and writes `metrics.json` and `roc-SPLIT.png`."""
    world = job.init(backend)
    check_int("batch_size", batch_size)
    about, model = dataset.manifest(data), run_folder.load_model(run)
    trained = run_folder.about(run)
    for name in ("classes", "size"):
        if about[name] != trained[name]:
            raise UsageError(
                f"The model in {run} has the {name} {trained[name]}, and {data} has {about[name]}. "
                "Convert the images as they were for training."
            )
    images = dataset.load(data, split, global_batch_size=batch_size * world.size)
    scores, labels = predict(
        lambda b: (model(b["image"]), b["label"]), images, x=["image", "label"]
    )

    classes = about["classes"]
    areas = {name: auroc(labels[:, i], scores[:, i]) for i, name in enumerate(classes)}
    defined = [area for area in areas.values() if area is not None]
    mean = float(np.mean(defined)) if defined else None
    figures = {"count": len(labels), "mean_auroc": mean, "auroc": areas}
    if lacking := [name for name, area in areas.items() if area is None]:
        warn(f"No AUROC, since the {split} split has one label value only: {', '.join(lacking)}.")

    def write() -> None:
        run_folder.record_metrics(run, split, figures)
        _plot(Path(run, f"roc-{split}.png"), areas, labels, scores)

    job.from_first(write)
    positives = [*labels.sum(axis=0).astype(int), ""]
    rows = [
        (name, count, "none" if area is None else f"{area:.4f}")
        for (name, area), count in zip([*areas.items(), ("mean", mean)], positives, strict=True)
    ]
    say(table([f"{split}: {len(labels):,} images", "positives", "AUROC"], rows))
    return figures


def auroc(labels: np.ndarray, scores: np.ndarray) -> float | None:
    """The area under the ROC curve, with ties counting half. None if all labels are equal."""
    if not np.isfinite(scores).all():
        raise DataError("The model's scores aren't finite. Train it with a lower learning rate.")
    if np.min(labels) == np.max(labels):
        return None
    false, true = _curve(np.asarray(labels), np.asarray(scores))
    return float(np.sum(np.diff(false) * (true[1:] + true[:-1]) / 2))


def _curve(labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The false and true positive rates at each distinct score, from the highest."""
    _, level = np.unique(-scores.astype(np.float64), return_inverse=True)
    false, true = (np.cumsum([0, *np.bincount(level, labels == value)]) for value in (0, 1))
    return false / false[-1], true / true[-1]


def _plot(
    path: Path, areas: dict[str, float | None], labels: np.ndarray, scores: np.ndarray
) -> None:
    with plots.figure(path, 8, 5.5) as figure:
        axes = figure.add_subplot(xlabel="False positive rate", ylabel="True positive rate")
        axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
        for i, (name, area) in enumerate(areas.items()):
            if area is not None:
                style = "-" if i < 10 else "--"  # there are ten colours
                axes.plot(*_curve(labels[:, i], scores[:, i]), style, label=f"{name} {area:.3f}")
        axes.set_aspect("equal")
        figure.legend(loc="outside right center")
