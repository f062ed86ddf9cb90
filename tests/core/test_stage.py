"""`Pipeline.transform`: sizes, users' functions, threads and workers. See also test_contract."""

import hashlib
import io
import json
import os
import random
import threading
import time

import cv2
import h5py
import nibabel
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfpipe
from tests.support import ROOT, batches, column, example, wait_for, write_records
from tests.transforms.common import changed, noise
from tfpipe import DataError, UsageError, World
from tfpipe import transforms as T
from tfpipe.core import transformed
from tfpipe.core.steps import Draws
from tfpipe.transforms.pictures import Frame

PHOTOS = [noise((20 + 3 * n, 50 - 2 * n, 3), seed=n) for n in range(11)]
SIZED = T.Resize(12), T.CenterCrop(10)
AUGMENTING = T.RandomResizedCrop(10), T.Flip("x"), T.Contrast(), T.Noise(), T.RandAugment()


def photos(**options):
    items = [{"image": photo, "label": n} for n, photo in enumerate(PHOTOS)]
    return tfpipe.from_source(items, **{"global_batch_size": 4, **options})


def numbers(count=12, **options):
    return tfpipe.from_source(
        {"x": np.arange(count)}, global_batch_size=2, shuffle=False, **options
    )


def images_of(data, epochs=2):
    return column(list(data.batches(epochs)), "image")


def png(photo):
    file = io.BytesIO()
    Image.fromarray(photo).save(file, "png")
    return file.getvalue()


def decode(example, rng):
    return {"image": Image.open(io.BytesIO(example["png"]))}


class Listed(tfpipe.Source):
    def __init__(self, pictures, **attributes):
        self.pictures = pictures
        vars(self).update(attributes)

    def __len__(self):
        return len(self.pictures)

    def read(self, requests):
        for rows in requests:
            yield {"image": [self.pictures[n] for n in rows.index]}


def of_records(folder, parse, **options):
    path = write_records(folder / "photos", [example(png=png(photo)) for photo in PHOTOS])
    return tfpipe.from_records(path, parse, **options)


def parse_png(record):
    spec = {"png": tf.io.FixedLenFeature((), tf.string)}
    return {"image": tf.io.decode_png(tf.io.parse_single_example(record, spec)["png"], 3)}


OF_ANY_SIZE = {
    "items": lambda folder, **options: photos(**options),
    "items on threads": lambda folder, **options: photos(workers=2, threads=True, **options),
    "a list in a dict": lambda folder, **options: tfpipe.from_source({"image": PHOTOS}, **options),
    "a Source": lambda folder, **options: tfpipe.from_source(Listed(PHOTOS), **options),
    "a stream": lambda folder, **options: tfpipe.from_iterable(
        lambda: ({"image": photo} for photo in PHOTOS), **options
    ),
    "a parse function": lambda folder, **options: of_records(folder, parse_png, **options),
    "a step": lambda folder, **options: of_records(folder, "auto", **options).transform(decode),
    "a join": lambda folder, **options: tfpipe.concat(
        [photos(**options).select(range(5)), photos(**options).select(range(5, 11))]
    ),
}


@pytest.mark.parametrize("builder", OF_ANY_SIZE)
def test_examples_may_differ_in_size_before_the_steps(builder, tmp_path):
    data = OF_ANY_SIZE[builder](tmp_path, global_batch_size=4)
    sized = data.transform(*SIZED)
    assert sized.epoch(0).element_spec["image"].shape == (4, 10, 10, 3)
    assert json.loads(json.dumps(sized.fingerprint)) == sized.fingerprint
    steps = batches(sized.epoch(0))
    wanted = [changed(PHOTOS[n % 11], *SIZED) for n in column(steps, "index")]
    np.testing.assert_array_equal(column(steps, "image"), wanted)
    with pytest.raises(DataError, match="must agree: add one such as CenterCrop"):
        list(data.transform(T.Resize(12)).batches())
    with pytest.raises(DataError, match=r"transform\(\)|CenterCrop"):
        list(data.batches())


class Watched:
    """A picture on disk, which notes the boxes that are read."""

    def __init__(self, pixels):
        self.pixels, self.shape, self.dtype, self.read = pixels, pixels.shape, pixels.dtype, []

    def __getitem__(self, box):
        self.read.append(self.pixels[box].size)
        return self.pixels[box]


