"""What patients' scans hold, and what is wrong with them."""

from pathlib import Path

import numpy as np

from tfpipe.console import table
from tfpipe.distributed.world import allowed_cores
from tfpipe.errors import DataError, StorageError
from tfpipe.imaging import layouts, values
from tfpipe.imaging.geometry import centred
from tfpipe.imaging.manifest import PatientsSource, read_patients
from tfpipe.imaging.patients import BLOCK, box_reader, for_each_patient, survey
from tfpipe.imaging.volume import Chunks, Fetch
from tfpipe.plots import Inspection
from tfpipe.storage import PathLike

_SHOWN = 16  # patients that are drawn
_SIDE = 2048  # the most pixels along a side


def is_for_patients(name: PathLike) -> bool:
    """Whether a path is a manifest or a folder of patients, and not one volume."""
    path = Path(name)
    return path.suffix.lower() in (".csv", ".tsv", ".json") or (layouts.recognises(path))


def inspect(patients: PatientsSource, layout: str | None = None) -> Inspection:
    """Reads every voxel. It draws the first patients' axial slices with the most foreground."""
    files = read_patients(patients, layout)
    names = list(files)
    treatments = values.treatments(list(files[names[0]]))
    image = next(
        (key for key in treatments if treatments[key].kind == "image"), next(iter(treatments))
    )
    mask = next((key for key in treatments if treatments[key].kind == "mask"), None)
    problems = {}
    images = {}
    masks = {}

    def row(name: str) -> list[object]:
        cells: list[object] = [name, "", "", "", "problem"]
        try:
            patient = survey(name, files[name], treatments, resample=False)
            cells[1] = " x ".join(map(str, patient.grid.shape))
            spacing = " x ".join(f"{step:.3g}" for step in patient.grid.spacing)
            if patient.reference.header.placed is None:
                cells[2] = "unknown"
            else:
                cells[2] = spacing
            cells[3] = "".join(_codes(patient.reference.turn.order, patient.reference.turn.flip))
            shape = patient.grid.shape
            ranges = []
            drawn = {}
            number = shape[2] // 2
            for key in sorted(
                treatments, key=lambda key: key != mask
            ):  # the mask chooses the slice
                read = box_reader(patient, key, treatments[key])
                low, high, areas = _summary(read, shape)
                ranges.append((key, f"{key} {low:.4g} to {high:.4g}"))
                if key == mask and areas.any():
                    number = int(areas.argmax())
                if name in names[:_SHOWN] and key in (image, mask):
                    box = (*centred(shape[:2], (_SIDE, _SIDE))[0], slice(number, number + 1))
                    drawn[key] = np.rot90(read(box)[:, :, 0, 0]).copy()
        except StorageError:
            raise
        except DataError as error:
            problems[name] = str(error)
            return cells
        cells[4] = "; ".join(map(dict(ranges).__getitem__, treatments))
        if drawn:
            title = f"{name}, slice {number}"
            images[name] = title, drawn[image]
            if mask:
                masks[title] = drawn[mask]
        return cells

    rows = for_each_patient("Reading", row, names, len(allowed_cores()))
    text = table(["patient", "shape (RAS)", "spacing, mm", "stored as", "values"], rows)
    shown = dict(images[name] for name in names if name in images)
    return Inspection(text, [problems[name] for name in names if name in problems], shown, masks)


def _summary(read: Fetch, shape: tuple[int, ...]) -> tuple[float, float, np.ndarray]:
    """The least and greatest value, and the voxels that aren't 0 in each axial slice."""
    low = np.inf
    high = -np.inf
    areas = np.zeros(shape[2], np.int64)
    for box in Chunks(shape, BLOCK):
        block = read(box)
        low = min(low, block.min())
        high = max(high, block.max())
        areas[box[2]] += np.count_nonzero(block, axis=(0, 1, 3))
    return low, high, areas


def _codes(order: tuple[int, ...], flip: tuple[bool, ...]) -> list[str]:
    """The directions in which a file's axes run, such as L, P and S."""
    return [("RL", "AP", "SI")[new][flip[new]] for new in np.argsort(order)]
