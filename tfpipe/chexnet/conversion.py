"""`convert`: decodes and resizes every X-ray once, into TFRecord shards."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.arguments import check_int
from tfpipe.chexnet import dataset, splits
from tfpipe.chexnet.images import PREPARATION, check_size, read_grey
from tfpipe.chexnet.label_rows import IGNORED, Example
from tfpipe.chexnet.labels import Labels, read_labels
from tfpipe.chexnet.names import locate
from tfpipe.console import progress, say, warn
from tfpipe.distributed.group import Group, connect
from tfpipe.distributed.world import current_world, own_cores
from tfpipe.errors import DataError, StorageError, UsageError, indented_lines
from tfpipe.parallel import threaded_map
from tfpipe.plan.randomness import SPLIT, permutation
from tfpipe.records import shard_sets
from tfpipe.records.encoding import EncodedExample, encode
from tfpipe.records.files import shard_name
from tfpipe.records.shard_sets import Draft, PlannedShard
from tfpipe.storage import PathLike, files, folders, handles, identity, writing
from tfpipe.storage.handles import FileChanged
from tfpipe.storage.identity import digest

_DRAFTS, _BAD = ".converting", "bad-images.txt"

_DIFFERENT = "The ranks differ in their images, labels or options. Give all the same."

_Records = Callable[[Sequence[Example]], Iterator[EncodedExample | str]]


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
    join: PathLike | Sequence[PathLike] = (),
    join_on: str | Sequence[str] = (),
    where: str | Sequence[str] = (),
    image_column: str | None = None,
    patient_column: str | None = None,
    patient_pattern: str | None = None,
    split_column: str | None = None,
    findings_column: str | None = None,
    reader_column: str | None = None,
    classes: str | Sequence[str] = (),
    merge_rows: bool = False,
    min_readers: int = 1,
    uncertain: str | None = None,
    blank: str | None = None,
    no_patients: bool = False,
    unlabelled: str | None = None,
) -> dict[str, Any]:
    """Converts X-rays and their label table to TFRecord shards, and returns the manifest.

    Each image is decoded once, turned grey and resized. The patients are split into training,
    validation and test sets. If a conversion is interrupted, the same call finishes it, and nothing
    can be loaded until then. Under `mpirun` or `srun`, call it on every rank: the ranks divide the
    shards.

    - `images`: the folder of images, which is searched with all its subfolders.
    - `labels`: the label table. The arguments from `join` on describe it, as in `read_labels`.
    - `out`: a folder, or its URL in a bucket.
    - `size`: the side of the stored images in pixels, at most 4,096.
    - `seed`: decides the split by patient, and the order of the training records.
    - `train_list`, `val_list`, `test_list`: files of image names, in place of a random split.
    - `shards`: the number of training shards. By default, each holds about 128 MiB.
    - `workers`: the number of threads. The default is one for each core.
    - `skip_bad`: leave out images that are missing, unreadable or without labels.
    - `overwrite`: replace another conversion in `out`.

    Raises `DataError` for bad labels or images, or a patient in two splits. Raises `UsageError` for
    a wrong argument, or if `out` holds another conversion.
    """
    check_size(size)
    for name, value in (("shards", shards), ("workers", workers)):
        check_int(name, 1 if value is None else value)
    check_int("seed", seed, 0)
    lists = {"train": train_list, "val": val_list, "test": test_list}
    if split_column and any(lists.values()):
        raise UsageError("Give --split-column or lists of images, not both.")
    world, out = current_world(), files.path_as_text(out)
    threads, drafts = workers or own_cores(world), os.path.join(out, _DRAFTS)
    table = read_labels(
        labels,
        join=join,
        join_on=join_on,
        where=where,
        image_column=image_column,
        patient_column=patient_column,
        patient_pattern=patient_pattern,
        split_column=split_column,
        findings_column=findings_column,
        reader_column=reader_column,
        classes=classes,
        no_patients=no_patients,
        merge_rows=merge_rows,
        min_readers=min_readers,
        uncertain=uncertain,
        blank=blank,
        unlabelled=unlabelled or ("skip" if skip_bad else None),
    )
    say(str(table))
    paths, problems = locate((example.image for example in table.examples), images)
    present = [example for example in table.examples if example.image in paths]

    def records(examples: Sequence[Example]) -> Iterator[EncodedExample | str]:
        one = partial(_record, paths=paths, size=size)
        return threaded_map(one, examples, threads, depth=4 * threads, name="convert")

    def report_all_problems() -> None:
        # If most images are missing, the folder is wrong: say so without decoding the rest.
        if len(problems) < len(present):
            with progress("Checking the other images", len(present), "images") as advance:
                for record in records(present):
                    if isinstance(record, str):
                        problems.append(record)
                    advance(1)
        raise _bad_images(images, out, problems)

    with connect(world, "convert") as group, shard_sets.locked_folder(out, group):
        group.check_same(
            {
                "out": files.absolute(out),
                "problems": len(problems),
                "skip_bad": skip_bad,
                "overwrite": overwrite,
            },
            _DIFFERENT,
        )
        if problems and not (skip_bad and present):
            group.from_first(report_all_problems)

        parts = splits.split(present, seed, {name: path for name, path in lists.items() if path})
        if "train" in parts:
            parts["train"] = _shuffled(parts["train"], seed)
        first = len(next(iter(parts.values())))  # images in the training set, if there is one
        count = shards or -(-first * size**2 // shard_sets.SHARD_BYTES)
        group.check_same(
            {
                "size": size,
                "shards": count,
                "images": digest([[e.image for e in p] for p in parts.values()]),
            },
            _DIFFERENT,
        )
        planned, keys = _plan_shards(out, parts, count, size, paths, records, group)
        every = [shard for part in planned.values() for shard in part]
        by_name = sorted(present, key=lambda example: example.image)
        identity = {
            "key": digest([table.classes, keys]),
            "columns_key": hashlib.sha256(_columns(table, by_name)).hexdigest(),
        }
        if not overwrite and (earlier := group.from_first(lambda: _earlier(out, identity))):
            say(f"{out} already holds this conversion.")
            return earlier
        group.each(lambda: shard_sets.draft_share(drafts, every, world))

        def finish() -> dict[str, Any]:
            done = {name: shard_sets.drafts(drafts, part) for name, part in planned.items()}
            unreadable = [
                why for part in done.values() for d in part for why in d.left_out.values()
            ]
            problems.extend(unreadable)
            if unreadable and not skip_bad:
                raise _bad_images(images, out, problems)
            if problems:
                warn(f"{len(problems):,} images are left out.{indented_lines(problems, 10)}")
            kept = {name: _kept(name, parts[name], done[name]) for name in parts}
            columns = {name: _columns(table, kept[name]) for name in parts}
            manifest = {
                "version": dataset.VERSION,
                "classes": list(table.classes),
                "size": size,
                "preparation": PREPARATION,
                "seed": seed,
                "labels_sha256": hashlib.sha256(handles.read_bytes(labels)).hexdigest(),
                **identity,
                "skipped": len(problems),
                "splits": {k: _summary(kept[k], planned[k], done[k], columns[k]) for k in parts},
            }
            _publish(out, planned, done, columns, manifest)
            return manifest

        return group.from_first(finish)


def _shuffled(examples: list[Example], seed: int) -> list[Example]:
    """Shuffles the stored order, for other programs that read through a shuffle buffer."""
    examples = sorted(examples, key=lambda example: example.image)
    return [examples[i] for i in permutation(len(examples), SPLIT, seed, 2)]


def _plan_shards(
    out: str,
    parts: dict[str, list[Example]],
    count: int,
    size: int,
    paths: dict[str, str],
    records: _Records,
    group: Group,
) -> tuple[dict[str, list[PlannedShard]], list[str]]:
    """Each split's shards, and a digest of each shard's sources. The ranks share that work."""
    shards, first = [], len(next(iter(parts.values())))
    for name, examples in parts.items():
        total = min(len(examples), -(-count * len(examples) // first))
        cuts = [len(examples) * number // total for number in range(total + 1)]
        shards += [
            (name, shard_name(name, n, total), range(*cuts[n : n + 2])) for n in range(total)
        ]

    def key(name: str, title: str, numbers: range) -> str:
        some = (parts[name][number] for number in numbers)
        sources = [(e.image, e.patient, e.label, folders.stamp(paths[e.image])[:2]) for e in some]
        return identity.digest([title, size, sources])

    def read(name: str, numbers: Sequence[int]) -> Iterator[EncodedExample | str]:
        return records([parts[name][number] for number in numbers])

    rank, ranks = group.world.rank, group.world.size
    of_rank = group.each(lambda: [key(*shard) for shard in shards[rank::ranks]])
    keys = [of_rank[at % ranks][at // ranks] for at in range(len(shards))]
    planned: dict[str, list[PlannedShard]] = {name: [] for name in parts}
    for sources, (name, title, numbers) in zip(keys, shards, strict=True):
        own = identity.digest([sources, PREPARATION])
        planned[name].append(
            PlannedShard(os.path.join(out, title), own, numbers, partial(read, name))
        )
    return planned, keys


def _earlier(out: str, identity: dict[str, str]) -> dict[str, Any] | None:
    """The manifest, if `out` holds all of this conversion. Raises if it holds a different one.

    A manifest of tfpipe 0.1.0 may lack a key of `identity`, which then counts as equal.
    """
    there = {path for name in splits.SPLITS for path in shard_sets.existing(f"{out}/{name}")}
    if files.stat(os.path.join(out, dataset.MANIFEST)):
        manifest = dataset.manifest(out)
        if all(manifest.get(name, own) == own for name, own in identity.items()):
            parts = manifest["splits"]
            names = [name for part in parts.values() for name in part["shards"]]
            names += [dataset.columns_file(name) for name in parts if "columns" in parts[name]]
            return manifest if all(files.stat_all([os.path.join(out, n) for n in names])) else None
    elif not there or files.names_in(os.path.join(out, _DRAFTS)):
        return None
    raise UsageError(
        f"{out} holds a conversion of other images, labels or settings. "
        "Use another folder, or --overwrite."
    )


def _record(example: Example, paths: dict[str, str], size: int) -> EncodedExample | str:
    """The example's record, or the reason why its image can't be read."""
    try:
        pixels = read_grey(paths[example.image], size)
    except (StorageError, FileChanged):  # the image may be good
        raise
    except DataError as error:
        return str(error)
    fields = {
        dataset.NAME: example.image,
        "image/height": size,
        "image/width": size,
        dataset.PATIENT: example.patient,
        dataset.LABEL: dataset.as_stored(example.label),
        dataset.PIXELS: pixels.reshape(size, size, 1),
    }
    return encode(fields, example.image, last=dataset.PIXELS)


def _kept(name: str, examples: list[Example], done: list[Draft]) -> list[Example]:
    """The examples whose images were readable."""
    skipped = {number for draft in done for number in draft.left_out}
    if len(skipped) == len(examples):
        raise DataError(f"No image of the {name} split is readable. Replace them.")
    return [example for number, example in enumerate(examples) if number not in skipped]


def _columns(table: Labels, examples: list[Example]) -> bytes:
    place = {example.image: at for at, example in enumerate(table.examples)}
    rows = [place[example.image] for example in examples]
    return dataset.encode_columns(
        [
            (dataset.PATIENT, np.array([example.patient for example in examples], object)),
            (dataset.LABEL, np.array([example.label for example in examples], np.int8)),
            (dataset.NAME, np.array([example.image for example in examples], object)),
            *((name, values[rows]) for name, values in table.columns.items()),
        ]
    )


def _summary(
    examples: list[Example], shards: list[PlannedShard], done: list[Draft], columns: bytes
) -> dict[str, Any]:
    labels = np.array([example.label for example in examples], np.int8)
    return {
        "count": len(examples),
        "patients": len({example.patient for example in examples}),
        "positives": (labels == 1).sum(axis=0).tolist(),
        "ignored": (labels == IGNORED).sum(axis=0).tolist(),
        "shards": [os.path.basename(shard.path) for shard in shards],
        "digest": identity.digest([draft.index.digest for draft in done]),
        "columns": hashlib.sha256(columns).hexdigest(),
    }


def _publish(
    out: str,
    planned: dict[str, list[PlannedShard]],
    done: dict[str, list[Draft]],
    columns: dict[str, bytes],
    manifest: object,
) -> None:
    """Remove the manifest first and write it last, so that no reader mixes two conversions."""
    drafts = os.path.join(out, _DRAFTS)
    writing._check_still_owned(Path(out))
    files.remove(os.path.join(out, dataset.MANIFEST))
    for name in splits.SPLITS:
        shard_sets.remove(os.path.join(out, name))
        files.remove(os.path.join(out, dataset.columns_file(name)))
    for name in planned:
        shard_sets.publish(drafts, planned[name], done[name])
        with files.creating(os.path.join(out, dataset.columns_file(name))) as file:
            file.write(columns[name])
    with files.creating(os.path.join(out, dataset.MANIFEST)) as file:
        file.write(json.dumps(manifest, indent=2).encode() + b"\n")
    files.empty_folder(drafts)
    shutil.rmtree(drafts, ignore_errors=True)
    files.remove(os.path.join(out, _BAD))


def _bad_images(images: PathLike, out: str, problems: list[str]) -> DataError:
    with files.creating(path := os.path.join(out, _BAD)) as file:
        file.write(("\n".join(problems) + "\n").encode(errors="backslashreplace"))
    return DataError(
        f"{len(problems):,} images of the label table can't be read from {images}. Supply them, "
        f"or leave them out with --skip-bad. All are in {path}." + indented_lines(problems)
    )
