"""Two network namespaces with names of their own, joined by a virtual cable."""

import numpy as np
import pytest

from tests.support import BACKENDS, program, require_ranks, run
from tests.training.common import distance

pytestmark = pytest.mark.system

ADDRESSES = {"one": "10.213.0.1", "two": "10.213.0.2"}


@pytest.fixture(scope="module")
def enter(namespace, tmp_path_factory):
    """A stand-in for ssh: `enter ADDRESS COMMAND`."""
    with namespace("one") as one, namespace("two") as two:
        for name in (one, two):  # the first interface leads nowhere, as Docker's does
            run(["ip", "-n", name, "link", "add", "docker0", "type", "veth", "peer", "nowhere"])
            run(["ip", "-n", name, "address", "add", "172.17.0.1/16", "dev", "docker0"])
            run(["ip", "-n", name, "link", "set", "docker0", "up"])
        run(
            ["ip", "-n", one, "link", "add", "cable", "type", "veth", "peer", "cable", "netns", two]
        )
        for name, address in zip((one, two), ADDRESSES.values(), strict=True):
            run(["ip", "-n", name, "address", "add", f"{address}/24", "dev", "cable"])
            run(["ip", "-n", name, "link", "set", "cable", "up"])
        script = tmp_path_factory.mktemp("hosts") / "enter"
        script.write_text(
            f'#!/bin/sh\n[ "$1" = {ADDRESSES["one"]} ] && name={one} || name={two}\nshift\n'
            'exec ip netns exec $name unshare --uts sh -c "hostname $name; $*"\n'
        )
        script.chmod(0o755)
        yield script


@pytest.mark.parametrize("backend", BACKENDS)
def test_training_across_two_hosts(enter, points, unbroken_plain, tmp_path, backend):
    require_ranks(backend)
    env = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "cable"}
    env |= {"OMPI_MCA_oob_tcp_if_include": "cable", "OMPI_MCA_plm_rsh_agent": str(enter)}
    launch = ["tfpipe", "launch", "-np", 4, "--hosts", ",".join(ADDRESSES.values())]
    launch += ["--oversubscribe", "--cores", 1, "--"]
    command = [*program("resumable"), backend, points, tmp_path, "none", "plain"]
    printed = run([enter, ADDRESSES["one"], *launch, *command], env=env)
    assert printed.count("local_size=2") == 4 and "unnoticed" not in printed
    alone = unbroken_plain[0].get_weights()
    for rank in range(4):
        assert distance(np.load(tmp_path / f"end-{rank}.npz").values(), alone) < 1e-5
