"""`tfpipe infer --like`, and `tfpipe infer evaluate` for patients."""

import json as jsonlib
import math
import os
from pathlib import Path
from typing import Any

from tfpipe.chunks import scoring
from tfpipe.console import say, table
from tfpipe.distributed.world import World
from tfpipe.errors import UsageError
from tfpipe.imaging import nifti, reading, stores
from tfpipe.imaging.scan_folders import stem
from tfpipe.imaging.volume import Volume
from tfpipe.segmentation import masks, scores
from tfpipe.storage import folders
from tfpipe.volumes.inspection import is_for_patients

_FLAGS = {
    "key": "--key",
    "crop": "--patch-crop",
    "mask": "--only-in",
    "skip_empty": "--skip-empty",
}


def recipe(source: str, voxel_size: Any, chain: list[list[Any]], options: dict[str, Any]) -> Any:
    """Like `recipes.write`, for a job whose steps are a run's."""
    if "like" not in options:
        raise UsageError(
            "--flip, --x and --ignore-maps need --like, as do --pairs and --largest-component."
        )
    others = [f"--{name}" for name, _ in chain if name not in ("model", "threshold")]
    others += [flag for name, flag in _FLAGS.items() if name in options]
    if others or voxel_size:
        raise UsageError(
            f"The run gives all steps and sizes. Leave out {', '.join(others) or '--voxel-size'}, "
            "or use its model without its preparation, with --no-like in place of --like."
        )
    runs = [os.path.abspath(run) for run in options["like"]]
    models = [os.path.abspath(path) for name, path in chain if name == "model"]
    of_run: dict[str, Any] = {"like": runs, "model": models or None}
    of_run |= {name: value for name, value in chain if name == "threshold"}
    if len(options.get("x", ())) == 1:
        of_run["x"] = options["x"][0]
    if "pairs" in options:
        labels = options["pairs"]
        of_run["pairs"] = [labels[first : first + 2] for first in range(0, len(labels), 2)]
    if "overlap" in options:  # flags count z, y, x
        of_run["overlap"] = options["overlap"][::-1]
    if "patch" in options:
        of_run["size"] = options.pop("patch")[::-1]
    return {
        "input": stores.location(source),
        "voxel_size": None,
        "steps": [],
        "infer": options | of_run,
    }


def volume(recipe: dict[str, Any]) -> Volume:
    """The volume that a `--like` recipe makes of one scan."""
    if is_for_patients(recipe["input"]):
        raise UsageError("A queue takes one volume. For patients, use `tfpipe infer run`.")
    return masks.of_scan(recipe["input"], **recipe["infer"])


def segment_all(
    recipe: dict[str, Any],
    world: World,
    layout: str | None,
    out: str,
    overwrite: bool = False,
    **others: Any,
) -> None:
    if others or nifti.is_name(out) or "://" in out or out.rstrip("/").endswith(".zarr"):
        raise UsageError(
            "For patients, --out is a folder for their NIfTI files, and --format, --chunk and "
            "--attempts don't apply."
        )
    options = recipe["infer"] | {"world": world, "layout": layout, "overwrite": overwrite}
    written = masks.segment(patients=recipe["input"], out=out, **options)
    say(f"{out} holds the results of {len(written):,} patient(s).")


def holds_results(out: str) -> bool:
    """Whether it is a folder of patients' results, and not one volume."""
    return not reading.recognises(Path(out)) and bool(folders.named_like(out, "*.nii.gz"))


def score(
    out: str,
    labels: str,
    json: bool = False,
    key: str | None = None,
    csv: str | None = None,
    mixed: bool = False,
    overwrite: bool = False,
    ignore_label: int | None = None,
    layout: str | None = None,
    **of_volume: Any,
) -> None:
    """Prints the scores of each patient and class, and the means for each class."""
    are_patients = bool(layout) or is_for_patients(labels)
    if holds_results(out) or are_patients:
        if of_volume:
            raise UsageError("--threshold and --channel are for one volume.")
        if not are_patients:
            raise UsageError(
                f"{out} holds patients' results. Give --labels their manifest or folder."
            )
        rows = scores.evaluate(
            out,
            labels,
            key=key,
            out=csv,
            mixed=mixed,
            overwrite=overwrite,
            ignore_label=ignore_label,
            layout=layout,
        )
    else:
        if key or mixed or ignore_label is not None:
            raise UsageError(
                f"--ignore-label, --key and --mixed are for patients' results, and {out} has none."
            )
        if csv:
            scores.check_table(csv, [out, labels], overwrite)
        by_class = scoring.of_volumes(out, labels, **of_volume, distances=True)
        rows = scores.as_rows({stem(Path(out)): by_class})
        if csv:
            scores.write_table(csv, rows)
    if json:
        print(jsonlib.dumps([{name: _for_json(row[name]) for name in row} for row in rows]))
    else:
        _print_scores(rows)


def _for_json(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _print_scores(rows: list[dict[str, Any]]) -> None:
    figures = "dice", "precision", "recall"
    lines = [
        [row["patient"], row["class"], *(f"{row[n]:.4f}" for n in figures), f"{row['hd95']:.2f}"]
        for row in rows
    ]
    print(table(["patient", "class", "Dice", "precision", "recall", "HD95, mm"], lines))
    if len({row["patient"] for row in rows}) > 1:
        titles = ["class", "mean Dice", "mean HD95, mm", "missed", "falsely found"]
        print(f"\n{table(titles, scores.summary(rows))}")
