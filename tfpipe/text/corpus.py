"""Token ids in a memory-mapped file.

The file holds all ids end to end as int32, then an `.npz` with the lengths, checksums, columns and
notes, and last the size of that `.npz` in 8 bytes.
"""

import io
import itertools
import json
import os
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfpipe.errors import DataError, SystemFault
from tfpipe.storage import handles, serialization
from tfpipe.storage.faults import StallWatch, storage_call

MAX_TOKENS = 2**24  # in one sequence
_BLOCK = 2**14  # tokens with one checksum
_CHECKED_ON_OPENING = 2**10  # blocks; later ones are checked when they are first read


@dataclass
class Corpus:
    """An open file of token ids.

    Attributes:
        columns: Arrays that were stored with the ids. Most have a value for each sequence.
        notes: JSON values that were stored with them, such as the task and the label names.
        checksums: The CRC of each block of ids.
        watched: The path and `stat` of a file in the cache, which other processes could change.
    """

    tokens: np.ndarray
    lengths: np.ndarray
    columns: dict[str, np.ndarray]
    notes: dict[str, Any]
    checksums: np.ndarray
    watched: tuple[Path, os.stat_result] | None = None

    def __post_init__(self) -> None:
        self.starts = np.cumsum(self.lengths)
        self.starts -= self.lengths
        self.unchecked = np.full(len(self.checksums), self.watched is not None)
        self.damaged = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A file in the cache is opened again, since a copy might not fit in memory."""
        if self.watched:
            return _reopened, (self.watched[0], self.notes["name"])
        return Corpus, (self.tokens, self.lengths, self.columns, self.notes, self.checksums)

    def at(self, cells: np.ndarray) -> np.ndarray:
        """The tokens at the offsets `cells`. It raises `DataError` if the file is damaged."""
        if self._may_be_damaged():
            blocks = cells // _BLOCK
            self._require(self.check(np.unique(blocks[self.unchecked[blocks]]).tolist()))
        return self.tokens[cells]

    def blocks(self, first: int = 0, count: int | None = None) -> Iterator[np.ndarray]:
        """`count` tokens, or all from the `first`, a part at a time."""
        stop = len(self.tokens) - 1 if count is None else first + count
        for start in range(first, stop, 64 * _BLOCK):
            yield self.at(np.arange(start, min(start + 64 * _BLOCK, stop)))

    def check(self, blocks: Sequence[int]) -> bool:
        """Whether those blocks match their checksums.

        They are read first, since a fault of the storage kills a process that touches the map.
        """
        if self.watched and blocks:
            with suppress(FileNotFoundError), handles.open_file(self.watched[0], 512) as file:
                for block in blocks:
                    file.seek(4 * block * _BLOCK)
                    file.read(4 * _BLOCK)
        for block in blocks:
            if zlib.crc32(self.tokens[block * _BLOCK :][:_BLOCK].data) != self.checksums[block]:
                return False
            self.unchecked[block] = False
        return True

    def _may_be_damaged(self) -> bool:
        if self.watched is None:
            return False
        self._require(not self.damaged)
        path, earlier = self.watched
        # The map outlives a file that is deleted or replaced.
        with suppress(OSError), StallWatch(path):
            now = path.stat()
            if now.st_ino == earlier.st_ino:
                self._require(now.st_size == earlier.st_size)  # past its end, a read is a bus error
                if now.st_mtime_ns != earlier.st_mtime_ns:
                    self.unchecked[:] = True
                    self.watched = (path, now)
        return bool(self.unchecked.any())

    def _require(self, sound: bool) -> None:
        """Unless `sound`, deletes the file, so that the next start makes it again, and raises."""
        if not sound and self.watched:
            self.damaged = True
            with suppress(OSError):
                self.watched[0].unlink()
            raise SystemFault(
                f"The token cache {self.watched[0]} is damaged. Build the pipeline again, which "
                "makes it anew."
            )


class Writer:
    """Writes the file that a `Corpus` reads. Call `finish` last."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.lengths = array("q")
        self.checksum = 0
        self.checksums = array("L")
        self.written = 0

    def add(self, sequences: Sequence[Any], name: str, numbers: Sequence[int]) -> np.ndarray:
        """Appends sequences, and returns their ids end to end.

        An error names a bad sequence by `name` and its entry in `numbers`.
        """
        ids = array("i")
        lengths = []
        for number, sequence in zip(numbers, sequences, strict=True):
            try:
                if type(sequence) is list:
                    row = sequence
                else:
                    row = ids_as_list(sequence)
                ids.fromlist(row)
            except (TypeError, OverflowError) as error:
                raise DataError(
                    f"{name} {number} is not a list of token ids ({error}). "
                    "Ids are whole numbers that fit 32 bits."
                ) from error
            lengths.append(len(row))
        if max(lengths) > MAX_TOKENS:
            number = numbers[lengths.index(max(lengths))]
            raise too_long(f"{name} {number}")
        self.lengths.fromlist(lengths)
        tokens = np.frombuffer(ids, np.int32)
        self.write(tokens)
        return tokens

    def write(self, tokens: np.ndarray) -> None:
        self.checksum = zlib.crc32(tokens.data, self.checksum)
        self.file.write(tokens.data)
        while len(tokens):
            if not self.written % _BLOCK:
                self.checksums.append(0)
            part, tokens = np.split(tokens, [_BLOCK - self.written % _BLOCK])
            self.checksums[-1] = zlib.crc32(part.data, self.checksums[-1])
            self.written += len(part)

    def finish(self, columns: dict[str, Any], notes: dict[str, Any]) -> None:
        text = json.dumps({**notes, "checksum": self.checksum}).encode()
        self.write(np.zeros(1, np.int32))  # gives an empty last sequence a valid offset
        arrays: dict[str, Any] = {"lengths": self.lengths, "checksums": self.checksums}
        directory = io.BytesIO()
        np.savez(directory, notes=np.frombuffer(text, np.uint8), **arrays, **columns)
        self.file.writelines([directory.getbuffer(), directory.tell().to_bytes(8, "little")])
        self.file.flush()


