#!/usr/bin/env python
"""Trains a small U-Net on slices of 3D scans, and segments the patients that it never saw.

mpirun --map-by socket -np 2 python scripts/train_slices.py --patients DIR --out RUN
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from unet import unet

import tfpipe
from tfpipe import volumes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--patients", required=True, help="a manifest, or a folder with images/ and labels/")
    add("--out", required=True, type=Path, help="the run's folder")
    add("--mask", default="label", help="the key of the masks (default: label)")
    add("--classes", type=int, default=3, help="how many, with the background (default: 3)")
    add("--size", type=int, nargs=2, default=(48, 64), help="multiples of 4 (default: 48 64)")
    add("--epochs", type=int, default=8)
    add("--global-batch-size", type=int, default=16)
    add("--backend", default="auto")
    args = parser.parse_args()

    world = tfpipe.init(args.backend)
    seen, unseen = volumes.split_patients(args.patients, folds=5)[0]
    options = {"size": args.size, "neighbours": 1, "normalize": "zscore", "masks": [args.mask]}
    options |= {"global_batch_size": args.global_batch_size, "cache_dir": args.out / "cache"}
    train = tfpipe.from_volumes(seen, volumes.Foreground(empty=0.5), **options)
    test = tfpipe.from_volumes(unseen, **options)

    keras.utils.set_random_seed(0)
    model = unet(train.epoch(0).element_spec["image"].shape[1:], args.classes)
    model.compile(tfpipe.distribute(keras.optimizers.Adam(2e-3)), "sparse_categorical_crossentropy")
    train = train.random_map(volumes.augment(rotate=10)).supervised("image", args.mask)
    tfpipe.fit(model, train, epochs=args.epochs, run_dir=args.out)

    def segment(batch: dict) -> tuple:
        return (
            keras.ops.argmax(model(batch["image"], training=False), -1),
            batch[args.mask][..., 0],
            batch["patient"],
        )

    found, truth, patient = tfpipe.predict(segment, test, x=["image", args.mask, "patient"])
    volumes.save_predictions(test, found, args.out / "predictions")
    dice = []
    for name in np.unique(patient):
        ours, theirs = found[patient == name] > 0, truth[patient == name] > 0
        dice.append(2 * (ours & theirs).sum() / max(ours.sum() + theirs.sum(), 1))
    if world.rank == 0:
        model.save(args.out / "model.keras")
        print(f"Foreground Dice on {len(dice)} unseen patients: {np.mean(dice):.3f}")


if __name__ == "__main__":
    main()
