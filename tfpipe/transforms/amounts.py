"""Checks the amounts that users give to steps, and draws from them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from tfpipe.arguments import check_int, is_list
from tfpipe.errors import UsageError

T = TypeVar("T")
Amount = float | Sequence[float]  # one number, or a range
PerAxis = Amount | Mapping[str, Amount]
Range = tuple[float, float]
Size = int | Sequence[int]

MOST_SIDE = 2**15 - 2  # a pixel's number must fit into 32 bits
_BOX_TRIES = 10


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and least <= value <= most):
        raise UsageError(f"{name} must be a number{_limits(least, most)}, not {value!r:.100}.")
    return float(value)


def pair(name: str, value: Any, least: float, most: float = math.inf) -> Range:
    """A range that is given as `(lowest, highest)`."""
    if not (is_list(value) and len(value) == 2):
        raise UsageError(f"{name} must be a pair of (lowest, highest), not {value!r:.100}.")
    low, high = (number(f"Each end of {name}", end, least, most) for end in value)
    if low > high:
        raise UsageError(f"{name} is (lowest, highest), so swap the numbers in {value!r}.")
    return low, high


def either_way(name: str, value: Any, most: float) -> Range:
    if is_list(value):
        return pair(name, value, -most, most)
    reach = number(name, value, 0, most)
    return 0 - reach, reach


def factors(name: str, value: Any, least: float) -> Range:
    """One number is the share by which the factor may differ from 1."""
    if is_list(value):
        return pair(name, value, least)
    share = number(f"{name}, as a share and not a pair of factors,", value, 0, 1 - least)
    return 1 - share, 1 + share


def up_to(name: str, value: Any, most: float) -> Range:
    if is_list(value):
        return pair(name, value, 0, most)
    return 0.0, number(name, value, 0, most)


def per_axis(name: str, value: Any, checked: Callable[[str, Any], T]) -> T | dict[str, T]:
    """One amount for all axes, or a dict with some axes' own. Three amounts are for x, y and z."""
    if not isinstance(value, Mapping) and is_list(value) and len(value) == 3:
        value = dict(zip("xyz", value, strict=True))
    if not isinstance(value, Mapping):
        return checked(name, value)
    if not value.keys() <= set("xyz"):
        raise UsageError(f"{name} takes the axes 'x', 'y' and 'z', not {value!r:.100}.")
    return {axis: checked(f"{name} for {axis}", value[axis]) for axis in sorted(value)}


def for_axes(name: str, amount: T | dict[str, T], axes: str, none: T) -> list[T]:
    """`per_axis`'s result for each of `axes`. `none` is the amount that changes nothing."""
    if not isinstance(amount, dict):
        return [amount] * len(axes)
    for axis in amount:
        if axis not in axes and amount[axis] != none:
            raise UsageError(f"For these pictures, {name} takes {', '.join(axes)}; not {axis}.")
    return [amount.get(axis, none) for axis in axes]


def sides(size: Any, name: str = "size") -> int | tuple[int, ...]:
    """One side for all axes, or each axis's."""
    if is_list(size) and len(size) not in (2, 3):
        raise UsageError(f"{name} is one number, or one for each axis; not {size!r:.100}.")
    for side in size if is_list(size) else [size]:
        check_int(name, side)
        number(name, side, 1, MOST_SIDE)
    return tuple(map(int, size)) if is_list(size) else int(size)


def height_and_width(size: Any) -> list[int]:
    return sides_like(sides(size), np.empty((1, 2)))[0].tolist()


def sides_like(size: int | tuple[int, ...], sizes: np.ndarray, name: str = "size") -> np.ndarray:
    """The result of `sides`, for each of those pictures."""
    if np.size(size) not in (1, sizes.shape[1]):
        raise UsageError(f"These pictures have {sizes.shape[1]} sides, and {name} is {size}.")
    return np.broadcast_to(size, sizes.shape)


def check_fill(name: str, dtype: np.dtype, fill: float | None) -> None:
    if fill is None or dtype.kind == "f":
        return
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= fill <= high:
        raise UsageError(f"{name!r} is {dtype}, which can't hold the fill {fill:g}.")


def _limits(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least:g} to {most:g}"
    if least > -math.inf:
        return f" of at least {least:g}"
    return ""


def where(wanted: np.ndarray, values: Iterable[T]) -> list[T | None]:
    """Each example's value, or None where it isn't wanted."""
    pairs = zip(wanted.tolist(), values, strict=True)
    return [value if is_wanted else None for is_wanted, value in pairs]


def between(limits: Range, uniform: np.ndarray) -> np.ndarray:
    low, high = limits
    return low + (high - low) * uniform


def log_between(limits: Range, uniform: np.ndarray) -> np.ndarray:
    low, high = limits
    return np.exp(between((math.log(low), math.log(high)), uniform))


def box_draws(sizes: np.ndarray) -> int:
    """How many numbers `box_sides` and `box_corners` take."""
    return 2 * _BOX_TRIES + sizes.shape[1]


def box_sides(
    sizes: np.ndarray, area: Range, aspect: Range, uniform: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A box's sides for each picture, and whether any of ten tries has fitted into it.

    `area` is a share of the picture's, and `aspect` is the second side over the first. In a volume,
    whose sides may differ tenfold, `aspect` multiplies the volume's own proportion.
    """
    shares = between(area, uniform[:_BOX_TRIES])
    aspects = log_between(aspect, uniform[_BOX_TRIES : 2 * _BOX_TRIES])
    if sizes.shape[1] == 2:
        areas = sizes.prod(axis=1) * shares
        tries = np.rint(np.sqrt(np.stack([areas / aspects, areas * aspects], axis=-1)))
    else:
        tries = np.rint(sizes * np.cbrt(shares)[..., None] * aspects[..., None] ** [-0.5, 0.5, 0])
    fits = ((tries >= 1) & (tries <= sizes)).all(axis=-1)
    first = tries[fits.argmax(axis=0), np.arange(len(sizes))]
    return first.astype(np.int64), fits.any(axis=0)


def box_corners(sizes: np.ndarray, box: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Puts each box anywhere in its picture. It takes the draws that `box_sides` leaves."""
    return ((sizes - box + 1) * uniform[2 * _BOX_TRIES :].T).astype(np.int64)
