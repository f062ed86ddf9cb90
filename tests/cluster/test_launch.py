import json
import os
import re
import shlex

import pytest

from tests.support import LOCAL_MPI, PYTHON, ROOT, mpirun, require, require_ranks, run
from tfpipe.cluster import launch
from tfpipe.cluster.findings import Rank, about_places
from tfpipe.distributed import hardware
from tfpipe.distributed.world import allowed_cores

pytestmark = pytest.mark.system

LAUNCH = ROOT / "scripts" / "launch"
TWO_SOCKETS = {"HWLOC_THISSYSTEM": "1", "HWLOC_SYNTHETIC": "package:2 core:1 pu:1"}
BIG = {"HWLOC_SYNTHETIC": "package:2 core:4 pu:1"}


@pytest.fixture(autouse=True)
def open_mpi():
    require_ranks("any")
    require({0, 1} <= allowed_cores(), "CPUs 0 and 1")


@pytest.mark.parametrize("topology", ["package:2 core:1 pu:1", "package:1 core:2 pu:1"])
def test_each_rank_is_really_bound_to_its_own_cores(topology, mpi_path):
    code = "import os, tfpipe.distributed.world as w\n"
    code += "os.write(1, b'%a' % [w.current_world().rank, os.sched_getaffinity(0)])"
    env = TWO_SOCKETS | {"HWLOC_SYNTHETIC": topology, "PATH": mpi_path}
    printed = run([LAUNCH, "-np", 2, "--", PYTHON, "-c", code], env=env)
    assert "[0, {0}]" in printed and "[1, {1}]" in printed


@pytest.fixture(scope="module", params=["on PATH", "Open MPI 5"])
def mpi_path(request):
    """PATH for the usual mpirun, or for the one that `.ci/run` installs beside it."""
    if request.param == "on PATH":
        return os.environ["PATH"]
    folder = ROOT / ".venv/openmpi-5/bin"
    require(folder.exists(), "Open MPI 5, which .ci/run installs")
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def bindings(line, env):
    """The cores that the real mpirun would give each rank."""
    five = "Open MPI) 5" in run(["mpirun", "--version"], env=env)
    dry = ["--display", "map", "--runtime-options", "donotlaunch"]
    dry = dry if five else ["--display-map", "--do-not-launch", "--host", "localhost:64"]
    printed = run(["sh", "-c", f"{shlex.join([line[0], *dry, *line[1:]])}; true"], env=env)
    if five:
        lists = re.findall(r"Binding: package\[\d\]\[core:(.*?)\]", printed)
        spans = (re.findall(r"(\d+)-?(\d*)", own) for own in lists)
        return [[n for a, b in own for n in range(int(a), int(b or a) + 1)] for own in spans]
    maps = sorted(re.findall(r"Process rank: (\d).*:((?:\[[B./]+\])+)", printed))
    return [[n for n, core in enumerate(re.findall("[B.]", m)) if core == "B"] for _, m in maps]


