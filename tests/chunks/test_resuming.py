"""A job goes on only with the input and the functions that it began with."""

import functools
import os
import shutil

import numpy as np
import pytest
import zarr

from tfpipe import DataError, World, chunks
from tfpipe.imaging import ledger

VOXELS = np.random.default_rng(0).integers(1, 256, size=(40, 20, 20), dtype=np.uint8)
LEVEL, LEVELS = 200, np.array([[0, 200], [220, 0]])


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


def above(block, level):
    return block > level


def by_global(block):
    return above(block, LEVEL)


class Above:
    def __init__(self, level):
        self.level, self.calls = level, 0

    def __call__(self, block):
        self.calls += 1
        return block > self.level


def with_global(level):
    globals()["LEVEL"] = level
    return by_global


# No fixed trial reaches these levels, so only the functions themselves tell them apart.
MAKERS = {
    "constant": lambda level: eval(f"lambda block: block > {level}"),
    "closure": lambda level: lambda block: block > level,
    "default": lambda level: lambda block, level=level: block > level,
    "array": lambda level: (lambda table: lambda block: block > table[0])(np.array([level])),
    "transposed array": lambda level: (lambda table: lambda block: block > table[0, 1])(
        LEVELS if level == 200 else LEVELS.T
    ),
    "partial": lambda level: functools.partial(above, level=level),
    "object": Above,
    "global": with_global,
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("step", [chunks.apply, functools.partial(chunks.infer, patch=20)])
def test_a_changed_function_is_computed_anew_and_the_same_one_is_not(tmp_path, kind, step):
    def saved(function):
        chunks.save(step(VOXELS, function), tmp_path, chunk=20)
        return ledger.open_ledger(str(tmp_path)).keys("done/")

    function = MAKERS[kind](200)
    assert saved(function) == saved(function) == saved(MAKERS[kind](200))
    for level in (220, 200):
        assert len(saved(MAKERS[kind](level))) == 2
        np.testing.assert_array_equal(chunks.open_volume(tmp_path).read()[..., 0], level < VOXELS)


def test_ranks_whose_functions_name_their_own_device_share_a_job(tmp_path):
    def run(rank):
        volume = chunks.apply(VOXELS, lambda block: block if rank < 2 else None)
        chunks.save(volume, tmp_path, chunk=10, world=World(rank, 2))
        return sorted(ledger.open_ledger(str(tmp_path)).keys("done/"))

    assert len(run(0)) == 8 and run(1) == run(0) == run(1) and len(run(0)) == 16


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
