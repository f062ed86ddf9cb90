"""The source: how many examples there are, what they hold, and how to read them."""

import abc
import functools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfpipe.blocks import Block
from tfpipe.errors import UsageError
from tfpipe.parallel import threaded
from tfpipe.plan import Rows
from tfpipe.storage.pace import MOST_BLOCKS, Pace, blocks_ahead

NESTING = "\x1f"  # joins the names of nested fields; users' own names may hold slashes and dots
SEEDS = "_seeds"


@dataclass(frozen=True)
class Field:
    """One example's value of a field. Text has the dtype `object`, and is held as bytes.

    Attributes:
        shape: None stands for a size that differs from step to step.
        fill: What such an axis may be padded with, where `concat` or `mix` needs it.
    """

    shape: tuple[int | None, ...]
    dtype: Any
    fill: object = field(default=None, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        try:
            dtype, shape = np.dtype(self.dtype), tuple(self.shape)
        except TypeError:
            raise UsageError(
                "Field takes a tuple of sizes and a NumPy type, as in Field((3,), 'float32'), "
                f"not {self.shape!r} and {self.dtype!r}."
            ) from None
        object.__setattr__(self, "dtype", np.dtype(object) if dtype.kind in "SU" else dtype)
        object.__setattr__(self, "shape", shape)

    def __str__(self) -> str:
        return f"{'text' if self.dtype == object else self.dtype} {self.shape}"


class Source:
    """Examples that can be read by their numbers. Pass a subclass's instance to `from_source`.

    A subclass defines `__len__` and `read`, and may set the attributes.

    Attributes:
        fields: Each field's shape and type. The default is those of example 0.
        columns: An array of facts for each name, with an entry for each example.
        identity: Text that changes when the data does, but not when it is moved. A resume
            compares it. Without one, it compares a few examples.
        classes: What the labels' numbers stand for.
        conventions: Settings that must be equal in pipelines that are joined.
        unit: What reports call the examples.
        background: False if `read` must not run on another thread while the user's loop does.
    """

    fields: Mapping[str, Field] = {}
    identity: str = ""
    classes: tuple[Any, ...] | None = None
    conventions: Mapping[str, object] = {}
    unit: str = "examples"
    background: bool = True
    added: tuple[str, ...] = ()  # fields that tfpipe adds, and keeps through a map
    padded: bool = False  # so a `sample_weight` for each place says which labels exist
    sources: Sequence["Source"] = ()  # that it reads from
    paces: Sequence[Pace] = ()  # of the stored files that tfpipe reads for it
    preparation: dict[str, Any] | None = None  # of scans, as JSON; inference repeats it

    def __len__(self) -> int:
        raise UsageError(f"{type(self).__name__} must define __len__.")

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        """Yields a dict of arrays for each request, with an entry for each of its `index`.

        It may take requests before it has answered the earlier ones, to read ahead.
        """
        raise UsageError(f"{type(self).__name__} must define read(requests).")

    @functools.cached_property
    def columns(self) -> Mapping[str, Any]:
        return {}

    @functools.cached_property
    def rows_per_read(self) -> int:
        """Small batches are asked for many at a time, which spreads the cost of a request."""
        return rows_in_a_mebibyte(self.fields, 4096)

    def facts(self) -> dict[str, object]:
        """What the fingerprint holds beside `identity`. This may read a few examples."""
        return {}

    def locate(self, number: int) -> str:
        """Where an example is stored, for error messages."""
        return f"Example {number}"


class ThreadedSource(Source, abc.ABC):
    """Answers each request by itself, on a thread. A join shares those threads: more of them
    would only take turns at the interpreter's lock.

    Attributes:
        workers: Requests that are read ahead at the least. Slow storage gets more.
    """

    workers: int

    @abc.abstractmethod
    def open(self) -> AbstractContextManager[Callable[[Rows], Block]]:
        """A function that several threads may call at once."""

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        with self.open() as block:
            yield from paced(block, requests, self.workers, self.paces)


def paced(
    block: Callable[[Rows], Block], requests: Iterator[Rows], workers: int, paces: Sequence[Pace]
) -> Generator[Block, None, None]:
    """The first block is read alone, so that it comes soon. Then their number doubles."""
    most, threads = 1, max(workers + 1, MOST_BLOCKS)

    def depth() -> int:
        return blocks_ahead(paces, workers + 1, most)

    with closing(threaded(block, requests, threads, depth=depth, name="read")) as blocks:
        for read in blocks:
            most = min(2 * most, threads)
            yield read


def rows_in_a_mebibyte(fields: Mapping[str, Field], most: int) -> int:
    size = sum(math.prod(n or 256 for n in f.shape) * f.dtype.itemsize for f in fields.values())
    return min(2**20 // max(size, 1), most)


def check_fields(names: Mapping[str, object], origin: str, also: tuple[str, ...] = ()) -> None:
    """Raises `UsageError` for users' fields that a batch's own would replace."""
    for name in ("index", "valid", SEEDS, *also):
        if name in names:
            raise UsageError(f"Every batch has its own {name!r}. Rename that field in {origin}.")


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Gives nested fields their dicts back."""
    batch: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, last = name.split(NESTING)
        place = batch
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = value
    return batch
