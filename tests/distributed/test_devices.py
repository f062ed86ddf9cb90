"""The code for GPUs, as far as it goes without one. GPUs and their driver are stand-ins here."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import PYTHON, PYTHONPATH, ROOT, mpirun, require, require_ranks, run
from tfpipe import UsageError, World
from tfpipe.cluster.findings import Rank, about_places
from tfpipe.distributed import backends, devices, hardware, horovod_build
from tfpipe.distributed.devices import RankPlace, assign_gpus
from tfpipe.distributed.world import allowed_cores

SOCKETS = {"a": 0, "b": 0, "c": 1, "d": 1}


def seen(socket, gpus="abcd"):
    return {gpu: socket in (SOCKETS[gpu], None) for gpu in gpus}


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ([seen(0), seen(1), seen(0), seen(1)], "acbd"),  # --map-by socket
        ([seen(0), seen(0), seen(1), seen(1)], "abcd"),  # --map-by ppr:2:socket
        ([seen(None)] * 4, "abcd"),  # unbound
        ([seen(0), seen(1)], "ac"),
        ([seen(1)], "c"),
        ([seen(0), seen(0), seen(0), seen(1)], "abdc"),  # one must be far
        (
            [seen(0, "ab"), seen(1, "cd"), seen(0, "ab"), seen(1, "cd")],
            "acbd",
        ),  # --gpu-bind=closest
        ([seen(0, "b"), seen(0, "a")], "ba"),  # --gpus-per-task=1
        ([seen(0, "ab"), seen(0, "a")], "ba"),
        ([seen(0, "ab")] * 3, ["a", "b", None]),
    ],
)
def test_each_rank_gets_a_gpu_on_its_socket(choices, expected):
    assert assign_gpus(choices) == list(expected)


@pytest.mark.ranks
def test_real_ranks_under_map_by_socket_take_their_own_sockets_gpus(tmp_path):
    require({0, 1} <= allowed_cores(), "CPUs 0 and 1")
    for gpu, socket in SOCKETS.items():
        (tmp_path / gpu).mkdir()
        (tmp_path / gpu / "numa_node").write_text(f"{socket}\n")
        (tmp_path / gpu / "local_cpulist").write_text(f"{socket}\n")
    code = f"""
import os, pathlib, pytest, tfpipe
from tfpipe.distributed import devices, hardware
from tfpipe.distributed.world import current_world
hardware.PCI_DEVICES = pathlib.Path({str(tmp_path)!r})
world = current_world()
os.write(1, f"[{{world.rank}} {{devices.choose_gpu(world, 'abcd')}}]".encode())
with pytest.raises(tfpipe.UsageError, match="4 ranks on .*, which see 2 GPU"):
    devices.choose_gpu(world, "ab")
