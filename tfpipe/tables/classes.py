"""A builder's `classes`, and whether a test set numbers them as the training set did."""

import weakref
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from tfpipe.arguments import listed_values
from tfpipe.errors import UsageError

# The classes of the pipeline that each Keras model was last trained on.
trained_on: "weakref.WeakKeyDictionary[Any, tuple[object, ...]]" = weakref.WeakKeyDictionary()


def checked_classes(given: Any) -> list[Any] | None:
    """The user's `classes`, in the order of their numbers."""
    if given is None:
        return None
    if isinstance(given, Mapping) and any(
        isinstance(number, Integral) and number != place
        for place, number in enumerate(given.values())
    ):
        raise UsageError(
            "classes is a list of names in the order of their numbers. For a dict of numbers, "
            "pass sorted(classes, key=classes.get)."
        )
    classes = listed_values("classes", given)
    if len(set(map(str, classes))) < len(classes):
        raise UsageError("classes names a class twice.")
    return classes


def check_same_classes(trained: Sequence[object] | None, now: Sequence[object] | None) -> None:
    if not (trained and now) or isinstance(trained[0], str) != isinstance(now[0], str):
        return  # labels that are numbers already may stand for any names
    for number, (before, name) in enumerate(zip(trained, now, strict=False)):
        if before != name:
            raise UsageError(
                "The validation or test set numbers its classes otherwise than the training set: "
                f"pass it classes=train.classes. Class {number} was {before!r}, and is {name!r}."
            )
