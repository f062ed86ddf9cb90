"""`from_images`: each form of data, its labels, its listing and its smaller copy."""

import json
import os
import shutil
import tarfile
import time

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfpipe
from tests.images.common import (
    CLASSES,
    SIZED,
    as_folders,
    as_records,
    as_tars,
    by_pillow,
    encoded,
    in_order,
    photos,
    write_tar,
)
from tests.support import (
    batches,
    cached,
    column,
    example,
    flip_byte,
    mpirun,
    program,
    require_ranks,
    run,
    shared,
    write_records,
)
from tests.transforms.common import changed, distance, scene
from tfpipe import DataError, UsageError, World
from tfpipe import transforms as T
from tfpipe.images import listing, shrinking

PHOTOS = photos()
LABELS = [0, 0, 0, 1, 1, 1, 2, 2, 2]


def images(path, **options):
    return tfpipe.from_images(path, **{"global_batch_size": 4, **options})


def as_table(folder, photos):
    as_folders(folder, photos)
    rows = [f"{label}/{name},{label}" for name, label, _ in photos]
    (folder / "table.csv").write_text("\n".join(["path,label", *rows]))
    return folder / "table.csv"


FORMS = {
    "folders": as_folders,
    "a pattern": lambda folder, photos: as_folders(folder, photos) / "*/*.jpg",
    "a table": as_table,
    "tars": as_tars,
    "a folder of tars": lambda folder, photos: as_tars(folder, photos) and folder,
    "compressed tars": lambda folder, photos: as_tars(folder, photos, suffix="tar.gz"),
    "records": as_records,
    "a folder of records": lambda folder, photos: as_records(folder, photos) and folder,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same(form, tmp_path):
    data = images(FORMS[form](tmp_path / "data", PHOTOS))
    wanted = [changed(by_pillow(jpeg), *SIZED) for _, _, jpeg in PHOTOS]
    np.testing.assert_array_equal(in_order(data.transform(*SIZED), "image"), wanted)
    assert in_order(data.transform(*SIZED), "label").tolist() == LABELS
    assert data.classes == ((0, 1, 2) if "tar" in form else CLASSES)
    assert [name[-7:] for name in data.columns["name"]] == [name for name, _, _ in PHOTOS]
    assert data.columns["label"].tolist() == LABELS
    with pytest.raises(DataError, match=r"differ in size.*transform\(Resize"):
        next(data.batches())

    moved = images(FORMS[form](tmp_path / "moved", PHOTOS), world=World(1, 2))
    assert moved.fingerprint == data.fingerprint
    unlabelled = images(FORMS[form](tmp_path / "data", PHOTOS), label=False)
    assert "label" not in unlabelled.transform(*SIZED).batch_at(0)


def test_the_real_photographs_have_the_same_pixels_in_every_form(tmp_path):
    paths = sorted(shared("photos").glob("*/*"))
    real = [(path.name, path.parent.name, path.read_bytes()) for path in paths]
    steps = T.RandomResizedCrop(64), T.Flip("x")
    forms = shared("photos"), as_tars(tmp_path / "t", real, 7), as_records(tmp_path / "r", real, 5)
    first, *others = (list(images(path).transform(*steps).batches(2)) for path in forms)
    for other in others:
        np.testing.assert_equal(other, first)
    in_workers = images(shared("photos")).transform(*steps, workers=1)
    np.testing.assert_equal(list(in_workers.batches()), first[: len(first) // 2])


def test_resize_and_crop_are_pillows_on_real_photographs():
    data = images(shared("photos")).select(range(0, 150, 7))
    found = in_order(data.transform(T.Resize(256), T.CenterCrop(224)), "image")
    for name, pixels in zip(data.columns["name"], found, strict=True):
        image = Image.open(shared("photos") / name).convert("RGB")
        width, height = (side * 256 // min(image.size) for side in image.size)
        top, left = round((height - 224) / 2), round((width - 224) / 2)
        resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        assert distance(pixels, resized[top : top + 224, left : left + 224]) <= 1


def test_images_of_one_size_need_no_transform(tmp_path):
    same = [(name, label, encoded(scene((8, 12, 3)), "png")) for name, label, _ in PHOTOS]
    data = images(as_folders(tmp_path, same), channels=1)
    first = batches(data.epoch(0))[0]["image"]
    np.testing.assert_array_equal(first[..., 0], [by_pillow(same[0][2], "L")] * 4)


def test_sets_of_other_sizes_join(tmp_path):
    parts = [
        images(as_folders(tmp_path / "a", PHOTOS)),
        images(as_records(tmp_path / "b", PHOTOS[::-1])),
    ]
    pixels = in_order(tfpipe.concat(parts).transform(*SIZED), "image")
    np.testing.assert_array_equal(pixels[:9], pixels[:8:-1])
    assert T.preview(parts[0], tmp_path / "sheet.png", epochs=1).exists()


def test_litter_is_no_image_and_names_dont_matter(tmp_path):
    as_folders(tmp_path, PHOTOS)
    for name in ("ant/.DS_Store", "ant/._000.jpg", "bee/Thumbs.db", "README.md", "cat/a.xml"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    as_folders(tmp_path / "__MACOSX", PHOTOS)
    as_folders(tmp_path / "ant/.ipynb_checkpoints", PHOTOS)
    (tmp_path / "ant/loop").symlink_to(tmp_path)
    (tmp_path / "ant/000.jpg").rename(tmp_path / "ant/000")
    (tmp_path / "ant/001.jpg").rename(tmp_path / os.fsdecode(b"ant/001 \xe9.PNG"))
    (tmp_path / "cat/deeper").mkdir()
    (tmp_path / "cat/008.jpg").rename(tmp_path / "cat/deeper/008.JPEG")
    data = images(tmp_path)
    assert data.classes == CLASSES and in_order(data.transform(*SIZED), "label").tolist() == LABELS


def test_classes_and_splits_of_folders(tmp_path):
    as_folders(tmp_path / "train", PHOTOS)
    as_folders(tmp_path / "val", PHOTOS[3:])
    with pytest.raises(UsageError, match="split='train'"):
        images(tmp_path)
    train = images(tmp_path, split="train")
    assert (
        images(tmp_path, split="val", classes=train.classes).columns["label"].tolist() == LABELS[3:]
    )
    with pytest.raises(DataError, match=r"ant/000.jpg is 'ant', which is not in `classes`"):
        images(tmp_path / "train", classes=["bee", "cat"])
    with pytest.raises(UsageError, match="no folder 'test'"):
        images(tmp_path, split="test")
    assert "label" not in images(tmp_path / "val/cat").columns

    (tmp_path / "val/ant").mkdir()
    with pytest.raises(DataError, match=r"ant holds no image.*classes="):
        images(tmp_path / "val")
    assert images(tmp_path / "val", classes=CLASSES).num_examples == 6
    (tmp_path / "train/stray.jpg").write_bytes(PHOTOS[0][2])
    with pytest.raises(DataError, match=r"stray.jpg lies beside.*label=False"):
        images(tmp_path / "train")
    with pytest.raises(DataError, match="holds no images"):
        images(tmp_path / "val/ant")


@pytest.mark.parametrize(
    ("folders", "split"),
    [
        (["seg_test/a", "seg_train/a", "seg_pred"], "seg_train"),
        (["train2017", "val2017"], "train2017"),
        (["Training_Set/a", "unlabelled"], "Training_Set"),
        (["train", "test", "a", "b", "c"], "train"),
        (["car", "train"], None),
        (["bullet train", "test tube", "goldfish", "tench"], None),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, folders, split):
    for folder in folders:
        as_folders(tmp_path, [("0.jpg", folder, PHOTOS[0][2])])
    classes = tuple(sorted(folder.partition("/")[0] for folder in folders))
    assert images(tmp_path, classes=classes).classes == classes
    if split is None:
        assert images(tmp_path).classes == classes
        return
    with pytest.raises(UsageError, match=f"split='{split}'"):
        images(tmp_path)
    assert images(tmp_path, split=split).num_examples == 1


def test_a_folder_is_listed_again_only_after_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_SETTLING_NS", 20_000_000)
    folder = as_folders(tmp_path / "photos", PHOTOS)
    listed = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))

    def listings():
        time.sleep(0.05)
        listed.clear()
        count = images(folder).num_examples
        return count, sum(path.startswith(str(folder)) for path in listed)

    assert [listings(), listings()] == [(9, 4), (9, 0)]
    before = (folder / "bee").stat()
    (folder / "bee/new.jpg").write_bytes(PHOTOS[0][2])
    os.utime(folder / "bee", ns=(before.st_atime_ns, before.st_mtime_ns))  # as rsync does
    assert [listings(), listings()] == [(10, 4), (10, 0)]


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("Label;File Name", "{label};{label}/{name}", {}),
        ("My photographs\n\nimage\tclass", "{label}\\{name}\t{label}", {}),
        ("", "{label}/{name} {number}", {}),
        (",id,species,weight", "{n},{stem},{label},2", {"label": "species"}),
        ("photo,mask,category", "{folder}/{label}/{name},m.png,{label}", {"image": "photo"}),
        ("photo,label", "old/place/{name},{label}", {}),
    ],
)
def test_tables_as_people_write_them(tmp_path, header, row, options):
    folder = as_folders(tmp_path / "photos", PHOTOS)
    rows = [
        row.format(n=n, name=name, stem=name[:3], label=label, number=LABELS[n], folder=folder)
        for n, (name, label, _) in enumerate(PHOTOS)
    ]
    (tmp_path / "list.txt").write_text("\n".join([header, *rows]))
    data = images(tmp_path / "list.txt", root=folder, **options).transform(*SIZED)
    np.testing.assert_equal(list(data.batches()), list(images(folder).transform(*SIZED).batches()))


def table_of(folder, *lines):
    as_folders(folder, PHOTOS)
    (folder / "t.csv").write_text("\n".join(lines))
    return folder / "t.csv"


def test_a_tables_other_columns_splits_and_measurements(tmp_path):
    rows = [
        f"{label}/{name},{n / 2},P{n // 3},{'train' if n else 'test'}"
        for n, (name, label, _) in enumerate(PHOTOS)
    ]
    table = table_of(tmp_path, "path,target,Patient ID,split", *rows)
    with pytest.raises(UsageError, match="split="):
        images(table)
    assert images(table, split="train").num_examples == 8
    data = images(table, split="all")
    assert data.classes is None and data.columns["label"].tolist() == [n / 2 for n in range(9)]
    for _, fold in data.split(3):
        assert len(set(fold.columns["patient id"])) == 1


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            ["path,label", "ant/000.jpg,a", "ant/nowhere.jpg,b"],
            "line 3: ant/nowhere.jpg is missing",
        ),
        (["path,label", "ant/000.jpg,a", "./ant/000.jpg,b"], "listed 2 times"),
        (["path,label", "ant/000.jpg,a", "ant/001.jpg,"], "line 3.*no label"),
        (["path,label", "ant/000.jpg,0", "ant/001.jpg,-1"], "line 3 is -1"),
        (["path,label", "ant/000.jpg,0", ",1"], "line 3 names no image"),
        (["path,age,sex", "ant/000.jpg,3,f"], "label="),
        (["left,right", "ant/000.jpg,ant/001.jpg"], "image="),
        (["path,label"], "lists no image"),
    ],
)
def test_wrong_tables(tmp_path, lines, message):
    with pytest.raises(tfpipe.Error, match=message):
        images(table_of(tmp_path, *lines))


