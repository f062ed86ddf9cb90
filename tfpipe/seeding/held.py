"""Finds and seeds the random generators that a dataset holds, itself or in its transforms."""

import hashlib
import itertools
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfpipe import seeding
from tfpipe.seeding import reach

_DEEPEST = 100  # the longest chain of references that is followed


class Handle(NamedTuple):
    """One interface to the generators of Python, NumPy and PyTorch."""

    seed: Callable[[int], object]
    state: Callable[[], Any]
    restore: Callable[[Any], object]


class Found(NamedTuple):
    generator: Any
    path: str
    handle: Handle
    owner: str | None  # the path of the MONAI or Albumentations transform that it belongs to
    role: str  # what tells it from the owner's other generators


@dataclass(frozen=True)
class Held:
    """The generators that a dataset holds. They are seeded in place.

    Attributes:
        keys: 64 bits for each generator, which are mixed into its seed so that they draw
            differently.
    """

    found: Sequence[Found] = ()
    keys: Sequence[int] = ()
    _parts: dict[int, tuple[Any, "Held"]] = field(default_factory=dict)

    @property
    def paths(self) -> set[str]:
        return {each.path for each in self.found}

    def within(self, part: Any) -> "Held":
        """The generators that can be reached from `part`."""
        if id(part) not in self._parts:
            own = {id(each.generator) for each in _search((part,))}
            places = [n for n, each in enumerate(self.found) if id(each.generator) in own]
            held = Held([self.found[n] for n in places], [self.keys[n] for n in places])
            self._parts[id(part)] = part, held
        return self._parts[id(part)][1]

    def seed(self, bits: int) -> None:
        for each, key in zip(self.found, self.keys, strict=True):
            each.handle.seed(bits ^ key)

    def state(self) -> list[Any]:
        return [each.handle.state() for each in self.found]

    def restore(self, saved: list[Any]) -> None:
        for each, state in zip(self.found, saved, strict=True):
            each.handle.restore(state)

    def drawn_since(self, saved: list[Any]) -> bool:
        return list(map(pickle.dumps, saved)) != list(map(pickle.dumps, self.state()))

    @contextmanager
    def borrowed(self, bits: int) -> Iterator[None]:
        """Like `seeding.borrowed`, for these generators too."""
        with seeding.borrowed(bits):
            saved = self.state()
            try:
                self.seed(bits)
                yield
            finally:
                self.restore(saved)


def held_by(*roots: Any, transforms_only: bool = False) -> Held:
    """The generators that can be reached from `roots`.

    A generator's key comes from its path of attributes, which is the same in every process.

    Generators in the same state share a key, since people seed an image's transform and its mask's
    alike to make them agree. Within one transform, they get different keys: MONAI and
    Albumentations give all its parts one seed, which would tie whether it is applied to how
    strongly.
    """
    with seeding.borrowed(0):  # so that no other pipeline has seeded them
        found = [f for f in _search(roots) if f.owner is not None or not transforms_only]
        states = [pickle.dumps(f.handle.state()) for f in found]
    earlier: Counter[object] = Counter()
    first: dict[object, str] = {}
    keys = []
    for each, state in zip(found, states, strict=True):
        earlier[place := (each.owner or each.path, each.role, state)] += 1
        path = first.setdefault((each.role, state, earlier[place]), each.path)
        digest = hashlib.blake2b(path.encode(errors="replace"), digest_size=8).digest()
        keys.append(int.from_bytes(digest, "little"))
    return Held(found, keys)


def _search(roots: tuple[Any, ...]) -> list[Found]:
    found: list[Found] = []
    seen = {id(generator): generator for generator in seeding.generators()}
    monai = _classes("monai.transforms.transform", "Randomizable")
    chain = _classes("monai.transforms.compose", "Compose")
    albumentations = _classes("albumentations", "BasicTransform", "BaseCompose")

    def visit(value: Any, path: str, owner: str | None, role: str, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, reach.ATOMS) or id(value) in seen or depth > _DEEPEST:
            return
        seen[id(value)] = value  # kept, so that no other object gets its id
        if issubclass(kind, np.random.Generator):
            return visit(value.bit_generator, path, owner, role, depth)
        if handle := _handle(value):
            return found.append(Found(value, path, handle, owner, role))

        def below(named: Any, owner: str | None) -> None:
            for name, part in named:
                visit(part, f"{path}.{name}", owner, role, depth + 1)

        if issubclass(kind, albumentations):
            owner, role = owner or path, kind.__name__
        elif issubclass(kind, monai):
            own = (owner or path) if callable(value) else owner  # a dataset is no transform
            below([("R", value.R)], own)  # R may be an attribute of the class
            owner = owner if issubclass(kind, chain) else own
        below(reach.parts(value), owner)
        before, entries = len(found), reach.entries(value)
        below(itertools.islice(entries, reach.SAMPLED_ENTRIES), owner)
        if len(found) > before:  # the entries are datasets or transforms, so search them all
            below(entries, owner)

    visit(roots, "", None, "", 0)
    return found


def _classes(module: str, *names: str) -> tuple[type, ...]:
    """Those classes of `module`, or none if it isn't imported."""
    loaded = sys.modules.get(module)
    return tuple(getattr(loaded, name) for name in names if hasattr(loaded, name))


def _handle(value: Any) -> Handle | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Handle(value.seed, value.getstate, value.setstate)
    if issubclass(kind, np.random.RandomState):
        state = partial(value.get_state, legacy=False)
        return Handle(partial(_seed_legacy, value), state, value.set_state)
    if issubclass(kind, np.random.BitGenerator):
        restore = partial(setattr, value, "state")
        return Handle(lambda bits: restore(kind(bits).state), lambda: value.state, restore)
    if issubclass(kind, _classes("torch", "Generator")):
        return Handle(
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
