"""What a set of TFRecord files holds, and what is wrong with it."""

import io
import math
from collections import defaultdict, deque
from contextlib import suppress

import numpy as np
from PIL import Image

from tfpipe import plan
from tfpipe.console import progress, table
from tfpipe.errors import DataError
from tfpipe.plots import Findings
from tfpipe.records.examples import features as features_of
from tfpipe.records.files import Files, list_shards
from tfpipe.records.index import open_shard
from tfpipe.records.store import OpenStore, Store, all_records

_SAMPLE, _SHOWN = 64, 16


def inspect(files: Files) -> Findings:
    """Reads every record, to check its CRC. Features and images come from a random sample."""
    names, intact, rows, problems = list_shards(files), [], [], []
    with progress("Checking", len(names), "files") as advance:
        for name in names:
            try:
                shard = open_shard(name)
                deque(all_records(Store([shard])), 0)
                intact.append(shard)
                size = f"{shard.offsets[-1]:,}"
                rows.append([name, shard.compression.lower() or "plain", f"{len(shard):,}", size])
            except DataError as error:
                problems.append(str(error))
                rows.append([name, "damaged", "", ""])
            advance(1)
    text = table(["file", "kind", "records", "bytes, uncompressed"], rows)
    if not sum(map(len, intact)):
        return Findings(f"{text}\n\n0 records.", problems, {})

    store = Store(intact)
    sizes = store.sizes - 16
    text += f"\n\n{len(store):,} records of {sizes.min():,} to {sizes.max():,} bytes.\n\n"
    sample = plan.permutation(len(store), 0)[: max(1, min(_SAMPLE, 2**28 // store.sizes.max()))]
    examples = list(map(_features, OpenStore(store).read(sample)))
    images = {}
    for index, features in zip(sample[:_SHOWN], examples, strict=False):
        if (image := _image(features)) is not None:
            images[store.locate(index).rpartition("/")[2]] = image
    return Findings(text + _describe(examples), problems, images)


def _features(record: bytes) -> dict[str, tuple[str, list]]:
    return {name: (kind, list(values)) for name, (kind, values) in features_of(record).items()}


def _describe(examples: list[dict[str, tuple[str, list]]]) -> str:
    seen = defaultdict(list)
    for features in examples:
        for name, (kind, values) in features.items():
            seen[name, kind].append(values)
    if not seen:
        return "The records are not tf.train.Example messages."

    def span(numbers: list[int]) -> str:
        return " to ".join(f"{n:,}" for n in sorted({min(numbers), max(numbers)}))

    rows = []
    for (name, kind), lists in sorted(seen.items()):
        lengths = [len(value) for values in lists for value in values if kind == "bytes"]
        about = f"{span(lengths)} bytes" if lengths else ""
        rows.append([name, kind, span(list(map(len, lists))), about, len(lists)])
    return table(["feature", "type", "values", "each", f"in how many of {len(examples)}"], rows)


def _image(features: dict[str, tuple[str, list]]) -> np.ndarray | None:
    """The longest feature, if it is an encoded image or the pixels of a square."""

    def content(name: str) -> bytes | list:
        kind, values = features[name]
        return values[0] if kind == "bytes" and values else values

    data = max(map(content, features), key=len, default=b"")
    if isinstance(data, bytes):
        with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            image = Image.open(io.BytesIO(data))
            return np.asarray(image if image.mode[0] in "ILF" else image.convert("RGB"))
    pixels = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.array(data)
    for channels in (1, 3):
        side = math.isqrt(len(pixels) // channels)
        if side >= 16 and side * side * channels == len(pixels):
            return pixels.reshape(side, side, channels).squeeze()
    return None
