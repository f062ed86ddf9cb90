"""A run that logs the examples it trains on, and meets a fault where the test says.

Usage: resumable.py BACKEND DATA RUN [FAULT=STEP] [plain] [xla]
"""

import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np

import tfpipe
from tests.training.common import train

backend, data, run, *more = sys.argv[1:]
fault, _, at = (more[0] if more else "").partition("=")
world = tfpipe.init(backend)
print(world, flush=True)


def strike(number):
    print(f"fault at {time.time()}", flush=True)
    if number is None:
        raise ZeroDivisionError("a bug on the last rank")
    os.kill(os.getpid(), number)


class Fault(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        kinds = {
            "kill": signal.SIGKILL,
            "term": signal.SIGTERM,
            "usr1": signal.SIGUSR1,
            "stop": signal.SIGSTOP,
            "bug": None,
        }
        due = fault in kinds and int(self.model.optimizer._iterations.numpy()) == int(at)
        if due and world.rank == world.size - 1:
            strike(kinds[fault])

    def on_test_batch_begin(self, batch, logs=None):
        if fault == "validating" and len(self.model.history.epoch) == int(at):
            if batch == 0 and world.rank == world.size - 1:
                strike(signal.SIGUSR1)
            assert batch == 0, "validation went on"


def die_while_saving(path, **arrays):
    save(path, **arrays)
    if path.name.endswith(f"{int(at):012}.npz"):
        os.truncate(path, 1000)
        strike(signal.SIGKILL)


if fault == "kill-saving":
    save, np.savez = np.savez, die_while_saving
model = train(Path(data), Path(run), [Fault()], plain="plain" in more, xla="xla" in more)
np.savez(Path(run, f"end-{world.rank}"), *model.get_weights())
