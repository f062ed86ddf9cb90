"""Converted X-rays as a `Pipeline`."""

import os
from typing import Any

from tfpipe.errors import DataError, check_choice
from tfpipe.pipeline import Pipeline
from tfpipe.records.builder import from_records
from tfpipe.records.features import floats
from tfpipe.records.raw import RawFeature
from tfpipe.storage import cache, files, handles
from tfpipe.storage.cache import PathLike

VERSION = 1
MANIFEST = "manifest.json"
PIXELS, LABEL = "image/encoded", "label"


def manifest(data: PathLike) -> dict[str, Any]:
    """The classes, the image size, and each split's counts and shards."""
    if not (file := files.stat(os.path.join(data := files.named(data), MANIFEST))):
        raise DataError(f"{data} has no {MANIFEST}. Run `tfpipe convert`, and let it finish.")
    return cache.parse_json(handles.contents(file), file.name, VERSION)


def load(
    data: PathLike, split: str = "train", *, global_batch_size: int, **options: Any
) -> Pipeline:
    """Batches of `image`, uint8 `(rows, size, size, 1)`, and `label`, float32 `(rows, classes)`.

    Its `columns` are `patient`, `label` and `image/filename`.

    Args:
        data: The folder that `convert` wrote, or its copy in a bucket.
        options: Those of `from_records`.
    """
    about, data = manifest(data), files.named(data)
    check_choice("split", split, list(about["splits"]))
    part, size = about["splits"][split], about["size"]
    names = [os.path.join(data, name) for name in part["shards"]]
    spec = {
        PIXELS: RawFeature((size, size, 1), field="image"),
        LABEL: floats(LABEL, len(about["classes"])),
    }
    options.setdefault("columns", ("patient", LABEL, "image/filename"))
    try:
        pipeline = from_records(names, spec, global_batch_size=global_batch_size, **options)
    except DataError:
        for name, file in zip(names, files.stat_all(names), strict=True):
            if file is None:
                raise DataError(
                    f"{name} is missing. Copy it again, or run `tfpipe convert` again."
                ) from None
        raise
    if pipeline.source.identity != part["digest"]:
        raise DataError(
            f"The shards {os.path.join(data, split)}-* aren't those of {MANIFEST}: they hold "
            f"{pipeline.num_examples:,} records, and it lists {part['count']:,}"
            f"{' others' if pipeline.num_examples == part['count'] else ''}. "
            "Copy them again, or run `tfpipe convert --overwrite`."
        )
    pipeline.source.unit, pipeline.source.classes = "images", tuple(about["classes"])
    return pipeline
