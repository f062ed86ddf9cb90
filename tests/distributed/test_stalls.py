"""Real ranks that freeze, hang, leave or go another way."""

import re
import signal
import socket
import time

import numpy as np
import psutil
import pytest

from tests.support import BACKENDS, mpirun, program, require_ranks, run, started, wait_for
from tests.training.common import distance, saved_steps, train
from tfpipe import UsageError
from tfpipe.distributed import watchdog

HOST = socket.gethostname()
IMPATIENT = {"TFPIPE_STALL_TIMEOUT": "8"}


@pytest.mark.ranks
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_frozen_rank_is_named_and_the_checkpoint_stands(
    points, unbroken_plain, tmp_path, backend
):
    require_ranks(backend)
    command = [*mpirun(2), *program("resumable"), backend, points, tmp_path, "stop=9", "plain"]
    printed = run(command, None, env={"TFPIPE_STALL_TIMEOUT": "20"})
    said = (
        rf"rank 1 on {HOST} has not answered for \d+ s. The others wait in the all-reduce of a tr"
    )
    assert re.search(f"Warning: {said}", printed) and re.search(f"error: {said}", printed)
    assert saved_steps(tmp_path)[-1] == 8
    resumed = train(points, tmp_path, plain=True)
    assert distance(resumed.get_weights(), unbroken_plain[0].get_weights()) < 1e-5


@pytest.mark.ranks
@pytest.mark.parametrize(("backend", "limit"), [("horovod", "0"), ("tensorflow", "")])
def test_a_rank_may_pause_for_20_seconds(points, tmp_path, backend, limit):
    require_ranks(backend)
    command = [*mpirun(2), *program("resumable"), backend, points, tmp_path, "stop=9", "plain"]
    with started(command, env={"TFPIPE_STALL_TIMEOUT": limit}) as job:
        ranks = psutil.Process(job.pid).children
        (frozen,) = wait_for(lambda: [r for r in ranks() if r.status() == psutil.STATUS_STOPPED])
        time.sleep(20)
        frozen.send_signal(signal.SIGCONT)
        printed = job.communicate(timeout=120)[0]
    assert job.returncode == 0, printed
    assert distance(*(np.load(tmp_path / f"end-{rank}.npz").values() for rank in range(2))) == 0


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("backend", "fault", "rank", "message"),
    [
        ("horovod", "freeze", 0, f"rank 0 on {HOST} has not answered"),
        ("tensorflow", "freeze", 1, f"rank 1 on {HOST} has not answered"),
        ("horovod", "hang", 1, f"rank 1 on {HOST} has held the job up"),
        ("horovod", "stray", 1, f"of ones, but rank 1 on {HOST} in the gather of something"),
        ("tensorflow", "stray", 1, f"of ones, but rank 1 on {HOST} in the gather of something"),
        ("tensorflow", "leave", 1, f"rank 1 on {HOST} has ended"),
    ],
)
def test_no_rank_is_left_waiting(backend, fault, rank, message):
    require_ranks(backend)
    command = [*mpirun(2), *program("stalling"), backend, fault, rank]
    assert message in run(command, None, timeout=120, env=IMPATIENT)


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_wrong_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("TFPIPE_STALL_TIMEOUT", text)
    with pytest.raises(UsageError, match="must be a number of seconds"):
        watchdog.stall_timeout()
