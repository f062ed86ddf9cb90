import hashlib
import inspect
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfpipe
from tests.chexnet.drawn import write_dicom
from tests.support import (
    PYTHON,
    batches,
    cached,
    column,
    mpirun,
    run,
    shared,
    wait_for,
    write_records,
)
from tfpipe import DataError, UsageError, chexnet
from tfpipe.chexnet import conversion
from tfpipe.chexnet.images import is_in_colour, read_grey


@pytest.fixture
def copy(phantoms, tmp_path):
    return shutil.copytree(phantoms[0], tmp_path / "images"), phantoms[1], tmp_path / "out"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*-of-*")}


def test_convert_passes_on_every_option_of_read_labels(phantoms, tmp_path, monkeypatch):
    options = dict(inspect.signature(chexnet.read_labels).parameters)
    del options["path"]
    assert options.items() <= inspect.signature(chexnet.convert).parameters.items()

    def read_labels(path, **given):
        assert given == {name: name for name in options}
        raise DataError("reached")

    monkeypatch.setattr(conversion, "read_labels", read_labels)
    with pytest.raises(DataError, match="reached"):
        chexnet.convert(*phantoms, tmp_path, **{name: name for name in options})


def test_tensorflow_alone_reads_the_shards(phantoms, converted):
    truth = {e.image: e.label for e in chexnet.read_labels(phantoms[1]).examples}
    manifest = chexnet.manifest(converted)
    assert manifest["labels_sha256"] == hashlib.sha256(phantoms[1].read_bytes()).hexdigest()
    for name, part in manifest["splits"].items():
        files = sorted(map(str, converted.glob(f"{name}-*")))
        ours = batches(chexnet.load(converted, name, global_batch_size=7, shuffle=False).epoch(0))
        rows = zip(column(ours, "image"), column(ours, "label"), strict=True)
        for record, (image, label) in zip(tf.data.TFRecordDataset(files), rows, strict=True):
            stored = tf.train.Example.FromString(record.numpy()).features.feature
            file = stored["image/filename"].bytes_list.value[0].decode()
            expected = Image.open(phantoms[0] / file).resize((32, 32)).tobytes()
            assert stored["image/encoded"].bytes_list.value[0] == image.tobytes() == expected
            assert tuple(label) == truth.pop(file)
        assert column(ours, "label").sum(axis=0).tolist() == part["positives"]
    assert not truth


def test_every_pixel_format_gives_the_same_grey(tmp_path):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    forms = [Image.fromarray(grey).convert(mode) for mode in ("L", "RGB", "RGBA", "LA", "P")]
    for image in [*forms, Image.fromarray(grey.astype(np.uint16) * 257)]:
        image.save(tmp_path / "x.png")
        np.testing.assert_array_equal(read_grey(tmp_path / "x.png", 16), grey)


def test_nested_folders(copy, converted):
    for number, path in enumerate(sorted(copy[0].iterdir())):
        (copy[0] / f"images_{number % 3}/images").mkdir(parents=True, exist_ok=True)
        path.rename(copy[0] / f"images_{number % 3}/images" / path.name)
    chexnet.convert(*copy, size=32, shards=3)
    assert contents(copy[2]) == contents(converted)


@pytest.mark.parametrize("missing", [0, 2])
def test_bad_images_are_listed_together(copy, missing):
    files = sorted(copy[0].iterdir())
    files[5].write_bytes(files[5].read_bytes()[:300])
    files[90].write_text("not a picture")
    for file in files[:missing]:
        file.unlink()
    with pytest.raises(DataError) as error:
        chexnet.convert(*copy, size=32)
    assert all(file.name in str(error.value) for file in [*files[:missing], files[5], files[90]])
    assert not contents(copy[2])
    manifest = chexnet.convert(*copy, size=32, skip_bad=True)
    loaded = [chexnet.load(copy[2], name, global_batch_size=1) for name in manifest["splits"]]
    assert sum(data.num_examples for data in loaded) == 118 - missing


def test_an_interrupted_conversion_resumes(copy, converted, monkeypatch):
    read = []

    def counting(path, size):
        read.append(path)
        if len(read) == 70:
            raise KeyboardInterrupt
        return read_grey(path, size)

    monkeypatch.setattr(conversion, "read_grey", counting)
    with pytest.raises(KeyboardInterrupt):
        chexnet.convert(*copy, size=32, shards=3, workers=1)
    with pytest.raises(DataError, match="let it finish"):
        chexnet.load(copy[2], global_batch_size=1)
    read.clear()
    chexnet.convert(*copy, size=32, shards=3)
    assert len(read) == 120 - 2 * 28
    assert contents(copy[2]) == contents(converted)


