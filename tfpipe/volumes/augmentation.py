"""`augment`: a preset of steps for slices and patches, in the form that `random_map` takes."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from tfpipe.arguments import as_list, is_list
from tfpipe.console import warn
from tfpipe.core.blocks import Batch
from tfpipe.core.source import Field, Source, innermost_sources
from tfpipe.core.stage import Chunk, Stage, build_stage, field_of
from tfpipe.core.steps import SPACING, Context, Draws, NumberedStep, Preset, Step
from tfpipe.errors import UsageError
from tfpipe.imaging import sides, values
from tfpipe.transforms import amounts, channels, filters
from tfpipe.transforms.channels import ChannelStep
from tfpipe.transforms.geometry import Affine, Elastic, Flip, GeometryStep, pivots_of
from tfpipe.transforms.moving import Move, scaling
from tfpipe.transforms.pictures import Frame, Pictures, Space, space_of

PerAxis = float | Sequence[float]

_REMEDY = "Reshape it, or augment before the map that changes it. If it must not move, use keep=."


def augment(
    *,
    flip: PerAxis = 0.0,
    rotate: PerAxis = 15.0,
    zoom: PerAxis = 0.1,
    elastic: PerAxis = 0.0,
    spacing: Sequence[float] | None = None,
    intensity: float = 0.1,
    noise: float = 0.0,
    gamma: float = 0.0,
    soft_masks: Iterable[str] = (),
    keep: Iterable[str] = (),
    pairs: Any = None,
) -> Callable[[Batch, Any], Batch]:
    """Returns a function for `random_map` that augments slices or patches.

    All fields of an example move alike, masks by nearest neighbour. Only images change in
    intensity. Each amount is drawn at random, up to the limit given. `flip`, `rotate`, `zoom` and
    `elastic` also take a number for each axis.

    - `flip` is the chance of mirroring X, which runs left to right except in sagittal slices.
      `pairs` are the labels that then change places, as in `transforms.Flip`.
    - `rotate` is in degrees either way, about each axis of a patch. `(0, 0, 15)` rotates patches in
      the axial plane only. Slices take one angle.
    - `zoom` is the share by which an example grows or shrinks.
    - `elastic` is the largest shift of a smooth deformation: in millimetres for scans, and
      otherwise in voxels. Above a tenth of the longest side, the image may fold over itself.
    - `spacing` gives a voxel's sides, in place of those that the builder of scans knows.
    - `intensity` scales values by that share, and shifts them by that share of the channel's
      standard deviation.
    - `noise` adds Gaussian noise of that share of the channel's standard deviation.
    - `gamma` applies an exponent from `1 / (1 + gamma)` to `1 + gamma`, within the channel's range.
    - `soft_masks` names float fields to treat as masks, beside those that the builder took
      for masks. For other fields, the name decides.
    - `keep` names fields that pass unchanged and without a warning, such as a matrix for each row.

    An amount out of range, or a slice or patch that can't move with the others, raises
    `UsageError`.
    """
    geometry = {"flip": flip, "rotate": rotate, "zoom": zoom, "elastic": elastic}
    intensities = {"intensity": intensity, "noise": noise, "gamma": gamma}
    _check(geometry, spacing, intensities)
    return _Augmentation(
        flip=flip,
        rotate=rotate,
        zoom=zoom,
        elastic=elastic,
        spacing=spacing,
        intensities=Intensities(**intensities),
        soft_masks=as_list(soft_masks),
        keep=as_list(keep),
        pairs=sides.checked_pairs(pairs),
    )


def _check(geometry: dict[str, Any], spacing: Any, values: dict[str, Any]) -> None:
    for name, value in (geometry | values).items():
        numbers = _numbers(value) if name in geometry else [value]
        if not all(isinstance(number, Real) and math.isfinite(number) for number in numbers):
            more = ", or one for each axis" * (name in geometry)
            raise UsageError(f"{name} must be a number{more}, not {value!r}.")
        if name != "rotate" and min(numbers, default=0) < 0:
            raise UsageError(f"{name} must be at least 0, not {value!r}.")
        most = max(numbers, default=0)
        if (name == "flip" and most > 1) or (name in ("zoom", "intensity") and most >= 1):
            raise UsageError(f"flip, zoom and intensity are shares from 0 to 1, not {value!r}.")
    if spacing is not None and not all(
        isinstance(side, Real) and 0 < float(side) < math.inf for side in _numbers(spacing)
    ):
        raise UsageError(f"spacing is a length above 0 for each axis, not {spacing!r}.")


def _numbers(value: Any) -> list[Any]:
    return list(value) if is_list(value) else [value]


def _by_axis(name: str, value: Any, axes: str) -> dict[str, float]:
    numbers = list(value) if is_list(value) else [value] * len(axes)
    if len(numbers) != len(axes):
        wanted = f"one number or {len(axes)}" if len(axes) > 1 else "one number"
        raise UsageError(f"For these fields, {name} takes {wanted}, not {value!r}.")
    return dict(zip(axes, map(float, numbers), strict=True))


class Spacing(GeometryStep):
    """Tells the later steps a voxel's sides."""

    def __init__(self, sides: Iterable[float]) -> None:
        super().__init__(1, None)
        self.sides = tuple(sides)

    def move(self, draws: Draws, frame: Frame) -> Move:
        ones = np.ones(frame.sizes.shape)
        return Move(scaling(ones), frame.sizes, spacings=ones * self.sides)


