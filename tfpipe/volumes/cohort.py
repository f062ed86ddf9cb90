"""The patients of a pipeline: found, checked and brought to one spacing."""

import stat
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tfpipe.arguments import check_int, is_list
from tfpipe.distributed.shared_work import once_for_all_ranks
from tfpipe.distributed.world import World, current_world, own_cores
from tfpipe.errors import DataError, StorageError, UsageError, as_data_error, indented_lines
from tfpipe.imaging import formats, masks, values
from tfpipe.imaging.geometry import Forms
from tfpipe.imaging.header import Header
from tfpipe.imaging.manifest import PatientFiles, Patients, read_manifest, read_patients
from tfpipe.imaging.patients import (
    Patient,
    Spacing,
    cached_for_each_patient,
    for_each_patient,
    survey,
)
from tfpipe.imaging.scan_folders import is_store
from tfpipe.imaging.values import Treatment
from tfpipe.imaging.volume import Box, Fetch
from tfpipe.storage import PathLike, files, folders, handles
from tfpipe.storage.cache import Cache, Entry
from tfpipe.storage.identity import digest
from tfpipe.volumes import labels
from tfpipe.volumes.cached import CachedArray, CacheRecipe

B = TypeVar("B")
_MOST_EMPTY = 16  # patients whose scan may be blank before one shows what a key holds


@dataclass(frozen=True)
class KnownHeaders:
    """What is known of scans by their paths. It asks the storage about any other scan."""

    known: dict[Path, dict[str, Any]]

    def read(self, path: Path) -> Header:
        facts = self.known.get(path)
        return _restored_header(path, facts) if facts else formats.read_header(path)

    def real_path(self, path: Path) -> str:
        facts = self.known.get(path)
        return facts["real path"] if facts else folders.real_path(path)

    def sample(self, header: Header) -> list[object]:
        facts = self.known.get(header.path)
        return facts["sample"] if facts else _content_sample(header)


@dataclass(frozen=True)
class Cohort:
    """All that a builder knows of its patients before it reads voxels.

    Attributes:
        how: Each key's treatment.
        masks_by_name: Whether the keys' names decided which are masks, and not the user.
        table: The manifest's other columns, with a cell for each patient.
        labels: The column that batches hold, with a value for each patient.
    """

    people: list[Patient]
    files: dict[str, PatientFiles]
    how: dict[str, Treatment]
    masks_by_name: bool
    table: dict[str, list[str]]
    labels: dict[str, np.ndarray]
    classes: tuple[Any, ...] | None
    spacing: Spacing | None
    resample: bool
    world: World
    workers: int
    cache_dir: PathLike | None
    headers: KnownHeaders

    def each(self, title: str, function: Callable[[Patient], B]) -> list[B]:
        """`function` for every patient, on threads. `title` names the progress bar."""
        return for_each_patient(title, function, self.people, self.workers)

    def summary(
        self, title: str, entries: Sequence[Sequence[Entry]], function: Callable[[int], Any]
    ) -> list[Any]:
        """`function`'s JSON value for each patient's number, which tells of its cache `entries`.

        A later start reads one file for all patients, and doesn't open those entries.
        """
        used = [entry for own in entries for entry in own]
        key = [[entry.path.parts[-2:] for entry in own] for own in entries]
        sources = folders.common_folder(source for entry in used for source in entry.sources)
        entry = Cache.at(self.cache_dir).entry("summaries-v1", key, sources)
        numbers = range(len(self.people))
        found = cached_for_each_patient(
            title, entry, function, numbers, self.world, self.workers, used
        )
        if None not in found:
            return found

        def again(number: int) -> Any:
            return function(number) if found[number] is None else found[number]

        return for_each_patient(title, again, numbers, self.workers)

    def cached(self, recipes: Sequence[Mapping[str, CacheRecipe]]) -> list[dict[str, CachedArray]]:
        """Each patient's arrays, which are made unless the cache has them."""
        heads = self.summary(
            "Caching",
            [[recipe.entry for recipe in own.values()] for own in recipes],
            lambda number: [recipe.made().head for recipe in recipes[number].values()],
        )
        return [
            {key: own[key].known(head) for key, head in zip(own, known, strict=True)}
            for own, known in zip(recipes, heads, strict=True)
        ]

    def content_samples(self, patient: Patient) -> list[object]:
        """Checksums of parts of the patient's files, which don't depend on their paths or dates."""
        return [self.headers.sample(scan.header) for own in patient.scans.values() for scan in own]

    def only(self, numbers: list[int]) -> "Cohort":
        table = {name: [cells[n] for n in numbers] for name, cells in self.table.items()}
        own = {name: column[numbers] for name, column in self.labels.items()}
        return replace(self, people=[self.people[n] for n in numbers], table=table, labels=own)

    def kinds(self) -> dict[str, tuple[int, np.dtype]]:
        """Each key's channels and type in a batch."""
        for key in self.how:
            if others := outliers(self.people, partial(Patient.channels, key=key)):
                raise DataError(
                    f"{key!r} must have as many channels in all patients.{indented_lines(others)}"
                )
        return {
            key: (self.people[0].channels(key), np.dtype("i4" if how.kind == "mask" else "f4"))
            for key, how in self.how.items()
        }

    def may_be_mask(self, key: str) -> bool:
        """Whether a key counts as an image by its name alone, and its voxels look like labels."""
        if key == "image" or self.how[key].kind != "image" or not self.masks_by_name:
            return False
        for patient in self.people[:_MOST_EMPTY]:
            header = patient.scans[key][0].header
            voxels = formats.opened(header)(_middle_box(header, 256))
            if voxels.min() < voxels.max():
                return masks.look_like_labels(voxels)
        return not voxels.any()

    def extras(self) -> list[object]:
        """What decides the batches, beyond the files and the builder's own settings."""
        own: list[object] = [[name, column.tolist()] for name, column in self.labels.items()]
        return own if self.spacing is None else [self.spacing, *own]


