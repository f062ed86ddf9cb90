"""Checks of users' arguments, and their usual forms."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from tfpipe.errors import UsageError

FieldNames = str | tuple[str, ...] | list[str]


def check_int(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_not_a_path(builder: str, given: object) -> None:
    if isinstance(given, str | bytes | os.PathLike):
        raise UsageError(
            f"{builder} takes examples, not the path or text {given!r:.100}. For files, use "
            "from_records, from_volumes or from_text, or a dataset that reads them."
        )


def seconds_from_env(variable: str, default: float) -> float:
    """The seconds that an environment variable gives."""
    text = os.environ.get(variable) or default
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise UsageError(f"{variable} must be a number of seconds, not {text!r}.")


def is_list(value: object) -> bool:
    """Whether `value` is a list, a tuple, a range or an array with one axis."""
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", None) == 1


def loaded_classes(module: str, *names: str) -> tuple[type[Any], ...]:
    """Those classes of `module`, for `isinstance`. Until it is imported, nothing can be of them."""
    loaded = sys.modules.get(module)
    return tuple(getattr(loaded, name) for name in names if hasattr(loaded, name))


def as_list(given: Any) -> list[Any]:
    """An argument that is one name or path, or a list of them, as a list."""
    if given is None:
        return []
    if isinstance(given, str | os.PathLike):
        return [given]
    return list(in_fixed_order(given))


def listed_values(option: str, given: Any) -> list[Any]:
    """An argument that is any collection of labels, as a list of Python's own values."""
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str) or not hasattr(values, "__iter__"):
        raise UsageError(f"{option} is a list, such as [{given!r:.100}], not {given!r:.100}.")
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if isinstance(given, set | frozenset):
        # A set's order differs between processes, and all ranks must number the classes alike.
        values.sort(key=lambda value: (0, value) if isinstance(value, Real) else (1, str(value)))
    return values


def in_fixed_order(given: Any) -> Any:
    """Sorts a set whose order differs between processes: one that holds more than numbers."""

    def numeric(value: object) -> bool:
        if isinstance(value, tuple):
            return all(map(numeric, value))
        return isinstance(value, Real)

    varies = isinstance(given, set | frozenset) and not all(map(numeric, given))
    return sorted(given, key=str) if varies else given


def pick_fields(batch: Mapping[str, Any], fields: FieldNames) -> Any:
    """The field of that name, or for a list of names a dict of those fields."""
    if not isinstance(fields, str):
        return {name: pick_fields(batch, name) for name in fields}
    if fields not in batch:
        raise UsageError(f"Batches have no field {fields!r}; they have {', '.join(sorted(batch))}.")
    return batch[fields]
