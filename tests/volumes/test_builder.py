import os
import resource
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import psutil
import pytest
import tensorflow as tf

import tfpipe
from tests.support import (
    PYTHON,
    ROOT,
    batches,
    cached,
    column,
    mpirun,
    require_ranks,
    run,
    shared,
)
from tests.volumes.common import pipeline, read, save
from tfpipe import DataError, UsageError, World, volumes
from tfpipe.plan.lanes import LanePlan
from tfpipe.volumes.source import _visits

VOXELS = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)


def cohort(folder, depths):
    return {
        f"P{n}": {"image": save(folder / f"{n}.nii", np.full((2, 2, depth), n, "f4"))}
        for n, depth in enumerate(depths)
    }


def test_over_all_ranks_a_scan_is_read_once(tmp_path, reads):
    patients = cohort(tmp_path, [6] * 24)
    for rank in range(4):
        data = tfpipe.from_volumes(patients, global_batch_size=16, world=World(rank, 4))
        for batch in batches(data.epoch(0)):
            assert len(set(batch["patient"])) == 2
    assert len(reads) == 24 and set(reads.values()) == {1}


@pytest.mark.parametrize("seed", range(60))
def test_lanes_bound_the_reads_and_the_memory(seed):
    random = np.random.default_rng(seed)
    counts = random.integers(1, 30, size=random.integers(1, 40)).tolist()
    rows, lanes = random.integers(1, [20, 12]).tolist()
    remainder = "drop" if seed % 3 == 0 and sum(counts) >= rows else "pad"
    owner = np.repeat(np.arange(len(counts)), counts)
    plan = LanePlan(sum(counts), rows, seed, True, remainder, lanes, owner)
    layout = plan.layout(0)
    real = layout.index[layout.valid]
    assert len(set(real)) == len(real) == min(sum(counts), plan.steps_per_epoch * rows)
    found = _visits(np.split(layout.index, layout.bounds[1:-1]), owner, plan.turns)
    assert len(found) <= len(counts) + lanes - 1
    for step in range(plan.steps_per_epoch):  # only those that span steps stay in memory
        assert sum(visit.first <= step < visit.last for visit in found) <= 2 * lanes


def test_a_resume_reads_only_what_is_left(tmp_path, reads):
    data = tfpipe.from_volumes(cohort(tmp_path, [6] * 24), global_batch_size=16)
    batches(data.dataset(1, start_step=6))
    assert reads.total() == 8


def test_the_cache_decodes_once_and_is_never_stale(tmp_path, reads):
    patients = cohort(tmp_path, [3, 4, 5])

    def epoch(**options):
        data = tfpipe.from_volumes(
            patients, cache_dir=tmp_path / "c", global_batch_size=4, **options
        )
        return column(batches(data.epoch(0)), "image")

    with ThreadPoolExecutor(3) as pool:
        cold = [job.result() for job in [pool.submit(epoch) for _ in range(3)]]
    np.testing.assert_array_equal(cold[0], epoch())
    epoch(slices=[0], size=3, neighbours=1)
    assert reads.total() == 3
    assert epoch(window=(0, 4)).max() == 0.5

    before = os.stat(tmp_path / "2.nii")
    save(tmp_path / "2.nii", np.full((2, 2, 5), 9, "f4"))
    os.utime(tmp_path / "2.nii", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert epoch().max() == 9
    for path in cached(tmp_path / "c"):
        os.truncate(path, min(130, path.stat().st_size))
    assert epoch().max() == 9


def test_lanes_give_one_order_with_and_without_a_cache(tmp_path):
    patients, options = (
        cohort(tmp_path, [3, 9, 5, 7]),
        {"global_batch_size": 4, "patients_in_memory": 2},
    )
    plain, cached = (tfpipe.from_volumes(patients, None, c, **options) for c in (None, tmp_path))
    np.testing.assert_equal(batches(plain.epoch(1)), batches(cached.epoch(1)))


def test_600_patients_under_256_open_files(tmp_path):
    patients, limits = cohort(tmp_path, [2] * 600), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(256, psutil.Process().num_fds() + 64), limits[1])
    )
    try:
        data = tfpipe.from_volumes(patients, cache_dir=tmp_path / "c", global_batch_size=400)
        assert len(set(column(batches(data.epoch(0)), "patient"))) == 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("cached", [False, True])
def test_channels_neighbours_and_size(tmp_path, cached):
    a, b = save(tmp_path / "a.nii", VOXELS), save(tmp_path / "b.nii", -VOXELS)
    options = {"neighbours": 1, "size": (6, 3), "pad_value": 0.5}
    both = read({"image": [a, b], "mask": a}, [5, 2], tmp_path if cached else None, **options)
    inside = np.stack([sign * VOXELS[:, 1:4, z] for z in (4, 5, 5) for sign in (1, -1)], axis=-1)
    np.testing.assert_array_equal(both["image"][1:5, :, 0], inside)
    assert (both["image"][[0, 5]] == 0.5).all() and not both["mask"][[0, 5]].any()
    np.testing.assert_array_equal(both["mask"][1:5, :, :, 0], VOXELS[:, 1:4, [5, 2]])


