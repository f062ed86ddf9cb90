"""Labels as arrays: a class, a number, a vector or several classes, or one for each token."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.arguments import listed_values
from tfpipe.errors import DataError, UsageError
from tfpipe.plan.order import concat_ranges
from tfpipe.tables import cells
from tfpipe.tables.cells import Where, class_numbers, label_values
from tfpipe.tables.classes import checked_classes

IGNORED = -100  # Hugging Face's mark for a token that has no label


@dataclass(frozen=True)
class EncodedLabels:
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
            counts = self.counts[texts]
            classes = self.values[concat_ranges(self._starts[texts], counts)]
            rows = np.repeat(np.arange(len(texts)), counts)
            is_kept = classes >= 0
            flags[rows[is_kept], classes[is_kept]] = 1
        return flags

    @cached_property
    def _starts(self) -> np.ndarray:
        assert self.counts is not None
        return np.cumsum(self.counts) - self.counts


@dataclass(frozen=True)
class LabelOptions:
    """The user's `classes` and `ignore_labels`."""

    classes: list[Any] | None
    ignore: list[Any] | None

    @classmethod
    def of(cls, classes: Any, ignore: Any) -> "LabelOptions":
        ignored = None if ignore is None else listed_values("ignore_labels", ignore)
        return cls(checked_classes(classes), ignored)


def from_values(labels: Any, lengths: np.ndarray, options: LabelOptions) -> EncodedLabels:
    """Encodes the `labels` argument of `from_sequences`. `lengths` are the sequences'."""
    if len(labels) != len(lengths):
        raise DataError(f"There are {len(lengths):,} sequences but {len(labels):,} labels.")
    first = next(iter(labels))
    if not isinstance(first, Set) and np.ndim(first) == 0:
        return _encode_ignoring(labels, options, lambda row: f"Label {row}")
    sizes = np.array([len(x) if isinstance(x, Set) else np.size(x) for x in labels])
    if not isinstance(first, Set) and (sizes != lengths).any():
        if (sizes == sizes[0]).all() and options.classes is None:
            return EncodedLabels(np.array(labels, np.float32), None)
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
    encoded = _encode_ignoring(
        flat, options, lambda place: f"A label of row {ends.searchsorted(place, 'right')}", IGNORED
    )
    if isinstance(first, Set):
        return _multi_label(encoded, sizes)
    values = np.append(encoded.values, encoded.values.dtype.type(IGNORED))
    return EncodedLabels(values, encoded.classes, per_token=True)


def _multi_label(encoded: EncodedLabels, counts: np.ndarray) -> EncodedLabels:
    if not encoded.classes:
        raise DataError("Several labels for a text must be names, or class numbers from 0.")
    return EncodedLabels(encoded.values.astype(np.int64), encoded.classes, counts=counts)


def from_lists(
    encoded: EncodedLabels, counts: np.ndarray, may_be_vectors: bool, pointed: bool
) -> EncodedLabels:
    """Turns a file's lists of labels into vectors or sets of classes.

    Args:
        may_be_vectors: False if the user has said that they are classes.
        pointed: Whether the file writes any of them with a decimal point.
    """
    named = any(isinstance(name, str) for name in encoded.classes or ())
    equally_long = counts.min() == counts.max() > 1
    if named or not (may_be_vectors and equally_long and encoded.kept is None):
        return _multi_label(encoded, counts)
    rows = encoded.values.reshape(len(counts), -1)
    repeats = (np.diff(np.sort(rows), axis=1) == 0).any()
    if pointed or repeats or not encoded.classes or len(encoded.classes) <= rows.shape[1]:
        return EncodedLabels(rows.astype(np.float32), None)
    raise DataError(
        f"Each label is a list such as {rows[0].tolist()}, which may be several classes or one "
        f"vector. For classes, pass classes=range({len(encoded.classes)}). For vectors, write the "
        "numbers with a decimal point."
    )