"""
    env = {"HWLOC_THISSYSTEM": "1", "HWLOC_SYNTHETIC": "package:2 core:1 pu:1"}
    binding = ["--map-by", "socket", "--bind-to", "socket:overload-allowed"]
    printed = run([*mpirun(4, *binding), PYTHON, "-c", code], env=env)
    assert all(f"[{rank} {gpu}]" in printed for rank, gpu in enumerate("acbd"))


@pytest.mark.parametrize("firsts", [range(0, 128, 16), [0, 64, 16, 80, 32, 96, 48, 112]])
def test_a_dgx_a100(tmp_path, monkeypatch, firsts):
    """A socket has four NUMA nodes, and two of them have two GPUs each."""
    nodes = dict(zip("abcdefgh", (3, 3, 1, 1, 7, 7, 5, 5), strict=True))
    for gpu, node in nodes.items():
        (tmp_path / gpu).mkdir()
        (tmp_path / gpu / "numa_node").write_text(f"{node}\n")
        (tmp_path / gpu / "local_cpulist").write_text(f"{16 * node}-{16 * node + 15}\n")
    monkeypatch.setattr(hardware, "PCI_DEVICES", tmp_path)
    monkeypatch.setenv("HWLOC_SYNTHETIC", "package:2 core:64 pu:1")
    cpus = [list(range(first, first + 16)) for first in firsts]
    chosen = assign_gpus([{gpu: hardware.nearness(gpu, {*own}) for gpu in nodes} for own in cpus])
    assert sorted(chosen) == list(nodes)
    for first, gpu in zip(firsts, chosen, strict=True):
        assert nodes[gpu] // 4 == first // 64
        assert nodes[gpu] == first // 16 or first // 16 not in nodes.values()
    ranks = [
        Rank(n, "dgx", [own[0] // 64], own, 16, 16, gpu, nodes[gpu], hardware.socket_cpus(gpu))
        for n, (own, gpu) in enumerate(zip(cpus, chosen, strict=True))
    ]
    assert not list(about_places(ranks))


TWO_GPUS = """
import os, sys, tensorflow as tf, tfpipe
from tfpipe.distributed import hardware
from tfpipe.distributed.world import current_world
rank = current_world().rank
hardware.gpus = lambda: ["0000:3b:00.0", "0000:af:00.0"][rank : rank + 1]
tf.config.list_physical_devices = lambda kind=None: ["own"]
tf.config.set_visible_devices = tf.config.experimental.set_memory_growth = lambda *_: None
tfpipe.init()
os.write(1, b"%a" % [os.environ.get(f"NCCL_{name}") for name in ("P2P_DISABLE", "SOCKET_IFNAME")])
"""


@pytest.mark.ranks
@pytest.mark.parametrize("confined", [False, True])
def test_ranks_that_see_one_gpu_each(tmp_path, confined):
    """As under --gpus-per-task=1, with and without a cgroup that hides the other GPU."""
    listed = "" if confined else "00000000:3B:00.0\n00000000:AF:00.0"
    env = {"PATH": program(tmp_path, "nvidia-smi", listed)}
    printed = run([*mpirun(2), PYTHON, "-c", TWO_GPUS], env=env)
    assert printed.count("['1', '=lo']" if confined else "[None, '=lo']") == 2
    assert ("--gpu-bind=none" in printed) == confined


def test_nothing_advises_binding_tasks_to_gpus():
    far = Rank(0, "a", [0], [0, 1], 2, 2, "x", 1, [2, 3])
    (finding,) = about_places([far])
    assert "gpu-bind" not in finding.cure and "gpus-per-task" not in finding.cure
    for page in [*ROOT.glob("docs/*.md"), *ROOT.glob("slurm/*"), ROOT / "README.md"]:
        for paragraph in page.read_text().split("\n\n"):
            if "--gpu-bind=closest" in paragraph or "--gpus-per-task" in paragraph:
                assert "Avoid" in paragraph, page


def install(folder, **versions):
    for name, version in versions.items():
        (about := folder / f"nvidia_{name}-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: nvidia_{name}\nVersion: {version}\n")


@pytest.mark.parametrize(
    ("cudnn", "capability", "codes"),
    [("9.29.0.1", (7, 0), ["old-gpu"]), ("9.10.2.21", (7, 0), []), ("9.29.0.1", (7, 5), [])],
)
def test_a_cudnn_that_is_too_new_for_the_gpu(tmp_path, monkeypatch, cudnn, capability, codes):
    install(tmp_path, cudnn_cu12=cudnn)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(hardware, "capabilities", lambda: [capability])
    found = list(hardware.wheel_problems())
    assert [problem.code for problem in found] == codes
    pinned = "nvidia-cudnn-cu12==9.10.2.21"
    assert all(pinned in own.cure for own in found) and pinned in (ROOT / "setup.cfg").read_text()


@pytest.mark.system
@pytest.mark.parametrize(
    ("command", "status"),
    [(["-m", "tfpipe", "doctor"], 1), (["-c", "import tfpipe; tfpipe.init()"], 0)],
)
def test_wheels_for_two_versions_of_cuda(unusable_gpu, tmp_path, command, status):
    install(tmp_path, cudnn_cu12="9.29.0.1", cudnn_cu13="9.29.0.1")
    printed = run([PYTHON, *command], status, env={"PYTHONPATH": f"{tmp_path}:{PYTHONPATH}"})
    assert "cu12 and cu13 wheels of nvidia-cudnn" in printed
    assert "pip uninstall nvidia-cudnn-cu13" in printed and "nvidia-cudnn-cu12==9.29.0.1" in printed


@pytest.mark.parametrize("suffix", [".keras", ".onnx", ".pt2"])
def test_infer_stops_with_a_gpu_that_it_cannot_use(
    unusable_gpu, tmp_path, monkeypatch, cli, suffix
):
    import keras
    import torch

    from tests.chunks.test_models import onnx_file

    model = tmp_path / f"model{suffix}"
    if suffix == ".keras":
        keras.Sequential([keras.Input((4, 4, 4, 1)), keras.layers.Dense(1)]).save(model)
    elif suffix == ".pt2":
        torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1, 1, 4, 4, 4),)), model)
    else:
        model = onnx_file(tmp_path, "(float[n,1,4,4,4] a) => (float[n,1,4,4,4] b) { b = Neg(a) }")
    np.save(tmp_path / "in.npy", np.ones((4, 4, 4), "f4"))
    command = ["infer", "--input", tmp_path / "in.npy", "--model", model, "--patch", 4]
    command += ["--overlap", 0, "--out", tmp_path / "out.zarr"]
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    assert "This job was given GPUs (SLURM_JOB_GPUS=0), but" in cli(*command, status=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "GPU" not in cli(*command)


def test_shared_and_missing_gpus_are_refused():
    devices.check_places([RankPlace("a", "gpu0"), RankPlace("b", "gpu0")])
    with pytest.raises(UsageError, match="Ranks 0 and 2"):
        devices.check_places(
            [RankPlace("a", "gpu0"), RankPlace("a", "gpu1"), RankPlace("a", "gpu0")]
        )
    with pytest.raises(UsageError, match=r"rank 1 on b has none.* No driver\."):
        devices.check_places([RankPlace("a", "gpu0"), RankPlace("b", None, "No driver.")])


def program(folder, name, output):
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / name).write_text(f"#!/bin/sh\necho '{output}'\n")
    (folder / "bin" / name).chmod(0o755)
    return f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    if hardware.gpus():
        pytest.skip("this host has a real GPU")
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", program(tmp_path, "nvidia-smi", "GPU 0: NVIDIA A100 (UUID: GPU-1)"))


@pytest.mark.system
@pytest.mark.parametrize(
    ("env", "status", "message"),
    [
        ({}, 0, "Warning: This job runs on the CPU. TensorFlow can use no GPU"),
        ({"SLURM_JOB_GPUS": "0"}, 1, "This job was given GPUs (SLURM_JOB_GPUS=0), but TensorFlow"),
    ],
)
def test_no_silent_cpu(unusable_gpu, env, status, message):
    assert message in run([PYTHON, "-c", "import tfpipe; tfpipe.init()"], status, env=env)


def test_the_reason_and_the_remedy(unusable_gpu, monkeypatch):
    assert "driver (libcuda.so.1)" in devices.gpu_problem() and not devices.given_gpus()
    monkeypatch.setattr(hardware, "gpus", lambda: ["0000:3b:00.0"])
    assert "pip install 'tensorflow[and-cuda]'" in devices.gpu_problem()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert devices.given_gpus() == "CUDA_VISIBLE_DEVICES=0,1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("SLURM_JOB_GPUS", "0,1")
    assert devices.gpu_problem() is None


@pytest.mark.parametrize(
    ("nccl", "on_gpus", "expected"),
    [(0, False, "horovod"), (0, True, "tensorflow"), (23207, True, "horovod")],
)
def test_auto_prefers_nccl_on_gpus(monkeypatch, nccl, on_gpus, expected):
    require_ranks("horovod")
    monkeypatch.setattr(
        backends, "_import_horovod", lambda: SimpleNamespace(nccl_built=lambda: nccl)
    )
    assert backends.choose("auto", World(0, 2, launcher="openmpi"), on_gpus) == expected


@pytest.mark.ranks
def test_init_gives_each_rank_one_gpu_and_names_the_back_end():
    code = """
