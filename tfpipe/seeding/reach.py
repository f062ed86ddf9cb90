"""The objects that a dataset can reach: through attributes, containers, closures and globals.

None of the user's code runs here, not even a property.
"""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

Named = tuple[str, Any]

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic)
SAMPLED_ENTRIES = 1024  # of a long container; the rest are assumed to be like them

# These libraries' objects are searched. Their code is not: it would lead through the whole library.
_LIBRARIES = sys.stdlib_module_names | {
    *("albumentations", "cv2", "datasets", "h5py", "jax", "keras", "monai", "nibabel", "numpy"),
    *("pandas", "PIL", "pyarrow", "scipy", "sklearn", "tensorflow", "torch", "torchio"),
    *("torchvision", "transformers"),
}


def codes(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the lambdas and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def names_in(function: FunctionType) -> list[str]:
    """The names of the globals and attributes that a function's code uses."""
    return sorted({name for code in codes(function.__code__) for name in code.co_names})


def captured(function: FunctionType) -> Iterator[Named]:
    """A function's default arguments and the variables in its closure."""
    yield from ((str(n), value) for n, value in enumerate(function.__defaults__ or ()))
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents


def attributes(value: Any) -> dict[str, Any]:
    """An instance's own attributes, from its `__dict__` and its slots."""
    found = {}
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def entries(value: Any) -> Iterator[Named]:
    """A container's contents. Keys count too, since TorchIO's `OneOf` keeps transforms as keys."""
    if issubclass(type(value), dict):
        for place, (key, entry) in enumerate(dict.items(value)):
            yield (key if isinstance(key, str) else str(place)), entry
            if not issubclass(type(key), ATOMS):
                yield f"key {place}", key
    for kind in (list, tuple, deque):
        if issubclass(type(value), kind) and not _is_data(kind.__iter__(value)):
            yield from zip(map(str, itertools.count()), kind.__iter__(value), strict=False)


def _is_data(values: Iterator[Any]) -> bool:
    kinds = set(map(type, itertools.islice(values, SAMPLED_ENTRIES)))
    return all(issubclass(kind, ATOMS) for kind in kinds)


def parts(value: Any) -> Iterable[Named]:
    """All that `value` refers to beside its `entries`, in the same order in every process."""
    kind = type(value)
    if kind in (dict, list, tuple, np.ndarray) or issubclass(kind, ModuleType):
        return ()
    if kind is FunctionType:
        return [*captured(value), *_globals(value)]
    if issubclass(kind, type):
        if is_library(value.__module__):
            return ()
        return [*_sorted(dict(vars(value))), *((base.__name__, base) for base in value.__bases__)]
    if issubclass(kind, functools.partial):
        held: tuple[str, ...] = ("func", "args", "keywords")
    elif issubclass(kind, property):
        held = ("fget",)
    else:  # methods, whether of Python, C or Cython
        held = tuple(name for name in ("__self__", "__func__") if hasattr(kind, name))
    inner = [(name, getattr(value, name, None)) for name in held]
    return [*inner, *_sorted(attributes(value)), ("__class__", kind)]


def _globals(function: FunctionType) -> Iterator[Named]:
    if is_library(function.__module__):
        return
    names = names_in(function)
    spaces, seen = [function.__globals__], set()
    for space in spaces:
        for name in filter(space.__contains__, names):
            yield name, (value := space[name])
            is_module = issubclass(type(value), ModuleType)
            if is_module and id(value) not in seen and not is_library(value.__name__):
                seen.add(id(value))
                spaces.append(vars(value))


def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _sorted(named: dict[Any, Any]) -> list[Named]:
    return sorted(((str(name), value) for name, value in named.items()), key=lambda pair: pair[0])
