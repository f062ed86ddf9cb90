import csv
import json
import re
import shutil

import keras
import nibabel
import numpy as np
import pytest
import torch
from monai import metrics
from scipy import ndimage

import tfpipe
from tests.support import PYTHON, ROOT, mpirun, program, require_ranks, run, shared
from tests.volumes.common import OBLIQUE, canonical, save, scan
from tfpipe import DataError, UsageError, World, chunks, volumes

SWAP = [[2, -1], [0, 1], [1, -1]]


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def like(people, size=(8, 10, 6), **options):
    return tfpipe.from_patches(people, size, global_batch_size=2, normalize="zscore", **options)


def bright(batch):
    return np.concatenate([0 * batch + 0.5, batch], axis=-1)


def network(shape, seed=0):
    """Its result depends on the orientation, the spacing and the values."""
    keras.utils.set_random_seed(seed)
    convolve = keras.layers.Conv3D if len(shape) == 4 else keras.layers.Conv2D
    return keras.Sequential(
        [keras.Input(shape), convolve(3, 3, padding="same", activation="softmax")]
    )


@pytest.mark.parametrize("size", [(8, 10, 6), (32, 4, 32)])
def test_the_model_gets_the_training_values_and_the_mask_the_scans_grid(tmp_path, size):
    people = {"../P": scan(tmp_path)}
    (path,) = volumes.segment(bright, people, like=like(people, size), out=tmp_path / "o").values()
    image = voxels(people["../P"]["image"])
    assert path.parent == tmp_path / "o" and voxels(path).dtype == np.uint8
    np.testing.assert_array_equal(voxels(path), (image - image.mean()) / image.std() > 0.5)
    np.testing.assert_allclose(nibabel.load(path).affine, OBLIQUE, atol=1e-5)


def test_a_small_scan_reaches_the_model_as_in_training(tmp_path):
    people, seen = {"P": scan(tmp_path)}, []
    train = like(people, 32, spacing=(1.2, 3, 1.5), pad_value=-2, window=(90, 200))
    volumes.segment(
        lambda b: seen.append(b.copy()) or bright(b), people, like=train, out=tmp_path / "o"
    )
    np.testing.assert_array_equal(seen[-1][0], next(train.batches())["image"][0])


@pytest.mark.parametrize("axis", ["axial", "coronal", "sagittal"])
@pytest.mark.parametrize("spacing", [None, 1.3])
def test_a_slice_model_gives_what_predict_does(tmp_path, axis, spacing):
    files = scan(tmp_path)
    people = {"P": {"image": [files["image"], scan(tmp_path, "Q")["image"]], "mask": files["mask"]}}
    options = {"axis": axis, "size": (33, 36), "neighbours": 2, "pad_value": 3, "spacing": spacing}
    data = tfpipe.from_volumes(people, global_batch_size=4, normalize="minmax", **options)
    model = network((33, 36, 10))
    expected = volumes.save_predictions(data, tfpipe.predict(model, data), tmp_path / "a")
    found = volumes.segment(
        model, people, like=data, out=tmp_path / "b", output="float32", batch_size=3
    )
    np.testing.assert_allclose(voxels(found["P"]), voxels(expected["P"]), atol=1e-5)


