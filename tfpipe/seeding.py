"""Finds and seeds the random generators that users' code draws from.

Those are the global ones of Python, NumPy and PyTorch, and any that a dataset can reach through
attributes, containers, closures and globals. The search runs none of the user's code.
"""

import functools
import hashlib
import itertools
import pickle
import random
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tfpipe.arguments import loaded_classes

_lock = threading.RLock()

Named = tuple[str, Any]

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic)
SAMPLED_ENTRIES = 1024  # of a long container; the rest are assumed to be like them

# These libraries' objects are searched. Their code is not: it would lead through the whole library.
_LIBRARIES = sys.stdlib_module_names | {
    *("albumentations", "cv2", "datasets", "h5py", "jax", "keras", "monai", "nibabel", "numpy"),
    *("pandas", "PIL", "pyarrow", "scipy", "sklearn", "tensorflow", "torch", "torchio"),
    *("torchvision", "transformers"),
}

_DEEPEST = 100  # the longest chain of references that is followed


def _torch_generator() -> Any:
    # torch.manual_seed takes forty times as long, because it also seeds every kind of GPU.
    return getattr(sys.modules.get("torch"), "default_generator", None)


def global_generators() -> list[Any]:
    """The objects behind `random.random`, `np.random.rand` and `torch.rand`."""
    generators = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"]]
    if _torch_generator() is not None:
        generators.append(_torch_generator())
    return generators


def seed_globals(bits: int) -> None:
    random.seed(bits)
    np.random.seed(bits >> 32)  # PyTorch has the same algorithm, so give NumPy other bits
    generator = _torch_generator()
    if generator:
        generator.manual_seed(bits)


def global_state() -> tuple[Any, Any, Any]:
    generator = _torch_generator()
    return random.getstate(), np.random.get_state(), generator and generator.get_state()


def restore_globals(saved: tuple[Any, Any, Any]) -> None:
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    if saved[2] is not None:
        _torch_generator().set_state(saved[2])


def drawn_since(saved: tuple[Any, Any, Any]) -> bool:
    """Whether any global generator has been used since `saved = global_state()`."""
    python, numpy, torch = global_state()
    alike = python == saved[0] and all(map(np.array_equal, numpy, saved[1]))
    return not (alike and np.array_equal(torch, saved[2]))


@contextmanager
def temporary_seed(bits: int) -> Iterator[None]:
    """Seeds the generators for one pipeline at a time, and leaves them as the program had them."""
    with _lock:
        saved = global_state()
        try:
            seed_globals(bits)
            yield
        finally:
            restore_globals(saved)


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the lambdas and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def names_in(function: FunctionType) -> list[str]:
    """The names of the globals and attributes that a function's code uses."""
    return sorted({name for code in _code_objects(function.__code__) for name in code.co_names})


def _captured(function: FunctionType) -> Iterator[Named]:
    """A function's default arguments and the variables in its closure."""
    yield from ((str(n), value) for n, value in enumerate(function.__defaults__ or ()))
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents


