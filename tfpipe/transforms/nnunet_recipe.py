"""nnU-Net's augmentation (Isensee and others, 2021), with the amounts of its version 2.8."""

import abc
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from tfpipe.core.steps import Draws, Step
from tfpipe.transforms import amounts, channels, filters
from tfpipe.transforms.amounts import Range, between
from tfpipe.transforms.channels import ChannelStep
from tfpipe.transforms.geometry import Flip, GeometryStep, about_centre, rotation_by
from tfpipe.transforms.moving import Move
from tfpipe.transforms.pictures import Frame

_THICK = 3  # times, from which one axis is left out
_NARROW = 1.5  # the ratio of a slice's sides, above which it is turned only a little
_PER_CHANNEL = 0.5  # the chance that blurring or a low resolution takes each channel


def nnunet(mirror: str | Sequence[str] | None = "xyz", *, pairs: Any = None) -> list[Step]:
    """Returns the steps of nnU-Net's augmentation, for `transform(*T.nnunet())`.

    They are made for normalised patches or slices. Where one axis is over three times as coarse
    or as short as another, rotation, scaling and the low resolution stay in the plane across it.

    - `mirror` lists the axes to mirror, or is None. Those that a slice lacks are left out.
    - `pairs` are the labels that change places when "x" is mirrored, as in `Flip`.
    """
    mirroring = [NNUNetMirror(mirror, pairs=pairs)] if mirror else []
    return [
        NNUNetRotation(p=0.2, keys=None),
        NNUNetScale(p=0.2, keys=None),
        *mirroring,  # nnU-Net mirrors last. Here it needs no pass of its own.
        NNUNetNoise((0, 0.1), p=0.1),
        NNUNetBlur((0.5, 1), p=0.2),
        NNUNetBrightness((0.75, 1.25), p=0.15),
        NNUNetContrast((0.75, 1.25), p=0.15),
        NNUNetLowResolution((0.5, 1), p=0.25),
        NNUNetGamma((0.7, 1.5), p=0.1, inverted=True),
        NNUNetGamma((0.7, 1.5), p=0.3, inverted=False),
    ]


def _thick_axes(frame: Frame) -> np.ndarray:
    """For each example and axis, whether its slices lie across that axis and are left apart."""
    sizes = frame.sizes
    if sizes.shape[1] == 2:
        return np.zeros(sizes.shape, bool)
    coarseness = frame.pixel_sides / frame.pixel_sides.min(axis=1, keepdims=True)
    shortness = sizes.max(axis=1, keepdims=True) / sizes
    coarsest = np.lexsort((shortness, coarseness.round(2)))[:, -1:]
    return (np.arange(3) == coarsest) & (np.maximum(coarseness, shortness) > _THICK)


class NNUNetRotation(GeometryStep):
    uses_spacing = True

    def move(self, draws: Draws, frame: Frame) -> Move:
        sizes = frame.sizes
        # Half a turn would carry a left organ to the right, where mirrored ones are called right.
        in_plane = 30 if frame.swaps_sides else 180
        if sizes.shape[1] == 2:
            is_narrow = sizes.max(axis=1) > _NARROW * sizes.min(axis=1)
            most = np.where(is_narrow, 15, in_plane)[None]
        else:
            thick = _thick_axes(frame).T
            most = np.where(thick.any(axis=0), in_plane * thick, 30)
        chosen, uniform = self.chances(draws, len(most))
        linear = rotation_by(chosen * most * between((-1, 1), uniform))
        return Move(about_centre(frame.in_pixels(linear), sizes, 0), sizes)


class NNUNetScale(GeometryStep):
    uses_spacing = True

    def move(self, draws: Draws, frame: Frame) -> Move:
        chosen, uniform = self.chances(draws, 1)
        fields_of_view = between((0.7, 1.4), uniform.T)
        factors = np.where(chosen[:, None] & ~_thick_axes(frame), fields_of_view, 1)
        linear = factors[:, None] * np.eye(factors.shape[1])
        return Move(about_centre(linear, frame.sizes, 0), frame.sizes)


