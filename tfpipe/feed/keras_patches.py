"""All that tfpipe changes in Keras.

Keras tells an optimizer nothing about its model, so methods of `keras.Model` are wrapped. Every
wrapper only passes its call on, unless the optimizer is distributed or the data is a pipeline's.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

from tfpipe.errors import UsageError, data_errors
from tfpipe.feed import filler, in_use, keras_private, padded_labels
from tfpipe.feed.keras_private import Method, wrap
from tfpipe.feed.origin import Origin, origin_of, origin_of_weights

_LOOPS, _ON_BATCH = ("fit", "evaluate"), ("train_on_batch", "test_on_batch")
_for_distributed: dict[str, Method] = {}
_alone = ContextVar("alone", default=False)  # while a model that isn't distributed is in use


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
        if hasattr(keras.Model, name):
            wrap(keras.Model, name, functools.partial(_if_distributed, name))
    wrap(keras.optimizers.LossScaleOptimizer, "__init__", _loss_scaler)
    keras_private.wrap_loss_reduction(_reduce_loss)
    keras_private.wrap_moments(_moments)


@contextmanager
def using(model: keras.Model, origin: Origin | None, training: bool) -> Iterator[None]:
    """Inside, the model trains or is evaluated on data of that origin."""
    if origin and origin.padded_labels:
        padded_labels.adopt(model)
    token = _alone.set(not is_distributed(getattr(model, "optimizer", None)))
    try:
        with in_use.using(model, origin, training):
            yield
    finally:
        _alone.reset(token)


def _arguments(original: Method, args: Any, kwargs: Any) -> tuple[keras.Model, dict[str, Any]]:
    given = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    given |= given.pop("kwargs", {})
    return given.pop("self"), given


def _if_distributed(name: str, original: Method, /, *args: Any, **kwargs: Any) -> Any:
    if not is_distributed(getattr(args[0], "optimizer", None)):
        return original(*args, **kwargs)
    return _for_distributed[name](original, *_arguments(original, args, kwargs))


def _on_data(name: str, original: Method, /, *args: Any, **kwargs: Any) -> Any:
    model, given = _arguments(original, args, kwargs)
    distributed = is_distributed(getattr(model, "optimizer", None))
    training = name in ("fit", "train_on_batch")
    if name in _ON_BATCH:
        origin = origin_of_weights(given.get("sample_weight"))
        # A distributed step removes the filler itself, since a rank may have nothing else.
        if origin and not (distributed and training) and not filler.stays(model, origin):
            names = "x", "y", "sample_weight"
            batch, _ = filler.cut(tuple(map(given.get, names)), origin)
            given |= dict(zip(names, batch, strict=True))
        with using(model, origin, training):
            return original(model, **given)

    origin = origin_of(given.get("x"))
    for data in (given.get("x"), given.get("validation_data")):
        filler.check_still_marked(data)
    if origin and training:
        given["shuffle"] = False  # the plan has shuffled, and Keras would warn that it can't
        if origin.supervised and given.get("class_weight") is not None:
            raise UsageError(
                "class_weight= can't be combined with a pipeline's own weights. Add a "
                "`sample_weight` field with map(), before supervised(): it weighs each row."
            )
        if held_out := origin_of(given.get("validation_data")):
            in_use.check_same_classes(origin.classes, held_out.classes)
    with using(model, origin, training):
        if distributed:
            with data_errors():
                return _for_distributed[name](original, model, given)
        return original(model, **without_filler(model, given, name))


def without_filler(model: keras.Model, given: dict[str, Any], method: str) -> dict[str, Any]:
    """The arguments of `fit` or `evaluate`, for Keras's own loop."""
    if keras_private.reuses_validation_data(given):
        return given
    return given | {
        key: filler.cut_dataset(given[key], model, training=(method, key) == ("fit", "x"))
        for key in given.keys() & {"x", "validation_data"}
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
    if in_use.origin() or origin_of_weights(sample_weight):
        ranks = [getattr(tensor, "ndim", None) or 0 for tensor in (values, sample_weight)]
        extra = tuple(range(max(ranks[0], 1), ranks[1]))
        if len(extra) > 1 and all(sample_weight.shape[axis] == 1 for axis in extra):
            sample_weight = keras.ops.squeeze(sample_weight, extra)
    if padded_labels.computing() and kwargs.get("reduction") in padded_labels.MEANS:
        kwargs["reduction"] = "mean_with_sample_weight"
    if of_a_part := _for_distributed.get("reduce_loss"):
        return of_a_part(original, values, sample_weight, **kwargs)
    return original(values, sample_weight, **kwargs)


def _moments(original: Method, *args: Any) -> Any:
    of_all_ranks = _for_distributed.get("moments")
    return of_all_ranks(original, *args) if of_all_ranks and not _alone.get() else original(*args)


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
