from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support import PYTHON, run
from tfpipe import UsageError, World
from tfpipe.distributed import rendezvous
from tfpipe.distributed.world import can_start_mpi, current_world

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "5", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = ALLOCATION | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_PROCID": "4",
    "SLURM_NODEID": "2",
}
MPI = {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}
MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in MPI.items()}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
TORCHRUN["TORCHELASTIC_RUN_ID"] = "none"
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


@pytest.mark.parametrize(
    ("env", "world"),
    [
        ({}, World()),
        (ALLOCATION, World()),
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, World()),
        (SRUN, World(4, 5, 0, 1)),
        (SRUN | MPI, World(3, 4, 1, 2)),
        (HYDRA, World(1, 2, 1, 2)),
        (TORCHRUN, World(5, 8, 1, 4)),
        (SRUN | TORCHRUN, World(5, 8, 1, 4)),
        ({"RANK": "1", "WORLD_SIZE": "2"}, World(1, 2)),
        ({"WORLD_SIZE": "2"}, World()),
        ({"RANK": "", "WORLD_SIZE": ""}, World()),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "5"}, World(4, 5, 0, 1)),  # from the job's script
    ],
)
def test_launchers(env, world):
    assert current_world(env) == world


def test_plain_srun_cannot_start_mpi():
    assert not can_start_mpi(current_world(SRUN), SRUN)
    assert can_start_mpi(current_world(SRUN), SRUN | {"PMIX_RANK": "4"})


def test_a_rank_outside_its_world():
    with pytest.raises(UsageError, match="0 to 1"):
        World(2, 2)


ON_TWO_HOSTS = HYDRA | {"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}


@pytest.mark.parametrize("name", ["PBS_JOBID", "LSB_JOBID", "SLURM_JOB_ID", "TFPIPE_JOB"])
def test_two_jobs_under_hydra_each_meet_their_own_ranks(name):
    def job_of_partner(job, rank):
        world = current_world(ON_TWO_HOSTS | {name: job, "PMI_RANK": str(rank)})
        (line,) = rendezvous.meet(replace(world, local_size=2), 20)[1].values()  # on loopback
        with line:
            rendezvous.send(line, job)
            return rendezvous.receive(line)

    with ThreadPoolExecutor(4) as pool:
        assert "".join(pool.map(job_of_partner, "abba", (0, 1, 0, 1))) == "abba"


@pytest.mark.parametrize("env", [ON_TWO_HOSTS, {"RANK": "1", "WORLD_SIZE": "2"}])
def test_a_job_without_a_name_is_refused(env):
    with pytest.raises(UsageError, match="Set TFPIPE_JOB"):
        rendezvous.meet(current_world(env))


@pytest.mark.system
def test_mpichs_launches_differ_by_their_control_port():
    inner = "import tfpipe.distributed.world as w; print(w.current_world().job)"
    proxy = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}])"
    command = [PYTHON, "-c", proxy, "--control-port", "node1:4567"]
    assert run(command, env=ON_TWO_HOSTS | {"PBS_JOBID": "9.head"}) == "9.head node1:4567\n"
