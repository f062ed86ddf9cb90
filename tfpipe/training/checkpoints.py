"""Checkpoint files: `step-N.npz`, holding a JSON header and named lists of arrays."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.console import warn
from tfpipe.errors import DataError, UsageError, listing
from tfpipe.storage import files, folders, handles, versions, writing
from tfpipe.training.messages import sendable

VERSION = 2  # adds the arrays `ranks`, and the state `unvalidated`; both are optional
FOLDER = "checkpoints"
# Settings that change the order of examples. If only one side has one, the runs differ.
_ORDERS = ("patients_in_memory", "sampler's first draws", "parts")


@sendable
@dataclass(frozen=True)
class Checkpoint:
    step: int
    identity: dict[str, Any]  # what a resume must not change
    state: dict[str, Any]
    arrays: dict[str, list[np.ndarray]]


def _paths(folder: Path) -> list[Path]:
    """Newest first."""
    return folders.named_like(folder, "step-" + "[0-9]" * 12 + ".npz")[::-1]


def save(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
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
    path = folder / f"step-{checkpoint.step:012}.npz"
    writing.write(path, partial(np.savez, **entries))
    # Delete old checkpoints only now, so that a full disk loses nothing. Files of later steps
    # are damaged ones that the resume skipped, and don't count towards `keep`.
    for old in [other for other in _paths(folder) if other <= path][keep:]:
        files.remove(str(old))


def newest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint whose zip CRCs are right, or None if the folder has no files."""
    problems = []
    for path in _paths(folder):
        try:
            return _load(path)
        except UsageError:
            raise
        except (ValueError, KeyError) as e:
            problems.append(f"{path} is damaged ({e})")
            warn(f"{problems[-1]}; trying the one before.")
    if problems:
        raise DataError(
            f"No checkpoint is intact. Restore one, or delete {folder} to start again."
            + listing(problems)
        )
    return None


def _load(path: Path) -> Checkpoint:
    stored = versions.read_npz(handles.read_bytes(path))
    header = json.loads(stored["header"].tobytes())
    versions.check_version(path, header["version"], VERSION)
    counts = header["counts"].items()
    arrays = {name: [stored[f"{name}/{i}"] for i in range(count)] for name, count in counts}
    return Checkpoint(header["step"], header["identity"], header["state"], arrays)


def check_same_run(folder: Path, stored: dict[str, Any], identity: dict[str, Any]) -> None:
    """Raises `UsageError` if the `stored` identity differs from this run's."""
    absent = dict.fromkeys(_ORDERS, "none")
    stored, now = absent | stored, absent | json.loads(json.dumps(identity))
    # Any other setting that one side lacks was added by a later release, or couldn't be sampled.
    changes = [
        f"{name}: was {stored[name]}, is now {value}"
        for name, value in now.items()
        if stored.get(name, value) != value
    ]
    if changes:
        raise UsageError(
            f"{folder.parent} holds a different run. Use its settings, or another folder."
            + listing(changes)
        )
