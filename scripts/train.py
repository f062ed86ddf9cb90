#!/usr/bin/env python
"""`tfpipe train`, as a file for `mpirun --map-by socket -np N python scripts/train.py`."""

import sys

from tfpipe.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
