"""This host's sockets, cores and GPUs, found without TensorFlow."""

import ctypes
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")


def places() -> dict[int, tuple[int, int]]:
    """The socket and the physical core of each CPU."""
    synthetic = os.environ.get("HWLOC_SYNTHETIC", "").lower()  # Open MPI binds by this topology
    if shape := re.fullmatch(r"(?:package|socket):(\d+) core:(\d+) pu:(\d+)", synthetic):
        sockets, cores, threads = map(int, shape.groups())
        return {cpu: divmod(cpu // threads, cores) for cpu in range(sockets * cores * threads)}
    found = {}
    for folder in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology"):
        socket, core = (int((folder / n).read_text()) for n in ("physical_package_id", "core_id"))
        found[int(folder.parent.name[3:])] = socket, core
    return found or {cpu: (0, cpu) for cpu in os.sched_getaffinity(0)}


def gpus() -> list[str]:
    """The PCI addresses of the visible GPUs. Their ordinals mean nothing to other processes."""
    found, count, device = [], ctypes.c_int(), ctypes.c_int()
    with suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1")
        if not (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))):
            for ordinal in range(count.value):
                text = ctypes.create_string_buffer(32)
                cuda.cuDeviceGet(ctypes.byref(device), ordinal)
                cuda.cuDeviceGetPCIBusId(text, len(text), device)
                found.append(text.value.decode().lower())
    return found


def has_gpus() -> bool:
    """Whether the host has GPUs, even if CUDA can't start or the environment hides them."""
    with suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60, check=False)
        if listed.stdout.startswith(b"GPU "):
            return True
    return bool(gpus())


def near(gpu: str) -> tuple[int | None, list[int]]:
    """A GPU's NUMA node and that node's CPUs, where the kernel knows them."""
    with suppress(OSError):
        folder = PCI_DEVICES / gpu
        if (node := int((folder / "numa_node").read_text())) >= 0:
            spans = re.findall(r"(\d+)(?:-(\d+))?", (folder / "local_cpulist").read_text())
            return node, [cpu for a, b in spans for cpu in range(int(a), int(b or a) + 1)]
    return None, []
