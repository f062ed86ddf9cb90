"""ResNets with PyTorch's padding, strides and layer names, so that its weights fit exactly."""

from typing import Any

import keras
from keras import layers

# The blocks of each stage, and each block's convolutions as (size, multiple of the stage's width).
_SHAPES = {
    "resnet18": ((2, 2, 2, 2), ((3, 1), (3, 1))),
    "resnet50": ((3, 4, 6, 3), ((1, 1), (3, 1), (1, 4))),
}


def build(name: str, side: int) -> keras.Model:
    """The backbone: the ResNet without its pooling and its last layer."""
    stages, convolutions = _SHAPES[name]
    image = keras.Input((side, side, 3))
    x = layers.ReLU()(_normalized(image, 64, 7, 2, "conv1", "bn1"))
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
    for at, (size, multiple) in enumerate(convolutions):
        names = f"{name}.conv{at + 1}", f"{name}.bn{at + 1}"
        y = layers.ReLU()(y) if at else y
        y = _normalized(y, width * multiple, size, stride if at == strided else 1, *names)
    if x.shape != y.shape:
        x = _normalized(x, y.shape[-1], 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
    return layers.ReLU()(layers.Add()([x, y]))


def _normalized(x: Any, filters: int, size: int, stride: int, conv: str, norm: str) -> Any:
    # With a stride, Keras's "same" pads one side only.
    x = layers.ZeroPadding2D(size // 2)(x) if stride > 1 and size > 1 else x
    padding = "valid" if stride > 1 else "same"
    options = {"use_bias": False, "kernel_initializer": "he_normal", "name": conv}
    x = layers.Conv2D(filters, size, stride, padding, **options)(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=norm)(x)
