"""Checkpoint files: `step-N.npz`, with a JSON header and arrays."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.console import warn
from tfpipe.distributed.messages import sendable
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.storage import files, folders, handles, serialization, writing

VERSION = 3  # earlier_runs.py upgrades the earlier ones
FOLDER = "checkpoints"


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
        except (ValueError, KeyError) as error:
            problems.append(f"{path} is damaged ({error})")
            warn(f"{problems[-1]}; trying the one before.")
    if problems:
        raise DataError(
            f"No checkpoint is intact. Restore one, or delete {folder} to start again."
            + indented_lines(problems)
        )
    return None


def _load(path: Path) -> Checkpoint:
    stored = serialization.read_npz(handles.read_bytes(path))
    header = json.loads(stored["header"].tobytes())
    serialization.check_version(path, header["version"], VERSION)
    counts = header["counts"].items()
    arrays = {name: [stored[f"{name}/{i}"] for i in range(count)] for name, count in counts}
    return Checkpoint(
        header["step"], header["identity"], header["state"], arrays, header["version"]
    )
