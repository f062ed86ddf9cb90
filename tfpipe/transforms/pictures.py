"""Which of an example's fields are images and masks, and the steps that work on them."""

import abc
import copy
import enum
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfpipe.arguments import as_list, check_int
from tfpipe.core.blocks import load
from tfpipe.core.source import NESTING, Source, innermost_sources
from tfpipe.core.steps import (
    SPACING,
    Columns,
    Context,
    Draws,
    Example,
    NumberedStep,
    Operation,
    Room,
    Step,
)
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging.geometry import AXES
from tfpipe.imaging.values import is_image_name, is_mask_name, unnamed_mask_message
from tfpipe.memory import recycled_empty
from tfpipe.transforms import amounts, opencv

Keys = str | Iterable[str] | None
S = TypeVar("S", bound="PictureStep")

_NAME_ROLES = "Name all images and masks, as in transform(..., images=[...], masks=[...])."
_MOST_CHANNELS_FIRST = 4  # a first axis this short holds channels, and no rows of pixels


class Role(enum.Enum):
    IMAGE = enum.auto()
    MASK = enum.auto()
    UNCLEAR = enum.auto()


class Space(NamedTuple):
    """The names of a picture's axes, and for scans the value that lies beyond them."""

    axes: str
    pad_value: float | None


class Frame(NamedTuple):
    """The pictures of some examples, as a step finds them.

    Attributes:
        axes: The name of each axis. Only steps that move pixels get them.
        spacings: The sides of each example's pixels, for scans.
        swaps_sides: Whether a `Flip` among the steps swaps labels for left and right.
    """

    sizes: np.ndarray
    axes: str = ""
    spacings: np.ndarray | None = None
    swaps_sides: bool = False

    @property
    def pixel_sides(self) -> np.ndarray:
        """In millimetres, or else 1."""
        return np.ones(self.sizes.shape) if self.spacings is None else self.spacings

    def in_pixels(self, linear: np.ndarray) -> np.ndarray:
        """Turns linear maps of millimetres into those of pixels, which need not be square."""
        if self.spacings is None:
            return linear
        return linear * (self.spacings[:, None, :] / self.spacings[:, :, None])


@dataclass(frozen=True)
class Pictures:
    """The fields that a step works on.

    Attributes:
        rank: Their spatial axes, 2 or 3. Any further ones hold channels.
        space: None where the source tells it.
    """

    images: list[str]
    masks: list[str]
    rank: int
    space: Space | None = None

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

    pictures = Pictures([], [], _rank(context, names))
    for name in names:
        _check_picture(context, name, step, pictures.rank)
        role = roles.get(name, Role.UNCLEAR)
        if role is Role.UNCLEAR and with_masks:
            raise UsageError(_unclear_message(context, name, step))
        if role is Role.MASK and not with_masks:
            raise UsageError(f"{step} would change the labels of the mask {_title(name)}.")
        (pictures.masks if role is Role.MASK else pictures.images).append(name)
    return pictures


def _rank(context: Context, names: Sequence[str]) -> int:
    """What the builder of scans says. Elsewhere, a field with four axes is a volume."""
    for part in innermost_sources(context.source):
        if part.preparation:
            return 2 if part.preparation["slices"] else 3
    has_volume = any(len(getattr(context.example[name], "shape", ())) == 4 for name in names)
    return 3 if has_volume else 2


def prepared_as(source: Source, name: str, entry: str) -> list[Any]:
    """That entry of a scan's key in the `preparation`, for each part of a join."""
    keys = [(part.preparation or {}).get("keys", {}) for part in innermost_sources(source)]
    return [of_part.get(name, {}).get(entry) for of_part in keys]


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


def _check_picture(context: Context, name: str, step: str, rank: int) -> None:
    value = context.example[name]
    shape: tuple[int, ...] = getattr(value, "shape", ())
    if not rank <= len(shape) <= 4 or value.dtype.kind not in "biuf":
        sides = "height, width" if rank == 2 else "X, Y, Z"
        raise UsageError(
            f"{step} works on numbers of the shape ({sides}) or ({sides}, channels), and "
            f"{_title(name)} has the shape {shape}."
        )
    fields = context.source.fields
    if (name in fields and fields[name].fill is not None) or f"{name}_length" in fields:
        raise UsageError(
            f"{step} would take the padding of {_title(name)} for pixels. Leave the padding out: "
            "examples may differ in size before the steps."
        )
    is_named = name.replace(NESTING, ".") in [*(context.images or ()), *(context.masks or ())]
    channels_first = len(shape) == rank + 1 and shape[0] <= _MOST_CHANNELS_FIRST < min(shape[1:])
    if channels_first and not is_named and name not in context.source.masks():
        raise UsageError(
            f"{step} takes channels last, and {_title(name)} has the shape {shape}. Move them with "
            "a step before it. If that is its height, name it in transform(images=) or masks=."
        )


def space_of(source: Source, step: str, rank: int) -> Space:
    spaces = {_own_space(part, rank) for part in innermost_sources(source)}
    if len(spaces) > 1:
        raise UsageError(
            f"The parts' pictures differ in their axes or pad_value. Give {step} to each part, "
            "before they are joined."
        )
    return spaces.pop()


def _own_space(source: Source, rank: int) -> Space:
    if not source.preparation:
        return Space("yx" if rank == 2 else "xyz", None)
    slices = source.preparation["slices"]
    across = "xyz"[AXES[slices["axis"]]] if slices else ""
    return Space("xyz".replace(across, ""), source.preparation["pad_value"])


