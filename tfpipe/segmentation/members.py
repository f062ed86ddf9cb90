"""One model of an ensemble, with the preparation that its training had."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.arguments import FieldNames, as_list
from tfpipe.chunks import inference, models
from tfpipe.chunks.grid import Axis
from tfpipe.core import scan_preparation
from tfpipe.core.pipeline import Pipeline
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging import dataset_json, sides
from tfpipe.imaging.geometry import AXES, X_FIRST, Reorientation, centred
from tfpipe.imaging.manifest import PatientFiles
from tfpipe.imaging.patients import Patient, box_reader, nonzero_box, on_own_grid, survey
from tfpipe.imaging.values import Treatment, is_mask_name, unscaled_images
from tfpipe.imaging.volume import (
    Box,
    Fetch,
    Volume,
    cropped_reader,
    padded_reader,
    triple,
    whole_box,
)


@dataclass(frozen=True)
class Member:
    """A model of patches or of slices, wrapped to take the batches of `inference.infer`.

    Attributes:
        preparation: The content of a `preparation.json`.
        inputs: The keys that the network gets, joined along the channels.
        options: For `inference.infer`, in the order of `turn`.
        step: All that decides its results.
    """

    network: models.Network
    preparation: dict[str, Any]
    inputs: list[str]
    turn: Reorientation  # puts a slice model's axis first
    options: dict[str, Any]
    step: dict[str, Any]

    def patient(self, name: str, files: PatientFiles) -> Patient:
        """Reads the headers of the files that the model needs."""
        keys = self.preparation["keys"]
        images = [key for key in files if not is_mask_name(key)]
        if len(self.inputs) == 1 and self.inputs[0] not in files and len(images) == 1:
            files = {self.inputs[0]: files[images[0]]}
        lacking = [key for key in self.inputs if key not in files]
        if lacking:
            raise UsageError(
                f"The model takes {', '.join(self.inputs)}, but patient {name} has no "
                f"{', '.join(lacking)}. Name the keys as in training."
            )
        # In training's order, since the first image gives the grid.
        used = [k for k in keys if k in self.inputs or (k in files and keys[k]["kind"] == "image")]
        patient = survey(
            name, {k: files[k] for k in used}, self.treatments, self.preparation["resample"]
        )
        for key in self.inputs:
            if self.treatments[key].channels(patient.channels(key)) != keys[key]["channels"]:
                raise DataError(
                    f"Patient {name} has {patient.channels(key)} channel(s) of {key!r}, and "
                    f"training had {keys[key]['channels']}. Give the same scans, in the same order."
                )
        patient.at(self.preparation["spacing"])  # to fail now
        return patient

    def _prepared(self, patient: Patient) -> Patient:
        if self.preparation.get("crop"):
            images = unscaled_images({key: self.treatments[key] for key in patient.scans})
            patient = patient.within(nonzero_box(patient, images))
        return patient.at(self.preparation["spacing"])

    @property
    def treatments(self) -> dict[str, Treatment]:
        return {k: Treatment.from_stored(stored) for k, stored in self.preparation["keys"].items()}

    @property
    def target(self) -> Treatment:
        """That of the mask which the model has learnt."""
        key = _target(self.preparation, self.inputs)
        return self.treatments[key] if key else Treatment("mask")

    @property
    def target_channels(self) -> int:
        key = _target(self.preparation, self.inputs)
        return self.preparation["keys"][key]["channels"] if key else 1

    def scores(self, patient: Patient) -> Volume:
        """The blended outputs on the scan's own grid. None is computed before it is read."""
        patient = self._prepared(patient)
        shape = self.turn.grid(patient.grid).shape
        patch = self.options["patch"]
        padded = tuple(map(max, shape, patch))
        # As in training: a slice is padded about its centre, and a patch at its end.
        if self.preparation["slices"]:
            place = centred(shape, padded)[1]
        else:
            place = whole_box(shape)
        readers = [self._input(patient, key, shape, place) for key in self.inputs]

        def fetch(box: Box) -> np.ndarray:
            parts = [read(box) for read in readers]
            if len(parts) == 1:
                return parts[0]
            return np.concatenate(parts, axis=3)

        width = sum(_widths(self.preparation, self.inputs))
        volume = Volume((*padded, width), np.dtype(np.float32), fetch, ({"step": "prepare"},))
        blended = inference.infer(volume, self.network, **self.options)

        upright = self.turn.inverse.reader(cropped_reader(blended.read, place), shape)
        background = np.zeros(blended.shape[3], blended.dtype)
        background[0] = len(background) > 1 and not self.target.regions
        result = on_own_grid(patient, upright, background)
        # The grid of patches, scaled to the scan's own grid, decides the default chunk size.
        axes = blended.grid
        for turn in (self.turn.inverse, patient.reference.turn.inverse, X_FIRST):
            axes = [axes[axis] for axis in turn.order]
        scales = [n / axis.size for n, axis in zip(result.shape, axes, strict=False)]
        grid = tuple(
            Axis(n, math.ceil(axis.kept * scale), int(axis.overlap * scale))
            for n, axis, scale in zip(result.shape, axes, scales, strict=False)
        )
        cost = math.ceil((width + blended.shape[3]) * max(1 / math.prod(scales), 1))
        return replace(result, grid=grid, cost=cost)

    def _input(self, patient: Patient, key: str, shape: tuple[int, ...], place: Box) -> Fetch:
        treatment = self.treatments[key]
        slices = self.preparation["slices"]
        read = self.turn.reader(box_reader(patient, key, treatment), patient.grid.shape)
        if slices and treatment.kind == "image":
            reach = slices["neighbours"]
        else:
            reach = 0
        fill = self.preparation["pad_value"] * (treatment.kind == "image")
        width = _widths(self.preparation, [key])[0]

        def with_neighbours(box: Box) -> np.ndarray:
            numbers = np.arange(box[0].start - reach, box[0].stop + reach).clip(0, shape[0] - 1)
            block = read((slice(numbers[0], numbers[-1] + 1), *box[1:]))[numbers - numbers[0]]
            count = len(block) - 2 * reach
            return np.concatenate(
                [block[start : start + count] for start in range(2 * reach + 1)], axis=3
            )

        padding = np.full(width, fill, np.float32)
        return padded_reader(with_neighbours if reach else read, place, padding)


