"""`ImageFeature`: encoded images, as a field of a block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.arguments import check_choice
from tfpipe.core.blocks import Ragged, split_steps
from tfpipe.core.source import Field
from tfpipe.errors import DataError, Undecodable

BLOCK_IMAGES = 64  # in a request, unless a step has more


@dataclass(frozen=True)
class ImageFeature:
    """Describes, in a feature spec, a bytes feature that holds a JPEG, PNG or WebP image.

    Its field is uint8, `(height, width, channels)`. `channels` is 3 or 1, and `field` gives it
    another name in the batch. Images of several sizes need `transform`, or else `size`: one side,
    or a height and a width. Each image is then resized until it covers that size, and its middle is
    cut out. An image that is damaged or cut off raises `DataError` when it is read.
    """

    channels: int = 3
    field: str | None = None
    size: int | tuple[int, int] | None = None

    def __post_init__(self) -> None:
        check_choice("channels", self.channels, (1, 3))
        self.as_field()

    def as_field(self) -> Field:
        """The shape and the type of one example's image."""
        if self.size is None:
            return Field((None, None, self.channels), np.uint8)
        from tfpipe.transforms import amounts

        return Field((*amounts.height_and_width(self.size), self.channels), np.uint8)


def image_column(
    encoded: Sequence[bytes],
    field: Field,
    locate: Callable[[int], str],
    sizes: np.ndarray,
    lazily: bool,
) -> Any:
    """A block's field. Images are fitted to a `field` of a fixed size.

    Args:
        locate: Names an image by its row.
        sizes: The steps' numbers of rows.
        lazily: Whether it may be a list of lazy pictures.
    """
    from tfpipe.imaging.photos import EncodedImage
    from tfpipe.transforms.resampling import covering

    height, width, channels = field.shape
    assert channels
    images: list[Any] = []
    for row, data in enumerate(encoded):
        with naming(locate, row):
            image = EncodedImage(data, channels)
            if height and width and image.shape != field.shape:
                images.append(covering(image, (height, width)))
            else:
                images.append(image)
    if lazily:
        return images

    steps = []
    for rows in split_steps(np.arange(len(images)), sizes):
        first = images[rows[0]]
        step = np.empty((len(rows), *first.shape), np.uint8)
        for out, row in zip(step, rows.tolist(), strict=True):
            if images[row].shape != first.shape:
                raise DataError(
                    f"The images differ in size: {locate(row)} is {images[row].shape[:2]}, and "
                    f"{locate(rows[0])} {first.shape[:2]}. Give them one size, as with "
                    "transform(Resize(256), CenterCrop(224)), or with an ImageFeature's size=."
                )
            with naming(locate, row):
                out[...] = images[row][...]
        steps.append(step)
    return np.concatenate(steps) if height else Ragged.of(steps)


@contextmanager
def naming(locate: Callable[[int], str], number: int) -> Iterator[None]:
    """Says which image a decoder's error is about."""
    try:
        yield
    except Undecodable as error:
        raise DataError(f"{locate(number)} {error}") from None
