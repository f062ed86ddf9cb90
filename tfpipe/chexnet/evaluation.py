"""`evaluate`: one run or an ensemble on a converted set, with all the files that it writes."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.arguments import as_list, check_choice, check_int
from tfpipe.chexnet import dataset, metrics, report, results, run_folder, withdrawal
from tfpipe.chexnet.classes import ClassMatches
from tfpipe.chexnet.dataset import ConvertedSets, Folders
from tfpipe.chexnet.figure_tables import figure_tables
from tfpipe.chexnet.metrics import Figures
from tfpipe.chexnet.model import ModelChoice
from tfpipe.chexnet.results import TrainedRun
from tfpipe.chexnet.run_folder import Validation
from tfpipe.console import say, table, warn
from tfpipe.distributed import job
from tfpipe.errors import UsageError, some_names
from tfpipe.storage import PathLike, folders
from tfpipe.tables import spelling

MOST_DRAWS = 100_000


def evaluate(
    run: Folders,
    data: Folders,
    split: str = "test",
    *,
    batch_size: int = 16,
    backend: str = "auto",
    out: PathLike | None = None,
    match: ClassMatches = (),
    by: str | Sequence[str] = (),
    bootstrap: int = 1000,
    seed: int = 0,
    threshold: str = "youden",
    val_data: Folders | None = None,
    model: ModelChoice | None = None,
    flip: bool = False,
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
    - `flip`: average each image's scores with those of its mirror image. The thresholds are chosen
      on such scores too, and the run's own results stay.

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
        report.check_folder(Path(out))
    members = results.load_runs(run, model, bool(flip))
    converted = _sets(members, data, match)
    first = members[0].about
    is_own = len(members) == 1 and first.get("data") == converted.digests()
    options: dict[str, Any] = {"global_batch_size": batch_size * world.size, "shuffle": False}
    images = dataset.joined(
        converted.parts(split, first.get("fold") if is_own else None, **options)
    )
    on_this_data = (m.about for m in members if m.about.get("data") == converted.digests())
    left_out = [name for about in on_this_data for name in about.get("without", ())]
    images = withdrawal.remaining(images, left_out)
    groups = {column: _subgroups(images.columns, column) for column in as_list(by)}

    validations = job.group().from_first(lambda: [member.validation() for member in members])
    source = "the validation images of the training"
    # Without stored scores, the data's val split can serve a test. A fold has trained on it.
    can_use_val = split == "test" and not any(m.about.get("fold") for m in members)
    if val_data is not None or (None in validations and can_use_val):
        if val_data is None:
            other = converted
        else:
            other = _sets(members, val_data, match)
        if val_data is not None or all("val" in about["splits"] for about in other.manifests):
            held_out = dataset.joined(other.parts("val", **options))
            labels = held_out.columns[dataset.LABEL]
            validations = [Validation("", labels, member.scores(held_out)) for member in members]
            source = f"the val split of {', '.join(other.folders)}"
    result = results.ScoredSplit(
        members, converted, split, images, [m.scores(images) for m in members]
    )

    def finish() -> Figures:
        figures = result.figures(validations, threshold, groups, bootstrap, seed)
        cautions = results.cautions(result, figures, None in validations, is_own)
        renamed = [
            f"{ours} is {' and '.join(theirs)} in the data."
            for ours, theirs in converted.matched().items()
            if theirs != [ours]
        ]
        notes = [
            f"Runs: {', '.join(member.folder for member in members)}",
            f"Data: {', '.join(converted.folders)}",
            f"Intervals are from {bootstrap:,} draws of patients, with replacement. They need "
            f"{metrics.FEWEST_PATIENTS} positive and {metrics.FEWEST_PATIENTS} negative patients, "
            "and the mean's needs that of every class.",
            *(["Each score is the mean of an image's and its mirror image's."] if flip else []),
            f"A score at or above the threshold is a yes. It gives the best "
            f"{'F1' if threshold == 'f1' else 'sum of sensitivity and specificity'} on {source}.",
            *renamed,
        ]
        shown = list(figure_tables(split, figures))
        folder = report.write_results(result, out, is_own, figures, notes + cautions, shown)
        for caution in cautions:
            warn(caution)
        for section in shown:
            say(f"\n{section.title}\n{table(section.header, section.rows)}")
        say("\n".join(["", *renamed, f"The figures, scores and report are in {folder}."]))
        return figures

    return job.group().from_first(finish)


def _sets(members: list[TrainedRun], data: Folders, match: ClassMatches) -> ConvertedSets:
    """The converted folders under the runs' classes. It checks that they suit the runs."""
    known = [pair for member in members for pair in member.about.get("match", ())]
    converted = dataset.gather_sets(data, match, members[0].classes, known)
    for member in members:
        if member.about["size"] != converted.size:
            raise UsageError(
                f"The model in {member.folder} takes the size {member.about['size']}, and "
                f"{converted.folders[0]} has {converted.size}. Convert the images with that --size."
            )
    if not converted.matched():
        raise UsageError(
            f"None of the run's classes ({some_names(converted.classes)}) is among the data's "
            f"({some_names(converted.unmatched())}). Pair them with --match A=B."
        )
    return converted


