"""Writes an evaluation's metrics, scores, curves and report."""

import csv
import io
import os
from pathlib import Path

from tfpipe import plots, tables
from tfpipe.chexnet import curves, dataset, mistakes, report, result_tables, run_folder
from tfpipe.chexnet.metrics import Figures
from tfpipe.chexnet.results import Result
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


def write(
    result: Result,
    out: PathLike | None,
    is_own: bool,
    figures: Figures,
    notes: list[str],
    shown: list[result_tables.Table],
) -> Path:
    """Returns the folder that it wrote to. `is_own` says that the run trained on this data."""
    run = result.members[0]
    in_run = out is None and (is_own or run_folder.may_be_own(run.folder, result.split, figures))
    name = f"{os.path.basename(result.sets.folders[0])[:60]}-{result.split}"
    other = Path(run.folder, "evaluations", f"{name}-{identity.digest(result.sets.digests())[:8]}")
    folder = Path(run.folder) if in_run else other if out is None else Path(out)
    ending = f"-{result.split}" if in_run else ""

    names, scores = result.images.columns[dataset.NAME].tolist(), result.scores
    files = {f"scores{ending}.csv": scores}
    if len(result.each) > 1:
        files |= {f"scores-run{n}.csv": own for n, own in enumerate(result.each, 1)}
    for title, values in files.items():
        rows = ([image, *row.tolist()] for image, row in zip(names, values, strict=True))
        tables.write(folder / title, [["image", *result.sets.classes], *rows])

    labels, places = result.images.columns[dataset.LABEL], result.matched
    rows_of_curves, svg = curves.drawable(figures["auroc"], labels[:, places]), io.BytesIO()
    png = folder / f"roc-{result.split}.png"
    with plots.figure(png, curves.WIDTH, curves.height(rows_of_curves)) as drawn:
        curves.draw(drawn, rows_of_curves, figures["auroc"], labels[:, places], scores[:, places])
        drawn.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
    cuts = [figures["threshold"].get(name) for name in result.sets.classes]
    models = [(member.model, member.places) for member in result.members]
    wrong = mistakes.pictured(mistakes.worst(labels, scores, cuts), result.images, scores, models)
    report.write(folder / f"report{ending}.html", notes, shown, svg.getvalue(), wrong)
    run_folder.record_metrics(folder, result.split, figures, keep=in_run)
    return folder
