"""The files that an evaluation writes: scores, figures, curves and a page of all."""

import csv
import io
import os
from pathlib import Path

from tfpipe import tables
from tfpipe.chexnet import curves, dataset, mistakes, page, run_folder
from tfpipe.chexnet.figure_tables import FigureTable, recipe_rows
from tfpipe.chexnet.metrics import Figures
from tfpipe.chexnet.results import ScoredSplit, TrainedRun
from tfpipe.storage import PathLike, folders, handles, identity, writing
from tfpipe.tables import cells


def check_folder(folder: Path) -> None:
    """Raises `UsageError` if an evaluation would replace a file of the user's in `folder`."""
    remedy = "Use another folder for --out."
    tables = [folder / "scores.csv", *folders.named_like(folder, "scores-run[0-9]*.csv")]
    writing.check_replaceable(tables, (), is_scores, remedy=remedy)
    writing.check_replaceable([folder / run_folder.METRICS], (), _is_metrics, remedy=remedy)
    if not folders.exists(folder / "scores.csv"):  # which an earlier evaluation wrote first
        others = [folder / "report.html", *folders.named_like(folder, "roc-*.png")]
        writing.check_replaceable(others, (), lambda _: False, remedy=remedy)


def is_scores(path: Path) -> bool:
    """Whether it is a table of images and their probabilities, and not of their labels."""
    file = io.StringIO(handles.read_bytes(path, 2**17).decode(errors="replace"), newline="")
    header, first = (next(csv.reader([file.readline(2**16)]), []) for _ in range(2))
    scores = list(map(cells.number, first[1:]))
    if header[:1] != ["image"] or not all(n is not None and 0 <= n <= 1 for n in scores):
        return False
    return any(n not in (0, 1) for n in scores)


def _is_metrics(path: Path) -> bool:
    text = handles.read_bytes(path)
    return b'"version"' in text and b'"mean_auroc"' in text


def write_results(
    result: ScoredSplit,
    out: PathLike | None,
    is_own: bool,
    figures: Figures,
    notes: list[str],
    shown: list[FigureTable],
) -> Path:
    """Returns the folder that it wrote to. `is_own` says that the run trained on this data."""
    run = result.members[0]
    is_usual = out is None and not run.flip
    in_run = is_usual and (is_own or run_folder.may_be_own(run.folder, result.split, figures))
    name = f"{os.path.basename(result.sets.folders[0])[:60]}-{result.split}{'-flip' * run.flip}"
    other = Path(run.folder, "evaluations", f"{name}-{identity.digest(result.sets.digests())[:8]}")
    folder = Path(run.folder if in_run else out or other)
    ending = f"-{result.split}" if in_run else ""

    names = result.images.columns[dataset.NAME].tolist()
    scores = result.scores
    files = {f"scores{ending}.csv": scores}
    if len(result.of_runs) > 1:
        files |= {f"scores-run{n}.csv": of_run for n, of_run in enumerate(result.of_runs, 1)}
    for title, values in files.items():
        rows = ([image, *row.tolist()] for image, row in zip(names, values, strict=True))
        tables.write(folder / title, [["image", *result.sets.classes], *rows])

    drawn = curves.ClassCurves(figures["auroc"], result.labels, scores[:, result.matched])
    drawn.save(folder / f"roc-{result.split}.png")
    thresholds = [figures["threshold"].get(name) for name in result.sets.classes]
    trainings = list(map(_training, result.members))
    worst = mistakes.worst_cases(result, thresholds)
    page.write(folder / f"report{ending}.html", notes, shown, drawn, trainings, worst)
    run_folder.record_metrics(folder, result.split, figures, keep=in_run)
    return folder


def _training(run: TrainedRun) -> page.Training:
    epochs = []
    if folders.exists(Path(run.folder, run_folder.HISTORY)):
        epochs = run_folder.history(run.folder)
    pictures = curves.training_pictures(epochs, run.about.get("chosen_epoch"))
    return page.Training(run.folder, recipe_rows(run.about, len(epochs)), pictures)
