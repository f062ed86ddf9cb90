"""Reading tfpipe's own JSON and `.npz` files, which state their format's version."""

import io
import json
import zipfile
from typing import Any

from tfpipe.errors import DataError, UsageError
from tfpipe.parallel import parsing_safely
from tfpipe.storage import PathLike, handles


def read_npz(data: bytes) -> dict[str, Any]:
    """All arrays in the bytes of an `.npz` file. Damage of any kind raises `ValueError`."""
    import numpy as np

    try:
        # NumPy alone would act on a damaged header before the checksum is reached.
        if bad := zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise ValueError(f"the checksum of {bad} is wrong")
        with np.load(io.BytesIO(data)) as stored:
            return parsing_safely(lambda: dict(stored))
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
