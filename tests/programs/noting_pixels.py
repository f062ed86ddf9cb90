"""`tfpipe train`, which notes the checksums of each step's images in PREFIX-RANK.

Usage: noting_pixels.py PREFIX OPTION...
"""

import json
import sys
import zlib

import tfpipe
from tfpipe.cli import main
from tfpipe.training import evaluation, step

real_batches = evaluation.real_batches  # which validation goes on using


def noting(model, iterator, dataset):
    for batch, real in real_batches(model, iterator, dataset):
        with open(f"{sys.argv[1]}-{tfpipe.init().rank}", "a") as file:
            print(json.dumps([zlib.crc32(row) for row in batch[0].numpy()[:real]]), file=file)
        yield batch, real


step.real_batches = noting
sys.exit(main(["train", *sys.argv[2:]]))
