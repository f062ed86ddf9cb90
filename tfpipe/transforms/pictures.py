"""Which of an example's fields are images and masks, and the steps that work on them."""

import abc
import enum
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfpipe.arguments import as_list, check_int
from tfpipe.core.blocks import load
from tfpipe.core.source import NESTING, Source, all_sources
from tfpipe.core.steps import Columns, Context, Draws, Example, NumberedStep, Operation, Room, Step
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging.geometry import AXES
from tfpipe.imaging.values import is_image_name, is_mask_name, unnamed_mask_message
from tfpipe.memory import recycled_empty
from tfpipe.transforms import amounts, opencv

Keys = str | Iterable[str] | None

_NAME_ROLES = "Name all images and masks, as in transform(..., images=[...], masks=[...])."
_MOST_CHANNELS_FIRST = 4  # a first axis this short holds channels, and no rows of pixels


class Role(enum.Enum):
    IMAGE = enum.auto()
    MASK = enum.auto()
    UNCLEAR = enum.auto()


class Plane(NamedTuple):
    """The names of a picture's axes, and for scans the value that lies beyond them."""

    axes: str
    pad_value: float | None


@dataclass(frozen=True)
class Pictures:
    """The fields that a step works on."""

    images: list[str]
    masks: list[str]

    @property
    def names(self) -> list[str]:
        return [*self.images, *self.masks]


def find_pictures(context: Context, keys: Keys, step: str, with_masks: bool) -> Pictures:
    """The fields named by `keys`, or else all images, and `with_masks` all masks too."""
    roles = _roles(context)
    if keys is None:
        for name in roles:
            if roles[name] is Role.UNCLEAR:
                raise UsageError(_unclear_message(context, name, step))
        names = [name for name in roles if with_masks or roles[name] is Role.IMAGE]
    else:
        names = _flat_names(context.example, "keys", keys)
    if not names:
        fields = ", ".join(map(_title, context.example))
        raise UsageError(f"{step} found no image among the fields {fields}. {_NAME_ROLES}")

    pictures = Pictures([], [])
    for name in names:
        _check_picture(context, name, step)
        role = roles.get(name, Role.UNCLEAR)
        if role is Role.UNCLEAR and with_masks:
            raise UsageError(_unclear_message(context, name, step))
        if role is Role.MASK and not with_masks:
            raise UsageError(f"{step} would change the labels of the mask {_title(name)}.")
        (pictures.masks if role is Role.MASK else pictures.images).append(name)
    return pictures


def _roles(context: Context) -> dict[str, Role]:
    """What the user has said, or else the builder, or else the fields' names and types."""
    example = context.example
    of_builder = context.source.masks()
    named = dict.fromkeys(_flat_names(example, "images", context.images), Role.IMAGE)
    for name in _flat_names(example, "masks", context.masks):
        if named.setdefault(name, Role.MASK) is Role.IMAGE:
            raise UsageError(f"{_title(name)} is named in both images and masks.")
    if context.images is not None and context.masks is not None:
        return named

    roles = {}
    for name, value in example.items():
        word = name.rpartition(NESTING)[2]
        if name in named or not _is_picture(value):
            continue
        if name in of_builder:
            roles[name] = {True: Role.MASK, False: Role.IMAGE, None: Role.UNCLEAR}[of_builder[name]]
        elif is_mask_name(word) or value.dtype == bool:
            roles[name] = Role.MASK
        elif is_image_name(word):
            roles[name] = Role.IMAGE
        else:
            roles[name] = Role.UNCLEAR
    unclear = [name for name in roles if roles[name] is Role.UNCLEAR and name not in of_builder]
    if len(unclear) == 1 and Role.IMAGE not in [*roles.values(), *named.values()]:
        roles[unclear.pop()] = Role.IMAGE
    for name in unclear:  # as the `y` of (image, mask)
        if example[name].dtype.kind in "iu" and example[name].dtype.itemsize >= 4:
            roles[name] = Role.MASK

    # A list of the user's is complete, so the others of that kind stay as they are.
    complete = {Role.IMAGE: context.images, Role.MASK: context.masks}
    return named | {name: role for name, role in roles.items() if complete.get(role) is None}


