"""The examples of a volume pipeline, and the two ways to read them into batches."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.feed import Arrays, aligned_empty
from tfpipe.parallel import ahead
from tfpipe.plan import Rows
from tfpipe.volumes import geometry, lanes
from tfpipe.volumes.patients import Patient
from tfpipe.volumes.stored import Stored

Stacks = Mapping[str, Any]  # for each key, something that gives a slice for its number


@dataclass(frozen=True)
class Field:
    channels: int  # of one slice
    dtype: np.dtype
    neighbours: int
    fill: float


@dataclass(frozen=True)
class Examples:
    patients: Sequence[Patient]
    owner: np.ndarray  # each example's patient
    number: np.ndarray  # and its slice
    axis: int
    size: tuple[int, ...]
    fields: dict[str, Field]

    def shape(self, key: str) -> tuple[int, ...]:
        return (*self.size, self.fields[key].channels * (2 * self.fields[key].neighbours + 1))

    def around(self, patient: int, numbers: np.ndarray, key: str) -> np.ndarray:
        """Each slice and its neighbours. At a scan's end, the last slice stands in for them."""
        reach, count = self.fields[key].neighbours, self.patients[patient].grid.shape[self.axis]
        return np.clip(numbers[:, None] + np.arange(-reach, reach + 1), 0, count - 1)

    def batch(self, index: np.ndarray, stacks: Mapping[int, Stacks] | Sequence[Stacks]) -> Arrays:
        owners, numbers = self.owner[index].tolist(), self.number[index]
        arrays = {
            key: aligned_empty((len(index), *self.shape(key)), f.dtype)
            for key, f in self.fields.items()
        }
        for row, (owner, number) in enumerate(zip(owners, numbers.tolist(), strict=True)):
            patient = self.patients[owner]
            last = patient.grid.shape[self.axis] - 1
            for key, field in self.fields.items():
                target, width = arrays[key][row], field.channels
                for at, near in enumerate(
                    range(number - field.neighbours, number + field.neighbours + 1)
                ):
                    part = target[..., at * width : (at + 1) * width]
                    _place(stacks[owner][key], min(max(near, 0), last), part, field.fill)
        names = np.array([self.patients[owner].name.encode() for owner in owners], object)
        return {**arrays, "patient": names, "slice": numbers}


def _place(stack: Any, number: int, target: np.ndarray, fill: float) -> None:
    if isinstance(stack, Stored) and stack.fits(target):
        stack.read(number, target)
    elif (plane := stack[number]).shape == target.shape:
        target[...] = plane
    else:
        source, where = geometry.centred(plane.shape[:2], target.shape[:2])
        target[...] = fill
        target[where] = plane[source]


def at_random(
    examples: Examples, stacks: Sequence[Stacks], workers: int, planned: Iterator[Rows]
) -> Generator[Arrays, None, None]:
    """For cached scans, of which any slice is as cheap as another."""
    with ThreadPoolExecutor(workers, "tfpipe-volumes") as pool:
        yield from ahead(
            pool, lambda rows: examples.batch(rows.index, stacks), planned, workers + 1
        )


def by_visits(
    examples: Examples,
    load: Callable[[int, dict[str, np.ndarray]], Stacks],
    gap: int,
    workers: int,
    depth: int,
    planned: Iterator[Rows],
) -> Generator[Arrays, None, None]:
    """Holds each patient from its first step to its last, while the next `depth` are loaded."""

    def epochs() -> Iterator[tuple[list[np.ndarray], list[lanes.Visit]]]:
        for _, group in itertools.groupby(planned, lambda rows: rows.epoch):
            steps = [rows.index for rows in group]
            yield steps, lanes.visits(steps, examples.owner, gap)

    def fetch(visit: lanes.Visit) -> Stacks:
        numbers = examples.number[visit.examples]
        wanted = {k: np.unique(examples.around(visit.patient, numbers, k)) for k in examples.fields}
        return load(visit.patient, wanted)

    now, later = itertools.tee(epochs())
    pool = ThreadPoolExecutor(workers, "tfpipe-volumes")
    loaded = ahead(pool, fetch, (visit for _, visits in later for visit in visits), depth)
    try:
        for steps, visits in now:
            waiting = visits[::-1]
            held: dict[int, Stacks] = {}
            until: dict[int, int] = {}
            for step, index in enumerate(steps):
                while waiting and waiting[-1].first == step:
                    visit = waiting.pop()
                    held[visit.patient], until[visit.patient] = next(loaded), visit.last
                batch = examples.batch(index, held)
                held = {
                    patient: stacks for patient, stacks in held.items() if until[patient] > step
                }
                yield batch
    finally:
        pool.shutdown(cancel_futures=True)
