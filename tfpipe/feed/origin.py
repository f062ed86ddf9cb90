"""What a `tf.data.Dataset` can tell about the pipeline that it came from."""

import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tensorflow as tf


@dataclass(frozen=True)
class Origin:
    """Describes a dataset that tfpipe returns, as an attribute of it.

    Attributes:
        rank, ranks: Whose share this is, and among how many the data is divided.
        facts: What decides the batches, and so must be equal on all ranks.
        planned: It is a `Pipeline`'s, so all ranks take the same steps.
        supervised: Batches are `(x, y, weight)`, with filler marked by a weight of -0.0.
        unit_weights: The weights only mark filler.
        padded_labels: A row has several labels, and the weights say which of them exist.
        packed: A row holds several examples, and filler rows hold none.
        background: Another thread may read it ahead.
        has_filler: Some batch may hold filler rows.
        has_gaps: Examples may be skipped or left out, so even a global batch may be all filler.
        classes: What the labels' numbers stand for.
    """

    rank: int
    ranks: int
    facts: dict[str, Any]
    planned: bool = True
    supervised: bool = False
    unit_weights: bool = False
    padded_labels: bool = False
    packed: bool = False
    background: bool = True
    has_filler: bool = False
    has_gaps: bool = False
    classes: tuple[Any, ...] | None = None

    def attach(self, dataset: "tf.data.Dataset") -> "tf.data.Dataset":
        dataset.tfpipe_origin = self
        return dataset

    def note(self, batch: Any) -> None:
        """Lets `origin_of_weights` recognise a batch that a Python loop has taken."""
        if type(batch) is tuple and len(batch) == 3:
            weights = _first(batch[2])
            key = id(weights)
            with suppress(TypeError):  # a map may have made them anything
                _taken[key] = self, weakref.ref(weights, lambda _: _taken.pop(key, None))


_taken: dict[int, tuple[Origin, object]] = {}  # by the id of weights that are still alive


def origin_of_weights(weights: Any) -> Origin | None:
    """The origin of a single batch's weights. It is None for any that the user made."""
    noted = _taken.get(id(_first(weights)))
    return noted and noted[0]


def _first(weights: Any) -> Any:
    if not isinstance(weights, dict):
        return weights
    return next(iter(weights.values()), None)


def origin_of(data: object, planned: bool = True) -> Origin | None:
    """The origin of `data`, or of a dataset that it was derived from.

    It is None for a user's own dataset, and for one without a plan unless `planned` is false.
    """
    import tensorflow as tf

    from tfpipe.feed import tf_private

    waiting = [data] if isinstance(data, tf.data.Dataset) else []
    while waiting:
        dataset = waiting.pop()
        origin = getattr(dataset, "tfpipe_origin", None)
        if origin is None:
            waiting += tf_private.inputs_of(dataset)
        elif origin.planned or not planned:
            # A user's own `map` may have changed the weights.
            if dataset is data:
                return origin
            return replace(origin, unit_weights=False)
    return None
