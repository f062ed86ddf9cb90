#!/usr/bin/env python
"""Fine-tunes a pretrained ResNet on colour images with one class each, and scores held-out ones.

mpirun --map-by socket -np 2 python scripts/train_images.py --images DIR --out RUN
"""

import argparse

import keras
import numpy as np

import tfpipe
from tfpipe import transforms as T

SIDE = 224


def network(name: str, weights: str, classes: int) -> keras.Model:
    """It takes uint8, so batches stay small and the model holds its own preprocessing."""
    image = keras.Input((SIDE, SIDE, 3), dtype="uint8")
    backbone = tfpipe.chexnet.backbone(name, weights)
    for layer in backbone.layers:  # a rank's few rows would spoil ImageNet's statistics
        layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
    mean = 255 * np.array([0.485, 0.456, 0.406])
    deviation = 255 * np.array([0.229, 0.224, 0.225])
    x = keras.layers.Normalization(mean=mean, variance=deviation**2)(image)
    x = keras.layers.GlobalAveragePooling2D()(backbone(x))
    # This factor lets the new layer learn faster than the pretrained ones.
    x = keras.layers.Rescaling(100)(x)
    return keras.Model(image, keras.layers.Dense(classes, kernel_initializer="zeros")(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--images", required=True, help="class folders, a table, tars or TFRecords")
    add("--split", help="the part of a TFDS folder")
    add("--out", required=True, help="the run's folder")
    add("--model", default="resnet18", choices=("resnet18", "resnet50"))
    add("--weights", default="timm/resnet18.a1_in1k", help="a Hugging Face name, or a file")
    add("--epochs", type=int, default=5)
    add("--global-batch-size", type=int, default=16)
    add("--shrink", type=int, help="read a copy with this shorter side")
    add("--on-error", default="raise", choices=("raise", "skip"))
    args = parser.parse_args()

    world = tfpipe.init()
    images = tfpipe.from_images(
        args.images,
        split=args.split,
        global_batch_size=args.global_batch_size,
        shrink=args.shrink,
        on_error=args.on_error,
    )
    if images.classes is None:
        parser.error("These images have no classes.")
    train, held_out = images.split(shares=(0.8, 0.2), stratify="label")
    train = train.transform(T.RandomResizedCrop(SIDE, area=(0.3, 1)), T.Flip("x"))
    held_out = held_out.transform(T.Resize(256), T.CenterCrop(SIDE))

    keras.utils.set_random_seed(0)
    model = network(args.model, args.weights, len(images.classes))
    rate = keras.optimizers.schedules.CosineDecay(3e-5, args.epochs * train.steps_per_epoch)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    tfpipe.fit(model, train.supervised("image", "label"), epochs=args.epochs, run_dir=args.out)

    scores = tfpipe.predict(model, held_out)
    is_scored = ~np.isnan(scores[:, 0])
    is_right = scores.argmax(axis=1) == held_out.columns["label"]
    if world.rank == 0:
        model.save(f"{args.out}/model.keras")
        print(f"{is_scored.sum()} held-out images: accuracy {is_right[is_scored].mean():.3f}")


if __name__ == "__main__":
    main()
