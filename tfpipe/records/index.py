"""A shard's index, which lists each record's size and checksum: scanning, saving and loading."""

import hashlib
import json
import os
import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from tfpipe.records import framing
from tfpipe.records.framing import FOOTER, HEADER, OVERHEAD
from tfpipe.storage import versions
from tfpipe.storage.handles import Handle
from tfpipe.storage.patterns import NUMBERED

VERSION = 2
FOLDER = ".index"  # beside shards that we wrote; hidden, so that no pattern for shards matches it

_CHUNK = 2**21
_SMALL = 2**14  # records below this size are always read through
_BYTES_PER_SECOND = 5e8


@dataclass(frozen=True)
class Index:
    """The records of one shard.

    Attributes:
        sizes: Each record's size with its header and footer, as uint32.
        checksums: Each record's footer, as uint32.
        digest: The SHA-256 of all headers and footers.
        compression: "GZIP", "ZLIB" or "". The other attributes describe the decompressed file.
        seen: For an index in the cache, the size, time and version of the file that was indexed.
    """

    sizes: np.ndarray
    checksums: np.ndarray
    digest: str
    compression: str = ""
    seen: str = ""

    @classmethod
    def of(cls, sizes: Any, checksums: Any) -> "Index":
        sizes, checksums = np.asarray(sizes, np.uint32), np.asarray(checksums, np.uint32)
        lengths, which = np.unique(sizes - OVERHEAD, return_inverse=True)
        headers = b"".join(framing.header_for(n) + bytes(FOOTER.size) for n in lengths.tolist())
        frames = np.frombuffer(headers, "<u4").reshape(-1, 4)[which]
        frames[:, 3] = checksums
        return cls(sizes, checksums, hashlib.sha256(frames.tobytes()).hexdigest())

    @property
    def size(self) -> int:
        return int(self.sizes.sum(dtype=np.int64))

    def starts_with(self, other: "Index") -> bool:
        return np.array_equal(self.checksums[: len(other.checksums)], other.checksums)


def beside(shard: str, suffix: str) -> str | None:
    """Where a file that describes the shard's whole set is kept: `.index/train-of-00008SUFFIX`."""
    folder, name = os.path.split(shard)
    found = NUMBERED.fullmatch(name)
    return found and os.path.join(folder, FOLDER, f"{found[1]}of-{found[4]}{suffix}")


def scan(handle: Handle, at_once: int = 1) -> Index:
    """Indexes a shard by walking its headers. The data's own CRCs are checked when it is read.

    Args:
        at_once: How many files are being scanned at once, and share the bandwidth.
    """
    file, sizes, footers, at = handle.file, array("I"), bytearray(), 0
    began = time.perf_counter()
    chunk, start = handle.read(0, HEADER.size), 0
    wait = time.perf_counter() - began
    while at < file.size:
        header = bytes(chunk[at - start : at - start + HEADER.size])
        length = framing.record_length(header)
        if length is None or length > min(framing.MAX_RECORD_BYTES, file.size - at - OVERHEAD):
            raise framing.bad_frame(file.name, len(sizes), at, header)
        at += length + OVERHEAD
        if min(at + HEADER.size, file.size) > start + len(chunk):
            # Reading through small records is faster than waiting for a seek past each.
            through = length < max(_SMALL, min(wait * _BYTES_PER_SECOND / at_once, _CHUNK / 4))
            began, start = time.perf_counter(), at - FOOTER.size
            chunk = handle.read(start, _CHUNK if through else OVERHEAD)
            wait = min(wait, time.perf_counter() - began)
        sizes.append(length + OVERHEAD)
        footers += chunk[at - start - FOOTER.size : at - start]
    return Index.of(sizes, np.frombuffer(footers, "<u4"))


def save(file: IO[bytes], indexes: Mapping[str, Index]) -> None:
    """Writes the indexes of many shards, by name, into one file."""
    shards = [[name, len(i.sizes), i.digest, i.compression, i.seen] for name, i in indexes.items()]
    np.savez(
        file,
        version=VERSION,
        shards=np.frombuffer(json.dumps(shards).encode(), np.uint8),
        sizes=np.concatenate([index.sizes for index in indexes.values()]),
        checksums=np.concatenate([index.checksums for index in indexes.values()]),
    )


def load(data: bytes) -> dict[str, Index]:
    """Reads what `save` wrote. Anything else raises ValueError."""
    stored = _arrays(data, VERSION, {"shards", "sizes", "checksums"})
    if stored["sizes"].min(initial=OVERHEAD) < OVERHEAD:
        raise ValueError("a record is smaller than its frame")
    indexes, at = {}, 0
    for name, count, *rest in json.loads(stored["shards"].tobytes()):
        own = slice(at, at := at + count)
        indexes[name] = Index(stored["sizes"][own], stored["checksums"][own], *rest)
    return indexes


def load_first_version(data: bytes) -> tuple[np.ndarray, str]:
    """The offsets and digest in a version 1 index. Anything else raises ValueError."""
    stored = _arrays(data, 1, {"offsets", "digest"})
    offsets = stored["offsets"]
    if offsets[0] != 0 or (np.diff(offsets) < OVERHEAD).any():
        raise ValueError("it is another file's index")
    return offsets, str(stored["digest"])


def _arrays(data: bytes, version: int, names: set[str]) -> dict[str, np.ndarray]:
    stored = versions.read_npz(data)
    if stored.keys() != {"version", *names} or stored["version"] != version:
        raise ValueError("it is another kind of file")
    return stored
