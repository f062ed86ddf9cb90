"""What a `tf.data.Dataset` can tell about the pipeline that it came from."""

from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf


@dataclass(frozen=True)
class Origin:
    """Describes a dataset that tfpipe returns, as an attribute of it.

    Attributes:
        rank, ranks: Whose share this is, and among how many the data is divided.
        facts: What decides the batches, and so must be equal on all ranks.
        planned: It is a `Pipeline`'s, so all ranks take the same steps.
        supervised: Batches are `(x, y, weight)`, with filler marked as `filler.py` describes.
        unit_weights: The weights only mark filler.
        padded_labels: A row has several labels, and the weights say which of them exist.
        packed: A row holds several examples, and filler rows hold none.
        background: Another thread may read it ahead.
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

    def attach(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        dataset.tfpipe_origin = self
        return dataset


def origin_of(data: object, planned: bool = True) -> Origin | None:
    """The origin of `data`, or of a dataset that it was derived from.

    It is None for a user's own dataset, and for one without a plan unless `planned` is false.
    """
    waiting = [data] if isinstance(data, tf.data.Dataset) else []
    while waiting:
        dataset = waiting.pop()
        origin = getattr(dataset, "tfpipe_origin", None)
        if origin is None:
            waiting += dataset._inputs()
        elif origin.planned or not planned:
            # A user's own `map` may have changed the weights.
            return origin if dataset is data else replace(origin, unit_weights=False)
    return None
