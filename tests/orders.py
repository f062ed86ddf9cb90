"""Pipelines whose batches stored runs depend on, beside those of `builders`."""

import hashlib
import json
import random

import nibabel
import numpy as np

import tfpipe
from tests import builders
from tests.support import batches
from tfpipe import World, sources, volumes

COUNT, BATCH = 53, 12
LABELS = np.arange(COUNT) % 7 // 5


class Drawing:
    def __len__(self):
        return COUNT

    def __getitem__(self, number):
        return np.array([random.getrandbits(32), np.random.randint(2**31)])


def drawing_collate(items):
    return {"x": np.stack(items) + random.getrandbits(8)}


def scans(folder):
    patients = {}
    for number, depth in enumerate([9, 4, 14, 7, 11, 3, 12, 8, 6, 10]):
        mask = np.zeros((4, 4, depth), np.uint8)
        mask[1, 1, 1 : depth // 2 + 1] = 1
        image = np.arange(mask.size, dtype=np.float32).reshape(mask.shape) + number
        patients[f"P{number}"] = {
            "image": folder / f"{number}.nii",
            "mask": folder / f"m{number}.nii",
        }
        for voxels, path in zip((image, mask), patients[f"P{number}"].values(), strict=True):
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)
    return patients


def share(world):
    return range(1000 * world.rank, 1000 * world.rank + 20 + 13 * world.rank)


def self_shuffling():
    return random.sample(range(COUNT), COUNT)


def of(builder, *arguments, **fixed):
    return lambda folder, **options: builder(*arguments, **fixed, **options)


def of_case(name, **fixed):
    return lambda folder, **options: builders.BUILDERS[name](folder, COUNT).build(
        **fixed, **options
    )


def of_scans(slices=None, cached=False, **fixed):
    return lambda folder, **options: tfpipe.from_volumes(
        scans(folder), slices, folder / "cache" if cached else None, **fixed, **options
    )


NUMBERS, ROWS = np.arange(COUNT), builders.token_rows(COUNT)
ORDERS = {
    "seeds of records": of_case("records"),
    "seeds of text": of_case("text"),
    "records in long runs": of_case("records", run_length=2, remainder="drop"),
    "records in order": of_case("records", shuffle=False),
    "arrays": of(tfpipe.from_source, {"x": NUMBERS, "y": LABELS}),
    "three million": of(tfpipe.from_source, range(3_000_000)),
    "draws of items": of(tfpipe.from_source, Drawing()),
    "draws of collate": of(tfpipe.from_source, Drawing(), collate=drawing_collate),
    "weighted": of(tfpipe.from_source, Drawing(), sampler=sources.weighted(NUMBERS, 40)),
    "balanced": of(tfpipe.from_source, NUMBERS, sampler=sources.balanced(LABELS)),
    "listed": of(tfpipe.from_source, NUMBERS, sampler=[5, 3, 3, 50] * 7),
    "drawing sampler": of(tfpipe.from_source, NUMBERS, sampler=lambda epoch: self_shuffling()),
    "max_tokens": of(tfpipe.from_sequences, ROWS * 4, buckets=4, max_tokens=140),
    "max_tokens, dropped": of(tfpipe.from_sequences, ROWS * 4, max_tokens=140, remainder="drop"),
    "buckets=None": of(tfpipe.from_sequences, ROWS, buckets=None, noise=0.3),
    "listed buckets": of(tfpipe.from_sequences, ROWS, buckets=[3, 8], pad_to_multiple_of=2),
    "sequences in order": of(tfpipe.from_sequences, ROWS, buckets=2, shuffle=False),
    "stream": of(tfpipe.from_iterable, lambda: range(COUNT), shuffle_buffer=9),
    "stream, dropped": of(tfpipe.from_iterable, lambda: range(COUNT), remainder="drop"),
    "stream that draws": of(tfpipe.from_iterable, self_shuffling, shuffle=False),
    "stream in shares": of(tfpipe.from_iterable, share, shuffle_buffer=9),
    "stream in shares, dropped": of(tfpipe.from_iterable, share, remainder="drop"),
    "Foreground": of_scans(volumes.Foreground(empty=0.4)),
    "cached Foreground": of_scans(volumes.Foreground(empty=0.4), cached=True),
    "few lanes": of_scans(patients_in_memory=3, remainder="drop"),
    "many lanes": of_scans([2, 0, 1], cached=True, patients_in_memory=24),
    "scans in order": of_scans(shuffle=False),
}


def build(name, folder, world=None):
    return ORDERS[name](folder, global_batch_size=BATCH, seed=5, world=world or World(1, 2))


def digest(data):
    """Of the rows, their shapes, their own draws and the seeds of two `random_map`s."""
    data = data.random_map(lambda batch, seeds: {**batch, "first": seeds})
    data = data.random_map(lambda batch, seeds: {**batch, "second": seeds})
    if data.steps_per_epoch < 1000:
        steps = batches(data.dataset(2))
    else:
        starts = (0, 200_000, data.steps_per_epoch - 2)
        steps = [b for start in starts for b in batches(data.dataset(2, start).take(4))]
    names = ("index", "valid", "first", "second", "x", "padding_mask", "slice")
    rows = [[batch[name].tolist() for name in names if name in batch] for batch in steps]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]
