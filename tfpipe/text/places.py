"""Works out which token of which text goes in each place of some rows.

A place is one column of one row. The rows lie end to end in flat arrays.
"""

from typing import NamedTuple

import numpy as np

from tfpipe.plan import Packs, spans


class Places(NamedTuple):
    """Text `texts[n]` takes the next `sizes[n]` places, its padding included.

    Attributes:
        offsets: For each text, the first token to take. None if that is 0 for all of them.
        position: For each place, its token, counted from the text's offset.
        mask: For each place, whether it holds a token and not padding.
    """

    texts: np.ndarray
    sizes: np.ndarray
    offsets: np.ndarray | None
    position: np.ndarray
    mask: np.ndarray

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Repeats each text's value for each of its places."""
        return np.repeat(values, self.sizes)

    def in_text(self) -> np.ndarray:
        """Each place's token, counted from its text's first. Padding gets 0."""
        shift = 0 if self.offsets is None else self.spread(self.offsets)
        return (self.position + shift) * self.mask


def padded(texts: np.ndarray, lengths: np.ndarray, widths: np.ndarray, left: bool) -> Places:
    """The places of a padded row for each of `texts`. `lengths` covers the whole source."""
    length = lengths[texts]
    position = spans(length - widths if left else np.zeros_like(length), widths)
    mask = position >= 0 if left else position < np.repeat(length, widths)
    return Places(texts, widths, None, position, mask)


def packed(packs: Packs, valid: np.ndarray) -> Places:
    """The places of packed rows. A row's padding counts as part of its last text."""
    row, _, start = packs.places()
    sizes = np.diff(np.append(row * packs.width + start, len(valid) * packs.width))
    position = spans(np.zeros_like(sizes), sizes)
    mask = position < np.repeat(packs.lengths * valid[row], sizes)
    return Places(
        packs.texts, sizes, packs.offsets if packs.offsets.any() else None, position, mask
    )
