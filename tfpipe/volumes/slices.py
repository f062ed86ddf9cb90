"""Slices of scans: a user's hook, and the sources that read them."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from tfpipe import seeding
from tfpipe.core.blocks import Arrays, Block
from tfpipe.core.requests import Rows
from tfpipe.core.source import Field, ThreadedSource
from tfpipe.core.steps import SCANS
from tfpipe.errors import DataError
from tfpipe.imaging import geometry
from tfpipe.imaging.patients import Patient, load
from tfpipe.plan import lanes
from tfpipe.plan.randomness import AUGMENT, random_bits
from tfpipe.seeding import generators_of
from tfpipe.storage.ranges import Destination
from tfpipe.storage.read_concurrency import ReadTimings
from tfpipe.volumes import source
from tfpipe.volumes.cached import CachedArray, CacheReader, read_planes, read_whole, scratch
from tfpipe.volumes.cohort import Cohort
from tfpipe.volumes.patient_scans import SlicedScan
from tfpipe.volumes.source import PatientSource

# The most in one request to the cache. More steps would delay reading ahead on slow storage.
_BLOCK_BYTES = 2**25
_BLOCK_STEPS = 8
Stacks = Mapping[str, Any]  # for each key, something that gives a slice for its number
ReadSlices = Callable[[int, str, np.ndarray], np.ndarray]  # of a patient and a key, by number

Hook = Callable[[Arrays], Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class SliceFormat:
    """How one key's slices appear in a batch. `fill` is the value that pads them."""

    channels: int
    dtype: np.dtype
    neighbours: int
    fill: float


class _WantedSlices(NamedTuple):
    """One key's part of a batch: each row's patient, slices, and place in `array`."""

    key: str
    owners: np.ndarray
    numbers: np.ndarray
    array: np.ndarray
    places: Sequence[int]


class SliceSource(PatientSource):
    """Makes batches of slices. Subclasses add `read`.

    Attributes:
        number: Each example's slice.
    """

    has_scans = True

    def __init__(
        self,
        cohort: Cohort,
        numbers: Sequence[np.ndarray],
        axis: int,
        size: tuple[int, ...],
        planes: dict[str, SliceFormat],
    ) -> None:
        self.shapes = {
            key: (*size, plane.channels * (2 * plane.neighbours + 1))
            for key, plane in planes.items()
        }
        owner = np.repeat(np.arange(len(numbers)), list(map(len, numbers)))
        voxels = {key: Field(self.shapes[key], plane.dtype) for key, plane in planes.items()}
        super().__init__(cohort, owner, voxels, {"slice": Field((), np.int64)})
        self.number = np.concatenate(numbers)
        self.axis = axis
        self.size = size
        self.planes = planes
        self.unit = "slices"
        self._last = np.array([patient.grid.shape[axis] - 1 for patient in cohort.patients])

    def own_columns(self) -> list[tuple[str, np.ndarray]]:
        return [("slice", self.number)]

    def locate(self, number: int) -> str:
        return f"{super().locate(number)}, slice {self.number[number]}"

    def spacings(self, index: np.ndarray) -> np.ndarray:
        return np.delete(super().spacings(index), self.axis, axis=1)

    def around(self, patients: Any, numbers: np.ndarray, key: str) -> np.ndarray:
        """Each slice and its neighbours. At a scan's end, the last slice is repeated."""
        reach = self.planes[key].neighbours
        last = self._last[patients, None]
        near = numbers[:, None] + np.arange(-reach, reach + 1)
        if not reach:
            return near
        return np.minimum(np.maximum(near, 0), last)

    def scans(self, patient: int, read: ReadSlices) -> dict[str, SlicedScan]:
        scans = {}
        for key, plane in self.planes.items():
            shape = [*self.size, plane.channels]
            shape.insert(self.axis, int(self._last[patient]) + 1)
            of_key = partial(read, patient, key)
            scans[key] = SlicedScan(tuple(shape), plane.dtype, self.axis, of_key, plane.fill)
        return scans

    def batch(self, rows: Rows, fill: Callable[[_WantedSlices], None], read: ReadSlices) -> Block:
        owners = self.owner[rows.index]
        numbers = self.number[rows.index]
        arrays = {}
        for key, plane in self.planes.items():
            arrays[key], places = rows.room(key, self.shapes[key], plane.dtype)
            fill(_WantedSlices(key, owners, self.around(owners, numbers, key), arrays[key], places))
        block: Block = {**arrays, **self.patient_fields(owners), "slice": numbers}
        if rows.with_scans:
            block[SCANS] = [self.scans(owner, read) for owner in owners.tolist()]
        return block

    def place(self, wanted: _WantedSlices, slices: Iterable[np.ndarray]) -> None:
        """Pads or crops `slices`, which has each row's neighbours in turn, into the batch."""
        plane = self.planes[wanted.key]
        starts = range(0, wanted.array.shape[-1], plane.channels)
        targets = (
            wanted.array[row, ..., start : start + plane.channels]
            for row, start in itertools.product(wanted.places, starts)
        )
        for target, values in zip(targets, slices, strict=True):
            if values.shape == target.shape:
                target[...] = values
            else:
                source, where = geometry.centred(values.shape[:2], target.shape[:2])
                target[...] = plane.fill
                target[where] = values[source]


