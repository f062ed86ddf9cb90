"""RandAugment (Cubuk and others, 2020), with torchvision's fourteen changes and their limits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from tfpipe.arguments import check_int
from tfpipe.core.steps import Columns, Context, Draws, NumberedStep, Operation, Room
from tfpipe.transforms import amounts, filters, opencv
from tfpipe.transforms.geometry import about_centre, rotation
from tfpipe.transforms.intensity import LUMA, saturate
from tfpipe.transforms.moving import MovingOperation
from tfpipe.transforms.pictures import Frame, Keys, MovingStep, with_channels
from tfpipe.transforms.tones import LEVELS, Tones, as_floats, histogram

_MOST_MAGNITUDE = 10
_MOST_SHEAR = 0.3
_MOST_SHIFT = 150 / 331  # of a side
_MOST_DEGREES = 30
_MOST_ENHANCEMENT = 0.9
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13

# It fills its first argument from an image, with a strength from -1 to 1.
Change = Callable[[np.ndarray, np.ndarray, float], None]


def _factor(strength: float) -> float:
    return 1 + _MOST_ENHANCEMENT * strength


def brightness(out: np.ndarray, image: np.ndarray, strength: float) -> None:
    tones = Tones(image)
    low, _ = tones.range()
    tones.scale(_factor(strength), (1 - _factor(strength)) * low)
    tones.write(out)


def colour(out: np.ndarray, image: np.ndarray, strength: float) -> None:
    saturate(out, image, _factor(strength))


def contrast(out: np.ndarray, image: np.ndarray, strength: float) -> None:
    tones = Tones(image)
    if with_channels(image).shape[2] == 3:
        grey = float(LUMA @ [Tones(image[..., channel]).mean() for channel in range(3)])
    else:
        grey = tones.mean()
    tones.scale(_factor(strength), (1 - _factor(strength)) * grey)
    tones.write(out)


def sharpness(out: np.ndarray, image: np.ndarray, strength: float) -> None:
    kernel = (1 - _factor(strength)) * _SMOOTH
    kernel[1, 1] += _factor(strength)
    filters.apply(
        with_channels(out),
        functools.partial(cv2.filter2D, ddepth=-1, kernel=kernel),
        with_channels(image),
    )
    out[[0, -1]] = image[[0, -1]]
    out[:, [0, -1]] = image[:, [0, -1]]


def posterize(out: np.ndarray, image: np.ndarray, strength: float) -> None:
    step = 2 ** round(4 * abs(strength))  # it keeps from eight bits to four
    _curve(out, image, lambda shares: np.rint(255 * shares) // step * step / 255)


def solarize(out: np.ndarray, image: np.ndarray, strength: float) -> None:
    threshold = 1 - abs(strength) - 1e-6  # a level that equals it is inverted
    _curve(out, image, lambda shares: np.where(shares < threshold, shares, 1 - shares))


def _curve(out: np.ndarray, image: np.ndarray, function: Any) -> None:
    tones = Tones(image)
    tones.curve(function)
    tones.write(out)


def _on_each_channel(function: Callable[[Tones, float, float], None]) -> Change:
    """`function` also gets the whole image's range."""

    @functools.wraps(function)
    def change(out: np.ndarray, image: np.ndarray, strength: float) -> None:
        low, high = Tones(image).range()
        for channel in range(with_channels(image).shape[2]):
            tones = Tones(np.ascontiguousarray(with_channels(image)[..., channel]))
            function(tones, low, high)
            plane = np.empty_like(tones.image)
            tones.write(plane)
            with_channels(out)[..., channel] = plane

    return change


@_on_each_channel
def auto_contrast(tones: Tones, low: float, high: float) -> None:
    least = float(tones.image.min())
    greatest = float(tones.image.max())
    if greatest > least:
        gain = (high - low) / (greatest - least)
        tones.scale(gain, low - gain * least)


