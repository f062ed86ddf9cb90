"""NVIDIA's wheels that are installed together, but don't work together or with this GPU."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tfpipe.training import hardware

_SHARING_PATHS = ("cudnn", "nccl")  # of the libraries that TensorFlow loads
_FIRST_WITHOUT_VOLTA, _TURING = (9, 11), (7, 5)
_LAST_FOR_VOLTA = "nvidia-cudnn-cu12==9.10.2.21"


class Problem(NamedTuple):
    code: str
    problem: str
    cure: str


def _version(name: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


def problems() -> Iterator[Problem]:
    names = [f"nvidia-{library}" for library in _SHARING_PATHS]
    if doubled := [name for name in names if _version(f"{name}-cu12") and _version(f"{name}-cu13")]:
        ours = " ".join(f"{name}-cu12=={_version(f'{name}-cu12')}" for name in doubled)
        theirs = " ".join(f"{name}-cu13" for name in doubled)
        yield Problem(
            "cuda-conflict",
            f"The cu12 and cu13 wheels of {' and '.join(doubled)} are both installed. They have "
            "the same files, so one has overwritten the other, and TensorFlow needs cu12.",
            f"install a PyTorch for CUDA 12, or move it to another environment; then run `pip "
            f"uninstall {theirs}` and `pip install --force-reinstall --no-deps {ours}`",
        )
    cudnn = _version("nvidia-cudnn-cu12")
    if cudnn and tuple(map(int, cudnn.split(".")[:2])) >= _FIRST_WITHOUT_VOLTA:
        oldest = min(hardware.capabilities(), default=_TURING)
        if oldest < _TURING:
            yield Problem(
                "old-gpu",
                f"cuDNN {cudnn} has no convolutions for this GPU, whose compute capability is "
                f"{oldest[0]}.{oldest[1]}, as a V100's or a P100's is.",
                f"`scripts/setup --gpu v100`, or `pip install {_LAST_FOR_VOLTA}`",
            )
