"""Where each record of a shard starts. Made once, and again when the shard changes."""

import hashlib
import os
from array import array
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfpipe.errors import DataError
from tfpipe.records import framing
from tfpipe.records.framing import FOOTER, HEADER, OVERHEAD, REMEDY
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike

VERSION = 1
FOLDER = ".index"  # beside shards that we wrote; hidden, so that no pattern for shards matches it


@dataclass(frozen=True)
class Shard:
    name: str  # as the user knows it
    path: str  # the plain file to read: the shard itself, or its inflated copy
    stamp: tuple[int, int, int]
    compression: str
    offsets: np.ndarray  # of each record, and of the file's end
    digest: str  # of every record's length and CRC

    def __len__(self) -> int:
        return len(self.offsets) - 1


def open_shard(name: str, cache_dir: PathLike | None = None) -> Shard:
    path = os.path.abspath(name)
    with open(path, "rb") as file:
        compression = framing.compression_of(file.read(HEADER.size), name)
    key = cache.source_key(path)
    if compression:
        path = str(cache.cached("inflated-v1", key, lambda to: _inflate(name, to), cache_dir))
    stamp = cache.stamp(path)

    try:
        index = _load_beside(Path(path)) or cache.opened(
            f"record-index-v{VERSION}",
            key,
            lambda to: _save(to, *_scan(path, name)),
            lambda stored: _load(stored, stamp[0]),
            cache_dir,
        )
    except ValueError:
        raise DataError(f"{name} changed while it was indexed. Wait until it is written.") from None
    return Shard(name, path, stamp, compression, *index)


def write_index(shard: Path) -> None:
    """Stores the index beside the shard, so that it travels with the data."""
    with cache.atomic(index_path(shard)) as temporary:
        _save(temporary, *_scan(str(shard), str(shard)))


def index_path(shard: Path) -> Path:
    return shard.parent / FOLDER / f"{shard.name}.npz"


def _load_beside(shard: Path) -> tuple[np.ndarray, str] | None:
    path, status = index_path(shard), shard.stat()
    with suppress(OSError, ValueError):  # the cache can stand in for it
        if path.stat().st_mtime_ns >= status.st_mtime_ns:
            return _load(path, status.st_size)
    return None


def _inflate(name: str, to: Path) -> None:
    with open(name, "rb") as file, open(to, "wb") as out:
        out.writelines(framing.inflate(file, name))


def _scan(path: str, name: str) -> tuple[np.ndarray, str]:
    """Walks the headers. The data's own CRCs are checked when it is read."""
    offsets, contents = array("q", [0]), hashlib.sha256()
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        header = file.read(HEADER.size)
        while (at := offsets[-1]) < size:
            length = framing.record_length(header)
            if length is None or length > framing.MAX_RECORD_BYTES or at + length + OVERHEAD > size:
                raise _bad_frame(name, len(offsets) - 1, at, header)
            file.seek(length, os.SEEK_CUR)
            seam = file.read(OVERHEAD)
            contents.update(header + seam[: FOOTER.size])
            header = seam[FOOTER.size :]
            offsets.append(at + length + OVERHEAD)
    return np.array(offsets, np.int64), contents.hexdigest()


def _bad_frame(name: str, number: int, at: int, header: bytes) -> DataError:
    length = framing.record_length(header)
    if length is None and len(header) == HEADER.size:
        return DataError(f"{name}: record {number} (byte {at}) has a damaged header. {REMEDY}")
    if length is not None and length > framing.MAX_RECORD_BYTES:
        return DataError(
            f"{name}: record {number} claims {length:,} bytes, above the limit of "
            f"{framing.MAX_RECORD_BYTES:,}. Write smaller records."
        )
    return DataError(f"{name} is truncated inside record {number} (byte {at}). {REMEDY}")


def _save(path: Path, offsets: np.ndarray, digest: str) -> None:
    with open(path, "wb") as file:
        np.savez(file, version=VERSION, offsets=offsets, digest=digest)


def _load(path: Path, size: int) -> tuple[np.ndarray, str]:
    """Raises ValueError for an index that is damaged, or doesn't tile the file."""
    with open(path, "rb") as file:
        stored = cache.read_npz(file)
    if stored.keys() != {"version", "offsets", "digest"} or stored["version"] != VERSION:
        raise ValueError(f"{path} is another kind of file")
    offsets = stored["offsets"]
    if offsets[0] != 0 or offsets[-1] != size or (np.diff(offsets) < OVERHEAD).any():
        raise ValueError(f"{path} is another file's index")
    return offsets, str(stored["digest"])