def test_webdatasets_own_sample():
    data = images(shared("webdataset/sample.tgz"), channels=1)
    with tarfile.open(shared("webdataset/sample.tgz")) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    names = data.columns["name"].tolist()
    assert names == [name for name in files if name.endswith(".png")]
    np.testing.assert_array_equal(
        in_order(data, "image")[..., 0], [by_pillow(files[n], "L") for n in names]
    )
    assert in_order(data, "label").tolist() == [int(files[name[:-3] + "cls"]) for name in names]


def test_the_members_of_a_sample(tmp_path):
    jpeg = PHOTOS[0][2]
    members = [("__notes__/a.jpg", jpeg), ("./d.1/._a.jpg", b"x"), ("README", b"")]
    for key, label in (("./d.1/a", "owl"), ("./d.2/a", "elk")):
        notes = json.dumps({"kind": label}).encode()
        members += [(f"{key}.JPG", jpeg), (f"{key}.seg.png", jpeg), (f"{key}.json", notes)]
    tar = write_tar(tmp_path / "shard", members)
    with pytest.raises(UsageError, match="image="):
        images(tar)
    assert "label" not in images(tar, image="jpg").columns
    data = images(tar, image="jpg", label="kind")
    assert data.classes == ("elk", "owl") and data.columns["name"].tolist() == [
        "d.1/a.JPG",
        "d.2/a.JPG",
    ]
    with pytest.raises(DataError, match="no label 'txt'"):
        images(tar, image="jpg", label="txt")
    named = images(as_tars(tmp_path / "numbered", PHOTOS), classes=CLASSES)
    assert named.classes == CLASSES and named.columns["label"].tolist() == LABELS


