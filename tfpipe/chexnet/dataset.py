"""Converted X-rays as a `Pipeline`."""

import shutil
from pathlib import Path
from typing import Any

from tfpipe.errors import DataError, check_choice
from tfpipe.pipeline import Pipeline
from tfpipe.records import index
from tfpipe.records.builder import from_records
from tfpipe.records.raw import FloatFeature, RawFeature
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike

VERSION = 1
MANIFEST = "manifest.json"
PIXELS, LABEL = "image/encoded", "label"


def manifest(data: PathLike) -> dict[str, Any]:
    """The classes, the image size, and each split's counts and shards."""
    if not Path(data, MANIFEST).is_file():
        raise DataError(f"{data} has no {MANIFEST}. Run `tfpipe convert`, and let it finish.")
    return cache.read_json(Path(data, MANIFEST), VERSION)


def load(
    data: PathLike, split: str = "train", *, global_batch_size: int, **options: Any
) -> Pipeline:
    """Batches of `image`, uint8 `(rows, size, size, 1)`, and `label`, float32 `(rows, classes)`.

    Its `columns` are `patient`, `label` and `image/filename`.

    Args:
        data: The folder that `convert` wrote.
        options: Those of `from_records`.
    """
    about = manifest(data)
    check_choice("split", split, list(about["splits"]))
    part, size = about["splits"][split], about["size"]
    files = [Path(data, name) for name in part["shards"]]
    for file in files:
        if not file.is_file():
            raise DataError(f"{file} is missing. Copy it again, or run `tfpipe convert` again.")
    spec = {
        PIXELS: RawFeature((size, size, 1), field="image"),
        LABEL: FloatFeature(len(about["classes"])),
    }
    options.setdefault("columns", ("patient", LABEL, "image/filename"))
    pipeline = from_records(files, spec, global_batch_size=global_batch_size, **options)
    if pipeline.source.identity != part["digest"]:
        raise DataError(
            f"The shards {Path(data, split)}-* aren't those of {MANIFEST}: they hold "
            f"{pipeline.num_examples:,} records, and it lists {part['count']:,}"
            f"{' others' if pipeline.num_examples == part['count'] else ''}. "
            "Copy them again, or run `tfpipe convert --overwrite`."
        )
    pipeline.source.unit, pipeline.source.classes = "images", tuple(about["classes"])
    return pipeline


def stage(data: PathLike, local: PathLike) -> Path:
    """A copy of `data` under `local`. One rank on each disk makes it, while the others wait."""
    about = manifest(data)
    copy = Path(local, f"tfpipe-{cache.digest(about)}")
    copy.mkdir(parents=True, exist_ok=True)
    with cache.taking_turns(copy / ".lock"):
        cache.remove_leftovers(copy)
        for name in (name for part in about["splits"].values() for name in part["shards"]):
            if not (copy / name).exists():
                with cache.atomic(copy / name, replace=False) as temporary:
                    shutil.copyfile(Path(data, name), temporary)
                index.write_index(copy / name)
        if not (copy / MANIFEST).exists():
            cache.write_json(copy / MANIFEST, about)
    return copy
