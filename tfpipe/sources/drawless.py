"""Proves from a dataset's code that its items need no seeding, or no copying.

Seeding the global generators, or copying an item, takes longer than indexing an array. Finding out
by trial would fetch an item twice, the first time with the wrong seed.
"""

import builtins
import dis
import functools
import itertools
import math
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from tfpipe.seeding import reach

# Methods that Python calls implicitly, so that their names don't appear in the code.
_IMPLIED = {
    *("__getitem__", "__getitems__", "__len__", "__call__", "__iter__", "__next__", "__enter__"),
    *("__getattr__", "__getattribute__", "__setattr__", "__missing__", "__get__", "__array__"),
}
# Names that lead to code which can't be seen here, and a tensor's random methods.
_UNSAFE = {
    *("eval", "exec", "globals", "vars", "__import__", "__builtins__", "__dict__", "__globals__"),
    *("random", "bernoulli", "bernoulli_", "multinomial", "random_", "uniform_", "normal_"),
    *("log_normal_", "exponential_", "geometric_", "cauchy_"),
}
_TORCH = ("as_tensor", "cat", "from_numpy", "is_tensor", "permute", "tensor", "unsqueeze")
# Functions and methods that have no way to write into an existing array.
_READING = {
    *("int", "float", "bool", "len", "tuple", "dict", "array", "asarray", "astype", "copy"),
    *("reshape", "transpose", "T", "shape", "item", "tolist", "uint8", "int32", "int64", "float32"),
    *("as_tensor", "from_numpy", "tensor", "permute", "unsqueeze", "long"),
}
_MOST_ROUNDS = 8


def cannot_draw(dataset: Any) -> bool:
    """True if the dataset's methods refer only to plain data, NumPy, or more code of that kind.

    False means only that it might draw.
    """
    return _reached(dataset) is not None


def cannot_refill(dataset: Any) -> bool:
    """True if the dataset's methods only read and compute, and so can't change an earlier item."""
    if (reached := _reached(dataset)) is None or any(type(v) is np.ufunc for v in reached):
        return False
    functions = [value for value in reached if type(value) is FunctionType]
    instances = (value for value in reached if not issubclass(type(value), ModuleType | type))
    known = {name for value in instances for name in reach.attributes(value)}
    known |= {function.__name__ for function in functions} | _READING
    return all(
        _only_reads(code, known | function.__globals__.keys())
        for function in functions
        for code in reach.codes(function.__code__)
    )


def _only_reads(code: CodeType, known: set[str]) -> bool:
    for step in dis.get_instructions(code):
        stores = step.opname.startswith(("STORE_", "DELETE_")) and "_FAST" not in step.opname
        in_place = step.opname.startswith("INPLACE_") or (
            step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        )
        if stores or in_place:
            return False
    keywords = (names for names in code.co_consts if isinstance(names, tuple))
    return known.issuperset(code.co_names) and not any("out" in names for names in keywords)


def _reached(dataset: Any) -> list[Any] | None:
    """All that the dataset's methods can refer to, or None if any of it might draw."""
    names = set(_IMPLIED)
    for _ in range(_MOST_ROUNDS):
        # An object may be passed to any function, so every name is tried on every object.
        known, waiting, seen = set(names), [dataset], {}
        while waiting:
            value = waiting.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                if (more := _leads_to(value, names)) is None or names & _UNSAFE:
                    return None
                waiting += more
        if names == known:
            return list(seen.values())
    return None


def _leads_to(value: Any, names: set[str]) -> Iterable[Any] | None:
    """The values to check next, or None if `value` might draw.

    If `value` is a function, the names that it uses are added to `names`.
    """
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, reach.ATOMS) or kind in (MemberDescriptorType, np.ufunc):
        return ()
    if kind in (np.ndarray, np.memmap):
        return None if value.dtype.hasobject else ()
    if torch and kind in (torch.Tensor, torch.dtype):
        return ()
    if kind in (list, tuple, dict):
        return [entry for _, entry in itertools.islice(reach.entries(value), reach.SAMPLED_ENTRIES)]
    if kind is FunctionType:
        return _used_by(value, names)
    if kind is MethodType:
        return value.__self__, value.__func__
    if kind in (staticmethod, property):
        return [value.fget if kind is property else value.__func__]
    if issubclass(kind, ModuleType):
        return _in_module(value, names)
    if issubclass(kind, type):
        is_simple = getattr(builtins, value.__name__, None) is value
        return () if is_simple or issubclass(value, np.generic | np.ndarray) else None
    # Code in C can't be inspected. Its `__call__` is a slot wrapper, for which this returns None.
    spaces = [reach.attributes(value), *map(vars, kind.__mro__[:-1])]
    found = [space[name] for space in spaces for name in names & space.keys()]
    return None if kind is type(object.__init__) else found


def _used_by(function: FunctionType, names: set[str]) -> list[Any] | None:
    if (own := _names(function.__code__)) is None:
        return None
    names |= own
    space = function.__globals__
    # `super()` captures the class, whose methods are those of the instance.
    captured = [value for name, value in reach.captured(function) if name != "__class__"]
    return captured + [space[name] for name in reach.names_in(function) if name in space]


@functools.lru_cache(256)
def _names(function: CodeType) -> frozenset[str] | None:
    """The names and strings (for `getattr`) in a function. None if it imports something."""
    names: set[str] = set()
    for code in reach.codes(function):
        if any(step.opname == "IMPORT_NAME" for step in dis.get_instructions(code)):
            return None
        names.update(code.co_names, (text for text in code.co_consts if isinstance(text, str)))
    return frozenset(names)


def _in_module(module: ModuleType, names: set[str]) -> tuple[()] | None:
    """`()` if the module's members in `names` are known not to draw, and otherwise None."""
    used = {name: vars(module)[name] for name in names & vars(module).keys() - _IMPLIED}
    used.pop(module.__name__, None)  # `torch.torch` is the module itself
    if any(isinstance(value, ModuleType) for value in used.values()):
        return None
    if module is sys.modules.get("torch"):  # functions that are named like NumPy's don't draw
        others = [value for name, value in used.items() if name not in (*_TORCH, *vars(np))]
        return () if all(type(value) is module.dtype for value in others) else None
    return () if module is np or module is math else None
