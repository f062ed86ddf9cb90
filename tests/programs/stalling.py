"""Ranks that all-reduce in a loop, until one of them stops doing so in the way that is named.

Usage: stalling.py BACKEND FAULT RANK
"""

import os
import signal
import sys
import time

import tfpipe
from tfpipe.distributed import job

backend, fault, culprit = sys.argv[1:]
world = tfpipe.init(backend)
for step in range(4):
    if step == 2 and world.rank == int(culprit):
        if fault == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault == "hang":
            time.sleep(600)
        elif fault == "leave":
            sys.exit(0)
        elif fault == "stray":
            job.group().gather(0, "something_else")
    assert job.total(1.0, "ones") == world.size
