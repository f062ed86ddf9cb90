"""Each builder, over data in which every example can be recognised, for `test_contract`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import nibabel
import numpy as np
import tensorflow as tf

import tfpipe
from tests.images.common import as_folders, as_records, as_tars, encoded
from tests.support import example, flip_byte, write_records
from tfpipe import transforms


@dataclass
class Case:
    build: Callable  # (**options) -> Pipeline
    identify: Callable  # batch -> the examples' numbers, from the data alone
    damage: Callable  # spoils the data, and returns what the error must name


def records(folder, count, **fixed):
    cuts = [0, 1, 1, count // 5, count]  # uneven, and one is empty
    for file in range(4):
        numbers = range(cuts[file], cuts[file + 1])
        write_records(folder / f"part-{file}", (example(n=n, z=bytes(4096)) for n in numbers))

    def damage():
        flip_byte(folder / "part-3", 100)
        return "part-3, record 0"

    spec = {"n": tf.io.FixedLenFeature((), tf.int64), "z": tfpipe.RawFeature((4096,))}
    build = partial(tfpipe.from_records, folder / "part-*", spec, **fixed)
    return Case(build, lambda batch: np.asarray(batch["n"]), damage)


def written(folder, count):
    examples = [
        {"n": n, "z": np.zeros((8, 128), np.float32), "tags": [n] * (n % 3)} for n in range(count)
    ]
    names = tfpipe.write_records(examples, folder / "part", shards=3)

    def damage():
        flip_byte(names[0], 7 * os.path.getsize(names[0]) // (count // 3) + 2000)
        return "part-00000-of-00003, record 7"

    build = partial(tfpipe.from_records, folder / "part-*", "auto")
    return Case(build, lambda batch: np.asarray(batch["n"]), damage)


def images(folder, count, form):
    """The first row of each holds its number."""
    side = 8 if count < 100 else 64
    grain = np.random.default_rng(0).integers(256, size=(side, side), dtype=np.uint8)
    grain[0] = 0
    photos = [(f"{n:06}.png", "a", encoded(grain + np.uint8(n % 256), "png")) for n in range(count)]

    def damage():
        photos[7] = photos[7][0], "a", photos[7][2][:-20]
        form(folder / "images", photos)
        return r"(000007.png|record 7)\)? can't be decoded"

    build = partial(tfpipe.from_images, form(folder / "images", photos), channels=1)
    return Case(build, lambda batch: np.asarray(batch["image"])[:, 0, 0, 0].astype(int), damage)


def volumes(folder, count, cached=False):
    patients = {}
    sizes = [3, 17, 9, 1] * 2 + [60] * count
    for first, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
        if first < count:
            numbers = np.arange(first, min(first + size, count), dtype=np.float32)
            patients[f"P{first}"] = {"image": folder / f"{first}.nii.gz"}
            image = nibabel.Nifti1Image(np.tile(numbers, (32, 32, 1)), np.eye(4))
            nibabel.save(image, folder / f"{first}.nii.gz")

    def damage():
        flip_byte(folder / "3.nii.gz", -6)
        return "Patient P3: .*3.nii.gz"

    build = partial(tfpipe.from_volumes, patients, cache_dir=folder / "cache" if cached else None)
    return Case(build, lambda batch: np.asarray(batch["image"])[:, 0, 0, 0], damage)


def patches(folder, count, cached=False):
    """With one patch for each patient, or many in the test of memory."""
    each, patients = 1 if count < 100 else 100, {}
    for number in range(count // each):
        patients[f"P{number}"] = {"image": folder / f"{number}.nii.gz"}
        image = nibabel.Nifti1Image(np.full((9, 11, 20), number, np.float32), np.eye(4))
        nibabel.save(image, folder / f"{number}.nii.gz")

    def damage():
        flip_byte(folder / "7.nii.gz", -6)
        return "Patient P7: .*7.nii.gz"

    options = {"per_patient": each, "cache_dir": folder / "cache" if cached else None}
    build = partial(tfpipe.from_patches, patients, (8, 8, 16), **options)
    return Case(build, lambda batch: np.asarray(batch["image"])[:, 0, 0, 0, 0], damage)


def token_rows(count):
    """Lengths vary, and for the test of memory all are long."""
    return [[n] * (1 + n * 7 % 11 + 1000 * (count > 100)) for n in range(count)]


def first_tokens(batch):
    return np.asarray(batch["token_ids"])[:, 0]


def sequences(folder, count, **fixed):
    rows = token_rows(count)

    def damage():
        rows[7] = [7.5]
        return "Sequence 7"

    return Case(partial(tfpipe.from_sequences, rows, range(count), **fixed), first_tokens, damage)


def pairs(folder, count):
    case, targets = sequences(folder, count), [[1] * (n * 5 % 7) for n in range(count)]
    build = partial(tfpipe.from_sequences, case.build.args[0], buckets=3, targets=targets)
    return Case(build, case.identify, case.damage)


def text(folder, count):
    lines = [
        "text,label",
        *(" ".join([str(row[0])] * len(row)) + ",a" for row in token_rows(count)),
    ]
    (folder / "t.csv").write_text("\n".join(lines))

    def damage():
        (folder / "t.csv").write_text("\n".join([*lines[:9], "no number,a", *lines[9:]]))
        return "t.csv, line 10"

    def tokenizer(text):
        return list(map(int, text.split()))

    build = partial(tfpipe.from_text, folder / "t.csv", tokenizer, tokenizer_key="numbers")
    return Case(build, first_tokens, damage)


def windows(folder, count):
    """The last window of each of two files is short."""
    length = 4 if count < 100 else 1024
    for name, numbers in zip("ab", np.split(np.arange(count, dtype="<i4"), [20]), strict=True):
        np.save(folder / f"{name}.npy", np.repeat(numbers, length))

    def damage():
        ids = np.load(folder / "a.npy")
        ids[7 * length + 1] = -5
        np.save(folder / "a.npy", ids)
        return "a.npy, the window from token 28 holds -5"

    return Case(partial(tfpipe.from_tokens, folder, length), first_tokens, damage)


class Numbers:
    def __init__(self, count):
        self.count, self.bad = count, None

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        if number == self.bad:
            raise OSError("unreadable")
        return {"n": np.full(512, number), "drawn": np.random.random()}


def source(folder, count, **fixed):
    numbers = Numbers(count)

    def damage():
        numbers.bad = 7
        return "(?s)item 7.*unreadable"

    build = partial(tfpipe.from_source, numbers, **fixed)
    return Case(build, lambda batch: np.asarray(batch["n"])[:, 0], damage)


def arrays(folder, count):
    table = {"n": np.arange(count)[:, None] * np.ones(512, int), "name": ["a"] * count}

    def damage():
        table["name"][7] = None
        return "Item 7, field 'name'"

    return Case(partial(tfpipe.from_source, table), lambda b: np.asarray(b["n"])[:, 0], damage)


class Rows(tfpipe.Source):
    """A format of a user's own."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return self.path.stat().st_size // 4096

    def read(self, requests):
        with open(self.path, "rb") as file:
            for rows in requests:
                read = [os.pread(file.fileno(), 4096, 4096 * n) for n in rows.index]
                values = np.frombuffer(b"".join(read), np.int64).reshape(-1, 512)
                if (values < 0).any():
                    raise ValueError("a negative value")
                yield {"n": values}


