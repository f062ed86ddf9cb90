"""Shortens the start and end of the hundreds of processes that the tests start."""

import atexit
import gc

gc.set_threshold(1_000_000)  # imports make many objects and little garbage
atexit.register(gc.freeze)
