"""`segment`: a mask for each patient, and beside it a note that says what made it."""

import os
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.arguments import FieldNames
from tfpipe.chunks import history, saving
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed import group
from tfpipe.distributed.world import World, current_world
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.imaging import geometry, nifti, stores
from tfpipe.imaging.manifest import PatientsSource, all_paths, read_patients
from tfpipe.imaging.patients import Patient, as_nifti, file_of, for_each_patient
from tfpipe.imaging.reading import read_step
from tfpipe.imaging.volume import Box, Volume
from tfpipe.segmentation.classes import Classing
from tfpipe.segmentation.members import Member, MemberOptions, members
from tfpipe.storage import PathLike, folders, handles, serialization, writing


def segment(
    model: Any,
    patients: PatientsSource,
    *,
    like: Any,
    out: PathLike,
    x: FieldNames | None = None,
    flip: bool | str = False,
    overlap: int | Sequence[int] | None = None,
    batch_size: int = 1,
    output: str | None = None,
    threshold: float | None = None,
    channels_first: bool | None = None,
    world: World | None = None,
    size: int | Sequence[int] | None = None,
    key: str | None = None,
    ignore_maps: bool = False,
    overwrite: bool = False,
    first_output: bool = False,
    pairs: Any = None,
    largest_component: bool = False,
    layout: str | None = None,
) -> dict[str, Path]:
    """Segments each patient into `out/PATIENT.nii.gz`, and returns `{patient: path}`.

    The scans are prepared as in training. Each file holds every voxel's likeliest class, on the
    scan's own grid. After training on regions, those above `threshold` are painted in their order.
    A file is kept if the same model and settings are known to have made it from the same scans.
    Ranks share the patients. Under a launcher, all ranks must call this; they wait for one another,
    and each returns all files.

    - `model` is a callable on `(batch, X, Y, Z, channels)` or on slices, or a model's file. None
      stands for the run's `model.keras`. The outputs of a list of models are averaged.
    - `like` is the training pipeline or its run's folder, or a list with one for each model.
    - `x` is the model's input key, or a list of them; by default, those given to `supervised`.
    - `flip` also averages over mirror images: along X if True, or along axes such as "xyz".
      Along X, the classes for left and right change places, as in training or in `pairs`.
    - `first_output` takes the first of the model's outputs, as after deep supervision.
    - `largest_component` keeps only the largest connected part of each class or region.
    - `overlap` is the voxels that neighbouring patches share along X, Y and Z; by default a
      quarter.
    - `batch_size` is the number of patches in each call of the model.
    - `output="float32"` or `"uint8"` writes the model's channels in place of the class. Channels
      that aren't one class for each voxel, such as sigmoids, are refused without `output="argmax"`.
    - `threshold` is for regions, or one channel. The default is 0.5, for outputs from 0 to 1.
    - `channels_first` and `key` are as for `chunks.infer`.
    - `size` is that of the patches along X, Y and Z; by default, as in training.
    - `layout` is as in `read_patients`.
    - `ignore_maps` goes on although a `map` changed the model's input in training.
    - `overwrite` replaces files that tfpipe didn't write, but never one of the patients' own.

    A bad patient doesn't stop the others: one `DataError` names them all at the end. A model that
    fails on a test batch, or a training pipeline with a `hook`, raises `UsageError`.
    """
    first = like[0] if isinstance(like, list | tuple) and like else like
    world = world or (first.world if isinstance(first, Pipeline) else current_world())
    files = read_patients(patients, layout)
    paths = {name: file_of(out, name) for name in files}
    share = list(files)[world.rank :: world.size]
    options = MemberOptions(
        x, flip, size, overlap, batch_size, channels_first, key, ignore_maps, first_output, pairs
    )
    classing = Classing(output, threshold, bool(largest_component))

    def check_outputs() -> None:
        writing.check_replaceable(
            (paths[name] for name in share), all_paths(files), is_own_mask, overwrite
        )

    def work(call: str) -> None:
        ensemble = members(model, like, options)

        def write(name: str) -> None:
            prepared = [member.patient(name, files[name]) for member in ensemble]
            steps = history.as_json(_history(ensemble, prepared, classing))
            if not _is_current(paths[name], steps):
                volume = _result(ensemble, prepared, classing)
                saving.to_nifti(as_nifti(prepared[0], volume), paths[name], None)
                write_note(paths[name], steps, call)

        for_each_patient("Segmenting", write, share, workers=1)

    with group.connect(world if world.launcher else World(), "segment") as ranks:
        ranks.each(check_outputs)
        call = ranks.from_first(lambda: uuid.uuid4().hex)
        ranks.each(lambda: work(call))
    if world.launcher:
        return paths
    return {name: paths[name] for name in share}