def test_a_slice_larger_than_in_training_is_covered(tmp_path):
    people = {"P": {"image": scan(tmp_path)["image"]}}
    data = tfpipe.from_volumes(people, global_batch_size=4, size=8, window=(0, 260))
    found = volumes.segment(bright, people, like=data, out=tmp_path / "o", output="argmax")
    np.testing.assert_array_equal(voxels(found["P"]), voxels(people["P"]["image"]) > 130)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run, its patients, and the masks of `segment`."""
    folder = tmp_path_factory.mktemp("trained")
    people, model = {name: scan(folder, name) for name in "ABC"}, network((8, 10, 6, 1))
    train = like(people, spacing=(1.5, 1.5, 1), per_patient=2).supervised("image", "mask")
    model.compile("sgd", "sparse_categorical_crossentropy")
    tfpipe.fit(model, train, run_dir=folder / "run", verbose=False)
    model.save(folder / "run/model.keras")
    lines = [f"{name},{own['image']},{own['mask']}" for name, own in people.items()]
    (folder / "m.csv").write_text("\n".join(["patient,image,mask", *lines]))
    found = volumes.segment(model, people, like=train, out=folder / "found")
    assert len(np.unique(voxels(found["A"]))) == 3
    return folder, people, {name: voxels(path) for name, path in found.items()}


def test_the_commands_take_a_folders_layout(trained, cli, tmp_path):
    folder, people, expected = trained
    cases = tmp_path / "cases"
    for name in "AB":
        (cases / name).mkdir(parents=True)
        image = shutil.copy(people[name]["image"], cases / name / "image.nii.gz")
        truth = nibabel.Nifti1Image(expected[name].astype("uint8"), nibabel.load(image).affine)
        nibabel.save(truth, cases / name / "mask.nii.gz")
    shutil.copy(image, cases / "template.nii.gz")
    out = tmp_path / "out"
    commands = [
        ["inspect", cases, "--out", tmp_path / "sheet.png"],
        ["infer", "--like", folder / "run", "--input", cases, "--out", out],
        ["infer", "evaluate", "--out", out, "--labels", cases, "--json"],
    ]
    for command in commands:
        assert "--layout" in cli(*command, status=1)
        printed = cli(*command, "--layout", "cases")
    assert {(row["patient"], row["dice"]) for row in json.loads(printed)} == {("A", 1), ("B", 1)}
    assert "need --like" in cli(
        "infer", "--input", cases, "--out", out, "--layout", "cases", status=2
    )


def test_the_command_gives_the_same_masks_in_every_format(trained, cli, tmp_path):
    folder, people, expected = trained
    infer = ["infer", "--like", folder / "run", "--input"]
    cli(*infer, folder / "m.csv", "--out", tmp_path / "all")
    for name, mask in expected.items():
        np.testing.assert_array_equal(voxels(tmp_path / f"all/{name}.nii.gz"), mask)
    chunks.save(people["A"]["image"], tmp_path / "in.zarr")
    cli(*infer, people["A"]["image"], "--out", tmp_path / "a.nii")
    cli(*infer, tmp_path / "in.zarr", "--out", tmp_path / "a.ome.zarr", "--chunk", 7, 9, 11)
    cli(
        "infer",
        "submit",
        *infer[1:],
        tmp_path / "in.zarr",
        "--out",
        tmp_path / "q.zarr",
        "--chunk",
        12,
    )
    cli("infer", "work", "--out", tmp_path / "q.zarr")
    for name in ("a.nii", "a.ome.zarr", "q.zarr"):
        result = chunks.open_volume(tmp_path / name)
        np.testing.assert_array_equal(result.read()[..., 0].T, expected["A"])
        np.testing.assert_allclose(result.affine, OBLIQUE, atol=1e-5)

    printed = cli("infer", "evaluate", "--out", tmp_path / "all", "--labels", folder / "m.csv")
    assert "HD95" in printed and len(re.findall(r"\| [ABC] ", printed)) == 6
    assert "--normalize" in cli(
        *infer, tmp_path / "a.nii", "--normalize", "--out", "x.nii", status=2
    )
    plain = [
        "--model",
        folder / "run/model.keras",
        "--patch",
        8,
        10,
        6,
        "--out",
        tmp_path / "p.nii",
    ]
    assert "Preparing the input as in" in cli("infer", "--input", people["A"]["image"], *plain)


def test_a_scan_stored_along_other_axes_gets_the_same_mask(trained, tmp_path):
    folder, people, expected = trained
    nibabel.save(nibabel.load(people["A"]["image"]).as_reoriented(SWAP), tmp_path / "a.nii")
    found = volumes.segment(
        None, {"A": {"t1": tmp_path / "a.nii"}}, like=folder / "run", out=tmp_path
    )
    np.testing.assert_array_equal(
        voxels(found["A"]), nibabel.apply_orientation(expected["A"], SWAP)
    )


def test_ranks_share_the_patients_and_only_stale_files_are_made_again(tmp_path):
    people = {name: scan(tmp_path, name) for name in "ABC"}
    train, out = like(people), tmp_path / "o"

    def written(model=bright, key="v1", **options):
        before = {path: path.stat().st_mtime_ns for path in out.glob("*.gz")}
        volumes.segment(model, people, **{"like": train, "out": out, "key": key, **options})
        return "".join(
            sorted(p.name[0] for p in out.glob("*.gz") if p.stat().st_mtime_ns != before.get(p))
        )

    assert (written(world=World(1, 2)), written(), written()) == ("B", "AC", "")
    scan(tmp_path, "B", shape=(9, 9, 9))
    (out / "C.nii.gz").write_bytes(b"cut")
    assert written() == "BC"
    assert written(flip=True) == written(like=like(people, 7)) == "ABC"
    assert written(key="v2") == written(key=None) == written(key=None) == "ABC"
    with pytest.raises(UsageError, match="one of the inputs"):
        written(out=tmp_path)


def test_the_model_is_tried_once_for_all_patients(tmp_path):
    people, calls = {name: scan(tmp_path, name) for name in "ABC"}, []
    volumes.segment(
        lambda b: calls.append(1) or bright(b), people, like=like(people, 32), out=tmp_path / "o"
    )
    assert len(calls) == 1 + len(people)


def test_flips_and_ensembles_are_means(tmp_path):
    people = {"P": scan(tmp_path, shape=(8, 10, 6), affine=np.diag([-1, 1, 1, 1]))}
    train, models = like(people), [network((8, 10, 6, 1), seed) for seed in (0, 1)]
    batch = next(train.batches())["image"][:1]

    def scores(model, **options):
        options = {"like": train, "out": tmp_path / "o", "output": "float32", **options}
        return canonical(volumes.segment(model, people, **options)["P"])

    ways = [(), (1,), (3,), (1, 3)]
    flipped = [np.flip(models[0](np.flip(batch, way).copy()), way)[0] for way in ways]
    np.testing.assert_allclose(scores(models[0], flip=True), np.mean(flipped[:2], 0), atol=1e-6)
    np.testing.assert_allclose(scores(models[0], flip="zx"), np.mean(flipped, 0), atol=1e-6)
    finer = like(people, spacing=0.5)
    each = [scores(models[0]), scores(models[1], like=finer)]
    np.testing.assert_allclose(scores(models, like=[train, finer]), np.mean(each, 0), atol=1e-6)


def test_named_inputs_and_one_channel(tmp_path):
    people = {"P": {"a": scan(tmp_path)["image"], "b": scan(tmp_path, "Q")["image"]}}
    train = tfpipe.from_patches(people, 8, global_batch_size=2)
    options = {"like": train, "out": tmp_path / "o"}
    with pytest.raises(UsageError, match="which of the keys a, b"):
        volumes.segment(bright, people, **options)
    options["like"] = train.supervised(["b", "a"], "a")
    with pytest.raises(DataError, match="no probability"):
        volumes.segment(lambda x: x["a"] - x["b"], people, **options)
    found = volumes.segment(lambda x: x["a"] - x["b"], people, threshold=0, **options)
    np.testing.assert_array_equal(
        voxels(found["P"]), voxels(people["P"]["a"]) > voxels(people["P"]["b"])
    )


def test_what_cannot_be_repeated_is_said(tmp_path, capsys):
    people, out = {"P": scan(tmp_path)}, tmp_path / "o"
    hooked = tfpipe.from_volumes(people, global_batch_size=1, hook=dict)
    unlike = tfpipe.concat([like(people), like(people, spacing=2)])
    for wrong, message in ((hooked, "hook"), (unlike, "alike"), (tmp_path, "save_preparation")):
        with pytest.raises(UsageError, match=message):
            volumes.segment(bright, people, like=wrong, out=out)
    volumes.save_preparation(
        tfpipe.mix([like(people).map(dict), like(people).map(lambda b: b)]), tmp_path
    )
    volumes.segment(bright, people, like=tmp_path, out=out)
    doubled = like(people).map(lambda batch: {**batch, "image": 2 * batch["image"]})
    volumes.save_preparation(tfpipe.mix([doubled.map(dict), doubled]), tmp_path)
    for wrong in (doubled, tmp_path):
        with pytest.raises(UsageError, match=r"map\(\) of the model's input.*ignore_maps"):
            volumes.segment(bright, people, like=wrong, out=out)
        volumes.segment(bright, people, like=wrong, out=out, ignore_maps=True)
    two = {"Q": {"image": [people["P"]["image"]] * 2}, "R": {"image": people["P"]["image"]}}
    with pytest.raises(DataError, match="Q has 2 channel"):
        volumes.segment(bright, two, like=like(people), out=out)
    assert (out / "R.nii.gz").exists()


@pytest.mark.filterwarnings("ignore")
def test_scores_are_monais(tmp_path):
    random, people, masks = np.random.default_rng(0), {}, {}
    (tmp_path / "o").mkdir()
    for name, classes in (("=A1", (3, 3)), ("missed", (2, 3)), ("invented", (3, 2))):
        noise = ndimage.gaussian_filter(random.normal(size=(2, 20, 24, 18, 3)), (0.7, 2, 2, 2, 0))
        masks[name] = [
            own[..., :n].argmax(-1).astype("u1") for own, n in zip(noise, classes, strict=True)
        ]
        people[name] = {"seg": save(tmp_path / f"{name}.nii", masks[name][1], OBLIQUE)}
        found = nibabel.Nifti1Image(masks[name][0], OBLIQUE).as_reoriented(SWAP)
        nibabel.save(found, tmp_path / "o" / f"{name.replace('=', '%3D')}.nii.gz")
    rows = volumes.evaluate(tmp_path / "o", people, out=tmp_path / "t.csv")
    assert len(rows) == 6
    for row in rows:
        pair = [
            torch.from_numpy(mask == row["class"])[None, None] for mask in masks[row["patient"]]
        ]
        distance = metrics.compute_hausdorff_distance(
            *pair, True, percentile=95, spacing=(1.0, 1.5, 2.0)
        )
        expected = metrics.compute_dice(*pair).item(), distance.item()
        np.testing.assert_allclose((row["dice"], row["hd95"]), expected, 1e-5)
    with open(tmp_path / "t.csv") as file:
        assert list(csv.reader(file))[1][:2] == ["'=A1", "1"]
    save(tmp_path / "missed.nii", masks["missed"][1], OBLIQUE @ np.diag([1, 1, 1.1, 1]))
    with pytest.raises(DataError, match=r"missed: .*another grid"):
        volumes.evaluate(tmp_path / "o", people)


class TwoOutputs(torch.nn.Module):
    def forward(self, x):
        scores = torch.cat([0 * x + 0.5, x], 1)
        return [scores, scores[:, :, ::2, ::2, ::2]]


@pytest.mark.parametrize("kind", ["module", "function", "keras", "pt2"])
def test_the_first_of_a_networks_outputs(tmp_path, kind):
    people = {"P": scan(tmp_path)}
    model = {"module": TwoOutputs(), "function": lambda b: {"a": bright(b), "b": b[:, ::2]}}.get(
        kind
    )
    if kind == "keras":
        image = keras.Input((8, 10, 6, 1))
        scores = keras.ops.concatenate([0 * image + 0.5, image], axis=-1)
        model = keras.Model(image, [scores, keras.layers.MaxPool3D()(scores)])
    elif kind == "pt2":
        model = tmp_path / "model.pt2"
        torch.export.save(torch.export.export(TwoOutputs(), (torch.ones(1, 1, 8, 10, 6),)), model)
    options = {"like": like(people), "out": tmp_path / "o"}
    with pytest.raises(UsageError, match="first_output=True"):
        volumes.segment(model, people, **options)
    found = volumes.segment(model, people, first_output=True, **options)
    image = voxels(people["P"]["image"])
    np.testing.assert_array_equal(voxels(found["P"]), (image - image.mean()) / image.std() > 0.5)


def test_a_first_output_that_is_the_coarser_one_is_refused(tmp_path):
    people = {"P": scan(tmp_path)}

    def model(batch):
        return {"aux": bright(batch)[:, ::2], "main": bright(batch)}

    with pytest.raises(UsageError, match=r"\['aux'\], is smaller than \['main'\]"):
        volumes.segment(model, people, like=like(people), out=tmp_path / "o", first_output=True)


def test_each_class_keeps_its_largest_component(tmp_path):
    wanted = np.zeros((40, 30, 20), np.uint8)
    wanted[2:30, 2:5, 2:5], wanted[30, 5, 5], wanted[5:8, 20:23, 9] = 1, 1, 2
    specks = wanted.copy()
    specks[33:38, 9:12, 2:5], specks[0, 29, 19] = 1, 2
    people = {"P": {"image": save(tmp_path / "a.nii", specks)}}
    train = tfpipe.from_patches(people, 8, global_batch_size=1)

    def model(batch):
        return np.eye(4)[batch[..., 0].clip(0, 3).astype(int)]

    for largest, mask in [(False, specks), (True, wanted)]:
        options = {"out": tmp_path / "o", "largest_component": largest, "key": "the same"}
        found = volumes.segment(model, people, like=train, **options)
        np.testing.assert_array_equal(voxels(found["P"]), mask)


@pytest.mark.system
def test_a_pytorch_u_net_trains_and_segments_without_tensorflow(tmp_path):
    printed = run([*program("torch_unet"), shared("volumes/hippocampus"), tmp_path, 1], timeout=900)
    assert float(printed.split()[-1]) > 0.3


@pytest.mark.ranks
def test_a_3d_u_net_on_two_ranks(cli, tmp_path):
    require_ranks("horovod")
    folder = shared("volumes/hippocampus")
    script = [PYTHON, ROOT / "scripts/train_patches.py", "--patients", folder, "--out", tmp_path]
    run([*mpirun(2), *script, "--epochs", 1, "--size", 24, 24, 24], timeout=900)
    rows = json.loads(
        cli(
            "infer", "evaluate", "--out", tmp_path / "found", "--labels", folder, "--json"
        ).splitlines()[0]
    )
    assert len(rows) == 16 and np.mean([row["dice"] for row in rows]) > 0.4
    name = f"{rows[0]['patient']}.nii.gz"
    given = ["--input", folder / "images" / name, "--out", tmp_path / name, "--first-output"]
    cli("infer", "--like", tmp_path, *given)
    assert (voxels(tmp_path / name) != voxels(tmp_path / "found" / name)).mean() < 1e-4


@pytest.mark.thorough
def test_a_network_trains_on_a_store_and_infers_over_it(cli, tmp_path):
    stack = {key: tmp_path / f"{key}.zarr" for key in ("image", "label")}
    chunks.save(shared("em/isbi2012/image"), stack["image"])
    chunks.save(chunks.threshold(shared("em/isbi2012/label"), 127), stack["label"])
    options = {"per_patient": 1200, "foreground": 0.5, "normalize": "zscore"}
    train = tfpipe.from_patches({"isbi": stack}, (32, 32, 2), global_batch_size=8, **options)
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Conv3D(8, (5, 5, 1), padding="same", activation="relu") for _ in range(2)
    ]
    last = keras.layers.Conv3D(2, 1, activation="softmax")
    model = keras.Sequential([keras.Input((32, 32, 2, 1)), *layers, last])
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    tfpipe.fit(model, train.supervised("image", "label"), run_dir=tmp_path, verbose=False)
    model.save(tmp_path / "model.keras")
    options = ["--batch-size", 64, "--overlap", 0, 8, 8, "--out", tmp_path / "out.ome.zarr"]
    cli("infer", "--like", tmp_path, "--input", stack["image"], *options)
    found, truth = (
        chunks.open_volume(p).read() for p in (tmp_path / "out.ome.zarr", stack["label"])
    )
    membranes = ((found == 0) & (truth == 0)).sum() * 2 / ((found == 0).sum() + (truth == 0).sum())
    assert found.shape == (30, 512, 512, 1) and membranes > 0.6
