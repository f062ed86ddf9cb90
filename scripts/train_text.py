#!/usr/bin/env python
"""Trains a small Transformer on labelled texts, and writes its test predictions in file order.

mpirun --map-by socket -np 2 python scripts/train_text.py --train A.csv --test B.csv --out RUN
"""

import argparse
import math
from pathlib import Path

import keras
import numpy as np
import transformer

import tfpipe
from tfpipe import tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--train", required=True, help="a table with a text and a label column")
    add("--test", required=True, help="a table with the same columns")
    add("--out", required=True, type=Path, help="the folder for the model and its predictions")
    add("--tokenizer", default="google-bert/bert-base-multilingual-cased")
    add("--epochs", type=int, default=5)
    add("--global-batch-size", type=int, help="default: 32 texts, or 4 packed rows")
    add("--pack", type=int, nargs="?", const=128, metavar="WIDTH", help="pack rows (128 wide)")
    add("--backend", default="auto")
    args = parser.parse_args()

    world = tfpipe.init(args.backend)
    rows = args.global_batch_size or (math.lcm(4, world.size) if args.pack else 32)
    options = {"global_batch_size": rows, "max_length": 512, "pack": args.pack}
    train = tfpipe.from_text(args.train, args.tokenizer, **options)
    test = tfpipe.from_text(args.test, args.tokenizer, classes=train.classes, **options)
    if train.classes is None:
        parser.error("The training file needs a column of classes, named label or category.")

    # All ranks need the same vocabulary, so each looks at the whole file.
    whole = tfpipe.from_text(args.train, args.tokenizer, world=tfpipe.World(), **options)
    keras.utils.set_random_seed(0)
    model = transformer.build(transformer.pieces_in(whole), len(train.classes), bool(args.pack))
    model.compile(
        tfpipe.distribute(keras.optimizers.Adam(1e-3)),
        "sparse_categorical_crossentropy",
        weighted_metrics=["accuracy"],
    )
    tfpipe.fit(
        model, train.supervised(list(model.input), "label"), epochs=args.epochs, run_dir=args.out
    )

    found = tfpipe.predict(model, test).argmax(axis=1)
    truth = tfpipe.predict(lambda label: label, test, x="label")
    if world.rank == 0:
        model.save(args.out / "model.keras")
        lines = [(row, train.classes[number]) for row, number in enumerate(found)]
        tables.write(args.out / "predictions.csv", [("row", "prediction"), *lines])
        print(f"{train.padding_share:.1%} padding in {len(train.shapes)} shapes.")
        print(f"Accuracy on {len(found):,} test texts: {np.mean(found == truth):.3f}")


if __name__ == "__main__":
    main()
