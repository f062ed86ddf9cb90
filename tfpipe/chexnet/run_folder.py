"""What a training run leaves for `evaluate` and `predict`."""

from pathlib import Path
from typing import Any

import keras

from tfpipe.errors import DataError
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.training.replicas import numbers

VERSION = 1
MODEL, ABOUT, METRICS = "model.keras", "run.json", "metrics.json"
HISTORY = "history.json"


def about(run: PathLike) -> dict[str, Any]:
    return cache.read_json(Path(run, ABOUT), VERSION)


def save_model(run: PathLike, model: keras.Model) -> None:
    with cache.atomic(Path(run, MODEL)) as temporary:
        # A fresh wrapper isn't compiled, so the file names none of our losses.
        keras.Model(model.input, model.output, name=model.name).save(temporary)


def load_model(run: PathLike) -> keras.Model:
    path = Path(run, MODEL)
    if not (path.is_file() and Path(run, ABOUT).is_file()):
        raise DataError(
            f"{run} has no {MODEL} and {ABOUT}. Give the --out folder of `tfpipe train`."
        )
    try:
        return keras.saving.load_model(path, compile=False)
    except TypeError as error:
        raise DataError(f"{path} was saved by a newer Keras than this one. Upgrade it.") from error
    except (OSError, ValueError, KeyError) as error:
        raise DataError(f"{path} is damaged ({error}). Copy it again.") from error


def record_metrics(run: PathLike, split: str, figures: dict[str, Any]) -> None:
    path = Path(run, METRICS)
    earlier = cache.read_json(path, VERSION) if path.exists() else {}
    cache.write_json(path, {**earlier, "version": VERSION, split: figures})


def record_history(run: PathLike, columns: dict[str, list[Any]]) -> None:
    epochs = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    cache.write_json(Path(run, HISTORY), {"version": VERSION, "epochs": numbers(epochs)})


def history(run: PathLike) -> list[dict[str, float]]:
    """Each epoch's losses, learning rate, speed and rank count, once the run has ended."""
    return cache.read_json(Path(run, HISTORY), VERSION)["epochs"]
