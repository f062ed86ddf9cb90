"""Any network as a function of float32 `(batch, z, y, x, channels)` arrays."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.errors import Error, UsageError, import_extra
from tfpipe.world import current_world, own_cores


@dataclass(frozen=True)
class Network:
    call: Callable[[np.ndarray], Any]
    digest: str | None = None  # of its files or weights


def load(model: Any, channels_first: bool | None) -> Network:
    digest = None
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if not path.exists():
            raise UsageError(f"The model {path} doesn't exist.")
        digest = _digest(sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path])
        if channels_first is None:
            channels_first = path.suffix in (".pt2", ".onnx")
        try:
            model = _from_file(path)
        except Error:
            raise
        except Exception as error:  # each library has its own types for a bad file
            raise UsageError(f"The model {path} can't be loaded: {str(error)[:300]}") from error
    elif isinstance(model, keras.Model):
        digest = hashlib.sha256(b"".join(w.tobytes() for w in model.get_weights())).hexdigest()
    if not callable(model):
        raise UsageError(f"model is a file, a SavedModel's folder or a callable, not {model!r}.")
    call = tf.function(lambda batch: model(batch)) if isinstance(model, keras.Model) else model
    if channels_first:
        return Network(lambda b: np.moveaxis(np.asarray(call(np.moveaxis(b, 4, 1))), 1, 4), digest)
    return Network(call, digest)


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with open(path, "rb") as file:
            while piece := file.read(2**22):
                digest.update(piece)
    return digest.hexdigest()


def _from_file(path: Path) -> Any:
    if path.is_dir():
        saved = tf.saved_model.load(str(path))

        def serve(batch: np.ndarray) -> tf.Tensor:
            function = saved.signatures["serving_default"]
            (name,) = function.structured_input_signature[1]
            (output,) = function(**{name: batch}).values()
            return output

        return serve
    if path.suffix == ".pt2":
        torch = import_extra("torch", "torch")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        module = torch.export.load(path).module().to(device)
        return torch.no_grad()(lambda b: module(torch.tensor(b, device=device)).numpy(force=True))
    if path.suffix == ".onnx":
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = own_cores(current_world())
        session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda batch: session.run(None, {session.get_inputs()[0].name: batch})[0]
    return keras.saving.load_model(path, compile=False)
