"""A small U-Net, in 2D or 3D, for the examples."""

from collections.abc import Sequence

import keras
from keras import layers


def unet(
    shape: tuple[int, ...], classes: int, filters: int = 16, outputs: Sequence[str] = ()
) -> keras.Model:
    """`shape` is one example's shape, with its channels. The sides must be multiples of 4.

    `outputs` names up to three outputs for deep supervision, each half as large as the one before.
    """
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
    levels = [block(x, 4 * filters)]
    for skip in reversed(skips):
        joined = layers.Concatenate()([enlarge()(levels[0]), skip])
        levels.insert(0, block(joined, skip.shape[-1]))
    if not outputs:
        return keras.Model(image, convolve(classes, 1, activation="softmax")(levels[0]))
    heads = {name: convolve(classes, 1, activation="softmax", name=name) for name in outputs}
    return keras.Model(
        image, {name: heads[name](x) for name, x in zip(heads, levels, strict=False)}
    )
