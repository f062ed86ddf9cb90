"""What slices and patches have in common: each example belongs to a patient."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from tfpipe.core.blocks import Arrays, Block
from tfpipe.core.requests import Rows
from tfpipe.core.source import Field, Source, check_reserved_names
from tfpipe.imaging.manifest import all_paths
from tfpipe.parallel import threaded_map
from tfpipe.plan.lanes import LanePlan
from tfpipe.tables import columns
from tfpipe.volumes import folds
from tfpipe.volumes.cohort import Cohort

T = TypeVar("T")


class PatientSource(Source):
    """A source whose examples each belong to a patient. Subclasses add `read`.

    Attributes:
        owner: Each example's patient.
    """

    def __init__(
        self, cohort: Cohort, owner: np.ndarray, voxels: dict[str, Field], place: dict[str, Field]
    ) -> None:
        """`place` is the field that says where in its scan an example lies."""
        self.cohort = cohort
        self.owner = owner
        self.workers = cohort.workers
        self.rows_per_read = 1
        self.classes = cohort.classes
        self.untried = ["local cache_dir" if cohort.cache_dir else "cache_dir"]
        for key, treatment in cohort.treatments.items():
            if treatment.kind == "mask":
                meaning = {"ignore_label": treatment.ignore, "regions": treatment.regions}
                self.conventions = {**self.conventions, f"the labels of {key!r}": meaning}
        self._names = np.array([patient.name.encode() for patient in cohort.patients], object)
        labels = {name: Field((), column.dtype) for name, column in cohort.labels.items()}
        check_reserved_names(labels, "the manifest", also=("patient", *place, *voxels))
        check_reserved_names(voxels, "`patients`", also=("patient", *place))
        self.fields = voxels | {"patient": Field((), object)} | place | labels

    def __len__(self) -> int:
        return len(self.owner)

    def own_columns(self) -> list[tuple[str, np.ndarray]]:
        return []

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        names = columns.from_texts([patient.name for patient in self.cohort.patients])
        table = self.cohort.table.items()
        others = [(name, columns.from_cells(name, cells)[self.owner]) for name, cells in table]
        return columns.named([("patient", names[self.owner]), *self.own_columns(), *others])

    def groups(self) -> Mapping[str, np.ndarray]:
        names = [patient.name for patient in self.cohort.patients]
        related = folds.relations(
            {name: self.cohort.files[name] for name in names}, self.cohort.headers.real_path
        )
        of_patients = {"patient": columns.from_texts(names)}
        of_patients |= {f"related by {title}": values for title, values in related.items()}
        return {title: values[self.owner] for title, values in of_patients.items()}

    def locate(self, number: int) -> str:
        name = self.cohort.patients[self.owner[number]].name
        first_file = all_paths({name: self.cohort.files[name]})[0]
        return f"Patient {name}, {first_file}"

    def siblings(self, number: int) -> np.ndarray:
        return np.flatnonzero(self.owner == self.owner[number])

    def ignored_labels(self) -> Mapping[str, tuple[int, Field]]:
        treatments = self.cohort.treatments.items()
        return {key: (t.ignore, self.fields[key]) for key, t in treatments if t.ignore is not None}

    def spacings(self, index: np.ndarray) -> np.ndarray:
        return self._spacings[self.owner[index]]

    @cached_property
    def _spacings(self) -> np.ndarray:
        return np.array([patient.grid.spacing for patient in self.cohort.patients])

    def masks(self) -> Mapping[str, bool | None]:
        return self._masks

    @cached_property
    def _masks(self) -> dict[str, bool | None]:
        masks: dict[str, bool | None] = {}
        for key, treatment in self.cohort.treatments.items():
            if self.cohort.may_be_mask(key):
                masks[key] = None
            else:
                masks[key] = treatment.kind != "image"
        return masks

    def patient_fields(self, owners: np.ndarray) -> Arrays:
        """The fields that depend on the patient alone."""
        labels = {name: column[owners] for name, column in self.cohort.labels.items()}
        return {"patient": self._names[owners], **labels}

    def note_preparation(self, size: Sequence[int], pad_value: float, **of_slices: Any) -> None:
        """Sets `preparation`, which a run stores so that `segment` can repeat it."""
        cohort = self.cohort
        first = self.cohort.patients[0]
        self.preparation = {
            "orientation": "RAS",
            "spacing": cohort.spacing and list(cohort.spacing),
            "resample": cohort.resample,
            "keys": {
                key: treatment.stored() | {"channels": treatment.channels(first.channels(key))}
                for key, treatment in cohort.treatments.items()
            },
            "size": list(size),
            "pad_value": float(pad_value),
            "slices": of_slices or None,
        }
        if cohort.crop:
            self.preparation["crop"] = cohort.crop


@dataclass(frozen=True)
class Visit:
    """One load of a patient, which serves its `examples` from step `first` to step `last`."""

    patient: int
    examples: np.ndarray
    places: np.ndarray  # of those examples, among the rows of all steps
    first: int
    last: int
    epoch: int


def _visits(
    steps: Sequence[np.ndarray], owner: np.ndarray, gap: int, epoch: int = 0
) -> list[Visit]:
    """The stretches of `steps` for which a patient must be in memory, in the order they begin.

    `owner` gives each example's patient. A patient unused for over `gap` steps is dropped.
    """
    index = np.concatenate(steps)
    step = np.repeat(np.arange(len(steps)), list(map(len, steps)))
    order = np.lexsort((step, owner[index]))
    index = index[order]
    step = step[order]
    cuts = np.flatnonzero((np.diff(owner[index]) != 0) | (np.diff(step) > gap)) + 1
    parts = zip(*(np.split(values, cuts) for values in (index, order, step)), strict=True)
    visits = [
        Visit(int(owner[examples[0]]), examples, places, int(when[0]), int(when[-1]), epoch)
        for examples, places, when in parts
    ]
    return sorted(visits, key=lambda visit: visit.first)


def read_in_lanes(
    requests: Iterator[Rows],
    plan: LanePlan,
    cohort: Cohort,
    load: Callable[[Visit, Rows], Callable[[], T]],
    batch: Callable[[Rows, Mapping[int, T]], Block],
) -> Generator[Block, None, None]:
    """Holds each patient from its first step to its last, while the next ones are loaded.

    Args:
        load: Runs on a thread, with the visit and a request for its rows. Its result is called on
            the reader's own thread, and gives what the visit needs.
        batch: Makes a step's block from what is held of each patient.
    """

    def epochs() -> Iterator[tuple[list[Rows], list[Visit], Rows]]:
        for epoch, group in itertools.groupby(requests, lambda rows: rows.epoch):
            steps = list(group)
            visits = _visits([rows.index for rows in steps], plan.owner, plan.turns, epoch)
            of_epoch = replace(
                steps[0],
                index=np.concatenate([rows.index for rows in steps]),
                valid=np.concatenate([rows.valid for rows in steps]),
                bits=np.concatenate([rows.bits for rows in steps]),
                epoch_bits=np.concatenate([rows.transform_bits for rows in steps]),
            )
            yield steps, visits, of_epoch

    now, later = itertools.tee(epochs())
    coming = ((v, rows.with_content_of(v.places)) for _, visits, rows in later for v in visits)
    depth = max(cohort.workers, -(-plan.patients_in_memory // cohort.world.size))
    loading = threaded_map(lambda a: load(*a), coming, cohort.workers, depth=depth, name="volumes")
    with closing(loading) as loaded:
        for steps, visits, _ in now:
            waiting = visits[::-1]
            held: dict[int, T] = {}
            until: dict[int, int] = {}
            for step, rows in enumerate(steps):
                while waiting and waiting[-1].first == step:
                    visit = waiting.pop()
                    held[visit.patient] = next(loaded)()
                    until[visit.patient] = visit.last
                block = batch(rows, held)
                held = {patient: held[patient] for patient in held if until[patient] > step}
                yield block