def gather_cohort(
    patients: Patients,
    resample: Any,
    spacing: Any,
    label: str | None,
    classes: Sequence[Any] | None,
    world: World | None,
    workers: int | None,
    cache_dir: PathLike | None,
    **treatment: Any,
) -> Cohort:
    """Reads the manifest and all headers, and checks them.

    `treatment` has the options of `values.treatments`.
    """
    world = world or current_world()
    workers = own_cores(world) if workers is None else workers
    check_int("workers", workers)
    if not (isinstance(resample, int | np.bool_ | None) and resample in (None, False, True)):
        raise UsageError(
            f"resample is True or False, not {resample!r}: it moves a patient's scans onto one "
            "grid. For a voxel size, use spacing=."
        )
    wanted = _checked_spacing(spacing)
    files, table = read_manifest(patients)
    persons = [getattr(own, "person", None) for own in files.values()]
    if any(persons):  # so that `split(by="person")` keeps a person's sessions together
        table = {"person": [a or b for a, b in zip(persons, files, strict=True)], **table}
    how = values.treatments(list(next(iter(files.values()))), **treatment)
    own, names = {}, None
    if label is not None:
        own[label], names = labels.per_patient(files, table, label, classes)
    elif classes is not None:
        raise UsageError("classes= names the values of the column that label= gives.")

    headers = _headers(files, cache_dir, world, workers)

    def examine(name: str) -> Patient:
        patient = survey(name, files[name], how, bool(resample), headers.read)
        if spacing is not None:
            patient.voxel_size()  # raises here, so that one error lists all patients without one
        return patient

    people = for_each_patient("Checking", examine, list(files), workers)
    if spacing is not None:
        wanted = wanted or _median(people)
        people = [patient.at(wanted) for patient in people]
    by_name = treatment.get("masks") is None
    known = table, own, names, wanted, bool(resample)
    cohort = Cohort(people, files, how, by_name, *known, world, workers, cache_dir, headers)
    _check_masks(cohort)
    return cohort


def _headers(
    files: dict[str, PatientFiles], cache_dir: PathLike | None, world: World, workers: int
) -> KnownHeaders:
    paths = [[path for some in own.values() for path in some] for own in files.values()]
    return read_headers(paths, cache_dir, world, workers)


def _checked_spacing(spacing: Any) -> Spacing | None:
    if spacing is None or (isinstance(spacing, str) and spacing == "median"):
        return None
    sides = list(spacing) if is_list(spacing) else [spacing] * 3
    given = [side for side in sides if side is not None]
    lengths = all(
        isinstance(n, Real) and not isinstance(n, bool) and 0 < float(n) < np.inf for n in given
    )
    if len(sides) != 3 or not lengths:
        raise UsageError(
            "spacing is 'median', a length in millimetres, or three for X, Y and Z with None for "
            f"an axis that stays; not {spacing!r}."
        )
    return tuple(side and float(side) for side in sides)


def _median(people: Sequence[Patient]) -> tuple[float, ...]:
    # Rounded, so that the last digits of a header don't change a run's identity.
    return tuple(float(f"{n:.5g}") for n in np.median([p.voxel_size() for p in people], axis=0))


def median_spacing(patients: Patients) -> tuple[float, ...]:
    """Returns the patients' median voxel size along X, Y and Z, in millimetres.

    This is what `spacing="median"` stands for. Give it to both the training and the validation
    pipeline, since their own medians differ. It reads headers only, and raises `DataError` for a
    scan that is unreadable or states no voxel size.
    """
    files = read_patients(patients)
    how = values.treatments(list(next(iter(files.values()))))
    world = current_world()
    cores = own_cores(world)
    examine = partial(survey, how=how, resample=True, read=_headers(files, None, world, cores).read)
    return _median(
        for_each_patient("Checking", lambda name: examine(name, files[name]), [*files], cores)
    )


