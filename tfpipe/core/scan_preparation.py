"""How a pipeline prepares its scans, stored with a run so that inference can repeat it."""

import os
from pathlib import Path
from typing import Any

from tfpipe.arguments import as_list
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.source import Source
from tfpipe.errors import UsageError
from tfpipe.storage import PathLike, folders, serialization, writing

FILE = "preparation.json"
VERSION = 2
_OF_VERSION_1 = {
    *("orientation", "spacing", "resample", "keys", "size", "pad_value", "slices", "maps"),
    *("kind", "window", "normalize", "nan", "channels"),
}


def of_source(source: Source) -> dict[str, Any]:
    if source.preparation is None:
        raise UsageError(
            "This needs a pipeline from from_patches or from_volumes. The parts of a concat or "
            "mix must all be prepared alike; otherwise, give one of them."
        )
    return source.preparation


def of_pipeline(data: Pipeline) -> dict[str, Any]:
    """The source's `preparation`, with the model's `inputs`, and how many `maps` change them."""
    preparation = of_source(data.source)
    inputs = data.targets[0] if data.targets else None
    if not isinstance(inputs, str | None):
        inputs = as_list(inputs)
    maps = preparation.get("maps", 0)
    if not all(is_random for _, is_random in data.maps):
        keys = preparation["keys"]
        watched = as_list(inputs) or [key for key in keys if keys[key]["kind"] == "image"]
        changes = data._work.changed_by_maps(data.batch_size)
        maps += sum(not changed.isdisjoint(watched) for changed in changes)
    return {"version": _least_version(preparation), **preparation, "inputs": inputs, "maps": maps}


def _least_version(preparation: dict[str, Any]) -> int:
    """Results are recognised by the whole preparation, so the number rises only where it must."""
    keys = preparation["keys"].values()
    entries = set(preparation).union(*keys) - {"version", "inputs"}
    has_numbers = any(not isinstance(key["normalize"], str | None) for key in keys)
    return 1 if entries <= _OF_VERSION_1 and not has_numbers else VERSION


def run_of(model: object) -> Path | None:
    """The folder of the run on scans that a model's file lies in, if it does."""
    if isinstance(model, str | os.PathLike) and folders.exists(Path(model).parent / FILE):
        return Path(model).parent
    return None


def save_preparation(data: Pipeline, run_dir: PathLike) -> Path:
    """Writes how `data` prepares its scans to `run_dir/preparation.json`, and returns that path.

    Inference can then take `like=run_dir`. `tfpipe.fit` writes the file by itself, so call this
    only for a training loop of your own. It raises `UsageError` unless `data` comes from
    `from_patches` or `from_volumes`, or joins such pipelines that are prepared alike.
    """
    path = Path(run_dir, FILE)
    writing.write_json(path, of_pipeline(data))
    return path


def of_run(run: PathLike) -> dict[str, Any]:
    """Reads a run's preparation. `run` is its folder, or the file itself."""
    path = Path(run) if folders.is_file(run) else Path(run, FILE)
    if not folders.exists(path):
        raise UsageError(
            f"{run} has no {FILE}. tfpipe.fit writes it for from_patches and from_volumes; for "
            "any other run, call tfpipe.volumes.save_preparation(train, run_dir)."
        )
    return serialization.read_json(path, VERSION)
