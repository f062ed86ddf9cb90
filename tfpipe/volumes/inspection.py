"""What a manifest's scans hold, and what is wrong with them."""

import numpy as np

from tfpipe.console import table
from tfpipe.errors import DataError
from tfpipe.imaging import values
from tfpipe.plots import Findings
from tfpipe.volumes.manifest import Patients, read_patients
from tfpipe.volumes.patients import for_all, load, survey
from tfpipe.world import allowed_cores

_SHOWN = 16


def inspect(patients: Patients) -> Findings:
    """Reads every voxel. It draws the first patients' axial slices with the most foreground."""
    files = read_patients(patients)
    names = list(files)
    how = values.treatments(list(files[names[0]]), None, (), None, None, None)
    image = next((key for key in how if how[key].kind == "image"), next(iter(how)))
    mask = next((key for key in how if how[key].kind == "mask"), None)
    problems, images, masks = {}, {}, {}

    def row(name: str) -> list[object]:
        cells: list[object] = [name, "", "", "", "problem"]
        try:
            patient = survey(name, files[name], how, resample=False)
            cells[1] = " x ".join(map(str, patient.grid.shape))
            cells[2] = " x ".join(f"{step:.3g}" for step in patient.grid.spacing)
            cells[3] = "".join(_codes(patient.reference.turn.order, patient.reference.turn.flip))
            stacks = {key: load(patient, key, how[key], 2) for key in how}
        except DataError as error:
            problems[name] = str(error)
            return cells
        cells[4] = "; ".join(f"{k} {v.min():.4g} to {v.max():.4g}" for k, v in stacks.items())
        if name in names[:_SHOWN]:
            areas = np.count_nonzero(stacks[mask], axis=(1, 2, 3)) if mask else np.zeros(1)
            number = int(areas.argmax()) if areas.any() else len(stacks[image]) // 2
            title = f"{name}, slice {number}"
            images[name] = title, np.rot90(stacks[image][number, ..., 0]).copy()
            if mask:
                masks[title] = np.rot90(stacks[mask][number, ..., 0]).copy()
        return cells

    rows = for_all("Reading", row, names, len(allowed_cores()))
    text = table(["patient", "shape (RAS)", "spacing, mm", "stored as", "values"], rows)
    drawn = dict(images[name] for name in names if name in images)
    return Findings(text, [problems[name] for name in names if name in problems], drawn, masks)


def _codes(order: tuple[int, ...], flip: tuple[bool, ...]) -> list[str]:
    return [("RL", "AP", "SI")[new][flip[new]] for new in np.argsort(order)]
