import keras
import numpy as np
import onnx
import pytest
import torch
from scipy import ndimage
from sklearn import metrics

from tfpipe import DataError, UsageError, chunks, infer_volume
from tfpipe.chunks.grid import Axis, default_chunk, repeated_share

GRID = {"patch": (4, 8, 10), "overlap": (1, 3, 4)}


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def identity(batch):
    return batch


def blur(batch):
    return ndimage.uniform_filter(batch, (1, 3, 3, 3, 1), mode="constant")


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 30, 3), (4, 8, 10), (5, 9, 11), (11, 23, 17), (7, 1, 40, 3)]
)
@pytest.mark.parametrize(
    "options", [{}, {"overlap": 0, "chunk": (3, 7, 9)}, {"crop": 1, "batch_size": 3}]
)
def test_identity_returns_any_shape(shape, options):
    volume = noise(*shape)
    result = infer_volume(identity, volume, **{**GRID, **options})
    np.testing.assert_allclose(result, volume.reshape(*shape[:3], -1), atol=1e-5)


@pytest.mark.parametrize("chunk", [(2, 5, 30), (5, 16, 7), 9])
def test_a_blur_is_the_same_for_any_chunk(chunk):
    volume = noise(9, 21, 26)
    whole = infer_volume(blur, volume, **GRID)
    np.testing.assert_array_equal(
        infer_volume(blur, volume, chunk=chunk, batch_size=2, **GRID), whole
    )


@pytest.mark.parametrize(
    ("model", "crop"), [(blur, 1), (lambda b: blur(b)[:, 1:-1, 1:-1, 1:-1], 0)]
)
def test_without_the_patches_edges_it_is_the_filter_of_the_whole(model, crop):
    volume = noise(9, 21, 26)
    result = infer_volume(model, volume, crop=crop, chunk=8, **GRID)[..., 0]
    np.testing.assert_allclose(result, ndimage.uniform_filter(volume, 3, mode="reflect"), atol=1e-5)


def test_patches_that_disagree_leave_no_seam():
    ramp = np.arange(112, dtype=np.float32).reshape(1, 1, -1)
    result = infer_volume(lambda b: 0 * b + b.mean(), ramp, patch=(1, 1, 64), overlap=(0, 0, 16))
    assert np.ptp(result) == pytest.approx(48) and np.diff(result.ravel()).max() < 5


def test_empty_patches_are_skipped():
    calls, volume, mask = [], noise(8, 32, 30), np.zeros((4, 4, 4))
    mask[0, 0, 3] = 1

    def counted(**options):
        calls.clear()
        return infer_volume(lambda b: calls.append(1) or blur(b), volume, **GRID, **options), len(
            calls
        )

    (whole, every), (masked, few) = counted(), counted(mask=mask)
    inside = np.s_[:2, :8, 24:]
    np.testing.assert_array_equal(masked[inside], whole[inside])
    assert np.count_nonzero(masked) == whole[inside].size and few < every / 10
    volume[:, 8:] = 0
    (whole, _), (skipped, some) = counted(), counted(skip_empty=True)
    assert some < every / 2 and np.array_equal(skipped, whole)


def test_outputs_are_taken_after_blending():
    def two(batch):
        return np.concatenate([blur(batch), 1 - blur(batch)], -1)

    volume = noise(6, 20, 20)
    floats = infer_volume(two, volume, **GRID)
    expected = {"float16": floats.astype("f2"), "uint8": np.rint(floats * 255).astype("u1")}
    expected["argmax"] = floats.argmax(3, keepdims=True).astype("u1")
    for output, values in expected.items():
        np.testing.assert_array_equal(
            infer_volume(two, volume, output=output, **GRID), values, strict=True
        )
    with pytest.raises(DataError, match="holds 0 to 1"):
        infer_volume(identity, volume * 9, output="uint8", **GRID)
    with pytest.raises(UsageError, match="even number"):
        infer_volume(lambda b: b[:, 1:], volume, **GRID)


def test_the_share_of_repeats_is_the_real_one_and_low_by_default():
    calls = []
    step = chunks.infer(noise(9, 21, 26), identity, **GRID)
    infer_volume(lambda b: calls.append(1) or b, noise(9, 21, 26), chunk=8, **GRID)
    distinct = np.prod([len(axis.starts) for axis in step.grid])
    assert repeated_share(step.grid, (8, 8, 8)) == pytest.approx(1 - distinct / (len(calls) - 1))
    grid = [Axis(2000, 16, 4), Axis(20_000, 128, 32), Axis(20_000, 128, 32)]
    chunk = default_chunk((2000, 20_000, 20_000, 1), grid, (32, 128, 128))
    assert np.prod(chunk) <= 2**26 and repeated_share(grid, chunk) < 0.3


def test_a_result_in_memory_takes_channels_first():
    volume = noise(4, 8, 10, 2)
    result = infer_volume(lambda b: b[:, :1], volume, channels_first=True, **GRID)
    np.testing.assert_allclose(result, volume[..., :1], atol=1e-5)


def test_every_kind_of_model_file(tmp_path):
    layer = torch.nn.Conv3d(2, 3, 3, padding=1, bias=False)
    kernel = layer.weight.detach().numpy()
    torch.export.save(torch.export.export(layer, (torch.ones(1, 2, 4, 8, 10),)), tmp_path / "m.pt2")
    model = keras.Sequential(
        [keras.Input((4, 8, 10, 2)), keras.layers.Conv3D(3, 3, padding="same", use_bias=False)]
    )
    model.set_weights([kernel.transpose(2, 3, 4, 1, 0)])
    model.save(tmp_path / "m.keras")
    model.export(tmp_path / "saved", verbose=False)
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[n,2,z,y,x] a) => (float[n,3,z,y,x] b)'
        "{ b = Conv <pads = [1,1,1,1,1,1]> (a, w) }"
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "w"))
    onnx.save(graph, tmp_path / "m.onnx")

    volume = noise(5, 12, 15, 2)
    expected = infer_volume(model, volume, **GRID)
    for name in ("m.keras", "saved", "m.pt2", "m.onnx"):
        np.testing.assert_allclose(
            infer_volume(tmp_path / name, volume, **GRID), expected, atol=1e-5
        )


def test_scores_are_scikit_learns():
    scores, truth = noise(5, 6, 7, 3), (noise(7, 6, 5).T * 3).astype(int)
    found = chunks.evaluate(scores, truth)
    expected = metrics.precision_recall_fscore_support(truth.ravel(), scores.argmax(3).ravel())
    assert list(found["2"].values()) == pytest.approx([expected[i][2] for i in (2, 0, 1)])
    dice = metrics.f1_score(truth.ravel() > 0, scores[..., 1].ravel() > 0.5)
    assert chunks.evaluate(scores, truth, channel=1)["foreground"]["dice"] == pytest.approx(dice)
