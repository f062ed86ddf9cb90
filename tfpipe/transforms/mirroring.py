"""What a mirror image does to masks that tell left from right."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfpipe.core.steps import Context
from tfpipe.errors import UsageError
from tfpipe.imaging import sides
from tfpipe.imaging.sides import Pair, Pairs
from tfpipe.transforms import amounts
from tfpipe.transforms.pictures import Pictures, prepared_as


class SideSwap:
    """Swaps labels, the channels of regions, and whole masks. It is false if it swaps nothing."""

    def __init__(self, context: Context, pictures: Pictures, given: Pairs | None) -> None:
        """Without `given` pairs, the names of the data set's labels and of the masks decide."""
        self.labels: dict[str, list[Pair]] = {}
        self.channels: dict[str, list[int]] = {}
        if given is None:
            self.masks, doubts = sides.named_pairs(pictures.masks)
            if self.masks:  # as in a stereo pair, each may belong to an image of its own
                doubts += itertools.chain(*sides.named_pairs(pictures.images)[0])
            of_labels = {}
            for name in pictures.masks:
                of_labels[name] = _of_all_parts(context, name, "pairs")
                doubts += _of_all_parts(context, name, "unpaired") or []
            if doubts:
                raise sides.in_doubt(doubts, "mirror other axes only")
        else:
            self.masks = sides.of_masks(given, pictures.masks)
            of_labels = sides.of_labels(given, pictures.masks)
        for name, pairs in of_labels.items():
            if pairs:
                self._add(context, name, pairs, pictures.rank)

    def _add(self, context: Context, name: str, pairs: list[Pair], rank: int) -> None:
        mask = context.example[name]
        channels = math.prod(mask.shape[rank:])
        regions = _of_all_parts(context, name, "regions")
        if regions:
            order = sides.mirrored_channels(regions, pairs)
            if order is None or len(order) != channels:
                raise UsageError(f"pairs must turn each region of {name!r} into one of them.")
            self.channels[name] = order
        elif channels > 1:
            raise UsageError(
                f"{name!r} has {channels} channels, and pairs are for one channel of labels. "
                "Mirror it before it is made into channels."
            )
        else:
            for label in itertools.chain(*pairs):
                amounts.check_fill(name, mask.dtype, label)
            self.labels[name] = pairs

    def __bool__(self) -> bool:
        return bool(self.labels or self.channels or self.masks)

    def apply(self, masks: Mapping[str, np.ndarray]) -> None:
        """Changes one example's masks in place."""
        for name, pairs in self.labels.items():
            _swap_labels(masks[name].reshape(-1), pairs)
        for name, order in self.channels.items():
            masks[name][...] = masks[name][..., order]
        for left, right in self.masks:
            masks[left][...], masks[right][...] = masks[right].copy(), masks[left].copy()


def _of_all_parts(context: Context, name: str, entry: str) -> Any:
    first, *others = prepared_as(context.source, name, entry)
    if any(other != first for other in others):
        raise UsageError(
            f"The parts differ in the left and right labels of {name!r}. Mirror each part before "
            "they are joined, or give pairs=."
        )
    return first


def _swap_labels(mask: np.ndarray, pairs: list[Pair]) -> None:
    """In one pass, since an atlas has dozens of pairs."""
    labels: np.ndarray = np.ravel(pairs)
    order = labels.argsort()
    ascending = labels[order]
    others = np.ravel([pair[::-1] for pair in pairs])[order]
    places = np.flatnonzero((mask >= ascending[0]) & (mask <= ascending[-1]))
    found = mask[places]
    nearest = ascending.searchsorted(found)
    mask[places] = np.where(ascending[nearest] == found, others[nearest], found)
