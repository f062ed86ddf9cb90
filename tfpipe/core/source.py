"""The source: how many examples there are, what they hold, and how to read them."""

import abc
import functools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tfpipe.core.blocks import Batch, Block
from tfpipe.core.damage import read_around_damage
from tfpipe.core.requests import Rows
from tfpipe.errors import UsageError
from tfpipe.parallel import threaded_map
from tfpipe.storage.read_concurrency import MOST_BLOCKS, ReadTimings, blocks_ahead
from tfpipe.tables.columns import names_a_person, person_columns

if TYPE_CHECKING:
    import tensorflow as tf

NESTING = "\x1f"  # joins the names of nested fields; users' own names may hold slashes and dots
SEEDS = "_seeds"


@dataclass(frozen=True)
class Field:
    """The shape and type of a field in one example, as in `Field((3,), "float32")`.

    It raises `UsageError` if `shape` is not a sequence or `dtype` is not a NumPy type.

    - `shape`: the sizes, without the batch axis. None is a size that differs from step to step.
    - `dtype`: a NumPy type. Text has the dtype `object`, and is held as bytes.
    - `fill`: the value that `concat` and `mix` may pad an axis of size None with.
    """

    shape: tuple[int | None, ...]
    dtype: Any
    fill: object = field(default=None, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        try:
            dtype = np.dtype(self.dtype)
            shape = tuple(self.shape)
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
    """Examples that can be read by their numbers. Subclass it to add a data format.

    A subclass defines `__len__` and `read`. Pass an instance to `from_source`. These attributes are
    optional:

    - `fields`: a `Field` for each name. The default is the fields of example 0.
    - `columns`: a value for each example under each name, for `select` and `split`.
    - `identity`: text that changes when the data does, but not when it is moved. A resumed run
      compares it. Without one, a few examples are compared.
    - `rows_per_read`: the most rows in a request.
    - `classes`: what the labels' numbers stand for.
    - `conventions`: a dict of settings that must be equal in pipelines that are joined.
    - `unit`: what reports call the examples, such as `"images"`.
    - `background`: False if `read` must not run on another thread while your loop does.
    """

    fields: Mapping[str, Field] = {}
    identity: str = ""
    classes: tuple[Any, ...] | None = None
    conventions: Mapping[str, object] = {}
    unit: str = "examples"
    background: bool = True

    # The others are for tfpipe's own sources.
    added: tuple[str, ...] = ()  # fields that tfpipe adds, and keeps through a map
    padded: bool = False  # labels are padded, and `sample_weight` says which of them exist
    sources: Sequence["Source"] = ()  # the sources that this one wraps
    read_timings: Sequence[ReadTimings] = ()  # the timings of its reads from storage
    preparation: dict[str, Any] | None = None  # how scans are prepared, for inference to repeat
    cuts_patches: bool = False  # it obeys a request's `cutter`
    has_scans: bool = False  # it obeys a request's `with_scans`
    untried: Sequence[str] = ("write_records",)  # remedies for slow input; see `input_report.py`

    def __len__(self) -> int:
        raise UsageError(f"{type(self).__name__} must define __len__.")

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        """Yields one dict of arrays for each request, in the requests' order.

        A request's `index` holds example numbers, which may repeat, and each array has an entry for
        each of them. Its `bits` holds a uint64 for each row, to seed any randomness with. To read
        ahead, take requests before you have answered the earlier ones.

        The pipeline raises `DataError` if this method fails or yields a wrong shape or type, and
        `UsageError` if it doesn't yield exactly one dict for each request.
        """
        raise UsageError(f"{type(self).__name__} must define read(requests).")

    @functools.cached_property
    def columns(self) -> Mapping[str, Any]:
        """Facts that are known without reading: a value for each example, under each name."""
        return {}

    @functools.cached_property
    def rows_per_read(self) -> int:
        """The most rows in a request: by default as many as make 1 MiB, up to 4,096.

        A request always holds at least one whole step. Asking for several small steps at once
        spreads the cost of a request.
        """
        return rows_in_a_mebibyte(self.fields, 4096)

    def facts(self) -> dict[str, object]:
        """Returns JSON values that the fingerprint holds beside `identity`. It may read data."""
        return {}

    def checked_among_ranks(self) -> dict[str, object]:
        """Returns further JSON values that ranks compare before they train."""
        return {}

    def groups(self) -> Mapping[str, np.ndarray]:
        """Returns what `split` keeps together: arrays with a value for each example.

        Examples that have an equal value in any of them stay together. The default is the columns
        that name a person, such as `patient`.
        """
        person_ids = person_columns(self.columns)
        if person_ids:
            return person_ids
        for path in self.fields:
            name = path.rpartition(NESTING)[2]
            if names_a_person(name):
                raise UsageError(
                    f"The examples have the field {name!r}, which is known only once they are "
                    "read. Give its values as columns= or by=, or split the examples singly with "
                    "by=False."
                )
        return {}

    def masks(self) -> Mapping[str, bool | None]:
        """Returns whether each field of scans is a mask. None if it only looks like one."""
        return {name: is_mask for part in self.sources for name, is_mask in part.masks().items()}

    def ignored_labels(self) -> Mapping[str, tuple[int, Field]]:
        """Returns each mask's label to ignore, if it has one, and its field as it was read."""
        return {name: v for part in self.sources for name, v in part.ignored_labels().items()}

    def spacings(self, index: np.ndarray) -> np.ndarray | None:
        """Returns the sides of those examples' pixels, as `(examples, axes)`, if they are scans."""
        if len(self.sources) == 1:
            return self.sources[0].spacings(index)
        return None

    def transform_settings(self) -> list[object]:
        """Returns JSON values for the steps that its examples have gone through."""
        of_parts = [part.transform_settings() for part in self.sources]
        if len(of_parts) == 1:
            return of_parts[0]
        return [{"parts": of_parts}] if any(of_parts) else []

    def locate(self, number: int) -> str:
        """Returns where example `number` is stored. Only tfpipe's own sources use it, in errors."""
        return f"Example {number}"

    def siblings(self, number: int) -> np.ndarray:
        """Returns the examples that come from the same file as that one, if damage spoils all."""
        if len(self.sources) == 1:
            return self.sources[0].siblings(number)
        return np.array([number])


class Parser(Protocol):
    """A builder's own work in the graph, which comes before the user's maps."""

    def __call__(self, batch: Batch) -> "tf.data.Dataset":
        """A dataset of the one parsed batch."""

    @property
    def seeded(self) -> bool:
        """Whether it needs the rows' seeds."""

    @property
    def per_record(self) -> bool:
        """Whether it parses each record by itself, so that their sizes may differ."""

    def describe(self) -> object:
        """A JSON value for the fingerprint."""


class WrappedSource(Source):
    """A source over the examples of another. A subclass overrides only what it changes."""

    public_attributes = ("fields", "identity", "classes", "conventions", "unit", "background")
    forwarded: tuple[str, ...] = (
        *public_attributes,
        "added",
        "padded",
        "read_timings",
        "preparation",
    )

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.sources = [inner]
        for name in self.forwarded:
            setattr(self, name, getattr(inner, name))

    def __len__(self) -> int:
        return len(self.inner)

    @functools.cached_property
    def columns(self) -> Mapping[str, Any]:
        return self.inner.columns

    @functools.cached_property
    def rows_per_read(self) -> int:
        return self.inner.rows_per_read

    def facts(self) -> dict[str, object]:
        return self.inner.facts()

    def groups(self) -> Mapping[str, np.ndarray]:
        return self.inner.groups()

    def locate(self, number: int) -> str:
        return self.inner.locate(number)


class ThreadedSource(Source, abc.ABC):
    """A source that reads each request independently, on a pool of threads.

    The sources of a join share one pool, since more threads would only compete for the GIL.

    Attributes:
        workers: The least number of requests to read ahead. Slow storage gets more.
    """

    workers: int

    @abc.abstractmethod
    def open(self) -> AbstractContextManager[Callable[[Rows], Block]]:
        """Yields a function that reads one request. Several threads may call it at once."""

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        with self.open() as read_block:
            yield from read_ahead(read_block, requests, self.workers, self.read_timings)


def read_ahead(
    read_block: Callable[[Rows], Block],
    requests: Iterator[Rows],
    workers: int,
    read_timings: Sequence[ReadTimings],
) -> Generator[Block, None, None]:
    """Reads blocks on threads, as many at once as the storage needs.

    The first block is read alone, so that it comes soon. The limit then doubles with each block.
    """
    limit = 1
    block_bytes = 0
    threads = max(workers + 1, MOST_BLOCKS)

    def depth() -> int:
        return blocks_ahead(read_timings, workers + 1, limit, block_bytes)

    read = functools.partial(read_around_damage, read_block)
    with closing(threaded_map(read, requests, threads, depth=depth, name="read")) as blocks:
        for block in blocks:
            limit = min(2 * limit, threads)
            block_bytes = max(block_bytes, sum(getattr(f, "nbytes", 0) for f in block.values()))
            yield block


def all_sources(source: Source) -> Iterator[Source]:
    """`source`, and those that it wraps, at any depth."""
    yield source
    for part in source.sources:
        yield from all_sources(part)


def innermost_sources(source: Source) -> list[Source]:
    """Those of `all_sources` that a builder made, and that wrap no other."""
    return [part for part in all_sources(source) if not part.sources]


def has_shape(field: Field, shape: tuple[int | None, ...]) -> bool:
    """Whether `shape` is the field's. An axis of unknown size takes any."""
    sizes = zip(field.shape, shape, strict=False)
    return len(shape) == len(field.shape) and all(want in (None, have) for want, have in sizes)


def row_bytes(fields: Mapping[str, Field]) -> int:
    """At least 1. An axis of unknown size counts as 256."""
    size = sum(math.prod(n or 256 for n in f.shape) * f.dtype.itemsize for f in fields.values())
    return max(size, 1)


def rows_in_a_mebibyte(fields: Mapping[str, Field], most: int) -> int:
    return min(2**20 // row_bytes(fields), most)


def check_reserved_names(
    names: Mapping[str, object], origin: str, also: tuple[str, ...] = ()
) -> None:
    """Raises `UsageError` if a user's field has a name that tfpipe itself puts in batches."""
    for name in ("index", "valid", SEEDS, *also):
        if name in names:
            raise UsageError(f"Every batch has its own {name!r}. Rename that field in {origin}.")


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turns names that are joined with `NESTING` back into nested dicts."""
    batch: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, last = name.split(NESTING)
        parent_dict = batch
        for parent in parents:
            parent_dict = parent_dict.setdefault(parent, {})
        parent_dict[last] = value
    return batch
