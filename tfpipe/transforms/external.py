"""Other libraries' transforms as steps. tfpipe imports a library only if the user has."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.arguments import as_list, check_choice
from tfpipe.core import items
from tfpipe.core.blocks import Arrays
from tfpipe.core.functions import LIBRARIES, FunctionOperation, library_of, name_of
from tfpipe.core.source import NESTING
from tfpipe.core.steps import Context, NumberedStep, Operation, Step
from tfpipe.errors import DataError, UsageError
from tfpipe.transforms.pictures import Keys, find_pictures, with_channels


class External(Step):
    """Makes a step of a transform from Albumentations, torchvision, MONAI or TorchIO.

    The transform gets the example's images and masks, or the fields in `keys`, in its library's
    own form. They come back with their channels last. Its generators and the global ones are seeded
    for each example, so it runs while your loop waits, or in `transform(workers=N)` processes.

    `library` is "albumentations", "torchvision", "monai" or "torchio". Give it for a function of
    your own that takes what that library's transforms take. It raises `UsageError` if the library
    isn't known, or can't move the fields alike.
    """

    reads_values = True

    def __init__(self, transform: Any, *, keys: Keys = None, library: str | None = None) -> None:
        self.transform = transform
        self.keys = None if keys is None else as_list(keys)
        if isinstance(transform, type) or not callable(transform):
            raise UsageError(f"External takes a transform, as in Compose(...); not {transform!r}.")
        known = library or library_of(transform)
        if known is None:
            raise UsageError(
                f"{name_of(transform)} is of none of {', '.join(LIBRARIES)}. Give External its "
                "library=, or call it in a function of (example, rng)."
            )
        check_choice("library", known, LIBRARIES)
        self.library = known

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"step": f"{self.library}.{name_of(self.transform)}"}
        if self.keys is not None:
            settings["keys"] = self.keys
        return settings

    def operation(self, steps: Sequence[NumberedStep], context: Context) -> Operation:
        pictures = find_pictures(context, self.keys, "External", with_masks=True)
        call = _Call(self.transform, self.library, pictures.images, pictures.masks, pictures.rank)
        if pictures.rank == 3 and self.library not in ("monai", "torchio"):
            raise UsageError(f"For volumes, External takes MONAI or TorchIO, not {self.library}.")
        operation = FunctionOperation(steps, context, call, seeds_generators=True)
        operation.moves = True
        return operation


@dataclass(frozen=True)
class _Call:
    """A function of `(example, rng)` that hands the pictures to a library's transform.

    Here and in `_CALLS`, pictures have the shape (height, width, channels), or are volumes.
    """

    transform: Any
    library: str
    images: list[str]
    masks: list[str]
    rank: int

    def __call__(self, example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        fields = dict(items.leaves(example))
        names = [*self.images, *self.masks]
        pictures = {name: with_channels(fields[name], self.rank) for name in names}
        changed = _CALLS[self.library](self, pictures)
        for name in pictures:
            picture = with_channels(changed[name], self.rank)
            if name in self.masks:
                picture = _as_labels(name, picture, fields[name].dtype)
            had_no_channels = fields[name].ndim == self.rank and picture.shape[-1] == 1
            fields[name] = picture[..., 0] if had_no_channels else picture
        return fields

    def only_one(self, pictures: Arrays, remedy: str) -> str:
        """The field for a transform that would draw anew for each."""
        if len(pictures) > 1:
            raise UsageError(
                f"{name_of(self.transform)} takes one picture, so {' and '.join(pictures)} "
                f"wouldn't move alike. {remedy} If it moves nothing, give External the keys=."
            )
        return next(iter(pictures))


def _as_labels(name: str, mask: np.ndarray, dtype: np.dtype) -> np.ndarray:
    labels = mask.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(labels, mask):
        raise DataError(f"it has blended the labels of {name!r}. Move masks by nearest neighbour.")
    return labels


def _albumentations(call: _Call, pictures: Arrays) -> Arrays:
    if not call.images:
        raise UsageError("Albumentations needs an image. Name it in transform(images=).")
    first, *others = call.images
    further = getattr(call.transform, "additional_targets", {})
    unknown = [name for name in others if name not in further]
    if unknown:
        raise UsageError(
            f"Albumentations would leave {unknown[0]!r} as it is. Give its Compose "
            f"additional_targets={{{unknown[0]!r}: 'image'}}, or give External the keys=."
        )
    given: dict[str, Any] = {"image": pictures[first]} | {name: pictures[name] for name in others}
    # It moves few types, but any number of masks.
    masks = {name: _as_int32(pictures[name]) for name in call.masks}
    if masks:
        given["mask"] = np.concatenate(list(masks.values()), axis=2)
    result = call.transform(**given)
    if hasattr(result["image"], "detach"):
        raise UsageError("Leave out ToTensorV2: batches are NumPy arrays, with channels last.")
    changed = {first: result["image"]} | {name: result[name] for name in others}
    if masks:
        ends = np.cumsum([mask.shape[2] for mask in masks.values()])
        parts = np.split(with_channels(result["mask"]), ends[:-1], axis=2)
        changed.update(zip(masks, parts, strict=True))
    return changed


def _as_int32(mask: np.ndarray) -> np.ndarray:
    if mask.dtype.kind == "f" or mask.dtype == np.uint8:
        return mask
    narrow = mask.astype(np.int32)
    if not np.array_equal(narrow, mask):
        raise DataError("a mask has labels that don't fit into int32.")
    return narrow


def _torchvision(call: _Call, pictures: Arrays) -> Arrays:
    import torch

    tensors = {name: torch.from_numpy(_channels_first(pictures[name])) for name in pictures}
    packages = [kind.__module__ for kind in type(call.transform).__mro__]
    is_first_version = library_of(call.transform) and not any(".v2." in p for p in packages)
    if is_first_version:
        name = call.only_one(pictures, "Use torchvision.transforms.v2.")
        if call.masks:
            raise UsageError("It would blend the mask's labels. Use torchvision.transforms.v2.")
        if _starts_from_pillow(call.transform):
            tensors[name] = sys.modules["torchvision.transforms"].ToPILImage()(tensors[name])
        return {name: _channels_last(call.transform(tensors[name]))}
    from torchvision import tv_tensors

    given = {name: tv_tensors.Image(tensors[name]) for name in call.images}
    given |= {name: tv_tensors.Mask(tensors[name]) for name in call.masks}
    result = call.transform(given)
    return {name: _channels_last(result[name]) for name in pictures}


def _starts_from_pillow(transform: Any) -> bool:
    """Whether its first conversion is from an image of Pillow's to a tensor."""
    names = (type(part).__name__ for part in getattr(transform, "transforms", [transform]))
    conversions = (name for name in names if name in ("ToTensor", "PILToTensor", "ToPILImage"))
    return next(conversions, "ToPILImage") != "ToPILImage"


