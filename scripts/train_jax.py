#!/usr/bin/env python
"""Trains a JAX model on converted X-rays, without TensorFlow. The same command resumes.

python scripts/train_jax.py --data DATA --out RUN
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tfpipe

Weights = dict[str, Any]


def loss(weights: Weights, image: Any, label: Any, valid: Any) -> Any:
    maps = jax.lax.conv(jnp.moveaxis(image / 255, 3, 1), weights["filters"], (2, 2), "VALID")
    scores = jax.nn.relu(maps).max(axis=(2, 3)) @ weights["dense"] + weights["bias"]
    known = label >= 0  # an ignored label is NaN
    losses = (known * (jax.nn.softplus(scores) - jnp.nan_to_num(label) * scores)).mean(axis=1)
    return losses.mean(where=valid)


@jax.jit
def update(weights: Weights, image: Any, label: Any, valid: Any) -> tuple[Weights, Any]:
    value, gradients = jax.value_and_grad(loss)(weights, image, label, valid)
    return jax.tree.map(lambda w, g: w - 0.3 * g, weights, gradients), value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that `tfpipe convert` wrote")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--augment", nargs="+", default="flip", help="as in `tfpipe train`")
    args = parser.parse_args()

    data = tfpipe.chexnet.load(args.data, global_batch_size=32, world=tfpipe.World())
    data = data.transform(*tfpipe.chexnet.augmentations(args.augment))
    classes, random = len(tfpipe.chexnet.manifest(args.data)["classes"]), np.random.default_rng(0)
    shapes = {"filters": (32, 1, 5, 5), "dense": (32, classes), "bias": (classes,)}
    weights: Weights = {name: random.normal(0, 0.1, shape) for name, shape in shapes.items()}

    step, path = 0, args.out / "checkpoint.npz"
    if path.exists():
        weights = dict(np.load(path))
        if json.loads(str(weights.pop("fingerprint"))) != data.fingerprint:
            parser.error(f"{args.out} holds a run with other data or options. Use another --out.")
        step = int(weights.pop("step"))  # the pipeline's whole state

    for batch in data.batches(args.epochs, start_step=step):
        weights, value = update(weights, batch["image"], batch["label"], batch["valid"])
        step += 1
        if step % args.checkpoint_every == 0 or step % data.steps_per_epoch == 0:
            args.out.mkdir(parents=True, exist_ok=True)
            new = path.with_name("new.npz")
            np.savez(new, step=step, fingerprint=json.dumps(data.fingerprint), **weights)
            new.replace(path)
            print(f"Saved step {step}: loss {value:.4f}", flush=True)


if __name__ == "__main__":
    main()