import os, tensorflow as tf, tfpipe
from tfpipe.distributed import hardware
from tfpipe.distributed.world import current_world
hardware.gpus = lambda: ["0000:3b:00.0", "0000:af:00.0"]
tf.config.list_physical_devices = lambda kind=None: ["first", "second"]
tf.config.set_visible_devices = lambda gpu, kind: os.write(1, f"[{rank} {gpu}]".encode())
tf.config.experimental.set_memory_growth = lambda gpu, on: None
rank = current_world().rank
tfpipe.init()
"""
    printed = run([*mpirun(2), PYTHON, "-c", code])
    assert "[0 first]" in printed and "[1 second]" in printed
    assert printed.count("The GPUs all-reduce through NCCL, on the back end") == 1


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("flag", "has_gpu", "installed", "nccl"),
    [
        (None, False, False, False),
        (None, True, False, True),
        (True, False, False, True),
        (None, False, True, True),
        (False, True, True, False),
    ],
)
def test_when_horovod_is_built_with_nccl(monkeypatch, flag, has_gpu, installed, nccl):
    def build(folder, settings, nccl):
        raise InterruptedError(nccl, settings.get("HOROVOD_GPU_OPERATIONS"))

    require_ranks("any")
    monkeypatch.delenv("HOROVOD_GPU_OPERATIONS", raising=False)
    monkeypatch.setattr(hardware, "has_gpus", lambda: has_gpu)
    monkeypatch.setattr(horovod_build, "_note", lambda: {"nccl": installed})
    monkeypatch.setattr(horovod_build, "_pip", lambda *_: None)
    monkeypatch.setattr(horovod_build, "_build", build)
    with pytest.raises(InterruptedError) as stopped:
        horovod_build.install(flag)
    assert stopped.value.args == (nccl, "NCCL" if nccl else None)


@pytest.mark.ranks
def test_the_nccl_build_loads_and_all_reduces():
    require_ranks("horovod")
    require(horovod_build._note().get("nccl"), "tfpipe install-horovod --gpu")
    code = """
