"""Steps that change each channel of a scan by itself, as contrasts have values of their own."""

import abc
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from tfpipe.core.steps import Context, NumberedStep, Operation, Step
from tfpipe.transforms import opencv
from tfpipe.transforms.pictures import ImageOperation, ImageStep, prepared_as


class ChannelStep(ImageStep):
    keeps_background = False  # whether the zeros of `normalize="nonzero"` stay

    @abc.abstractmethod
    def change(self, channel: np.ndarray, drawn: Any, number: int) -> None:
        """Changes contiguous float32 in place. `number` tells an example's channels apart."""

    def fuses_with(self, later: Step) -> bool:
        return isinstance(later, ChannelStep) and self.has_fields_of(later)

    def operation(self, steps: Sequence[NumberedStep], context: Context) -> Operation:
        return _ChannelWork(steps, context)


class _ChannelWork(ImageOperation):
    def __init__(self, steps: Sequence[NumberedStep], context: Context) -> None:
        super().__init__(steps, context)
        self.has_background = [
            steps[0].step.keeps_background
            and all(how == "nonzero" for how in prepared_as(context.source, name, "normalize"))
            for name in self.names
        ]

    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        in_place = out.shape[-1] == 1 and out.dtype == np.float32
        if in_place:
            out[...] = image
        for number in range(image.shape[-1]):
            channel = out[..., 0] if in_place else image[..., number].astype(np.float32, "C")
            background = channel == 0 if self.has_background[place] else None
            for (_, step), of_step in zip(self.steps, drawn, strict=True):
                if of_step is not None:
                    step.change(channel, of_step, number * len(self.names) + place)
            if background is not None:
                channel[background] = 0
            if not in_place:
                opencv.store(out[..., number], channel)


def limits(channel: np.ndarray) -> tuple[float, float]:
    return float(channel.min()), float(channel.max())


def moments(channel: np.ndarray) -> tuple[float, float]:
    """The mean and the standard deviation."""
    mean, deviation = cv2.meanStdDev(channel.reshape(len(channel), -1))
    return mean.item(), deviation.item()


def rescale(channel: np.ndarray, gain: float, offset: float) -> None:
    channel *= np.float32(gain)
    channel += np.float32(offset)


def raise_to(channel: np.ndarray, exponent: float, start: float, end: float) -> None:
    """Raises each value's share of the way from `start` to `end`, which are its limits."""
    if start != end:
        channel -= np.float32(start)
        channel /= np.float32(end - start)
        np.power(channel, np.float32(exponent), out=channel)
        rescale(channel, end - start, start)
