"""All that tfpipe changes in Keras. setup.cfg bounds the versions that this was tested on.

Keras tells an optimizer nothing about its model, so methods of `keras.Model` are wrapped. The
wrappers only pass a call on, unless the optimizer is distributed or the data is a pipeline's.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras.src.losses import loss as keras_loss

from tfpipe.errors import UsageError, data_errors
from tfpipe.feed import filler, padded_labels
from tfpipe.feed.origin import origin_of

Method = Callable[..., Any]

_MODEL_METHODS = ("fit", "evaluate", "make_train_function", "_get_metrics_result_or_logs")
_for_distributed: dict[str, Method] = {}


def is_distributed(optimizer: object) -> bool:
    return "apply" in getattr(optimizer, "__dict__", ())


def distribute(optimizer: keras.Optimizer, methods: Mapping[str, Method]) -> None:
    """Replaces the optimizer's `apply` and `scale_loss`, and `_MODEL_METHODS` of its models.

    The first two get the optimizer. The others get Keras's method, the model and its arguments.
    """
    install()
    _for_distributed.update(methods)
    for name in ("apply", "scale_loss"):
        setattr(optimizer, name, functools.partial(methods[name], optimizer))


def _wrap(owner: Any, name: str, around: Method) -> None:
    """Replaces a method with `around(original, *args, **kwargs)`.

    In `model.fit(data.supervised(...))`, Python has looked `fit` up before this runs. So where
    Keras decorates a method, the function inside the decorator is replaced.
    """
    method = getattr(owner, name)
    inner = getattr(method, "__wrapped__", None) if name in ("fit", "evaluate") else None
    cells = (
        [cell for cell in method.__closure__ or () if cell.cell_contents is inner] if inner else []
    )
    original = cells[0].cell_contents if cells else method

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if cells:
        cells[0].cell_contents = wrapper
    else:
        setattr(owner, name, wrapper)


@functools.cache
def install() -> None:
    for name in _MODEL_METHODS:
        if hasattr(keras.Model, name):
            _wrap(keras.Model, name, functools.partial(_model_method, name))
    _wrap(keras.optimizers.LossScaleOptimizer, "__init__", _loss_scaler)
    _wrap(keras_loss, "reduce_weighted_values", _reduce_loss)


def _model_method(name: str, original: Method, /, *args: Any, **kwargs: Any) -> Any:
    distributed = is_distributed(getattr(args[0], "optimizer", None))
    if not distributed and name not in ("fit", "evaluate"):
        return original(*args, **kwargs)
    given = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    given |= given.pop("kwargs", {})
    model, origin = given.pop("self"), origin_of(given.get("x"))
    padded_labels.adopt(model, given.get("x"), given.get("validation_data"))
    if origin and name == "fit":
        given["shuffle"] = False  # the plan has shuffled, and Keras would warn that it can't
        if origin.supervised and given.get("class_weight") is not None:
            raise UsageError(
                "class_weight= can't be combined with a pipeline's own weights. Add a "
                "`sample_weight` field with map(), before supervised(): it weighs each row."
            )
    if distributed:
        with data_errors():
            return _for_distributed[name](original, model, given)
    return original(model, **without_filler(model, given, name))


def without_filler(model: keras.Model, given: dict[str, Any], method: str) -> dict[str, Any]:
    """The arguments of `fit` or `evaluate`, for Keras's own loop."""
    if given.get("_use_cached_eval_dataset"):  # `fit` validates on what it was given at its start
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
    ranks = [getattr(tensor, "ndim", None) or 0 for tensor in (values, sample_weight)]
    extra = tuple(range(max(ranks[0], 1), ranks[1]))
    if len(extra) > 1 and all(sample_weight.shape[axis] == 1 for axis in extra):
        sample_weight = keras.ops.squeeze(sample_weight, extra)
    if padded_labels.computing() and kwargs.get("reduction") in padded_labels.MEANS:
        kwargs["reduction"] = "mean_with_sample_weight"
    return original(values, sample_weight, **kwargs)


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
        _wrap(keras.Optimizer, name, check)
