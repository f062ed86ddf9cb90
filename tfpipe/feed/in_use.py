"""Whether Keras is now computing on a pipeline's data. If it isn't, tfpipe changes nothing."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import keras

from tfpipe.errors import UsageError
from tfpipe.feed.origin import Origin

_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)
# For each model: the kind of data that each of its functions was traced for, and its classes.
_traced_for: "weakref.WeakKeyDictionary[keras.Model, dict[str, object]]"
_traced_for = weakref.WeakKeyDictionary()
_trained_on: "weakref.WeakKeyDictionary[keras.Model, tuple[object, ...]]"
_trained_on = weakref.WeakKeyDictionary()


def origin() -> Origin | None:
    return _origin.get()


def has_padded_labels() -> bool:
    current = origin()
    return bool(current and current.padded_labels)


def kind() -> object:
    """All about the data in use that changes how a step is traced."""
    return (has_padded_labels(),) if origin() else None


@contextmanager
def using(model: keras.Model, data: Origin | None, training: bool) -> Iterator[None]:
    """Inside, the model trains on that data, or is evaluated on it."""
    token = _origin.set(data)
    try:
        function = "train_function" if training else "test_function"
        if data or model in _traced_for:
            traced_for = _traced_for.setdefault(model, {})
            if traced_for.get(function) != kind():
                traced_for[function] = kind()
                setattr(model, function, None)
        if training and data and data.classes:
            _trained_on[model] = data.classes
        elif training:
            _trained_on.pop(model, None)
        elif data:
            check_same_classes(_trained_on.get(model), data.classes)
        yield
    finally:
        _origin.reset(token)


def check_same_classes(trained: tuple[object, ...] | None, now: tuple[object, ...] | None) -> None:
    if not (trained and now) or isinstance(trained[0], str) != isinstance(now[0], str):
        return  # labels that are numbers already may stand for any names
    if any(a != b for a, b in zip(trained, now, strict=False)):
        raise UsageError(
            "The validation or test set numbers its classes otherwise than the training set: "
            "pass it classes=train.classes."
        )