class Intensities(ChannelStep):
    """The channels share their draws, and each has its own range and deviation."""

    def __init__(self, intensity: float, noise: float, gamma: float) -> None:
        super().__init__(1, None)
        self.intensity = float(intensity)
        self.noise = float(noise)
        self.gamma = float(gamma)

    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        either_way = amounts.between((-1, 1), draws.uniform(4))
        return list(zip(*either_way.tolist(), draws.seeds.tolist(), strict=True))

    def change(self, channel: np.ndarray, drawn: Any, number: int) -> None:
        gain, shift, power, level, seed = drawn
        _, deviation = channels.moments(channel)
        if self.gamma:
            channels.raise_to(channel, (1 + self.gamma) ** power, *channels.limits(channel))
        if self.intensity:
            channels.rescale(channel, 1 + self.intensity * gain, self.intensity * shift * deviation)
        if self.noise:
            amount = self.noise * abs(level) * deviation
            channel += filters.noise(channel.shape, amount, seed, number)


@dataclass(frozen=True, eq=False)
class _Augmentation(Preset):
    flip: PerAxis
    rotate: PerAxis
    zoom: PerAxis
    elastic: PerAxis
    spacing: Sequence[float] | None
    intensities: Intensities
    soft_masks: list[str]
    keep: list[str]
    pairs: sides.Pairs | None

    def steps_for(self, source: Source) -> list[Step] | None:
        if not _has_scans(source):
            return None
        pictures = self._pictures(source, source.fields)
        spatial = [key for key, field in source.fields.items() if _is_spatial(field.shape)]
        roles = {key: key in pictures.masks for key in pictures.names}
        # Steps that find their own fields share one resampling with the user's other steps.
        are_usual = spatial == list(source.masks()) and roles == source.masks()
        return self._steps(pictures, are_usual)

    def _steps(self, pictures: Pictures, are_usual: bool = False) -> list[Step]:
        assert pictures.space
        axes = pictures.space.axes
        geometry: list[GeometryStep] = []
        if self.spacing is not None:
            geometry.append(Spacing(_by_axis("spacing", self.spacing, axes).values()))
        for axis, chance in _by_axis("flip", self.flip, axes).items():
            if chance and (is_list(self.flip) or axis == axes[0]):
                geometry.append(Flip(axis, chance, pairs=self.pairs))
        pivots = pivots_of(axes)
        degrees = {k: abs(v) for k, v in _by_axis("rotate", self.rotate, pivots).items()}
        zoom = _by_axis("zoom", self.zoom, axes) if is_list(self.zoom) else self.zoom
        geometry.append(Affine(degrees, zoom))
        if any(_numbers(self.elastic)):
            geometry.append(Elastic(_by_axis("elastic", self.elastic, axes)))
        steps: list[Step] = [step if are_usual else step.on(pictures) for step in geometry]

        changes = self.intensities
        if (changes.noise or changes.gamma) and not pictures.images:
            raise UsageError(
                f"noise and gamma need an image, but {', '.join(pictures.masks)} count as masks. "
                "Cast the image to float32 first."
            )
        if pictures.images and (changes.intensity or changes.noise or changes.gamma):
            steps.append(changes.on(replace(pictures, masks=[])))
        return steps

    def _pictures(self, source: Source, fields: Mapping[str, Field]) -> Pictures:
        """Floats are images, unless they are known as masks. All other types are masks."""
        spatial = {k: f for k, f in fields.items() if k not in self.keep and _is_spatial(f.shape)}
        if not spatial:
            raise UsageError(f"augment found no slices or patches among {', '.join(fields)}.")
        lead = max(spatial, key=lambda key: len(spatial[key].shape))
        size = spatial[lead].shape
        if _has_scans(source) and "slice" in fields:
            rank = 2
        elif len(size) > 3 or (len(size) == 3 and {"patient", "corner"} <= fields.keys()):
            rank = 3  # patches without channels have the shape of slices, but also a `corner`
        else:
            rank = 2

        pictures = Pictures([], [], rank, _space(source, rank))
        for key, field in spatial.items():
            pairs = zip(field.shape[:rank], size, strict=False)
            fits = rank <= len(field.shape) <= 4 and all(a == b or None in (a, b) for a, b in pairs)
            is_mask = field.dtype.kind != "f" or key in self.soft_masks or _is_mask(source, key)
            if fits:
                (pictures.masks if is_mask else pictures.images).append(key)
            elif len(field.shape) == 2 and not _is_mask(source, key):
                warn(f"augment leaves {key!r} {field.shape} as it is. If it should, use keep=.")
            else:
                raise UsageError(
                    f"augment can't move {key!r} {field.shape} with {lead!r} {size}. Each must be "
                    f"({', '.join('XYZ'[:rank])}, channels), of one size. {_REMEDY}"
                )
        return pictures

    def __call__(self, batch: Batch, seeds: Any) -> Batch:
        """After a map, or on other data than scans, the graph calls the steps on each batch."""
        from tfpipe.core import graph

        source = graph.mapped_source.get() or Source()
        fields, others = graph.fields_of({k: v for k, v in batch.items() if k not in self.keep})
        for key, shape in others:
            _refuse_if_spatial(key, shape)
        pictures = self._pictures(source, fields)
        steps = [NumberedStep(*pair) for pair in enumerate(self._steps(pictures))]

        @functools.lru_cache(4)
        def stage_for(*kinds: Field) -> Stage:
            shapes: Any = (kind.shape for kind in kinds)
            zeros = map(np.zeros, shapes, (kind.dtype for kind in kinds))
            example = dict(zip(pictures.names, zeros, strict=True))
            return build_stage(steps, Context(source, example, None, None))[0]

        def run(row_bits: np.ndarray, index: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
            columns = dict(zip(pictures.names, arrays, strict=True))
            results = {name: field_of(column[0]) for name, column in columns.items()}
            stage = stage_for(*results.values())
            spacings = None if index is None else source.spacings(index)
            if spacings is not None and spacings.shape[1] == pictures.rank:
                columns[SPACING] = spacings
            with stage.running():
                return list(stage.run(Chunk(columns, row_bits, results), {}).values())

        if all(None not in fields[name].shape for name in pictures.names):
            stage_for(*(fields[name] for name in pictures.names))  # to fail now
        return graph.with_numpy(run, batch, pictures.names, seeds)


def _has_scans(source: Source) -> bool:
    return all(part.preparation for part in innermost_sources(source))


def _space(source: Source, rank: int) -> Space:
    """X is the first axis, also of arrays that are no scans."""
    space = space_of(source, "augment", rank)
    if space.pad_value is None or len(space.axes) != rank:
        return space._replace(axes="xyz"[:rank])
    return space


def _is_spatial(shape: Sequence[int | None]) -> bool:
    return len(shape) > 2 or (len(shape) == 2 and 1 not in shape)


def _refuse_if_spatial(key: str, shape: Sequence[int | None] | None) -> None:
    """For a field that is no dense tensor of a known rank."""
    if shape is None:
        raise UsageError(
            f"augment needs the shape of {key!r}. Set it with tf.ensure_shape, or use keep=."
        )
    if _is_spatial(shape):
        raise UsageError(f"augment can't move {key!r}, which is no dense tensor. {_REMEDY}")


def _is_mask(source: Source, key: str) -> bool:
    """What the pipeline's builder decided, or else what the field's name says."""
    is_mask = source.masks().get(key, values.is_mask_name(key))
    if is_mask is None:
        raise UsageError(values.unnamed_mask_message(key))
    return is_mask
