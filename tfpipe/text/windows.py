"""`from_tokens`: flat files of token ids, as windows for next-token training."""

import io
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tfpipe.arguments import check_int
from tfpipe.core.blocks import Block
from tfpipe.core.damage import skip_log_for
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import Rows
from tfpipe.core.source import Field, ThreadedSource
from tfpipe.distributed.world import World, current_world
from tfpipe.errors import DataError, UsageError, as_data_error
from tfpipe.memory import recycled_empty
from tfpipe.plan.order import Plan
from tfpipe.storage import PathLike, files, identity, serialization
from tfpipe.storage.files import File
from tfpipe.storage.handles import Handle
from tfpipe.storage.ranges import Destination, OpenFiles
from tfpipe.storage.read_concurrency import ReadTimings
from tfpipe.storage.split_names import splits_in
from tfpipe.text import inputs
from tfpipe.text.corpus import MAX_TOKENS

_SUFFIXES = (".bin", ".npy")
_MOST_IDS = 2**24  # far above any vocabulary
_SAMPLE = 2**14  # bytes
_BLOCK_TOKENS = 2**18  # in a request, at 17 bytes each; several are read ahead
_LLM_C = {20240520: "<u2", 20240801: "<u4"}  # the type that each mark in llm.c's header stands for
_LLM_C_HEADER = 1024  # bytes


def from_tokens(
    path: PathLike | Sequence[PathLike],
    length: int,
    dtype: Any = None,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    on_error: str = "raise",
) -> Pipeline:
    """Returns a pipeline of windows of `length` tokens, from flat `.bin` or `.npy` files of ids.

    `path` is a file, a folder, a pattern or a list of them, on a disk or in a bucket. `dtype` is
    the ids' type in a `.bin` file, such as "uint16". `global_batch_size`, `seed`, `shuffle`,
    `remainder`, `world` and `on_error` are as for every builder.

    A batch has `token_ids`, `label` (each token's next), `padding_mask` and `sample_weight`. In an
    epoch, every token but a file's first is a label once. A file's last window is padded.

    It raises `UsageError` without a `dtype` that is needed, and for a folder of several splits. It
    raises `DataError` for a file that is missing, cut or of another type.
    """
    check_int("length", length)
    if length > MAX_TOKENS:
        raise UsageError(f"length is at most {MAX_TOKENS:,}, not {length:,}.")
    skip_log = skip_log_for(on_error)
    opened = files.map_concurrently(partial(_token_file, _checked(dtype)), _listed(path))
    source = WindowSource(opened, int(length))
    if not len(source):
        raise DataError(f"{opened[0].file.name} has under two tokens. Check that it is the file.")
    plan = Plan(len(source), global_batch_size, seed, shuffle, remainder)
    return Pipeline(plan, world or current_world(), source, skip_log=skip_log)


def _checked(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    with suppress(TypeError):
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype)
    raise UsageError(f"dtype is a type of whole numbers, such as 'uint16', not {dtype!r}.")


def _listed(given: Any) -> list[File]:
    paths = given if isinstance(given, list | tuple) else [given]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(
                f"from_tokens takes paths, not {type(path).__name__}. For a memory map, pass its "
                "file's name and its dtype."
            )
    listed = []
    for path in map(files.path_as_text, paths):
        is_folder = files.is_folder(files.absolute(path))
        found = _in_folder(path) if is_folder else inputs.files_named(path)
        splits = set().union(*(splits_in(os.path.basename(file.name)) for file in found))
        if len(splits) > 1 and len(found) > 1:
            raise UsageError(
                f"{path} holds several splits ({', '.join(sorted(splits))}). Pass a pattern for "
                "one of them, such as '*train*.bin', or a list of the files."
            )
        listed += found
    return inputs.each_once(listed)


def _in_folder(folder: str) -> list[File]:
    folder = files.absolute(folder).rstrip("/")
    names = [name for name in files.names_in(folder) if name.lower().endswith(_SUFFIXES)]
    paths = [f"{folder}/{name}" for name in sorted(names) if not name.startswith(".")]
    found = list(filter(None, files.stat_all(paths)))
    if not found:
        raise DataError(f"{folder} holds no .bin or .npy file. Check the path.")
    problems = files.missing_shards(paths, f"{folder}/*")
    if problems:
        raise DataError(problems[0])
    return found


@dataclass(frozen=True)
class TokenFile:
    """`count` ids, which begin at the byte `offset`. `checksum` is of some of them."""

    file: File
    offset: int
    dtype: np.dtype
    count: int
    checksum: int


