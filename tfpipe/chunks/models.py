"""Any network as a function from a batch, channels last, to one NumPy array."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.arguments import loaded_classes
from tfpipe.chunks import history, runtimes
from tfpipe.chunks.runtimes import ModelInput
from tfpipe.errors import Error, UsageError
from tfpipe.storage import folders, identity

_NOT_ARCHITECTURE = ("shared_object_id", "compile_config", "build_config", "build_input_shape")


@dataclass(frozen=True)
class Network:
    """A loaded model.

    Attributes:
        call: Its result may be read-only, and may be the batch's own memory.
        digest: Of its files or weights. A job refuses to go on with others.
        torch_weights: The same for a module's weights, which stored jobs have no `digest` of.
        code: What identifies the code that uses those weights, or None if that is unknown.
        samples: What `inference.probe` found for each input shape.
    """

    call: Callable[[ModelInput], np.ndarray]
    digest: str | None = None
    code: str | None = None
    torch_weights: str | None = None
    samples: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict, repr=False)

    def description(self, key: str | None) -> dict[str, Any]:
        """Its entries in a step, by which a job is recognised."""
        if self.torch_weights:
            weights = {"weights": self.torch_weights}
        else:
            weights = {}
        identity = history.identity_of_key(key) or self.code
        return {"model": self.digest, **weights, history.IDENTITY: identity}


def load(model: Any, channels_first: bool | None, first_output: bool = False) -> Network:
    """Loads any model. By default, `channels_first` is true for PyTorch and ONNX.

    No framework is imported that the model doesn't need.
    """
    if isinstance(model, Network):
        return model
    digest = code = torch_weights = None
    usually_first = False
    if isinstance(model, str | os.PathLike):
        path, output = _path_and_output(model)
        if not folders.exists(path):
            raise UsageError(f"The model {path} doesn't exist.")
        inside = sorted(
            child.path for child in folders.files_below(path, hidden=True) if child.is_file
        )
        digest = identity.sha256_of_files(inside if folders.is_folder(path) else [path])
        code = f"in its file{output}"
        usually_first = path.suffix in (".pt2", ".onnx")
        try:
            model = runtimes.from_file(path, output, first_output)
        except Error:
            raise
        except Exception as error:  # each library has its own types for a bad file
            raise UsageError(f"The model {path} can't be loaded: {str(error)[:300]}") from error
    elif isinstance(model, loaded_classes("keras", "Model")):
        digest = _of_arrays(model.get_weights())
        code = _architecture(model)
        model = runtimes.from_keras(model)
    elif isinstance(model, loaded_classes("torch.nn", "Module")):
        tensor = loaded_classes("torch", "Tensor")
        tensors = (value for value in model.state_dict().values() if isinstance(value, tensor))
        torch_weights = _of_arrays(map(as_array, tensors))
        model = runtimes.from_module(model)
        usually_first = True
    if not callable(model):
        raise UsageError(f"model is a file, a SavedModel's folder or a callable, not {model!r}.")
    is_channels_first = usually_first if channels_first is None else channels_first

    def call(batch: ModelInput) -> np.ndarray:
        if is_channels_first and isinstance(batch, Mapping):
            batch = {name: _moved(array, -1, 1) for name, array in batch.items()}
        elif is_channels_first:
            batch = _moved(np.asarray(batch), -1, 1)
        output = _only_output(model(batch), batch, first_output)
        if not is_channels_first:
            return output
        return _moved(output, 1, -1)

    return Network(
        call, digest, code and f"{code}, channels first: {is_channels_first}", torch_weights
    )


def _path_and_output(model: str | os.PathLike[str]) -> tuple[Path, str]:
    """Splits `FILE.onnx:OUTPUT`."""
    file, colon, output = os.fspath(model).rpartition(".onnx:")
    if colon:
        return (Path(f"{file}.onnx"), output)
    return (Path(model), "")


def _of_arrays(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()


def _architecture(model: Any) -> str | None:
    """A digest of the model's configuration, or None if it holds any code but Keras's own."""
    import keras

    names: dict[str, int] = {}

    def canonical(part: Any, role: str = "") -> Any:
        """The same in every process: names, which Keras numbers, are replaced by their order."""
        if isinstance(part, list | tuple):
            return [canonical(inner, role) for inner in part]
        if not isinstance(part, dict):
            is_name = role in ("name", "keras_history", "input_layers", "output_layers")
            if is_name and isinstance(part, str):
                return names.setdefault(part, len(names))
            return part
        home = part.get("module", "keras") or ""
        kind = part.get("class_name")
        is_activation = home == "builtins" and hasattr(keras.activations, str(part.get("config")))
        if kind in ("Lambda", "__lambda__") or not (home.startswith("keras") or is_activation):
            raise TypeError(kind)
        return {k: canonical(v, k) for k, v in part.items() if k not in _NOT_ARCHITECTURE}

    try:
        if not type(model).__module__.startswith("keras"):
            return None
        return identity.digest(canonical(model.get_config()))
    except (TypeError, NotImplementedError):
        return None


def _moved(array: np.ndarray, source: int, target: int) -> np.ndarray:
    if array.ndim > 2:
        return np.moveaxis(array, source, target)
    return array


def _only_output(result: Any, batch: ModelInput, first_output: bool) -> np.ndarray:
    if _is_list_of_rows(result, batch):
        return np.stack([as_array(row) for row in result])
    outputs = dict(_outputs(result))
    if not outputs:
        raise UsageError(f"The model returns {result!r}, and no array.")
    if len(outputs) > 1 and not first_output:
        names = list(outputs)
        raise UsageError(
            f"The model has {len(names)} outputs ({', '.join(names[:6])}). To take the first, pass "
            "first_output=True (--first-output). For another, make a model with that output alone."
        )
    first, *others = outputs
    # Saving may sort a dict, and a coarser output would pass for one that has lost a margin.
    for name in others:
        if _size(outputs[name]) > _size(outputs[first]):
            raise UsageError(
                f"The model's first output, {first}, is smaller than {name}. Make a model that has "
                "only the one you mean."
            )
    return as_array(outputs[first])


def _size(output: Any) -> int:
    return math.prod(getattr(output, "shape", ()))


def _is_list_of_rows(result: Any, batch: ModelInput) -> bool:
    """Whether it is like `[f(patch) for patch in batch]`, and not a list of several outputs."""
    if isinstance(batch, Mapping) or not isinstance(result, list | tuple):
        return False
    return len(result) == len(batch) and all(_rank(row) == batch.ndim - 1 for row in result)


def _rank(value: Any) -> int | None:
    depth = 0
    while isinstance(value, list) and value:
        value = value[0]
        depth = depth + 1
    rank = 0 if isinstance(value, Number) else getattr(value, "ndim", None)
    return None if rank is None else depth + rank


def _outputs(result: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that isn't None, each with the subscript that picks it."""
    if isinstance(result, Mapping | list | tuple):
        for key, value in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _outputs(value, f"{path}[{key!r}]")
    elif result is not None:
        yield path, result


def as_array(output: Any) -> np.ndarray:
    if isinstance(output, loaded_classes("torch", "Tensor")):
        import torch

        output = (output.float() if output.dtype == torch.bfloat16 else output).numpy(force=True)
    elif isinstance(output, loaded_classes("tensorflow", "Tensor")):
        from tfpipe.feed import tf_private

        output = tf_private.array_view(output)
    array = np.asarray(output)
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise UsageError(
            f"The model returns {type(output).__name__} ({array.dtype}), and no array of real "
            "numbers. Pass a function that picks the scores from it."
        )
    return array