def _monai(call: _Call, pictures: Arrays) -> Arrays:
    pictures = _with_float_images(call, pictures)
    given = {name.replace(NESTING, "."): _channels_first(pictures[name]) for name in pictures}
    if _takes_dicts(call.transform):
        result = call.transform(given)
        if not isinstance(result, Mapping):
            raise UsageError("A step gives one example. Let the transform draw a single sample.")
        return {name: _channels_last(result[name.replace(NESTING, ".")]) for name in pictures}
    name = call.only_one(pictures, "Use MONAI's transforms for dicts, whose names end in d.")
    return {name: _channels_last(call.transform(*given.values()))}


def _takes_dicts(transform: Any) -> bool:
    if library_of(transform) is None:
        return True
    if isinstance(transform, sys.modules["monai.transforms"].MapTransform):
        return True
    return any(map(_takes_dicts, filter(library_of, getattr(transform, "transforms", ()))))


def _torchio(call: _Call, pictures: Arrays) -> Arrays:
    """A 2D picture is a volume that is one voxel thick."""
    import torchio

    scans = {}
    for name, picture in _with_float_images(call, pictures).items():
        kind = torchio.LabelMap if name in call.masks else torchio.ScalarImage
        scans[name] = kind(
            tensor=_channels_first(picture if call.rank == 3 else picture[:, :, None])
        )
    result = call.transform(torchio.Subject(scans))
    if call.rank == 3:
        return {name: _channels_last(result[name].data) for name in pictures}
    if result.spatial_shape[2] != 1:
        raise UsageError(f"The pictures are 2D, but it made a volume of {result.spatial_shape}.")
    return {name: _channels_last(result[name].data[..., 0]) for name in pictures}


def _with_float_images(call: _Call, pictures: Arrays) -> Arrays:
    """Or only the examples that a transform happens to change would become float32."""
    return pictures | {name: pictures[name].astype(np.float32) for name in call.images}


def _channels_first(picture: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(picture, -1, 0))


def _channels_last(result: Any) -> np.ndarray:
    if hasattr(result, "getpixel"):  # Pillow's
        return np.asarray(result)
    array = items.as_array(result)
    return np.moveaxis(array, 0, -1) if array.ndim > 2 else array


_CALLS: dict[str, Callable[[_Call, Arrays], Arrays]] = {
    "albumentations": _albumentations,
    "torchvision": _torchvision,
    "monai": _monai,
    "torchio": _torchio,
}