def too_long(name: str) -> DataError:
    return DataError(
        f"{name} has over {MAX_TOKENS:,} tokens. Split it. For a flat file of tokens, use "
        "tfpipe.from_tokens."
    )


def ids_as_list(sequence: Any) -> list[int]:
    if isinstance(sequence, str):
        raise TypeError("it is text; use from_text")
    if isinstance(sequence, Integral):
        raise TypeError("it is one number; for a flat file of tokens, use from_tokens")
    return (sequence.tolist() if hasattr(sequence, "tolist") else list(sequence)) or []


def _directory(file: IO[bytes]) -> dict[str, np.ndarray]:
    """The `.npz` at the file's end. It raises ValueError if that is damaged."""
    try:
        end = file.seek(-8, os.SEEK_END)
        size = int.from_bytes(file.read(8), "little")
        file.seek(end - size)
        columns = serialization.read_npz(file.read(size))
        if end - size != 4 * (columns["lengths"].sum() + 1):
            raise ValueError("its size is wrong")
    except (OSError, OverflowError, KeyError) as error:
        raise ValueError(error) from error
    return columns


def _mapped(file: IO[bytes], columns: dict[str, np.ndarray], path: Path | None) -> Corpus:
    columns = dict(columns)
    lengths = np.asarray(columns.pop("lengths"), np.int64)
    checksums = columns.pop("checksums")
    notes = json.loads(columns.pop("notes").tobytes())
    tokens = np.asarray(np.memmap(file, np.int32, "r", shape=int(lengths.sum()) + 1))
    watched = (path, os.fstat(file.fileno())) if path else None
    return Corpus(tokens, lengths, columns, notes, checksums, watched)


def read(path: Path, name: str) -> Corpus:
    """Opens a file in the cache. It raises ValueError if it is damaged, or has another `name`."""
    with handles.open_file(path) as file:
        columns = _directory(file)

    def map_file() -> Corpus:
        with open(path, "rb") as file:
            return _mapped(file, columns, path)

    corpus = storage_call(path, map_file)
    if corpus.notes.get("name") != name:
        raise ValueError("it holds other texts")
    if not corpus.check(range(min(len(corpus.checksums), _CHECKED_ON_OPENING))):
        raise ValueError("a checksum is wrong")
    return corpus


def _reopened(path: Path, name: str) -> Corpus:
    try:
        return read(path, name)
    except (OSError, ValueError) as error:
        raise SystemFault(
            f"The token cache {path} is gone or damaged. Build the pipeline again, in place of "
            "unpickling it."
        ) from error


def temporary(write: Callable[[Writer], object]) -> Corpus:
    """The corpus that `write` writes, in a temporary file."""
    with tempfile.TemporaryFile() as file:
        write(Writer(file))
        return _mapped(file, _directory(file), None)


def chunks(items: Iterable[Any], size: int = 256) -> Iterable[list[Any]]:
    source = iter(items)
    return iter(lambda: list(itertools.islice(source, size)), [])