_MOST_SUBGROUPS = 50
_MOST_NUMBERS = 10  # a column with more distinct numbers is cut at its quartiles
_EMPTY = "(empty)"


def _subgroups(columns: Mapping[str, np.ndarray], by: str) -> dict[str, np.ndarray]:
    """A mask for each subgroup. `by` is a column's name; `Age:40,60` also says where to cut it."""
    name, _, listed = by.partition(":")
    if by.lower() in columns:  # its title has a colon
        name = by
        listed = ""
    try:
        values = columns[name]
    except KeyError as error:
        raise UsageError(f"--by: {error.args[0]}") from None
    if values.ndim > 1:
        raise UsageError(f"--by needs a column with one value for each image, and {name} has more.")
    if values.dtype.kind in "if":
        groups = _number_subgroups(values, by, listed) | {_EMPTY: np.isnan(values)}
    elif listed:
        raise UsageError(f"--by {by} can't cut {name}, which is text.")
    else:
        groups = _text_subgroups(values, name)
    return {title: mask for title, mask in groups.items() if mask.any()}


def _text_subgroups(values: np.ndarray, name: str) -> dict[str, np.ndarray]:
    forms = {text: spelling(text) for text in sorted(set(values.tolist()), reverse=True)}
    folded = np.array([forms[value] for value in values.tolist()], object)
    titles = {form: text for text, form in forms.items()}
    if len(titles) > _MOST_SUBGROUPS:
        raise UsageError(
            f"--by {name} gives {len(titles):,} subgroups, above the limit of {_MOST_SUBGROUPS}."
        )
    return {titles[form] or _EMPTY: folded == form for form in sorted(titles)}


def _number_subgroups(values: np.ndarray, by: str, listed: str) -> dict[str, np.ndarray]:
    distinct = np.unique(values[~np.isnan(values)])
    if not listed and len(distinct) <= _MOST_NUMBERS:
        return {f"{value:.15g}": values == value for value in distinct}
    try:
        quartiles = np.nanquantile(values, [0.25, 0.5, 0.75], method="higher") if not listed else ()
        cuts = sorted({*map(float, listed.split(",") if listed else quartiles)})
    except ValueError:
        raise UsageError(f"--by takes numbers to cut at, as in Age:40,60; not {by!r}.") from None
    groups = {f"< {cuts[0]:.15g}": values < cuts[0]}
    for low, high in itertools.pairwise(cuts):
        groups[f"{low:.15g} to < {high:.15g}"] = (values >= low) & (values < high)
    return groups | {f">= {cuts[-1]:.15g}": values >= cuts[-1]}
