"""Trains and predicts with two damaged examples. Usage: skipping.py RUN"""

import sys
from pathlib import Path

import numpy as np

import tfpipe
from tests.training.replayed import data, fitted

run = Path(sys.argv[1])
world = tfpipe.init("horovod")
network = fitted(run, data(bad=[3, 20]))
quiet = data().without([3, 20])
scores = tfpipe.predict(network, quiet, x="x")
if world.rank == 0:
    np.savez(run / "end", *network.get_weights())
    np.save(run / "scores", scores)
