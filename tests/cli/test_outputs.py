"""No command replaces a file of the user's, and none ever replaces an input."""

import keras
import nibabel
import numpy as np
import pytest
from PIL import Image

import tfpipe
from tests.volumes.common import two_patients
from tfpipe import UsageError, chexnet, chunks, volumes

MASK = np.zeros((8, 8, 6), np.uint8)
MASK[2:6, 2:6, 1:4] = 1


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Two patients in d/, and a run with its model."""
    monkeypatch.chdir(tmp_path)
    two_patients(tmp_path / "d", MASK * np.float32(9) + 0.5, MASK)
    volumes.save_preparation(tfpipe.from_patches("d", 4, global_batch_size=2), "run")
    keras.Sequential([keras.Input((4, 4, 4, 1)), keras.layers.Rescaling(0.1)]).save(
        "run/model.keras"
    )
    return tmp_path


@pytest.fixture
def untouched(folder):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before = contents()
    yield
    assert contents() == before


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
@pytest.mark.parametrize(
    "command",
    [
        "--input d/images/A.nii.gz --threshold 1 --out d/images/A.nii.gz",
        "--input d/images/A.nii.gz --threshold 1 --out d/labels/../images/A.nii.gz",
        "--input d/images/A.nii.gz --mask d/labels/A.nii.gz --out d/labels/A.nii.gz",
        "--input d/images/A.nii.gz --like run --out d/images/A.nii.gz",
        "--input d --like run --out d/labels",
        "--input d/images --like run --out d/images",
        "evaluate --out d/labels/A.nii.gz --labels d/labels/B.nii.gz --csv d/labels/B.nii.gz",
    ],
)
def test_infer_never_replaces_an_input(cli, untouched, command, flags):
    assert "one of the inputs" in cli("infer", *command.split(), *flags, status=2)


def test_nor_do_the_functions(untouched):
    slices = tfpipe.from_volumes("d", global_batch_size=4)
    with pytest.raises(UsageError, match="one of the inputs"):
        volumes.save_predictions(slices, np.zeros((12, 8, 8)), "d/labels", overwrite=True)
    with pytest.raises(UsageError, match="one of the inputs"):
        chunks.save(chunks.crop("d/images/A.nii.gz", 1), "d/images/A.nii.gz", overwrite=True)


def test_another_name_for_an_input_is_one_too(folder):
    (folder / "link.nii.gz").hardlink_to(folder / "d/images/A.nii.gz")
    chunks.save("d/images/A.nii.gz", "copy.zarr")
    for source, out in (("d/images/A.nii.gz", "link.nii.gz"), ("copy.zarr", "zarr://copy.zarr/")):
        with pytest.raises(UsageError, match="one of the inputs"):
            chunks.save(source, out)


def test_true_masks_that_are_no_input_need_overwrite(cli, folder):
    command = "infer", "--input", "d/images", "--like", "run", "--out", "d/labels"
    before = (folder / "d/labels/A.nii.gz").read_bytes()
    assert "--overwrite" in cli(*command, status=2)
    slices = tfpipe.from_volumes("d/images", global_batch_size=4)
    with pytest.raises(UsageError, match="overwrite=True"):
        volumes.save_predictions(slices, np.zeros((12, 8, 8)), "d/labels")
    assert (folder / "d/labels/A.nii.gz").read_bytes() == before
    cli(*command, "--overwrite")
    assert (folder / "d/labels/A.nii.gz").read_bytes() != before


@pytest.mark.parametrize("name", ["out.nii", "out.nii.gz"])
def test_an_earlier_result_is_replaced_until_somebody_edits_it(folder, name):
    chunks.save(MASK, name)
    chunks.save(2 * MASK, name)
    image = nibabel.load(name, mmap=False)
    edited = np.array(image.dataobj)
    assert edited.max() == 2
    edited[0, 0, 0] = 1
    nibabel.save(nibabel.Nifti1Image(edited, image.affine, image.header), name)
    with pytest.raises(UsageError, match="no result of tfpipe's"):
        chunks.save(MASK, name)


def test_scores_replace_only_scores(folder):
    (folder / "m.csv").write_text("patient,mask\nA,d/labels/A.nii.gz\n")
    (folder / "notes.csv").write_text("patient,class\nA,3\n")
    for _ in range(2):
        volumes.evaluate("d/labels", "m.csv", out="scores.csv")
    for name, message in (("m.csv", "one of the inputs"), ("notes.csv", "overwrite=True")):
        with pytest.raises(UsageError, match=message):
            volumes.evaluate("d/labels", "m.csv", out=name)


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf", "jpg"])
def test_a_figure_replaces_only_a_figure(cli, folder, suffix):
    for _ in range(2):
        cli("inspect", "d", "--out", f"sheet.{suffix}")
    Image.new("L", (4, 4)).save("xray.png")
    assert "--out" in cli("inspect", "d", "--out", "xray.png", status=2)
    assert "--json" in cli("bench", "train", "--json", "xray.png", status=2)


def test_records_are_not_rewritten_from_themselves(tmp_path):
    tfpipe.write_records({"x": np.arange(6)}, tmp_path / "s")
    some = tfpipe.from_records(tmp_path / "s-*", "auto", global_batch_size=2).select([0, 1])
    with pytest.raises(UsageError, match="one of the inputs"):
        tfpipe.write_records(some, tmp_path / "s", overwrite=True)


def test_chexnets_commands_keep_tables_and_models(converted, phantoms, tmp_path):
    run, theirs = tmp_path / "run", tmp_path / "theirs"
    theirs.mkdir()
    (theirs / "model.keras").write_text("a model")
    labels = "image,Cardiomegaly,Effusion,Mass\na.png,0,1,0\n"
    (theirs / "scores.csv").write_text(labels)
    with pytest.raises(UsageError, match=r"model\.keras is no result"):
        chexnet.train(converted, theirs, model="small", epochs=1)
    chexnet.train(converted, run, model="small", epochs=1)
    image = next(phantoms[0].iterdir())
    for _ in range(2):
        chexnet.predict(run, image, tmp_path / "own.csv")
        chexnet.evaluate(run, converted, out=tmp_path / "own", bootstrap=10)
    with pytest.raises(UsageError, match="overwrite=True"):
        chexnet.predict(run, image, theirs / "scores.csv")
    with pytest.raises(UsageError, match="one of the inputs"):
        chexnet.predict(run, image, image, overwrite=True)
    with pytest.raises(UsageError, match="another folder"):
        chexnet.evaluate(run, converted, out=theirs)
    assert (theirs / "scores.csv").read_text() == labels
