"""Every builder reads `classes` alike."""

import numpy as np
import pytest
from PIL import Image

import tfpipe

NAMES = ["ant", "bee"]


@pytest.fixture(params=["images", "texts", "scans"])
def build(request, tmp_path):
    """Builds a pipeline of two examples, which have the labels `NAMES`."""
    for name in NAMES:
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png")
        np.save(tmp_path / f"{name}.npy", np.ones((2, 2, 1), "float32"))
    suffix = "npy" if request.param == "scans" else "png"
    table = tmp_path / "table.csv"
    table.write_text("id,image,label\n" + "".join(f"{n},{n}.{suffix},{n}\n" for n in NAMES))

    def pipeline(classes):
        options = {"label": "label", "classes": classes, "global_batch_size": 2, "shuffle": False}
        if request.param == "images":
            return tfpipe.from_images(table, **options)
        if request.param == "scans":
            return tfpipe.from_volumes(table, **options)
        return tfpipe.from_text(table, str.encode, text="id", **options)

    return pipeline


def test_any_collection_gives_the_order(build):
    for classes in (["bee", "ant"], np.array(["bee", "ant"]), {"bee": 0, "ant": 1}):
        data = build(classes)
        assert data.classes == ("bee", "ant") and {*map(type, data.classes)} == {str}
        assert next(data.batches())["label"].tolist() == [1, 0]
    assert build({"bee", "ant"}).classes == ("ant", "bee")


def test_what_gives_no_order_is_refused(build):
    for classes, message in [
        ("ant", "is a list"),
        (["ant", "bee", "ant"], "twice"),
        ({"ant": 1, "bee": 0}, "order of their numbers"),
    ]:
        with pytest.raises(tfpipe.UsageError, match=message):
            build(classes)
