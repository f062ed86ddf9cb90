"""The wrappers around Keras's methods, and what they do for a pipeline's data.

Keras tells an optimizer nothing about its model, so methods of `keras.Model` are wrapped. Every
wrapper only passes its call on, unless the optimizer is distributed or the data is a pipeline's.

For padded labels, the compiled loss and metrics become means over the labels that exist. Keras's
usual loss divides by all places in a batch, so it would shrink with the width. Keras also averages
batches by their rows, and gives `metrics=` no weights.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tfpipe.errors import UsageError, data_errors
from tfpipe.feed.bridge import no_autograph
from tfpipe.feed.origin import Origin, origin_of, origin_of_weights
from tfpipe.tables.classes import check_same_classes, trained_on
from tfpipe.training import filler, keras_private
from tfpipe.training.keras_private import Method, wrap

_LOOPS = ("fit", "evaluate")
_ON_BATCH = ("train_on_batch", "test_on_batch")
_for_distributed: dict[str, Method] = {}
_alone = ContextVar("alone", default=False)  # while a model that isn't distributed is in use

_origin_in_use: ContextVar[Origin | None] = ContextVar("origin", default=None)
# For each model: the kind of data that each of its functions was traced for.
_traced_for: "weakref.WeakKeyDictionary[keras.Model, dict[str, object]]"
_traced_for = weakref.WeakKeyDictionary()

MEANS = ("sum_over_batch_size", "mean")
SUMS = ("sum", "none", None)


def is_distributed(optimizer: object) -> bool:
    return getattr(optimizer, "tfpipe_distributed", False)


def distribute(optimizer: keras.Optimizer, methods: Mapping[str, Method]) -> None:
    """Replaces the optimizer's `apply` and `scale_loss`, and other `methods` of its models.

    The first two get the optimizer. `reduce_loss` and `moments` get Keras's function and its
    arguments. The others get Keras's method, the model and a dict of the arguments.
    """
    install()
    _for_distributed.update(methods)
    optimizer.tfpipe_distributed = True
    for name in ("apply", "scale_loss"):
        setattr(optimizer, name, functools.partial(methods[name], optimizer))


@functools.cache
def install() -> None:
    for name in (*_LOOPS, *_ON_BATCH):
        wrap(keras.Model, name, functools.partial(_on_data, name))
    for name in ("make_train_function", keras_private.RESULTS_METHOD):
        if hasattr(keras.Model, name):  # JAX's and PyTorch's trainers lack some
            wrap(keras.Model, name, functools.partial(_if_distributed, name))
    wrap(keras.optimizers.LossScaleOptimizer, "__init__", _loss_scaler)
    keras_private.wrap_loss_reduction(_reduce_loss)
    keras_private.wrap_moments(_moments)


@contextmanager
def using(model: keras.Model, origin: Origin | None, training: bool) -> Iterator[None]:
    """Inside, the model trains or is evaluated on data of that origin."""
    if origin and origin.padded_labels:
        _patch_for_padded_labels(model)
    token = _alone.set(not is_distributed(getattr(model, "optimizer", None)))
    try:
        with _using_origin(model, origin, training):
            yield
    finally:
        _alone.reset(token)


def _model_and_arguments(
    original: Method, args: Any, kwargs: Any
) -> tuple[keras.Model, dict[str, Any]]:
    arguments = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    arguments |= arguments.pop("kwargs", {})
    return arguments.pop("self"), arguments


def _if_distributed(name: str, original: Method, /, *args: Any, **kwargs: Any) -> Any:
    if not is_distributed(getattr(args[0], "optimizer", None)):
        return original(*args, **kwargs)
    return _for_distributed[name](original, *_model_and_arguments(original, args, kwargs))


def _on_data(name: str, original: Method, /, *args: Any, **kwargs: Any) -> Any:
    model, arguments = _model_and_arguments(original, args, kwargs)
    distributed = is_distributed(getattr(model, "optimizer", None))
    training = name in ("fit", "train_on_batch")
    if name in _ON_BATCH:
        origin = origin_of_weights(arguments.get("sample_weight"))
        # A distributed step removes the filler itself, since a rank may have nothing else.
        step_removes_it = distributed and training
        if origin and not step_removes_it and not filler.must_keep_filler_rows(model, origin):
            names = "x", "y", "sample_weight"
            batch, _ = filler.remove_filler(tuple(map(arguments.get, names)), origin)
            arguments |= dict(zip(names, batch, strict=True))
        with using(model, origin, training):
            return original(model, **arguments)

    origin = origin_of(arguments.get("x"))
    for data in (arguments.get("x"), arguments.get("validation_data")):
        filler.check_still_marked(data)
    if origin and training:
        arguments["shuffle"] = False  # the plan has shuffled, and Keras would warn that it can't
        if origin.supervised and arguments.get("class_weight") is not None:
            raise UsageError(
                "class_weight= can't be combined with a pipeline's own weights. Add a "
                "`sample_weight` field with map(), before supervised(): it weighs each row."
            )
        held_out = origin_of(arguments.get("validation_data"))
        if held_out:
            check_same_classes(origin.classes, held_out.classes)
    with using(model, origin, training):
        if distributed:
            with data_errors():
                return _for_distributed[name](original, model, arguments)
        return original(model, **without_filler(model, arguments, name))


def without_filler(model: keras.Model, arguments: dict[str, Any], method: str) -> dict[str, Any]:
    """The arguments of `fit` or `evaluate`, for Keras's own loop."""
    if keras_private.reuses_validation_data(arguments):
        return arguments
    return arguments | {
        key: filler.remove_filler_in_graph(
            arguments[key], model, training=(method, key) == ("fit", "x")
        )
        for key in arguments.keys() & {"x", "validation_data"}
    }


