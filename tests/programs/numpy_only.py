"""Reads every builder through `batches()`, and prints how many there were.

Usage: numpy_only.py CONVERTED FOLDER
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import tfpipe

converted, folder = map(Path, sys.argv[1:])
np.save(folder / "scan.npy", np.ones((4, 4, 30)))
(folder / "t.csv").write_text("text,label\n" + "hello,a\ngood bye,b\n" * 15)
np.save(folder / "tokens.npy", np.arange(120))
builders = [
    partial(tfpipe.from_tokens, folder / "tokens.npy", 4),
    partial(tfpipe.chexnet.load, converted),
    partial(tfpipe.from_records, converted / "train-*", columns=["patient"]),
    partial(tfpipe.from_volumes, {"P": {"image": folder / "scan.npy"}}),
    partial(tfpipe.from_text, folder / "t.csv", str.encode),
    partial(tfpipe.from_source, {"x": np.arange(30)}, spec={"x": tfpipe.Field((), "uint8")}),
    partial(tfpipe.from_source, [[1], [2, 3]] * 15, 1, collate=tfpipe.sources.pad),
]
for build in builders:
    data = build(global_batch_size=4)
    data = data.transform(lambda example, rng: example)
    rest, fold = data.split(by=False)[0]
    mixed = tfpipe.mix([rest, fold.sample(tfpipe.sources.balanced(fold.index % 2))], [3, 1])
    assert sum(batch["valid"].sum() for batch in mixed.batches()) == mixed.num_examples
    assert len(mixed.columns["source"]) == data.num_examples and mixed.fingerprint
    (field, *_) = next(data.batches())
    assert sum(weight.any() for _, _, weight in data.supervised(field, field).batches()) > 0
stream = tfpipe.from_iterable(lambda: range(30), global_batch_size=4)
assert sum(batch["valid"].sum() for batch in stream.batches()) == 30
print(len(builders) + 1)
