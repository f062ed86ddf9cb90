#!/usr/bin/env python
"""Trains a small 3D U-Net with nnU-Net's augmentation, and segments the patients that it never saw.

mpirun --map-by socket -np 2 python scripts/train_patches.py --patients DIR --out RUN
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from unet import unet

import tfpipe
from tfpipe import transforms as T
from tfpipe import volumes


def dice_and_crossentropy(truth: keras.KerasTensor, scores: keras.KerasTensor) -> keras.KerasTensor:
    """One value for each patch. Dice keeps a small class from being ignored."""
    ops, axes = keras.ops, (1, 2, 3)
    hot = ops.one_hot(ops.cast(truth[..., 0], "int32"), scores.shape[-1])
    dice = (2 * ops.sum(hot * scores, axes) + 1) / (ops.sum(hot + scores, axes) + 1)
    entropy = ops.mean(keras.losses.categorical_crossentropy(hot, scores), axes)
    return entropy + 1 - ops.mean(dice[:, 1:], axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--patients", required=True, help="a manifest, or a folder in a known layout")
    add("--out", required=True, type=Path, help="the run's folder")
    add("--mask", default="label", help="the key of the masks (default: label)")
    add("--classes", type=int, default=3, help="how many, with the background (default: 3)")
    add("--size", type=int, nargs=3, default=(32, 48, 32), help="multiples of 4")
    add("--fold", type=int, default=0, choices=range(5), help="the fold to test on (default: 0)")
    add("--mirror", default="xyz", help="the axes to mirror, or '' (default: xyz)")
    add("--epochs", type=int, default=24)
    add("--per-patient", type=int, default=8, help="patches in an epoch (default: 8)")
    add("--global-batch-size", type=int, default=4)
    add("--backend", default="auto")
    args = parser.parse_args()

    world = tfpipe.init(args.backend)
    seen, unseen = volumes.split_patients(args.patients, folds=5)[args.fold]
    train = tfpipe.from_patches(
        seen,
        args.size,
        per_patient=args.per_patient,
        foreground=0.5,
        spacing="median",
        normalize="zscore",
        masks=[args.mask],
        global_batch_size=args.global_batch_size,
        cache_dir=args.out / "cache",
    )
    train = train.transform(*T.nnunet(args.mirror), T.DeepSupervision([2]))
    weights = {args.mask: 2 / 3, f"{args.mask}_1": 1 / 3}

    keras.utils.set_random_seed(0)
    shape = train.epoch(0).element_spec["image"].shape[1:]
    model = unet(shape, args.classes, filters=8, outputs=list(weights))
    rate = keras.optimizers.schedules.CosineDecay(5e-3, args.epochs * train.steps_per_epoch)
    losses = dict.fromkeys(weights, dice_and_crossentropy)
    model.compile(tfpipe.distribute(keras.optimizers.Adam(rate)), losses, weights)
    train = train.supervised("image", list(weights))
    tfpipe.fit(model, train, epochs=args.epochs, run_dir=args.out)

    found = volumes.segment(model, unseen, like=train, out=args.out / "found", first_output=True)
    if world.rank == 0:
        model.save(args.out / "model.keras")
        rows = volumes.evaluate(found, unseen, key=args.mask, out=args.out / "scores.csv")
        dice, distance = (np.nanmean([row[name] for row in rows]) for name in ("dice", "hd95"))
        print(f"{len(found)} unseen patients: mean Dice {dice:.3f}, mean HD95 {distance:.2f} mm")


if __name__ == "__main__":
    main()
