"""The shipped batch files, under a real one-node Slurm in a network namespace of its own."""

import re
import shutil
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.cluster.test_launch import uneven
from tests.support import PYTHON, ROOT, require, require_ranks, run, started, wait_for
from tfpipe import chexnet, chunks

pytestmark = pytest.mark.system

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={at}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
ReturnToService=2
KillWait=2
StateSaveLocation={at}/state
SlurmdSpoolDir={at}/spool
SlurmctldPidFile={at}/slurmctld.pid
SlurmdPidFile={at}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 Sockets=1 CoresPerSocket=2 ThreadsPerCore=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP GraceTime=90
PartitionName=urgent Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=2 PreemptMode=OFF
"""
SMALL = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--gres=none"]


@pytest.fixture(scope="module")
def slurm(namespace):
    """Runs a Slurm command from the checkout, and returns its output."""
    require(all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])), "Slurm and munge")
    require_ranks("horovod")
    with ExitStack() as stack:
        at = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for the sockets
        at.chmod(0o755)
        (at / "spool").mkdir()
        inside = ["nsenter", f"--net=/run/netns/{stack.enter_context(namespace('slurm'))}"]
        run([*inside, "ip", "address", "add", "127.0.0.2/8", "dev", "lo"])  # for getaddrinfo
        (at / "slurm.conf").write_text(
            CONFIG.format(at=at, host=socket.gethostname().split(".")[0])
        )
        env = {"SLURM_CONF": str(at / "slurm.conf")}

        def call(*command):
            return run([*inside, *command], env=env, cwd=ROOT).strip()

        def daemon(name, *options):
            logged = ["sh", "-c", f'exec "$@" >{at}/{name}.log 2>&1', "-", name, *options]
            stack.enter_context(started([*inside, *logged], env=env))

        run(["mungekey", "--create", f"--keyfile={at}/munge.key"])
        files = [f"--{kind}-file={at}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemon("munged", "--foreground", "--force", f"--socket={at}/munge.sock", *files)
        wait_for((at / "munge.sock").exists)
        daemon("slurmctld", "-D", "-c")
        daemon("slurmd", "-D")
        try:
            wait_for(lambda: "idle" in call("sh", "-c", "sinfo --noheader --format=%T; true"), 30)
        finally:
            print(*(log.read_text() for log in at.glob("*.log")))
        yield call
        call("scancel", "--user=root")
        wait_for(lambda: not call("squeue", "--noheader"))


def submit(slurm, log, *arguments):
    log.touch()
    return slurm("sbatch", "--parsable", f"--output={log}", *arguments)


def finish(slurm, job, log):
    wait_for(lambda: not slurm("squeue", "--noheader", f"--jobs={job}"), 240)
    assert "ExitCode=0:0" in slurm("scontrol", "show", "job", job), log.read_text()
    return log.read_text()


@pytest.mark.parametrize("tasks", [["--cpus-per-task=2"], ["--ntasks=2", "--cpus-per-task=1"]])
def test_conversion(slurm, phantoms, tmp_path, tasks):
    options = ["--images", phantoms[0], "--labels", phantoms[1], "--out", tmp_path / "a b"]
    job = submit(slurm, tmp_path / "log", *tasks, "slurm/convert.sbatch", *options)
    finish(slurm, job, tmp_path / "log")
    assert chexnet.manifest(tmp_path / "a b")["splits"]["train"]["count"] == 84


def test_plain_python_in_an_allocation_is_a_world_of_one(slurm, tmp_path):
    build = "tfpipe.from_sequences([[1], [2]], global_batch_size=2)"
    code = f"{PYTHON} -c 'import tfpipe; {build}; print({build}.world)'"
    job = submit(slurm, tmp_path / "log", *SMALL, f"--wrap={code}; srun {code}")
    printed = finish(slurm, job, tmp_path / "log")
    assert "rank=0, size=1" in printed and "rank=1, size=2" in printed
    assert printed.count("one task is unused") == 1


def launcher(tmp_path, plugins, **variables):
    """What the batch files would run, at a site whose srun lists those plugins."""
    (tmp_path / "srun").write_text(f"#!/bin/sh\nprintf '{plugins}' >&2\n")
    (tmp_path / "srun").chmod(0o755)
    script = 'source slurm/common.sh; choose_launcher "$(count_tasks)" srun; echo "${launcher[*]}"'
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_NUM_NODES": "4", **variables}
    return run(["bash", "-c", script], env=env, cwd=ROOT)


@pytest.mark.parametrize(
    ("plugins", "expected"),
    [
        (
            r"MPI plugin types are...\n\tpmi2\n\tpmix\nspecific pmix plugin versions: pmix_v4",
            "pmix",
        ),
        (r"srun: none\nsrun: pmi2\nsrun: pmix_v2\nsrun: pmix_v3\n", "pmix_v3"),
        (r"\tnone\n\tcray_shasta\n\tpmi2\n", "pmi2"),
        (r"\tnone\n", "none"),
    ],
)
def test_the_pmi_plugin_is_the_sites(tmp_path, plugins, expected):
    assert f"--mpi={expected} " in launcher(tmp_path, plugins, SLURM_NTASKS="16")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_TASKS_PER_NODE": "4(x4)", "SLURM_NTASKS_PER_NODE": "4"}, "--ntasks=16 --nodes=4"),
        ({"SLURM_TASKS_PER_NODE": "4(x3),2"}, "--ntasks=14 --nodes=4"),
    ],
)
def test_slurm_ntasks_may_be_unset(tmp_path, variables, expected):
    assert expected in launcher(tmp_path, "pmix", **variables)


@pytest.mark.parametrize("plugin", ["pmi2", "none"])
def test_auto_starts_without_pmix(slurm, tmp_path, plugin):
    code = "import tfpipe.distributed.job as j; print(j.group().gather(j.init().rank))"
    job = submit(
        slurm, tmp_path / "log", *SMALL, f"--wrap=srun --mpi={plugin} {PYTHON} -c '{code}'"
    )
    assert finish(slurm, job, tmp_path / "log").count("[0, 1]") == 2


@pytest.mark.parametrize("name", ["one-node", "many-nodes"])
def test_a_warned_job_saves_and_is_requeued(slurm, converted, tmp_path, name):
    """The first gets the time limit's own warning, through mpirun; the second uses srun."""
    log = tmp_path / "log"
    limit = ["--time=3", "--signal=B:USR1@140"] if name == "one-node" else []
    options = ["--data", converted, "--out", tmp_path / "run", "--stage", tmp_path / "local"]
    options += ["--model", "small", "--epochs", 100_000]
    job = submit(slurm, log, *SMALL, *limit, f"slurm/{name}.sbatch", *options)
    try:
        if limit:
            # On a busy machine, each later warning could come before the first epoch ends.
            wait_for(lambda: "requeueing job" in log.read_text())
            slurm("scontrol", "update", f"JobId={job}", "TimeLimit=30")
        else:
            wait_for(lambda: "Epoch 2/" in log.read_text())
            slurm("scancel", "--batch", "--signal=USR1", job)
        resumed = wait_for(
            lambda: re.search(r"Resuming at step ([\d,]+), .*\nEpoch", log.read_text()), 200
        )
        assert f"saved step {resumed[1]}." in log.read_text()
        assert "(status 75): requeueing" in log.read_text()
        assert "2 rank(s), back end horovod" in log.read_text()
        wait_for(lambda: "Restarts=0" not in slurm("scontrol", "show", "job", job))
    finally:
        print(log.read_text()[-3000:])
        slurm("scancel", job)


