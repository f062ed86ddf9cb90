"""One training step on any number of ranks, with one collective in it.

The all-reduce has no XLA kernel. So under XLA the step is split in three: the model's own
`train_step` without its update, the all-reduce, and the optimizer's update.

A step also sends a header of numbers with its gradients: the weight of this rank's rows, flags for
a signal, for `stop_training` and for a loss that isn't finite, the step's own loss and rate, and
what the reported loss needs.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.console import warn
from tfpipe.distributed import devices, job, watchdog
from tfpipe.errors import UsageError
from tfpipe.feed import tf_private
from tfpipe.feed.bridge import with_autograph
from tfpipe.feed.origin import origin_of
from tfpipe.parallel import thread_pool, threaded_map
from tfpipe.training import batch_parts, filler, gradients, keras_patches, keras_private, replicas
from tfpipe.training.gradients import Listener, apply_as_given, listening
from tfpipe.training.keras_private import is_keras_own
from tfpipe.training.step_log import StepFigures

# The entries of a step's header. Each is summed over the ranks. The last two are times the share.
SHARE, SIGNALLED, STOPPING, BAD_LOSS, LOSS, RATE = range(6)

StepResult = tuple[dict[str, Any], tf.Tensor]  # Keras's logs, and the header

Batches = Generator[tuple[Any, int], None, None]  # each with its number of real rows

_AHEAD = 2  # batches


class TrainStep:
    """Trains `model`, whose optimizer is distributed, on this rank's rows of a batch.

    `spec` is the batches' `element_spec`, if it is known. The rows are computed in `micro_batches`
    pieces, to save memory.
    """

    def __init__(self, model: keras.Model, spec: Any = None, micro_batches: int = 1) -> None:
        self.model = model
        self.spec = spec
        self.micro_batches = micro_batches
        self.divided = job.init().size > 1 or micro_batches > 1
        self.summed = self.corrects_loss = False  # until a trace shows otherwise
        self.rows = None if spec is None else _row_count(spec)
        self.run: Any = None
        self.usual: Any = None  # `run` for batches that fit `spec`
        self.layout: gradients.FlatGradients

    def trace(self) -> None:
        """Creates the variables that a step needs, and changes none."""
        self._build(self.spec)
        if not self.model.run_eagerly:
            self._with_exchange_if_needed(self._trace, self.spec)

    def _trace(self) -> None:
        if self.micro_batches == 1:
            self.usual = tf_private.direct_call(self.run, self.spec, _flags(True, False, False))
        else:
            piece = tf.nest.map_structure(self._piece_spec, self.spec)
            self.gradients.get_concrete_function(piece, _flags(True, False, False))

    def _with_exchange_if_needed(self, traces: Callable[[], Any], batch: Any) -> Any:
        """Only a trace shows whether the model needs a collective inside the step."""
        try:
            return traces()
        except batch_parts.NeedsExchange as need:
            if self.micro_batches > 1:
                raise UsageError(f"With {need}, micro_batches must be 1.") from None
            warn(f"XLA is off for this model, since ranks exchange numbers for {need}.")
            self._build(batch, xla_allowed=False)
            return traces()

    def _piece_spec(self, field: tf.TensorSpec) -> tf.TensorSpec:
        rows, *rest = field.shape
        return tf.TensorSpec([rows and -(-rows // self.micro_batches), *rest], field.dtype)

    def __call__(
        self, batch: Any, real: bool = True, signalled: bool = False, stopping: bool = False
    ) -> StepResult:
        """Starts the step, and doesn't wait for a GPU to finish it.

        `real` is False if the batch is all filler. This rank then adds nothing to the update.
        """
        if self.run is None:
            self._build(batch)
        flags = _flags(real, signalled, stopping)
        model = self.model
        run = functools.partial(self._run_pieces, batch, flags)
        if real:
            return self._with_exchange_if_needed(run, batch)
        if not self.divided:
            return self._without_rows(flags)
        with batch_parts.leaving_no_trace(model):
            logs, header = self._with_exchange_if_needed(run, batch)
        results = model.get_metrics_result()
        return {name: results.get(name, value) for name, value in logs.items()}, header

    def _without_rows(self, flags: tf.Tensor) -> StepResult:
        """The gradient is 0, as it is where all of several ranks have only filler."""
        optimizer = self.model.optimizer
        if optimizer.built:
            variables = keras_private.optimized_variables(optimizer)
            apply_as_given(optimizer, [tf.zeros(v.shape, v.dtype) for v in variables], variables)
        return self.model.get_metrics_result(), _header(0.0, flags, optimizer, None, [])

    def figures(self, step: int, header: list[float]) -> StepFigures:
        """The loss is NaN without real rows, or if `train_step` doesn't call `scale_loss`."""
        share = header[SHARE] or math.nan
        loss = header[LOSS] if self.summed else header[LOSS] / share
        return StepFigures(step, loss, header[RATE] / share, header[SHARE])

    def _run_pieces(self, batch: Any, flags: tf.Tensor) -> StepResult:
        with watchdog.waiting("the all-reduce of a training step"):
            if self.micro_batches == 1:
                usual = self.usual is not None and self.rows in (None, _row_count(batch))
                return (self.usual if usual else self.run)(batch, flags)
            rows = _row_count(batch)
            size = -(-(self.rows or rows) // self.micro_batches)
            sent = 0.0
            for start in range(0, rows, size):
                piece = tf.nest.map_structure(
                    lambda field, start=start: field[start : start + size], batch
                )
                logs, part = self.gradients(piece, flags)
                sent += part
            return logs, self.finish(sent)

    def _build(self, batch: Any, xla_allowed: bool = True) -> None:
        model = self.model
        xla = xla_allowed and bool(self.model.jit_compile)
        if self.divided:
            batch_parts.check_divisible(model)
        split = self.micro_batches > 1 or (xla and self.divided)
        if split and not _applies_last(model, batch):
            why = "train_step must apply the model's optimizer once, and not use its weights after"
            if self.micro_batches > 1:
                raise UsageError(f"This model can't train on micro-batches: {why}.")
            warn(f"XLA is off for this model. For XLA on several ranks, {why}.")
            split = xla = False

        def traced(function: Callable[..., Any], xla: bool) -> Any:
            return as_graph(model, function, self.spec, xla)

        self.gradients, self.update = traced(self._gradients, xla), traced(self._update, xla)
        self.finish = traced(self._finish, xla=False)
        if split:
            self.run = traced(self._split, xla=False)
        else:
            self.run = traced(self._whole, xla)

    def _part(self, batch: Any, flags: tf.Tensor, exchanges: bool) -> Any:
        if not self.divided:
            return contextlib.nullcontext()
        return batch_parts.computing(self.model, batch, flags[0], exchanges)

    def _whole(self, batch: Any, flags: tf.Tensor) -> StepResult:
        """The all-reduce happens wherever `train_step` applies a distributed optimizer."""
        headers: list[tf.Tensor] = []
        graph = tf.compat.v1.get_default_graph()

        def apply(optimizer: keras.Optimizer, grads: Sequence[Any], variables: Any) -> Any:
            share = part.share if part else batch_parts.row_count(batch)
            header = _header(share, flags, optimizer, listener.loss, grads)
            if self.divided:
                layout = gradients.flat_gradients(optimizer, grads, variables)
                sent = gradients.weighted(layout.pack(grads), header)
                flat, header = gradients.all_reduce(optimizer, layout, sent)
                grads = layout.unpack(flat)
            if tf.compat.v1.get_default_graph() is graph:  # not inside a `tf.cond`
                headers.append(header)
            return apply_as_given(optimizer, grads, variables)

        with listening(Listener(apply)) as listener, self._part(batch, flags, True) as part:
            logs = train_step(self.model, batch)
        if headers:
            return logs, headers[-1]
        header = _header(1.0, flags, self.model.optimizer, None, [])
        return logs, job.total(header, "header", devices.current())

    def _split(self, batch: Any, flags: tf.Tensor) -> StepResult:
        logs, sent = self.gradients(batch, flags)
        return logs, self._finish(sent)

    def _gradients(self, batch: Any, flags: tf.Tensor) -> StepResult:
        calls: list[Any] = []

        def note(*call: Any) -> None:
            # The share is taken now, before any metric calls a loss.
            calls.append((*call, *batch_parts.other_share(part)))

        with listening(Listener(note)) as listener, self._part(batch, flags, False) as part:
            logs = train_step(self.model, batch)
        ((optimizer, grads, variables, share, self.summed),) = calls
        self.layout = gradients.flat_gradients(optimizer, grads, variables)
        own_share = part.share if share is None else share
        header = _header(own_share, flags, optimizer, listener.loss, grads)
        # Keras averages the parts' losses by their rows, which isn't the batch's loss then.
        by_rows = self.summed or not keras_patches.has_padded_labels()
        self.corrects_loss = share is not None and listener.loss is not None and by_rows
        if self.corrects_loss:
            loss = tf.cast(tf.reduce_mean(listener.loss), tf.float32)
            sums = tf.stack([loss * share, loss * part.rows, part.rows])
            header = tf.concat([header, tf.math.multiply_no_nan(sums, flags[0])], 0)
        return logs, gradients.weighted(self.layout.pack(grads), header)

    def _finish(self, sent: tf.Tensor) -> tf.Tensor:
        flat, header = gradients.all_reduce(self.model.optimizer, self.layout, sent, self.summed)
        self.update(flat)
        tracker = keras_private.loss_tracker(self.model)
        if self.corrects_loss and tracker is not None:
            if self.summed:
                loss = header[-3]
            else:
                loss = tf.math.divide_no_nan(header[-3], header[SHARE])
            counted = sent[-2]  # this rank's own
            rows = sent[-1]
            tracker.total.assign_add(tf.cast(rows * loss - counted, tracker.total.dtype))
        return header

    def _update(self, flat: tf.Tensor) -> None:
        apply_as_given(self.model.optimizer, self.layout.unpack(flat), self.layout.variables)


def _header(
    share: Any, flags: tf.Tensor, optimizer: Any, loss: Any, grads: Sequence[Any]
) -> tf.Tensor:
    """Where `train_step` doesn't call `scale_loss`, the gradients are checked instead."""
    if loss is None:
        probes = [grad for grad in grads if grad is not None]
    else:
        probes = [loss]
    sums = [tf.reduce_sum(tf.cast(getattr(p, "values", p), tf.float32)) for p in probes]
    bad = tf.where(tf.math.is_finite(tf.add_n(sums or [0.0])), 0.0, 1.0)
    mean = math.nan if loss is None else tf.reduce_mean(tf.cast(loss, tf.float32))
    rate = tf.cast(replicas.inner_optimizer(optimizer).learning_rate, tf.float32)
    weighted = tf.math.multiply_no_nan(tf.stack([mean, rate]), share)
    return tf.math.multiply_no_nan(tf.concat([[share, 1.0, 1.0, bad], weighted], 0), flags)


def _row_count(batch: Any) -> Any:
    first = batch[0] if isinstance(batch, tuple) else batch
    if not isinstance(first, tf.Tensor):
        first = tf.nest.flatten(first)[0]
    if not getattr(first, "shape", None):
        return None
    return first.shape[0]


@functools.cache
def _flags(real: bool, signalled: bool, stopping: bool) -> tf.Tensor:
    """The factors of the header's entries. An all-filler batch has no weight and no bad loss."""
    with tf.device(devices.current()):
        return tf.identity(np.array([real, signalled, stopping, real, real, real], np.float32))


def as_graph(model: keras.Model, body: Callable[..., Any], spec: Any, xla: bool) -> Any:
    """`body` as a `tf.function`. With a static `spec`, a short batch gets its own trace."""
    if model.run_eagerly:
        return body
    fields = tf.nest.flatten(spec)
    static = all(isinstance(f, tf.TensorSpec) and f.shape.is_fully_defined() for f in fields)
    return tf.function(body, autograph=False, reduce_retracing=not static, jit_compile=xla)


def _call_step(method: Callable[[Any], Any], batch: Any) -> Any:
    """A user's method may branch on tensors, so it alone goes through AutoGraph."""
    as_written = tf.executing_eagerly() or is_keras_own(method)
    if as_written:
        return method(batch)
    return with_autograph(method, batch)


def train_step(model: keras.Model, batch: Any) -> Any:
    return _call_step(model.train_step, batch)


def test_step(model: keras.Model, batch: Any) -> Any:
    return _call_step(model.test_step, batch)


def _applies_last(model: keras.Model, batch: Any) -> bool:
    """Whether the update can be put off until `train_step` has returned, with the same result.

    It can't if the step applies several optimizers, or goes on to use the new weights.
    """
    if is_keras_own(model.train_step):
        return bool(model.trainable_weights)
    verdicts = []

    def probe(batch: Any) -> None:
        graph = tf.compat.v1.get_default_graph()
        calls = []

        def note(optimizer: keras.Optimizer, *_: Any) -> None:
            direct = optimizer is model.optimizer and tf.compat.v1.get_default_graph() is graph
            calls.append(len(graph.get_operations()) if direct else None)

        with listening(Listener(note)):
            train_step(model, batch)
        if len(calls) != 1 or calls[0] is None:
            verdicts.append(False)
            return
        later = {op.name for op in graph.get_operations()[calls[0] :]}
        updated = model.trainable_variables + model.optimizer.variables
        handles = [graph.capture(v.value.handle) for v in updated if v.name != "learning_rate"]
        verdicts.append(not any(op.name in later for h in handles for op in h.consumers()))

    tf.function(probe, autograph=False).get_concrete_function(batch)
    return all(verdicts)


def spec_for(model: keras.Model, data: tf.data.Dataset) -> Any:
    """The `element_spec` of what `real_batches` yields."""
    if filler.can_drop_weights(model, data):
        return data.element_spec[:2]
    return data.element_spec


def real_batches(model: keras.Model, batches: Iterator[Any], data: object = None) -> Batches:
    """The batches without their filler, on the model's device.

    `data` is the dataset that they come from. Without it, nothing is read ahead.
    """
    if data is None:
        origin = keras_patches.origin_in_use()
    else:
        origin = origin_of(data)
    keeps_filler = filler.must_keep_filler_rows(model, origin)
    unweighted = filler.can_drop_weights(model, data)
    device = devices.current()

    def prepare(batch: Any) -> tuple[Any, int]:
        cut, real = filler.remove_filler(batch, origin)
        if not keeps_filler:
            batch = cut
        return batch[:2] if unweighted else batch, real

    def fetch(_: object) -> tuple[Any, int] | None:
        for batch, real in map(prepare, batches):
            with tf.device(device):
                return tf.nest.map_structure(_copy_to_device, batch), real
        return None

    if device == job.CPU or data is None or (origin and not origin.background):
        yield from map(prepare, batches)
        return
    fetched: Any = threaded_map(fetch, itertools.repeat(None), 1, depth=_AHEAD + 1, name="prefetch")
    with closing(fetched):
        yield from itertools.takewhile(bool, fetched)


def _copy_to_device(field: Any) -> Any:
    numeric = isinstance(field, tf.Tensor) and field.dtype not in (tf.string, tf.variant)
    return tf.identity(field) if numeric else field


def fetch_later(tensor: tf.Tensor) -> Callable[[], np.ndarray]:
    """A function that gives the tensor's value, and waits only if that isn't computed yet."""
    if devices.current() == job.CPU:
        return tensor.numpy
    return _result_reader().submit(tensor.numpy).result


@functools.cache
def _result_reader() -> Executor:
    return thread_pool(1, "results")