class CachedSlices(SliceSource, ThreadedSource):
    """Reads each slice by itself from the cache, so any order is as cheap."""

    def __init__(self, stacks: Sequence[Stacks], batch_size: int, *examples: Any) -> None:
        super().__init__(*examples)
        self.stacks, self.workers = stacks, min(self.workers, 4)
        self.read_timings = [ReadTimings() for _ in self.planes]
        size = sum(math.prod(self.shapes[key]) * p.dtype.itemsize for key, p in self.planes.items())
        self.rows_per_read = min(_BLOCK_BYTES // size, _BLOCK_STEPS * batch_size)

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], Block]]:
        with ExitStack() as stack:
            readers = {
                key: stack.enter_context(self._reader(key, timings))
                for key, timings in zip(self.planes, self.read_timings, strict=True)
            }
            yield lambda rows: self.batch(
                rows, lambda wanted: readers[wanted.key](wanted), self._slices
            )

    def _slices(self, patient: int, key: str, numbers: np.ndarray) -> np.ndarray:
        return read_planes(self.stacks[patient][key], numbers)

    @contextmanager
    def _reader(self, key: str, timings: ReadTimings) -> Iterator[Callable[[_WantedSlices], None]]:
        stored: list[CachedArray] = [stacks[key] for stacks in self.stacks]
        target = self.shapes[key], self.planes[key].dtype
        fits = np.array([(array.shape[1:], array.dtype) == target for array in stored])
        as_bytes = np.array(
            [(array.shape[1:], array.dtype) == (target[0], np.uint8) for array in stored]
        )

        def fill(wanted: _WantedSlices) -> None:
            file = wanted.owners.repeat(wanted.numbers.shape[1])
            size = reader.sizes[file]
            plane = wanted.numbers.ravel()
            if fits[file].all():
                flat = wanted.array.reshape(-1).view(np.uint8)
                reader.planes(file, plane, Destination(flat, size * wanted.places, size))
                return
            flat = scratch((size.sum(),), np.dtype(np.uint8))
            starts = size.cumsum() - size
            reader.planes(file, plane, Destination(flat, starts, size))
            if as_bytes[file].all():
                rows = slice(None) if isinstance(wanted.places, range) else wanted.places
                wanted.array[rows] = flat.reshape(-1, *target[0])
                return
            pairs = zip(map(stored.__getitem__, file.tolist()), starts.tolist(), strict=True)
            self.place(
                wanted, (np.ndarray(s.shape[1:], s.dtype, flat, start) for s, start in pairs)
            )

        with closing(CacheReader(stored, timings)) as reader:
            yield fill


class LoadedSlices(SliceSource):
    """Loads a patient once for all its slices.

    Args:
        load: Loads a patient's wanted slices for an epoch. Its result gives them, by key.
    """

    def __init__(
        self,
        load: Callable[[int, Arrays, int], Callable[[], Stacks]],
        plan: lanes.LanePlan,
        *examples: Any,
    ) -> None:
        super().__init__(*examples)
        self.load = load
        self.plan = plan

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        def batch(rows: Rows, held: Mapping[int, Stacks]) -> Block:
            def slices(patient: int, key: str, numbers: np.ndarray) -> np.ndarray:
                return np.stack([held[patient][key][number] for number in numbers.tolist()])

            return self.batch(rows, partial(self._copy, held), slices)

        return source.read_in_lanes(requests, self.plan, self.cohort, self._fetch, batch)

    def _copy(self, held: Mapping[int, Stacks], wanted: _WantedSlices) -> None:
        rows = zip(wanted.owners.tolist(), wanted.numbers.tolist(), strict=True)
        self.place(wanted, (held[owner][wanted.key][n] for owner, near in rows for n in near))

    def _fetch(self, visit: source.Visit, rows: Rows) -> Callable[[], Stacks]:
        numbers = self.number[visit.examples]
        if rows.with_scans:
            numbers = np.arange(self._last[visit.patient] + 1)
        wanted = {key: np.unique(self.around(visit.patient, numbers, key)) for key in self.planes}
        return self.load(visit.patient, wanted, visit.epoch)