def _loss_scaler(original: Method, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
    """The scaler must see the averaged gradients, or one rank would skip an overflow alone."""
    original(scaler, *args, **kwargs)
    if is_distributed(scaler.inner_optimizer):
        distribute(scaler, _for_distributed)


def _reduce_loss(original: Method, values: Any, sample_weight: Any = None, **kwargs: Any) -> Any:
    """Fits the weights to the loss's shape, and averages padded labels by their weights.

    Weights of the shape (rows, 1, 1, 1) suit a loss for each pixel. With a loss for each row, such
    as Dice, Keras would multiply every row's loss by every row's weight.
    """
    if origin_in_use() or origin_of_weights(sample_weight):
        ranks = [getattr(tensor, "ndim", None) or 0 for tensor in (values, sample_weight)]
        extra = tuple(range(max(ranks[0], 1), ranks[1]))
        if len(extra) > 1 and all(sample_weight.shape[axis] == 1 for axis in extra):
            sample_weight = keras.ops.squeeze(sample_weight, extra)
        elif len(extra) > 1 and has_padded_labels():
            raise UsageError(
                "The masks have a label to ignore, but the loss gives no value for each voxel, so "
                "it would take those voxels for background. Use one that does, such as a "
                "cross-entropy, or compute yours from the weights in the model's compute_loss."
            )
    if _computing_padded_loss() and kwargs.get("reduction") in MEANS:
        kwargs["reduction"] = "mean_with_sample_weight"
    of_a_part = _for_distributed.get("reduce_loss")
    if of_a_part:
        return of_a_part(original, values, sample_weight, **kwargs)
    return original(values, sample_weight, **kwargs)


def _moments(original: Method, *args: Any) -> Any:
    of_all_ranks = _for_distributed.get("moments")
    if of_all_ranks and not _alone.get():
        return of_all_ranks(original, *args)
    return original(*args)


def check_not_horovods(optimizer: object) -> None:
    if any(kind.__module__.startswith("horovod.") for kind in type(optimizer).__mro__):
        raise UsageError(
            "Horovod's DistributedOptimizer averages nothing under Keras 3, so each rank would "
            "train alone. Use tfpipe.distribute(optimizer) in its place."
        )


@functools.cache
def refuse_horovods_optimizer() -> None:
    def check(original: Method, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        check_not_horovods(optimizer)
        return original(optimizer, *args, **kwargs)

    for name in ("__init__", "build"):  # `build`, for one that was made before `tfpipe.init`
        wrap(keras.Optimizer, name, check)


def origin_in_use() -> Origin | None:
    return _origin_in_use.get()


def has_padded_labels() -> bool:
    current = origin_in_use()
    return bool(current and current.padded_labels)


def trace_key() -> object:
    """All about the data in use that changes how a step is traced."""
    return (has_padded_labels(),) if origin_in_use() else None


@contextmanager
def _using_origin(model: keras.Model, data: Origin | None, training: bool) -> Iterator[None]:
    """Inside, the model trains on that data, or is evaluated on it."""
    token = _origin_in_use.set(data)
    try:
        function = "train_function" if training else "test_function"
        if data or model in _traced_for:
            traced_for = _traced_for.setdefault(model, {})
            if traced_for.get(function) != trace_key():
                traced_for[function] = trace_key()
                setattr(model, function, None)
        if training and data and data.classes:
            trained_on[model] = data.classes
        elif training:
            trained_on.pop(model, None)
        elif data:
            check_same_classes(trained_on.get(model), data.classes)
        yield
    finally:
        _origin_in_use.reset(token)


class _LossInProgress(threading.local):
    """What the step that is being traced, or run eagerly, has passed to the loss."""

    computing = False
    count: Any = None


_loss_in_progress = _LossInProgress()


def _computing_padded_loss() -> bool:
    return _loss_in_progress.computing


def _patch_for_padded_labels(model: keras.Model) -> None:
    """Patches the compiled loss and metrics. They change only while padded labels are in use."""
    loss = keras_private.compiled_loss(model)
    metrics = keras_private.compiled_metrics(model)
    if loss is None or "call" in vars(loss):
        return
    loss.call = no_autograph(partial(_padded_loss, loss, keras_private.loss_tracker(model)))
    if metrics is not None:
        metrics.update_state = no_autograph(partial(_padded_metrics, metrics))


def _label_weights(sample_weight: Any) -> Any:
    """The first output's weights if it has one for each label, and otherwise None."""
    first = next((w for w in tf.nest.flatten(sample_weight) if w is not None), None)
    for_each_label = first is not None and first.ndim >= 2
    if for_each_label and has_padded_labels():
        return first
    return None


def _padded_loss(loss: Any, tracker: Any, y: Any, predicted: Any, sample_weight: Any = None) -> Any:
    _loss_in_progress.count = None
    weights = _label_weights(sample_weight)
    if weights is None:
        return type(loss).call(loss, y, predicted, sample_weight)
    y, predicted = _with_last_axis(y, predicted, weights)
    if not loss.built:
        loss.build(y, predicted)
    if not any(reduction in SUMS for reduction in keras_private.reductions(loss)):
        _loss_in_progress.count = tf.reduce_sum(weights)
    for mean in (tracker, *loss.metrics):
        mean.update_state = no_autograph(partial(_update_by_label_count, mean))
    _loss_in_progress.computing = True
    try:
        return type(loss).call(loss, y, predicted, sample_weight)
    except ValueError as error:
        if isinstance(error.__cause__, UsageError):  # Keras has put its own words around it
            raise error.__cause__ from None
        raise
    finally:
        _loss_in_progress.computing = False


def _update_by_label_count(mean: keras.metrics.Mean, value: Any, sample_weight: Any = None) -> None:
    """Updates a mean so that each batch counts by its number of labels."""
    count = _loss_in_progress.count
    # A count from another trace is of no use.
    if count is not None and getattr(count, "graph", None) is getattr(value, "graph", None):
        sample_weight = count
    type(mean).update_state(mean, value, sample_weight)


def _padded_metrics(metrics: Any, y: Any, predicted: Any, sample_weight: Any = None) -> None:
    weights = _label_weights(sample_weight)
    if weights is None:
        return type(metrics).update_state(metrics, y, predicted, sample_weight)
    y, predicted = _with_last_axis(y, predicted, weights)
    if not metrics.built:
        metrics.build(y, predicted)
    for unweighted, weighted, label, output in keras_private.metrics_by_output(
        metrics, y, predicted
    ):
        extra = [None] * (label.ndim - weights.ndim)
        weight = weights[(..., *extra)]
        if unweighted:
            unweighted.update_state(label, output, tf.cast(weight != 0, weight.dtype))
        if weighted:
            weighted.update_state(label, output, weight)


def _with_last_axis(y: Any, predicted: Any, weight: tf.Tensor) -> tuple[Any, Any]:
    """Adds a last axis where there is one output for each label, as from a sigmoid.

    Keras averages over the last axis, which would otherwise be the padded one.
    """
    if tf.nest.is_nested(y) or tf.nest.is_nested(predicted) or y.ndim != weight.ndim or y.ndim > 2:
        return y, predicted
    if predicted.ndim == y.ndim:
        return y[..., None], predicted[..., None]
    return (y[..., None] if predicted.shape[-1] == 1 else y), predicted