def test_a_preempted_job_saves_in_its_grace_time_on_uneven_sockets(slurm, converted, tmp_path):
    log, topology = tmp_path / "log", uneven(tmp_path / "host.xml", (20, 12))["HWLOC_XMLFILE"]
    options = ["--data", converted, "--out", tmp_path / "run", "--model", "small"]
    script = [f"--export=ALL,HWLOC_THISSYSTEM=1,HWLOC_XMLFILE={topology}", "slurm/one-node.sbatch"]
    job = submit(slurm, log, *SMALL, *script, *options, "--epochs", 100_000)
    try:
        wait_for(lambda: "Epoch 2/" in log.read_text())
        urgent = submit(slurm, tmp_path / "other", *SMALL, "--partition=urgent", "--wrap=true")
        wait_for(lambda: "saved step" in log.read_text(), 60)
        finish(slurm, urgent, tmp_path / "other")
        assert "2 rank(s), back end horovod" in log.read_text()
    finally:
        print(log.read_text()[-3000:])
        slurm("scancel", job)


def test_the_sweep_under_plain_tensorflow(slurm, converted, tmp_path):
    options = [tmp_path, "--data", converted, "--model", "small", "--backend", "tensorflow"]
    job = submit(slurm, tmp_path / "log", *SMALL, "slurm/sweep.sbatch", *options)
    assert "2 rank(s), back end tensorflow" in finish(slurm, job, tmp_path / "log")
    rows = (tmp_path / "scaling.md").read_text().splitlines()[2:]
    assert [row.split()[1] for row in rows] == ["1", "2"] and "100%" in rows[0]
    assert (tmp_path / "scaling.png").stat().st_size > 1000


def test_a_job_array_shares_an_inference(slurm, tmp_path):
    np.save(tmp_path / "in.npy", voxels := np.arange(60, dtype=np.uint8).reshape(5, 4, 3))
    options = ["--input", tmp_path / "in.npy", "--out", tmp_path / "o.zarr", "--chunk", 1, 4, 3]
    array = ["--array=1-2", "--cpus-per-task=1", "--gres=none", "slurm/infer-array.sbatch"]
    finish(slurm, submit(slurm, tmp_path / "log", *array, *options), tmp_path / "log")
    np.testing.assert_array_equal(chunks.open_volume(tmp_path / "o.zarr").read()[..., 0], voxels)
