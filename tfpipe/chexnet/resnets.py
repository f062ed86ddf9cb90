"""ResNets as PyTorch builds them, for its weights. Keras's differ in strides and biases."""

from typing import Any

import keras
from keras import layers

# The blocks of each stage, and each block's convolutions as (size, multiple of the stage's width).
_LAYOUTS = {
    "resnet18": ((2, 2, 2, 2), ((3, 1), (3, 1))),
    "resnet50": ((3, 4, 6, 3), ((1, 1), (3, 1), (1, 4))),
}
NAMES = tuple(_LAYOUTS)


def resnet(name: str, side: int) -> keras.Model:
    """The backbone: the ResNet without its pooling and its last layer."""
    stages, convolutions = _LAYOUTS[name]
    image = keras.Input((side, side, 3))
    x = layers.ReLU()(_conv_and_norm(image, 64, 7, 2, "conv1", "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            x = _block(x, convolutions, 64 << stage, stride, f"layer{stage + 1}.{block}")
    return keras.Model(image, x, name=name)


def _block(
    x: Any, convolutions: tuple[tuple[int, int], ...], width: int, stride: int, name: str
) -> Any:
    strided = [size for size, _ in convolutions].index(3)
    y = x
    for number, (size, multiple) in enumerate(convolutions):
        names = f"{name}.conv{number + 1}", f"{name}.bn{number + 1}"
        if number:
            y = layers.ReLU()(y)
        y = _conv_and_norm(y, width * multiple, size, stride if number == strided else 1, *names)
    if x.shape != y.shape:
        x = _conv_and_norm(
            x, y.shape[-1], 1, stride, f"{name}.downsample.0", f"{name}.downsample.1"
        )
    return layers.ReLU()(layers.Add()([x, y]))


def _conv_and_norm(x: Any, filters: int, size: int, stride: int, conv: str, norm: str) -> Any:
    # With a stride, Keras's "same" pads one side only.
    if stride > 1 and size > 1:
        x = layers.ZeroPadding2D(size // 2)(x)
    padding = "valid" if stride > 1 else "same"
    options = {"use_bias": False, "kernel_initializer": "he_normal", "name": conv}
    x = layers.Conv2D(filters, size, stride, padding, **options)(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=norm)(x)
