"""doctor, launch and install-horovod."""

from typing import Any

from tfpipe.cli.common import command


def add_commands(commands: Any) -> None:
    command(commands, "install-horovod", install_horovod)


def install_horovod() -> None:
    """Build Horovod for this environment's TensorFlow and MPI, and install it."""
    from tfpipe.training import horovod_build

    horovod_build.install()
