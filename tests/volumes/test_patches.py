import ast
import hashlib
import itertools
import os
import tracemalloc
from collections import Counter

import nibabel
import numpy as np
import psutil
import pytest
import zarr

import tfpipe
from tests.support import column
from tests.volumes.common import canonical, pipeline, read, save, scan
from tfpipe import DataError, UsageError, World, chunks, volumes
from tfpipe.imaging import patients
from tfpipe.volumes import cached
from tfpipe.volumes import patches as volumes_patches


def patches(people, size=(6, 7, 5), **options):
    return tfpipe.from_patches(people, size=size, **{"global_batch_size": 4, **options})


def as_stores(people):
    for path in (path for files in people.values() for path in files.values()):
        chunks.save(path, f"{path}.zarr", chunk=8)
    return {name: {k: f"{path}.zarr" for k, path in own.items()} for name, own in people.items()}


def by_index(data, epoch=0):
    steps = list(data.batches(epoch + 1, epoch * data.steps_per_epoch))
    order = np.argsort(column(steps, "index"))
    return {name: column(steps, name)[order] for name in steps[0]}


@pytest.mark.parametrize("how", ["files", "few", "cache", "small strips", "stores", "blocks"])
def test_a_patch_is_nibabels_voxels_at_its_corner(tmp_path, how, monkeypatch):
    people = {name: scan(tmp_path, name) for name in "AB"}
    options = {"per_patient": 3 if how == "few" else 50, "foreground": 0.5, "normalize": "zscore"}
    plain = by_index(patches(people, **options))
    if how == "small strips":
        monkeypatch.setattr(cached, "_STRIP", 200)
        monkeypatch.setattr("tfpipe.storage.read_concurrency.ReadTimings.from_memory", False)
    if how == "blocks":
        monkeypatch.setattr(patients, "BLOCK", (7, 30, 9))
    cache_dir = tmp_path / "c" if how in ("cache", "small strips") else None
    given = as_stores(people) if how in ("stores", "blocks") else people
    rows = by_index(patches(given, cache_dir=cache_dir, **options))
    assert (rows["image"].dtype, rows["mask"].dtype) == (np.float32, np.int32)
    np.testing.assert_array_equal(rows["corner"], plain["corner"])
    for name, files in people.items():
        image, mask = map(canonical, files.values())
        for row in np.flatnonzero(rows["patient"] == name.encode()):
            box = tuple(
                slice(c, c + n) for c, n in zip(rows["corner"][row], (6, 7, 5), strict=True)
            )
            expected = (image[box] - image.mean()) / image.std()
            np.testing.assert_allclose(rows["image"][row], expected, atol=1e-5)
            np.testing.assert_array_equal(rows["mask"][row], mask[box])


@pytest.mark.parametrize("block", [(256, 256, 256), (5, 7, 4)])
def test_foreground_is_a_share_with_classes_drawn_evenly(tmp_path, block, monkeypatch):
    monkeypatch.setattr(volumes_patches, "BLOCK", block)
    people = {"P": scan(tmp_path, shape=(40, 40, 40))}
    options = {"size": 3, "per_patient": 2000, "global_batch_size": 500}
    rows = by_index(patches(people, foreground=0.6, **options))
    middle = Counter(rows["mask"][:, 1, 1, 1, 0].tolist())
    assert 785 <= middle[0] <= 800 and abs(middle[1] - middle[2]) < 120
    assert len(np.unique(rows["corner"][rows["mask"][:, 1, 1, 1, 0] == 1], axis=0)) > 280  # of 441
    anywhere = by_index(patches(people, **options))["corner"]
    assert (anywhere.min(), anywhere.max()) == (0, 37)


def test_places_are_new_each_epoch_and_stay_the_same_in_every_release(tmp_path):
    people = {name: scan(tmp_path, name) for name in "ABC"}
    data = patches(people, foreground=0.5)
    first, second = (by_index(data, epoch)["corner"] for epoch in (0, 1))
    assert (first != second).any(axis=1).mean() > 0.7
    assert hashlib.sha256(first.tobytes() + second.tobytes()).hexdigest()[:16] == "6237f64a285c861c"
    ranks = [patches(people, foreground=0.5, world=World(n, 2)).batches(2, 5) for n in range(2)]
    for whole, *parts in zip(data.batches(2, 5), *ranks, strict=True):
        np.testing.assert_array_equal(whole["image"], np.concatenate([p["image"] for p in parts]))