@pytest.mark.parametrize(
    ("cores", "ranks", "expected"),
    [
        (4, 2, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (4, 4, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        (4, 3, [[0, 1], [2, 3], [4, 5]]),
        (7, 3, [[0, 1, 2], [3, 4, 5], [7, 8, 9]]),
        (3, 5, [[0], [1], [2], [3], [4]]),
    ],
)
def test_ranks_get_cores_of_their_own_on_one_socket(mpi_path, cores, ranks, expected):
    env = {"HWLOC_SYNTHETIC": f"package:2 core:{cores} pu:1", "PATH": mpi_path}
    line = shlex.split(run([LAUNCH, "-np", ranks, "--dry-run", "true"], env=env))
    assert bindings(line, env) == expected


def uneven(path, counts):
    """The variables of a host whose sockets have that many cores."""

    def element(kind, number, cpus, inside=""):
        mask = f"0x{sum(1 << cpu for cpu in cpus):08x}"
        sets = f'cpuset="{mask}" complete_cpuset="{mask}" nodeset="0x1" complete_nodeset="0x1"'
        return f'<object type="{kind}" os_index="{number}" {sets}>\n{inside}</object>\n'

    # Each socket begins with a CPU that exists, so that two ranks can really be bound.
    cpus = [0, *range(2, counts[0] + 1), 1, *range(counts[0] + 1, sum(counts))]
    inside = element("NUMANode", 0, cpus)
    for number, own in enumerate((cpus[: counts[0]], cpus[counts[0] :])):
        cores = (element("Core", cpu, [cpu], element("PU", cpu, [cpu])) for cpu in own)
        inside += element("Package", number, own, "".join(cores))
    head = '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE topology SYSTEM "hwloc2.dtd">\n'
    machine = element("Machine", 0, cpus, inside)
    path.write_text(f'{head}<topology version="2.0">\n{machine}</topology>\n')
    return {"HWLOC_THISSYSTEM": "1", "HWLOC_XMLFILE": str(path)}


@pytest.mark.parametrize("counts", [(24, 8), (20, 12), (17, 15), (3, 29)])
@pytest.mark.parametrize("ranks", [2, 4])
def test_uneven_sockets(mpi_path, tmp_path, counts, ranks):
    env = uneven(tmp_path / "host.xml", counts) | {"PATH": mpi_path}
    line = shlex.split(run([LAUNCH, "-np", ranks, "--dry-run", "true"], env=env))
    found = bindings(line, env)
    (each,) = set(map(len, found))
    assert len(found) == ranks and len({core for own in found for core in own}) == ranks * each
    assert each >= 24 // ranks
    if (counts, ranks) in (((20, 12), 2), ((17, 15), 2)):
        assert run([LAUNCH, "-np", 2, "--", "echo", "started"], env=env).count("started\n") == 2


def test_the_other_hosts_of_an_allocation_may_have_other_shares(monkeypatch):
    present = {cpu: divmod(cpu, 24) for cpu in range(48)}
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    monkeypatch.setattr(hardware, "cpu_places", lambda: present)
    monkeypatch.setattr(
        hardware, "usable_cpu_places", lambda: {c: present[c] for c in range(8, 40)}
    )
    for version, each in (("4.1.4", 8), ("5.0.1", 6)):  # 13 + 19 cores hold no four ranks of 7
        monkeypatch.setattr(launch, "mpi_version", lambda v=version: f"mpirun (Open MPI) {v}")
        assert f"ppr:4:node:PE={each}" in launch.command_line(["true"], ranks=8, gpus=4)


def test_what_buckets_and_fabrics_need_is_forwarded_by_name():
    names = ["AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "GOOGLE_APPLICATION_CREDENTIALS"]
    names += ["AZURE_STORAGE_ACCOUNT_KEY", "FI_PROVIDER", "XDG_CACHE_HOME", "TFPIPE_CACHE"]
    env = dict.fromkeys(names, "/a-secret") | {"TFPIPE_INTERFACE": "ib0"}
    printed = run([LAUNCH, "-np", 2, "--hosts", "a,b", "--dry-run"], env=env)
    assert all(f"-x {name} " in printed for name in names) and "a-secret" not in printed


def test_on_one_host_no_rank_listens_beyond_loopback(monkeypatch):
    require_ranks("horovod")
    code = """
import psutil, tfpipe
tfpipe.init("horovod")
found = [own.laddr.ip for own in psutil.Process().net_connections() if own.status == "LISTEN"]
print("open:", set(found) - {"127.0.0.1"})
"""
    for name in ("OMPI_MCA_btl", "OMPI_MCA_pml"):
        monkeypatch.delitem(LOCAL_MPI, name)
    assert run([LAUNCH, "-np", 2, "--", PYTHON, "-c", code]).count("set()") == 2


def test_hosts_environment_and_arguments(tmp_path):
    (tmp_path / "hosts").write_text("# two\nnode1 slots=4\n\nnode2 slots=4\n")
    command = [
        LAUNCH,
        "--gpus",
        4,
        "--hostfile",
        tmp_path / "hosts",
        "--data",
        "a b;$c",
        "--dry-run",
    ]
    printed = run([*command, "-x", "MINE"], env=BIG | {"NCCL_DEBUG": "INFO"})
    assert "-np 8 --map-by ppr:2:socket:PE=2" in printed
    assert "-x NCCL_DEBUG" in printed and "-x MINE" in printed
    assert shlex.split(printed)[-3:] == ["train", "--data", "a b;$c"]
    assert "ppr:3:node:PE=2" in run([*command, "-np", 6], env=BIG)
    assert "can't share 4 GPUs" in run([*command, "-np", 10], 2, env=BIG)
    assert "--oversubscribe" in run([LAUNCH, "-np", 9, "--dry-run"], 2, env=BIG)


def test_the_doctor_catches_plain_mpirun(converted):
    require_ranks("horovod")
    doctor = [PYTHON, "-m", "tfpipe", "doctor", "--json", "--data", converted, "--model", "small"]
    env = TWO_SOCKETS | {"HWLOC_SYNTHETIC": "package:2 core:2 pu:1"}
    printed = run([*mpirun(2)[:1], "-np", 2, *doctor], 1, env=env)
    report = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    places = [(rank["sockets"], rank["cpus"], rank["threads"]) for rank in report["ranks"]]
    assert places == [([0], [0], 1), ([0], [1], 1)]
    assert report["backends"] == {"tensorflow": "works", "horovod": "works"}
    assert [finding["code"] for finding in report["findings"]] == ["one-core"]
    assert report["all_reduce"]["backend"] == "horovod" and report["all_reduce"]["correct"]
    assert report["all_reduce"]["gigabytes_per_second"] > 0
    assert report["training"]["steps"] == 4 and report["training"]["distance"] < 1e-5
    assert "--map-by socket" in report["findings"][0]["cure"]
    assert report["speed"]["input"] > 0 < report["speed"]["model"]


def test_the_doctor_notices_an_all_reduce_that_adds_nothing_on_the_device():
    code = """
import dataclasses, sys, tfpipe.cli
from tfpipe.distributed import job
join = job.join
def spoiled(backend):
    def total(tensor, name, device):
        return tensor if name == "gradients" else backend.sum(tensor, name, device)
    return dataclasses.replace(backend, sum=total)
job.join = lambda world, backend: join(world, spoiled(backend))
sys.exit(tfpipe.cli.main(["doctor", "--backend", "tensorflow"]))
"""
    printed = run([*mpirun(2), PYTHON, "-c", code], 1)
    assert "On the back end tensorflow, the ranks don't compute what one process does" in printed


def test_the_doctor_alone_notices_another_mpi():
    require_ranks("horovod")
    code = (
        "import sys, tfpipe.cli, tfpipe.distributed.horovod_build as build\n"
        "build.built_for = lambda: 'MPICH 4'; sys.exit(tfpipe.cli.main(['doctor']))"
    )
    printed = run([PYTHON, "-c", code], 1)
    assert printed.count(": works") == 2 and "built for MPICH 4" in printed


def test_findings_about_places():
    def codes(*ranks):
        return [finding.code for finding in about_places(ranks)]

    def rank(number, cpus, gpu, host="a"):
        return Rank(number, host, [0], cpus, len(cpus), len(cpus), gpu, 0, [0, 1, 2, 3])

    assert codes(rank(0, [0, 1], "x"), rank(1, [2, 3], "y"), rank(2, [0, 1], "x", "b")) == []
    assert codes(rank(0, [0, 1], "x"), rank(1, [1, 2], "y")) == ["overlap"]
    assert codes(rank(0, [0, 1], "x"), rank(1, [4, 5], "x")) == ["far-gpu", "shared-gpu"]
    assert codes(rank(0, [0, 1], "x"), rank(1, [2, 3], None)) == ["no-gpu"]
