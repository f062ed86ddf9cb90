"""Prints how many bytes the process grows by for each further example of 4 kB, as JSON.

Usage: memory.py FOLDER
"""

import ctypes
import gc
import itertools
import json
import sys
from pathlib import Path

from tests.builders import BUILDERS, OPERATIONS, sequences
from tfpipe.bench.measure import memory

FEW, MANY = 2000, 26_000
COMBINED = itertools.cycle(["sample", "fold of a selection of a mixture"])  # builders take turns


def growth(case, operation, then, batch):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier case freed would hide the growth
    before = memory()
    data = then(operation(case.build(global_batch_size=batch)).epoch(0))
    used = (memory() for step, _ in enumerate(data) if step * batch % 240 == 0)
    return (max(used) - before) * 2**20


def per_example(cases, operation, then=lambda dataset: dataset, batch=12):
    few, many = (growth(case, operation, then, batch) for case in cases)
    return (many - few) / (MANY - FEW)


found = {}
gc.freeze()  # or each collection would walk TensorFlow's modules
for name, builder in BUILDERS.items():
    cases = []
    for count in (FEW // 2, FEW, MANY):
        (folder := Path(sys.argv[1], f"{name}-{count}")).mkdir()
        cases.append(builder(folder, count))
    # Loads the libraries, on data of its own: or only one of the two sizes would find a cache.
    growth(cases.pop(0), OPERATIONS["alone"], lambda dataset: dataset, 120)
    # Large batches are quick. But these would read further ahead than the few examples reach.
    batch = 12 if "records" in name or "image" in name else 120
    for title in ["alone"] if name == "iterable" else ["alone", next(COMBINED)]:
        found[f"{name}, {title}"] = per_example(cases, OPERATIONS[title], batch=batch)
packed = [sequences(None, count, pack=4096) for count in (FEW, MANY)]
found["packed"] = per_example(packed, OPERATIONS["alone"])
found["kept by TensorFlow"] = per_example(cases, OPERATIONS["alone"], lambda d: d.cache())
print(json.dumps(found))
