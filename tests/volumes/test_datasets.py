"""What a dataset.json says is honoured, or refused by name."""

import json

import keras
import nibabel
import numpy as np
import pytest
import tifffile

import tfpipe
from tests.support import column, mpirun, program, require_ranks, run
from tests.volumes.common import save
from tests.volumes.test_layouts import make, read
from tfpipe import DataError, UsageError, volumes
from tfpipe import transforms as T
from tfpipe.imaging import sides

SHAPE = (16, 12, 8)
REGIONS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
SIDES = {"background": 0, "Kidney_Left": 1, "kidney right": 2, "liver": 3}


def dataset(folder, labels, mask, image=None, **about):
    """Two cases. The image shows the labels, unless it is given."""
    for kind in ("imagesTr", "labelsTr"):
        (folder / kind).mkdir(parents=True)
    for name in "ab":
        save(folder / f"imagesTr/{name}_0000.nii.gz", np.float32(mask if image is None else image))
        save(folder / f"labelsTr/{name}.nii.gz", mask)
    usual = {"channel_names": {"0": "T1"}, "numTraining": 2, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps({**usual, "labels": labels, **about}))
    return folder


def nested():
    mask = np.zeros(SHAPE, np.uint8)
    for label in (1, 2, 3):
        mask[label : -2 * label, label:-label, 1:-1] = label
    return mask


def sided():
    """RAS, so the left is at the low end."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[:5], mask[-3:], mask[7:9, :4] = 1, 2, 3
    return mask


def whole(patients, **options):
    options = {"global_batch_size": 2, "per_patient": 1, **options}
    return tfpipe.from_patches(patients, SHAPE, **options)


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def sparse():
    """Only the first half is labelled."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[2:6, 3:9] = 1
    truth = mask.copy()
    truth[10:14, 3:9] = 1
    mask[8:] = 2
    return mask, truth


IGNORING = {"background": 0, "organ": 1, "ignore": 2}


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("foreground", [0, 0.5, 1])
def test_no_patch_is_centred_on_the_ignored_label(tmp_path, foreground, cached):
    folder = dataset(tmp_path / "d", IGNORING, sparse()[0])
    options = {"per_patient": 50, "global_batch_size": 100, "foreground": foreground}
    cache = tmp_path / "cache" if cached else None
    centres = next(tfpipe.from_patches(folder, 1, cache_dir=cache, **options).batches())["label"]
    assert centres.max() == 1 and foreground <= centres.mean() < foreground + 0.4


def test_slices_that_are_only_ignored_have_no_foreground(tmp_path):
    folder = dataset(tmp_path, IGNORING, sparse()[0])
    data = tfpipe.from_volumes(folder, volumes.Foreground(), axis="sagittal", global_batch_size=2)
    assert set(data.columns["slice"]) == {2, 3, 4, 5}


def thresholding():
    model = keras.Sequential([keras.Input((None, None, None, 1)), keras.layers.Dense(2, "softmax")])
    model.set_weights([np.float32([[0, 4]]), np.float32([2, 0])])
    return model


