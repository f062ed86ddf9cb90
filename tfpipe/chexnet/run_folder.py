"""The files that `train` writes for `evaluate` and `predict`."""

import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from tfpipe.chexnet.model import ModelChoice, build_model, checked_name, computing_in, is_own
from tfpipe.distributed.messages import sendable
from tfpipe.errors import DataError, UsageError, as_data_error
from tfpipe.storage import PathLike, folders, handles, serialization, writing
from tfpipe.storage.identity import sha256_of_files
from tfpipe.training.replicas import as_floats

VERSION = 1
ABOUT_VERSION = 3
MODEL = "model.keras"
ABOUT = "run.json"
METRICS = "metrics.json"
HISTORY = "history.json"
VALIDATION = "validation.npz"
TENSORBOARD = "tensorboard"
OWN = "own"  # the model's name in run.json, for a user's own model


@sendable
class Validation(NamedTuple):
    images: str  # a digest, equal for runs that were validated on the same images
    labels: np.ndarray
    scores: np.ndarray


def about(run: PathLike) -> dict[str, Any]:
    """The content of `run.json`."""
    return {"preparation": 1} | serialization.read_json(Path(run, ABOUT), ABOUT_VERSION)


def first_version(about: dict[str, Any] | None) -> int:
    """The version of `run.json` that a run began with. None stands for a new run."""
    if about is None:
        return ABOUT_VERSION
    return about.get("first_version", about["version"])


def began_without_recipe(about: dict[str, Any] | None) -> bool:
    """Such a run keeps its release's resolution, resizing, optimizer and loss."""
    return first_version(about) < 3


def check_model_is_used(given: ModelChoice | None, abouts: Sequence[dict[str, Any]]) -> None:
    """Raises `UsageError` if `given` is the model of none of the runs."""
    if given is None:
        return
    name = OWN if is_own(given) else checked_name(given)
    if all(facts.get("model", name) != name for facts in abouts):
        raise UsageError(f"The run's model is {abouts[0]['model']}, and not that --model.")


def save_model(run: PathLike, model: keras.Model) -> None:
    with tempfile.TemporaryDirectory() as folder:  # Keras and HDF5 hide the cause of a fault
        # A fresh wrapper isn't compiled, so the file names none of our losses.
        saved = Path(folder, MODEL)
        keras.Model(model.input, model.output, name=model.name).save(saved)
        writing.write(Path(run, MODEL), partial(shutil.copyfile, saved))


def load_model(run: PathLike, own_model: ModelChoice | None = None) -> keras.Model:
    """`own_model` builds a user's model anew. Code that a run's files name is never run."""
    path = Path(run, MODEL)
    if not (folders.is_file(path) and folders.is_file(Path(run, ABOUT))):
        raise DataError(
            f"{run} has no {MODEL} and {ABOUT}. Give the --out folder of `tfpipe train`."
        )
    facts = about(run)
    if facts.get("model") == OWN and own_model is not None:
        with computing_in(facts.get("options", {}).get("precision", "float32")):
            classes = len(facts["classes"])
            resolution = facts.get("resolution")
            model = build_model(classes, facts["size"], own_model, "none", resolution=resolution)
        with as_data_error(f"With this --model, {path}"), handles.local_copy(path) as copy:
            model.load_weights(copy)
        return model
    try:
        with handles.local_copy(path) as copy:
            return keras.saving.load_model(copy, compile=False)
    except (OSError, ValueError, KeyError, TypeError) as error:
        if facts.get("model") == OWN:
            raise UsageError(
                f"Keras alone can't load {path}. Give the --model that it was trained with."
            ) from error
        if isinstance(error, TypeError):
            raise DataError(f"{path} was saved by a newer Keras than this. Upgrade it.") from error
        raise DataError(f"{path} is damaged ({error}). Copy it again.") from error


def record_validation(run: PathLike, validation: Validation, mirrored: np.ndarray) -> None:
    """`mirrored` has the scores of the images' mirror images."""
    arrays = {"version": VERSION, "model": _model_digest(run), **validation._asdict()}
    writing.write(Path(run, VALIDATION), partial(np.savez, mirrored=mirrored, **arrays))


def validation(run: PathLike, flip: bool = False) -> Validation | None:
    """The stored validation scores, with `flip` averaged with those of the mirror images.

    None if the run is unfinished, has a newer model, or didn't store those.
    """
    path = Path(run, VALIDATION)
    if not folders.exists(path):
        return None
    with as_data_error(path):
        stored = serialization.read_arrays(path)
        serialization.check_version(path, int(stored["version"]), VERSION)
        if str(stored["model"]) != _model_digest(run) or (flip and "mirrored" not in stored):
            return None
        scores = stored["scores"]
        if flip:
            scores = (scores + stored["mirrored"]) / 2
        return Validation(str(stored["images"]), stored["labels"], scores)


def _model_digest(run: PathLike) -> str:
    return sha256_of_files([Path(run, MODEL)])


def record_metrics(folder: PathLike, split: str, figures: dict[str, Any], keep: bool) -> None:
    """With `keep`, the other splits' figures stay."""
    earlier = _metrics(folder) if keep else {}
    writing.write_json(Path(folder, METRICS), {**earlier, "version": VERSION, split: figures})


def _metrics(folder: PathLike) -> dict[str, Any]:
    path = Path(folder, METRICS)
    if folders.exists(path):
        return serialization.read_json(path, VERSION)
    return {}


def may_be_own(run: PathLike, split: str, figures: dict[str, Any]) -> bool:
    """Whether `figures` can be from the run's own data, in a version 1 run, which doesn't name it.

    They can unless the run holds different figures for this split.
    """
    if "data" in about(run):
        return False
    earlier = _metrics(run).get(split, figures)
    if (earlier["count"], [*earlier["auroc"]]) != (figures["count"], [*figures["auroc"]]):
        return False
    then, now = (np.array([*of_split["auroc"].values()], float) for of_split in (earlier, figures))
    return np.allclose(then, now, rtol=0, atol=1e-4, equal_nan=True)


def record_history(run: PathLike, epochs: list[dict[str, Any]]) -> None:
    writing.write_json(Path(run, HISTORY), {"version": VERSION, "epochs": as_floats(epochs)})


def history(run: PathLike) -> list[dict[str, float]]:
    """Each finished epoch's losses, AUROC, learning rate, speed and rank count."""
    return serialization.read_json(Path(run, HISTORY), VERSION)["epochs"]
