"""tfpipe's own JSON and `.npz` files, with their versions and checksums; `.npy` headers."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from fastcrc import crc32

from tfpipe.errors import DataError, UsageError
from tfpipe.parallel import retrying_numpy_parse
from tfpipe.storage import PathLike, handles


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, Any]:
    """The shape, whether it is in Fortran's order, and the dtype. The file is left at the data."""
    from numpy.lib import format as npy

    is_version_1 = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    start = file.tell()

    def parse() -> tuple[tuple[int, ...], bool, Any]:
        file.seek(start)
        return read(file)

    return retrying_numpy_parse(parse)


def read_npz(data: bytes) -> dict[str, Any]:
    """All arrays in the bytes of an `.npz` file. Damage of any kind raises `ValueError`."""
    import numpy as np

    try:
        # NumPy alone would act on a damaged header before the checksum is reached.
        bad = zipfile.ZipFile(io.BytesIO(data)).testzip()
        if bad:
            raise ValueError(f"the checksum of {bad} is wrong")
        with np.load(io.BytesIO(data)) as stored:
            return retrying_numpy_parse(lambda: dict(stored))
    except MemoryError:
        raise
    except Exception as error:  # zipfile raises about ten types for a damaged file
        raise ValueError(str(error)) from error


def read_json(path: PathLike, newest: int) -> dict[str, Any]:
    """Reads one of tfpipe's JSON files, whose `version` may be up to `newest`."""
    return parse_json(handles.read_bytes(path), path, newest)


def parse_json(data: bytes, path: PathLike, newest: int) -> dict[str, Any]:
    try:
        value = json.loads(data)
        version = int(value["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is damaged, or was not written by tfpipe ({error!r}).") from error
    check_version(path, version, newest)
    return value


def check_version(path: PathLike, version: int, newest: int) -> None:
    if version > newest:
        raise UsageError(
            f"{path} has format version {version}, and this tfpipe reads up to {newest}. "
            "Upgrade tfpipe."
        )


def with_checksum(value: object, length: int = 0) -> bytes:
    """A JSON value after its checksum, padded to at least `length` bytes."""
    data = json.dumps(value, separators=(",", ":")).encode().ljust(length - 8)
    return b"%08x" % crc32.iscsi(data) + data


def parse_checked(data: bytes) -> Any:
    """The reverse of `with_checksum`. It raises `ValueError` for damage."""
    if data[:8] != b"%08x" % crc32.iscsi(data[8:]):
        raise ValueError("its checksum is wrong")
    return json.loads(data[8:])


def write_value(value: object, path: Path) -> None:
    path.write_bytes(with_checksum(value))


def read_value(path: Path) -> Any:
    return parse_checked(handles.read_bytes(path))


def write_arrays(arrays: Mapping[str, Any], path: Path) -> None:
    import numpy as np

    with open(path, "wb") as file:  # given a path, NumPy would add a suffix
        np.savez(file, **arrays)


def read_arrays(path: PathLike) -> dict[str, Any]:
    return read_npz(handles.read_bytes(path))
