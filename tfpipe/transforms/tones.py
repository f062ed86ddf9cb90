"""Steps that map each value by itself. Neighbouring ones become one pass over the image.

An image's *range* is 0 to 255 for uint8. For any other type, it is from its least value to its
greatest, so that an amount means the same for a CT in any units.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from tfpipe.arguments import is_list
from tfpipe.core.steps import Context, Draws, NumberedStep, Operation, Step
from tfpipe.transforms import amounts, opencv
from tfpipe.transforms.amounts import Amount, between
from tfpipe.transforms.pictures import Frame, ImageOperation, ImageStep, Keys

LEVELS = np.arange(256, dtype=np.float32)
_MOST_EXPONENT = 100


class Tones:
    """An image, and the changes to its values that are still to be written.

    Each value is `gain * values + offset`. For uint8, `values` is a table of what has become of
    each level. For any other type, it is the image in floats.
    """

    def __init__(self, image: np.ndarray) -> None:
        self.image = image
        self.has_levels = image.dtype == np.uint8
        self.values = LEVELS if self.has_levels else as_floats(image)
        self.gain = 1.0
        self.offset = 0.0

    def range(self) -> tuple[float, float]:
        if self.has_levels:
            return 0.0, 255.0
        low, high = float(self.values.min()), float(self.values.max())
        return self.gain * low + self.offset, self.gain * high + self.offset

    def mean(self) -> float:
        if not self.has_levels:
            mean = float(self.values.mean(dtype=np.float64))
        elif self.values is LEVELS:
            mean = cv2.sumElems(_flat(self.image))[0] / self.image.size
        else:
            mean = float((histogram(self.image) * self.values).sum()) / self.image.size
        return self.gain * mean + self.offset

    def scale(self, gain: float, offset: float) -> None:
        """`gain` must not be negative."""
        self.gain *= gain
        self.offset = gain * self.offset + offset

    def curve(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        """`function` takes and gives shares of the range, from 0 to 1."""
        low, high = self.range()
        if high == low:
            return
        shares = (self.gain * self.values + (self.offset - low)) / (high - low)
        self.values = function(shares.clip(0, 1))
        self.gain = high - low
        self.offset = low

    def write(self, out: np.ndarray) -> None:
        """`out` may be the image itself."""
        if not self.has_levels:
            opencv.store(out, self.gain * self.values + self.offset)
        elif self.values is LEVELS:  # twice as fast as a table
            flat = _flat(self.image)
            cv2.addWeighted(flat, self.gain, flat, 0, self.offset, _flat(out))
        else:
            table = np.empty(256, np.uint8)
            opencv.store(table, self.gain * self.values + self.offset)
            cv2.LUT(_flat(self.image), table, _flat(out))


def as_floats(image: np.ndarray) -> np.ndarray:
    """In float32, unless that would lose digits."""
    return image.astype(np.promote_types(image.dtype, np.float32), copy=False)


def histogram(levels: np.ndarray) -> np.ndarray:
    """How often each of uint8's 256 levels occurs."""
    return cv2.calcHist([_flat(levels)], [0], None, [256], [0, 256]).ravel().astype(np.float64)


def _flat(image: np.ndarray) -> np.ndarray:
    """As one channel, since OpenCV takes only a few."""
    return image.reshape(len(image), -1)


class ToneStep(ImageStep):
    amount: amounts.Range

    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        chosen, uniform = self.chances(draws, 1)
        return amounts.where(chosen, between(self.amount, uniform[0]).tolist())

    @abc.abstractmethod
    def change(self, tones: Tones, drawn: float) -> None: ...

    def fuses_with(self, later: Step) -> bool:
        return isinstance(later, ToneStep) and self.has_fields_of(later)

    def operation(self, steps: Sequence[NumberedStep], context: Context) -> Operation:
        return Toning(steps, context)


class Brightness(ToneStep):
    """Adds up to `amount` of the image's range, or takes it away. A pair gives the limits."""

    def __init__(self, amount: Amount = 0.1, *, p: float = 1, keys: Keys = None) -> None:
        super().__init__(p, keys)
        self.amount = amounts.either_way("Brightness's amount", amount, 1)

    def change(self, tones: Tones, drawn: float) -> None:
        low, high = tones.range()
        tones.scale(1, drawn * (high - low))


class Contrast(ToneStep):
    """Multiplies each value's distance from the image's mean.

    `amount` is the share by which the factor may differ from 1, or a range of factors.
    """

    def __init__(self, amount: Amount = 0.2, *, p: float = 1, keys: Keys = None) -> None:
        super().__init__(p, keys)
        self.amount = amounts.factors("Contrast's amount", amount, 0)

    def change(self, tones: Tones, drawn: float) -> None:
        tones.scale(drawn, (1 - drawn) * tones.mean())


class Gamma(ToneStep):
    """Raises each value, as a share of the image's range, to a power. Above 1 darkens.

    The exponent is from `1 / (1 + amount)` to `1 + amount`, or within a pair. Its logarithm is
    drawn uniformly.
    """

    def __init__(self, amount: Amount = 0.3, *, p: float = 1, keys: Keys = None) -> None:
        super().__init__(p, keys)
        name = "Gamma's amount"
        if is_list(amount):
            self.amount = amounts.pair(name, amount, 1 / _MOST_EXPONENT, _MOST_EXPONENT)
        else:
            most = 1 + amounts.number(name, amount, 0, _MOST_EXPONENT - 1)
            self.amount = 1 / most, most

    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        chosen, uniform = self.chances(draws, 1)
        return amounts.where(chosen, amounts.log_between(self.amount, uniform[0]).tolist())

    def change(self, tones: Tones, drawn: float) -> None:
        tones.curve(lambda shares: shares**drawn)


class Toning(ImageOperation):
    """The pointwise steps of one run."""

    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        tones = Tones(image)
        for (_, step), amount in zip(self.steps, drawn, strict=True):
            if amount is not None:
                step.change(tones, amount)
        tones.write(out)
