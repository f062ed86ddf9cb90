"""What a `tf.data.Dataset` can tell about the pipeline that it came from."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import tensorflow as tf

_PREFIX = "tfpipe "


@dataclass(frozen=True)
class Origin:
    """It is stored in the dataset's options, which every dataset derived from it inherits.

    Attributes:
        rank, ranks: Whose share this is, and among how many the data is divided.
        supervised: Batches are `(x, y, weight)`, with filler marked as `filler.py` describes.
        lockstep: Reading talks to the other ranks, so nothing may read ahead.
        facts: What decides the batches, and so must be equal on all ranks.
        planned: It is a `Pipeline`'s, so all ranks take the same steps.
    """

    rank: int
    ranks: int
    supervised: bool
    lockstep: bool
    facts: dict[str, Any]
    planned: bool = True

    def as_name(self) -> str:
        return _PREFIX + json.dumps(asdict(self), default=int)


def origin_of(data: object, planned: bool = True) -> Origin | None:
    """None for a user's own data, and for data without a plan unless `planned` is false."""
    name = data.options().dataset_name if isinstance(data, tf.data.Dataset) else None
    if not name or not name.startswith(_PREFIX):
        return None
    origin = Origin(**json.loads(name.removeprefix(_PREFIX)))
    return origin if origin.planned or not planned else None