def test_a_tar_that_has_lost_samples_is_refused(tmp_path):
    pattern = as_tars(tmp_path, PHOTOS)
    path = tmp_path / "train-001.tar"
    whole = path.read_bytes()
    with tarfile.open(path) as archive:
        third = archive.getmembers()[2].offset
    spoiled = whole[: third + 10] + b"?" + whole[third + 11 :]
    for content in (whole[:third], whole[: third - 700], spoiled, whole + whole, b""):
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"train-001.tar is (no tar, or is )?cut off"):
            images(pattern)
    path.unlink()
    with pytest.raises(DataError, match=r"No file matches .*train-001.tar"):
        images(pattern)
    with pytest.raises(DataError, match="must have one image"):
        images(write_tar(path, [("a.jpg", PHOTOS[0][2]), ("b.cls", b"1")]))
    with pytest.raises(DataError, match="from_images"):
        tfpipe.from_records(path, global_batch_size=1)


def test_a_real_tfds_folder():
    data = images(shared("tfds/mnist"), split="test", channels=1, global_batch_size=500)
    assert data.classes == tuple(range(10))
    assert data.epoch(0).element_spec["image"].shape == (500, 28, 28, 1)
    digits, labels = map(tfpipe.read_idx, sorted(shared("idx/mnist").glob("t10k-*")))
    steps = list(data.batches())
    ours = zip(map(bytes, column(steps, "image")), column(steps, "label"), strict=True)
    assert sorted(ours) == sorted(zip(map(bytes, digits), labels, strict=True))
    with pytest.raises(UsageError, match="split= one of train, test"):
        images(shared("tfds/mnist/3.0.1"))
    with pytest.raises(DataError, match=r"mnist-train.tfrecord-00000-of-00001"):
        images(shared("tfds/mnist/3.0.1"), split="train")


