"""Left and right: which labels and masks change places when a scan is mirrored."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from tfpipe.arguments import is_list
from tfpipe.errors import UsageError

Pair = Sequence[Any]  # two labels, or the keys of two masks
Pairs = list[Pair] | dict[str, list[Pair]]  # a dict has each mask's own labels

_LEFT_AND_RIGHT = {"left": "right", "l": "r", "lh": "rh", "lt": "rt"}
_OTHER_SIDE = _LEFT_AND_RIGHT | {right: left for left, right in _LEFT_AND_RIGHT.items()}
# The two sides of a heart are no mirror images. A brain's ventricles are, and are called lateral.
_OF_A_HEART = re.compile("atri|ventric|coronary|heart|myocard")
_OF_A_BRAIN = {"lateral", "lat"}


def named_pairs(names: Iterable[str]) -> tuple[list[Pair], list[str]]:
    """The names that differ only in their side, and those whose mirror image is in doubt."""
    by_words = {_words(name): name for name in names}
    pairs: list[Pair] = []
    doubts = []
    for words, name in by_words.items():
        other = by_words.get(tuple(_OTHER_SIDE.get(word, word) for word in words))
        if other == name:
            continue
        may_be_heart = _OF_A_HEART.search(" ".join(words)) and _OF_A_BRAIN.isdisjoint(words)
        if other is None or may_be_heart:
            if other or {"left", "right"} & set(words):  # a single letter may mean anything
                doubts.append(name)
        elif [other, name] not in pairs:
            pairs.append([name, other])
    return pairs, doubts


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def in_doubt(names: Sequence[str], remedy: str) -> UsageError:
    listed = ", ".join(map(repr, names[:4]))
    return UsageError(
        f"Mirroring x may put {listed} on the wrong side. Say which labels change places, as in "
        f"pairs=[(1, 2)], or pairs=[] for none. Or {remedy}."
    )


def checked_pairs(given: Any) -> Pairs | None:
    """The argument `pairs`, in lists."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {key: _checked_list(pairs, (Integral,)) for key, pairs in given.items()}
    return _checked_list(given, (Integral, str))


def _checked_list(given: Any, kinds: tuple[type, ...]) -> list[Pair]:
    def is_pair(pair: Any) -> bool:
        if not (is_list(pair) and len(pair) == 2):
            return False
        return any(all(isinstance(side, kind) for side in pair) for kind in kinds)

    if not (is_list(given) and all(map(is_pair, given))):
        raise UsageError(f"pairs is a list such as [(1, 2), (3, 4)], not {given!r:.100}.")
    pairs: list[Pair] = [[s if isinstance(s, str) else int(s) for s in pair] for pair in given]
    if len({side for pair in pairs for side in pair}) < 2 * len(pairs):
        raise UsageError(f"pairs has a label twice: {given!r:.100}.")
    return pairs


def of_labels(given: Pairs, masks: Collection[str]) -> dict[str, list[Pair]]:
    """Each mask's pairs of labels, from the result of `checked_pairs`."""
    if isinstance(given, dict):
        _check_masks(given, masks)
        return given
    pairs = [pair for pair in given if not isinstance(pair[0], str)]
    if pairs and len(masks) != 1:
        raise UsageError(
            f"pairs must say whose labels they are, as in {{'mask': {pairs}}}. The masks are: "
            f"{', '.join(masks) or 'none'}."
        )
    return dict.fromkeys(masks, pairs)


def of_masks(given: Pairs, masks: Collection[str]) -> list[Pair]:
    """The pairs of whole masks, from the result of `checked_pairs`."""
    pairs = [] if isinstance(given, dict) else [p for p in given if isinstance(p[0], str)]
    _check_masks((key for pair in pairs for key in pair), masks)
    return pairs


def _check_masks(keys: Iterable[str], masks: Collection[str]) -> None:
    for key in keys:
        if key not in masks:
            raise UsageError(f"pairs names {key!r}, but the masks are: {', '.join(masks)}.")


def mirrored_channels(
    classes: Sequence[Collection[int]], pairs: Iterable[Pair]
) -> list[int] | None:
    """For channels that each stand for some labels, the one for their mirror image, if all have."""
    other = {a: b for pair in pairs for a, b in (pair, pair[::-1])}
    own = list(map(set, classes))
    mirrored = [{other.get(label, label) for label in labels} for labels in own]
    if any(labels not in own for labels in mirrored):
        return None
    return list(map(own.index, mirrored))
