import json
import re
import shlex

import pytest

from tests.support import PYTHON, ROOT, mpirun, require, require_ranks, run
from tfpipe.cluster.findings import Rank, about_places
from tfpipe.world import allowed_cores

LAUNCH = ROOT / "scripts" / "launch"
TWO_SOCKETS = {"HWLOC_THISSYSTEM": "1", "HWLOC_SYNTHETIC": "package:2 core:1 pu:1"}
BIG = {"HWLOC_SYNTHETIC": "package:2 core:4 pu:1"}


@pytest.fixture(autouse=True)
def open_mpi():
    require_ranks("any")
    require({0, 1} <= allowed_cores(), "CPUs 0 and 1")


@pytest.mark.parametrize("topology", ["package:2 core:1 pu:1", "package:1 core:2 pu:1"])
def test_each_rank_is_really_bound_to_its_own_cores(topology):
    code = "import os, tfpipe.world as w\n"
    code += "os.write(1, b'%a' % [w.current_world().rank, os.sched_getaffinity(0)])"
    env = TWO_SOCKETS | {"HWLOC_SYNTHETIC": topology}
    printed = run([LAUNCH, "-np", 2, "--", PYTHON, "-c", code], env=env)
    assert "[0, {0}]" in printed and "[1, {1}]" in printed


def test_ranks_that_share_a_socket_split_it_in_order():
    line = shlex.split(run([LAUNCH, "-np", 4, "--dry-run", "true"], env=BIG))
    assert "socket:PE=2" in line
    require("core" in line[line.index("--rank-by") + 1], "Open MPI 4's --do-not-launch")
    with_map = [line[0], "--display-map", "--do-not-launch", "--host", "localhost:8", *line[1:]]
    printed = run(["sh", "-c", f"{shlex.join(with_map)}; true"], env=BIG)
    places = dict(re.findall(r"Process rank: (\d).*:(\[[B./]+\]\[[B./]+\])", printed))
    first, second, idle = "[B/B/./.]", "[././B/B]", "[./././.]"
    assert [places[r] for r in "0123"] == [first + idle, second + idle, idle + first, idle + second]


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
    assert report["findings"][0]["code"] == "one-core"
    assert "--map-by socket" in report["findings"][0]["cure"]
    assert report["speed"]["input"] > 0 < report["speed"]["model"]


def test_the_doctor_alone_notices_another_mpi():
    require_ranks("horovod")
    code = (
        "import sys, tfpipe.cli, tfpipe.training.horovod_build as build\n"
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