import tfpipe, horovod.tensorflow as hvd
from tensorflow.python.framework import kernels
from tfpipe.distributed import job
world = tfpipe.init("horovod")
kinds = {k.device_type for k in kernels.get_registered_kernels_for_op("HorovodAllreduce").kernel}
assert job.has_nccl() and "GPU" in kinds and job.total(world.rank + 1.0, "sum") == 3
print("reduced")
"""
    assert run([*mpirun(2), PYTHON, "-c", code]).count("reduced") == 2


@pytest.mark.system
def test_the_sites_cuda_is_used_if_it_suits_tensorflow(tmp_path, monkeypatch, capsys):
    program(tmp_path, "nvcc", "Cuda compilation tools, release 9.4, V9.4.131")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert horovod_build._site_toolkit(9) == tmp_path
    assert horovod_build._site_toolkit(8) is None
    assert f"{tmp_path} is CUDA 9, and TensorFlow needs 8" in capsys.readouterr().out


@pytest.mark.system
def test_batches_reach_another_device_ahead_of_their_step():
    code = """
import threading, keras, numpy as np, tensorflow as tf, tfpipe
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from tests.support import wait_for
from tfpipe.distributed import devices
from tfpipe.training import step
devices.current = lambda: "/CPU:1"
x = np.random.default_rng(0).random((21, 2), np.float32)
data = tfpipe.from_source({"x": x, "y": x}, global_batch_size=4, shuffle=False).supervised("x", "y")

def model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    return model

taken, epoch = [], data.epoch(0)
batches = step.real_batches(model(), (taken.append(1) or b for b in epoch), epoch)
(first, _), real = next(batches)
assert first.device.endswith("CPU:1") and real
wait_for(lambda: len(taken) == 3)
assert [len(x) for (x, _), _ in batches] == [4, 4, 4, 4, 1]

own, stock, plain = model(), model(), model()
tfpipe.fit(own, data, validation=data, epochs=2)
tfpipe.distribute(stock.optimizer)
stock.fit(data.dataset(), steps_per_epoch=6, epochs=2, validation_data=data.epoch(0))
plain.fit(x, x, batch_size=4, epochs=2, shuffle=False)
for ours in (own, stock):
    np.testing.assert_allclose(ours.get_weights()[0], plain.get_weights()[0], 1e-5)
print("left:", [t.name for t in threading.enumerate() if "prefetch" in t.name])
"""
    assert "left: []" in run([PYTHON, "-c", code])
