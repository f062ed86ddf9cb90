"""`tfpipe inspect` for TFRecord files: what they hold, and what is wrong with them."""

import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfpipe.console import progress, table
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, StorageError
from tfpipe.plan.randomness import permutation
from tfpipe.plots import Inspection
from tfpipe.records import examples
from tfpipe.records.files import survey
from tfpipe.records.framing import OVERHEAD
from tfpipe.records.index import Shard, open_shards
from tfpipe.records.store import RecordStore, all_records, some_records
from tfpipe.storage import files as storage
from tfpipe.storage.files import missing_shards

_SAMPLE = 64
_SHOWN = 16
_NO_EXAMPLES = "The records are not tf.train.Example messages."


def inspect(
    paths: Sequence[str], as_images: Callable[[list[storage.File], list[Any]], Inspection | None]
) -> Inspection:
    """Reads every record, to check its CRC. Features and pictures come from a random sample.

    `as_images` gets the sound files and that sample. It inspects encoded images, if they hold any.
    """
    listed = [_shards_at(path) for path in paths]
    shard_files, problems = survey([name for names in listed for name in names])
    for path, names in zip(paths, listed, strict=True):
        if names != [path]:
            problems += missing_shards(names, "*")
    intact = []
    sound_files = []
    rows = []
    with progress("Checking", len(shard_files), "files") as advance:
        for file, shard in zip(shard_files, _indexed(shard_files), strict=True):
            try:
                if isinstance(shard, DataError):
                    raise shard
                deque(all_records(RecordStore([shard])), 0)
                intact.append(shard)
                sound_files.append(file)
                kind = shard.index.compression.lower() or "plain"
                rows.append([file.name, kind, f"{len(shard):,}", f"{shard.index.size:,}"])
            except StorageError:
                raise
            except DataError as error:
                problems.append(str(error))
                rows.append([file.name, "damaged", "", ""])
            advance(1)
    text = table(["file", "kind", "records", "bytes, uncompressed"], rows)
    if not sum(map(len, intact)):
        return Inspection(f"{text}\n\n0 records.", problems, {})

    store = RecordStore(intact)
    sizes = store.sizes - OVERHEAD
    text += f"\n\n{len(store):,} records of {sizes.min():,} to {sizes.max():,} bytes.\n\n"
    sample = permutation(len(store), 0)[: max(1, min(_SAMPLE, 2**28 // store.sizes.max()))]
    records = some_records(store, sample)
    features = list(map(_features, records))
    images = {}
    for index, of_record in zip(sample[:_SHOWN], features, strict=False):
        image = _image(of_record)
        if image is not None:
            images[store.locate(index).rpartition("/")[2]] = image
    tables = [_describe(features), _describe_lists(list(map(examples.feature_lists, records)))]
    described = "\n\n".join(filter(None, tables))
    text += described or _NO_EXAMPLES
    decoded = as_images(sound_files, features)
    if decoded:
        return Inspection(f"{text}\n\n{decoded.text}", problems + decoded.problems, decoded.images)
    return Inspection(text, problems, images)


def _shards_at(path: str) -> list[str]:
    """The files in the folder `path`, except hidden ones and notes. `[path]` if it's no folder."""
    names = storage.names_in(path) if storage.is_folder(path) else []
    names = [n for n in names if n[0] != "." and not n.endswith((".json", ".txt", ".md"))]
    return [os.path.join(path, name) for name in names] or [path]


def _indexed(shard_files: Sequence[storage.File]) -> list[Shard | DataError]:
    """Each file's shard, or its error. It halves the set until each error is down to one file."""
    try:
        return [*open_shards(shard_files, World())]
    except StorageError:
        raise
    except DataError as error:
        half = len(shard_files) // 2
        if not half:
            return [error]
        return _indexed(shard_files[:half]) + _indexed(shard_files[half:])


def _features(record: bytes) -> dict[str, tuple[str, list]]:
    typed = examples.features(record)
    return {name: (kind, list(values)) for name, (kind, values) in typed.items()}


def _describe(sample: list[dict[str, tuple[str, list]]]) -> str:
    seen = defaultdict(list)
    for features in sample:
        for name, (kind, values) in features.items():
            seen[name, kind].append(values)
    rows = [[*key, *_sizes(key[1], lists), len(lists)] for key, lists in sorted(seen.items())]
    header = ["feature", "type", "values", "each", f"in how many of {len(sample)}"]
    return table(header, rows) if rows else ""


def _describe_lists(sample: list[dict[str, list[tuple[str, Any]]]]) -> str:
    rows = []
    for name in sorted({name for lists in sample for name in lists}):
        having = [lists[name] for lists in sample if name in lists]
        kinds = sorted({kind for steps in having for kind, _ in steps if kind})
        each = [values for steps in having for _, values in steps]
        sizes = _sizes("/".join(kinds), each or [()])
        rows.append([name, "/".join(kinds), _span(list(map(len, having))), *sizes, len(having)])
    header = ["feature list", "type", "steps", "values", "each", f"in how many of {len(sample)}"]
    return table(header, rows) if rows else ""


def _sizes(kind: str, lists: Sequence[Any]) -> tuple[str, str]:
    if kind == "bytes":
        lengths = [len(value) for values in lists for value in values]
    else:
        lengths = []
    return _span(list(map(len, lists))), f"{_span(lengths)} bytes" if lengths else ""


def _span(numbers: list[int]) -> str:
    return " to ".join(f"{n:,}" for n in sorted({min(numbers), max(numbers)}))


def _image(features: dict[str, tuple[str, list]]) -> np.ndarray | None:
    """The longest feature, if it is the pixels of a square."""

    def content(name: str) -> bytes | list:
        kind, values = features[name]
        return values[0] if kind == "bytes" and values else values

    data = max(map(content, features), key=len, default=b"")
    if isinstance(data, bytes):
        pixels = np.frombuffer(data, np.uint8)
    else:
        pixels = np.array(data)
    for channels in (1, 3):
        side = math.isqrt(len(pixels) // channels)
        if side >= 16 and side * side * channels == len(pixels):
            return pixels.reshape(side, side, channels).squeeze()
    return None
