"""`convert`: decodes and resizes every X-ray once, into TFRecord shards."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe import plan
from tfpipe.chexnet import dataset, splits
from tfpipe.chexnet.images import locate, read_grey
from tfpipe.chexnet.labels import Example, read_labels
from tfpipe.console import progress, say, warn
from tfpipe.errors import DataError, UsageError, check_int, listing
from tfpipe.parallel import threaded
from tfpipe.records import framing, index, raw
from tfpipe.storage import cache, ownership
from tfpipe.storage.cache import PathLike
from tfpipe.world import allowed_cores, current_world

MAX_SIZE = 4096
_SHARD_BYTES = 2**27
_STAGING = ".converting"


@dataclass(frozen=True)
class _Shard:
    name: str
    examples: Sequence[Example]
    key: str  # of everything that decides its bytes


def convert(
    images: PathLike,
    labels: PathLike,
    out: PathLike,
    *,
    size: int = 256,
    seed: int = 0,
    train_list: PathLike | None = None,
    val_list: PathLike | None = None,
    test_list: PathLike | None = None,
    shards: int | None = None,
    workers: int | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes `train-`, `val-` and `test-` shards to `out`, and returns their manifest.

    The same call again finishes an interrupted conversion. Nothing can be loaded before the end.

    Args:
        train_list, val_list, test_list: Files of image names, in place of a random split.
        shards: Of the training set. The default makes them about 128 MiB.
        skip_bad: Leave missing and unreadable images out, where they would be an error.
        overwrite: Replace another conversion in `out`.
    """
    for name, value in (("size", size), ("shards", shards), ("workers", workers)):
        check_int(name, 1 if value is None else value)
    check_int("seed", seed, 0)
    if size > MAX_SIZE:
        raise UsageError(f"size must be at most {MAX_SIZE}, not {size}.")
    if current_world().size > 1:
        raise UsageError("Convert in one process, without mpirun or srun. It uses all its cores.")
    out, workers = Path(out), workers or len(allowed_cores())
    table = read_labels(labels)
    paths, problems = locate((example.image for example in table.examples), images)

    with cache.sole_writer(out):

        def pixels(example: Example) -> np.ndarray | DataError:
            try:
                return read_grey(paths[example.image], size)
            except DataError as error:
                return error

        def decoded(examples: Sequence[Example]) -> Any:
            return threaded(pixels, examples, workers, depth=4 * workers, name="convert")

        present = [example for example in table.examples if example.image in paths]
        if problems and not (skip_bad and present):
            if len(problems) < len(present):  # else the folder is wrong, and that can't wait
                with progress("Checking the other images", len(present), "images") as advance:
                    for result in decoded(present):
                        problems += [str(result)] if isinstance(result, DataError) else []
                        advance(1)
            raise _bad_images(images, out, problems)

        lists = {"train": train_list, "val": val_list, "test": test_list}
        parts = splits.split(present, seed, {name: path for name, path in lists.items() if path})
        count = shards or -(-len(parts["train"]) * size**2 // _SHARD_BYTES)
        planned = _plan_shards(parts, count, seed, size, paths)
        key = cache.digest([table.classes, [s.key for part in planned.values() for s in part]])
        if _is_converted(out, key, overwrite):
            say(f"{out} already holds this conversion.")
            return dataset.manifest(out)

        staging = out / _STAGING
        staging.mkdir(exist_ok=True)
        skipped: set[str] = set()
        with progress("Converting", sum(map(len, parts.values())), "images") as advance:
            for shard in (shard for part in planned.values() for shard in part):
                bad = _write(staging, shard, decoded, advance)
                skipped |= bad.keys()
                problems += bad.values()
        if skipped and not skip_bad:
            raise _bad_images(images, out, problems)
        if problems:
            warn(f"{len(problems):,} images are left out.{listing(problems, 10)}")

        manifest: dict[str, Any] = {
            "version": dataset.VERSION,
            "classes": list(table.classes),
            "size": size,
            "seed": seed,
            "labels_sha256": hashlib.sha256(Path(labels).read_bytes()).hexdigest(),
            "key": key,
            "skipped": len(problems),
            "splits": {name: _summary(name, part, skipped) for name, part in planned.items()},
        }
        _publish(out, [shard for part in planned.values() for shard in part], manifest)
    return manifest


def _plan_shards(
    parts: dict[str, list[Example]], count: int, seed: int, size: int, paths: dict[str, Path]
) -> dict[str, list[_Shard]]:
    planned: dict[str, list[_Shard]] = {}
    for name, examples in parts.items():
        if name == "train":  # for readers that shuffle through a buffer
            examples = sorted(examples, key=lambda example: example.image)
            examples = [examples[i] for i in plan.permutation(len(examples), plan.SPLIT, seed, 2)]
        total = min(len(examples), -(-count * len(examples) // len(parts["train"])))
        planned[name] = []
        for number in range(total):
            some = examples[len(examples) * number // total : len(examples) * (number + 1) // total]
            sources = [(e.image, e.patient, e.label, cache.stamp(paths[e.image])[:2]) for e in some]
            title = f"{name}-{number:05}-of-{total:05}"
            planned[name].append(_Shard(title, some, cache.digest([title, size, sources])))
    return planned


def _is_converted(out: Path, key: str, overwrite: bool) -> bool:
    if overwrite:
        return False
    if (out / dataset.MANIFEST).exists():
        manifest = dataset.manifest(out)
        if manifest["key"] == key:
            names = [name for part in manifest["splits"].values() for name in part["shards"]]
            return all((out / name).exists() for name in names)
    elif (out / _STAGING).exists() or not _shards_in(out):
        return False
    raise UsageError(
        f"{out} holds a conversion of other images, labels or settings. "
        "Use another folder, or --overwrite."
    )


def _shards_in(folder: Path) -> list[Path]:
    return [path for name in splits.SPLITS for path in folder.glob(f"{name}-?????-of-?????")]


def _write(
    staging: Path,
    shard: _Shard,
    decoded: Callable[[Sequence[Example]], Any],
    advance: Callable[[int], object],
) -> dict[str, str]:
    """Stages a shard unless it is there. Returns why each unreadable image is left out."""
    path, note = staging / shard.key, staging / f"{shard.key}.json"
    if path.exists() and note.exists() and not json.loads(note.read_bytes()):
        advance(len(shard.examples))
        return {}
    bad = {}
    note.unlink(missing_ok=True)
    with cache.atomic(path) as temporary, open(temporary, "wb") as file:
        for example, pixels in zip(shard.examples, decoded(shard.examples), strict=True):
            if isinstance(pixels, DataError):
                bad[example.image] = str(pixels)
            else:
                file.write(framing.frame(_record(example, pixels)))
            advance(1)
    cache.write_json(note, bad)
    return bad


def _record(example: Example, pixels: np.ndarray) -> bytes:
    features = {
        "image/filename": {"bytes_list": {"value": [example.image.encode()]}},
        "image/height": {"int64_list": {"value": [pixels.shape[0]]}},
        "image/width": {"int64_list": {"value": [pixels.shape[1]]}},
        "patient": {"bytes_list": {"value": [example.patient.encode()]}},
        dataset.LABEL: {"float_list": {"value": example.label}},
    }
    return raw.serialize(features, dataset.PIXELS, pixels.tobytes())


def _summary(name: str, shards: list[_Shard], skipped: set[str]) -> dict[str, Any]:
    kept = [e for shard in shards for e in shard.examples if e.image not in skipped]
    if not kept:
        raise DataError(f"No image of the {name} split is readable. Replace them.")
    return {
        "count": len(kept),
        "patients": len({example.patient for example in kept}),
        "positives": np.sum([example.label for example in kept], axis=0).tolist(),
        "shards": [shard.name for shard in shards],
    }


def _publish(out: Path, shards: list[_Shard], manifest: dict[str, Any]) -> None:
    """The manifest goes first and comes last, so no reader sees a mixture."""
    ownership.check_still_owned(out)
    (out / dataset.MANIFEST).unlink(missing_ok=True)
    for old in _shards_in(out):
        old.unlink()
        index.index_path(old).unlink(missing_ok=True)
    for shard in shards:
        os.replace(out / _STAGING / shard.key, out / shard.name)
        index.write_index(out / shard.name)
    for part in manifest["splits"].values():
        digests = [index.open_shard(str(out / name)).digest for name in part["shards"]]
        part["digest"] = cache.digest(digests)
    cache.write_json(out / dataset.MANIFEST, manifest)
    shutil.rmtree(out / _STAGING)
    (out / "bad-images.txt").unlink(missing_ok=True)


def _bad_images(images: PathLike, out: Path, problems: list[str]) -> DataError:
    with cache.atomic(out / "bad-images.txt") as temporary:
        temporary.write_text("\n".join(problems) + "\n", "utf-8", "backslashreplace")
    return DataError(
        f"{len(problems):,} images of the label table can't be read from {images}. Supply them, "
        f"or leave them out with --skip-bad. All are in {out / 'bad-images.txt'}."
        + listing(problems)
    )
