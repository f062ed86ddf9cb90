"""`convert`: decodes and resizes every X-ray once, into TFRecord shards."""

import hashlib
import itertools
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe import tables
from tfpipe.arguments import check_int
from tfpipe.chexnet import dataset
from tfpipe.chexnet.image_names import is_image, locate, without_suffix
from tfpipe.chexnet.images import PIXELS_VERSION, check_size, is_in_colour, read_grey
from tfpipe.chexnet.labels import IGNORED, LabelledImage, Labels, read_labels
from tfpipe.console import progress, say, warn
from tfpipe.distributed.group import Group, connect
from tfpipe.distributed.world import current_world, own_cores
from tfpipe.errors import DataError, StorageError, UsageError, indented_lines, shortened
from tfpipe.imaging.file_names import matching_paths
from tfpipe.parallel import threaded_map
from tfpipe.plan.randomness import SPLIT, permutation
from tfpipe.records import shard_sets
from tfpipe.records.encoding import EncodedExample, encode
from tfpipe.records.files import shard_name
from tfpipe.records.shard_sets import Draft, PlannedShard
from tfpipe.storage import PathLike, files, folders, identity, writing
from tfpipe.storage.handles import FileChanged

_DRAFTS = ".converting"
_BAD = "bad-images.txt"
_SAMPLED = 100  # images that are looked at for colour

