"""The note beside a patient's mask, which says what made it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tfpipe.chunks import recognising
from tfpipe.errors import DataError, indented_lines
from tfpipe.imaging import ledger, nifti
from tfpipe.storage import folders, handles, serialization, writing

_VERSION = 1


def write(mask: Path, steps: recognising.Steps, call: str) -> None:
    """`call` names this call of `segment`, which is all that identifies an unknown function."""
    note = {"version": _VERSION, "steps": steps, "file": _digest(mask)}
    writing.write_json(_place(mask), note | {"identity": recognising.identity(steps) or call})


def read(mask: Path) -> dict[str, Any] | None:
    """The mask's note, unless it has none or has been changed since."""
    if not (folders.is_file(mask) and folders.exists(_place(mask))):
        return None
    note = serialization.read_json(_place(mask), _VERSION)
    return note if note["file"] == _digest(mask) else None


def is_own(mask: Path) -> bool:
    return read(mask) is not None or nifti.is_own(mask, was_own=folders.exists(_place(mask)))


def is_current(mask: Path, steps: recognising.Steps) -> bool:
    """Whether these steps are known to have made the mask."""
    note = read(mask)
    if note is None or recognising.changes(note["steps"], steps):
        return False
    return recognising.still_holds(note, recognising.identity(steps))


def check_one_model(masks: Iterable[Path]) -> None:
    """Raises `DataError` if different models or settings made these masks."""
    notes = {mask.name: read(mask) for mask in masks}
    (first, expected), *others = notes.items()
    differing = [name for name, note in others if _differ(expected, note)]
    if differing:
        raise DataError(
            f"These masks aren't known to come from the same model and settings as {first}. "
            "Segment all patients again. If the mixture is meant, as with one model for each fold, "
            f"pass mixed=True (--mixed).{indented_lines(differing, 10)}"
        )


def _differ(one: dict[str, Any] | None, other: dict[str, Any] | None) -> bool:
    if one is None or other is None:
        return one is not other
    identities = {note["identity"] for note in (one, other) if "identity" in note}
    steps = ([step for step in note["steps"] if step["step"] != "read"] for note in (one, other))
    return len(identities) > 1 or bool(recognising.changes(*steps))


def _place(mask: Path) -> Path:
    return mask.parent / ledger.FOLDER / f"{mask.name}.json"


def _digest(path: Path) -> list[object]:
    """The file's size and its last bytes, where gzip keeps a checksum."""
    with handles.open_file(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 8, 0))
        return [size, file.read().hex()]
