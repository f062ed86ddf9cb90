"""Calls Keras, SavedModel, PyTorch and ONNX models with NumPy arrays, on this rank's GPU."""

import importlib
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.distributed import devices, hardware
from tfpipe.distributed.world import current_world, own_cores
from tfpipe.errors import UsageError, import_extra
from tfpipe.storage import folders, handles

ModelInput = np.ndarray | Mapping[str, np.ndarray]  # a mapping holds named inputs
Call = Callable[[ModelInput], Any]

_ONNX_FLOATS = {"tensor(float16)": "f2", "tensor(float)": "f4", "tensor(double)": "f8"}
_ONNX_GPU = "CUDAExecutionProvider"


def from_file(path: Path, output: str, first_output: bool) -> Call:
    """`output` names one of an ONNX model's outputs."""
    if folders.is_folder(path):
        return _saved_model(path)
    if path.suffix == ".onnx":  # in place, since its weights may lie in files beside it
        return _onnx(path, output, first_output)
    with handles.local_copy(path) as copy:  # these libraries hide the cause of a fault
        if path.suffix == ".pt2":
            return _exported(copy)
        import keras

        return from_keras(keras.saving.load_model(copy, compile=False))


def from_keras(model: Any) -> Call:
    import keras
    import tensorflow as tf

    devices.check_cpu_is_meant(devices.gpu_problem())
    traced = tf.function(lambda batch: model(batch, training=False))
    # Keras would match a dict to a list of inputs by its order, where a name is wrong.
    given = None
    if isinstance(model, keras.Function):
        given = getattr(model, "input", None)
    names = None
    if isinstance(given, list | tuple):
        names = [tensor.name for tensor in given]

    def call(batch: ModelInput) -> Any:
        if names and isinstance(batch, Mapping):
            return traced(list(_named(batch, names).values()))
        return traced(batch)

    return call


def from_module(module: Any) -> Call:
    """A `torch.nn.Module`, on its own device and in evaluation mode, which is undone afterwards."""
    from tfpipe.feed.tensors import evaluating

    turn = threading.Lock()

    def call(batch: ModelInput) -> Any:
        weights = itertools.chain(module.parameters(), module.buffers())
        like = next((weight for weight in weights if weight.is_floating_point()), None)
        place = ("cpu", None) if like is None else (like.device, like.dtype)
        with turn, evaluating(module):
            return _forward(module, batch, *place)

    return call


def _named(batch: ModelInput, inputs: Iterable[str]) -> dict[str, np.ndarray]:
    names = list(inputs)
    if not isinstance(batch, Mapping) and len(names) == 1:
        return {names[0]: batch}
    if not isinstance(batch, Mapping) or set(batch) != set(names):
        given = list(batch) if isinstance(batch, Mapping) else "one array"
        raise UsageError(f"The model takes the inputs {names}, and gets {given}.")
    return {name: batch[name] for name in names}


def _saved_model(path: Path) -> Call:
    import tensorflow as tf

    devices.check_cpu_is_meant(devices.gpu_problem())
    saved = tf.saved_model.load(str(path))

    def call(batch: ModelInput) -> Any:
        function = saved.signatures["serving_default"]  # `saved` must live: it owns the variables
        outputs = function(**_named(batch, function.structured_input_signature[1]))
        return dict(sorted(outputs.items()))  # they come in another order in each process

    return call


def _exported(path: Path) -> Call:
    torch = import_extra("torch", "torch")
    program = torch.export.load(path)
    device = "cpu"
    if torch.cuda.is_available():
        device = f"cuda:{devices.ordinal(current_world(), torch.cuda.device_count())}"
        # `module.to` would miss constants, and the devices that are written into the graph.
        passes = importlib.import_module("torch.export.passes")
        program = passes.move_to_device_pass(program, device)
    else:
        devices.check_cpu_is_meant("PyTorch can use no GPU. Install its build for CUDA.")
    names = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    floats = {x.dtype for x in examples if torch.is_tensor(x) and x.is_floating_point()}
    dtype = floats.pop() if len(floats) == 1 else None
    module = program.module()
    positional = len(program.call_spec.in_spec.unflatten(names)[0])
    return lambda batch: _forward(module, batch, device, dtype, positional)


def _forward(module: Any, batch: ModelInput, device: Any, dtype: Any, positional: int = 0) -> Any:
    """Named inputs go to the parameters of those names, or else as one dict to the first.

    Args:
        positional: How many parameters an exported module insists on getting by position.
    """
    torch = import_extra("torch", "torch")

    def tensor(array: np.ndarray) -> Any:
        # A copy, since the model may write to its input, or take views that need C order.
        copied = torch.from_numpy(np.array(array, order="C"))
        return copied.to(device, dtype if copied.is_floating_point() else None)

    with torch.no_grad():
        if not isinstance(batch, Mapping):
            return module(tensor(batch))
        tensors = {name: tensor(array) for name, array in batch.items()}
        names = list(inspect.signature(module.forward).parameters)
        if not set(tensors) <= set(names):
            if len(names) > 1:
                _named(batch, names)
            return module(tensors)
        return module(*[tensors.pop(name) for name in names[:positional]], **tensors)


def _onnx(path: Path, output: str, first_output: bool) -> Call:
    runtime = import_extra("onnxruntime", "onnx")
    world = current_world()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = own_cores(world)
    providers: list[Any] = ["CPUExecutionProvider"]
    count = len(hardware.gpus())
    if count and _ONNX_GPU in runtime.get_available_providers():
        runtime.preload_dlls()  # finds the CUDA libraries that pip installed
        providers.insert(0, (_ONNX_GPU, {"device_id": devices.ordinal(world, count)}))
    session = runtime.InferenceSession(path, options, providers)
    if _ONNX_GPU not in session.get_providers():
        devices.check_cpu_is_meant(
            "ONNX Runtime can use no GPU. Install onnxruntime-gpu in place of onnxruntime."
        )
    names = [given.name for given in session.get_outputs()]
    if (output or (len(names) > 1 and not first_output)) and output not in names:
        raise UsageError(f"{path} has the outputs {names}. Pick one, as in {path}:{names[0]}.")
    dtypes = {given.name: _ONNX_FLOATS.get(given.type) for given in session.get_inputs()}

    def call(batch: ModelInput) -> Any:
        named = _named(batch, dtypes).items()
        return session.run(
            [output or names[0]], {name: np.asarray(x, dtypes[name]) for name, x in named}
        )[0]

    return call
