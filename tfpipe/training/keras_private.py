"""Every use of Keras's private names. setup.cfg bounds the versions that it was tested on."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.losses import loss as keras_loss

Method = Callable[..., Any]

RESULTS_METHOD = "_get_metrics_result_or_logs"  # called after each pass, before the callbacks
EMA_SWAPPED = "_ema_weights_in_model"  # what `SwapEMAWeights` remembers


def wrap(owner: Any, name: str, around: Method) -> None:
    """Replaces a method with `around(original, *args, **kwargs)`.

    In `model.fit(data.supervised(...))`, Python has looked `fit` up before this runs. So where
    Keras decorates a method, the function inside the decorator is replaced.
    """
    method = getattr(owner, name)
    inner = None
    if name in ("fit", "evaluate"):
        inner = getattr(method, "__wrapped__", None)
    cells = []
    if inner:
        cells = [cell for cell in method.__closure__ or () if cell.cell_contents is inner]
    original = cells[0].cell_contents if cells else method

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if cells:
        cells[0].cell_contents = wrapper
    else:
        setattr(owner, name, wrapper)


def wrap_loss_reduction(around: Method) -> None:
    """Every loss ends in `(values, sample_weight, mask=, reduction=, dtype=)`."""
    wrap(keras_loss, "reduce_weighted_values", around)


def wrap_moments(around: Method) -> None:
    """BatchNorm finds a batch's mean and variance with `(layer, inputs, mask)`."""
    wrap(keras.layers.BatchNormalization, "_moments", around)


def is_keras_own(method: Callable[..., Any]) -> bool:
    return getattr(method, "__module__", "").startswith("keras.src.")


def reuses_validation_data(arguments: dict[str, Any]) -> bool:
    """Whether `fit` calls `evaluate`, which then takes the data that `fit` was given."""
    return bool(arguments.get("_use_cached_eval_dataset"))


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return model._flatten_layers()


def compile_token(model: keras.Model) -> object:
    """An object that each `compile` replaces."""
    return model._compile_config


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Those of the last `compile`, also after `uncompile`. Empty if there was none."""
    return dict(getattr(getattr(model, "_compile_config", None), "config", {}))


def uncompile(model: keras.Model) -> None:
    """Keeps the optimizer and the loss out of the file of a model that holds this one."""
    model.compiled = False
    for name in ("optimizer", "loss", "_compile_loss", "_compile_metrics"):
        setattr(model, name, None)


def compiled_loss(model: keras.Model) -> Any:
    return getattr(model, "_compile_loss", None)


def compiled_metrics(model: keras.Model) -> Any:
    return getattr(model, "_compile_metrics", None)


def loss_tracker(model: keras.Model) -> Any:
    """The mean that is reported as `loss`."""
    return getattr(model, "_loss_tracker", None)


def reductions(compiled: Any) -> list[str | None]:
    """Those of the losses in a `compiled_loss` that is built."""
    return [flat.loss.reduction for flat in compiled._flat_losses]


def metrics_by_output(compiled: Any, y: Any, predicted: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    """For each output of a `compiled_metrics`: its metrics, weighted metrics, label and value."""
    lists = compiled._flat_metrics, compiled._flat_weighted_metrics
    return zip(*lists, compiled._flatten_y(y), compiled._flatten_y(predicted), strict=False)


def as_evaluate_returns(model: keras.Model, results: Any) -> Any:
    return model._flatten_metrics_in_order(results)


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return optimizer._trainable_variables


def copy_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """An optimizer's config lacks what `exclude_from_weight_decay` was given."""
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def accumulators(optimizer: keras.Optimizer | None) -> list[keras.Variable]:
    return getattr(optimizer, "_accumulated_gradients", [])


def accumulator_of(optimizer: keras.Optimizer, variable: keras.Variable) -> keras.Variable:
    return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]


def steps_taken(optimizer: keras.Optimizer) -> keras.Variable:
    """Unlike `iterations`, it also counts the steps that only accumulate."""
    return optimizer._iterations


def choose_direction(callback: keras.callbacks.Callback) -> None:
    """Makes a callback decide whether its figure should rise or fall."""
    callback._set_monitor_op()
