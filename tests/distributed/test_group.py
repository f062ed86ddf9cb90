"""Both transports give the same results, and raise the same faults, on real ranks."""

import pytest

from tests.support import PYTHON, mpirun, run

PROGRAM = """
import contextlib, sys
import numpy as np, pytest, tfpipe
from tfpipe.distributed import group, world

if sys.argv[1] == "sockets":
    joined = group.connect(world.current_world(), "this test")
else:
    from tfpipe.distributed import job
    job.init(sys.argv[1])
    joined = contextlib.nullcontext(job.group())

with joined as ranks:
    rank = ranks.world.rank

    def fails_on(bad_rank, error):
        def work():
            if rank == bad_rank:
                raise error
            return rank
        return work

    assert [len(part) for part in ranks.gather(np.zeros(5000 * rank))] == [0, 5000]
    assert ranks.from_first(lambda: {"from": rank}) == {"from": 0}
    for bad_rank in (0, 1):
        with pytest.raises(tfpipe.DataError, match="a bad record"):
            ranks.each(fails_on(bad_rank, tfpipe.DataError("a bad record")))
    with pytest.raises(OSError if rank == 0 else tfpipe.Error, match="a full disk"):
        ranks.from_first(fails_on(0, OSError("a full disk")))
    ranks.check_same({"seed": 1}, "They differ.")
    with pytest.raises(tfpipe.UsageError, match="seed: rank 0 has 0, and rank 1 has 1"):
        ranks.check_same({"seed": rank}, "They differ.")
    assert ranks.gather(rank) == [0, 1]  # still in step
print("done")
"""


@pytest.mark.ranks
@pytest.mark.parametrize("transport", ["sockets", "tensorflow"])
def test_results_and_faults_reach_every_rank(transport):
    assert run([*mpirun(2), PYTHON, "-c", PROGRAM, transport]).count("done") == 2
