"""The rule for every result that tfpipe writes: which existing file it may replace."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from tfpipe.errors import UsageError
from tfpipe.storage import PathLike, folders
from tfpipe.storage.retries import patiently

OVERWRITE = "Use another name, or overwrite=True (--overwrite)."


def check(
    outputs: Iterable[PathLike],
    inputs: Iterable[PathLike],
    is_own: Callable[[Path], bool],
    overwrite: bool = False,
    remedy: str = OVERWRITE,
) -> None:
    """Raises `UsageError` if writing `outputs` would destroy anything of the user's.

    An input is never replaced, under any name. Another file is, if `is_own` recognises it as
    tfpipe's earlier result, or with `overwrite`.
    """
    existing = [Path(path) for path in outputs if folders.exists(path)]
    check_not_inputs(existing, inputs)
    for path in existing:
        if not (
            overwrite or (folders.is_file(path) and (not folders.stamp(path)[0] or is_own(path)))
        ):
            raise UsageError(f"{path} is no result of tfpipe's, and would be lost. {remedy}")


def check_not_inputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    existing = [path for path in outputs if folders.exists(path)]
    read = {_inode(path) for path in inputs if folders.exists(path)} if existing else set()
    for path in existing:
        if _inode(path) in read:
            raise UsageError(f"{path} is one of the inputs, and would be lost. Use another name.")


def _inode(path: PathLike) -> tuple[int, int]:
    status = patiently(path, lambda: os.stat(path))
    return status.st_dev, status.st_ino
