"""What is known of a set of images before any is read: names, labels, and where the bytes are."""

import abc
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError
from tfpipe.storage.read_concurrency import ReadTimings
from tfpipe.tables import cells, columns

ReadBytes = Callable[[np.ndarray, int], Sequence[bytes]]  # from the images' numbers and the epoch

_MOST_CLASSES = 2**20


@dataclass(frozen=True)
class Texts:
    """Many short texts in one array of bytes, each before a zero. A list would be far larger."""

    packed: np.ndarray

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Texts":
        joined = "".join(text.replace("\0", "") + "\0" for text in texts)
        return cls(np.frombuffer(os.fsencode(joined), np.uint8))

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.append(0, np.flatnonzero(self.packed == 0) + 1)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(
            self.packed[self._starts[number] : self._starts[number + 1] - 1].tobytes()
        )

    def tolist(self) -> list[str]:
        return os.fsdecode(self.packed.tobytes()).split("\0")[:-1]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.packed.data).hexdigest()


class ImageStore(abc.ABC):
    """The encoded images, by their numbers.

    Attributes:
        identity: Changes when the data does, but not when it is moved.
        sources: The files or the folder that it reads.
        holds_labels: Whether `identity` covers the labels too.
    """

    identity: str
    sources: Sequence[str]
    timings: ReadTimings
    holds_labels = False

    @abc.abstractmethod
    def open(self) -> AbstractContextManager[ReadBytes]:
        """Yields a function that several threads may call at once."""

    @abc.abstractmethod
    def locate(self, number: int) -> str: ...

    @abc.abstractmethod
    def versions(self, parts: Sequence[range]) -> list[str]:
        """For each range of images, a digest that changes when any of their bytes may have."""


@dataclass(frozen=True)
class StoredLabels:
    """Labels as the data has them.

    Attributes:
        texts: The distinct ones.
        codes: Each image's place in `texts`, or -1 if it is too damaged to tell.
        are_classes: Whether `texts` are the classes in their order, and not cells to interpret.
        where: Names the place of an image's label, by the image's number.
    """

    texts: list[str]
    codes: np.ndarray
    are_classes: bool
    where: Callable[[int], str]

    @classmethod
    def of_cells(cls, labels: Iterable[str], where: Callable[[int], str]) -> "StoredLabels":
        return cls(*columns.factorize(labels), False, where)

    def encoded(self, classes: Sequence[Any] | None) -> tuple[np.ndarray, tuple[Any, ...] | None]:
        """Each image's label, and the classes. Fractions stay as they are, and have none."""
        if classes is not None:
            values = self._places_in(classes)
        elif self.are_classes:
            classes = self.texts
            values = list(range(len(classes)))
        else:
            values, classes = self._interpreted()
        dtype = np.float32 if classes is None else np.int64
        labels = np.array([*values, 0], dtype)[self.codes]
        return labels, None if classes is None else tuple(classes)

    def _first_with(self, code: int) -> str:
        return f"The label of {self.where(int((self.codes == code).argmax()))}"

    def _interpreted(self) -> tuple[list[Any], Sequence[Any] | None]:
        counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.texts))
        values = cells.label_values(self.texts, counts.tolist(), self._first_with)
        if all(isinstance(value, str) for value in values):
            classes = sorted(values)
            return list(map({name: n for n, name in enumerate(classes)}.get, values)), classes
        if any(isinstance(value, float) for value in values):
            return values, None
        for code, value in enumerate(values):
            if not 0 <= value < _MOST_CLASSES:
                raise DataError(
                    f"{self._first_with(code)} is {value}, which is no class number. Correct it, "
                    "or list all labels in classes=."
                )
        return values, range(max(values) + 1)

    def _places_in(self, classes: Sequence[Any]) -> list[int]:
        places = cells.class_numbers(classes, self.texts)
        are_names = not any(cells.is_number(str(name)) for name in classes)
        if are_names and not self.are_classes and all(map(cells.is_whole, self.texts)):
            numbers = map(int, self.texts)  # and `classes` names them
            places = [number if 0 <= number < len(classes) else None for number in numbers]
        used = set(np.unique(self.codes).tolist())
        for code, place in enumerate(places):
            if place is None and code in used:
                raise DataError(
                    f"{self._first_with(code)} is {self.texts[code]!r}, which is not in `classes`. "
                    "Add it there, and to leave its images out, use select()."
                )
        return [place or 0 for place in places]


@dataclass(frozen=True)
class Catalogue:
    """One set of images.

    Attributes:
        kind: What they are stored in, for reports.
        size: Their height and width, if the data states them.
        columns: Gives further facts about each image.
    """

    kind: str
    store: ImageStore
    names: Texts
    labels: StoredLabels | None
    size: tuple[int, int] | None = None
    columns: Callable[[], Mapping[str, np.ndarray]] = field(default=dict)


@dataclass(frozen=True)
class Wanted:
    """The user's options that say which part of the data is meant."""

    split: str | None = None
    image: str | None = None
    label: str | bool | None = None
    root: str | None = None
    has_classes: bool = False

    def refuse(self, kind: str, *options: str) -> None:
        """Raises `UsageError` for those of `options` that are given."""
        for option in options:
            if getattr(self, option) not in (None, False):
                raise UsageError(f"{option}= doesn't apply to {kind}.")
