"""NumPy batches as PyTorch's tensors, on their way to a device and a module."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from tfpipe.parallel import threaded_map

_AHEAD = 2  # batches on their way, while the loop works on another


def map_fields(function: Callable[[Any], Any], batch: Any) -> Any:
    """The batch with each field replaced, at any depth of dicts and tuples."""
    if type(batch) is np.ndarray:  # the usual case, first
        return function(batch)
    if isinstance(batch, Mapping):
        return {name: map_fields(function, field) for name, field in batch.items()}
    if isinstance(batch, tuple | list):
        return tuple(map_fields(function, field) for field in batch)
    return function(batch)


def as_tensor(array: Any) -> Any:
    """A tensor on the array's own memory. Text and dates stay NumPy's."""
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.kind not in "biufc":
        if array.dtype.name == "bfloat16":
            return as_tensor(array.view(np.int16)).view(torch.bfloat16)
        return array
    flags = array.flags
    if not (flags.writeable and flags.c_contiguous and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Inside, the module is in evaluation mode. Afterwards, each of its parts is as it was."""
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False  # `eval()` raises for an exported module
        yield
    finally:
        for part in training:
            part.training = True


def _map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    return map_fields(lambda field: function(field) if torch.is_tensor(field) else field, batch)


class _Sent(NamedTuple):
    batch: Any
    copied: Any = None  # the CUDA event that follows its copies


class _Sender:
    """Sends batches to a device. Make it on the loop's thread, whose GPU is the current one."""

    def __init__(self, device: torch.device | None) -> None:
        self.device = device
        self.gpu = None
        self.stream = None
        if device is None:
            # Whoever moves the batch can then do it without waiting.
            if torch.cuda.is_initialized():
                self.gpu = torch.cuda.current_device()
        elif device.type == "cuda":
            self.gpu = torch.cuda.current_device() if device.index is None else device.index
            self.device = torch.device("cuda", self.gpu)
            self.stream = torch.cuda.Stream(self.gpu)

    @property
    def copies(self) -> bool:
        return self.gpu is not None or (self.device is not None and self.device.type != "cpu")

    def send(self, arrays: Any) -> _Sent:
        batch = map_fields(as_tensor, arrays)
        if self.gpu is None:
            return _Sent(_map_tensors(lambda tensor: tensor.to(self.device), batch))
        with torch.cuda.device(self.gpu):  # or a new thread would take memory on GPU 0
            batch = _map_tensors(lambda tensor: tensor.pin_memory(), batch)
            if self.stream is None:
                return _Sent(batch)
            with torch.cuda.stream(self.stream):
                batch = _map_tensors(lambda t: t.to(self.device, non_blocking=True), batch)
            return _Sent(batch, self.stream.record_event())

    def receive(self, sent: _Sent) -> Any:
        if sent.copied is not None:
            stream = torch.cuda.current_stream(self.gpu)
            stream.wait_event(sent.copied)
            # Or the next copy could reuse a tensor's memory while a queued step still reads it.
            _map_tensors(lambda tensor: tensor.record_stream(stream), sent.batch)
        return sent.batch


def on_device(
    batches: Iterator[Any], device: torch.device | None, background: bool
) -> Generator[Any, None, None]:
    """The batches as tensors. With `background`, a thread reads and copies the next ones."""
    sender = _Sender(device)
    if not sender.copies:
        yield from (map_fields(as_tensor, batch) for batch in batches)
        return
    sent = map(sender.send, batches)
    if not background:
        yield from map(sender.receive, sent)
        return
    ahead = threaded_map(
        lambda _: next(sent, None), itertools.count(), 1, depth=_AHEAD, name="copy"
    )
    with closing(ahead):
        for one in ahead:
            if one is None:
                return
            yield sender.receive(one)
