"""Running a network over overlapping patches, and blending its outputs."""

import itertools
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfpipe.arguments import check_choice, check_int
from tfpipe.chunks import models, steps
from tfpipe.chunks.grid import Axis
from tfpipe.chunks.saving import to_array
from tfpipe.core import scan_preparation
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging.reading import open_volume
from tfpipe.imaging.volume import Box, Triple, Volume, describe_box, sides, timing, triple
from tfpipe.memory import recycled_empty
from tfpipe.parallel import threaded_map

OUTPUTS = ("float32", "float16", "uint8", "argmax")
Sides = int | Sequence[int]


def infer_volume(
    model: Any,
    volume: Any,
    *,
    patch: Sides,
    overlap: Sides | None = None,
    chunk: Sides | None = None,
    **options: Any,
) -> np.ndarray:
    """Runs `model` over overlapping patches of `volume`, and returns the blended array.

    `volume` is a `(Z, Y, X)` or `(Z, Y, X, channels)` array, or anything that `chunks.open_volume`
    opens. The result is `(Z, Y, X, channels)`, and must fit in memory. `chunk` is the size of the
    box that is computed at a time; it changes memory and speed, but never the result. The other
    arguments, the further `options` and the errors are those of `chunks.infer`.
    """
    _check_prepared(model, options.pop("prepared", False))
    loaded = models.load(
        model, options.pop("channels_first", None), options.pop("first_output", False)
    )
    network = models.Network(loaded.call)
    return to_array(infer(volume, network, patch=patch, overlap=overlap, **options), chunk)


