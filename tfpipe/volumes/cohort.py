"""The patients of a pipeline, and what the cache knows of their files."""

import stat
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tfpipe.distributed.shared_work import once_for_all_ranks
from tfpipe.distributed.world import World
from tfpipe.errors import (
    DataError,
    StorageError,
    as_data_error,
    indented_lines,
    is_damage,
)
from tfpipe.imaging import reading, values
from tfpipe.imaging.geometry import NiftiForms
from tfpipe.imaging.header import Header
from tfpipe.imaging.manifest import (
    PatientFiles,
)
from tfpipe.imaging.patients import (
    Patient,
    Spacing,
    cached_for_each_patient,
    for_each_patient,
)
from tfpipe.imaging.scan_folders import is_store
from tfpipe.imaging.values import Treatment
from tfpipe.imaging.volume import Box, Fetch
from tfpipe.storage import PathLike, files, folders, handles
from tfpipe.storage.cache import Cache, Entry
from tfpipe.storage.identity import digest
from tfpipe.volumes.cached import CachedArray, CacheRecipe

B = TypeVar("B")
_MOST_EMPTY = 16  # patients whose scan may be blank before one shows what a key holds


@dataclass(frozen=True)
class KnownHeaders:
    """What is known of scans by their paths. It asks the storage about any other scan."""

    known: dict[Path, dict[str, Any]]

    def read(self, path: Path) -> Header:
        facts = self.known.get(path)
        if facts:
            return _restored_header(path, facts)
        return reading.read_header(path)

    def real_path(self, path: Path) -> str:
        facts = self.known.get(path)
        if facts:
            return facts["real path"]
        return folders.real_path(path)

    def sample(self, header: Header) -> list[object]:
        facts = self.known.get(header.path)
        if facts:
            return facts["sample"]
        return _content_sample(header)


@dataclass(frozen=True)
class Cohort:
    """All that a builder knows of its patients before it reads voxels.

    Attributes:
        masks_by_name: Whether the keys' names decided which are masks, and not the user.
        table: The manifest's other columns, with a cell for each patient.
        labels: The column that batches hold, with a value for each patient.
    """

    patients: list[Patient]
    files: dict[str, PatientFiles]
    treatments: dict[str, Treatment]
    masks_by_name: bool
    table: dict[str, list[str]]
    labels: dict[str, np.ndarray]
    classes: tuple[Any, ...] | None
    spacing: Spacing | None
    resample: bool
    crop: str | None
    world: World
    workers: int
    cache_dir: PathLike | None
    headers: KnownHeaders
    skips_damage: bool

    def each(self, title: str, function: Callable[[Patient], B]) -> list[B]:
        """`function` for every patient, on threads. `title` names the progress bar."""
        return for_each_patient(title, function, self.patients, self.workers)

    def summary(
        self,
        title: str,
        entries: Sequence[Sequence[Entry]],
        function: Callable[[int], Any],
        stand_in: Callable[[int], Any] | None = None,
    ) -> list[Any]:
        """`function`'s JSON value for each patient's number, which tells of its cache `entries`.

        A later start reads one file for all patients, and doesn't open those entries. Where
        damage is skipped, `stand_in` gives the value of a damaged patient.
        """
        used = [entry for of_patient in entries for entry in of_patient]
        key = [[entry.path.parts[-2:] for entry in of_patient] for of_patient in entries]
        sources = folders.common_folder(source for entry in used for source in entry.sources)
        entry = Cache.at(self.cache_dir).entry("summaries-v1", key, sources)
        numbers = range(len(self.patients))
        summaries = cached_for_each_patient(
            title, entry, function, numbers, self.world, self.workers, used
        )
        if None not in summaries:
            return summaries

        def again(number: int) -> Any:
            if summaries[number] is not None:
                return summaries[number]
            try:
                return function(number)
            except DataError as error:
                if not (stand_in and self.skips_damage and is_damage(error)):
                    raise
                return stand_in(number)

        return for_each_patient(title, again, numbers, self.workers)

    def cached(self, recipes: Sequence[Mapping[str, CacheRecipe]]) -> list[dict[str, CachedArray]]:
        """Each patient's arrays, which are made unless the cache has them."""
        heads = self.summary(
            "Caching",
            [[recipe.entry for recipe in of_patient.values()] for of_patient in recipes],
            lambda number: [recipe.made().head for recipe in recipes[number].values()],
            lambda number: [[recipe.stand_in, "<f4"] for recipe in recipes[number].values()],
        )
        return [
            {key: of_patient[key].known(head) for key, head in zip(of_patient, known, strict=True)}
            for of_patient, known in zip(recipes, heads, strict=True)
        ]

    def content_samples(self, patient: Patient) -> list[object]:
        """Checksums of parts of the patient's files, which don't depend on their paths or dates."""
        return [
            self.headers.sample(scan.header) for scans in patient.scans.values() for scan in scans
        ]

    def only(self, numbers: list[int]) -> "Cohort":
        table = {name: [cells[n] for n in numbers] for name, cells in self.table.items()}
        labels_kept = {name: column[numbers] for name, column in self.labels.items()}
        return replace(
            self, patients=[self.patients[n] for n in numbers], table=table, labels=labels_kept
        )

    def kinds(self) -> dict[str, tuple[int, np.dtype]]:
        """Each key's channels and type in a batch."""
        for key in self.treatments:
            others = outliers(self.patients, partial(Patient.channels, key=key))
            if others:
                raise DataError(
                    f"{key!r} must have as many channels in all patients.{indented_lines(others)}"
                )
        return {
            key: (
                treatment.channels(self.patients[0].channels(key)),
                np.dtype("i4" if treatment.kind == "mask" else "f4"),
            )
            for key, treatment in self.treatments.items()
        }

    def may_be_mask(self, key: str) -> bool:
        """Whether a key counts as an image by its name alone, and its voxels look like labels."""
        if key == "image" or self.treatments[key].kind != "image" or not self.masks_by_name:
            return False
        for patient in self.patients[:_MOST_EMPTY]:
            header = patient.scans[key][0].header
            voxels = reading.checked_fetch(header)(_middle_box(header, 256))
            if voxels.min() < voxels.max():
                return values.look_like_labels(voxels)
        return not voxels.any()

    def extras(self) -> list[object]:
        """What decides the batches, beyond the files and the builder's own settings."""
        extras: list[object] = [[name, column.tolist()] for name, column in self.labels.items()]
        if self.crop:
            extras.append(self.crop)
        if self.spacing is None:
            return extras
        return [self.spacing, *extras]


