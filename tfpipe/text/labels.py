"""Labels as arrays: a class, a number, a vector or several classes, or one for each token."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError
from tfpipe.plan import spans
from tfpipe.tables import cells
from tfpipe.tables.classes import Where, places_in, values_of

IGNORED = -100  # Hugging Face's mark for a token that has no label


@dataclass(frozen=True)
class Labels:
    """Encoded labels. An ignored label has the value `IGNORED`.

    Attributes:
        per_token: Whether labels belong to tokens. `values` then ends with an extra `IGNORED`.
        counts: How many of `values` belong to each text, if a text may have several labels.
        kept: False for each text whose single label is ignored.
    """

    values: np.ndarray
    classes: tuple[Any, ...] | None
    per_token: bool = False
    counts: np.ndarray | None = None
    kept: np.ndarray | None = None

    def of(self, texts: np.ndarray) -> np.ndarray:
        """The labels of those texts. Several labels for a text become a flag for each class."""
        if self.counts is None:
            return self.values[texts]
        flags = np.zeros((len(texts), len(self.classes or ())), np.float32)
        if len(texts):
            own = self.values[spans(self._starts[texts], counts := self.counts[texts])]
            flags[np.repeat(np.arange(len(texts)), counts)[own >= 0], own[own >= 0]] = 1
        return flags

    @cached_property
    def _starts(self) -> np.ndarray:
        assert self.counts is not None
        return np.cumsum(self.counts) - self.counts


@dataclass(frozen=True)
class Choices:
    """The user's `classes` and `ignore_labels`."""

    classes: list[Any] | None
    ignore: list[Any] | None

    @classmethod
    def of(cls, classes: Any, ignore: Any) -> "Choices":
        if isinstance(classes, Mapping) and any(
            isinstance(number, Integral) and number != at
            for at, number in enumerate(classes.values())
        ):
            raise UsageError(
                "classes is a list of names in the order of their numbers. For a dict of numbers, "
                "pass sorted(classes, key=classes.get)."
            )
        return cls(_as_list("classes", classes), _as_list("ignore_labels", ignore))


def _as_list(option: str, given: Any) -> list[Any] | None:
    if given is None:
        return None
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str) or not hasattr(values, "__iter__"):
        raise UsageError(f"{option} is a list, such as [{given!r}], not {given!r}.")
    if not isinstance(values, set | frozenset):
        return list(values)
    # A set's order differs between processes, and all ranks must number the classes alike.
    return sorted(values, key=lambda v: (0, v) if isinstance(v, Real) else (1, str(v)))


def from_values(labels: Any, lengths: np.ndarray, choices: Choices) -> Labels:
    """Encodes the `labels` argument of `from_sequences`. `lengths` are the sequences'."""
    if len(labels) != len(lengths):
        raise DataError(f"There are {len(lengths):,} sequences but {len(labels):,} labels.")
    first = next(iter(labels))
    if not isinstance(first, Set) and np.ndim(first) == 0:
        return _encode_ignoring(labels, choices, lambda row: f"Label {row}")
    sizes = np.array([len(x) if isinstance(x, Set) else np.size(x) for x in labels])
    if not isinstance(first, Set) and (sizes != lengths).any():
        if (sizes == sizes[0]).all() and choices.classes is None:
            return Labels(np.array(labels, np.float32), None)
        row = int((sizes != lengths).argmax())
        raise DataError(
            f"Sequence {row} has {lengths[row]} tokens but {sizes[row]} labels. Give each token "
            f"one, and {IGNORED} where there is none. Several labels for a whole text are a set."
        )
    for row, label in enumerate(labels):
        if isinstance(label, Set) != isinstance(first, Set) or not hasattr(label, "__len__"):
            raise DataError(f"Label {row} is {label!r}, and label 0 is {first!r}. Make them alike.")
    # A set's order differs between processes.
    flat = [v for x in labels for v in (sorted(x, key=str) if isinstance(x, Set) else x)]
    ends = np.cumsum(sizes)
    found = _encode_ignoring(
        flat, choices, lambda at: f"A label of row {ends.searchsorted(at, 'right')}", IGNORED
    )
    if isinstance(first, Set):
        return _multi_label(found, sizes)
    return Labels(np.append(found.values, found.values.dtype.type(IGNORED)), found.classes, True)


def _multi_label(found: Labels, counts: np.ndarray) -> Labels:
    if not found.classes:
        raise DataError("Several labels for a text must be names, or class numbers from 0.")
    return Labels(found.values.astype(np.int64), found.classes, counts=counts)


def from_lists(found: Labels, counts: np.ndarray, may_be_vectors: bool, pointed: bool) -> Labels:
    """Turns a file's lists of labels into vectors or sets of classes.

    Args:
        may_be_vectors: False if the user has said that they are classes.
        pointed: Whether the file writes any of them with a decimal point.
    """
    named = any(isinstance(name, str) for name in found.classes or ())
    equally_long = counts.min() == counts.max() > 1
    if named or not (may_be_vectors and equally_long and found.kept is None):
        return _multi_label(found, counts)
    rows = found.values.reshape(len(counts), -1)
    repeats = (np.diff(np.sort(rows), axis=1) == 0).any()
    if pointed or repeats or not found.classes or len(found.classes) <= rows.shape[1]:
        return Labels(rows.astype(np.float32), None)
    raise DataError(
        f"Each label is a list such as {rows[0].tolist()}, which may be several classes or one "
        f"vector. For classes, pass classes=range({len(found.classes)}). For vectors, write the "
        "numbers with a decimal point."
    )


