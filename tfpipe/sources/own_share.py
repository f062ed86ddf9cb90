"""Makes a stream believe that it runs on another rank.

That shows whether it takes its rank's share by itself, and lets one rank count another's share.
"""

import itertools
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

from tfpipe.seeding import reach
from tfpipe.world import RANK_VARIABLES

_RANK_NAME = re.compile(
    r"_*((global|world|node|ddp|dist|dp|my)_?)?rank|(process|shard)_(index|id)", re.IGNORECASE
)
_RANK_FUNCTIONS = {"torch.distributed": "get_rank", "jax": "process_index"}
_DEPTH = 4  # of the objects that are searched: enough for a wrapped dataset's settings

Setter = Callable[[Any], object]


@contextmanager
def as_another_rank(factory: Any, rank: int, other: int) -> Iterator[None]:
    """Inside, the launchers' variables, and those in `factory` that hold `rank`, say `other`."""
    with ExitStack() as stack:

        def swap(assign: Setter, before: object, now: object) -> None:
            stack.callback(assign, before)
            assign(now)

        for name in filter(os.environ.__contains__, RANK_VARIABLES):
            swap(partial(operator.setitem, os.environ, name), os.environ[name], str(other))
        for home, name in _RANK_FUNCTIONS.items():
            if module := sys.modules.get(home):
                swap(partial(setattr, module, name), getattr(module, name), lambda *_, **__: other)
        for assign in _held_ranks(factory, rank):
            swap(assign, rank, other)
        yield


def _held_ranks(factory: Any, rank: int) -> list[Setter]:
    """A setter for each variable that `factory` can reach, and that holds the rank by that name."""
    setters: list[Setter] = []
    owners, seen = [factory], {id(factory)}
    for _ in range(_DEPTH):
        reached = []
        for owner in owners:
            entries = itertools.islice(reach.entries(owner), reach.SAMPLED_ENTRIES)
            for name, value in [*reach.parts(owner), *entries]:
                if type(value) is int and value == rank and _RANK_NAME.fullmatch(name):
                    setters += _setters(owner, name)
                elif not issubclass(type(value), reach.ATOMS) and id(value) not in seen:
                    seen.add(id(value))
                    reached.append(value)
        owners = reached
    return setters


def _setters(owner: Any, name: str) -> list[Setter]:
    """The way to assign to that variable, if there is one."""
    if isinstance(owner, dict):
        return [partial(dict.__setitem__, owner, name)]
    if isinstance(owner, type):
        return [partial(setattr, owner, name)]
    if not isinstance(owner, FunctionType):
        return [partial(object.__setattr__, owner, name)]
    cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
    if name in cells:
        return [partial(setattr, cells[name], "cell_contents")]
    spaces = [owner.__kwdefaults__ or {}, owner.__globals__]
    space = next((space for space in spaces if name in space), None)
    return [] if space is None else [partial(operator.setitem, space, name)]
