"""Random numbers come from the pipeline's seed, or the function is refused."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tests.support import batches, column, example, flip_byte, write_records
from tests.volumes.common import save
from tfpipe import DataError, UsageError, World
from tfpipe.core.pipeline import Pipeline

IMAGES = np.random.default_rng(0).random((6, 4, 4, 3), np.float32)
FLIP, DROPOUT = keras.layers.RandomFlip(), keras.layers.Dropout(0.5)
UNSEEDED = {
    "RandomUniform": tf.image.random_flip_left_right,
    "RandomStandardNormal": lambda x: tf.map_fn(lambda row: row + tf.random.normal(()), x),
    "RandomShuffle": tf.function(lambda x: tf.random.shuffle(x, seed=1)),
    "Keras's layers": FLIP,
    "keeps in a variable": lambda x: DROPOUT(x, training=True),
    "numpy_function": lambda x: tf.numpy_function(lambda a: a * random.random(), [x], x.dtype),
    "py_function": lambda x: tf.py_function(lambda a: a * np.random.rand(), [x], x.dtype),
    "NumPy generator": lambda x: x * np.random.rand(),
}


@pytest.fixture
def records(tmp_path):
    return write_records(tmp_path / "r", [example(n=n) for n in range(12)])


@pytest.mark.parametrize("named", UNSEEDED)
def test_unseeded_draws_are_refused(records, named):
    draw, data = UNSEEDED[named], tfpipe.from_source(IMAGES, global_batch_size=2)
    with pytest.raises(UsageError, match=f"{named}.*random_map.*stateless"):
        data.map(lambda batch: {"x": draw(batch["x"])}).epoch(0)
    with pytest.raises(UsageError, match=named):
        data.random_map(lambda batch, seeds: {"x": draw(batch["x"])}).epoch(0)
    parsed = tfpipe.from_records(
        records, lambda _: {"x": draw(tf.ones((2, 4, 4, 3)))}, global_batch_size=2
    )
    with pytest.raises(UsageError, match=rf"{named}.*\(record, seed\)"):
        parsed.epoch(0)


def test_a_layer_that_is_off_and_a_datasets_own_map_are_allowed():
    data = tfpipe.from_source(IMAGES, global_batch_size=6, shuffle=False)
    still = data.map(lambda batch: {"x": FLIP(batch["x"], training=False)})
    np.testing.assert_array_equal(next(still.batches())["x"], IMAGES)
    flipped = data.epoch(0).map(lambda batch: tf.image.random_flip_left_right(batch["x"]))
    assert next(iter(flipped)).shape == IMAGES.shape


def test_python_code_may_make_a_generator_from_the_seeds():
    def noise(seeds):
        return np.float32([np.random.default_rng(seed).random() for seed in seeds])

    data = tfpipe.from_source(IMAGES, global_batch_size=6).random_map(
        lambda batch, seeds: {"x": tf.numpy_function(noise, [seeds], tf.float32)}
    )
    assert len(np.unique([next(data.batches())["x"] for _ in range(2)])) == 6


def test_parse_takes_a_seed(records):
    def parse(record, seed):
        return {"drawn": tf.random.stateless_uniform((), seed)}

    def drawn(then=lambda data: data, field="drawn", **options):
        data = then(tfpipe.from_records(records, parse, global_batch_size=4, **options))
        steps = list(data.batches(epochs=2))
        assert "_seeds" not in steps[0]
        return np.stack([batch[field] for batch in steps])

    def and_a_map(data):
        return data.random_map(
            lambda _, seeds: tf.map_fn(
                lambda s: parse(0, s), seeds, fn_output_signature={"drawn": tf.float32}
            )
        )

    whole = drawn()
    assert len(np.unique([whole, drawn(seed=1), drawn(and_a_map)])) == 3 * 24
    np.testing.assert_array_equal(np.hstack([drawn(world=World(r, 2)) for r in (0, 1)]), whole)
    classic = tfpipe.interleave_records(records, parse, global_batch_size=4, epochs=1)
    assert len(np.unique([batch["drawn"] for batch in classic])) == 12


@pytest.fixture
def people(tmp_path):
    scan = save(tmp_path / "a.nii", np.zeros((9, 9, 4), np.float32))
    return {f"P{number}": {"image": scan} for number in range(6)}


OWN = np.random.default_rng()


@pytest.mark.parametrize("draw", [np.random.rand, random.random, OWN.random])
def test_a_hook_is_seeded(people, draw):
    def hook(scans):
        return {"image": scans["image"] + draw()}

    def drawn(**options):
        data = tfpipe.from_volumes(people, hook=hook, global_batch_size=8, **options)
        return np.stack([batch["image"][:, 0, 0, 0] for batch in batches(data.dataset(2))])

    state, whole = np.random.get_state()[1].copy(), drawn()
    assert len(np.unique([whole, drawn(seed=1)])) == 2 * 2 * 6
    np.testing.assert_array_equal(np.hstack([drawn(world=World(r, 2)) for r in (0, 1)]), whole)
    np.testing.assert_array_equal(*np.split(drawn(shuffle=False), 2))
    np.testing.assert_array_equal(np.random.get_state()[1], state)


@pytest.mark.parametrize("cached", [False, True])
def test_unshuffled_patches_are_the_same_in_every_epoch(people, tmp_path, cached):
    def corners(data):
        return [column(batches(data.epoch(epoch)), "corner").tolist() for epoch in range(2)]

    options = {"global_batch_size": 8, "cache_dir": tmp_path if cached else None}
    fixed = tfpipe.from_patches(people, 3, shuffle=False, **options)
    for data in (fixed, fixed.select(range(5, 50)), tfpipe.concat([fixed, fixed])):
        first, second = corners(data)
        assert first == second and len(set(map(tuple, first))) > 20
    first, second = corners(fixed.sample(tfpipe.sources.weighted(np.ones(96))))
    assert sorted(first) != sorted(second)


def test_a_run_that_began_with_new_patches_keeps_them(people, tmp_path, monkeypatch):
    def train(epochs, folder):
        def as_example(batch):
            return {"x": tf.cast(batch["corner"], tf.float32), "y": tf.ones((32, 1))}

        data = tfpipe.from_patches(people, 3, shuffle=False, global_batch_size=32)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, None, True, "zeros")])
        model.compile("adam", "mse")
        tfpipe.fit(model, data.map(as_example).supervised("x", "y"), epochs=epochs, run_dir=folder)
        return model.get_weights()[0].tolist()

    with monkeypatch.context() as as_released:
        as_released.setattr(Pipeline, "_repeats_draws", False)
        train(1, tmp_path / "begun")
        expected = train(3, tmp_path / "whole")
    train(2, tmp_path / "begun")
    assert train(3, tmp_path / "begun") == expected != train(3, tmp_path / "new")


def test_a_start_past_the_end_points_to_epochs():
    stream = tfpipe.from_iterable(lambda: range(20), global_batch_size=2)
    for data in (tfpipe.from_source(np.arange(20), global_batch_size=2), stream, stream):
        with pytest.raises(UsageError, match=r"start_step=37 .* after 10 steps. `epochs`"):
            list(data.batches(start_step=37))
        assert not list(data.batches(start_step=data.steps_per_epoch))
        assert len(list(data.batches(epochs=4, start_step=37))) == 3


@pytest.mark.parametrize("fault", ["checksum", "parse"])
def test_ignore_errors_leaves_out_the_bad_step_and_ends(tmp_path, fault):
    good = [example(n=n) for n in range(40)]
    path = write_records(
        tmp_path / "r", [*good[:9], example(m=0), *good[10:]] if fault == "parse" else good
    )
    if fault == "checksum":
        flip_byte(path, 9 * (len(good[0]) + 16) + 14)
    spec = {"n": tf.io.FixedLenFeature((), tf.int64)}
    data = tfpipe.from_records(path, spec, global_batch_size=4, shuffle=False)
    assert len(data.epoch(0)) == 10
    with pytest.raises(DataError, match="record 9"):
        list(data.batches())
    found = column(batches(data.epoch(0).ignore_errors()), "n")
    assert found.tolist() == [*range(8), *range(12, 40)]


def test_filler_weighs_nothing_in_any_builder():
    texts = tfpipe.from_sequences([[1, 2, 3]] * 3, next_token=True, global_batch_size=4)
    arrays = tfpipe.from_source({"sample_weight": np.full(3, 2.0)}, global_batch_size=4)
    mapped = arrays.map(lambda batch: {"sample_weight": tf.ones((4, 2))})
    for data in (texts, arrays, mapped, tfpipe.concat([texts.select([0]), texts.select([1, 2])])):
        for (batch,) in (data.batches(), batches(data.epoch(0))):
            assert batch["sample_weight"].sum() == 6