def test_only_the_box_that_is_needed_is_read(tmp_path):
    pixels = noise((1000, 1200, 3))
    steps = T.RandomResizedCrop(32, area=(0.001, 0.005)), T.Affine(30), T.Elastic(2), T.Gamma()

    def images(picture, **options):
        known = {"fields": {"image": tfpipe.Field((9, 9, 3), "uint8")}, "identity": "a slide"}
        data = tfpipe.from_source(Listed([picture] * 8, **known), global_batch_size=4)
        return images_of(data.transform(*steps, **options), 1)

    watched, wanted = Watched(pixels), images(pixels)
    np.testing.assert_array_equal(images(watched), wanted)
    assert len(watched.read) == 8 and max(watched.read) < pixels.size / 40
    with h5py.File(tmp_path / "slide.h5", "w") as file:
        stored = file.create_dataset("slide", data=pixels)
        np.testing.assert_array_equal(images(stored), wanted)
        np.testing.assert_array_equal(images(stored, workers=1), wanted)


def test_threads_chunks_and_workers_change_no_pixel(monkeypatch):
    wanted = images_of(photos().transform(*AUGMENTING))
    np.testing.assert_array_equal(images_of(photos().transform(*AUGMENTING, workers=2)), wanted)
    in_turn = photos().transform(*AUGMENTING[:1]).transform(*AUGMENTING[1:])
    np.testing.assert_array_equal(images_of(in_turn), wanted)
    assert in_turn.fingerprint == photos().transform(*AUGMENTING, workers=2).fingerprint
    for threads, rows in ((1, 256), (7, 1)):
        monkeypatch.setattr(transformed, "own_cores", lambda world, threads=threads: threads)
        monkeypatch.setattr(transformed, "_CHUNK_ROWS", rows)
        np.testing.assert_array_equal(images_of(photos().transform(*AUGMENTING)), wanted)


def test_an_examples_pixels_dont_depend_on_the_batch_or_the_selection():
    def by_index(data):
        steps = list(data.batches())
        return dict(zip(column(steps, "index").tolist(), column(steps, "image"), strict=True))

    wanted = by_index(photos().transform(*AUGMENTING))
    np.testing.assert_equal(by_index(photos(global_batch_size=3).transform(*AUGMENTING)), wanted)
    some = by_index(photos().select([9, 2]).transform(*AUGMENTING))
    np.testing.assert_equal(some, {n: wanted[n] for n in (2, 9)})


GOLDEN_STEPS = [
    T.Flip("xy"), T.Affine(10, 0.1, 0.1, p=0.8), T.Elastic(cells=1),
    T.RandomResizedCrop((8, 8), p=0.8),
    T.Brightness(p=0.8), T.Contrast(), T.Gamma(), T.Noise(), T.Blur(), T.LowResolution(),
    T.Colour(hue=9), T.Erase(), T.RandAugment(p=0.8),
]  # fmt: skip


def test_the_draws_are_the_released_ones():
    """Stored runs depend on them. A new step adds a line, and no line ever changes."""
    draws = Draws(np.arange(24, dtype=np.uint64) * np.uint64(2**59 + 12345), 2)
    sizes = np.tile([[30, 50], [64, 64], [10, 90]], (8, 1))
    frame = Frame(sizes, "yx")

    def numbers_of(step):
        if hasattr(step, "move"):
            return [part for part in step.move(draws, frame)[:3] if part is not None]
        if hasattr(step, "choices"):
            return step.choices(draws)
        if isinstance(step, T.Blur):  # it has one for each axis
            return [sigma for sigma, _ in step.draw(draws, frame)]
        return [-1 if drawn is None else drawn for drawn in step.draw(draws, frame)]

    def digest(parts):
        text = str([(np.round(np.array(part, float), 7) + 0.0).tolist() for part in parts])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    found = {json.dumps(step.settings()): digest(numbers_of(step)) for step in GOLDEN_STEPS}
    volumes = Frame(np.tile([[30, 50, 40], [64, 64, 8]], (12, 1)), "xyz")
    for step in [*GOLDEN_STEPS[1:3], T.RandomResizedCrop(8), *T.nnunet()[:2]]:
        found[f"{step.name} in 3D"] = digest(
            p for p in step.move(draws, volumes)[:3] if p is not None
        )
    ramp = np.arange(128, dtype=np.float32).reshape(4, 4, 4, 2) % 11
    found["nnU-Net's intensities"] = digest(
        [changed(ramp, *T.nnunet()[3:], count=40).std().round(3)]
    )
    grain = changed(np.float32([[0, 1], [0, 1]]), T.Noise(), count=3).astype(float)
    found["the noise itself"] = digest([grain.round(4)])
    seeded = numbers().transform(lambda e, rng: {"x": rng.bit_generator.random_raw() >> 40})
    found["a function's rng"] = digest([column(list(seeded.batches(2)), "x")])
    golden = ROOT / "tests/golden_draws.json"
    assert found == json.loads(golden.read_text())


