"""PyTorch's weights, from a file or from Hugging Face, in a Keras backbone."""

import io
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfpipe.errors import UsageError, as_data_error, import_extra, indented_lines
from tfpipe.storage import folders, handles

_EPSILON = 1e-5  # of PyTorch's BatchNorm
_BATCH_NORM = ("weight", "bias", "running_mean", "running_var")
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")

# From Keras's names of DenseNet's layers to torchvision's. Our ResNets have torchvision's already.
_DENSENET: dict[str, Any] = {
    r"conv1_(conv|bn)": r"features.\g<1>0",
    r"conv(\d)_block(\d+)_(\d)_(conv|bn)": lambda m: (
        f"features.denseblock{int(m[1]) - 1}.denselayer{m[2]}.{m[4]}{int(m[3]) + (m[4] == 'bn')}"
    ),
    r"pool(\d)_(conv|bn)": lambda m: f"features.transition{int(m[1]) - 1}.{m[2]}",
    r"^bn$": "features.bn5",
    r"\.bn": ".norm",
}
# From other names in files to torchvision's: its own older ones, and those of Transformers.
_ALIASES: dict[str, Any] = {
    r"(denselayer\d+\.(?:norm|conv))\.([12])": r"\1\2",
    r"embedder\.embedder\.": "layer.0.",
    r"encoder\.stages\.(\d)\.layers": lambda m: f"layer{int(m[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda m: f"conv{int(m[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda m: f"bn{int(m[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


def load(backbone: keras.Model, weights: str) -> None:
    """Sets all the backbone's weights, or raises `UsageError`. The file's head is left out."""
    state = _without_prefix({_renamed(k, _ALIASES): v for k, v in _read(_file(weights)).items()})
    assignments = []
    problems = []
    for layer in backbone.layers:
        if backbone.name == "densenet121":
            torch_name = _renamed(layer.name, _DENSENET)
        else:
            torch_name = layer.name
        for variable, part in zip(layer.weights, _BATCH_NORM, strict=False):
            name = f"{torch_name}.{part}"
            value = state.pop(name, None)
            if value is None:
                problems.append(f"{name} is missing")
                continue
            if value.ndim == 4:
                value = value.transpose(2, 3, 1, 0)
            if value.shape != variable.shape:
                problems.append(f"{name} has the shape {value.shape}, not {variable.shape}")
            elif part == "running_var":
                value = value + np.float32(_EPSILON - layer.epsilon)
            assignments.append((variable, value))
    # Leftover convolutions show that the file is of a deeper network.
    problems += [f"{name} is left over" for name, value in state.items() if value.ndim == 4]
    if problems:
        raise UsageError(
            f"--weights {weights} doesn't fit the model {backbone.name}. Give the --model that "
            f"they were trained in.{indented_lines(problems, 3)}"
        )
    for variable, value in assignments:
        variable.assign(value)


def _renamed(name: str, rules: Mapping[str, Any]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def _without_prefix(state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Wrappers put their own names in front, as in `module.densenet121.`."""
    firsts = (re.fullmatch(r"(.*\.|)(features\.conv0|conv1)\.weight", name) for name in state)
    prefix = min((first[1] for first in firsts if first), key=len, default="")
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def _file(weights: str) -> str:
    if folders.is_file(weights):
        return weights
    for name in _HUB_FILES:
        path = os.path.join(weights, name)
        if folders.is_file(path):
            return path
    is_file_name = weights.endswith((".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt"))
    if is_file_name or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", weights):
        raise UsageError(
            "--weights takes imagenet, none, a file or a Hugging Face name such as "
            f"timm/resnet18.a1_in1k, and {weights} is none of these."
        )
    hub = import_extra("huggingface_hub", "weights")
    reasons = []
    for name in _HUB_FILES:
        try:
            return hub.hf_hub_download(weights, name)
        except Exception as error:  # its types differ between versions of its HTTP client
            reasons.append(" ".join(str(error).split())[:300])
    raise UsageError(
        f"--weights {weights} is no file, and can't be fetched from Hugging Face ({reasons[0]}). "
        "Download model.safetensors elsewhere, and pass --weights FILE."
    )


def _read(path: str) -> dict[str, np.ndarray]:
    with as_data_error(f"--weights {path}"):
        if path.endswith(".safetensors"):
            with handles.local_copy(path) as copy:  # only from a file does it read bfloat16
                arrays = import_extra("safetensors.numpy", "weights").load_file(copy)
            return {name: value.astype(np.float32) for name, value in arrays.items()}
        torch = import_extra("torch", "torch")
        if torch.__version__ < (2, 6):  # CVE-2025-32434
            raise UsageError("PyTorch before 2.6 can't read --weights safely. Upgrade it.")
        try:
            data = handles.read_bytes(path)
            # PyTorch's own reader ignores the archive's checksums.
            bad = data.startswith(b"PK") and zipfile.ZipFile(io.BytesIO(data)).testzip()
            if bad:
                raise ValueError(f"the checksum of {bad} is wrong")
            state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UsageError(
                f"--weights {path} is no file of tensors alone, and loading anything else could "
                "run code. If you trust it, save its state_dict by itself."
            ) from error
        for name in ("state_dict", "model_state_dict", "model", "net"):
            if isinstance(state.get(name), Mapping):
                state = state[name]
        return {k: v.detach().float().numpy() for k, v in state.items() if torch.is_tensor(v)}