def _is_picture(value: Any) -> bool:
    """Not a single number, a vector, or a column of numbers."""
    shape = getattr(value, "shape", ())
    if len(shape) < 2 or value.dtype.kind not in "biuf":
        return False
    return len(shape) > 2 or 1 not in shape


def _flat_names(example: Example, option: str, names: Keys) -> list[str]:
    """A field inside a dict is named as in `scan.image`."""
    flat = {name.replace(NESTING, "."): name for name in example}
    for name in as_list(names):
        if name not in flat:
            raise UsageError(f"{option} names {name!r}, but the fields are {', '.join(flat)}.")
    return [flat[name] for name in dict.fromkeys(as_list(names))]


def _title(name: str) -> str:
    return repr(name.replace(NESTING, "."))


def _unclear_message(context: Context, name: str, step: str) -> str:
    if name in context.source.masks():
        return unnamed_mask_message(name)
    return (
        f"{step} can't tell whether {_title(name)}, of the shape {context.example[name].shape}, is "
        f"an image, a mask, or something that stays as it is. {_NAME_ROLES}"
    )


def _check_picture(context: Context, name: str, step: str) -> None:
    value = context.example[name]
    shape: tuple[int, ...] = getattr(value, "shape", ())
    if len(shape) not in (2, 3) or value.dtype.kind not in "biuf":
        raise UsageError(
            f"{step} works on numbers of the shape (height, width) or (height, width, channels), "
            f"and {_title(name)} has the shape {shape}."
        )
    fields = context.source.fields
    if (name in fields and fields[name].fill is not None) or f"{name}_length" in fields:
        raise UsageError(
            f"{step} would take the padding of {_title(name)} for pixels. Leave the padding out: "
            "examples may differ in size before the steps."
        )
    is_named = name.replace(NESTING, ".") in [*(context.images or ()), *(context.masks or ())]
    channels_first = len(shape) == 3 and shape[0] <= _MOST_CHANNELS_FIRST < min(shape[1:])
    if channels_first and not is_named and name not in context.source.masks():
        raise UsageError(
            f"{step} takes channels last, and {_title(name)} has the shape {shape}. Move them with "
            "a step before it. If that is its height, name it in transform(images=) or masks=."
        )


def plane_of(source: Source, step: str) -> Plane:
    planes = {_own_plane(part) for part in all_sources(source) if not part.sources}
    if len(planes) > 1:
        raise UsageError(
            f"The parts' pictures differ in their axes or pad_value. Give {step} to each part, "
            "before they are joined."
        )
    return planes.pop()


def _own_plane(source: Source) -> Plane:
    if not source.preparation:
        return Plane("yx", None)
    slices = source.preparation["slices"]
    across = "xyz"[AXES[slices["axis"]]] if slices else ""
    return Plane("xyz".replace(across, ""), source.preparation["pad_value"])


def with_channels(picture: np.ndarray) -> np.ndarray:
    return picture if picture.ndim == 3 else picture[..., None]


def room_for(room: Room, name: str, pictures: Any, sizes: np.ndarray | None = None) -> Any:
    """Where a column's results go, which have the pictures' own sizes or `sizes`.

    That is the batch if they fit it, or else a new array, or a list if they differ in shape.
    """
    if isinstance(pictures, np.ndarray) and (sizes is None or (sizes == sizes[0]).all()):
        size = pictures.shape[1:3] if sizes is None else sizes[0].tolist()
        kinds = [((*size, *pictures.shape[3:]), pictures.dtype)]
    else:
        all_sizes = [p.shape[:2] for p in pictures] if sizes is None else sizes.tolist()
        pairs = zip(all_sizes, pictures, strict=True)
        kinds = [((*size, *picture.shape[2:]), picture.dtype) for size, picture in pairs]
    if len(set(kinds)) > 1:
        return [np.empty(shape, dtype) for shape, dtype in kinds]
    shape, dtype = kinds[0]
    rows = room.get(name)
    if rows is None or (rows.shape[1:], rows.dtype) != (shape, dtype):
        return recycled_empty((len(pictures), *shape), dtype)
    is_in_room = isinstance(pictures, np.ndarray) and pictures.ctypes.data == rows.ctypes.data
    return pictures if is_in_room and pictures.shape == rows.shape else rows


