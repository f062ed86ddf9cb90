"""How a pipeline prepares its scans, stored with a run so that inference can repeat it."""

import os
from pathlib import Path
from typing import Any

from tfpipe.errors import UsageError, several
from tfpipe.pipeline import Pipeline
from tfpipe.storage import PathLike, folders, versions, writing

FILE, VERSION = "preparation.json", 1


def of_pipeline(data: Pipeline) -> dict[str, Any]:
    """The source's `preparation`, with the model's `inputs`, and how many `maps` change them."""
    if (own := data.source.preparation) is None:
        raise UsageError(
            "This needs a pipeline from from_patches or from_volumes. The parts of a concat or "
            "mix must all be prepared alike; otherwise, give one of them."
        )
    inputs = data.targets and data.targets[0]
    inputs = inputs if isinstance(inputs, str | None) else several(inputs)
    maps = own.get("maps", 0)
    if not all(random for _, random in data.maps):
        from tfpipe.feed.datasets import changed_by_maps

        images = [key for key, how in own["keys"].items() if how["kind"] == "image"]
        maps += sum(
            not changed.isdisjoint(several(inputs) or images) for changed in changed_by_maps(data)
        )
    return {"version": VERSION, **own, "inputs": inputs, "maps": maps}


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
    writing.write_json(path := Path(run_dir, FILE), of_pipeline(data))
    return path


def of_run(run: PathLike) -> dict[str, Any]:
    """Reads a run's preparation. `run` is its folder, or the file itself."""
    path = Path(run) if folders.is_file(run) else Path(run, FILE)
    if not folders.exists(path):
        raise UsageError(
            f"{run} has no {FILE}. tfpipe.fit writes it for from_patches and from_volumes; for "
            "any other run, call tfpipe.volumes.save_preparation(train, run_dir)."
        )
    return versions.read_json(path, VERSION)
