"""A pipeline with its parser and maps as a source, for joining pipelines that differ in those."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import tensorflow as tf

from tfpipe import preparation
from tfpipe.blocks import Block, Ragged, each_step
from tfpipe.errors import UsageError, data_errors
from tfpipe.feed import datasets
from tfpipe.feed.bridge import untuned
from tfpipe.pipeline import Batch, Pipeline, answered
from tfpipe.plan import Rows
from tfpipe.source import NESTING, Field, Source


class Computed(Source):
    """Runs the parser and maps on this part's rows of each step, whose number varies."""

    def __init__(self, data: Pipeline) -> None:
        def work(batch: Batch) -> Batch:
            one = datasets.with_work(data, tf.data.Dataset.from_tensors(batch), None)
            result = _flat(one.with_options(untuned()).get_single_element())
            return {name: value for name, value in result.items() if name not in ("index", "valid")}

        with tf.device("/CPU:0"):
            traced = tf.function(work, autograph=False)
            self.work = traced.get_concrete_function(datasets.spec_of(data, None))
        self.data, self.inner, self.sources = data, data.source, [data.source]
        self.fields = {name: _field(name, t) for name, t in self.work.structured_outputs.items()}
        for name in ("identity", "unit", "background", "added", "padded", "rows_per_read"):
            setattr(self, name, getattr(self.inner, name))
        self.preparation = self.inner.preparation and preparation.of_pipeline(data)
        if not data.maps:  # a map may be there to make the parts' labels or ids agree
            self.classes, self.conventions = self.inner.classes, self.inner.conventions

    def __len__(self) -> int:
        return len(self.inner)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        return self.inner.columns

    def groups(self) -> Mapping[str, Any]:
        return self.inner.groups()

    def facts(self) -> dict[str, object]:
        parser = self.data.parser
        return self.inner.facts() | ({"parse": parser.describe()} if parser else {})

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        own = (replace(rows, shared=None) for rows in requests)  # don't read into the joined batch
        with closing(answered(self.inner, own)) as blocks:
            for rows, block in blocks:
                block = datasets.with_own_fields(self.data, rows, block)
                with tf.device("/CPU:0"), data_errors():
                    done = list(map(self.work, each_step(block, rows.sizes)))
                yield {name: Ragged.of([b[name].numpy() for b in done]) for name in self.fields}


def _flat(batch: Mapping[str, Any], prefix: str = "") -> Batch:
    flat: Batch = {}
    for name, value in batch.items():
        inner = isinstance(value, Mapping)
        flat |= _flat(value, prefix + name + NESTING) if inner else {prefix + name: value}
    return flat


def _field(name: str, tensor: Any) -> Field:
    if not (isinstance(tensor, tf.Tensor) and tensor.shape.rank):
        raise UsageError(
            f"To be joined with other pipelines, the field {name!r} must be a dense tensor of "
            "known rank, with an entry for each row. Or map after joining."
        )
    return Field(tensor.shape[1:], tensor.dtype.as_numpy_dtype)
