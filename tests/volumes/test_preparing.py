"""Normalising by a training set's numbers, cropping, and the note on spacings."""

import json

import keras
import nibabel
import numpy as np
import pytest

import tfpipe
from tests.support import shared
from tests.volumes.common import OBLIQUE, canonical, read, save, scan
from tests.volumes.test_datasets import SHAPE, dataset, nested, voxels, whole
from tfpipe import DataError, UsageError, World, chunks, volumes
from tfpipe.imaging import patients as patients_module


def ct_patients(folder, means):
    random = np.random.default_rng(0)
    people = {}
    for number, mean in enumerate(means):
        mask = np.zeros((40, 40, 30), np.uint8)
        mask[: 10 * (number + 1)] = 1 + number % 2
        image = np.where(mask, random.gamma(4, 20, mask.shape) + mean, -1000).astype(np.float32)
        people[f"P{number}"] = {
            "image": save(folder / f"{mean}.nii", image),
            "mask": save(folder / f"{mean}-mask.nii", mask),
        }
    return people


def numbers_of(data):
    return data.source.preparation["keys"]["image"]["normalize"]


def test_ct_is_clipped_and_scaled_by_all_patients_foreground(tmp_path):
    people = ct_patients(tmp_path, [0, 50, -100])
    data = whole(people, normalize="ct", spacing=2)
    # As nnU-Net samples: equally many voxels from each patient.
    parts = [canonical(p["image"])[canonical(p["mask"]) > 0] for p in people.values()]
    pooled = np.concatenate([np.tile(part, 6 * len(parts[0]) // len(part)) for part in parts])
    wanted = pooled.mean(), pooled.std(), *np.percentile(pooled, [0.5, 99.5])
    np.testing.assert_allclose(numbers_of(data), wanted, atol=0.5)

    mean, deviation, low, high = numbers_of(data)
    found = read(people["P1"], normalize=data)["image"]
    image = canonical(people["P1"]["image"])
    np.testing.assert_allclose(found, (image.clip(low, high) - mean) / deviation, atol=1e-5)
    of_rank = whole(people, normalize="ct", world=World(1, 2), cache_dir=tmp_path / "cache")
    assert numbers_of(of_rank) == numbers_of(data)


def test_a_real_ct():
    files = {
        "image": shared("volumes/totalseg/example_ct_sm.nii.gz"),
        "mask": shared("volumes/totalseg/example_seg.nii.gz"),
    }
    inside = canonical(files["image"])[canonical(files["mask"]) > 0]
    wanted = inside.mean(), inside.std(), *np.percentile(inside, [0.5, 99.5])
    np.testing.assert_allclose(numbers_of(whole({"P": files}, normalize="ct")), wanted, 1e-4)


def test_the_numbers_are_measured_once(tmp_path, monkeypatch):
    people = ct_patients(tmp_path, [0, 50])
    first = whole(people, normalize="ct", crop="nonzero")
    monkeypatch.setattr(patients_module.reading, "read_voxels", None)
    assert whole(people, normalize="ct", crop="nonzero").fingerprint == first.fingerprint


def test_validation_and_segment_take_the_trainings_numbers(tmp_path):
    people = ct_patients(tmp_path, [0, 500])
    seen, unseen = ({name: people[name]} for name in people)
    train = whole(seen, normalize="ct").supervised("image", "mask")
    model = keras.Sequential([keras.Input((*SHAPE, 1)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    options = {"run_dir": tmp_path / "run", "verbose": False}
    with pytest.raises(UsageError, match="normalize=train"):
        own = whole(unseen, normalize="ct").supervised("image", "mask")
        tfpipe.fit(model, train, validation=own, **options)
    validation = whole(unseen, normalize=train).supervised("image", "mask")
    tfpipe.fit(model, train, validation=validation, **options)
    assert json.loads((tmp_path / "run/preparation.json").read_text())["version"] == 2
    assert numbers_of(whole(unseen, normalize=tmp_path / "run")) == numbers_of(train)

    images = {"P": {"image": people["P1"]["image"]}}
    found = volumes.segment(
        np.copy, images, like=tmp_path / "run", out=tmp_path / "o", output="float32"
    )
    wanted = read(people["P1"], normalize=train)["image"][..., 0]
    np.testing.assert_allclose(voxels(found["P"]), wanted, atol=1e-4)
    with pytest.raises(UsageError, match="training pipeline as normalize="):
        whole(images, normalize="ct")


@pytest.mark.parametrize("in_store", [False, True])
def test_each_channel_has_its_own_method(tmp_path, in_store):
    image = np.random.default_rng(0).normal(50, 9, (*SHAPE, 5)).astype(np.float32)
    image[:3] = 0
    paths = [save(tmp_path / "a.nii", image[..., :2]), save(tmp_path / "b.nii", image[..., 2:])]
    if in_store:
        for path in paths:
            chunks.save(path, path.with_suffix(".zarr"))
        paths = [path.with_suffix(".zarr") for path in paths]
    methods = [(40, 2), "minmax", None, "nonzero", (50, 10, 45, 60)]
    found = next(whole({"P": {"image": paths}}, normalize=methods).batches())["image"][0]
    a, b, c, d, e = np.moveaxis(image, -1, 0)
    d = (d - d[3:].mean()) / d[3:].std() * (d != 0)
    wanted = [(a - 40) / 2, b / b.max(), c, d, (e.clip(45, 60) - 50) / 10]
    np.testing.assert_allclose(found, np.stack(wanted, axis=-1), atol=1e-4)
    for wrong in (methods[:2], (1, 0), (0, 1, 5, 4), (1, 2, 3), "CT scan", [["zscore", None]] * 5):
        with pytest.raises(UsageError, match="normalize"):
            whole({"P": {"image": paths}}, normalize=wrong)


@pytest.mark.parametrize(
    ("name", "method"),
    [("CT", "ct"), ("noNorm", None), ("rescale_to_0_1", "minmax"), ("T2", "zscore")],
)
def test_the_channels_names_choose_as_in_nnunet(tmp_path, name, method):
    folder = dataset(tmp_path, {}, nested(), channel_names={"0": name})
    assert numbers_of(whole(folder, normalize="nnunet")) == numbers_of(
        whole(folder, normalize=method)
    )


def stripped(folder):
    files = scan(folder)
    image = voxels(files["image"]).copy()
    box = np.s_[1:17, 2:22, 1:15]
    kept = np.zeros_like(image)
    kept[box] = image[box]
    return files | {"image": save(files["image"], kept, OBLIQUE)}, box


@pytest.mark.parametrize("where", ["files", "cache", "store"])
def test_cropping_to_what_is_not_zero(tmp_path, where):
    files, box = stripped(tmp_path)
    cut = {k: tmp_path / f"cut-{k}.nii" for k in files}
    for key, path in files.items():
        nibabel.save(nibabel.load(path).slicer[box], cut[key])
        if where == "store":
            chunks.save(path, tmp_path / f"{key}.zarr")
            files[key] = tmp_path / f"{key}.zarr"
    options = {"normalize": "zscore", "spacing": 1.3, "per_patient": 4, "foreground": 0.5}
    cache = tmp_path / "cache" if where == "cache" else None
    data = whole({"P": files}, crop="nonzero", cache_dir=cache, shuffle=False, **options)
    found, wanted = (
        next(data.batches()),
        next(whole({"P": cut}, shuffle=False, **options).batches()),
    )
    for key in ("image", "mask", "corner"):
        np.testing.assert_allclose(found[key], wanted[key], atol=1e-5)


def test_results_go_back_to_the_uncropped_grid(tmp_path):
    files, box = stripped(tmp_path)
    image = voxels(files["image"])
    train = whole({"P": files}, crop="nonzero", normalize="zscore")

    def model(batch):
        return np.concatenate([batch <= 1, batch > 1], axis=-1).astype(np.float32)

    found = volumes.segment(model, {"P": files}, like=train, out=tmp_path / "o")
    np.testing.assert_array_equal(voxels(found["P"]), image > image[box].mean() + image[box].std())
    slices = tfpipe.from_volumes({"P": files}, crop="nonzero", global_batch_size=4, shuffle=False)
    assert slices.num_examples in (16, 20, 14)
    written = volumes.save_predictions(
        slices, tfpipe.predict(keras.ops.copy, slices), tmp_path / "s"
    )
    np.testing.assert_array_equal(voxels(written["P"]), image)


def test_blank_scans(tmp_path):
    blank = save(tmp_path / "a.nii", np.zeros(SHAPE, np.uint8))
    files = {"image": blank, "mask": blank}
    assert read(files, crop="nonzero")["image"].shape[:3] == SHAPE
    with pytest.raises(DataError, match="'mask' has none"):
        whole({"P": files}, normalize="ct")


@pytest.mark.parametrize(
    "build", [whole, lambda p, **o: tfpipe.from_volumes(p, global_batch_size=2, **o)]
)
def test_the_log_says_how_far_spacings_differ(tmp_path, capsys, build):
    people = {
        name: {"image": save(tmp_path / f"{name}.nii", nested(), np.diag([1, 1, z, 1]))}
        for name, z in [("thin", 1), ("near", 1.05), ("thick", 7.5)]
    }
    build(people)
    assert "along Z from 1 mm (thin) to 7.5 mm (thick). To resample" in capsys.readouterr().err
    build(people, spacing="median")
    build({name: people[name] for name in ("thin", "near")})
    assert "spacings" not in capsys.readouterr().err