def test_the_fingerprint_has_the_settings():
    def of(*steps, **options):
        return json.dumps(photos().transform(*steps, **options).fingerprint)

    others = of(), of(T.Flip("x")), of(T.Flip("y")), of(T.Flip("x", 0.4)), of(T.Flip("x"), masks=[])
    assert len(set(others)) == 5 and of(T.Affine(10)) == of(T.Affine((-10, 10)))
    assert "transforms" not in photos().fingerprint
    parts = [photos().transform(*SIZED), photos().transform(T.RandomResizedCrop(10))]
    first, second = tfpipe.mix(parts).fingerprint["transforms"][0]["parts"]
    assert [step["step"] for step in first + second] == [
        "Resize",
        "CenterCrop",
        "RandomResizedCrop",
    ]


def test_steps_after_a_join_draw_apart_from_its_parts():
    part = tfpipe.from_source(
        {"image": np.tile([[0.0, 1], [0, 1]], (200, 1, 1))}, global_batch_size=8
    )
    joined = tfpipe.concat([part.transform(T.Flip("x"))] * 2).transform(T.Flip("x"))
    assert images_of(joined)[:, 0, 0].mean() == pytest.approx(0.5, abs=0.08)


def test_unshuffled_patches_repeat_but_their_transforms_dont(tmp_path):
    nibabel.save(nibabel.Nifti1Image(noise((9, 9, 9), np.float32), np.eye(4)), tmp_path / "a.nii")
    patients = {"P": {"image": tmp_path / "a.nii"}}
    data = tfpipe.from_patches(
        patients, (4, 4, 4), per_patient=4, global_batch_size=8, shuffle=False
    )
    drawing = data.transform(lambda example, rng: {**example, "drawn": rng.random()})
    for pipeline in (drawing, tfpipe.concat([drawing, drawing])):
        first, second = pipeline.batches(2)
        np.testing.assert_array_equal(first["image"], second["image"])
        assert not {*first["drawn"]} & {*second["drawn"]}


def test_a_function_may_change_add_and_remove_fields():
    original = {"a": {"b": np.ones((6, 3))}, "name": ["x"] * 6, "gone": np.arange(6)}
    buffer = threading.local()

    def step(example, rng):
        example["a"]["b"] *= example["index"]
        refilled = vars(buffer).setdefault("array", np.zeros(2))
        refilled[:] = example.pop("gone")
        return {**example, "name": example["name"].decode() + "é", "new": refilled, "index": -1}

    data = tfpipe.from_source(original, global_batch_size=6, shuffle=False).transform(step)
    for (batch,) in (data.batches(), batches(data.epoch(1))):
        assert batch.keys() == {"a", "name", "new", "index", "valid"}
        assert batch["name"].tolist() == ["xé".encode()] * 6
        for values in (batch["a"]["b"][:, 2], batch["new"][:, 1], batch["index"]):
            np.testing.assert_array_equal(values, range(6))
    assert original["a"]["b"].min() == 1


@pytest.mark.parametrize("options", [{"buckets": 2}, {"pack": 12}, {"max_tokens": 40}])
def test_a_function_on_texts(options):
    rows = [[1 + n] * (2 + n % 7) for n in range(30)]
    data = tfpipe.from_sequences(rows, global_batch_size=4, **options)
    shifted = data.transform(lambda example, rng: {**example, "next": example["token_ids"][1:]})
    for plain, batch in zip(data.batches(), batches(shifted.epoch(0)), strict=True):
        np.testing.assert_equal(batch, {**plain, "next": plain["token_ids"][:, 1:]})


def holding():
    held = np.random.default_rng()
    return lambda example, rng: {"x": held.random()}


@pytest.mark.parametrize(
    "step",
    [
        lambda example, rng: {"x": np.random.rand()},
        lambda example, rng: {"x": random.random() if rng.random() < 0.3 else rng.random()},
        holding(),
    ],
)
def test_other_generators_are_seeded_and_the_programs_own_draws_stay(step):
    def drawn(data):
        return column(batches(data.dataset(2)), "x")

    np.random.seed(1)
    random.seed(1)
    wanted = drawn(numbers().transform(step))
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert random.random() == random.Random(1).random()
    assert len(set(wanted)) == 24
    np.testing.assert_array_equal(drawn(numbers(world=World(1, 2)).transform(step)), wanted[1::2])
    np.testing.assert_array_equal(drawn(numbers().transform(step, workers=1)), wanted)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([lambda example, rng: {"x": np.random.default_rng().random()}], "gave two results"),
        ([lambda example: example], r"function of \(example, rng\)"),
        (["flip"], "one of tfpipe.transforms"),
        ([T.Noise], "Pass an instance"),
        ([[T.Noise()]], r"transform\(\*steps\)"),
        ([lambda example, rng: {}], "no field"),
    ],
)
def test_wrong_steps(steps, message):
    with pytest.raises(UsageError, match=message):
        numbers().transform(*steps)


