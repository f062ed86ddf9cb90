"""Token ids in a memory-mapped file: all of them end to end, then a directory and its size."""

import io
import itertools
import json
import os
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from tfpipe.errors import DataError
from tfpipe.storage import cache

MAX_TOKENS = 2**24  # in one sequence


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    columns: dict[str, np.ndarray]  # a value for each sequence
    notes: dict[str, Any]


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.lengths, self.checksum = file, array("q"), 0

    def add(self, sequences: Sequence[Any], name: str, numbers: Sequence[int]) -> None:
        """`name` and its number say where a sequence came from."""
        ids, lengths = array("i"), []
        for number, sequence in zip(numbers, sequences, strict=True):
            try:
                ids.fromlist(row := sequence if type(sequence) is list else _as_list(sequence))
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
        self.checksum = zlib.crc32(ids, self.checksum)
        self.file.write(ids)

    def finish(self, columns: dict[str, Any], notes: dict[str, Any]) -> None:
        self.file.write(bytes(4))  # so that even an empty last sequence starts inside the map
        text = json.dumps({**notes, "checksum": self.checksum}).encode()
        directory = io.BytesIO()
        np.savez(directory, lengths=self.lengths, notes=np.frombuffer(text, np.uint8), **columns)
        self.file.write(directory.getvalue() + directory.tell().to_bytes(8, "little"))
        self.file.flush()


def _as_list(sequence: Any) -> list[int]:
    if isinstance(sequence, str):
        raise TypeError("it is text; use from_text")
    return (sequence.tolist() if hasattr(sequence, "tolist") else list(sequence)) or []


def read(file: IO[bytes]) -> Corpus:
    """Raises ValueError for a damaged file."""
    try:
        end = file.seek(-8, os.SEEK_END)
        size = int.from_bytes(file.read(8), "little")
        file.seek(end - size)
        columns = cache.read_npz(io.BytesIO(file.read(size)))
        lengths, notes = columns.pop("lengths"), json.loads(columns.pop("notes").tobytes())
    except (OSError, OverflowError, KeyError) as error:
        raise ValueError(error) from error
    if end - size != 4 * (lengths.sum() + 1):
        raise ValueError("its size is wrong")
    tokens = np.asarray(np.memmap(file, np.int32, "r", shape=(end - size) // 4))
    return Corpus(tokens, np.cumsum(lengths) - lengths, lengths, columns, notes)


def temporary(write: Callable[[Writer], object]) -> Corpus:
    with tempfile.TemporaryFile() as file:
        write(Writer(file))
        return read(file)


def chunks(items: Iterable[Any], size: int = 256) -> Iterable[list[Any]]:
    source = iter(items)
    return iter(lambda: list(itertools.islice(source, size)), [])
