"""Steps that change an image's values by their neighbours, channels or places."""

import abc
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np

from tfpipe.arguments import is_list
from tfpipe.core.steps import Context, Draws, NumberedStep, Operation
from tfpipe.errors import UsageError
from tfpipe.transforms import amounts, filters, opencv
from tfpipe.transforms.amounts import Amount, between
from tfpipe.transforms.pictures import Frame, ImageOperation, ImageStep, Keys, with_channels
from tfpipe.transforms.tones import Tones, as_floats

LUMA = np.array([0.299, 0.587, 0.114])  # the shares of red, green and blue in grey
_MOST_SIGMA = 100


class FilterStep(ImageStep):
    @abc.abstractmethod
    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        """As in `ImageOperation`."""

    def check(self, name: str, dtype: np.dtype, channels: int) -> None:
        """Raises `UsageError` if the step can't work on such images."""

    def operation(self, steps: Sequence[NumberedStep], context: Context) -> Operation:
        return Filtering(steps, context)


class Filtering(ImageOperation):
    def __init__(self, steps: Sequence[NumberedStep], context: Context) -> None:
        super().__init__(steps, context)
        self.step = steps[0].step
        for name in self.names:
            image = context.example[name]
            self.step.check(name, image.dtype, math.prod(image.shape[self.pictures.rank :]))

    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        self.step.change(out, image, drawn[0], place)


class Noise(FilterStep):
    """Adds Gaussian noise. Its deviation is up to `amount` of the image's range, or in a pair."""

    def __init__(self, amount: Amount = 0.05, *, p: float = 1, keys: Keys = None) -> None:
        super().__init__(p, keys)
        self.amount = amounts.up_to("Noise's amount", amount, 1)

    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        chosen, uniform = self.chances(draws, 1)
        shares = between(self.amount, uniform[0]).tolist()
        return amounts.where(chosen, zip(shares, draws.seeds.tolist(), strict=True))

    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        share, seed = drawn
        low, high = Tones(image).range()
        opencv.store(out, image + filters.noise(image.shape, share * (high - low), seed, place))


class Blur(FilterStep):
    """Blurs with a Gaussian, whose deviation is up to `sigma`, or within a pair.

    That is in millimetres for scans, and otherwise in pixels.
    """

    uses_spacing = True

    def __init__(self, sigma: Amount = (0.1, 2), *, p: float = 1, keys: Keys = None) -> None:
        super().__init__(p, keys)
        self.sigma = amounts.up_to("sigma", sigma, _MOST_SIGMA)

    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        chosen, uniform = self.chances(draws, 1)
        sigmas = between(self.sigma, uniform[0])
        in_pixels = sigmas[:, None] / frame.pixel_sides
        return amounts.where(chosen & (sigmas > 0), in_pixels.tolist())

    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        filters.apply(out, partial(filters.blurred, sigmas=drawn), image)


def _apart_from(out: np.ndarray, image: np.ndarray) -> np.ndarray:
    return image.copy() if np.may_share_memory(out, image) else image


class LowResolution(FilterStep):
    """Shrinks the image by averaging, and enlarges it again linearly.

    `scale` is the least share of each side that is left, or a range of shares.
    """

    def __init__(self, scale: Amount = 0.5, *, p: float = 1, keys: Keys = None) -> None:
        super().__init__(p, keys)
        if is_list(scale):
            self.scale = amounts.pair("scale", scale, 0.01, 1)
        else:
            self.scale = amounts.number("scale", scale, 0.01, 1), 1.0

    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        chosen, uniform = self.chances(draws, 1)
        return amounts.where(chosen, between(self.scale, uniform[0]).tolist())

    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        size = image.shape[:-1]
        small_size = [max(1, round(side * drawn)) for side in size]

        def coarsened(values: np.ndarray) -> np.ndarray:
            small = filters.resized(values, small_size, cv2.INTER_AREA)
            return filters.resized(small, size, cv2.INTER_LINEAR)

        filters.apply(out, coarsened, image)


class Colour(FilterStep):
    """Changes the saturation and then the hue of an RGB image. A grey image stays as it is.

    - `saturation`: the share by which its factor may differ from 1, or a range of factors.
    - `hue`: degrees either way on the colour wheel, or a range.
    """

    def __init__(
        self, saturation: Amount = 0.4, hue: Amount = 0, *, p: float = 1, keys: Keys = None
    ) -> None:
        super().__init__(p, keys)
        self.saturation = amounts.factors("saturation", saturation, 0)
        self.hue = amounts.either_way("hue", hue, 180)

    def check(self, name: str, dtype: np.dtype, channels: int) -> None:
        if channels not in (1, 3):
            raise UsageError(f"Colour takes RGB, and {name!r} has {channels} channels.")

    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        chosen, uniform = self.chances(draws, 2)
        drawn = between(self.saturation, uniform[0]), between(self.hue, uniform[1])
        return amounts.where(chosen, np.column_stack(drawn).tolist())

    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        factor, degrees = drawn
        out = opencv.as_plane(out)
        image = opencv.as_plane(image)
        saturate(out, image, factor)
        if degrees and with_channels(out).shape[2] == 3:
            _turn_hue(out, degrees)


def saturate(out: np.ndarray, image: np.ndarray, factor: float) -> None:
    """Multiplies each colour's distance from its grey. Only RGB has colours."""
    matrix = factor * np.eye(3) + (1 - factor) * LUMA
    if with_channels(image).shape[2] != 3:
        out[...] = image
    elif image.dtype == np.uint8:
        cv2.transform(_apart_from(out, image), matrix, out)
    else:
        opencv.store(out, cv2.transform(as_floats(image), matrix))


def _turn_hue(image: np.ndarray, degrees: float) -> None:
    low = min(float(image.min()), 0)  # HSV has no negative values
    hsv = cv2.cvtColor(image.astype(np.float32) - low, cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + degrees) % 360
    opencv.store(image, cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) + low)


class Erase(FilterStep):
    """Sets a random box to `fill`, at the same place in each image. Masks stay as they are.

    `area` and `aspect` are as in `RandomResizedCrop`. If no box fits, nothing is erased.
    """

    def __init__(
        self,
        area: Sequence[float] = (0.02, 1 / 3),
        aspect: Sequence[float] = (0.3, 3.3),
        *,
        fill: float = 0,
        p: float = 0.5,
        keys: Keys = None,
    ) -> None:
        super().__init__(p, keys)
        self.area = amounts.pair("area", area, 0, 1)
        self.aspect = amounts.pair("aspect", aspect, 0.01, 100)
        self.fill = amounts.number("fill", fill)

    def check(self, name: str, dtype: np.dtype, channels: int) -> None:
        amounts.check_fill(name, dtype, self.fill)

    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        sizes = frame.sizes
        chosen, uniform = self.chances(draws, amounts.box_draws(sizes))
        boxes, fits = amounts.box_sides(sizes, self.area, self.aspect, uniform)
        corners = amounts.box_corners(sizes, boxes, uniform)
        return amounts.where(chosen & fits, np.stack([corners, corners + boxes], axis=1).tolist())

    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        starts, stops = drawn
        out[...] = image
        out[tuple(map(slice, starts, stops))] = self.fill