@pytest.mark.parametrize("cached", [False, True])
def test_a_small_scan_is_padded_and_an_empty_mask_is_sampled_anywhere(tmp_path, cached):
    image = np.arange(1, 61, dtype="f4").reshape(3, 4, 5)
    files = {"image": save(tmp_path / "a.nii", image), "mask": save(tmp_path / "b.nii", 0 * image)}
    options = {"pad_value": -1, "foreground": 1, "cache_dir": tmp_path if cached else None}
    rows = by_index(patches({"P": files}, (4, 4, 2), **options))
    assert set(rows["corner"][:, 2]) == {0, 1, 2, 3} and not rows["corner"][:, :2].any()
    for patch, corner in zip(rows["image"][..., 0], rows["corner"][:, 2], strict=True):
        np.testing.assert_array_equal(patch[:3], image[..., corner : corner + 2])
    assert (rows["image"][:, 3] == -1).all() and not rows["mask"].any()


def test_each_scan_is_read_once_an_epoch_over_all_ranks(tmp_path, reads):
    people = {f"P{n}": scan(tmp_path, f"P{n}") for n in range(16)}
    for rank in range(2):
        list(patches(people, foreground=0.5, global_batch_size=8, world=World(rank, 2)).batches())
    assert len(reads) == 32 and set(reads.values()) == {1}


def test_a_store_larger_than_memory_and_the_cache_are_read_in_part(tmp_path):
    huge = zarr.create_array(
        tmp_path / "h", shape=(9000,) * 3, chunks=(32,) * 3, dtype="u1", fill_value=9
    )
    huge[:8, :8, :8] = 1
    for cache_dir in (None, tmp_path / "c"):
        tracemalloc.start()
        rows = by_index(patches({"P": {"image": tmp_path / "h"}}, 16, cache_dir=cache_dir))
        assert tracemalloc.get_traced_memory()[1] < 2**25
        tracemalloc.stop()
        assert (rows["image"] == 9).all() and rows["corner"].max() > 8000
    with pytest.raises(DataError, match="above the limit"):
        pipeline({"image": tmp_path / "h"}, normalize="zscore").batches().__next__()

    people = {"P": {"image": save(tmp_path / "a.nii", np.ones((200, 200, 100), "f4"))}}
    data = patches(people, 8, per_patient=4, cache_dir=tmp_path / "c")
    before = psutil.Process().io_counters().read_chars
    assert by_index(data)["image"].all()
    assert psutil.Process().io_counters().read_chars - before < 16e6 / 20


@pytest.mark.parametrize("how", ["files", "cache", "stores"])
def test_patches_and_slices_at_a_spacing_are_the_same_volume(tmp_path, how):
    people = {"P": scan(tmp_path)}
    options = {"spacing": (0.7, 4, None), "normalize": "minmax"}
    whole = read(people["P"], **options)
    assert whole["image"].shape == (29, 9, 24, 1) and set(np.unique(whole["mask"])) <= {0, 1, 2}
    given = as_stores(people) if how == "stores" else people
    rows = by_index(patches(given, cache_dir=tmp_path if how == "cache" else None, **options))
    for key, volume in whole.items():
        for patch, (x, y, z) in zip(rows[key], rows["corner"], strict=True):
            np.testing.assert_allclose(patch, volume[x : x + 6, y : y + 7, z : z + 5], atol=1e-6)


def test_shrinking_smooths_and_predictions_return_to_the_scans_grid(tmp_path):
    stripes = np.broadcast_to(np.arange(30, dtype="f4")[:, None, None] % 2, (30, 6, 6))
    files = {
        "image": save(tmp_path / "a.nii", stripes.copy()),
        "mask": save(tmp_path / "b.nii", 4 * stripes),
    }
    both = read(files, spacing=3)
    assert np.ptp(both["image"][1:-1]) < 0.12 and set(np.unique(both["mask"])) == {0, 4}
    files = scan(tmp_path)
    data = pipeline(files, spacing=0.5)
    path = volumes.save_predictions(
        data, tfpipe.predict(lambda x: x, data, x="mask"), tmp_path / "o"
    )["P"]
    np.testing.assert_array_equal(
        nibabel.load(path).get_fdata(), nibabel.load(files["mask"]).get_fdata()
    )


