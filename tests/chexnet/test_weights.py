"""PyTorch's weights in our backbones, against PyTorch's own results."""

import os
import re

import keras
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from monai.networks.nets import DenseNet121
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support import require, shared
from tfpipe import DataError, UsageError, chexnet
from tfpipe.chexnet.images import read_grey


def fetched(name):
    try:
        return hf_hub_download(name, "model.safetensors")
    except OSError:
        require(False, f"{name} from Hugging Face")


@pytest.fixture(scope="module")
def x_rays():
    return np.stack([read_grey(p, 224) for p in sorted(shared("cxr/images").iterdir())[:2]])


def ours(name, weights, x_rays):
    model = chexnet.build_model(5, 224, name, weights)
    assert model.output.shape == (None, 5)
    features = keras.Model(model.input, model.layers[-2].output)
    return features(x_rays[..., None], training=False).numpy()


def normalized(x_rays):
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (torch.tensor(x_rays)[:, None] / 255 - mean) / deviation


def torch_resnet(state, x):
    def step(x, conv, norm, stride):
        kernel = state[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(state[f"{norm}.{part}"] for part in parts))

    x = functional.max_pool2d(step(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({name[:8] for name in state if name.startswith("layer")}):
        stride = 2 if block.endswith("0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in state else (stride, 1)
        y = x
        for n, own in enumerate(strides, 1):
            y = step(y.relu(), f"{block}.conv{n}", f"{block}.bn{n}", own)
        if f"{block}.downsample.0.weight" in state:
            x = step(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return x.mean((2, 3)).numpy()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("resnet18", "timm/resnet18.a1_in1k"),
        ("resnet50", "imagenet"),
        ("resnet50", "microsoft/resnet-50"),  # the same weights, under the names of Transformers
    ],
)
def test_resnets_give_pytorchs_features(x_rays, name, weights):
    expected = torch_resnet(load_file(fetched(f"timm/{name}.a1_in1k")), normalized(x_rays))
    assert expected.max() > 1
    np.testing.assert_allclose(ours(name, weights, x_rays), expected, rtol=0, atol=1e-4)


def test_densenet_from_a_published_checkpoints_form(x_rays, tmp_path):
    state = load_file(fetched("timm/densenet121.tv_in1k"))
    network = DenseNet121(spatial_dims=2, in_channels=3, out_channels=14).features.eval()
    body = {k.removeprefix("features."): v for k, v in state.items() if k.startswith("features")}
    network.load_state_dict({re.sub(r"(layer\d+)", r"\1.layers", k): v for k, v in body.items()})
    with torch.no_grad():
        expected = network(normalized(x_rays)).relu().mean((2, 3)).numpy()

    old = {re.sub(r"(layer\d+\.[a-z]+)(\d)", r"\1.\2", k): v for k, v in state.items()}
    assert "features.denseblock1.denselayer1.norm.1.weight" in old
    wrapped = {f"module.densenet121.{k}": v for k, v in old.items()}
    checkpoint, path = {"epoch": 14, "state_dict": wrapped}, tmp_path / "model.pth.tar"
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    np.testing.assert_allclose(ours("densenet121", path, x_rays), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files(tmp_path, dtype):
    state = {k: v.to(dtype) for k, v in load_file(fetched("timm/resnet18.a1_in1k")).items()}
    save_file(state, tmp_path / "model.safetensors")
    backbone = chexnet.build_model(1, 32, "resnet18", tmp_path).get_layer("resnet18")
    np.testing.assert_array_equal(backbone.get_layer("bn1").beta, state["bn1.bias"].float())


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_wrong_weights_are_refused(tmp_path):
    state = load_file(fetched("timm/resnet18.a1_in1k"))
    files = {
        "could run code": {"state_dict": state, "args": Planted(str(tmp_path / "ran"))},
        r"layer1\.2\.conv1\.weight is left over": state
        | {"layer1.2.conv1.weight": state["conv1.weight"]},
        "has the shape": state | {"conv1.weight": state["conv1.weight"][:, :1]},
        r"bn1\.bias is missing": {k: v for k, v in state.items() if k != "bn1.bias"},
    }
    for message, contents in files.items():
        torch.save(contents, tmp_path / "a.pth")
        with pytest.raises(UsageError, match=message):
            chexnet.build_model(1, 32, "resnet18", tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "cut.safetensors").write_bytes(b"\xff" * 20)
    with pytest.raises(DataError, match=r"cut\.safetensors can't be read"):
        chexnet.build_model(1, 32, "resnet18", tmp_path / "cut.safetensors")
    with pytest.raises(UsageError, match="is none of these"):
        chexnet.build_model(1, 32, "resnet18", "weights/absent.pth")