def from_names(
    names: Sequence[str], codes: np.ndarray | None, options: LabelOptions, where: Where, *also: int
) -> EncodedLabels:
    """Encodes a file's labels, which are all read as text.

    The result has an entry for each of `codes`, which are positions in `names`. Without `codes`, it
    has one for each name. `also` are more labels to ignore.
    """
    ignore = {cells.identifier(str(label)) for label in (*(options.ignore or ()), *also)}
    used = [place for place, name in enumerate(names) if cells.identifier(name) not in ignore]
    counts = np.ones(len(names)) if codes is None else np.bincount(codes, minlength=len(names))
    values = _parsed(
        [names[place] for place in used], counts[used], options, lambda n: where(used[n])
    )
    encoded = _encode_used(values, used, len(names), options, where)
    if codes is None:
        return encoded
    kept = None if encoded.kept is None else encoded.kept[codes]
    return replace(encoded, values=encoded.values[codes], kept=kept)


def _parsed(names: list[str], counts: np.ndarray, options: LabelOptions, where: Where) -> list[Any]:
    """The names as numbers, or as `choices.classes` has them."""
    if "" in names:
        raise DataError(
            f"{where(names.index('')).removesuffix(': the label')} has no label. Give it one, "
            "leave such rows out with ignore_labels=[''], or pass label=False."
        )
    if options.classes is not None:
        places = zip(names, class_numbers(options.classes, names), strict=True)
        return [
            _as_given(name) if place is None else options.classes[place] for name, place in places
        ]
    values = label_values(names, counts.tolist(), where)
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


def _encode_ignoring(labels: Any, options: LabelOptions, where: Where, *also: int) -> EncodedLabels:
    ignore = [*(options.ignore or ()), *also]
    if not ignore:
        return _encode(labels, options, where)
    labels = list(labels)
    used = [place for place, label in enumerate(labels) if label not in ignore]
    return _encode_used([labels[place] for place in used], used, len(labels), options, where)


def _encode_used(
    labels: list[Any], used: list[int], size: int, options: LabelOptions, where: Where
) -> EncodedLabels:
    """Encodes `labels`, which stand at the positions `used` of `size`. The rest are ignored."""
    encoded = _encode(labels, options, lambda place: where(used[place]))
    if len(used) == size:
        return encoded
    values = np.full(size, IGNORED, encoded.values.dtype)
    kept = np.zeros(size, bool)
    values[used] = encoded.values
    kept[used] = True
    return EncodedLabels(values, encoded.classes, kept=kept)


def _encode(labels: Any, options: LabelOptions, where: Where) -> EncodedLabels:
    classes = options.classes
    if classes is None:
        try:
            values = np.asarray(labels)
        except ValueError:
            raise DataError("Some labels are single values, and some are lists.") from None
        if values.dtype.kind == "f":
            if not np.isfinite(values).all():
                row = int(np.isfinite(values).argmin())
                raise DataError(f"{where(row)} is {values[row]}. Correct it, or leave it out.")
            return EncodedLabels(values.astype(np.float32), None)
        if values.dtype.kind in "biu":
            numbered = len(values) and 0 <= values.min() <= values.max() < 2**20
            if not numbered and options.ignore is None:
                _check_no_missing_marker(values, where)
            named = None
            if numbered:
                named = tuple(range(int(values.max()) + 1))
            return EncodedLabels(values.astype(np.int64), named)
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
    return EncodedLabels(np.array([position[label] for label in labels], np.int64), tuple(classes))


def _check_no_missing_marker(values: np.ndarray, where: Where) -> None:
    """One negative number among class numbers usually marks rows without a label."""
    distinct = np.unique(values)
    marks = distinct[distinct < 0]
    classes = distinct[distinct >= 0]
    if len(marks) != 1 or len(classes) < 2 or 2 * len(classes) <= classes[-1]:
        return
    raise DataError(
        f"{where(int((values < 0).argmax()))} is {marks[0]}, and the others are class numbers from "
        f"{classes[0]} to {classes[-1]}. If it means no label, pass ignore_labels=[{marks[0]}]. "
        "To keep it as it is, pass ignore_labels=[]."
    )
