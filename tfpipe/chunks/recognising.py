"""Telling whether a job is the one that was begun: the same input, steps and functions."""

import dis
import functools
import hashlib
import json
import os
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tfpipe.plan import random_bits
from tfpipe.storage import cache

Steps = Sequence[dict[str, Any]]
_PLAIN = (int, float, complex, str, bytes, np.generic, os.PathLike, slice, range, types.NoneType)
_INSTALLED = ("site-packages", "dist-packages", os.path.dirname(os.__file__), "<frozen")


def pattern(shape: tuple[int, ...]) -> np.ndarray:
    """Fixed values from 0 to 1, to try a function on."""
    return np.resize(
        (random_bits(np.arange(4099)) % np.uint64(1000)).astype(np.float32) / 1000, shape
    )


def of_results(sample: np.ndarray) -> dict[str, list[float]]:
    """A summary of a function's results on `pattern`: 16 values, and 16 mean magnitudes."""
    values = np.nan_to_num(sample.ravel().astype(float))
    means = [float(np.abs(part).mean()) for part in np.array_split(values, min(16, len(values)))]
    return {
        "probe": values[np.linspace(0, sample.size - 1, 16).astype(int)].tolist(),
        "means": means,
    }


def of_code(function: Any) -> dict[str, str]:
    """Digests of a function's `code`, and of the `values` that it uses: numbers, texts and arrays.

    They leave out what calls may change: lists, dicts, and names that the code assigns to.
    """
    digests = {"code": hashlib.sha256(), "values": hashlib.sha256()}
    for piece in _pieces(function, set()):
        kind, piece = ("code", piece[0]) if isinstance(piece, list) else ("values", piece)
        digests[kind].update(piece if isinstance(piece, bytes) else repr(piece).encode())
    return {kind: digest.hexdigest()[:32] for kind, digest in digests.items()}


def functions(steps: Steps, kinds: Sequence[str] = ("code", "values")) -> list[str] | None:
    """The Python version, and a digest of all the steps' functions. None if there are none."""

    def digests(steps: Steps) -> list[str]:
        masks = [own for step in steps for own in digests(step.get("mask") or ())]
        return [step[kind] for step in steps for kind in kinds if kind in step] + masks

    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return [python, cache.digest(found)] if (found := digests(steps)) else None


def differ(before: list[str] | None, now: list[str] | None) -> bool:
    """Whether two results of `functions` differ. Those of two Python versions never do."""
    # Bytecode can't be compared between Python versions.
    return bool(before and now and before[0] == now[0] and before != now)


def _pieces(value: Any, seen: set[int]) -> Iterator[object]:
    """What to digest of `value`. Code is wrapped in a list, which tells it from values."""
    if isinstance(value, _PLAIN):
        yield os.fspath(value) if isinstance(value, os.PathLike) else value
    elif type(value) is np.ndarray and not value.dtype.hasobject:
        yield from (value.shape, hashlib.sha256(value.ravel().view(np.uint8).data).digest())
    elif isinstance(value, tuple | frozenset):
        for item in sorted(value, key=repr) if isinstance(value, frozenset) else value:
            yield from _pieces(item, seen)
    elif isinstance(value, types.CodeType):
        yield [(value.co_code, value.co_names, *_pieces(value.co_consts, seen))]
    elif callable(value) and id(value) not in seen:
        seen.add(id(value))
        parts: tuple[object, ...] = ()
        with suppress(Exception):  # a model that can't be looked into is known by its results
            parts = _parts(value)
        yield from _pieces(parts, seen)


def _parts(function: Any) -> tuple[object, ...]:
    """The code, weights and values that decide a callable's results."""
    if isinstance(function, functools.partial):  # its arguments are settings, even as lists
        given = (*function.args, *sorted(function.keywords.items()))
        return function.func, tuple(map(_as_tuples, given))
    if hasattr(function, "get_weights"):  # Keras
        return tuple(function.get_weights())
    if hasattr(function, "state_dict"):  # PyTorch
        return tuple(own.float().numpy(force=True) for own in function.state_dict().values())
    if isinstance(function, types.MethodType):
        assigned = {n.argval for n in _instructions(function.__func__) if n.opname == "STORE_ATTR"}
        held = sorted(getattr(function.__self__, "__dict__", {}).items())
        return function.__func__, tuple(value for name, value in held if name not in assigned)
    if not isinstance(function, types.FunctionType):
        own = isinstance(type(function).__call__, types.FunctionType)
        return (function.__call__,) if own else (getattr(function, "__name__", None),)
    code = function.__code__
    if any(folder in code.co_filename for folder in _INSTALLED):
        return (function.__qualname__,)
    names = dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            names[name] = cell.cell_contents
        except ValueError:  # it has no value yet
            names[name] = None
    used, assigned = (
        {
            n.argval
            for n in _instructions(function)
            if n.opname in (f"{verb}_GLOBAL", f"{verb}_DEREF")
        }
        for verb in ("LOAD", "STORE")
    )
    defaults = function.__defaults__, tuple(sorted((function.__kwdefaults__ or {}).items()))
    return code, defaults, tuple(names.get(name) for name in sorted(used - assigned))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _instructions(function: Any) -> Iterator[dis.Instruction]:
    codes = [function.__code__] if hasattr(function, "__code__") else []
    while codes:
        code = codes.pop()
        yield from dis.get_instructions(code)
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]


def as_json(steps: Any) -> Any:
    """A history as JSON. It calls the functions that stand for costly values, such as `content`."""
    return json.loads(json.dumps(steps, default=lambda find: find()))


class Change(NamedTuple):
    text: str
    of_input: bool = False  # of the input's or a mask's data, and not of a setting


def changes(stored: Steps, now: Steps) -> list[Change]:
    """The differences between a job's stored steps and today's.

    A key that only one side has was added by a later release, and isn't compared. Nor are the
    digests of functions, which may differ harmlessly, as when they name a rank's device.
    """
    before, after = ([step["step"] for step in steps] for steps in (stored, now))
    if before != after:
        return [Change(f"steps: were {before}, are now {after}")]
    found = []
    for old, new in zip(stored, now, strict=True):
        for key in sorted(old.keys() & new.keys() - {"code", "values"}):
            title = f"{old['step']}, {key}"
            if key in ("probe", "means"):  # processors differ in their last digits
                if not np.allclose(old[key], new[key], 1e-2, 1e-3 * np.abs(old[key]).max()):
                    found.append(Change(f"{old['step']}: the model or function gives other values"))
            elif key == "mask" and old[key] and new[key]:
                inner = changes(old[key], new[key])
                found += [Change(f"{title}, {text}", of_input) for text, of_input in inner]
            elif key == "source" and "content" in old and "content" in new:
                continue  # the same content may lie elsewhere
            elif old[key] != new[key]:
                text = f"{title}: was {old[key]}, is now {new[key]}"
                found.append(Change(text, of_input=old["step"] == "read"))
    return list(dict.fromkeys(found))
