"""Checkpoint files: `step-N.npz`, with a JSON header and arrays."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.console import warn
from tfpipe.distributed.messages import sendable
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.storage import files, folders, handles, serialization, writing
from tfpipe.storage.faults import storage_call

VERSION = 3  # earlier_runs.py upgrades the earlier ones
FOLDER = "checkpoints"
SET_ASIDE = "set-aside"


@sendable
@dataclass(frozen=True)
class Checkpoint:
    step: int
    identity: dict[str, Any]  # what a resume must not change
    state: dict[str, Any]
    arrays: dict[str, list[np.ndarray]]
    version: int = VERSION


def _paths(folder: Path) -> list[Path]:
    """Newest first."""
    return folders.named_like(folder, "step-" + "[0-9]" * 12 + ".npz")[::-1]


@dataclass(frozen=True)
class Keeping:
    """How many of the newest checkpoints stay, and how many of those that end an epoch."""

    newest: int
    epochs: int
    steps_per_epoch: int


def _path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:012}.npz"


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def save(folder: Path, checkpoint: Checkpoint, keep: Keeping) -> None:
    header = {
        "version": VERSION,
        "step": checkpoint.step,
        "identity": checkpoint.identity,
        "state": checkpoint.state,
        "counts": {name: len(arrays) for name, arrays in checkpoint.arrays.items()},
    }
    entries: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    for name, arrays in checkpoint.arrays.items():
        for number, array in enumerate(arrays):
            # NumPy can't store bfloat16, and float32 holds it exactly.
            wide = array.dtype.name == "bfloat16"
            entries[f"{name}/{number}"] = array.astype(np.float32) if wide else array
    path = _path(folder, checkpoint.step)
    writing.write(path, partial(np.savez, **entries))
    # Delete old checkpoints only now, so that a full disk loses nothing. Files of later steps
    # are damaged ones that the resume skipped, and don't count towards `keep`.
    earlier = [other for other in _paths(folder) if other <= path]
    of_epochs = [other for other in earlier if _step_of(other) % keep.steps_per_epoch == 0]
    for old in earlier[keep.newest :]:
        if old not in of_epochs[: keep.epochs]:
            files.remove(str(old))


def newest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint whose zip CRCs are right, or None if the folder has no files."""
    problems = []
    for path in _paths(folder):
        try:
            return _load(path)
        except UsageError:
            raise
        except (ValueError, KeyError) as error:
            problems.append(f"{path} is damaged ({error})")
            warn(f"{problems[-1]}; trying the one before.")
    if problems:
        raise DataError(
            f"No checkpoint is intact. Restore one, or delete {folder} to start again."
            + indented_lines(problems)
        )
    return None


def at_step(folder: Path, step: int) -> Checkpoint:
    path = _path(folder, step)
    if not folders.exists(path):
        steps = ", ".join(str(_step_of(other)) for other in reversed(_paths(folder))) or "none"
        raise UsageError(f"There is no checkpoint of step {step}. {folder} has the steps: {steps}.")
    try:
        return _load(path)
    except UsageError:
        raise
    except (ValueError, KeyError) as error:
        raise DataError(f"{path} is damaged ({error}). Resume from another step.") from error


def set_aside(folder: Path, step: int, copied: Sequence[Path]) -> str | None:
    """Moves the checkpoints after `step` to a new folder beside `folder`, and returns that."""
    later = [path for path in _paths(folder) if _step_of(path) > step]
    if not later:
        return None
    places = (folder.with_name(SET_ASIDE) / str(number) for number in itertools.count(1))
    aside = next(place for place in places if not folders.exists(place))
    storage_call(aside, partial(aside.mkdir, parents=True, exist_ok=True))
    for path in filter(folders.exists, copied):
        writing.write_bytes(aside / path.name, handles.read_bytes(path))
    for path in reversed(later):  # the newest goes last, so a kill leaves the run as it was
        files.move(str(path), str(aside / path.name))
    return str(aside)


def _load(path: Path) -> Checkpoint:
    stored = serialization.read_arrays(path)
    header = json.loads(stored["header"].tobytes())
    serialization.check_version(path, header["version"], VERSION)
    counts = header["counts"].items()
    arrays = {name: [stored[f"{name}/{i}"] for i in range(count)] for name, count in counts}
    return Checkpoint(
        header["step"], header["identity"], header["state"], arrays, header["version"]
    )
