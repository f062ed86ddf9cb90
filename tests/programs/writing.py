"""Writes 40 examples in 5 shards, and prints those that this rank read.

Usage: writing.py PREFIX [bad | different | stream | killed]
"""

import json
import os
import sys

import tfpipe
from tfpipe.distributed.world import current_world

prefix, mode, rank, read = sys.argv[1], sys.argv[-1], current_world().rank, set()


class Examples:
    def __len__(self):
        return 40

    def __getitem__(self, number):
        read.add(number)
        if number == 27 and mode == "killed":
            os._exit(9)
        if number == 9 and mode == "bad":
            return {"n": None}
        return {"n": number + rank * (mode == "different")}


examples = (Examples()[n] for n in range(40)) if mode == "stream" else Examples()
try:
    names = tfpipe.write_records(examples, prefix, shards=5)
except tfpipe.Error as error:
    sys.stdout.write(f"{type(error).__name__}: {error}\n")
else:
    assert all(map(os.path.exists, names)) and "tensorflow" not in sys.modules
    sys.stdout.write(json.dumps(sorted(read)) + "\n")