def custom(folder, count):
    np.repeat(np.arange(count), 512).tofile(folder / "rows")

    def damage():
        flip_byte(folder / "rows", 7 * 4096 + 7)
        return r"(?s)Rows.read failed on the examples .*\b7\b.*a negative value"

    build = partial(tfpipe.from_source, Rows(folder / "rows"))
    return Case(build, lambda batch: np.asarray(batch["n"])[:, 0], damage)


def iterable(folder, count):
    case = source(folder, count)
    numbers = case.build.args[0]
    stream = partial(
        tfpipe.from_iterable, lambda: map(numbers.__getitem__, range(count)), shuffle_buffer=20
    )
    return Case(stream, case.identify, case.damage)


BUILDERS = {
    "source": source,
    "arrays in memory": arrays,
    "custom source": custom,
    "iterable": iterable,
    "sequences": partial(sequences, buckets=3),
    "noisy sequences": partial(sequences, buckets=None),
    "sequences with targets": pairs,
    "text": text,
    "token windows": windows,
    "volumes": volumes,
    "cached volumes": partial(volumes, cached=True),
    "patches": patches,
    "cached patches": partial(patches, cached=True),
    "records": records,
    "records in runs": partial(records, run_length=3),
    "written records": written,
    "image files": partial(images, form=as_folders),
    "images in tars": partial(images, form=as_tars),
    "images in records": partial(images, form=as_records),
}


def most(data):
    """Leaves out some examples, but none that a `damage` spoils."""
    return data.select(data.index % 6 != 5)


def fold(data):
    pairs = data.split(3, by=data.index // 2, stratify=data.index % 2)
    return next(rest for rest, _ in pairs if {7, 10} <= set(rest.index))


def mixture(data):
    return tfpipe.mix([data, data.select(range(1, 17))], [2, 1])


# Each takes a builder's pipeline. Joins take it twice, so that both parts can be identified.
OPERATIONS = {
    "alone": lambda data: data,
    "select": most,
    "split": fold,
    "sample": lambda data: data.sample(
        tfpipe.sources.weighted(np.where(data.index < 12, 30, data.index % 2), len(data.index))
    ),
    "concat": lambda data: tfpipe.concat([most(data), data]),
    "mix": mixture,
    "fold of a selection of a mixture": lambda data: fold(most(mixture(data))),
}


def paint(example, rng):
    return {**example, "picture": rng.integers(256, size=(6, 8, 1), dtype=np.uint8)}


def painted(data, *steps):
    """With a picture that a function draws, and that steps of ours change."""
    return data.transform(paint, *steps, transforms.Noise(), images="picture", masks=[])


def transformed_mixture(data):
    turned = painted(data, transforms.Affine(rotate=30))
    flipped = painted(data.select(range(1, 17)), transforms.Flip("x"))
    mixed = tfpipe.mix([turned, flipped], [2, 1])
    return mixed.transform(transforms.Gamma(), images="picture", masks=[])


# Each of these has the order of the operation that its name ends with.
OPERATIONS |= {
    "transformed alone": lambda data: painted(data, transforms.Affine(rotate=30)),
    "transformed mix": transformed_mixture,
    "transformed select": lambda data: painted(most(data)),
    "transformed split": lambda data: fold(painted(data)),
    "transformed sample": lambda data: OPERATIONS["sample"](painted(data)),
    "transformed concat": lambda data: OPERATIONS["concat"](painted(data)),
}