def _attributes(value: Any) -> dict[str, Any]:
    """An instance's own attributes, from its `__dict__` and its slots."""
    attributes = {}
    with suppress(AttributeError, TypeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        if "__slots__" not in vars(kind):
            continue
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return attributes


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


def references(value: Any) -> Iterable[Named]:
    """All that `value` refers to beside its `entries`, in the same order in every process."""
    kind = type(value)
    if kind in (dict, list, tuple, np.ndarray) or issubclass(kind, ModuleType):
        return ()
    if kind is FunctionType:
        return [*_captured(value), *_global_variables(value)]
    if issubclass(kind, type):
        if is_library(value.__module__):
            return ()
        return [*_by_name(dict(vars(value))), *((base.__name__, base) for base in value.__bases__)]
    if issubclass(kind, functools.partial):
        names: tuple[str, ...] = ("func", "args", "keywords")
    elif issubclass(kind, property):
        names = ("fget",)
    else:  # methods, whether of Python, C or Cython
        names = tuple(name for name in ("__self__", "__func__") if hasattr(kind, name))
    inner = [(name, getattr(value, name, None)) for name in names]
    return [*inner, *_by_name(_attributes(value)), ("__class__", kind)]


def _global_variables(function: FunctionType) -> Iterator[Named]:
    if is_library(function.__module__):
        return
    names = names_in(function)
    spaces = [function.__globals__]
    seen = set()
    for space in spaces:
        for name in filter(space.__contains__, names):
            value = space[name]
            yield name, value
            is_module = issubclass(type(value), ModuleType)
            if is_module and id(value) not in seen and not is_library(value.__name__):
                seen.add(id(value))
                spaces.append(vars(value))


def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _by_name(named: dict[Any, Any]) -> list[Named]:
    return sorted(((str(name), value) for name, value in named.items()), key=lambda pair: pair[0])


class _Controls(NamedTuple):
    """One interface to the generators of Python, NumPy and PyTorch."""

    seed: Callable[[int], object]
    state: Callable[[], Any]
    restore: Callable[[Any], object]


class _FoundGenerator(NamedTuple):
    generator: Any
    path: str
    controls: _Controls
    owner: str | None  # the path of the MONAI or Albumentations transform that it belongs to
    role: str  # what tells it from the owner's other generators


@dataclass(frozen=True)
class HeldGenerators:
    """The generators that a dataset holds. They are seeded in place.

    Attributes:
        keys: 64 bits for each generator, which are mixed into its seed so that they draw
            differently.
    """

    generators: Sequence[_FoundGenerator] = ()
    keys: Sequence[int] = ()
    _parts: dict[int, tuple[Any, "HeldGenerators"]] = field(default_factory=dict)

    @property
    def paths(self) -> set[str]:
        return {entry.path for entry in self.generators}

    def within(self, part: Any) -> "HeldGenerators":
        """The generators that can be reached from `part`."""
        if id(part) not in self._parts:
            reached = {id(entry.generator) for entry in _find_generators((part,))}
            kept = [n for n, entry in enumerate(self.generators) if id(entry.generator) in reached]
            held = HeldGenerators([self.generators[n] for n in kept], [self.keys[n] for n in kept])
            self._parts[id(part)] = part, held  # with `part`, so that no other object gets its id
        return self._parts[id(part)][1]

    def seed(self, bits: int) -> None:
        for entry, key in zip(self.generators, self.keys, strict=True):
            entry.controls.seed(bits ^ key)

    def state(self) -> list[Any]:
        return [entry.controls.state() for entry in self.generators]

    def restore(self, saved: list[Any]) -> None:
        for entry, state in zip(self.generators, saved, strict=True):
            entry.controls.restore(state)

    def watch(self) -> Callable[[], bool]:
        """Returns a function that tells whether these or the global ones have drawn since now."""
        of_globals = global_state()
        held = list(map(pickle.dumps, self.state()))
        return lambda: drawn_since(of_globals) or held != list(map(pickle.dumps, self.state()))

    @contextmanager
    def temporary_seed(self, bits: int) -> Iterator[None]:
        """Seeds these generators and the global ones, and restores them all afterwards."""
        with temporary_seed(bits):
            saved = self.state()
            try:
                self.seed(bits)
                yield
            finally:
                self.restore(saved)


def generators_of(*roots: Any, transforms_only: bool = False) -> HeldGenerators:
    """The generators that can be reached from `roots`.

    A generator's key comes from its path of attributes, which is the same in every process.

    Generators in the same state share a key, since users seed an image's transform and its mask's
    alike to make them agree. Within one transform, they get different keys: MONAI and
    Albumentations give all its parts one seed, which would tie whether it is applied to how
    strongly.
    """
    with temporary_seed(0):  # so that no other pipeline has seeded them
        generators = _find_generators(roots)
        if transforms_only:
            generators = [entry for entry in generators if entry.owner is not None]
        states = [pickle.dumps(entry.controls.state()) for entry in generators]

    # The nth generator of one role and state in a transform shares its key with the nth in another.
    seen_in_transform: Counter[object] = Counter()
    first_paths: dict[object, str] = {}
    keys = []
    for entry, state in zip(generators, states, strict=True):
        kind_in_transform = (entry.owner or entry.path, entry.role, state)
        seen_in_transform[kind_in_transform] += 1
        twins = (entry.role, state, seen_in_transform[kind_in_transform])
        path = first_paths.setdefault(twins, entry.path)
        digest = hashlib.blake2b(path.encode(errors="replace"), digest_size=8).digest()
        keys.append(int.from_bytes(digest, "little"))
    return HeldGenerators(generators, keys)


def _find_generators(roots: tuple[Any, ...]) -> list[_FoundGenerator]:
    generators: list[_FoundGenerator] = []
    seen = {id(generator): generator for generator in global_generators()}
    monai = loaded_classes("monai.transforms.transform", "Randomizable")
    monai_compose = loaded_classes("monai.transforms.compose", "Compose")
    albumentations = loaded_classes("albumentations", "BasicTransform", "BaseCompose")

    def visit(value: Any, path: str, owner: str | None, role: str, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, ATOMS) or id(value) in seen or depth > _DEEPEST:
            return
        seen[id(value)] = value  # kept, so that no other object gets its id
        if issubclass(kind, np.random.Generator):
            return visit(value.bit_generator, path, owner, role, depth)
        controls = _controls_of(value)
        if controls:
            return generators.append(_FoundGenerator(value, path, controls, owner, role))

        def visit_all(named: Any, owner: str | None) -> None:
            for name, part in named:
                visit(part, f"{path}.{name}", owner, role, depth + 1)

        if issubclass(kind, albumentations):
            owner = owner or path
            role = kind.__name__
        elif issubclass(kind, monai):
            is_transform = callable(value)  # and not a dataset
            its_owner = (owner or path) if is_transform else owner
            visit_all([("R", value.R)], its_owner)  # R may be an attribute of the class
            if not issubclass(kind, monai_compose):
                owner = its_owner
        visit_all(references(value), owner)
        before = len(generators)
        contents = entries(value)
        visit_all(itertools.islice(contents, SAMPLED_ENTRIES), owner)
        if len(generators) > before:  # the entries are datasets or transforms, so search them all
            visit_all(contents, owner)

    visit(roots, "", None, "", 0)
    return generators


def _controls_of(value: Any) -> _Controls | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _Controls(value.seed, value.getstate, value.setstate)
    if issubclass(kind, np.random.RandomState):
        state = partial(value.get_state, legacy=False)
        return _Controls(partial(_seed_legacy, value), state, value.set_state)
    if issubclass(kind, np.random.BitGenerator):
        restore = partial(setattr, value, "state")
        return _Controls(lambda bits: restore(kind(bits).state), lambda: value.state, restore)
    if issubclass(kind, loaded_classes("torch", "Generator")):
        return _Controls(
            value.manual_seed,
            lambda: value.get_state().numpy(),
            lambda state: value.set_state(sys.modules["torch"].from_numpy(state)),
        )
    return None


def _seed_legacy(generator: Any, bits: int) -> None:
    kind = type(generator._bit_generator)
    if kind is np.random.MT19937:
        generator.seed(bits >> 32)
    else:
        generator.set_state(kind(bits).state | {"has_gauss": 0, "gauss": 0.0})
