"""What slices and patches have in common: each example belongs to a patient."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.blocks import Arrays
from tfpipe.source import Field, Source, check_fields
from tfpipe.tables import columns
from tfpipe.volumes import folds
from tfpipe.volumes.cohort import Cohort


class PatientSource(Source):
    """A source whose examples each belong to a patient. Subclasses add `read`.

    Attributes:
        owner: Each example's patient.
    """

    def __init__(
        self, cohort: Cohort, owner: np.ndarray, voxels: dict[str, Field], place: dict[str, Field]
    ) -> None:
        """`place` is the field that says where in its scan an example lies."""
        self.cohort, self.owner, self.workers = cohort, owner, cohort.workers
        self.rows_per_read, self.classes = 1, cohort.classes
        self._names = np.array([patient.name.encode() for patient in cohort.people], object)
        labels = {name: Field((), column.dtype) for name, column in cohort.labels.items()}
        check_fields(labels, "the manifest", also=("patient", *place, *voxels))
        check_fields(voxels, "`patients`", also=("patient", *place))
        self.fields = voxels | {"patient": Field((), object)} | place | labels

    def __len__(self) -> int:
        return len(self.owner)

    def own_columns(self) -> list[tuple[str, np.ndarray]]:
        return []

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        names = columns.from_texts([patient.name for patient in self.cohort.people])
        table = self.cohort.table.items()
        others = [(name, columns.from_cells(name, cells)[self.owner]) for name, cells in table]
        return columns.named([("patient", names[self.owner]), *self.own_columns(), *others])

    def groups(self) -> Mapping[str, np.ndarray]:
        names = [patient.name for patient in self.cohort.people]
        related = folds.relations(
            {name: self.cohort.files[name] for name in names}, self.cohort.headers.real_path
        )
        each = {"patient": columns.from_texts(names)}
        each |= {f"related by {title}": values for title, values in related.items()}
        return {title: values[self.owner] for title, values in each.items()}

    def masks(self) -> Mapping[str, bool | None]:
        return self._masks

    @cached_property
    def _masks(self) -> dict[str, bool | None]:
        found: dict[str, bool | None] = {}
        for key, how in self.cohort.how.items():
            found[key] = None if self.cohort.may_be_mask(key) else how.kind != "image"
        return found

    def patient_fields(self, owners: np.ndarray) -> Arrays:
        """The fields that depend on the patient alone."""
        labels = {name: column[owners] for name, column in self.cohort.labels.items()}
        return {"patient": self._names[owners], **labels}

    def note_preparation(self, size: Sequence[int], pad_value: float, **of_slices: Any) -> None:
        """Sets `preparation`, which a run stores so that `segment` can repeat it."""
        cohort, first = self.cohort, self.cohort.people[0]
        self.preparation = {
            "orientation": "RAS",
            "spacing": cohort.spacing and list(cohort.spacing),
            "resample": cohort.resample,
            "keys": {k: asdict(h) | {"channels": first.channels(k)} for k, h in cohort.how.items()},
            "size": list(size),
            "pad_value": float(pad_value),
            "slices": of_slices or None,
        }