@pytest.mark.ranks
def test_ranks_divide_a_conversion(copy, converted):
    command = [*mpirun(2), PYTHON, "-m", "tfpipe", "convert", "--size", 32, "--shards", 3]
    command += ["--images", copy[0], "--labels", copy[1], "--out"]
    run([*command, copy[2]])
    assert contents(copy[2]) == contents(converted)
    assert chexnet.manifest(copy[2]) == chexnet.manifest(converted)
    assert run([*command, copy[2]]).count("already holds") == 1
    bad = sorted(copy[0].iterdir())[::12]
    for path in bad:
        path.write_text("not a picture")
    printed = run([*command, copy[2], "--overwrite"], status=None)
    assert all(path.name in printed for path in bad) and contents(copy[2]) == contents(converted)


def test_auto_gives_the_converted_fields(converted):
    ours = next(chexnet.load(converted, global_batch_size=4).batches())
    auto = next(tfpipe.from_records(converted / "train-*", "auto", global_batch_size=4).batches())
    np.testing.assert_array_equal(auto["image/encoded"], ours["image"], strict=True)
    np.testing.assert_array_equal(auto["label"], ours["label"], strict=True)


def test_another_conversion_is_replaced_only_on_request(copy):
    first = chexnet.convert(*copy, size=32, shards=3)
    assert chexnet.convert(*copy, size=32, shards=3) == first
    with pytest.raises(UsageError, match="--overwrite"):
        chexnet.convert(*copy, size=16)
    chexnet.convert(*copy, size=16, overwrite=True)
    assert [path.name for path in copy[2].glob("train-*")] == ["train-00000-of-00001"]


def test_a_lost_or_foreign_shard_is_noticed(converted, tmp_path):
    shard = shutil.copytree(converted, tmp_path / "d") / "train-00001-of-00003"
    write_records(shard, [])
    with pytest.raises(DataError, match="0 of the 28 records"):
        chexnet.load(tmp_path / "d", global_batch_size=1)
    shutil.rmtree(tmp_path / "d/.index")
    with pytest.raises(DataError, match="56 records, and it lists 84"):
        chexnet.load(tmp_path / "d", global_batch_size=1)
    shard.unlink()
    with pytest.raises(DataError, match=f"{shard.name} is missing"):
        chexnet.load(tmp_path / "d", global_batch_size=1)


def test_staging_copies_once(converted, tmp_path):
    original = shutil.copytree(converted, tmp_path / "original")
    expected = column(list(chexnet.load(original, global_batch_size=7).batches()), "image")
    first = chexnet.load(original, global_batch_size=7, stage=tmp_path / "local")
    np.testing.assert_array_equal(column(list(first.batches()), "image"), expected)
    wait_for(lambda: len(cached(tmp_path / "local")) == 3)
    # A copy appears as a second link, and removing its temporary name changes its ctime.
    wait_for(lambda: all(path.stat().st_nlink == 1 for path in cached(tmp_path / "local")))
    times = {path: path.stat().st_ctime_ns for path in cached(tmp_path / "local")}
    data = chexnet.load(original, global_batch_size=7, stage=tmp_path / "local")
    shutil.rmtree(original)
    np.testing.assert_array_equal(column(list(data.batches()), "image"), expected)
    assert times == {path: path.stat().st_ctime_ns for path in cached(tmp_path / "local")}


def table_of(paths, tmp_path):
    (tmp_path / "table.csv").write_text(
        "image,patient,A\n" + "".join(f"{p.name},{n},{n % 2}\n" for n, p in enumerate(paths))
    )
    return tmp_path / "table.csv"


def test_photographs_are_refused_unless_grey_is_meant(cli, tmp_path):
    photos = shared("photos")
    labels = table_of(sorted(photos.rglob("*.jpg")), tmp_path)
    command = ["convert", "--images", photos, "--labels", labels, "--out", tmp_path / "d"]
    assert re.search(r"in colour.*from_images.*--grey", cli(*command, "--size", 8, status=2))
    assert not list(tmp_path.glob("d/train*"))
    assert "colour" not in cli(*command, "--size", 8, "--grey")


def test_what_counts_as_colour(tmp_path):
    assert not any(map(is_in_colour, sorted(shared("cxr/images_64").iterdir())[::5]))
    assert not any(map(is_in_colour, shared("cxr/dicom").iterdir()))
    x_ray = Image.open(sorted(shared("cxr/images").iterdir())[0]).convert("RGB")
    lettered = np.array(x_ray)
    lettered[:40, :300] = 255, 0, 0
    pink = (np.asarray(x_ray) * [1, 0.9, 0.95]).astype(np.uint8)
    for name, pixels in {"lettered": lettered, "pink": pink}.items():
        picture = Image.fromarray(pixels)
        picture.save(tmp_path / "a.jpg", quality=40)
        picture.quantize().save(tmp_path / "a.png")
        write_dicom(tmp_path / "a.dcm", pixels, 8, "RGB")
        assert {is_in_colour(path) for path in tmp_path.iterdir()} == {name == "pink"}


def test_a_few_images_in_colour_are_named(copy, capsys):
    path = sorted(copy[0].iterdir())
    for file in path[:30]:
        Image.new("RGB", (8, 8), "red").save(file)
    chexnet.convert(*copy, size=8)
    assert re.search(r"\d+ of 100 sampled images are in colour", capsys.readouterr().err)
