"""The `tfpipe` command, which is killed when it begins its fourth chunk."""

import itertools
import os
import signal
import sys

from tfpipe.chunks.jobs import Job
from tfpipe.cli import main

begun, compute = itertools.count(1), Job.compute


def dying(job, number):
    if next(begun) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    compute(job, number)


Job.compute = dying
main(sys.argv[1:])
