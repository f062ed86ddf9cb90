import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
import torch
import torch.export.passes

from tfpipe import UsageError, World, infer_volume
from tfpipe.chunks import models, runtimes
from tfpipe.distributed import devices, hardware, rendezvous

BATCH = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)
NAMED = {"b": BATCH, "a": 3 * BATCH}


def call(model, batch=BATCH, channels_first=None):
    result = models.load(model, channels_first).call(batch)
    assert type(result) is np.ndarray
    return result


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Difference(torch.nn.Module):
    def forward(self, a, b):
        return a - b


def exported(folder, module, *args, **kwargs):
    torch.export.save(torch.export.export(module, args, kwargs), folder / "m.pt2")
    return folder / "m.pt2"


def onnx_file(folder, graph):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}'),
        folder / "m.onnx",
    )
    return folder / "m.onnx"


def example():
    return torch.ones(2, 5, 3, 4)


@pytest.mark.parametrize(
    "model",
    [
        lambda b: (b, None),
        lambda b: [None, b],
        lambda b: [b],
        lambda b: {"scores": b, "more": (None, [])},
        lambda b: list(b),
        lambda b: b.tolist(),
        lambda b: torch.tensor(b, requires_grad=True) * 1,
        lambda b: torch.tensor(b).bfloat16(),
        lambda b: tf.cast(b, tf.bfloat16),
        Module(lambda x: (x, None)),
    ],
)
@pytest.mark.parametrize("rows", [1, 2])
def test_the_only_output_is_taken(model, rows):
    result = call(model, BATCH[:rows])
    assert result.dtype.kind == "f" and np.array_equal(result, BATCH[:rows])


def test_scores_and_none_in_a_volume():
    result = infer_volume(lambda b: (b, None), BATCH, patch=(2, 3, 4))
    np.testing.assert_allclose(result, BATCH, 1e-6)


def test_several_outputs_must_be_picked_from(tmp_path):
    image = keras.Input((3, 4, 5))
    two = keras.Model(image, [image * 2, image * 3])
    two.save(tmp_path / "m.keras")
    two.export(tmp_path / "saved", verbose=False)
    pt2 = exported(tmp_path, Module(lambda x: (x + 1, x + 2)), example())
    functions = [lambda b: (b, b), lambda b: {"x": b, "y": b[..., 0]}, Module(lambda x: [x, x])]
    for model in [*functions, two, tmp_path / "m.keras", tmp_path / "saved", pt2]:
        with pytest.raises(UsageError, match=r"2 outputs .*first_output=True"):
            call(model)
    for model in (lambda b: None, lambda b: (None,), lambda b: object(), lambda b: b * 1j):
        with pytest.raises(UsageError, match="no array"):
            call(model)
    assert np.array_equal(
        call(exported(tmp_path, Module(lambda x: (x * 1, None)), example())), BATCH
    )


def test_one_of_onnxs_outputs_must_be_picked(tmp_path):
    graph = "(float[n,c,y,x] a) => (float[n,c,y,x] p, float[n,c,y,x] q) { p = Neg(a) q = Abs(a) }"
    path = onnx_file(tmp_path, graph)
    with pytest.raises(UsageError, match=r"outputs \['p', 'q'\]. Pick one, as in .*onnx:p"):
        call(path)
    assert np.array_equal(call(f"{path}:p"), -BATCH)
    assert np.array_equal(call(f"{path}:q"), abs(BATCH))


def test_named_inputs(tmp_path):
    a, b = (keras.Input((3, 4, 5), name=name) for name in "ab")
    by_name = keras.Model({"a": a, "b": b}, a - b)
    by_name.export(tmp_path / "saved", verbose=False)
    graph = "(float[n,5,y,x] a, float[n,5,y,x] b) => (float[n,5,y,x] c) { c = Sub(a, b) }"
    of_dict = Module(lambda x: x["a"] - x["b"])
    for make in [
        lambda: lambda x: x["a"] - x["b"],
        lambda: by_name,
        lambda: keras.Model([b, a], a - b),
        lambda: tmp_path / "saved",
        lambda: onnx_file(tmp_path, graph),
        Difference,
        lambda: of_dict,
        lambda: exported(tmp_path, Difference(), example(), example()),
        lambda: exported(tmp_path, Difference(), example(), b=example()),
        lambda: exported(tmp_path, Difference(), b=example(), a=example()),
        lambda: exported(tmp_path, of_dict, {"a": example(), "b": example()}),
    ]:
        assert np.array_equal(call(make(), NAMED), 2 * BATCH)
    for model in (
        keras.Model([a, b], a - b),
        tmp_path / "saved",
        tmp_path / "m.onnx",
        Difference(),
    ):
        with pytest.raises(UsageError, match="takes the inputs"):
            call(model, {"a": BATCH, "c": BATCH})


