"""`tfpipe infer --like`, and `tfpipe infer evaluate` for patients."""

import json as jsonlib
import math
import os
from pathlib import Path
from typing import Any

from tfpipe.console import say, table
from tfpipe.errors import UsageError
from tfpipe.imaging import formats, nifti, stores
from tfpipe.imaging.volume import Volume
from tfpipe.segmentation import masks, scores
from tfpipe.volumes.inspection import is_for_patients
from tfpipe.volumes.layouts import stem
from tfpipe.world import World

_FLAGS = {
    "patch": "--patch",
    "crop": "--patch-crop",
    "mask": "--only-in",
    "skip_empty": "--skip-empty",
}


def recipe(source: str, voxel_size: Any, chain: list[list[Any]], options: dict[str, Any]) -> Any:
    """Like `recipes.write`, for a job whose steps are a run's."""
    if "like" not in options:
        raise UsageError("--flip and --x need --like.")
    others = [f"--{name}" for name, _ in chain if name not in ("model", "threshold")]
    others += [flag for name, flag in _FLAGS.items() if name in options]
    if others or voxel_size:
        raise UsageError(
            f"--like gives all steps and sizes. Leave out {', '.join(others) or '--voxel-size'}."
        )
    own: dict[str, Any] = {"like": list(map(os.path.abspath, options["like"]))}
    own |= {"model": [os.path.abspath(path) for name, path in chain if name == "model"] or None}
    own |= {name: value for name, value in chain if name == "threshold"}
    if len(options.get("x", ())) == 1:
        own["x"] = options["x"][0]
    if "overlap" in options:  # flags count z, y, x
        own["overlap"] = options["overlap"][::-1]
    return {
        "input": stores.location(source),
        "voxel_size": None,
        "steps": [],
        "infer": options | own,
    }


def volume(recipe: dict[str, Any]) -> Volume:
    """The volume that a `--like` recipe makes of one scan."""
    if is_for_patients(recipe["input"]):
        raise UsageError("A queue takes one volume. For patients, use `tfpipe infer run`.")
    return masks.of_scan(recipe["input"], **recipe["infer"])


def segment_all(recipe: dict[str, Any], world: World, out: str, **others: Any) -> None:
    if others or nifti.is_name(out) or "://" in out or out.rstrip("/").endswith(".zarr"):
        raise UsageError(
            "For patients, --out is a folder for their NIfTI files, and --format, --chunk and "
            "--attempts don't apply."
        )
    written = masks.segment(patients=recipe["input"], out=out, world=world, **recipe["infer"])
    say(f"{out} holds the results of {len(written):,} patient(s).")


def holds_results(out: str) -> bool:
    """Whether it is a folder of patients' results, and not one volume."""
    return not formats.recognises(Path(out)) and any(Path(out).glob("*.nii.gz"))


def score_all(
    out: str, json: bool, labels: str, key: str | None = None, csv: str | None = None, **others: Any
) -> None:
    """Prints Dice and HD95 for each patient and class, and the means for each class."""
    if others:
        raise UsageError("--threshold and --channel are for one volume, without --key and --csv.")
    if is_for_patients(labels):
        rows = scores.evaluate(out, labels, key=key, out=csv)
    else:
        if holds_results(out):
            raise UsageError(
                f"{out} holds patients' results. Give --labels their manifest or folder."
            )
        name = stem(Path(out))
        rows = scores.evaluate({name: out}, {name: {"mask": labels}}, out=csv)
    if json:
        known = [
            {
                k: None if isinstance(v, float) and not math.isfinite(v) else v
                for k, v in row.items()
            }
            for row in rows
        ]
        print(jsonlib.dumps(known))
        return
    each = [[r["patient"], r["class"], f"{r['dice']:.4f}", f"{r['hd95']:.2f}"] for r in rows]
    print(table(["patient", "class", "Dice", "HD95, mm"], each), end="\n\n")
    print(
        table(
            ["class", "mean Dice", "mean HD95, mm", "missed", "falsely found"], scores.summary(rows)
        )
    )
