"""Which token of which text belongs in each place of some rows, which lie end to end."""

from typing import NamedTuple

import numpy as np

from tfpipe.plan import Packs, spans


class Places(NamedTuple):
    """Each of `texts` has `sizes` places, its padding included.

    Attributes:
        offsets: For each text, its first token that is wanted, unless all begin at 0.
        position: For each place, counted from that token.
        mask: For each place, whether it holds a token.
    """

    texts: np.ndarray
    sizes: np.ndarray
    offsets: np.ndarray | None
    position: np.ndarray
    mask: np.ndarray

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each text to one for each place."""
        return np.repeat(values, self.sizes)

    def in_text(self) -> np.ndarray:
        """Each place's token, counted from its text's first. Padding gets 0."""
        shift = 0 if self.offsets is None else self.spread(self.offsets)
        return (self.position + shift) * self.mask


def padded(texts: np.ndarray, lengths: np.ndarray, widths: np.ndarray, left: bool) -> Places:
    """A row for each text. `lengths` are those of all texts."""
    length = lengths[texts]
    position = spans(length - widths if left else np.zeros_like(length), widths)
    mask = position >= 0 if left else position < np.repeat(length, widths)
    return Places(texts, widths, None, position, mask)


def packed(packs: Packs, valid: np.ndarray) -> Places:
    """A row's last text gets the row's padding. Filler rows are all padding."""
    row, _, start = packs.places()
    sizes = np.diff(np.append(row * packs.width + start, len(valid) * packs.width))
    position = spans(np.zeros_like(sizes), sizes)
    mask = position < np.repeat(packs.lengths * valid[row], sizes)
    return Places(
        packs.texts, sizes, packs.offsets if packs.offsets.any() else None, position, mask
    )