def _token_file(dtype: np.dtype | None, file: File) -> TokenFile:
    with closing(Handle(file)) as handle:
        offset, stored, stated = _header(file, bytes(handle.read(0, _SAMPLE)))
        if stored is None and dtype is None:
            raise UsageError(
                f"{file.name} doesn't say which type its ids have. Pass dtype=, such as 'uint16'."
            )
        if stored is not None and dtype is not None and stored.name != dtype.name:
            raise DataError(f"{file.name} holds {stored.name}, not {dtype.name}. Leave dtype out.")
        dtype = np.dtype(dtype if stored is None else stored)
        count, rest = divmod(file.size - offset, dtype.itemsize)
        if rest or stated not in (None, count):
            raise DataError(
                f"{file.name} is cut short, or holds no {dtype.name}. Check it, and dtype."
            )
        last = max(count - _SAMPLE // dtype.itemsize, 0)
        starts = (offset + first * dtype.itemsize for first in (0, last // 2, last))
        sample = np.frombuffer(b"".join(handle.read(start, _SAMPLE) for start in starts), dtype)
    if stored is None:
        _check_type(file, sample[: len(sample) // 3])
    return TokenFile(file, offset, dtype, count, zlib.crc32(sample.data))


def _header(file: File, start: bytes) -> tuple[int, np.dtype | None, int | None]:
    """Its size, and the type and number of ids that it states."""
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        stream = io.BytesIO(start)
        with as_data_error(file.name):
            shape, _, dtype = serialization.read_npy_header(stream)
        if len(shape) != 1 or dtype.kind not in "iu":
            raise DataError(
                f"{file.name} holds {dtype} of the shape {shape}, and no flat list of token ids. "
                "For a row for each text, use from_sequences."
            )
        return stream.tell(), dtype, shape[0]
    mark, _, count = np.frombuffer(start[:12].ljust(12), "<i4").tolist()
    if mark in _LLM_C:
        return _LLM_C_HEADER, np.dtype(_LLM_C[mark]), count
    return 0, None, None


def _check_type(file: File, ids: np.ndarray) -> None:
    """In too narrow a type, every second id is the nearly empty upper half of a true one."""
    too_narrow = len(ids) >= 64 and ids[1::2].max() < 4 and ids[::2].max() >= 64
    if too_narrow or (ids < 0).any() or (ids >= _MOST_IDS).any():
        raise DataError(
            f"As {ids.dtype.name}, {file.name} begins with {ids[:6].tolist()}, which are no token "
            "ids. Pass the dtype that it was written with."
        )


class WindowSource(ThreadedSource):
    """Each window is read with one more token, which is its last label and the next one's start."""

    unit = "windows"
    padded = True
    untried = ()
    workers = 2

    def __init__(self, token_files: Sequence[TokenFile], length: int) -> None:
        first = token_files[0]
        for other in token_files:
            if other.dtype != first.dtype:
                raise DataError(
                    f"{first.file.name} holds {first.dtype}, and {other.file.name} {other.dtype}. "
                    "Build a pipeline for each type, and join them with tfpipe.concat."
                )
        self.files = [one.file for one in token_files]
        self.length = length
        self.dtype = first.dtype
        self.offsets = np.array([one.offset for one in token_files])
        self.counts = np.array([one.count for one in token_files])
        windows = -(-np.maximum(self.counts - 1, 0) // length)
        self.starts = np.append(0, np.cumsum(windows))  # each file's first window
        self.identity = identity.digest([[one.count, one.checksum] for one in token_files])
        self.read_timings = [ReadTimings()]
        self.rows_per_read = max(1, _BLOCK_TOKENS // length)
        types: dict[str, Any] = {"token_ids": np.int32, "padding_mask": bool}
        types |= {"label": np.int64, "sample_weight": np.float32}
        self.fields = {name: Field((length,), dtype) for name, dtype in types.items()}

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _places(self, index: Any) -> tuple[Any, Any]:
        """Each window's file, and its first token there."""
        file = self.starts.searchsorted(index, "right") - 1
        return file, (index - self.starts[file]) * self.length

    def locate(self, number: int) -> str:
        file, first = self._places(number)
        return f"{self.files[file].name}, the window from token {first}"

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], Block]]:
        with closing(OpenFiles(self.files, self.read_timings[0])) as opened:
            yield partial(self._block, opened)

    def _block(self, opened: OpenFiles, rows: Rows) -> Block:
        file, first = self._places(rows.index)
        counts = np.minimum(self.counts[file] - first, self.length + 1)
        ids = recycled_empty((len(file), self.length + 1), self.dtype)
        short = np.flatnonzero(counts <= self.length)
        ids[short] = 0
        size = self.dtype.itemsize
        starts = np.arange(len(file)) * ids.strides[0]
        into = Destination(ids.reshape(-1).view(np.uint8), starts, counts * size)
        opened.read(file, self.offsets[file] + first * size, [into], epoch=rows.epoch)
        self._check(ids, rows.index)

        values = {"token_ids": ids[:, :-1], "padding_mask": True}
        values |= {"label": ids[:, 1:], "sample_weight": 1}
        block = {}
        for name, field in self.fields.items():
            block[name] = recycled_empty((len(file), self.length), field.dtype)
            block[name][:] = values[name]
        for row in short:
            block["padding_mask"][row, counts[row] :] = False
            block["sample_weight"][row, counts[row] - 1 :] = 0
        return block

    def _check(self, ids: np.ndarray, index: np.ndarray) -> None:
        limits = np.iinfo(self.dtype)
        has_negative = limits.min < 0 and ids.min() < 0
        if has_negative or (limits.max >= _MOST_IDS and ids.max() >= _MOST_IDS):
            row, column = np.argwhere((ids < 0) | (ids > min(limits.max, _MOST_IDS - 1)))[0]
            raise DataError(
                f"{self.locate(index[row])} holds {ids[row, column]}, which is no token id. Write "
                "the file again."
            )
