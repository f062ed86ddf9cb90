"""A small U-Net, in 2D or 3D, for the examples."""

import keras
from keras import layers


def unet(shape: tuple[int, ...], classes: int, filters: int = 16) -> keras.Model:
    """`shape` is one example's shape, with its channels. The sides must be multiples of 4."""
    convolve, pool, enlarge = (
        getattr(layers, f"{name}{len(shape) - 1}D") for name in ("Conv", "MaxPooling", "UpSampling")
    )

    def block(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
        for _ in range(2):
            x = convolve(width, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
        return x

    x = image = keras.Input(shape)
    skips = []
    for width in (filters, 2 * filters):
        skips.append(block(x, width))
        x = pool()(skips[-1])
    x = block(x, 4 * filters)
    for skip in reversed(skips):
        x = block(layers.Concatenate()([enlarge()(x), skip]), skip.shape[-1])
    return keras.Model(image, convolve(classes, 1, activation="softmax")(x))