@pytest.mark.parametrize("told_by", ["dataset.json", "option"])
def test_ignored_voxels_weigh_nothing_and_are_not_scored(tmp_path, cli, told_by):
    mask, truth = sparse()
    folder = dataset(tmp_path / "d", IGNORING, mask, truth)
    options = {}
    if told_by == "option":
        (folder / "dataset.json").unlink()
        options = {"ignore_label": 2}
    data = whole(folder, **options).transform(T.Flip("yz"), T.DeepSupervision([2]))
    _, targets, weights = next(data.supervised("image", ["label", "label_1"]).batches())
    np.testing.assert_array_equal(weights["label"][0, ..., 0], mask != 2)
    assert weights["label_1"].mean() == 0.5 and targets["label_1"].max() == 1

    model = thresholding()
    model.compile(
        keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    train = data.supervised("image", "label")
    history = tfpipe.fit(model, train, run_dir=tmp_path / "run", verbose=False).history
    assert history["loss"][0] == pytest.approx(np.log(1 + np.exp(-2)), rel=1e-4)
    assert history["accuracy"] == [1]

    found = volumes.segment(model, folder, like=tmp_path / "run", out=tmp_path / "o")
    np.testing.assert_array_equal(voxels(found["a"]), truth)
    rows = volumes.evaluate(tmp_path / "o", folder)
    assert [(row["class"], row["dice"], row["hd95"]) for row in rows] == [(1, 1, 0)] * 2
    assert volumes.evaluate(found, folder, ignore_label=False)[0]["dice"] == pytest.approx(2 / 3)
    given = ["--out", tmp_path / "o", "--labels", folder, "--json", "--ignore-label", 1]
    assert json.loads(cli("infer", "evaluate", *given))[0]["true"] == 0


@pytest.mark.ranks
def test_two_ranks_weigh_the_labelled_voxels_of_each_output_as_one_does(tmp_path):
    require_ranks("horovod")
    mask = np.random.default_rng(0).integers(3, size=SHAPE).astype(np.uint8)
    mask[9:], mask[:4, 1::2] = 2, 2
    folder = dataset(tmp_path, IGNORING, mask)
    printed = [run([*mpirun(n), *program("ignoring"), folder]) for n in (1, 2)]
    one, two = (json.loads(text.split("weights: ")[1].splitlines()[0]) for text in printed)
    np.testing.assert_allclose(one, two, atol=1e-5)


def test_a_loss_or_a_map_that_would_lose_the_ignored_label_is_refused(tmp_path):
    data = whole(dataset(tmp_path, IGNORING, sparse()[0]))
    for change in (lambda mask: mask > 0, lambda mask: keras.ops.one_hot(mask[..., 0], 2)):
        mapped = data.map(lambda batch, change=change: batch | {"label": change(batch["label"])})
        with pytest.raises(UsageError, match="ignore_label=False"):
            mapped.supervised("image", "label").epoch(0)
    for name in ("label", "target"):

        def one_hot(example, rng, name=name):
            return {"image": example["image"], name: np.eye(3)[example["label"][..., 0], :2]}

        with pytest.raises(UsageError, match="ignore_label=False"):
            data.transform(one_hot).supervised("image", name).epoch(0)
    for loss in (keras.losses.Dice(), keras.losses.Dice(axis=(1, 2, 3, 4))):
        model = keras.Sequential([keras.Input((*SHAPE, 1)), keras.layers.Dense(1, "sigmoid")])
        model.compile("sgd", loss)
        with pytest.raises(UsageError, match="no value for each voxel"):
            tfpipe.fit(model, data.supervised("image", "label"), verbose=False)
    with pytest.raises(UsageError, match="the labels of 'label'"):
        tfpipe.concat([data, whole(tmp_path, ignore_label=False)])


def sigmoids(batch):
    return np.concatenate([0.9 * (batch > n + 0.5) for n in range(3)], axis=-1)


def test_regions_are_trained_painted_and_scored(tmp_path):
    mask = nested()
    folder = dataset(tmp_path / "d", REGIONS, mask, regions_class_order=[1, 2, 3])
    train = whole(folder, cache_dir=tmp_path / "cache", foreground=1)
    wanted = np.stack([mask >= 1, mask >= 2, mask == 3], axis=-1)
    np.testing.assert_array_equal(next(train.batches())["label"][0], wanted)
    slices = tfpipe.from_volumes(folder, [3], global_batch_size=2)
    np.testing.assert_array_equal(next(slices.batches())["label"][0], wanted[:, :, 3])
    assert next(whole(folder, regions=False).batches())["label"].max() == 3

    volumes.save_preparation(train, tmp_path / "run")
    found = volumes.segment(sigmoids, folder, like=tmp_path / "run", out=tmp_path / "o")
    np.testing.assert_array_equal(voxels(found["a"]), mask)
    rows = volumes.evaluate(found, folder, out=tmp_path / "scores.csv")[:3]
    assert [(row["class"], row["dice"], row["true"]) for row in rows] == [
        (name, 1, wanted[..., n].sum()) for n, name in enumerate(["whole", "core", "enhancing"])
    ]

    def logits(batch):
        return 9 * sigmoids(batch) - 4

    with pytest.raises(DataError, match="threshold of 0"):
        volumes.segment(logits, folder, like=train, out=tmp_path / "l")
    found = volumes.segment(logits, folder, like=train, out=tmp_path / "l", threshold=0)
    np.testing.assert_array_equal(voxels(found["b"]), mask)
    with pytest.raises(UsageError, match=r"3 regions.*output='argmax'"):
        volumes.segment(lambda b: sigmoids(b)[..., :2], folder, like=train, out=tmp_path / "x")


def test_regions_with_an_ignored_label(tmp_path):
    mask = nested()
    mask[:, :, :2] = 4
    folder = dataset(tmp_path, REGIONS | {"ignore": 4}, mask, regions_class_order=[1, 2, 3])
    train = whole(folder).supervised("image", "label")
    _, targets, weights = next(train.batches())
    np.testing.assert_array_equal(targets[0, ..., 0], (mask > 0) & (mask < 4))
    np.testing.assert_array_equal(weights[0, ..., 0], mask != 4)
    model = keras.Sequential([keras.Input((*SHAPE, 1)), keras.layers.Dense(3, "sigmoid")])
    model.set_weights([np.zeros((1, 3)), np.zeros(3)])
    model.compile("sgd", "binary_crossentropy")
    assert model.evaluate(train.epoch(0), verbose=0) == pytest.approx(np.log(2), rel=1e-4)


def test_sigmoids_are_never_arg_maxed_unasked(tmp_path):
    folder = dataset(tmp_path / "d", {"background": 0, "a": 1, "b": 2, "c": 3}, nested())
    with pytest.raises(UsageError, match="output='argmax'"):
        volumes.segment(sigmoids, folder, like=whole(folder), out=tmp_path / "o")
    assert volumes.segment(
        sigmoids, folder, like=whole(folder), out=tmp_path / "o", output="argmax"
    )
    channels = save(tmp_path / "m.nii", sigmoids(nested()[..., None]).round().astype(np.uint8))
    people = {"P": {"image": folder / "imagesTr/a_0000.nii.gz", "mask": channels}}
    with pytest.raises(UsageError, match="output='argmax'"):
        volumes.segment(lambda b: 9 * sigmoids(b), people, like=whole(people), out=tmp_path / "l")


def assert_sides_are_right(masks, mirrored=True):
    assert (masks[:, 0] == 1).all() and (masks[:, -1] == 2).all()
    widths = {int((mask[:, -1, 0] == 1).sum()) for mask in masks if mask[7, 0, 0] == 3}
    assert widths == ({3, 5} if mirrored else {5})


@pytest.mark.parametrize("told_by", ["names", "user"])
def test_mirroring_swaps_left_and_right(tmp_path, told_by):
    labels = SIDES if told_by == "names" else {"background": 0, "a": 1, "b": 2, "c": 3}
    pairs = {} if told_by == "names" else {"pairs": [(1, 2)]}
    data = whole(dataset(tmp_path, labels, sided()), per_patient=32, global_batch_size=64)
    still = {"rotate": 0, "zoom": 0}
    for mirroring in (
        data.transform(T.Flip("xy", **pairs)),
        data.transform(T.Flip("x", **pairs), T.Flip("x", **pairs)),
        tfpipe.concat([data, data]).transform(T.nnunet(**pairs)[2]),
        data.random_map(volumes.augment(flip=0.5, **still, **pairs)),
        data.map(dict).random_map(volumes.augment(flip=0.5, **still, **pairs)),
    ):
        assert_sides_are_right(next(mirroring.batches())["label"][..., 0])
    unmirrored = next(data.random_map(volumes.augment(**still)).batches())["label"][..., 0]
    assert_sides_are_right(unmirrored, mirrored=False)

    slices = tfpipe.from_volumes(tmp_path, global_batch_size=16).transform(T.Flip("x", **pairs))
    assert_sides_are_right(next(slices.batches())["label"])


def test_with_sides_the_recipe_never_turns_left_to_right(tmp_path):
    data = tfpipe.from_volumes(dataset(tmp_path, SIDES, sided()), global_batch_size=16)
    masks = column(list(data.transform(*T.nnunet()).batches(20)), "label")
    assert not (masks[:, :5] == 2).any() and not (masks[:, -5:] == 1).any()


def test_whole_masks_and_regions_change_sides_too(tmp_path):
    mask = sided()
    files = {"lung_left": mask == 1, "lung_right": mask == 2, "image": mask}
    people = {"P": {k: save(tmp_path / f"{k}.nii", np.uint8(v)) for k, v in files.items()}}
    data = whole(people, masks=["lung_left", "lung_right"]).transform(T.Flip("x", 1))
    np.testing.assert_array_equal(next(data.batches())["lung_left"][0, ..., 0], mask[::-1] == 2)
    people["P"] |= dict.fromkeys(["left_image", "right_image"], people["P"]["image"])
    with pytest.raises(UsageError, match="'left_image'"):
        whole(people, masks=["lung_left", "lung_right"]).transform(T.Flip("x"))

    labels = {"background": 0, "left kidney": [1, 3], "right kidney": [2, 3], "tumour": 3}
    folder = dataset(tmp_path / "d", labels, mask, regions_class_order=[1, 2, 3])
    found = next(whole(folder).transform(T.Flip("x", 1)).batches())["label"][0]
    np.testing.assert_array_equal(found[..., 0], mask[::-1] >= 2)


@pytest.mark.parametrize(
    ("names", "pairs", "doubts"),
    [
        (["Parotid_L", "Parotid_R", "L1", "R 5"], [["Parotid_L", "Parotid_R"]], []),
        (["rightLung", "leftLung", "cleft"], [["rightLung", "leftLung"]], []),
        (["Left-Lateral-Ventricle", "Right-Lateral-Ventricle"], None, []),
        (["left ventricle", "right ventricle"], [], None),
        (["left atrium"], [], None),
        (["lung_middle_lobe_right"], [], None),
    ],
)
def test_names_of_sides(names, pairs, doubts):
    wanted = [names] if pairs is None else pairs, names if doubts is None else doubts
    assert sides.named_pairs(names) == wanted


def test_a_side_in_doubt_is_refused(tmp_path):
    folder = dataset(tmp_path / "d", {"0": "background", "1": "left atrium"}, sided() % 2)
    data = whole(folder)
    with pytest.raises(UsageError, match=r"'left atrium'.*pairs=\[\]"):
        data.transform(*T.nnunet())
    with pytest.raises(UsageError, match=r"'left atrium'.*pairs=\[\]"):
        volumes.segment(thresholding(), folder, like=data, out=tmp_path / "o", flip=True)
    told = data.transform(*T.nnunet(pairs=[]))
    assert volumes.segment(thresholding(), folder, like=told, out=tmp_path / "o", flip=True)
    assert next(data.transform(*T.nnunet("yz")).batches())
    for wrong in ([1, 2], [(1, 2), (2, 3)], [(1, "a")], {"other": [(1, 2)]}, [("a", "b")]):
        with pytest.raises(UsageError, match="pairs"):
            data.transform(T.Flip("x", pairs=wrong))


@pytest.mark.parametrize("told_by", ["names", "training", "argument"])
def test_flip_averaging_swaps_left_and_right(tmp_path, told_by):
    mask = sided() % 3
    labels = SIDES if told_by == "names" else {"background": 0, "a": 1, "b": 2}
    folder = dataset(tmp_path / "d", labels, mask, mask > 0)
    train = whole(folder)
    if told_by == "training":
        train = train.transform(T.Flip("x", pairs=[(1, 2)]))
    volumes.save_preparation(train, tmp_path / "run")

    def by_side(batch):
        is_left = np.arange(SHAPE[0]).reshape(-1, 1, 1, 1) < SHAPE[0] / 2
        return np.concatenate([1 - batch, batch * is_left, batch * ~is_left], axis=-1)

    options = {"pairs": [(1, 2)]} if told_by == "argument" else {}
    options |= {"like": tmp_path / "run", "flip": "xy", "output": "float32"}
    found = volumes.segment(by_side, folder, out=tmp_path / "o", **options)
    np.testing.assert_allclose(voxels(found["a"]), np.eye(3)[mask], atol=1e-5)


def test_the_command_takes_the_same_options(tmp_path, cli):
    mask = sided() % 3
    folder = dataset(tmp_path / "d", {"background": 0, "a": 1, "b": 2}, mask)
    volumes.save_preparation(whole(folder), tmp_path / "run")
    image = keras.Input((*SHAPE, 1))
    scores = keras.layers.Dense(3, "softmax")(image)
    model = keras.Model(image, [scores, keras.layers.MaxPool3D()(scores)])
    model.set_weights([np.float32([[0, 10, 20]]), np.float32([0, -5, -20])])
    model.save(tmp_path / "run/model.keras")

    given = ["infer", "--like", tmp_path / "run", "--input", folder, "--out", tmp_path / "o"]
    assert "--first-output" in cli(*given, status=2)
    cli(*given, "--first-output", "--largest-component", "--flip", "--pairs")
    np.testing.assert_array_equal(voxels(tmp_path / "o/a.nii.gz"), mask)
    cli(*given, "--first-output", "--flip", "--pairs", 1, 2, "--output", "float32")
    np.testing.assert_allclose(voxels(tmp_path / "o/a.nii.gz")[mask > 0, 1:], 0.5, atol=0.01)

    given = ["--model", tmp_path / "run/model.keras", "--no-like", "--patch", *SHAPE]
    scan = folder / "imagesTr/a_0000.nii.gz"
    cli("infer", *given, "--first-output", "--input", scan, "--out", tmp_path / "a.nii")
    np.testing.assert_array_equal(voxels(tmp_path / "a.nii").argmax(axis=-1), mask)


@pytest.mark.parametrize("given", ["dataset.json", "", "table.csv"])
def test_cases_whose_files_are_named_alike(tmp_path, given):
    cases = [f"data/case_{n}" for n in (0, 1)]
    make(tmp_path, " ".join(f"{c}/{name}.nii.gz" for c in cases for name in ("imaging", "seg")))
    listed = [{"image": f"./{c}/imaging.nii.gz", "label": f"./{c}/seg.nii.gz"} for c in cases]
    (tmp_path / "dataset.json").write_text(json.dumps({"training": listed}))
    lines = ["image,label", *(",".join(case.values()) for case in listed)]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    assert read(tmp_path, given) == {
        f"case_{n}": {"image": f"{c}/imaging.nii.gz", "label": f"{c}/seg.nii.gz"}
        for n, c in enumerate(cases)
    }


def test_visits_that_no_folder_tells_apart_are_still_refused(tmp_path):
    paths = ["p1/v1/ct.nii", "p1/v2/ct.nii", "p2/v1/ct.nii"]
    (make(tmp_path, " ".join(paths)) / "dataset.json").write_text(
        json.dumps({"training": [{"image": path} for path in paths]})
    )
    with pytest.raises(DataError, match="listed twice"):
        read(tmp_path)


def test_a_list_that_is_one_split_of_its_folder(tmp_path):
    make(tmp_path, "imagesTr/a.nii imagesTr/b.nii")
    about = {"modality": "CT", "numTraining": 80, "training": [{"image": "./imagesTr/b.nii"}]}
    (tmp_path / "dataset.json").write_text(json.dumps(about))
    with pytest.raises(DataError, match=r"a\.nii is not in the 'training'.*layout='pairs'"):
        read(tmp_path)
    assert list(read(tmp_path, "dataset.json")) == ["b"]
    assert list(volumes.read_patients(tmp_path, "pairs")) == ["a", "b"]


def test_cases_that_lie_elsewhere(tmp_path, monkeypatch):
    make(tmp_path, "raw/x.nii raw/y.nii d/imagesTr/other_0000.nii")
    monkeypatch.setenv("RAW", str(tmp_path / "raw"))
    cases = {"c": {"images": ["$RAW/x.nii"], "label": "${RAW}/y.nii"}}
    about = {"channel_names": {"0": "CT"}, "dataset": cases}
    (tmp_path / "d/dataset.json").write_text(json.dumps(about))
    assert read(tmp_path, "d") == {"c": {"image": "raw/x.nii", "label": "raw/y.nii"}}


@pytest.mark.parametrize(
    ("about", "named"),
    [
        ({"numTraining": 3}, "numTraining"),
        ({"file_ending": ".png"}, "file_ending"),
        ({"file_ending": ".nrrd"}, "file_ending"),
        ({"overwrite_image_reader_writer": "MyReader"}, "overwrite_image_reader_writer"),
        ({"tensorImageSize": "2D"}, "tensorImageSize"),
        ({"channel_names": {"1": "CT"}}, "channel_names"),
        ({"labels": {"background": 1}}, "'background' must be 0"),
        ({"labels": {"background": 0, "a": 1, "b": 2}}, "has the label 3"),
        ({"labels": {"background": 0, "a": 1, "c": 3}}, "has the label 2"),
        ({"labels": {"background": 0, "a": 1.5}}, "the label 'a'"),
        ({"labels": {"background": 0, "a": 1, "ignore": 1}}, "'ignore'"),
        ({"labels": {"background": 0, "ignore": [1, 2]}}, "'ignore'"),
        ({"labels": REGIONS}, "regions_class_order"),
        ({"labels": REGIONS, "regions_class_order": [1, 2]}, "regions_class_order"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, about, named):
    dataset(tmp_path, **{"labels": {}, **about}, mask=nested())
    with pytest.raises(DataError, match=named):
        list(whole(tmp_path).batches())


def test_a_spacing_beside_a_tiff_is_refused_by_name(tmp_path):
    make(tmp_path, "imagesTr/a.json labelsTr/a.json")
    for name in ("imagesTr/a_0000.tif", "labelsTr/a.tif"):
        tifffile.imwrite(tmp_path / name, nested())
    about = {"channel_names": {"0": "EM"}, "file_ending": ".tif"}
    (tmp_path / "dataset.json").write_text(json.dumps(about))
    with pytest.raises(DataError, match=r"spacing from .*a\.json"):
        read(tmp_path)


def test_the_decathlons_channels_are_counted(tmp_path):
    listed = [{"image": "a.nii", "label": "m.nii"}]
    about = {"modality": {"0": "T2", "1": "ADC"}, "tensorImageSize": "4D", "training": listed}
    (tmp_path / "dataset.json").write_text(json.dumps(about))
    save(tmp_path / "m.nii", nested())
    save(tmp_path / "a.nii", np.ones((*SHAPE, 2)))
    assert next(whole(tmp_path).batches())["image"].shape[-1] == 2
    save(tmp_path / "a.nii", np.ones((*SHAPE, 3)))
    with pytest.raises(DataError, match=r"3 channel.*modality.*T2, ADC"):
        whole(tmp_path)


def test_folds_keep_the_meaning_and_other_data_sets_are_not_mixed_in(tmp_path):
    folder = dataset(tmp_path / "d", IGNORING, sparse()[0])
    train, _ = tfpipe.split_patients(folder, 2)[0]
    assert next(whole(train).supervised("image", "label").batches())[1].max() == 1
    other = volumes.read_patients(dataset(tmp_path / "e", SIDES, sided()))["a"]
    with pytest.raises(DataError, match="differ in their ignore label"):
        whole({**train, "other": other})


@pytest.mark.parametrize(
    ("files", "layout", "patients"),
    [
        ("c_0000.nii c_0001.nii", "scans", ["c_0000", "c_0001"]),
        ("c_0000.nii c_0001.nii", "nnunet", ["c"]),
        ("images/c_0000.nii images/c_0001.nii", "nnunet", ["c"]),
        ("imagesTr/c_0000.nii imagesTr/c_0001.nii", "pairs", ["c_0000", "c_0001"]),
        ("roi.nii test.nii", "scans", ["roi", "test"]),
        ("atlas.nii test/ct.nii val/ct.nii", "cases", ["test", "val"]),
        ("images/x.nii sub-1/anat/sub-1_T1w.nii", "bids", ["sub-1"]),
        ("images/x.nii a_t1.nii a_t2.nii a_t1ce.nii a_flair.nii", "decathlon", ["x"]),
        ("a_t1.nii a_t2.nii a_t1ce.nii a_flair.nii", "brats", ["a"]),
    ],
)
def test_the_user_says_what_a_folder_is(tmp_path, files, layout, patients):
    assert list(volumes.read_patients(make(tmp_path, files), layout)) == patients


def test_a_layout_that_does_not_fit(tmp_path):
    for name in ("c_0000", "c_0001"):
        save(tmp_path / f"{name}.nii", nested())
    with pytest.raises(DataError, match="layout="):
        whole(tmp_path)
    assert whole(tmp_path, layout="scans").num_examples == 2
    assert len(tfpipe.split_patients(tmp_path, 2, layout="scans")) == 2
    for layout in ("bids", "brats", "pairs", "cases", "decathlon"):
        with pytest.raises(DataError, match=f"no patients in the layout '{layout}'"):
            whole(tmp_path, layout=layout)
    for patients, layout in [(tmp_path, "other"), ({"P": {"image": "a.nii"}}, "scans")]:
        with pytest.raises(UsageError, match="layout"):
            whole(patients, layout=layout)