@pytest.mark.parametrize("shape", [(2, 3), (2, 4, 3), (2, 5, 4, 3), (2, 6, 5, 4, 3)])
def test_any_rank_without_a_copy(shape):
    batch = np.random.rand(*shape)
    result = call(lambda b: b[:, :2], batch, channels_first=True)
    assert np.array_equal(result, batch[..., :2]) and np.shares_memory(result, batch)
    network = models.load(abs, None)
    assert models.load(network, True) is network and network.digest is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_module_is_evaluated_in_its_own_dtype(tmp_path, dtype):
    module = torch.nn.Sequential(torch.nn.Conv2d(5, 2, 1), torch.nn.Dropout()).to(dtype)
    result = call(module)
    assert module.training and module[1].training
    expected = module.eval()(torch.tensor(BATCH, dtype=dtype).movedim(-1, 1)).movedim(1, -1)
    path = exported(tmp_path, module, example().to(dtype))
    for found in (result, call(path), call(torch.export.load(path).module())):
        np.testing.assert_allclose(found, expected.float().detach(), atol=1e-4, rtol=1e-2)


@pytest.fixture
def third_rank(monkeypatch):
    """Of four, on a host with four GPUs that TensorFlow doesn't see. They are stand-ins."""
    world = World(2, 4, 2, 4)
    monkeypatch.setattr(runtimes, "current_world", lambda: world)
    monkeypatch.setattr(hardware, "gpus", lambda: list("abcd"))
    monkeypatch.setattr(hardware, "has_gpus", lambda: True)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    monkeypatch.setattr(devices, "_agreed", None)
    monkeypatch.setattr(rendezvous, "gather_on_host", None)  # which would wait for the others
    return world


@pytest.mark.parametrize(("claimed", "expected"), [(False, 2), (True, 1)])
def test_a_model_takes_its_ranks_gpu(third_rank, tmp_path, monkeypatch, claimed, expected):
    if claimed:
        near = [{gpu: gpu in own for gpu in "abcd"} for own in ("ab", "cd", "ab", "cd")]
        with monkeypatch.context() as patch:
            patch.setattr(rendezvous, "gather_on_host", lambda world, own: near)
            assert devices.claim(third_rank) is None
    pt2 = exported(tmp_path, Module(abs), example())
    graph = onnx_file(tmp_path, "(float[n] a) => (float[n] b) { b = Neg(a) }")
    asked, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(
        torch.export.passes, "move_to_device_pass", lambda p, device: asked.append(device) or p
    )
    monkeypatch.setattr(runtimes, "_forward", lambda m, b, device, *_: asked.append(device) or b)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda path, options, ways: asked.append(ways[0]) or session(path, options, ways[1:]),
    )
    for _ in range(2):
        call(pt2)
        models.load(graph, None)
    on_gpu = ("CUDAExecutionProvider", {"device_id": expected})
    assert asked == [f"cuda:{expected}", f"cuda:{expected}", on_gpu] * 2


def test_more_ranks_than_gpus_share_them(third_rank, monkeypatch):
    monkeypatch.setattr(hardware, "gpus", lambda: list("ab"))
    monkeypatch.setattr(rendezvous, "gather_on_host", lambda world, own: [own] * 4)
    assert devices.claim(third_rank) is None and devices.ordinal(third_rank, 2) == 0


def test_onnx_says_when_it_leaves_the_gpu_unused(third_rank, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    models.load(onnx_file(tmp_path, "(float[n] a) => (float[n] b) { b = Neg(a) }"), None)
    assert "Install onnxruntime-gpu" in capsys.readouterr().err
