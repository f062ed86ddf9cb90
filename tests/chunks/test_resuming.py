"""A job goes on only with the input and the functions that it began with."""

import functools
import os
import shutil

import keras
import numpy as np
import pytest
import torch
import zarr

from tfpipe import DataError, UsageError, World, chunks
from tfpipe.chunks import ledger

VOXELS = np.random.default_rng(0).integers(1, 256, size=(40, 20, 20), dtype=np.uint8)


@pytest.fixture
def begun(tmp_path):
    """An input store, and a function that saves it, whose job is half done."""
    zarr.create_array(tmp_path / "in", data=VOXELS, chunks=(10, 20, 20))
    save = functools.partial(chunks.save, out=tmp_path / "out", chunk=(10, 20, 20))
    save(tmp_path / "in", world=World(0, 2))
    return tmp_path / "in", save


def test_an_input_that_is_only_read_or_made_read_only_resumes(begun, tmp_path):
    source, save = begun
    os.chmod(source / "c/0/0/0", 0o444)
    save(source)
    np.testing.assert_array_equal(chunks.open_volume(tmp_path / "out").read()[..., 0], VOXELS)


@pytest.mark.parametrize("change", ["rewritten", "block lost", "made anew", "moved"])
def test_an_input_store_that_changed_is_an_error(begun, tmp_path, change):
    source, save = begun
    given = chunks.open_volume(source)
    if change == "rewritten":
        zarr.open_array(source)[0, 0, 0] = 0
    elif change == "block lost":
        (source / "c/3/0/0").unlink()
    elif change == "made anew":
        zarr.create_array(source, data=VOXELS // 2, chunks=(10, 20, 20), overwrite=True)
    else:
        shutil.move(source, tmp_path / "elsewhere")
    with pytest.raises(DataError, match="moved or changed"):
        save(given)
    with pytest.raises(DataError, match=r"moved or changed|doesn't exist"):
        save(source)
    assert chunks.status(tmp_path / "out")["done"] == 2


def test_a_job_that_is_copied_with_its_input_resumes(begun, tmp_path_factory):
    copy = shutil.copytree(begun[0].parent, tmp_path_factory.mktemp("copy") / "job")
    shutil.rmtree(begun[0])
    chunks.save(copy / "in", copy / "out")
    np.testing.assert_array_equal(chunks.open_volume(copy / "out").read()[..., 0], VOXELS)


def test_a_changed_mask_or_array_is_an_error(tmp_path):
    zarr.create_array(tmp_path / "mask", data=VOXELS)
    array = VOXELS.copy()
    chunks.save(chunks.mask(array, tmp_path / "mask"), tmp_path / "out")
    array[0, 0, 0] = 0
    with pytest.raises(DataError, match="moved or changed"):
        chunks.save(chunks.mask(array, tmp_path / "mask"), tmp_path / "out")
    zarr.open_array(tmp_path / "mask")[0] = 0
    with pytest.raises(DataError, match="moved or changed"):
        chunks.save(chunks.mask(VOXELS, tmp_path / "mask"), tmp_path / "out")


def test_a_file_that_is_rewritten_while_it_is_open_is_an_error(tmp_path):
    np.save(tmp_path / "a.npy", VOXELS)
    volume = chunks.open_volume(tmp_path / "a.npy")
    np.save(tmp_path / "a.npy", VOXELS[::-1])
    with pytest.raises(DataError, match="moved or changed"):
        volume.read()


STEPS = [chunks.apply, functools.partial(chunks.infer, patch=20)]


def saved(volume, out, **options):
    """The done chunks' keys, which are new whenever a chunk is computed."""
    chunks.save(volume, out, **{"chunk": 20, **options})
    return set(ledger.open_ledger(str(out)).keys("done/"))


@pytest.mark.parametrize("step", STEPS)
def test_a_function_that_may_have_changed_is_computed_anew(tmp_path, step, capsys):
    cfg = {}
    for level in (200, 220, 200):
        cfg["level"] = level
        assert len(saved(step(VOXELS, lambda block: block > cfg["level"]), tmp_path)) == 2
        np.testing.assert_array_equal(chunks.open_volume(tmp_path).read()[..., 0], level < VOXELS)
    assert "key=" in capsys.readouterr().out


@pytest.mark.parametrize("step", STEPS)
def test_a_key_keeps_the_chunks_until_it_changes(tmp_path, step):
    def with_key(key, level=200):
        return saved(step(VOXELS, lambda block: block > level, key=key), tmp_path)

    unnamed, first = with_key(None, 100), with_key("v1")
    assert with_key("v1") == first and unnamed.isdisjoint(first)
    assert with_key("v2", 220).isdisjoint(first)
    np.testing.assert_array_equal(chunks.open_volume(tmp_path).read()[..., 0], VOXELS > 220)


def test_a_librarys_function_needs_no_key(tmp_path):
    first, second = (saved(chunks.apply(VOXELS, np.negative), tmp_path) for _ in range(2))
    assert first == second


def test_a_keras_model_is_known_by_its_weights_and_its_own_layers(tmp_path):
    def with_layer(layer):
        given = keras.Input((20, 20, 20, 1))
        model = keras.Model(given, keras.layers.Activation("relu")(layer(given)))
        return saved(chunks.infer(VOXELS, model, patch=20), tmp_path)

    first = with_layer(keras.layers.Rescaling(2))
    assert with_layer(keras.layers.Rescaling(2)) == first
    assert with_layer(keras.layers.Rescaling(3)).isdisjoint(first)
    np.testing.assert_allclose(chunks.open_volume(tmp_path).read()[..., 0], VOXELS * 3.0, 1e-5)

    class Own(keras.Layer):
        def call(self, inputs):
            return inputs

    for layer in (keras.layers.Lambda(lambda x: x), Own()):
        assert with_layer(layer).isdisjoint(with_layer(layer))


def test_a_module_with_other_weights_is_refused_whatever_its_key(tmp_path):
    def run():
        saved(chunks.infer(VOXELS, torch.nn.Conv3d(1, 1, 1), patch=20, key="v1"), tmp_path)

    run()
    with pytest.raises(UsageError, match="weights: was"):
        run()


def test_ranks_share_a_job_without_a_key(tmp_path):
    def run(rank):
        volume = chunks.apply(VOXELS, lambda block: block)
        return saved(volume, tmp_path, chunk=10, world=World(rank, 2))

    first, both = run(0), run(1)
    assert len(first) == 8 and first < both and len(both) == 16


def test_a_queue_worker_refuses_a_function_that_changed_since_submit(cli, tmp_path):
    np.save(tmp_path / "in.npy", VOXELS)
    submit = ["infer", "submit", "--input", tmp_path / "in.npy", "--apply", f"{tmp_path}/f.py:f"]
    work = ["infer", "work", "--allow-code", "--out", tmp_path / "out"]
    for level in (200, 220):
        (tmp_path / "f.py").write_text(f"def f(block): return block > {level}")
        assert level == 200 or "Submit the job again" in cli(*work, status=2)
        cli(*submit, "--out", tmp_path / "out")
        cli(*work)
    np.testing.assert_array_equal(chunks.open_volume(tmp_path / "out").read()[..., 0], VOXELS > 220)