def from_names(
    names: Sequence[str], codes: np.ndarray | None, choices: Choices, where: Where, *also: int
) -> Labels:
    """Encodes a file's labels, which are all read as text.

    The result has an entry for each of `codes`, which are positions in `names`. Without `codes`, it
    has one for each name. `also` are more labels to ignore.
    """
    ignore = {cells.identifier(str(label)) for label in (*(choices.ignore or ()), *also)}
    used = [at for at, name in enumerate(names) if cells.identifier(name) not in ignore]
    counts = np.ones(len(names)) if codes is None else np.bincount(codes, minlength=len(names))
    values = _parsed([names[at] for at in used], counts[used], choices, lambda n: where(used[n]))
    found = _encode_used(values, used, len(names), choices, where)
    if codes is None:
        return found
    kept = None if found.kept is None else found.kept[codes]
    return replace(found, values=found.values[codes], kept=kept)


def _parsed(names: list[str], counts: np.ndarray, choices: Choices, where: Where) -> list[Any]:
    """The names as numbers, or as `choices.classes` has them."""
    if "" in names:
        raise DataError(
            f"{where(names.index('')).removesuffix(': the label')} has no label. Give it one, "
            "leave such rows out with ignore_labels=[''], or pass label=False."
        )
    if choices.classes is not None:
        places = zip(names, places_in(choices.classes, names), strict=True)
        return [_as_given(name) if at is None else choices.classes[at] for name, at in places]
    values = values_of(names, counts.tolist(), where)
    for place, (name, value) in enumerate(zip(names, values, strict=True)):
        if "," in name and not isinstance(value, str):
            raise DataError(
                f"{where(place)} is {name!r}, which may be a number or several labels. Write "
                "decimals with a point, pass label_separator=',', or list all names in classes=."
            )
    return values


def _as_given(name: str) -> Any:
    """A label as the user would write it in an option."""
    return int(name) if cells.is_whole(name) else name


def _encode_ignoring(labels: Any, choices: Choices, where: Where, *also: int) -> Labels:
    if not (ignore := [*(choices.ignore or ()), *also]):
        return _encode(labels, choices, where)
    labels = list(labels)
    used = [at for at, label in enumerate(labels) if label not in ignore]
    return _encode_used([labels[at] for at in used], used, len(labels), choices, where)


def _encode_used(
    labels: list[Any], used: list[int], size: int, choices: Choices, where: Where
) -> Labels:
    """Encodes `labels`, which stand at the positions `used` of `size`. The rest are ignored."""
    found = _encode(labels, choices, lambda at: where(used[at]))
    if len(used) == size:
        return found
    values, kept = np.full(size, IGNORED, found.values.dtype), np.zeros(size, bool)
    values[used], kept[used] = found.values, True
    return Labels(values, found.classes, kept=kept)


def _encode(labels: Any, choices: Choices, where: Where) -> Labels:
    classes = choices.classes
    if classes is None:
        try:
            values = np.asarray(labels)
        except ValueError:
            raise DataError("Some labels are single values, and some are lists.") from None
        if values.dtype.kind == "f":
            for row in np.flatnonzero(~np.isfinite(values))[:1]:
                raise DataError(f"{where(row)} is {values[row]}. Correct it, or leave it out.")
            return Labels(values.astype(np.float32), None)
        if values.dtype.kind in "biu":
            numbered = len(values) and 0 <= values.min() <= values.max() < 2**20
            if not numbered and choices.ignore is None:
                _check_no_missing_marker(values, where)
            named = tuple(range(int(values.max()) + 1)) if numbered else None
            return Labels(values.astype(np.int64), named)
        for row, label in enumerate(labels):
            if not isinstance(label, str):
                raise DataError(f"{where(row)} is {label!r}, among names. Correct it.")
        classes = sorted(set(map(str, labels)))
    position = {name: number for number, name in enumerate(classes)}
    if len(position) != len(classes):
        raise UsageError("classes names a class twice.")
    for row, label in enumerate(labels):
        if label not in position:
            raise DataError(
                f"{where(row)} is {label!r}, which is not in `classes`. Add it there, or leave it "
                f"out with ignore_labels=[{label!r}]."
            )
    return Labels(np.array([position[label] for label in labels], np.int64), tuple(classes))


def _check_no_missing_marker(values: np.ndarray, where: Where) -> None:
    """One negative number among class numbers usually marks rows without a label."""
    distinct = np.unique(values)
    marks, classes = distinct[distinct < 0], distinct[distinct >= 0]
    if len(marks) != 1 or len(classes) < 2 or 2 * len(classes) <= classes[-1]:
        return
    raise DataError(
        f"{where(int((values < 0).argmax()))} is {marks[0]}, and the others are class numbers from "
        f"{classes[0]} to {classes[-1]}. If it means no label, pass ignore_labels=[{marks[0]}]. "
        "To keep it as it is, pass ignore_labels=[]."
    )
