"""`evaluate`: one run or an ensemble on a converted set, with all the files that it writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfpipe.arguments import as_list, check_choice, check_int
from tfpipe.chexnet import (
    dataset,
    metrics,
    result_files,
    result_tables,
    results,
    run_folder,
    runs,
    sets,
    subgroups,
)
from tfpipe.chexnet.classes import Match
from tfpipe.chexnet.metrics import Figures
from tfpipe.chexnet.model import Model
from tfpipe.chexnet.run_folder import Validation
from tfpipe.chexnet.runs import Run
from tfpipe.chexnet.sets import Folders, Sets
from tfpipe.console import say, table, warn
from tfpipe.distributed import job
from tfpipe.errors import UsageError
from tfpipe.storage import PathLike, folders

MOST_DRAWS = 100_000


def evaluate(
    run: Folders,
    data: Folders,
    split: str = "test",
    *,
    batch_size: int = 16,
    backend: str = "auto",
    out: PathLike | None = None,
    match: Match = (),
    by: str | Sequence[str] = (),
    bootstrap: int = 1000,
    seed: int = 0,
    threshold: str = "youden",
    val_data: Folders | None = None,
    model: Model | None = None,
) -> Figures:
    """Scores a run's model on converted X-rays, and returns the figures of that split.

    The result is a dict such as `{"auroc": {class: value}, "mean_auroc": value, ...}`. The figures
    are also printed, and written to files with the scores and a report.

    - `run`: a folder that `train` wrote. Several are evaluated as an ensemble, and each is compared
      with the first.
    - `data`: one or more folders that `convert` wrote.
    - `split`: "train", "val", "test" or "all".
    - `batch_size`: images in a step on each rank.
    - `backend`: as in `tfpipe.init`.
    - `out`: a folder for `metrics.json`, `scores.csv`, `roc-SPLIT.png` and `report.html`. The
      default is the run's folder for its own data, and a folder in `RUN/evaluations` for other
      data.
    - `match`: pairs of names that mean one class, as in `["Opacity=Consolidation"]`.
    - `by`: columns whose subgroups get their own figures. `Age:40,60` cuts a column of numbers.
    - `bootstrap`, `seed`: the number of draws of patients for the intervals, and their seed.
    - `threshold`: what each class's threshold maximises on validation: "youden" or "f1".
    - `val_data`: a converted folder whose validation split is used in place of the run's own.
    - `model`: the function that built the model, if Keras alone can't load it.

    Raises `DataError` for missing or damaged files. Raises `UsageError` for a wrong argument, or if
    the data has another image size than the run or none of its classes.
    """
    world = job.init(backend)
    check_int("batch_size", batch_size)
    check_int("bootstrap", bootstrap, 0)
    check_int("seed", seed, 0)
    check_choice("threshold", threshold, metrics.RULES)
    if bootstrap > MOST_DRAWS:
        raise UsageError(f"bootstrap must be at most {MOST_DRAWS:,}, not {bootstrap:,}.")
    if out is None and len(as_list(run)) > 1:
        raise UsageError("Several runs need --out, a folder for their results.")
    if out is not None and folders.exists(Path(out, run_folder.ABOUT)):
        raise UsageError(f"--out {out} holds a run, whose results would be lost. Use another.")
    if out is not None:
        result_files.check_folder(Path(out))
    members = runs.load(run, model)
    found, first = _sets(members, data, match), members[0].about
    is_own = len(members) == 1 and first.get("data") == found.digests()
    options: dict[str, Any] = {"global_batch_size": batch_size * world.size, "shuffle": False}
    images = sets.joined(found.parts(split, first.get("fold") if is_own else None, **options))
    groups = {column: subgroups.of_column(images.columns, column) for column in as_list(by)}

    validations = job.group().from_first(lambda: [member.validation() for member in members])
    source = "the validation images of the training"
    # Without stored scores, the data's val split can serve a test. A fold has trained on it.
    can_use_val = split == "test" and not any(m.about.get("fold") for m in members)
    if val_data is not None or (None in validations and can_use_val):
        other = found if val_data is None else _sets(members, val_data, match)
        if val_data is not None or all("val" in about["splits"] for about in other.manifests):
            held = sets.joined(other.parts("val", **options))
            labels = held.columns[dataset.LABEL]
            validations = [Validation("", labels, member.scores(held)) for member in members]
            source = f"the val split of {', '.join(other.folders)}"
    result = results.Result(members, found, split, images, [m.scores(images) for m in members])

    def finish() -> Figures:
        figures = result.figures(validations, threshold, groups, bootstrap, seed)
        cautions = results.cautions(result, figures, None in validations, is_own)
        renamed = [
            f"{ours} is {' and '.join(theirs)} in the data."
            for ours, theirs in found.matched().items()
            if theirs != [ours]
        ]
        notes = [
            f"Runs: {', '.join(member.folder for member in members)}",
            f"Data: {', '.join(found.folders)}",
            f"Intervals are from {bootstrap:,} draws of patients, with replacement.",
            f"A score at or above the threshold is a yes. It gives the best "
            f"{'F1' if threshold == 'f1' else 'sum of sensitivity and specificity'} on {source}.",
            *renamed,
        ]
        shown = list(result_tables.of_figures(split, figures))
        folder = result_files.write(result, out, is_own, figures, notes + cautions, shown)
        for caution in cautions:
            warn(caution)
        for own in shown:
            say(f"\n{own.title}\n{table(own.header, own.rows)}")
        say("\n".join(["", *renamed, f"The figures, scores and report are in {folder}."]))
        return figures

    return job.group().from_first(finish)


def _sets(members: list[Run], data: Folders, match: Match) -> Sets:
    """The converted folders under the runs' classes. It checks that they suit the runs."""
    known = [pair for member in members for pair in member.about.get("match", ())]
    found = sets.gather(data, match, members[0].classes, known)
    for member in members:
        if member.about["size"] != found.size:
            raise UsageError(
                f"The model in {member.folder} takes the size {member.about['size']}, and "
                f"{found.folders[0]} has {found.size}. Convert the images with that --size."
            )
    if not found.matched():
        raise UsageError(
            f"None of the run's classes ({', '.join(found.classes)}) is among the data's "
            f"({', '.join(found.unmatched())}). Pair them with --match A=B."
        )
    return found