def with_channels(picture: np.ndarray, rank: int = 2) -> np.ndarray:
    """With exactly one axis after the `rank` spatial ones."""
    if picture.ndim == rank + 1:
        return picture
    if picture.ndim == rank:
        return picture[..., None]
    return picture.reshape(*picture.shape[:rank], -1)


def room_for(room: Room, name: str, pictures: Any, sizes: np.ndarray | None = None) -> Any:
    """Where a column's results go, which have the pictures' own sizes or `sizes`.

    That is the batch if they fit it, or else a new array, or a list if they differ in shape.
    """
    is_stack = isinstance(pictures, np.ndarray)
    if sizes is None:
        kinds = [(picture.shape, picture.dtype) for picture in pictures[: 1 if is_stack else None]]
    else:
        are_alike = is_stack and (sizes == sizes[0]).all()
        pairs = zip(sizes[: 1 if are_alike else None].tolist(), pictures, strict=False)
        kinds = [((*size, *picture.shape[len(size) :]), picture.dtype) for size, picture in pairs]
    if len(set(kinds)) > 1:
        return [np.empty(shape, dtype) for shape, dtype in kinds]
    shape, dtype = kinds[0]
    rows = room.get(name)
    if rows is None or (rows.shape[1:], rows.dtype) != (shape, dtype):
        return recycled_empty((len(pictures), *shape), dtype)
    is_in_room = is_stack and pictures.ctypes.data == rows.ctypes.data
    return pictures if is_in_room and pictures.shape == rows.shape else rows


class PictureStep(Step):
    """A step of tfpipe's own. Its attributes are its settings."""

    pictures: Pictures | None = None  # set by a preset, in place of a search among the fields
    uses_spacing = False

    def __init__(self, p: float, keys: Keys) -> None:
        self.p = amounts.number("p", p, 0, 1)
        self.keys = None if keys is None else as_list(keys)
        if self.keys is not None and not all(isinstance(key, str) for key in self.keys):
            raise UsageError(f"keys takes the names of fields, not {keys!r:.100}.")

    @property
    def name(self) -> str:
        return type(self).__name__

    def on(self: S, pictures: Pictures) -> S:
        """The same step, for those fields."""
        step = copy.copy(self)
        step.pictures = pictures
        step.keys = pictures.names
        return step

    def has_fields_of(self, other: Step) -> bool:
        return isinstance(other, PictureStep) and (
            (self.keys, self.pictures) == (other.keys, other.pictures)
        )

    def settings(self) -> dict[str, Any]:
        given = {k: v for k, v in vars(self).items() if v is not None and k != "pictures"}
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
        self.pictures = first.pictures or find_pictures(context, first.keys, first.name, with_masks)
        self.names = self.pictures.names
        self.uses_spacing = any(step.uses_spacing for _, step in steps)

    def running(self) -> AbstractContextManager[None]:
        return opencv.without_own_threads()

    def sizes(self, pictures: Any) -> np.ndarray:
        """The sides of each picture in a column."""
        rank = self.pictures.rank

        def size(row: int) -> tuple[int, ...]:
            shape = getattr(pictures[row], "shape", ())
            if not rank <= len(shape) <= 4 or 0 in shape:
                raise DataError(f"it takes a picture with pixels, and not the shape {shape}.")
            return shape[:rank]

        if isinstance(pictures, np.ndarray):
            return np.tile(self.for_each([0], size), (len(pictures), 1))
        return np.array(self.for_each(range(len(pictures)), size))


class ImageOperation(PictureOperation):
    """Changes the values of each image by itself."""

    def __init__(self, steps: Sequence[NumberedStep], context: Context) -> None:
        super().__init__(steps, context, with_masks=False)

    def draw(self, row_bits: np.ndarray, frame: Frame) -> list[Any]:
        """For each example: what each step has drawn, or None if none of them applies."""
        of_steps = [step.draw(Draws(row_bits, number), frame) for number, step in self.steps]
        of_examples = zip(*of_steps, strict=True)
        return [None if all(d is None for d in drawn) else drawn for drawn in of_examples]

    @abc.abstractmethod
    def change(self, out: np.ndarray, image: np.ndarray, drawn: Any, place: int) -> None:
        """`out` may be `image` itself. `place` tells the example's images apart.

        Both have their channels last, so four axes are a volume's.
        """

    def run(self, columns: Columns, row_bits: np.ndarray, room: Room) -> Columns:
        sizes = [self.sizes(columns[name]) for name in self.names]
        drawn = self.draw(row_bits, Frame(sizes[0], spacings=columns.get(SPACING)))
        changed = dict(columns)
        for place, name in enumerate(self.names):
            changed[name] = room_for(room, name, columns[name])
            self._change_column(changed[name], columns[name], drawn, place)
        return changed

    def _change_column(self, outs: Any, images: Any, drawn: Sequence[Any], place: int) -> None:
        rank = self.pictures.rank

        def change(row: int) -> None:
            if drawn[row] is not None:
                image = with_channels(load(images[row]), rank)
                self.change(with_channels(outs[row], rank), image, drawn[row], place)
            elif outs is not images:
                outs[row][...] = load(images[row])

        self.for_each(range(len(drawn)), change)


class ImageStep(PictureStep):
    """A step that changes the values of images, and leaves masks alone."""

    is_intensity = True

    @abc.abstractmethod
    def draw(self, draws: Draws, frame: Frame) -> list[Any]:
        """Each example's amounts, or None where it doesn't apply."""
