"""Whether a test set numbers its classes as the model's training set did."""

import weakref
from collections.abc import Sequence
from typing import Any

from tfpipe.errors import UsageError

# The classes of the pipeline that each Keras model was last trained on.
trained_on: "weakref.WeakKeyDictionary[Any, tuple[object, ...]]" = weakref.WeakKeyDictionary()


def check_same_classes(trained: Sequence[object] | None, now: Sequence[object] | None) -> None:
    if not (trained and now) or isinstance(trained[0], str) != isinstance(now[0], str):
        return  # labels that are numbers already may stand for any names
    for number, (before, name) in enumerate(zip(trained, now, strict=False)):
        if before != name:
            raise UsageError(
                "The validation or test set numbers its classes otherwise than the training set: "
                f"pass it classes=train.classes. Class {number} was {before!r}, and is {name!r}."
            )
