"""The `tfpipe` command, which is killed when it begins its fourth chunk."""

import itertools
import os
import signal
import sys

from tfpipe.chunks.chunk_job import ChunkJob
from tfpipe.cli import main

begun, compute = itertools.count(1), ChunkJob.compute


def dying(job, number):
    if next(begun) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    compute(job, number)


ChunkJob.compute = dying
main(sys.argv[1:])