@_on_each_channel
def equalize(tones: Tones, low: float, high: float) -> None:
    levels = tones.image
    if not tones.has_levels:
        least, greatest = tones.range()
        gain = 255 / ((greatest - least) or 1)
        levels = np.rint((as_floats(levels) - least) * gain).astype(np.uint8)
    counts = histogram(levels)
    # The greatest level is left out, so that a white background doesn't squeeze the others.
    step = counts[: counts.nonzero()[0][-1]].sum() // 255
    if step:
        table = np.minimum((counts.cumsum() - counts + step // 2) // step, 255) / 255
        tones.curve(lambda shares: np.interp(255 * shares, LEVELS, table))


MOVES = ("shear x", "shear y", "shift x", "shift y", "rotate")
CHANGES = (brightness, colour, contrast, sharpness, posterize, solarize, auto_contrast, equalize)
_CHOICES = len(MOVES) + len(CHANGES) + 1  # the last does nothing


class RandAugment(MovingStep):
    """Applies `count` changes, each drawn from fourteen, at one `magnitude` from 0 to 10.

    They are shear and shift along each axis, rotation, brightness, saturation, contrast, sharpness,
    posterizing, solarizing, stretching, equalizing, and nothing. Each goes either way, if it can.
    Masks follow those that move pixels. Magnitudes are timm's, and a third of torchvision's.
    A volume is moved and sharpened in the plane of its first two axes. `fill` and `mask_fill` are
    as in `Affine`.
    """

    uses_spacing = True

    def __init__(
        self,
        magnitude: float = 3,
        count: int = 2,
        *,
        fill: float | None = None,
        mask_fill: int | None = None,
        p: float = 1,
        keys: Keys = None,
    ) -> None:
        super().__init__(p, keys, fill, mask_fill)
        self.magnitude = amounts.number("magnitude", magnitude, 0, _MOST_MAGNITUDE)
        check_int("count", count)
        self.count = int(count)

    def choices(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """The changes' numbers and strengths, each as `(count, examples)`."""
        chosen, uniform = self.chances(draws, 2 * self.count)
        numbers = np.where(chosen, (_CHOICES * uniform[::2]).astype(int), _CHOICES - 1)
        signs = np.where(uniform[1::2] < 0.5, -1, 1)
        return numbers, signs * self.magnitude / _MOST_MAGNITUDE

    def operation(self, steps: Sequence[NumberedStep], context: Context) -> Operation:
        return _RandAugmenting(steps, context)


class _RandAugmenting(MovingOperation):
    def run(self, columns: Columns, row_bits: np.ndarray, room: Room) -> Columns:
        ((step_number, step),) = self.steps
        frame = self.frame(columns)
        for numbers, strengths in zip(*step.choices(Draws(row_bits, step_number)), strict=True):
            matrices = _moves(numbers, strengths, frame)
            warps = self.warps(matrices, frame.sizes, frame.sizes)
            columns = self.resampled(columns, warps, room)
            for name in self.pictures.images:
                self._change(columns[name], numbers - len(MOVES), strengths)
        return columns

    def _change(self, images: Any, changes: np.ndarray, strengths: np.ndarray) -> None:
        """In place, since `resampled` has made the images our own."""

        def change(row: int) -> None:
            function = CHANGES[changes[row]]
            image = with_channels(images[row], self.pictures.rank)
            image = with_channels(image) if function is sharpness else opencv.as_plane(image)
            function(image, image.copy(), float(strengths[row]))

        self.for_each(np.flatnonzero((changes >= 0) & (changes < len(CHANGES))).tolist(), change)


def _moves(numbers: np.ndarray, strengths: np.ndarray, frame: Frame) -> np.ndarray:
    """Each example's matrix, which is the identity if its change moves nothing."""
    of_move = {name: strengths * (numbers == number) for number, name in enumerate(MOVES)}
    rank = frame.sizes.shape[1]
    linear = rotation(_MOST_DEGREES * of_move["rotate"], rank)
    linear[:, 1, 0] += _MOST_SHEAR * of_move["shear x"]
    linear[:, 0, 1] += _MOST_SHEAR * of_move["shear y"]
    shares = np.zeros(frame.sizes.shape)
    shares[:, :2] = _MOST_SHIFT * np.column_stack([of_move["shift y"], of_move["shift x"]])
    return about_centre(frame.in_pixels(linear), frame.sizes, np.trunc(shares * frame.sizes))