def test_the_median_spacing(tmp_path):
    people = {
        f"P{n}": scan(tmp_path, f"P{n}", affine=np.diag([1, step, 2 * step, 1]))
        for n, step in enumerate((1, 2, 6))
    }
    assert volumes.median_spacing(people) == (1, 2, 4)
    median, given = (patches(people, spacing=spacing) for spacing in ("median", (1, 2, 4)))
    assert median.fingerprint == given.fingerprint != patches(people).fingerprint


@pytest.mark.parametrize("builder", ["slices", "patches"])
def test_a_label_for_each_patient(tmp_path, builder):
    grades = {"A": "low", "B": "high", "C": "low", "D": "mid"}
    lines = [f"{name},{scan(tmp_path, name)['image']},{grade}" for name, grade in grades.items()]
    (tmp_path / "m.csv").write_text("\n".join(["patient,image,Grade", *lines]))
    for part in volumes.split_patients(tmp_path / "m.csv", folds=2)[0]:
        options = {"label": "grade", "global_batch_size": 4}
        data = (
            patches(part, **options)
            if builder == "patches"
            else tfpipe.from_volumes(part, **options)
        )
        rows = by_index(data)
        assert data.classes == ("high", "low", "mid")
        assert [data.classes[n] for n in rows["grade"]] == [
            grades[p.decode()] for p in rows["patient"]
        ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resample": (1, 1, 1)}, "use spacing="),
        ({"resample": 1.5}, "use spacing="),
        ({"resample": "median"}, "use spacing="),
        ({"spacing": (1, 1)}, "spacing is"),
        ({"spacing": True}, "spacing is"),
        ({"spacing": (1, 0, 1)}, "spacing is"),
        ({"classes": ["a"]}, "label="),
    ],
)
def test_wrong_options_name_the_right_one(tmp_path, options, message):
    for build in (lambda f, **o: patches({"P": f}, **o), pipeline):
        with pytest.raises(UsageError, match=message):
            build(scan(tmp_path), **options)


def test_foreground_needs_a_share_and_a_mask(tmp_path):
    people = {"P": {"image": scan(tmp_path)["image"]}}
    for share, message in ((50, "share from 0 to 1"), (0.5, "needs a mask")):
        with pytest.raises(UsageError, match=message):
            patches(people, foreground=share)


def test_cropping_labelled_voxels_gets_a_warning_with_the_count(tmp_path, capsys):
    files = scan(tmp_path, affine=np.eye(4))
    pipeline(files, size=(18, 22))
    assert not capsys.readouterr().err
    for slices in (None, [2, 3]):
        kept = np.count_nonzero(read(files, slices, size=(10, 12))["mask"])
        whole = np.count_nonzero(read(files, slices)["mask"])
        assert f"crops {whole - kept} labelled voxels of 'mask'" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.npy"])
@pytest.mark.parametrize("builder", ["slices", "patches"])
def test_a_scan_that_is_replaced_during_a_run(tmp_path, name, builder):
    def write(path, values):
        np.save(path, values) if name.endswith("npy") else save(path, values)

    write(tmp_path / name, np.ones((8, 8, 8), "f4"))
    files = {"image": tmp_path / name}
    data = patches({"P": files}) if builder == "patches" else pipeline(files)
    write(tmp_path / f"new-{name}", np.ones((8, 8, 8), "i4"))
    os.replace(tmp_path / f"new-{name}", tmp_path / name)
    with pytest.raises(DataError, match=rf"Patient P: .*{name} was moved or changed"):
        list(data.batches())


def test_a_store_that_is_moved_during_a_run(tmp_path):
    people = as_stores({"P": scan(tmp_path)})
    data = patches(people)
    os.rename(people["P"]["mask"], tmp_path / "elsewhere")
    with pytest.raises(DataError, match="was moved or changed"):
        list(data.batches())


def test_a_header_is_parsed_again_after_a_race_in_pythons_parser(tmp_path, monkeypatch):
    volume = np.arange(64, dtype=np.float32).reshape(4, 4, 4)
    np.save(tmp_path / "scan.npy", volume)
    parse, calls = ast.literal_eval, itertools.count()

    def racing(text):
        if next(calls) % 2 == 0:
            raise SystemError("AST constructor recursion depth mismatch")
        return parse(text)

    monkeypatch.setattr(ast, "literal_eval", racing)
    options = {"per_patient": 1, "global_batch_size": 1, "cache_dir": tmp_path / "cache"}
    (batch,) = tfpipe.from_patches({"P": {"image": tmp_path / "scan.npy"}}, 4, **options).batches()
    np.testing.assert_array_equal(batch["image"][0, ..., 0], volume)