class PictureStep(Step):
    """A step of tfpipe's own. Its attributes are its settings."""

    def __init__(self, p: float, keys: Keys) -> None:
        self.p = amounts.number("p", p, 0, 1)
        self.keys = None if keys is None else as_list(keys)
        if self.keys is not None and not all(isinstance(key, str) for key in self.keys):
            raise UsageError(f"keys takes the names of fields, not {keys!r:.100}.")

    @property
    def name(self) -> str:
        return type(self).__name__

    def settings(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        listed = {k: list(v) if isinstance(v, tuple) else v for k, v in given.items()}
        return {"step": self.name, **listed}

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in self.settings().items() if name != "step")
        return f"{self.name}({', '.join(given)})"

    def chances(self, draws: Draws, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Whether the step applies to each example, and `count` uniform numbers for each."""
        uniform = draws.uniform(1 + count)
        return uniform[0] < self.p, uniform[1:]


class MovingStep(PictureStep):
    """A step that moves the pixels of images and masks alike."""

    def __init__(
        self, p: float, keys: Keys, fill: float | None = None, mask_fill: int | None = None
    ) -> None:
        super().__init__(p, keys)
        self.fill = None if fill is None else amounts.number("fill", fill)
        self.mask_fill = None
        if mask_fill is not None:
            check_int("mask_fill", mask_fill, -(2**31))
            self.mask_fill = int(mask_fill)


class PictureOperation(Operation):
    names: list[str]

    def __init__(self, steps: Sequence[NumberedStep], context: Context, with_masks: bool) -> None:
        super().__init__(steps)
        first = steps[0].step
        self.pictures = find_pictures(context, first.keys, first.name, with_masks)
        self.names = self.pictures.names

    def running(self) -> AbstractContextManager[None]:
        return opencv.without_own_threads()

    def sizes(self, pictures: Any) -> np.ndarray:
        """The height and the width of each picture in a column."""

        def size(row: int) -> tuple[int, ...]:
            shape = getattr(pictures[row], "shape", ())
            if len(shape) not in (2, 3) or 0 in shape:
                raise DataError(f"it takes a picture with pixels, and not the shape {shape}.")
            return shape[:2]

        if isinstance(pictures, np.ndarray):
            return np.tile(self.for_each([0], size), (len(pictures), 1))
        return np.array(self.for_each(range(len(pictures)), size))


class ImageOperation(PictureOperation):
    """Changes the values of each image by itself."""

    def __init__(self, steps: Sequence[NumberedStep], context: Context) -> None:
        super().__init__(steps, context, with_masks=False)

    @abc.abstractmethod
    def draw(self, row_bits: np.ndarray, sizes: np.ndarray) -> Sequence[Any]:
        """What `change` is to do with each example, or None for nothing."""

    @abc.abstractmethod
    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        """`out` may be `image` itself. `place` tells the example's images apart."""

    def run(self, columns: Columns, row_bits: np.ndarray, room: Room) -> Columns:
        sizes = [self.sizes(columns[name]) for name in self.names]
        drawn = self.draw(row_bits, sizes[0])
        changed = dict(columns)
        for place, name in enumerate(self.names):
            changed[name] = room_for(room, name, columns[name])
            self._change_column(changed[name], columns[name], drawn, place)
        return changed

    def _change_column(self, outs: Any, images: Any, drawn: Sequence[Any], place: int) -> None:
        def change(row: int) -> None:
            if drawn[row] is not None:
                self.change(outs[row], load(images[row]), drawn[row], place)
            elif outs is not images:
                outs[row][...] = load(images[row])

        self.for_each(range(len(drawn)), change)


class ImageStep(PictureStep):
    """A step that changes the values of images, and leaves masks alone."""

    @abc.abstractmethod
    def draw(self, draws: Draws, sizes: np.ndarray) -> list[Any]:
        """Each example's amounts, or None where it doesn't apply."""