def _masks(preparation: Mapping[str, Any], inputs: Sequence[str]) -> list[str]:
    keys = preparation["keys"]
    return [key for key in keys if keys[key]["kind"] != "image" and key not in inputs]


def _target(preparation: Mapping[str, Any], inputs: Sequence[str]) -> str | None:
    masks = _masks(preparation, inputs)
    return dataset_json.KEY if dataset_json.KEY in masks else next(iter(masks), None)


def _pairs(preparation: Mapping[str, Any], inputs: Sequence[str], given: Any) -> list[sides.Pair]:
    """The labels of the model's classes that change places when x is mirrored."""
    masks = _masks(preparation, inputs)
    target = _target(preparation, inputs)
    remedy = "flip other axes only"
    if given is not None:
        return sides.of_labels(sides.checked_pairs(given) or [], ["classes"]).get("classes", [])
    of_training = preparation.get("pairs")
    if of_training is not None:
        of_masks = sides.of_masks(of_training, preparation["keys"])
        if of_masks:
            raise sides.in_doubt(of_masks[0], remedy)
        return sides.of_labels(of_training, masks).get(str(target), [])
    stored = preparation["keys"].get(target, {})
    named, doubts = sides.named_pairs(masks)
    doubts += [*stored.get("unpaired", ()), *itertools.chain(*named)]
    if doubts:
        raise sides.in_doubt(doubts, remedy)
    return stored.get("pairs", [])


def _swapped(scores: np.ndarray, pairs: list[sides.Pair], regions: Any) -> np.ndarray:
    """With the channels for left and right in each other's place."""
    count = scores.shape[-1]
    classes = regions if regions and len(regions) == count else [[n] for n in range(count)]
    order = sides.mirrored_channels(classes, pairs)
    if order is None:
        raise UsageError(f"The pairs {pairs} don't suit the model's {count} channel(s).")
    return scores[..., order]


def _widths(preparation: Mapping[str, Any], keys: Sequence[str]) -> list[int]:
    if preparation["slices"]:
        around = 2 * preparation["slices"]["neighbours"] + 1
    else:
        around = 1
    stored = [preparation["keys"][key] for key in keys]
    return [key["channels"] * (around if key["kind"] == "image" else 1) for key in stored]


@dataclass(frozen=True)
class MemberOptions:
    """The arguments of `segment` that apply to each model."""

    x: FieldNames | None = None
    flip: bool | str = False
    size: Any = None
    overlap: Any = None
    batch_size: int = 1
    channels_first: bool | None = None
    key: str | None = None
    ignore_maps: bool = False
    first_output: bool = False
    pairs: Any = None

    @property
    def flips(self) -> list[int]:
        axes = "x" if self.flip is True else self.flip or ""
        if not (isinstance(axes, str) and set(axes.lower()) <= set("xyz")):
            raise UsageError(f"flip is True, or some of the axes 'xyz'; not {self.flip!r}.")
        return sorted(set(map("xyz".index, axes.lower())))