def infer(
    volume: Any,
    model: Any,
    *,
    patch: Sides,
    overlap: Sides | None = None,
    crop: Sides = 0,
    batch_size: int = 1,
    mask: Any = None,
    skip_empty: bool = False,
    output: str = "float32",
    channels_first: bool | None = None,
    key: str | None = None,
    prepared: bool = False,
    first_output: bool = False,
) -> Volume:
    """Returns the `Volume` of `model`'s outputs, blended over overlapping patches.

    - `model` is a callable, a Keras model, a `torch.nn.Module`, or the path of a Keras, SavedModel,
      `.pt2` or `.onnx` model. It gets float32 `(batch, z, y, x, channels)` with the volume's own
      values, mirrored at the faces.
    - `patch` is the size of its input: one side, or z, y and x.
    - `overlap` is the voxels that neighbouring outputs share, after `crop`; by default a quarter.
    - `crop` is the voxels to discard on each side of a patch's output.
    - `batch_size` is the number of patches in each call.
    - `mask` is a volume, which may be coarser. Only patches that touch it are computed, and the
      result is 0 outside it.
    - `skip_empty` takes 0 as the output of a patch whose input is all 0.
    - `output` is "float32", "float16", "uint8" (0 to 1 as 0 to 255), or the channels' "argmax".
    - `channels_first` says that the model takes `(batch, channels, z, y, x)`. That is the default
      for PyTorch and ONNX models.
    - `first_output` takes the first of a model's outputs, as after deep supervision.
    - `key` names the version of a model that holds Python code, as for `apply`. Files, and Keras
      models of Keras's own layers, need none.
    - `prepared` says that `volume` is already prepared as in training. Without it, a model file in
      the folder of a run on scans raises `UsageError`, since `volumes.segment` prepares them.

    The model is called once on a test batch. If it fails or gives a wrong shape, this raises
    `UsageError`. Computing the volume raises `DataError` for outputs that aren't finite or don't
    fit `output`.
    """
    check_choice("output", output, OUTPUTS)
    check_int("batch_size", batch_size)
    _check_prepared(model, prepared)
    volume = open_volume(volume)
    network = models.load(model, channels_first, first_output)
    patch = triple("patch", patch)
    crop = triple("crop", crop, 0)
    sample = probe(network, (1, *patch, volume.shape[3]))
    kept = tuple(np.subtract(sample.shape[1:4], np.multiply(crop, 2)).tolist())
    overlap = triple("overlap", [max(k, 0) // 4 for k in kept] if overlap is None else overlap, 0)
    if any(np.greater_equal(overlap, kept)):
        raise UsageError(f"overlap {overlap} must be less than the output after crop, {kept}.")
    channels = sample.shape[4]
    if output == "argmax" and channels == 1:
        raise UsageError("The arg max of one channel is always 0. Use a threshold.")
    grid = tuple(map(Axis, volume.shape, kept, overlap))
    inside = None if mask is None else steps.as_mask(mask, volume)
    runner = _Runner(volume, network, grid, patch, crop, batch_size, channels, inside, skip_empty)

    if output == "argmax":
        dtype = np.min_scalar_type(channels - 1)
    else:
        dtype = np.dtype(output)
    step = {"step": "infer", **network.description(key)}
    step |= {"patch": patch, "overlap": overlap, "crop": crop, "output": output}
    step |= {"mask": inside and inside.history, "skip_empty": skip_empty}
    return volume.then(
        step,
        lambda box: converted(runner.blend(box), output, dtype, box),
        shape=(*volume.shape[:3], 1 if output == "argmax" else channels),
        dtype=dtype,
        labels=output == "argmax",
        grid=grid,
        inputs=volume.inputs + (inside.inputs if inside else ()),
    )


def _check_prepared(model: Any, prepared: bool) -> None:
    run = None if prepared else scan_preparation.run_of(model)
    if run:
        raise UsageError(
            f"{model} was trained on prepared scans. Use volumes.segment with like={str(run)!r}, "
            "or pass prepared=True if this volume has their axes, spacing and values."
        )


def probe(network: models.Network, shape: tuple[int, ...]) -> np.ndarray:
    """The network's output for a test batch of that shape. It is computed once."""
    if shape in network.samples:
        return network.samples[shape]
    try:
        sample = np.asarray(network.call(steps.trial_block(shape, np.float32)), np.float32)
    except Exception as error:
        reason = " ".join(str(error).split())[-400:]
        raise UsageError(f"The model fails on a batch of shape {shape}: {reason}") from error
    if sample.ndim == 5:
        margins = np.subtract(shape[1:4], sample.shape[1:4])
    else:
        margins = np.array([-1])
    if (margins < 0).any() or (margins % 2).any():
        raise UsageError(
            f"For {shape}, the model gives {sample.shape}. It must give (batch, z, y, x, "
            "channels), as large as the patch or smaller by an even number."
        )
    network.samples[shape] = sample
    return sample


@dataclass
class _Runner:
    volume: Volume
    network: models.Network
    grid: tuple[Axis, ...]
    patch: Triple
    crop: Triple
    batch_size: int
    channels: int
    mask: Volume | None
    skip_empty: bool
    # One chunk uses the network while another is read or written.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def blend(self, box: Box) -> np.ndarray:
        """The weighted sum of the outputs of all patches that touch `box`."""
        total = np.zeros((*sides(box), self.channels), np.float32)
        touching = [axis.touching(part) for axis, part in zip(self.grid, box, strict=True)]
        starts = [axis.starts[patches] for axis, patches in zip(self.grid, touching, strict=True)]
        corner = [int(patches[0]) for patches in starts]
        places = list(itertools.product(*touching))

        def window(place: Triple, size: Sequence[int]) -> Box:
            firsts = (
                int(a.starts[i]) - c for a, i, c in zip(self.grid, place, corner, strict=True)
            )
            return tuple(slice(first, first + n) for first, n in zip(firsts, size, strict=True))

        kept = [axis.kept for axis in self.grid]
        if self.mask:
            inside = self.mask.read(
                tuple(slice(s[0], s[-1] + k) for s, k in zip(starts, kept, strict=True))
            )
            places = [place for place in places if inside[window(place, kept)].any()]
        if not places:
            return total
        margins = [(size - k) // 2 for size, k in zip(self.patch, kept, strict=True)]
        reach = zip(starts, margins, self.patch, strict=True)
        block = self.volume.read_mirrored(
            tuple(slice(s[0] - m, s[-1] - m + p) for s, m, p in reach)
        )
        if self.skip_empty:
            places = [place for place in places if block[window(place, self.patch)].any()]

        views = [block[window(place, self.patch)] for place in places]
        groups = (
            views[first_view : first_view + self.batch_size]
            for first_view in range(0, len(views), self.batch_size)
        )
        with timing("waiting"):
            self.lock.acquire()
        try:
            # The next batch is gathered while the network runs.
            with closing(threaded_map(_batch, groups, 1, name="patches")) as batches:
                outputs = itertools.chain.from_iterable(map(self._outputs, batches))
                for place, output in zip(places, outputs, strict=True):
                    self._add(total, box, place, output)
        finally:
            self.lock.release()
        if self.mask:
            total *= self.mask.read(box)
        return total

    def _outputs(self, batch: np.ndarray) -> np.ndarray:
        with timing("network"):
            outputs = np.asarray(self.network.call(batch), np.float32)
        return outputs[(slice(None), *(slice(c, -c or None) for c in self.crop))]

    def _add(self, total: np.ndarray, box: Box, place: Triple, output: np.ndarray) -> None:
        source = []
        target = []
        weights = []
        for axis, number, part in zip(self.grid, place, box, strict=True):
            start = int(axis.starts[number])
            low = max(start, part.start)
            high = min(start + axis.kept, part.stop)
            source.append(slice(low - start, high - start))
            target.append(slice(low - part.start, high - part.start))
            weights.append(axis.weights[number, source[-1]])
        across = np.outer(weights[1], weights[2].repeat(self.channels)).reshape(
            *sides(tuple(source[1:])), -1
        )
        scratch = np.empty_like(across)
        # A plane at a time, so that the temporaries stay in the processor's cache.
        for plane, into, weight in zip(
            output[tuple(source)], total[tuple(target)], weights[0], strict=True
        ):
            np.multiply(plane, across, out=scratch)
            if weight != 1:
                scratch *= weight
            into += scratch


def _batch(views: list[np.ndarray]) -> np.ndarray:
    return np.stack(
        views, out=recycled_empty((len(views), *views[0].shape), np.float32), casting="unsafe"
    )


def converted(total: np.ndarray, output: str, dtype: np.dtype, box: Box) -> np.ndarray:
    """Blended values as `output`. Raises `DataError` if they aren't finite or don't fit."""
    ranges = np.array([(plane.min(), plane.max()) for plane in total])  # each plane is read once
    low = ranges.min()
    high = ranges.max()
    if not np.isfinite([low, high]).all():
        raise DataError(f"The model's output isn't finite in {describe_box(box)}. Check its input.")
    if output == "argmax":
        return total.argmax(axis=3, keepdims=True).astype(dtype)
    least, most = {"uint8": (-0.002, 1.002), "float16": (-65504, 65504)}.get(output, (low, high))
    if low < least or high > most:
        raise DataError(
            f"The model gives {low:.4g} to {high:.4g} in {describe_box(box)}, but the output "
            f"{output} holds {round(least)} to {most:.0f}. Use float32."
        )
    if output == "uint8":
        np.rint(np.multiply(total.clip(0, 1, out=total), 255, out=total), out=total)
    return total.astype(dtype, copy=False)