def outliers(patients: Sequence[Patient], value: Callable[[Patient], object]) -> list[str]:
    """A line for each patient whose `value` differs from the most common one."""
    usual = Counter(map(value, patients)).most_common(1)[0][0]
    return [f"{p.name} has {value(p)}, not {usual}" for p in patients if value(p) != usual]


def read_headers(
    patients: Sequence[Sequence[Path]], cache_dir: PathLike | None, world: World, workers: int
) -> KnownHeaders:
    """`patients` has each one's paths."""
    paths = [
        path
        for of_patient in patients
        for path in of_patient
        if not files.is_remote(files.path_as_text(path))
    ]
    if not paths:
        return KnownHeaders({})
    states = once_for_all_ranks(
        "stamps-v1", None, paths, lambda: files.map_concurrently(_scan_stamp, paths)
    )
    steady = {path for path, state in zip(paths, states, strict=True) if state}
    names = [list(map(str, of_patient)) for of_patient in patients]
    entry = Cache.at(cache_dir).entry("headers-v1", [names, states], folders.common_folder(paths))

    def describe(of_patient: Sequence[Path]) -> dict[str, Any]:
        return {str(path): _header_facts(path) for path in of_patient if path in steady}

    described = cached_for_each_patient("Checking", entry, describe, patients, world, workers)
    return KnownHeaders(
        {
            Path(name): facts
            for of_patient in described
            if of_patient
            for name, facts in of_patient.items()
        }
    )


def _scan_stamp(path: Path) -> str | None:
    """Text that changes with any of the scan's files. A store or an unreadable scan has none."""
    try:
        with as_data_error(path), folders.listing_once():
            status = folders.status(path)
            if status is None:
                return None
            if not stat.S_ISDIR(status.st_mode):
                parts = [part for part in reading.files_of(path) if part != path]
            elif is_store(path):
                return None
            else:
                parts = [child.path for child in folders.files_below(path)]
            stamps = [[str(part), folders.stamp(part)] for part in parts]
            return digest([status.st_ino, folders.stamp_of(status), stamps])
    except StorageError:
        raise
    except DataError:  # reading the header will say why
        return None


def _header_facts(path: Path) -> dict[str, Any]:
    header = reading.read_header(path)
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
        return reading.read_header(path).open()

    return Header(
        path,
        tuple(facts["shape"]),
        tuple(map(Path, facts["parts"])),
        start,
        facts["whole"],
        facts["affine"] and np.array(facts["affine"]),
        facts["forms"] and NiftiForms(**facts["forms"]),
        tuple(facts["voxel size"]),
        stamps=list(map(tuple, facts["stamps"])),
        real_parts=facts["real parts"],
    )


def _content_sample(header: Header) -> list[object]:
    """A checksum of parts of the scan, which doesn't depend on its path or date.

    It includes the file's end, where gzip keeps a checksum of the whole.
    """
    if header.content:
        return [
            header.shape,
            zlib.crc32(reading.checked_fetch(header)(_middle_box(header, 16)).tobytes()),
        ]
    size = header.stamps[0][0]
    checksum = 0
    with as_data_error(header.name), handles.open_file(header.parts[0], buffer=4096) as file:
        for start in (size // 2, max(size - 4096, 0)):
            file.seek(start)
            checksum = zlib.crc32(file.read(4096), checksum)
    return [size, checksum]


def _middle_box(header: Header, side: int) -> Box:
    return tuple(slice(max(n - side, 0) // 2, min((n + side) // 2, n)) for n in header.shape[2::-1])
