import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.support import require, run


@pytest.fixture(scope="session")
def namespace():
    """Makes network namespaces, which reach nothing but what a test connects them to."""
    require(os.geteuid() == 0 and shutil.which("ip"), "root and iproute2")

    @contextmanager
    def make(purpose):
        name = f"tfpipe-{purpose}-{os.getpid()}"
        require(subprocess.run(["ip", "netns", "add", name]).returncode == 0, "network namespaces")
        try:
            run(["ip", "-n", name, "link", "set", "lo", "up"])
            yield name
        finally:
            run(["ip", "netns", "delete", name])

    return make