def test_an_older_tfds_folder_with_named_classes(tmp_path):
    prefix = "tensorflow_datasets.core.features."
    content = {
        "photo": {"type": prefix + "image_feature.Image", "content": {"shape": [None, None, 3]}},
        "kind": {"type": prefix + "class_label_feature.ClassLabel", "content": {"num_classes": 3}},
        "rough": {"type": prefix + "class_label_feature.ClassLabel", "content": {"num_classes": 2}},
    }
    splits = [{"name": name, "shardLengths": ["9"]} for name in ("train", "test", "validation")]
    info = {
        "name": "pets",
        "splits": splits,
        "supervisedKeys": {"input": "photo", "output": "kind"},
    }
    (tmp_path / "features.json").write_text(
        json.dumps({"type": "FeaturesDict", "content": content})
    )
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    (tmp_path / "kind.labels.txt").write_text("cat\nant\nbee\n")
    for split, labels in {"train": LABELS, "test": [-1] * 9, "validation": LABELS[1:]}.items():
        records = [
            example(photo=p[2], kind=n, rough=0) for p, n in zip(PHOTOS, labels, strict=False)
        ]
        write_records(tmp_path / f"pets-{split}.tfrecord-00000-of-00001", records)
    data = images(tmp_path, split="train")
    assert data.classes == ("cat", "ant", "bee") and data.columns["label"].tolist() == LABELS
    assert images(tmp_path, split="train", classes=CLASSES).columns["label"][::3].tolist() == [
        2,
        0,
        1,
    ]
    assert images(tmp_path, split="train", label="rough").classes == (0, 1)
    assert "label" not in images(tmp_path, split="test").columns
    with pytest.raises(DataError, match=r"has 8 records, and dataset_info.json lists 9"):
        images(tmp_path, split="validation")


def test_a_folder_with_the_shards_of_two_splits(tmp_path):
    as_records(tmp_path, PHOTOS)
    as_records(tmp_path, PHOTOS[3:], prefix="validation")
    with pytest.raises(UsageError, match="split= one of train, validation"):
        images(tmp_path)
    held_out = images(tmp_path, split="validation", classes=CLASSES)
    assert held_out.columns["label"].tolist() == LABELS[3:]
    (tmp_path / "sheet.png").write_bytes(PHOTOS[0][2])
    with pytest.raises(UsageError, match="both images and shards"):
        images(tmp_path, split="train")