_DIFFERENT = "The ranks differ in their images, labels or options. Give all the same."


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
    grey: bool = False,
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
    - `grey`: convert a set that is mostly in colour, which loses the colour.

    Raises `DataError` for bad labels or images, or a patient in two splits. Raises `UsageError` for
    a wrong argument, for a set in colour, or if `out` holds another conversion.
    """
    check_size(size)
    for name, value in (("shards", shards), ("workers", workers)):
        check_int(name, 1 if value is None else value)
    check_int("seed", seed, 0)
    lists = {"train": train_list, "val": val_list, "test": test_list}
    if split_column and any(lists.values()):
        raise UsageError("Give --split-column or lists of images, not both.")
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

    world = current_world()
    out = files.path_as_text(out)
    with connect(world, "convert") as group, shard_sets.locked_folder(out, group):
        conversion = _Conversion(
            images=images,
            labels=labels,
            out=out,
            size=size,
            seed=seed,
            skip_bad=skip_bad,
            overwrite=overwrite,
            threads=workers or own_cores(world),
            group=group,
            table=table,
            paths=paths,
            problems=problems,
        )
        conversion.check_images(present)
        group.from_first(lambda: None if grey else conversion.check_grey())
        parts = split_by_patient(
            present, seed, {name: path for name, path in lists.items() if path}
        )
        if "train" in parts:
            parts["train"] = _shuffled(parts["train"], seed)
        return conversion.write(present, parts, shards)


@dataclass(frozen=True, kw_only=True)
class _Conversion:
    """One call of `convert`, once its labels are read. Every rank calls `check_images` and `write`.

    Attributes:
        paths: The file of each image that has one.
        problems: A line for each image that is missing or unreadable.
    """

    images: PathLike
    labels: PathLike
    out: str
    size: int
    seed: int
    skip_bad: bool
    overwrite: bool
    threads: int
    group: Group
    table: Labels
    paths: dict[str, str]
    problems: list[str]

    @property
    def drafts(self) -> str:
        return os.path.join(self.out, _DRAFTS)

    def check_images(self, present: list[LabelledImage]) -> None:
        """Raises `DataError` with all problems, if images are missing and may not be skipped."""
        options = {"skip_bad": self.skip_bad, "overwrite": self.overwrite}
        facts = {"out": files.absolute(self.out), "missing images": len(self.problems), **options}
        self.group.check_same(facts, _DIFFERENT)
        if self.problems and not (self.skip_bad and present):
            self.group.from_first(lambda: self._report_all_problems(present))

    def check_grey(self) -> None:
        """Raises `UsageError` if most of a sample of the images are in colour."""
        paths = sorted(self.paths.values())
        sample = [paths[place] for place in permutation(len(paths), SPLIT, 0, 3)[:_SAMPLED]]
        in_colour = threaded_map(is_in_colour, sample, self.threads, name="convert")
        coloured = list(itertools.compress(sample, in_colour))
        if not coloured:
            return
        seen = f"{len(coloured)} of {len(sample)} sampled images are in colour, as {coloured[0]} is"
        if 2 * len(coloured) >= len(sample):
            raise UsageError(
                f"{seen}, and convert stores grey. To keep the colour, read them with "
                "tfpipe.from_images. If it means nothing, give --grey."
            )
        warn(f"{seen}. They are stored in grey.")

    def write(
        self,
        present: list[LabelledImage],
        parts: dict[str, list[LabelledImage]],
        shards: int | None,
    ) -> dict[str, Any]:
        """Writes each split, unless `out` holds them already. Returns the manifest."""
        first = len(next(iter(parts.values())))  # images in the training set, if there is one
        count = shards or -(-first * self.size**2 // shard_sets.SHARD_BYTES)
        names = identity.digest([[example.image for example in part] for part in parts.values()])
        self.group.check_same({"size": self.size, "shards": count, "images": names}, _DIFFERENT)

        planned, keys = self._plan_shards(parts, count)
        by_name = sorted(present, key=lambda example: example.image)
        inputs = {
            "key": identity.digest([self.table.classes, keys]),
            "columns_key": hashlib.sha256(_columns(self.table, by_name)).hexdigest(),
        }
        if not self.overwrite:
            earlier = self.group.from_first(lambda: _earlier(self.out, inputs))
            if earlier:
                say(f"{self.out} already holds this conversion.")
                return earlier
        all_shards = list(itertools.chain(*planned.values()))
        self.group.each(lambda: shard_sets.draft_share(self.drafts, all_shards, self.group.world))
        return self.group.from_first(lambda: self._finish(parts, planned, inputs))

    def _records(self, examples: Sequence[LabelledImage]) -> Iterator[EncodedExample | str]:
        record = partial(_record, paths=self.paths, size=self.size)
        return threaded_map(record, examples, self.threads, depth=4 * self.threads, name="convert")

    def _report_all_problems(self, present: list[LabelledImage]) -> None:
        # If most images are missing, the folder is wrong: say so without decoding the rest.
        if len(self.problems) < len(present):
            with progress("Checking the other images", len(present), "images") as advance:
                for record in self._records(present):
                    if isinstance(record, str):
                        self.problems.append(record)
                    advance(1)
        raise _bad_images(self.images, self.out, self.problems)

    def _plan_shards(
        self, parts: dict[str, list[LabelledImage]], count: int
    ) -> tuple[dict[str, list[PlannedShard]], list[str]]:
        """Each split's shards, and a digest of each shard's sources. The ranks share that work.

        The first split gets `count` shards, and the others shards of the same size.
        """
        first = len(next(iter(parts.values())))
        shards = []
        for split, examples in parts.items():
            total = min(len(examples), -(-count * len(examples) // first))
            cuts = [len(examples) * number // total for number in range(total + 1)]
            for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
                shards.append((split, shard_name(split, number, total), range(start, stop)))

        def key(split: str, name: str, numbers: range) -> str:
            sources = []
            for example in parts[split][numbers.start : numbers.stop]:
                size_and_date = folders.stamp(self.paths[example.image])[:2]
                sources.append((example.image, example.patient, example.label, size_and_date))
            return identity.digest([name, self.size, sources])

        def read(split: str, numbers: Sequence[int]) -> Iterator[EncodedExample | str]:
            return self._records([parts[split][number] for number in numbers])

        world = self.group.world
        share = shards[world.rank :: world.size]
        of_rank = self.group.each(lambda: [key(*shard) for shard in share])
        keys = [of_rank[n % world.size][n // world.size] for n in range(len(shards))]
        planned: dict[str, list[PlannedShard]] = {split: [] for split in parts}
        for sources, (split, name, numbers) in zip(keys, shards, strict=True):
            path = os.path.join(self.out, name)
            draft = identity.digest([sources, PIXELS_VERSION])
            planned[split].append(PlannedShard(path, draft, numbers, partial(read, split)))
        return planned, keys

    def _finish(
        self,
        parts: dict[str, list[LabelledImage]],
        planned: dict[str, list[PlannedShard]],
        inputs: dict[str, str],
    ) -> dict[str, Any]:
        done = {split: shard_sets.drafts(self.drafts, planned[split]) for split in parts}
        drafts = itertools.chain(*done.values())
        unreadable = [reason for draft in drafts for reason in draft.left_out.values()]
        problems = self.problems + unreadable
        if unreadable and not self.skip_bad:
            raise _bad_images(self.images, self.out, problems)
        if problems:
            warn(f"{len(problems):,} images are left out.{indented_lines(problems, 10)}")

        columns = {}
        summaries = {}
        for split, examples in parts.items():
            kept = _kept(split, examples, done[split])
            columns[split] = _columns(self.table, kept)
            summaries[split] = _summary(kept, planned[split], done[split], columns[split])
        manifest = {
            "version": dataset.VERSION,
            "classes": list(self.table.classes),
            "size": self.size,
            "preparation": PIXELS_VERSION,
            "seed": self.seed,
            "labels_sha256": identity.sha256_of_files([self.labels]),
            **inputs,
            "skipped": len(problems),
            "splits": summaries,
        }
        _publish(self.out, planned, done, columns, manifest)
        return manifest


def _shuffled(examples: list[LabelledImage], seed: int) -> list[LabelledImage]:
    """Shuffles the stored order, for other programs that read through a shuffle buffer."""
    examples = sorted(examples, key=lambda example: example.image)
    return [examples[i] for i in permutation(len(examples), SPLIT, seed, 2)]


def _earlier(out: str, inputs: dict[str, str]) -> dict[str, Any] | None:
    """The manifest, if `out` holds all of this conversion. Raises if it holds a different one.

    A manifest of tfpipe 0.1.0 may lack a key of `inputs`, which then counts as equal.
    """
    there = {path for name in SPLITS for path in shard_sets.existing(f"{out}/{name}")}
    if files.stat(os.path.join(out, dataset.MANIFEST)):
        manifest = dataset.manifest(out)
        if not identity.changes(manifest, inputs):
            parts = manifest["splits"]
            names = [name for part in parts.values() for name in part["shards"]]
            names += [dataset.columns_file(name) for name in parts if "columns" in parts[name]]
            if all(files.stat_all([os.path.join(out, n) for n in names])):
                return manifest
            return None
    elif not there or files.names_in(os.path.join(out, _DRAFTS)):
        return None
    raise UsageError(
        f"{out} holds a conversion of other images, labels or settings. "
        "Use another folder, or --overwrite."
    )


def _record(example: LabelledImage, paths: dict[str, str], size: int) -> EncodedExample | str:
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


def _kept(name: str, examples: list[LabelledImage], done: list[Draft]) -> list[LabelledImage]:
    """The examples whose images were readable."""
    skipped = {number for draft in done for number in draft.left_out}
    if len(skipped) == len(examples):
        raise DataError(f"No image of the {name} split is readable. Replace them.")
    return [example for number, example in enumerate(examples) if number not in skipped]


def _columns(table: Labels, examples: list[LabelledImage]) -> bytes:
    place = {example.image: row for row, example in enumerate(table.examples)}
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
    examples: list[LabelledImage], shards: list[PlannedShard], done: list[Draft], columns: bytes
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
    writing.check_still_owned(Path(out))
    files.remove(os.path.join(out, dataset.MANIFEST))
    for name in SPLITS:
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
    path = os.path.join(out, _BAD)
    with files.creating(path) as file:
        file.write(("\n".join(problems) + "\n").encode(errors="backslashreplace"))
    return DataError(
        f"{len(problems):,} images of the label table can't be read from {images}. Supply them, "
        f"or leave them out with --skip-bad. All are in {path}." + indented_lines(problems, 10)
    )


SPLITS = ("train", "val", "test")


def split_by_patient(
    examples: Sequence[LabelledImage], seed: int, lists: Mapping[str, PathLike]
) -> dict[str, list[LabelledImage]]:
    """Splits as `lists` say, or else by the examples' own `split`, or else 70/10/20 by patient.

    A missing test or validation set is taken from the training patients, if there are any.
    """
    if lists and "test" not in lists:
        raise UsageError("A list for training or validation needs a test list beside it.")
    parts: dict[str, list[LabelledImage]] = _listed(examples, lists) if lists else {}
    if not lists:
        for example in examples:
            parts.setdefault(example.split or "train", []).append(example)
    if "train" in parts and "test" not in parts and examples[0].split:
        warn("No image is in the table's test split, so a fifth of the training patients are.")
    for number, (name, share) in enumerate((("test", 0.2), ("val", 1 / 8))):
        if "train" in parts and name not in parts:
            parts["train"], parts[name] = _hold_out(parts["train"], share, seed, number)

    splits_of = defaultdict(set)
    for name, part in parts.items():
        for example in part:
            splits_of[example.patient].add(name)
    leaks = [
        f"patient {shortened(patient)}: {', '.join(sorted(splits))}"
        for patient, splits in splits_of.items()
        if len(splits) > 1
    ]
    if leaks:
        source = "lists" if lists else "split column"
        raise DataError(
            f"Patients are in two splits. Correct the {source}.{indented_lines(leaks, 10)}"
        )
    for name in SPLITS:
        if name in parts and not parts[name]:
            raise DataError(
                f"The {name} split is empty. There must be at least 3 patients, and each list "
                "must name images of the label table."
            )
    return {name: parts[name] for name in SPLITS if name in parts}


def _hold_out(
    examples: Sequence[LabelledImage], share: float, seed: int, number: int
) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Holds out `share` of the patients. Returns the rest, and the held-out examples."""
    patients = sorted({example.patient for example in examples})  # the rows' order mustn't matter
    order = permutation(len(patients), SPLIT, seed, number)
    held = {patients[i] for i in order[: max(1, round(share * len(patients)))]}
    rest = [example for example in examples if example.patient not in held]
    return rest, [example for example in examples if example.patient in held]