def _check_masks(cohort: Cohort) -> None:
    """Raises if a key that would be scaled or interpolated seems to hold labels."""
    for key, how in cohort.how.items():
        moved = (
            patient.grid.shape != patient.upright.shape
            or any(scan.resampled for scan in patient.scans[key])
            for patient in cohort.people
        )
        if (how.normalize or how.window or any(moved)) and cohort.may_be_mask(key):
            raise UsageError(masks.unnamed(key))


def outliers(people: Sequence[Patient], value: Callable[[Patient], object]) -> list[str]:
    """A line for each patient whose `value` differs from the most common one."""
    usual = Counter(map(value, people)).most_common(1)[0][0]
    return [f"{p.name} has {value(p)}, not {usual}" for p in people if value(p) != usual]


def read_headers(
    patients: Sequence[Sequence[Path]], cache_dir: PathLike | None, world: World, workers: int
) -> KnownHeaders:
    """`patients` has each one's paths."""
    paths = [
        path for own in patients for path in own if not files.is_remote(files.path_as_text(path))
    ]
    if not paths:
        return KnownHeaders({})
    states = once_for_all_ranks(
        "stamps-v1", None, paths, lambda: files.map_concurrently(_scan_stamp, paths)
    )
    steady = {path for path, state in zip(paths, states, strict=True) if state}
    names = [list(map(str, own)) for own in patients]
    entry = Cache.at(cache_dir).entry("headers-v1", [names, states], folders.common_folder(paths))

    def describe(own: Sequence[Path]) -> dict[str, Any]:
        return {str(path): _header_facts(path) for path in own if path in steady}

    found = cached_for_each_patient("Checking", entry, describe, patients, world, workers)
    return KnownHeaders({Path(name): facts for own in found if own for name, facts in own.items()})


def _scan_stamp(path: Path) -> str | None:
    """Text that changes with any of the scan's files. A store or an unreadable scan has none."""
    try:
        with as_data_error(path), folders.listing_once():
            own = folders.status(path)
            if own is None:
                return None
            if not stat.S_ISDIR(own.st_mode):
                parts = [part for part in formats.files_of(path) if part != path]
            elif is_store(path):
                return None
            else:
                parts = [child.path for child in folders.files_below(path)]
            stamps = [[str(part), folders.stamp(part)] for part in parts]
            return digest([own.st_ino, folders.stamp_of(own), stamps])
    except StorageError:
        raise
    except DataError:  # reading the header will say why
        return None


def _header_facts(path: Path) -> dict[str, Any]:
    header = formats.read_header(path)
    real_parts = [key[0] for key in header.cache_keys]
    return {
        "shape": header.shape,
        "parts": list(map(str, header.parts)),
        "whole": header.whole,
        "affine": None if header.affine is None else header.affine.tolist(),
        "forms": header.forms and asdict(header.forms),
        "voxel size": header.voxel_size,
        "stamps": header.stamps,
        "real parts": real_parts,
        "real path": real_parts[0] if header.parts == (path,) else folders.real_path(path),
        "sample": _content_sample(header),
    }


def _restored_header(path: Path, facts: dict[str, Any]) -> Header:
    def start() -> Fetch:
        return formats.read_header(path).open()

    return Header(
        path,
        tuple(facts["shape"]),
        tuple(map(Path, facts["parts"])),
        start,
        facts["whole"],
        facts["affine"] and np.array(facts["affine"]),
        facts["forms"] and Forms(**facts["forms"]),
        tuple(facts["voxel size"]),
        stamps=list(map(tuple, facts["stamps"])),
        real_parts=facts["real parts"],
    )


def _content_sample(header: Header) -> list[object]:
    """A checksum of parts of the scan, which doesn't depend on its path or date.

    It includes the file's end, where gzip keeps a checksum of the whole.
    """
    if header.content:
        return [header.shape, zlib.crc32(formats.opened(header)(_middle_box(header, 16)).tobytes())]
    size, checksum = header.stamps[0][0], 0
    with as_data_error(header.name), handles.open_file(header.parts[0], buffer=4096) as file:
        for start in (size // 2, max(size - 4096, 0)):
            file.seek(start)
            checksum = zlib.crc32(file.read(4096), checksum)
    return [size, checksum]


def _middle_box(header: Header, side: int) -> Box:
    return tuple(slice(max(n - side, 0) // 2, min((n + side) // 2, n)) for n in header.shape[2::-1])