def test_a_damaged_records_label_is_learnt_once_it_is_repaired(tmp_path):
    pattern = as_records(tmp_path, PHOTOS)
    flip_byte(tmp_path / "train-00001-of-00002", 300)
    damaged = images(pattern, on_error="skip").transform(*SIZED)
    assert in_order(damaged, "label").tolist() == LABELS[:5] + LABELS[6:]
    flip_byte(tmp_path / "train-00001-of-00002", 300)
    repaired = images(pattern).transform(*SIZED)
    assert in_order(repaired, "label").tolist() == LABELS
    assert repaired.fingerprint == damaged.fingerprint


@pytest.mark.parametrize("form", ["folders", "tars", "records"])
def test_shrink(form, tmp_path, monkeypatch):
    monkeypatch.setattr(shrinking, "_SHARD_IMAGES", 4)
    large = [
        (f"{n}.jpg", "ab"[n // 5], encoded(scene((90 + n, 70, 3)), quality=95)) for n in range(9)
    ]
    large[1] = "1.jpg", "a", encoded(scene((20, 30, 3)), "png")
    large[2] = "2.jpg", "a", large[2][2][:-200]
    path = FORMS[form](tmp_path / "data", large)
    options = {"global_batch_size": 1, "cache_dir": tmp_path / "cache", "on_error": "skip"}

    def read(**more):
        data = images(path, shuffle=False, **options | more)
        return [batch["image"][0] if batch["valid"][0] else None for batch in data.batches()]

    small = read(shrink=40)
    assert small[2] is None
    np.testing.assert_array_equal(small[1], by_pillow(large[1][2]))
    for n in (0, 8):
        wanted = changed(by_pillow(large[n][2]), T.Resize(40))
        assert (
            np.abs(small[n] - wanted.astype(int)).mean()
            < 12
            < np.abs(small[n][::-1] - wanted.astype(int)).mean()
        )
    with pytest.raises(
        DataError, match=r"(2.jpg|record 2) can't be decoded: it is cut off.*index is 2"
    ):
        read(shrink=40, on_error="raise")
    assert images(path, shrink=40, **options).fingerprint != images(path, **options).fingerprint

    shards = cached(tmp_path / "cache", "shrunk-images-v2")
    dates = [shard.stat().st_mtime_ns for shard in shards]
    np.testing.assert_equal(read(shrink=40), small)
    assert len(shards) == 3 and [shard.stat().st_mtime_ns for shard in shards] == dates
    flip_byte(shards[0], 100)
    os.truncate(shards[1], 100)
    shards[2].unlink()
    np.testing.assert_equal(read(shrink=40), small)

    large[0] = "0.jpg", "a", encoded(np.zeros((90, 70, 3), np.uint8))
    FORMS[form](tmp_path / "data", large)
    assert not read(shrink=40)[0].any()


def test_a_smaller_copy_notices_damage_in_an_image_that_it_keeps(tmp_path):
    """The copy's images are decoded only as far as the crop."""
    noise = np.random.default_rng(0).integers(256, size=(200, 60, 3), dtype=np.uint8)
    sound = encoded(noise)
    damaged = sound[:-300] + sound[-2:]
    folder = as_folders(tmp_path / "data", [("0.jpg", "a", sound), ("1.jpg", "a", damaged)])
    options = {"on_error": "skip", "shuffle": False, "cache_dir": tmp_path / "cache"}
    whole, copied = (
        next(images(folder, shrink=side, **options).transform(T.CenterCrop(20)).batches())
        for side in (None, 64)
    )
    assert copied["valid"].tolist() == whole["valid"].tolist() == [True, False, False, False]
    np.testing.assert_array_equal(copied["image"][0], whole["image"][0])


@pytest.mark.ranks
def test_two_ranks_list_once_and_share_a_smaller_copy(tmp_path):
    require_ranks("horovod")
    folder = as_folders(tmp_path / "photos", PHOTOS)
    run([*mpirun(2), *program("shrinking"), tmp_path])
    shares = [np.load(tmp_path / f"{rank}.npz") for rank in (0, 1)]
    index, pixels, listed = (
        np.concatenate([s[k] for s in shares]) for k in ("index", "image", "listed")
    )
    assert sorted(index) == list(range(9)) and len(listed) == len(set(listed)) == 4
    assert len(cached(tmp_path / "cache", "shrunk-images-v2")) == 5
    alone = images(folder, shrink=30).transform(*SIZED)
    np.testing.assert_array_equal(pixels[np.argsort(index)], in_order(alone, "image"))


def test_a_file_that_has_gone_is_never_skipped(tmp_path):
    data = images(as_folders(tmp_path / "data", PHOTOS), on_error="skip").transform(*SIZED)
    shutil.rmtree(tmp_path / "data/bee")
    with pytest.raises(DataError, match=r"Can't read .*bee/.*No such file"):
        list(data.batches())


@pytest.mark.parametrize(
    "options",
    [{"channels": 2}, {"shrink": 0}, {"classes": "ant"}, {"split": 1}, {"label": True},
     {"image": "a"}, {"root": "."}, {"on_error": "ignore"}, {"classes": ["ant", "ant"]}],
)  # fmt: skip
def test_wrong_options(tmp_path, options):
    with pytest.raises(UsageError):
        images(as_folders(tmp_path, PHOTOS), **options)


SPEC = {
    "image/encoded": tfpipe.ImageFeature(field="image"),
    "image/class/label": tf.io.FixedLenFeature((), tf.int64),
    "image/object/bbox/xmin": tf.io.VarLenFeature(tf.float32),
}


def test_an_image_feature(tmp_path):
    pattern = as_records(tmp_path, PHOTOS)
    data = tfpipe.from_records(pattern, SPEC, global_batch_size=4).transform(*SIZED)
    assert data.epoch(0).element_spec["image"].shape == (4, 16, 16, 3)
    np.testing.assert_array_equal(
        in_order(data, "image"), in_order(images(pattern).transform(*SIZED), "image")
    )
    assert in_order(data, "image/object/bbox/xmin_length").tolist() == [0, 1, 2] * 3


def test_an_image_feature_in_the_classic_recipe(tmp_path):
    square = [
        (name, label, encoded(scene((32 + 16 * n, 32, 3))))
        for n, (name, label, _) in enumerate(PHOTOS)
    ]
    pattern = as_records(tmp_path, square)

    def read(spec, **options):
        with tfpipe.data_errors():
            return batches(
                tfpipe.interleave_records(
                    pattern, spec, global_batch_size=9, shuffle=False, **options
                ).take(1)
            )[0]

    sized = SPEC | {"image/encoded": tfpipe.ImageFeature(field="image", size=16)}
    wanted = in_order(images(pattern).transform(T.Resize(16), T.CenterCrop(16)), "image")
    for batch in (read(sized), read(sized, epochs=1)):
        assert distance(batch["image"], wanted) <= 1 and batch["image/class/label"][-1] == 3
    exact = tfpipe.from_records(pattern, sized, global_batch_size=4)
    np.testing.assert_array_equal(in_order(exact, "image"), batch["image"])
    with pytest.raises(DataError, match=r"differ in size.*size="):
        read(SPEC)
    square[6] = "6.jpg", "cat", b"no image"
    as_records(tmp_path, square)
    with pytest.raises(DataError, match=r"train-00001-of-00002, record 1 can't be decoded"):
        read(sized)


def test_inspect_decodes_every_image(cli, tmp_path):
    spoiled = [*PHOTOS[:7], ("007.jpg", "cat", PHOTOS[7][2][:-99]), PHOTOS[8]]
    for number, form in enumerate(FORMS.values()):
        sheet = tmp_path / f"{number}.png"
        printed = cli("inspect", form(tmp_path / str(number), spoiled), "--out", sheet, status=1)
        assert "9 images in" in printed and "8 JPEG" in printed and sheet.exists()
        assert "1 problem(s).\n  Index 7: " in printed and "it is cut off" in printed
    printed = cli("inspect", shared("tfds/mnist"), "--split", "test", "--out", sheet)
    assert "10,000 images in a TFDS folder" in printed and "| 1,135 " in printed
    grey = [(f"{n}.png", "ab"[n % 2], encoded(scene((8, 8)), "png")) for n in range(4)]
    assert "4 PNG" in cli(
        "inspect", as_folders(tmp_path / "grey", grey), "--images", "--out", sheet
    )