def test_normalisation_is_per_scan_whatever_the_slices(tmp_path):
    files = {"ct": save(tmp_path / "a.nii", VOXELS), "mr": tmp_path / "a.nii"}
    both = read(files, [4], window={"ct": "brain"}, normalize={"mr": "zscore"})
    np.testing.assert_allclose(both["ct"][..., 0, 0], np.clip(VOXELS[..., 4] / 80, 0, 1), 1e-6)
    zscore = (VOXELS - VOXELS.mean()) / VOXELS.std()
    np.testing.assert_allclose(both["mr"][..., 0, 0], zscore[..., 4], atol=1e-6)


def test_mistakes_name_their_remedy(tmp_path):
    patients = cohort(tmp_path, [3, 3, 4])
    with pytest.raises(DataError, match=r"size=\(2, 4\).*\n  P2 has \(2, 4\)"):
        tfpipe.from_volumes(patients, axis="coronal", global_batch_size=1)
    with pytest.raises(DataError, match=r"P0: .* 0 to 2\.\n.*P1 is not in"):
        tfpipe.from_volumes(patients, {"P0": [3], "P2": [3]}, global_batch_size=1)
    with pytest.raises(UsageError, match="own 'slice'"):
        pipeline({"slice": tmp_path / "0.nii"})


def test_foreground_and_a_share_of_the_rest(tmp_path, reads):
    mask = np.zeros((2, 2, 13), np.uint8)
    mask[0, 0, [3, 4, 9]] = 1
    files = {"image": save(tmp_path / "a.nii", mask), "mask": save(tmp_path / "b.nii", mask)}
    data = pipeline(files, volumes.Foreground(empty=0.2))
    assert pipeline(files, volumes.Foreground()).num_examples == 3 and reads == {"b.nii": 1}
    assert {3, 4, 9} < set(column(batches(data.epoch(0)), "slice")) and data.num_examples == 5


@pytest.mark.parametrize("cached", [False, True])
def test_the_hook_runs_once_for_each_loaded_patient(tmp_path, cached):
    calls = []

    def hook(volumes):
        calls.append(volumes["image"].shape)
        return {"image": volumes["image"] + 1, "bright": volumes["image"][..., 0] > 0}

    patients, cache_dir = cohort(tmp_path, [4, 4]), tmp_path if cached else None
    data = tfpipe.from_volumes(
        patients, None, cache_dir, global_batch_size=2, hook=hook, patients_in_memory=2
    )
    steps = batches(data.epoch(0))
    assert calls == [(2, 2, 4, 1)] * 3  # the first shows what the hook returns
    np.testing.assert_array_equal(column(steps, "image"), column(steps, "bright") + 1)


def test_augmentation_moves_image_and_mask_together(tmp_path):
    mask = np.zeros((40, 30, 8), np.uint8)
    mask[5:15, 8:20] = 7
    files = {"image": save(tmp_path / "a.nii", mask / 7), "mask": save(tmp_path / "b.nii", mask)}

    def augmented(**options):
        data = pipeline(files, global_batch_size=8).random_map(volumes.augment(**options))
        return batches(data.epoch(0))[0]

    batch = augmented(rotate=40, zoom=0.2, intensity=0)
    assert set(np.unique(batch["mask"])) == {0, 7} and len(np.unique(batch["mask"], axis=0)) == 8
    assert np.mean((batch["image"] > 0.5) != (batch["mask"] == 7)) < 0.005
    flipped = augmented(flip=1, rotate=0, zoom=0, intensity=0.3)
    np.testing.assert_array_equal(flipped["mask"][..., 0], np.moveaxis(mask[::-1], 2, 0))
    assert len(set(flipped["image"].max(axis=(1, 2, 3)))) == 8


@pytest.mark.parametrize("axis", ["axial", "sagittal"])
def test_predictions_go_back_onto_the_scans_grid(tmp_path, axis):
    affine = np.array([[0, 0.1, -2.5, 30], [1.5, 0, 0, -10], [0, -1, 0, 5], [0, 0, 0, 1]])
    patients = {"../up/x": {"image": save(tmp_path / "a.nii", VOXELS, affine)}}
    data = tfpipe.from_volumes(patients, axis=axis, size=9, global_batch_size=4)
    (path,) = volumes.save_predictions(
        data, tfpipe.predict(tf.identity, data), tmp_path / "o"
    ).values()
    assert path.parent == tmp_path / "o"
    np.testing.assert_array_equal(nibabel.load(path).get_fdata(), VOXELS)
    np.testing.assert_allclose(nibabel.load(path).affine, affine, atol=1e-6)


@pytest.mark.ranks
def test_a_u_net_on_two_ranks(tmp_path):
    require_ranks("horovod")
    folder = shared("volumes/hippocampus")
    script = [PYTHON, ROOT / "scripts/train_slices.py", "--patients", folder, "--out", tmp_path]
    run([*mpirun(2), *script, "--epochs", 2])
    dice = []
    for path in (tmp_path / "predictions").iterdir():
        found, truth = nibabel.load(path), nibabel.load(folder / "labels" / path.name)
        np.testing.assert_allclose(found.affine, truth.affine)
        found, truth = found.get_fdata() > 0, truth.get_fdata() > 0
        dice.append(2 * (found & truth).sum() / (found.sum() + truth.sum()))
    assert len(dice) == 8 and np.mean(dice) > 0.7
