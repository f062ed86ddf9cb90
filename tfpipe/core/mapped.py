"""The results of the work in the graph as a source again, for a join or a transform."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.core.blocks import Batch, Block, Ragged, each_step
from tfpipe.core.graph import GraphWork
from tfpipe.core.reading import read_with_requests
from tfpipe.core.requests import Rows
from tfpipe.core.source import NESTING, Field, WrappedSource
from tfpipe.errors import UsageError, data_errors
from tfpipe.feed import gpus
from tfpipe.feed.datasets import without_autotuning


class MappedSource(WrappedSource):
    """Runs the parser and maps on each step's rows, whose number may vary."""

    def __init__(self, work: GraphWork) -> None:
        super().__init__(work.source)
        self.work = work
        gpus.take_only_what_is_used()

        def run_step(batch: Batch) -> Batch:
            one_batch = self.work.apply(tf.data.Dataset.from_tensors(batch), None, False)
            result = _flat(one_batch.with_options(without_autotuning()).get_single_element())
            return {name: value for name, value in result.items() if name not in ("index", "valid")}

        with tf.device("/CPU:0"):
            traced = tf.function(run_step, autograph=False)
            self.run_step = traced.get_concrete_function(self.work.input_spec(None))
        outputs = self.run_step.structured_outputs
        self.fields = {name: _field_of(name, tensor) for name, tensor in outputs.items()}
        if work.maps:  # a map may be there to make the parts' labels or ids agree
            self.classes = None
            self.conventions = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedSource, (self.work,), {"preparation": self.preparation}  # it is traced anew

    def facts(self) -> dict[str, object]:
        if not self.work.parser:
            return super().facts()
        return super().facts() | {"parse": self.work.parser.describe()}

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        def for_inner(rows: Rows) -> Rows:
            return replace(rows, shared=None, unstacked=False)  # a join's batch is for the results

        with closing(read_with_requests(self.inner, requests, for_inner)) as reads:
            for rows, block in reads:
                singly = rows.unstacked and self._sizes_may_differ
                sizes = np.ones(len(rows.index), int) if singly else rows.sizes
                steps = each_step(self.work.as_input(rows, block), sizes)
                with tf.device("/CPU:0"), data_errors():
                    results = [self.run_step(step) for step in steps]
                arrays = {name: [step[name].numpy() for step in results] for name in self.fields}
                if singly:
                    yield {name: [step[0] for step in arrays[name]] for name in arrays}
                else:
                    yield {name: Ragged.of(arrays[name]) for name in arrays}

    @property
    def _sizes_may_differ(self) -> bool:
        parser = self.work.parser
        if self.work.maps or not (parser and parser.per_record):
            return False
        return any(None in field.shape for field in self.fields.values())


def _flat(batch: Mapping[str, Any], prefix: str = "") -> Batch:
    flat: Batch = {}
    for name, value in batch.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, prefix + name + NESTING)
        else:
            flat[prefix + name] = value
    return flat


def _field_of(name: str, tensor: Any) -> Field:
    if not (isinstance(tensor, tf.Tensor) and tensor.shape.rank):
        raise UsageError(
            f"To be transformed or joined with other pipelines, the field {name!r} must be a dense "
            "tensor of known rank, with an entry for each row. Or make it in a later map."
        )
    return Field(tensor.shape[1:], tensor.dtype.as_numpy_dtype)
