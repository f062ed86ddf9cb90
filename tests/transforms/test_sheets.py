"""`preview`, and the manual's picture."""

import runpy
from contextlib import contextmanager

import nibabel
import numpy as np
import pytest
from PIL import Image

import tfpipe
from tests.support import ROOT
from tests.transforms.common import noise
from tfpipe import chexnet, plots
from tfpipe import transforms as T


@pytest.fixture
def cells(monkeypatch):
    """The axes of the figures that are drawn."""
    drawn, figure = [], plots.figure

    @contextmanager
    def noting(*arguments):
        with figure(*arguments) as sheet:
            yield sheet
            drawn.extend(sheet.axes)

    monkeypatch.setattr(plots, "figure", noting)
    return drawn


def test_it_shows_the_pixels_of_each_epoch_and_the_labels(converted, cells, tmp_path):
    data = chexnet.load(converted, global_batch_size=8).transform(*chexnet.augmentations("all"))
    path = T.preview(data, tmp_path / "sheet.png", examples=3, epochs=2)
    assert Image.open(path).width > 400 and len(cells) == 6
    steps = list(data.batches(2))
    for row, number in enumerate(steps[0]["index"][:3]):
        seen = [
            b["image"][r]
            for b in steps
            for r in np.flatnonzero((b["index"] == number) & b["valid"])
        ]
        for cell, image in zip(cells[2 * row :][:2], seen, strict=True):
            np.testing.assert_allclose(255 * cell.images[0].get_array(), image[..., 0], atol=1e-3)
        classes = np.compress(data.columns["label"][number], data.classes)
        assert cells[2 * row].get_ylabel() == f"index {number}\n{', '.join(classes) or 'no class'}"


def test_a_slice_is_upright_under_its_mask(cells, tmp_path):
    mask = np.zeros((4, 6, 1), np.int16)
    mask[3, 5] = 2  # right and front
    files = {"image": tmp_path / "a.nii", "mask": tmp_path / "b.nii"}
    for path, voxels in zip(files.values(), (mask * 1.5, mask), strict=True):
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)
    T.preview(tfpipe.from_volumes({"P": files}, global_batch_size=2), tmp_path / "a.png", epochs=1)
    (cell,) = cells
    for layer in cell.images:
        assert np.argwhere(layer.get_array().filled(0)).tolist() == [[0, 3]]
    assert len(cell.images) == 2


def test_streams_joins_and_wrong_arguments(cells, tmp_path):
    pairs = [(noise((9, 9, 3), seed=n), noise((9, 9)) % 3) for n in range(5)]
    stream = tfpipe.from_iterable(lambda: pairs, global_batch_size=2)
    T.preview(stream.transform(T.Affine(20), masks="y"), tmp_path / "a.svg", epochs=1)
    assert [len(cell.images) for cell in cells] == [2] * 4
    part = tfpipe.from_source(pairs, global_batch_size=2).transform(T.Noise(), masks="y")
    T.preview(tfpipe.mix([part, part]).map(dict), tmp_path / "a.svg", epochs=1)
    assert len(cells) == 6
    Image.fromarray(pairs[0][0]).save(tmp_path / "photo.png")
    for data, name, message in (
        (part, "photo.png", "another name"),
        (pairs, "b.png", "takes a pipeline"),
        (tfpipe.from_source([1, 2], global_batch_size=1), "b.png", "no image"),
    ):
        with pytest.raises(tfpipe.UsageError, match=message):
            T.preview(data, tmp_path / name)


def test_the_manuals_picture_has_every_step(cells, tmp_path):
    script = runpy.run_path(str(ROOT / "scripts/draw_steps.py"))
    assert {step.name for step in script["STEPS"].values()} == {*T.__all__} - {
        "DeepSupervision",
        "External",
        "nnunet",
        "preview",
    }
    script["main"](tmp_path / "steps.png")
    assert Image.open(tmp_path / "steps.png").size == Image.open(ROOT / "docs/transforms.png").size
