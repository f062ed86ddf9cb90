"""Token ids in a memory-mapped file: all of them end to end, then a directory and its size."""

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
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfpipe.errors import DataError
from tfpipe.storage import cache

MAX_TOKENS = 2**24  # in one sequence
_BLOCK = 2**14  # tokens with one checksum
_AT_ONCE = 2**10  # blocks that are checked on opening; the others are when they are first read


@dataclass
class Corpus:
    tokens: np.ndarray
    lengths: np.ndarray
    columns: dict[str, np.ndarray]  # most have a value for each sequence
    notes: dict[str, Any]
    checksums: np.ndarray
    watched: tuple[Path, os.stat_result] | None = None  # a file that others can reach

    def __post_init__(self) -> None:
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.unchecked = np.full(len(self.checksums), self.watched is not None)
        self.damaged = False

    def at(self, cells: np.ndarray) -> np.ndarray:
        """The tokens in those places. It raises `DataError` if the file is damaged."""
        if self._may_be_damaged():
            blocks = cells // _BLOCK
            self._require(self.check(np.unique(blocks[self.unchecked[blocks]]).tolist()))
        return self.tokens[cells]

    def blocks(self) -> Iterator[np.ndarray]:
        """All tokens, a part at a time."""
        total = len(self.tokens) - 1
        for start in range(0, total, 64 * _BLOCK):
            yield self.at(np.arange(start, min(start + 64 * _BLOCK, total)))

    def check(self, blocks: Iterable[int]) -> bool:
        for n in blocks:
            if zlib.crc32(self.tokens[n * _BLOCK :][:_BLOCK].data) != self.checksums[n]:
                return False
            self.unchecked[n] = False
        return True

    def _may_be_damaged(self) -> bool:
        if self.watched is None:
            return False
        self._require(not self.damaged)
        path, then = self.watched
        with suppress(OSError):  # the map outlives a file that is deleted or replaced
            if (now := path.stat()).st_ino == then.st_ino:
                self._require(now.st_size == then.st_size)  # past its end, a read is a bus error
                if now.st_mtime_ns != then.st_mtime_ns:
                    self.unchecked[:], self.watched = True, (path, now)
        return bool(self.unchecked.any())

    def _require(self, sound: bool) -> None:
        if not sound and self.watched:
            self.damaged = True
            with suppress(OSError):
                self.watched[0].unlink()
            raise DataError(
                f"The token cache {self.watched[0]} is damaged. Build the pipeline again, which "
                "makes it anew."
            )


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.lengths, self.checksum = file, array("q"), 0
        self.checksums, self.written = array("L"), 0

    def add(self, sequences: Sequence[Any], name: str, numbers: Sequence[int]) -> np.ndarray:
        """Returns their ids, end to end. `name` and its number say where a sequence came from."""
        ids, lengths = array("i"), []
        for number, sequence in zip(numbers, sequences, strict=True):
            try:
                ids.fromlist(row := sequence if type(sequence) is list else as_list(sequence))
            except (TypeError, OverflowError) as error:
                raise DataError(
                    f"{name} {number} is not a list of token ids ({error}). "
                    "Ids are whole numbers that fit 32 bits."
                ) from error
            lengths.append(len(row))
        if max(lengths) > MAX_TOKENS:
            number = numbers[lengths.index(max(lengths))]
            raise DataError(f"{name} {number} has over {MAX_TOKENS:,} tokens. Split it.")
        self.lengths.fromlist(lengths)
        self.write(tokens := np.frombuffer(ids, np.int32))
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
        self.write(np.zeros(1, np.int32))  # so that even an empty last sequence starts in the map
        own: dict[str, Any] = {"lengths": self.lengths, "checksums": self.checksums}
        directory = io.BytesIO()
        np.savez(directory, notes=np.frombuffer(text, np.uint8), **own, **columns)
        self.file.write(directory.getvalue() + directory.tell().to_bytes(8, "little"))
        self.file.flush()


def as_list(sequence: Any) -> list[int]:
    if isinstance(sequence, str):
        raise TypeError("it is text; use from_text")
    return (sequence.tolist() if hasattr(sequence, "tolist") else list(sequence)) or []


def _read(file: IO[bytes], path: Path | None) -> Corpus:
    try:
        end = file.seek(-8, os.SEEK_END)
        size = int.from_bytes(file.read(8), "little")
        file.seek(end - size)
        columns = cache.read_npz(io.BytesIO(file.read(size)))
        lengths, checksums = columns.pop("lengths"), columns.pop("checksums")
        notes = json.loads(columns.pop("notes").tobytes())
    except (OSError, OverflowError, KeyError) as error:
        raise ValueError(error) from error
    if end - size != 4 * (lengths.sum() + 1):
        raise ValueError("its size is wrong")
    tokens = np.asarray(np.memmap(file, np.int32, "r", shape=(end - size) // 4))
    watched = (path, os.fstat(file.fileno())) if path else None
    return Corpus(tokens, lengths.astype(np.int64), columns, notes, checksums, watched)


def read(path: Path) -> Corpus:
    """Of the cache, where a file's notes hold its name. Raises ValueError if it is damaged."""
    with open(path, "rb") as file:
        found = _read(file, path)
    if found.notes.get("name") != path.name:
        raise ValueError("it holds other texts")
    if not found.check(range(min(len(found.checksums), _AT_ONCE))):
        raise ValueError("a checksum is wrong")
    return found


def temporary(write: Callable[[Writer], object]) -> Corpus:
    with tempfile.TemporaryFile() as file:
        write(Writer(file))
        return _read(file, None)


def chunks(items: Iterable[Any], size: int = 256) -> Iterable[list[Any]]:
    source = iter(items)
    return iter(lambda: list(itertools.islice(source, size)), [])
