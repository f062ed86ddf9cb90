"""Prints how many bytes the process grows by for each further example of 4 kB, as JSON.

Usage: memory.py FOLDER
"""

import ctypes
import gc
import json
import sys
from pathlib import Path

from tests.builders import BUILDERS, OPERATIONS, sequences
from tfpipe.bench.measure import memory

FEW, MANY = 2000, 26_000
MEASURED = ["alone", "sample", "fold of a selection of a mixture"]


def growth(case, operation, then):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier case freed would hide the growth
    before = memory()
    data = then(operation(case.build(global_batch_size=12)).epoch(0))
    return (max(memory() for step, _ in enumerate(data) if step % 20 == 0) - before) * 2**20


def per_example(cases, operation, then=lambda dataset: dataset):
    few, many = (growth(case, operation, then) for case in cases)
    return (many - few) / (MANY - FEW)


found = {}
for name, builder in BUILDERS.items():
    cases = []
    for count in (FEW, MANY):
        (folder := Path(sys.argv[1], f"{name}-{count}")).mkdir()
        cases.append(builder(folder, count))
    growth(cases[0], OPERATIONS["alone"], lambda dataset: dataset)  # loads the libraries
    for title in MEASURED[: 1 if name == "iterable" else None]:
        found[f"{name}, {title}"] = per_example(cases, OPERATIONS[title])
packed = [sequences(None, count, pack=4096) for count in (FEW, MANY)]
found["packed"] = per_example(packed, OPERATIONS["alone"])
found["kept by TensorFlow"] = per_example(cases, OPERATIONS["alone"], lambda d: d.cache())
print(json.dumps(found))