class SliceLoader:
    """Loads a patient's slices from its files or its cached `stacks`, and runs the hook."""

    def __init__(
        self,
        cohort: Cohort,
        axis: int,
        stacks: Sequence[Mapping[str, CachedArray]],
        hook: Hook | None,
        seed: int,
        shuffle: bool,
    ) -> None:
        self.cohort = cohort
        self.axis = axis
        self.stacks = stacks
        self.hook = HookRunner(hook, axis) if hook else None
        self.seed = seed
        self.shuffle = shuffle

    @property
    def draws(self) -> bool:
        return bool(self.hook and self.hook.draws)

    def formats(
        self, kinds: Mapping[str, tuple[int, np.dtype]], neighbours: int, pad_value: float
    ) -> dict[str, SliceFormat]:
        """`kinds` are the keys' channels and types, which a hook may change."""
        if self.hook:
            sample = self.hook.first(self.cohort.patients[0], self._whole(0))
            kinds = {key: (stack.shape[3], stack.dtype) for key, stack in sample.items()}
        formats = {}
        for key, (channels, dtype) in kinds.items():
            treatment = self.cohort.treatments.get(key)
            if treatment:
                is_image = treatment.kind == "image"
            else:
                is_image = dtype.kind == "f"
            if is_image:
                formats[key] = SliceFormat(channels, dtype, neighbours, pad_value)
            else:
                formats[key] = SliceFormat(channels, dtype, 0, 0)
        return formats

    def load(
        self, formats: dict[str, SliceFormat], number: int, wanted: Arrays, epoch: int
    ) -> Callable[[], Stacks]:
        """Called on a loading thread. Returns a function that gives patient `number`'s slices."""
        patient = self.cohort.patients[number]
        if not self.hook:
            slices = {
                key: load(patient, key, self.cohort.treatments[key], self.axis, numbers)
                for key, numbers in wanted.items()
            }
            return partial(_by_number, wanted, slices)
        if not self.shuffle:
            epoch = 0
        bits = int(random_bits(np.array([number]), AUGMENT, self.seed, epoch)[0])
        result = self.hook.start(patient, self._whole(number), formats, wanted, bits)
        return lambda: _by_number(wanted, result())

    def _whole(self, number: int) -> Arrays:
        if self.stacks:
            return {key: read_whole(stack) for key, stack in self.stacks[number].items()}
        patient = self.cohort.patients[number]
        treatments = self.cohort.treatments.items()
        return {key: load(patient, key, treatment, self.axis) for key, treatment in treatments}


def _by_number(numbers: Arrays, slices: Arrays) -> Stacks:
    return {key: dict(zip(numbers[key].tolist(), slices[key], strict=True)) for key in numbers}


class HookRunner:
    """Runs a hook on stacks of slices along `axis`.

    Attributes:
        draws: Whether it uses random numbers. All threads share the generators, so such a hook
            runs only while the user's loop waits for a batch.
    """

    def __init__(self, hook: Hook, axis: int) -> None:
        self.hook = hook
        self.axis = axis
        self.held = generators_of(hook)
        if isinstance(hook, FunctionType):
            names = seeding.names_in(hook)
        else:
            names = []
        self.draws = bool(self.held.generators) or any(name.startswith("rand") for name in names)

    def first(self, patient: Patient, stacks: Arrays) -> Arrays:
        """The result for one patient, which shows the fields and whether the hook draws."""
        with self.held.temporary_seed(0):
            before = seeding.global_state()
            result = _run_hook(self.hook, patient, stacks, self.axis, None)
            self.draws |= seeding.drawn_since(before)
        return result

    def start(
        self,
        patient: Patient,
        stacks: Arrays,
        planes: dict[str, SliceFormat],
        wanted: Arrays,
        bits: int,
    ) -> Callable[[], Arrays]:
        """Called on a loading thread. Returns a function that gives the `wanted` slices."""
        run = partial(_run_hook, self.hook, patient, stacks, self.axis, planes)

        def slices() -> Arrays:
            whole = run()
            return {key: whole[key][numbers] for key, numbers in wanted.items()}

        def seeded() -> Arrays:
            with self.held.temporary_seed(bits):
                return slices()

        return seeded if self.draws else partial(dict, slices())


def _run_hook(
    hook: Hook, patient: Patient, stacks: Arrays, axis: int, planes: dict[str, SliceFormat] | None
) -> Arrays:
    """Runs the hook on a patient, and checks its result against `planes`, if they are known."""
    volumes = {key: np.moveaxis(stack, 0, axis) for key, stack in stacks.items()}
    volumes = {k: v if v.dtype.kind == "f" else v.astype(np.int32) for k, v in volumes.items()}
    try:
        result = hook(volumes)
    except Exception as error:
        raise DataError(f"The hook failed on patient {patient.name}: {error!r}") from error
    if not isinstance(result, Mapping) or (planes and result.keys() != planes.keys()):
        raise DataError(
            f"The hook must return a dict with the same keys for patient {patient.name}."
        )
    stacks = {}
    for key, volume in result.items():
        volume = np.asarray(volume)
        volume = volume.astype(np.float32 if volume.dtype.kind == "f" else np.int32, copy=False)
        if volume.ndim == 3:
            volume = volume[..., None]
        if planes:
            like = planes[key]
        else:
            like = SliceFormat(volume.shape[-1], volume.dtype, 0, 0)
        if (volume.shape, volume.dtype) != ((*patient.grid.shape, like.channels), like.dtype):
            raise DataError(
                f"The hook gave patient {patient.name} a {key!r} of {volume.dtype} {volume.shape}. "
                f"It must be {like.dtype} {(*patient.grid.shape, like.channels)}."
            )
        stacks[key] = np.moveaxis(volume, axis, 0)
    return stacks