def test_it_comes_before_the_work_in_the_graph():
    for late in (photos().map(dict), photos().supervised("image", "label")):
        with pytest.raises(UsageError, match="before map"):
            late.transform(T.Noise())
    x, _, _ = next(photos().transform(*SIZED).map(dict).supervised("image", "label").batches())
    assert x.shape == (4, 10, 10, 3)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda example: 1 / 0, r"failed in step 1 \(step\):\n.*ZeroDivisionError"),
        (lambda example: None, "must return a dict"),
        (lambda example: {"n": None}, "field 'n'"),
        (lambda example: {"n": 0.5}, r"'n' as float64 \(\), and others as int64"),
        (lambda example: {"m": 1}, r"the fields \['m'\], not \['n'\]"),
    ],
)
def test_a_failure_names_the_example_and_its_file(tmp_path, workers, wrong, message):
    def step(example, rng):
        return wrong(example) if example["n"] == 7 else example

    tfpipe.write_records([{"n": n} for n in range(10)], tmp_path / "part", shards=1)
    data = tfpipe.from_records(tmp_path / "part-*", "auto", global_batch_size=2, shuffle=False)
    first = int(np.flatnonzero(column(list(data.batches()), "n") == 7)[0])
    data = data.transform(lambda example, rng: example, step, workers=workers)
    where = rf"(?s)^Example {first} \(.*part-00000-of-00001, record {first}\) .*{message}"
    with pytest.raises(DataError, match=where), tfpipe.data_errors():
        batches(data.epoch(0))


def test_ignore_errors_leaves_out_only_the_bad_steps():
    class Failing(Listed):
        rows_per_read = 4

        def read(self, requests):
            for rows in requests:
                assert 13 not in rows.index
                yield {"x": rows.index}

    def step(example, rng):
        assert example["x"] != 6
        return example

    data = tfpipe.from_source(Failing(range(20)), global_batch_size=2, shuffle=False)
    kept = column(batches(data.transform(step).epoch(0).ignore_errors()), "x")
    assert kept.tolist() == [n for n in range(20) if n not in (6, 7, 12, 13)]


def test_a_worker_that_dies():
    def step(example, rng):
        return os._exit(1) if example["x"] == 5 else example

    with pytest.raises(DataError, match=r"worker process died, at or soon after the examples \["):
        list(numbers().transform(step, workers=1).batches())
    lock = threading.Lock()
    with pytest.raises(UsageError, match="can't be sent to worker"):
        numbers().transform(lambda example, rng: lock and example, workers=1)


def test_it_runs_ahead_on_several_threads_and_no_further(monkeypatch):
    monkeypatch.setattr(transformed, "own_cores", lambda world: 3)
    seen = []

    def step(example, rng):
        seen.append(threading.current_thread().name)
        time.sleep(0.001)
        return example

    source = Listed([np.zeros((2, 2))] * 6000, rows_per_read=6, identity="zeros")
    data = tfpipe.from_source(source, global_batch_size=6).transform(step, T.Flip("x"))
    seen.clear()
    cv2.setNumThreads(2)
    steps = data.batches()
    for _ in range(10):
        next(steps)
    wait_for(lambda: len(seen) >= 66)
    time.sleep(0.1)
    assert len(seen) <= 6 * 13 and len(set(seen)) == 3 and cv2.getNumThreads() == 1
    steps.close()
    assert cv2.getNumThreads() == 2
    assert not {thread.name for thread in threading.enumerate()} & set(seen)


def test_a_failure_names_the_file_of_a_text(tmp_path):
    for name, lines in (("a", "x\nx\n"), ("b", ""), ("c", "x\nxxx\nx\n")):
        (tmp_path / f"{name}.txt").write_text(lines)

    def step(example, rng):
        assert example["padding_mask"].sum() == 1
        return example

    data = tfpipe.from_text(
        tmp_path / "*.txt", lambda text: list(text.encode()), global_batch_size=1, shuffle=False
    )
    with pytest.raises(DataError, match=r"Example 3 \(.*c.txt, text 1\) failed"):
        list(data.transform(step).batches())


@pytest.mark.parametrize("shape", [(0, 5, 3), (7,)])
@pytest.mark.parametrize("step", [T.Flip("x"), T.Gamma()])
def test_an_example_that_is_no_picture_is_named(shape, step):
    def spoil(example, rng):
        return {"image": noise(shape if example["x"] == 5 else (5, 5, 3))}

    with pytest.raises(DataError, match=r"Example 5 failed in step 1.*not the shape"):
        list(numbers().transform(spoil, step).batches())
