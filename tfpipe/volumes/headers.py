"""The headers of all patients' scans. After the first start, only the files' stamps are read."""

import stat
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.errors import DataError, StorageError, reading
from tfpipe.imaging import formats
from tfpipe.imaging.geometry import Forms
from tfpipe.imaging.header import Header
from tfpipe.imaging.volume import Box, Fetch
from tfpipe.storage import PathLike, files, folders, handles
from tfpipe.storage.cache import Cache, digest
from tfpipe.storage.division import once_for_all_ranks
from tfpipe.volumes.each import remembered
from tfpipe.volumes.layouts.contents import is_store
from tfpipe.world import World


@dataclass(frozen=True)
class Headers:
    """What is known of scans by their paths. It asks the storage about any other scan."""

    known: dict[Path, dict[str, Any]]

    def read(self, path: Path) -> Header:
        facts = self.known.get(path)
        return _restored(path, facts) if facts else formats.read_header(path)

    def real_path(self, path: Path) -> str:
        facts = self.known.get(path)
        return facts["real path"] if facts else folders.real_path(path)

    def sample(self, header: Header) -> list[object]:
        facts = self.known.get(header.path)
        return facts["sample"] if facts else _sample(header)


def read_headers(
    patients: Sequence[Sequence[Path]], cache_dir: PathLike | None, world: World, workers: int
) -> Headers:
    """`patients` has each one's paths."""
    paths = [path for own in patients for path in own if not files.is_remote(files.named(path))]
    if not paths:
        return Headers({})
    states = once_for_all_ranks("stamps-v1", None, paths, lambda: files.ask_all(_state, paths))
    steady = {path for path, state in zip(paths, states, strict=True) if state}
    names = [list(map(str, own)) for own in patients]
    entry = Cache.at(cache_dir).entry("headers-v1", [names, states], folders.common(paths))

    def describe(own: Sequence[Path]) -> dict[str, Any]:
        return {str(path): _facts(path) for path in own if path in steady}

    found = remembered("Checking", entry, describe, patients, world, workers)
    return Headers({Path(name): facts for own in found if own for name, facts in own.items()})


def _state(path: Path) -> str | None:
    """Text that changes with any of the scan's files. A store or an unreadable scan has none."""
    try:
        with reading(path), folders.listing_once():
            own = folders.status(path)
            if own is None:
                return None
            if not stat.S_ISDIR(own.st_mode):
                parts = [part for part in formats.files_of(path) if part != path]
            elif is_store(path):
                return None
            else:
                parts = [child.path for child in folders.below(path)]
            stamps = [[str(part), folders.stamp(part)] for part in parts]
            return digest([own.st_ino, folders.stamp_of(own), stamps])
    except StorageError:
        raise
    except DataError:  # reading the header will say why
        return None


def _facts(path: Path) -> dict[str, Any]:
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
        "sample": _sample(header),
    }


def _restored(path: Path, facts: dict[str, Any]) -> Header:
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


def _sample(header: Header) -> list[object]:
    """A checksum of parts of the scan, which doesn't depend on its path or date.

    It includes the file's end, where gzip keeps a checksum of the whole.
    """
    if header.content:
        return [header.shape, zlib.crc32(formats.opened(header)(middle(header, 16)).tobytes())]
    size, checksum = header.stamps[0][0], 0
    with reading(header.name), handles.open_file(header.parts[0], buffer=4096) as file:
        for start in (size // 2, max(size - 4096, 0)):
            file.seek(start)
            checksum = zlib.crc32(file.read(4096), checksum)
    return [size, checksum]


def middle(header: Header, side: int) -> Box:
    return tuple(slice(max(n - side, 0) // 2, min((n + side) // 2, n)) for n in header.shape[2::-1])