class NNUNetMirror(Flip):
    def axes_in(self, frame: Frame) -> str:
        return "".join(axis for axis in self.axes if axis in frame.axes)


class _Intensity(ChannelStep):
    """A step whose amount is drawn for each channel."""

    keeps_background = True
    uses_spacing = True

    def __init__(self, amount: Range, p: float) -> None:
        super().__init__(p, None)
        self.amount = amount

    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        chosen, _ = self.chances(draws, 0)
        if not chosen.any():
            return [None] * len(chosen)
        return amounts.where(chosen, zip(draws.seeds[:, None], _thick_axes(frame), strict=True))

    def change(self, channel: np.ndarray, drawn: Any, number: int) -> None:
        seed, thick = drawn
        self.vary(channel, Draws(seed, number).uniform(4)[:, 0].tolist(), thick)

    @abc.abstractmethod
    def vary(self, channel: np.ndarray, uniform: Any, thick: np.ndarray) -> None:
        """`uniform` are four numbers of this channel's own."""

    def about_one(self, uniform: Any) -> float:
        """A factor that is as often below 1 as above."""
        low, high = self.amount
        return float(between((low, 1) if uniform[0] < 0.5 else (1, high), uniform[1]))


class NNUNetNoise(ChannelStep):
    """The channels have one deviation. nnU-Net calls it a variance."""

    keeps_background = True

    def __init__(self, amount: Range, p: float) -> None:
        super().__init__(p, None)
        self.amount = amount

    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        chosen, uniform = self.chances(draws, 1)
        deviations = between(self.amount, uniform[0]).tolist()
        return amounts.where(chosen, zip(deviations, draws.seeds.tolist(), strict=True))

    def change(self, channel: np.ndarray, drawn: Any, number: int) -> None:
        channel += filters.noise(channel.shape, *drawn, number)


class NNUNetBlur(_Intensity):
    """In voxels, with a deviation for each axis."""

    def vary(self, channel: np.ndarray, uniform: Any, thick: np.ndarray) -> None:
        if uniform[3] < _PER_CHANNEL:
            sigmas = between(self.amount, np.array(uniform[: channel.ndim]))
            channel[...] = filters.blurred(channel, sigmas.tolist())


class NNUNetBrightness(_Intensity):
    def vary(self, channel: np.ndarray, uniform: Any, thick: np.ndarray) -> None:
        channel *= self.about_one(uniform)


class NNUNetContrast(_Intensity):
    def vary(self, channel: np.ndarray, uniform: Any, thick: np.ndarray) -> None:
        factor = self.about_one(uniform)
        limits = channels.limits(channel)
        mean, _ = channels.moments(channel)
        channels.rescale(channel, factor, (1 - factor) * mean)
        channel.clip(*limits, out=channel)


class NNUNetLowResolution(_Intensity):
    def vary(self, channel: np.ndarray, uniform: Any, thick: np.ndarray) -> None:
        if uniform[3] < _PER_CHANNEL:
            shares = np.where(thick, 1, between(self.amount, uniform[0]))
            size = np.maximum(np.rint(shares * channel.shape), 1).astype(int).tolist()
            small = filters.subsampled(channel, size)
            channel[...] = filters.resized(small, channel.shape, cv2.INTER_LINEAR)


class NNUNetGamma(_Intensity):
    """It keeps the channel's mean and deviation."""

    def __init__(self, amount: Range, p: float, inverted: bool) -> None:
        super().__init__(amount, p)
        self.inverted = inverted

    def vary(self, channel: np.ndarray, uniform: Any, thick: np.ndarray) -> None:
        mean, deviation = channels.moments(channel)
        low, high = channels.limits(channel)
        start, end = (high, low) if self.inverted else (low, high)
        channels.raise_to(channel, self.about_one(uniform), start, end)
        new_mean, new_deviation = channels.moments(channel)
        if new_deviation:
            gain = deviation / new_deviation
            channels.rescale(channel, gain, mean - gain * new_mean)
