"""The names and amounts of `--augment`, as transforms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfpipe import transforms
from tfpipe.arguments import as_list
from tfpipe.core.steps import Draws
from tfpipe.errors import UsageError

# Each augmentation's default and largest amount.
_AMOUNTS = {
    "flip": (1.0, 1.0),
    "crop": (0.125, 0.9),
    "rotation": (10.0, 180.0),
    "brightness": (0.1, 1.0),
    "contrast": (0.2, 1.0),
    "randaugment": (6.0, 10.0),
}
_ALL = ("flip", "crop", "rotation", "brightness", "contrast")  # stored runs hold this list

Augment = str | Sequence[str] | Mapping[str, float]


def amounts(given: Augment) -> dict[str, float]:
    """Each chosen augmentation's amount, from words such as `crop`, `rotation=15` or `all`."""
    listed = [f"{k}={v}" for k, v in given.items()] if isinstance(given, Mapping) else given
    chosen: dict[str, float] = {}
    for word in ",".join(as_list(listed)).casefold().replace(" ", "").split(","):
        name, _, amount = word.partition("=")
        if word == "all":
            chosen = {name: _AMOUNTS[name][0] for name in _ALL} | chosen
        elif name in _AMOUNTS:
            usual, most = _AMOUNTS[name]
            is_number = amount.replace(".", "", 1).isdecimal()
            if is_number:
                chosen[name] = float(amount)
            else:
                chosen[name] = math.nan if amount else usual
            if not chosen[name] <= most or (name == "flip" and chosen[name] % 1):
                if name == "flip":
                    allowed = "0 or 1"
                else:
                    allowed = f"a number from 0 to {most:g}"
                raise UsageError(f"--augment {name} takes {allowed}, not {amount!r}.")
        elif word not in ("none", ""):
            raise UsageError(f"--augment takes none, all, or {', '.join(_AMOUNTS)}; not {word!r}.")
    return {name: chosen[name] for name in _AMOUNTS if chosen.get(name)}


def augmentations(augment: Augment = "flip") -> list[Any]:
    """Returns the steps that `train` augments with, for `load(...).transform(*steps)`.

    `augment` is as in `train`. With the same data and seed, a loop of your own gets the same
    pixels. It raises `UsageError` for an unknown name, or an amount out of range.
    """
    amount = amounts(augment)
    steps: list[Any] = []
    if "flip" in amount:
        steps.append(_OddFlip("x"))
    if "crop" in amount:
        least_area = (1 - amount["crop"]) ** 2
        steps.append(transforms.RandomResizedCrop(None, area=(least_area, 1), aspect=(1, 1)))
    if "rotation" in amount:
        steps.append(transforms.Affine(rotate=amount["rotation"]))
    if "brightness" in amount:
        steps.append(transforms.Brightness(amount["brightness"]))
    if "contrast" in amount:
        steps.append(transforms.Contrast(amount["contrast"]))
    if "randaugment" in amount:
        steps.append(transforms.RandAugment(amount["randaugment"]))
    return steps


class _OddFlip(transforms.Flip):
    """Mirrors the rows whose random bits are odd. Stored runs depend on that choice."""

    name = "chexnet.flip"

    def coins(self, draws: Draws) -> np.ndarray:
        return np.tile(draws.row_bits % 2 == 1, (3, 1))