def members(model: Any, like: Any, options: MemberOptions) -> list[Member]:
    """One `Member` for each model. `model` and `like` are each one or a list, as in `segment`."""
    likes, given = ([*a] if isinstance(a, list | tuple) else [a] for a in (like, model))
    if model is None:
        if not all(isinstance(run, str | os.PathLike) for run in likes):
            raise UsageError("Give a model, or a run's folder as like=.")
        given = [Path(run, "model.keras") for run in likes]
    if not given or len(likes) not in (1, len(given)):
        raise UsageError(f"{len(given)} model(s) need one run or as many, not {len(likes)}.")
    preparations = [_preparation(like, options) for like in likes]
    return [_member(*pair, options) for pair in zip(given, itertools.cycle(preparations))]


def _preparation(like: Any, options: MemberOptions) -> dict[str, Any]:
    if not isinstance(like, Pipeline | str | os.PathLike):
        raise UsageError(f"like is a pipeline or a run's folder, not a {type(like).__name__}.")
    if isinstance(like, Pipeline):
        preparation = scan_preparation.of_pipeline(like)
    else:
        preparation = scan_preparation.of_run(like)
    if preparation["slices"] and preparation["slices"]["hook"]:
        raise UsageError(
            "The training pipeline has a hook, which can't be repeated here. Use tfpipe.predict "
            "and volumes.save_predictions."
        )
    if preparation["maps"] and not options.ignore_maps:
        raise UsageError(
            "The training pipeline has a transform() or map() of the model's input, which can't be "
            "repeated here. Make it a part of the model, and then pass ignore_maps=True "
            "(--ignore-maps)."
        )
    if options.size is None:
        return preparation
    if preparation["slices"]:
        raise UsageError("This model takes slices, so size (--patch) doesn't apply.")
    return preparation | {"size": list(triple("size", options.size, order="X, Y and Z"))}


def _member(model: Any, preparation: dict[str, Any], given: MemberOptions) -> Member:
    flips = given.flips
    overlap = given.overlap
    images = [key for key, stored in preparation["keys"].items() if stored["kind"] == "image"]
    fields = given.x or preparation["inputs"] or (images[0] if len(images) == 1 else None)
    inputs = as_list(fields)
    if not fields or not set(inputs) <= preparation["keys"].keys():
        raise UsageError(
            f"Say which of the keys {', '.join(preparation['keys'])} the model takes, "
            "with x= or --x" + (f"; {fields!r} isn't among them." if fields else ".")
        )
    slices = preparation["slices"]
    network = models.load(model, given.channels_first, given.first_output)
    first = AXES[slices["axis"]] if slices else 0
    turn = Reorientation((first, *(axis for axis in range(3) if axis != first)), (False,) * 3)
    own_axes = turn.order[1:] if slices else turn.order
    mirrors = [1 + own_axes.index(axis) for axis in flips if axis in own_axes]
    ways = [way for n in range(len(mirrors) + 1) for way in itertools.combinations(mirrors, n)]
    mirrors_x = 0 in flips and 0 in own_axes
    pairs = _pairs(preparation, inputs, given.pairs) if mirrors_x else []
    regions = preparation["keys"].get(_target(preparation, inputs), {}).get("regions")
    cuts = np.cumsum(_widths(preparation, inputs))[:-1]

    def once(batch: np.ndarray) -> np.ndarray:
        parts = {
            key: np.ascontiguousarray(
                part, "i4" if preparation["keys"][key]["kind"] == "mask" else "f4"
            )
            for key, part in zip(inputs, np.split(batch, cuts, axis=-1), strict=True)
        }
        return network.call(parts[fields] if isinstance(fields, str) else parts)

    def call(patches: Any) -> np.ndarray:
        batch = patches[:, 0] if slices else patches
        total = once(batch)
        for way in ways[1:]:
            scores = np.flip(once(np.flip(batch, way)), way)
            if pairs and 1 + own_axes.index(0) in way:
                scores = _swapped(scores, pairs, regions)
            total = np.add(total, scores, dtype=np.float32)
        if mirrors:
            total = total / len(ways)
        return total[:, None] if slices else total

    options = {"patch": (1, *preparation["size"]) if slices else tuple(preparation["size"])}
    if overlap is not None:
        along = [triple("overlap", overlap, 0, "X, Y and Z")[axis] for axis in turn.order]
        options["overlap"] = (0, *along[1:]) if slices else tuple(along)
    wrapped = models.Network(call)  # `step` has the identity of the model inside
    inference.probe(wrapped, (1, *options["patch"], sum(_widths(preparation, inputs))))
    step: dict[str, Any] = {
        "step": "segment",
        "preparation": preparation | {"inputs": inputs, "maps": 0},
        "flip": flips,
    }
    if pairs:
        step["preparation"]["pairs"] = pairs
    step |= {"overlap": options.get("overlap"), **network.description(given.key)}
    return Member(
        wrapped, preparation, inputs, turn, options | {"batch_size": given.batch_size}, step
    )
