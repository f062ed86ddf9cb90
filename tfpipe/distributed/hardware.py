"""This host's sockets, cores, GPUs and CUDA libraries, found without TensorFlow."""

import ctypes
import importlib.metadata
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

PCI_DEVICES = Path("/sys/bus/pci/devices")
FAR, SAME_SOCKET, SAME_NODE = range(3)  # a socket may have several NUMA nodes
CpuPlaces = dict[int, tuple[int, int]]
_MAJOR, _MINOR = 75, 76  # CUDA's attributes for the compute capability

_SHARING_PATHS = ("cudnn", "nccl")  # of the libraries that TensorFlow loads
_FIRST_WITHOUT_VOLTA = (9, 11)
_TURING = (7, 5)
_LAST_FOR_VOLTA = "nvidia-cudnn-cu12==9.10.2.21"


def cpu_places() -> CpuPlaces:
    """The socket and the physical core of each CPU."""
    return _told_to_hwloc() or _in_kernel()


def usable_cpu_places() -> CpuPlaces:
    """Those to which `mpirun` can bind. Slurm may allow any number of cores on each socket."""
    places = cpu_places()
    if "HWLOC_SYNTHETIC" in os.environ or places.keys() != _in_kernel().keys():
        return places  # the topology is another machine's
    return {cpu: places[cpu] for cpu in os.sched_getaffinity(0)}


def _in_kernel() -> CpuPlaces:
    places = {}
    for folder in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology"):
        socket, core = (int((folder / n).read_text()) for n in ("physical_package_id", "core_id"))
        places[int(folder.parent.name[3:])] = socket, core
    return places or {cpu: (0, cpu) for cpu in os.sched_getaffinity(0)}


def _told_to_hwloc() -> CpuPlaces:
    """A topology that the environment gives. Open MPI binds by it."""
    synthetic = os.environ.get("HWLOC_SYNTHETIC", "").lower()
    shape = re.fullmatch(r"(?:package|socket):(\d+) core:(\d+) pu:(\d+)", synthetic)
    if shape:
        sockets, cores, threads = map(int, shape.groups())
        return {cpu: divmod(cpu // threads, cores) for cpu in range(sockets * cores * threads)}
    with suppress(KeyError, OSError, ElementTree.ParseError):  # hwloc ignores a bad file too
        machine = ElementTree.parse(os.environ["HWLOC_XMLFILE"])
        return {
            int(cpu.attrib["os_index"]): (socket, number)
            for socket, package in enumerate(machine.iterfind(".//object[@type='Package']"))
            for number, core in enumerate(package.iterfind(".//object[@type='Core']"))
            for cpu in core.iterfind(".//object[@type='PU']")
        }
    return {}


def _devices() -> Iterator[tuple[ctypes.CDLL, ctypes.c_int]]:
    count = ctypes.c_int()
    device = ctypes.c_int()
    with suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1")
        if not (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))):
            for ordinal in range(count.value):
                cuda.cuDeviceGet(ctypes.byref(device), ordinal)
                yield cuda, device


def gpus() -> list[str]:
    """The PCI addresses of the visible GPUs. Their ordinals mean nothing to other processes."""
    addresses = []
    text = ctypes.create_string_buffer(32)
    for cuda, device in _devices():
        cuda.cuDeviceGetPCIBusId(text, len(text), device)
        addresses.append(text.value.decode().lower())
    return addresses


def capabilities() -> list[tuple[int, int]]:
    """Each visible GPU's compute capability."""
    versions = []
    major = ctypes.c_int()
    minor = ctypes.c_int()
    for cuda, device in _devices():
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        versions.append((major.value, minor.value))
    return versions


def _nvidia_smi(*options: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["nvidia-smi", *options]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=60, check=False
        ).stdout
    return ""


def reachable_gpus() -> list[str]:
    """The visible GPUs, and those that CUDA_VISIBLE_DEVICES hides but no cgroup does."""
    listed = _nvidia_smi("--query-gpu=pci.bus_id", "--format=csv,noheader").lower()
    return sorted({*gpus(), *re.findall(r"\w{4}:\w\w:\w\w\.\w", listed)})


def has_gpus() -> bool:
    """Whether the host has GPUs, even if CUDA can't start or the environment hides them."""
    return _nvidia_smi("-L").startswith("GPU ") or bool(gpus())


def numa_node_of(gpu: str) -> tuple[int | None, list[int]]:
    """A GPU's NUMA node and that node's CPUs, where the kernel knows them."""
    with suppress(OSError):
        folder = PCI_DEVICES / gpu
        node = int((folder / "numa_node").read_text())
        if node >= 0:
            spans = re.findall(r"(\d+)(?:-(\d+))?", (folder / "local_cpulist").read_text())
            return node, [cpu for a, b in spans for cpu in range(int(a), int(b or a) + 1)]
    return None, []


def socket_cpus(gpu: str) -> list[int]:
    """The CPUs of the socket that a GPU is attached to, where the kernel knows it."""
    known = cpu_places()
    sockets = {known[cpu][0] for cpu in numa_node_of(gpu)[1] if cpu in known}
    return sorted(cpu for cpu, (socket, _) in known.items() if socket in sockets)


def nearness(gpu: str, cpus: set[int]) -> int:
    if cpus.intersection(numa_node_of(gpu)[1]):
        return SAME_NODE
    if cpus.intersection(socket_cpus(gpu)):
        return SAME_SOCKET
    return FAR


class WheelProblem(NamedTuple):
    code: str
    problem: str
    cure: str


def _installed_version(name: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


def wheel_problems() -> Iterator[WheelProblem]:
    names = [f"nvidia-{library}" for library in _SHARING_PATHS]
    doubled = [
        name
        for name in names
        if _installed_version(f"{name}-cu12") and _installed_version(f"{name}-cu13")
    ]
    if doubled:
        ours = " ".join(f"{name}-cu12=={_installed_version(f'{name}-cu12')}" for name in doubled)
        theirs = " ".join(f"{name}-cu13" for name in doubled)
        yield WheelProblem(
            "cuda-conflict",
            f"The cu12 and cu13 wheels of {' and '.join(doubled)} are both installed. They have "
            "the same files, so one has overwritten the other, and TensorFlow needs cu12.",
            f"install a PyTorch for CUDA 12, or move it to another environment; then run `pip "
            f"uninstall {theirs}` and `pip install --force-reinstall --no-deps {ours}`",
        )
    cudnn = _installed_version("nvidia-cudnn-cu12")
    if cudnn and tuple(map(int, cudnn.split(".")[:2])) >= _FIRST_WITHOUT_VOLTA:
        oldest = min(capabilities(), default=_TURING)
        if oldest < _TURING:
            yield WheelProblem(
                "old-gpu",
                f"cuDNN {cudnn} has no convolutions for this GPU, whose compute capability is "
                f"{oldest[0]}.{oldest[1]}, as a V100's or a P100's is.",
                f"`scripts/setup --gpu v100`, or `pip install {_LAST_FOR_VOLTA}`",
            )