def _history(
    ensemble: list[Member], prepared: list[Patient], classing: Classing
) -> tuple[dict[str, Any], ...]:
    """The inputs and steps by which a result is recognised later."""
    headers = {
        s.header.name: s.header for p in prepared for scans in p.scans.values() for s in scans
    }
    return (
        *map(read_step, headers.values()),
        *(member.step for member in ensemble),
        *classing.steps(ensemble[0].target),
    )


def _result(ensemble: list[Member], prepared: list[Patient], classing: Classing) -> Volume:
    """From the ensemble's mean. `prepared` is one patient, as each member prepares it."""
    parts = [member.scores(patient) for member, patient in zip(ensemble, prepared, strict=True)]
    if len({part.shape for part in parts}) > 1:
        raise UsageError(f"The models' results differ in shape: {[part.shape for part in parts]}.")
    grids = [patient.reference.stored_grid for patient in prepared]
    if not all(geometry.same(grid, grids[0]) for grid in grids):
        raise DataError(
            f"Patient {prepared[0].name}: the models take scans that are stored on different "
            "grids. Save them on one."
        )
    targets = [(member.target.regions, member.target.order) for member in ensemble]
    if any(target != targets[0] for target in targets):
        raise UsageError("The models were trained on different regions, so they can't be averaged.")

    def mean(box: Box) -> np.ndarray:
        total = parts[0].read(box)
        for part in parts[1:]:
            total += part.read(box)
        if len(parts) > 1:
            total /= len(parts)
        return total

    scores = replace(
        parts[0],
        fetch=mean,
        history=_history(ensemble, prepared, classing),
        cost=-(-max(part.cost for part in parts) // 4),  # so that a chunk may take 1 GiB
    )
    return classing.of(scores, ensemble[0].target, ensemble[0].target_channels, prepared[0].name)


def of_scan(
    path: str,
    model: Any,
    like: Any,
    output: str | None = None,
    threshold: float | None = None,
    largest_component: bool = False,
    **options: Any,
) -> Volume:
    """What `segment` writes for one scan, as a volume for the chunk engine."""
    ensemble = members(model, like, MemberOptions(**options))
    prepared = [member.patient(Path(path).name, {"image": (Path(path),)}) for member in ensemble]
    return _result(ensemble, prepared, Classing(output, threshold, largest_component))


_NOTE_VERSION = 1


def write_note(mask: Path, steps: history.History, call: str) -> None:
    """`call` names this call of `segment`, which is all that identifies an unknown function."""
    note = {"version": _NOTE_VERSION, "steps": steps, "file": _file_digest(mask)}
    writing.write_json(
        _note_path(mask), note | {"identity": history.functions_identity(steps) or call}
    )


def read_note(mask: Path) -> dict[str, Any] | None:
    """The mask's note, unless it has none or has been changed since."""
    if not (folders.is_file(mask) and folders.exists(_note_path(mask))):
        return None
    note = serialization.read_json(_note_path(mask), _NOTE_VERSION)
    return note if note["file"] == _file_digest(mask) else None


def ignored_label(mask: Path, key: str) -> int | None:
    """The label of that key which the training of the mask's model ignored."""
    note = read_note(mask)
    for step in note["steps"] if note else ():
        if step["step"] == "segment":
            return step["preparation"]["keys"].get(key, {}).get("ignore")
    return None


def is_own_mask(mask: Path) -> bool:
    return read_note(mask) is not None or nifti.is_own(
        mask, was_own=folders.exists(_note_path(mask))
    )


def _is_current(mask: Path, steps: history.History) -> bool:
    """Whether these steps are known to have made the mask."""
    note = read_note(mask)
    if note is None or history.changes(note["steps"], steps):
        return False
    return history.still_holds(note, history.functions_identity(steps))


def check_one_model(masks: Iterable[Path]) -> None:
    """Raises `DataError` if different models or settings made these masks."""
    notes = {mask.name: read_note(mask) for mask in masks}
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
    return len(identities) > 1 or bool(history.changes(*steps))


def _note_path(mask: Path) -> Path:
    return mask.parent / stores.LEDGER / f"{mask.name}.json"


def _file_digest(path: Path) -> list[object]:
    """The file's size and its last bytes, where gzip keeps a checksum."""
    with handles.open_file(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 8, 0))
        return [size, file.read().hex()]
