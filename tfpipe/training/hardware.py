"""This host's sockets, cores and GPUs, found without TensorFlow."""

import ctypes
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

PCI_DEVICES = Path("/sys/bus/pci/devices")
FAR, SAME_SOCKET, SAME_NODE = range(3)  # a socket may have several NUMA nodes
Places = dict[int, tuple[int, int]]
_MAJOR, _MINOR = 75, 76  # CUDA's attributes for the compute capability


def places() -> Places:
    """The socket and the physical core of each CPU."""
    return _told_to_hwloc() or _in_kernel()


def usable_places() -> Places:
    """Those to which `mpirun` can bind. Slurm may allow any number of cores on each socket."""
    found = places()
    if "HWLOC_SYNTHETIC" in os.environ or found.keys() != _in_kernel().keys():
        return found  # the topology is another machine's
    return {cpu: found[cpu] for cpu in os.sched_getaffinity(0)}


def _in_kernel() -> Places:
    found = {}
    for folder in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology"):
        socket, core = (int((folder / n).read_text()) for n in ("physical_package_id", "core_id"))
        found[int(folder.parent.name[3:])] = socket, core
    return found or {cpu: (0, cpu) for cpu in os.sched_getaffinity(0)}


def _told_to_hwloc() -> Places:
    """A topology that the environment gives. Open MPI binds by it."""
    synthetic = os.environ.get("HWLOC_SYNTHETIC", "").lower()
    if shape := re.fullmatch(r"(?:package|socket):(\d+) core:(\d+) pu:(\d+)", synthetic):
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
    count, device = ctypes.c_int(), ctypes.c_int()
    with suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1")
        if not (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))):
            for ordinal in range(count.value):
                cuda.cuDeviceGet(ctypes.byref(device), ordinal)
                yield cuda, device


def gpus() -> list[str]:
    """The PCI addresses of the visible GPUs. Their ordinals mean nothing to other processes."""
    found, text = [], ctypes.create_string_buffer(32)
    for cuda, device in _devices():
        cuda.cuDeviceGetPCIBusId(text, len(text), device)
        found.append(text.value.decode().lower())
    return found


def capabilities() -> list[tuple[int, int]]:
    """Each visible GPU's compute capability."""
    found, major, minor = [], ctypes.c_int(), ctypes.c_int()
    for cuda, device in _devices():
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        found.append((major.value, minor.value))
    return found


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


def near(gpu: str) -> tuple[int | None, list[int]]:
    """A GPU's NUMA node and that node's CPUs, where the kernel knows them."""
    with suppress(OSError):
        folder = PCI_DEVICES / gpu
        if (node := int((folder / "numa_node").read_text())) >= 0:
            spans = re.findall(r"(\d+)(?:-(\d+))?", (folder / "local_cpulist").read_text())
            return node, [cpu for a, b in spans for cpu in range(int(a), int(b or a) + 1)]
    return None, []


def socket_cpus(gpu: str) -> list[int]:
    """The CPUs of the socket that a GPU is attached to, where the kernel knows it."""
    known = places()
    sockets = {known[cpu][0] for cpu in near(gpu)[1] if cpu in known}
    return sorted(cpu for cpu, (socket, _) in known.items() if socket in sockets)


def nearness(gpu: str, cpus: set[int]) -> int:
    if cpus.intersection(near(gpu)[1]):
        return SAME_NODE
    return SAME_SOCKET if cpus.intersection(socket_cpus(gpu)) else FAR