def _listed(
    examples: Sequence[LabelledImage], lists: Mapping[str, PathLike]
) -> dict[str, list[LabelledImage]]:
    images = [example.image for example in examples]
    places = {name: _read_list(path, images) for name, path in lists.items()}
    parts = {name: [examples[place] for place in sorted(listed)] for name, listed in places.items()}
    taken = set().union(*places.values())
    rest = [example for place, example in enumerate(examples) if place not in taken]
    if "train" in parts and rest:
        warn(f"{len(rest):,} labelled images are in no list, such as {rest[0].image}; left out.")
    return {"train": rest} | parts


def _read_list(path: PathLike, images: Sequence[str]) -> set[int]:
    """The indices of the `images` that a file names. Lines that match none are skipped."""
    rows = (row.cells for row in tables.rows(path, spaces=True))
    listed = (next(filter(is_image, cells), cells[0]).strip() for cells in rows)
    names = list(dict.fromkeys(without_suffix(name).replace("\\", "/") for name in listed))
    places = matching_paths(names, images, is_image)
    for name, of_name in zip(names, places, strict=True):
        if len(of_name) > 1:
            raise DataError(
                f"{name} in {path} could be {images[of_name[0]]} or {images[of_name[1]]}. "
                "List the images with their folders."
            )
    return {of_name[0] for of_name in places if of_name}
