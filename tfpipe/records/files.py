"""From a pattern or a list to the shards that it means."""

import glob
import os
from collections import Counter
from collections.abc import Iterable

from tfpipe.errors import DataError
from tfpipe.storage.cache import PathLike

Files = PathLike | Iterable[PathLike]


def is_remote(name: str) -> bool:
    return "://" in name


def list_shards(files: Files) -> list[str]:
    """Each pattern's matches in name order, and the patterns in the order given."""
    patterns = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not patterns:
        raise DataError("The list of files is empty. Pass at least one TFRecord file or pattern.")
    names = [name for pattern in patterns for name in _matches(os.fspath(pattern))]
    places = [name if is_remote(name) else os.path.abspath(name) for name in names]
    for place, count in Counter(places).items():
        if count > 1:
            raise DataError(f"{place} is listed {count} times. List each file once.")
    # NVIDIA DALI keeps its indexes as SHARD.idx, which a pattern for the shards also matches.
    known = set(names)
    return [name for name in names if not (name.endswith(".idx") and name[:-4] in known)]


def _matches(pattern: str) -> list[str]:
    if is_remote(pattern):
        import tensorflow as tf

        try:
            found = tf.io.gfile.glob(pattern)
        except tf.errors.OpError as error:
            raise DataError(f"TensorFlow can't list {pattern}: {error.message}") from error
    elif os.path.exists(pattern):  # a real name wins over its reading as a pattern
        found = [pattern]
    else:
        found = glob.glob(os.path.expanduser(pattern), recursive=True)
    if not found:
        raise DataError(f"No file matches {pattern}. Check the path, and the working directory.")
    for name in found:
        if not is_remote(name) and not os.path.isfile(name):
            raise DataError(
                f"{name} is not a file. Give a pattern for the shards, like DIR/train-*."
            )
    return sorted(found)
