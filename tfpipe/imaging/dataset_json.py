"""What a `dataset.json` of nnU-Net or the Decathlon says about its channels and labels."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfpipe import tables
from tfpipe.arguments import check_int
from tfpipe.errors import DataError, UsageError, as_data_error
from tfpipe.imaging import sides
from tfpipe.imaging.scan_folders import SUFFIX
from tfpipe.imaging.values import Treatment

NAME = "dataset.json"
KEY = "label"  # of the masks that it describes

_READERS = (
    *("SimpleITKIO", "SimpleITKIOWithReorient"),
    *("NibabelIO", "NibabelIOWithReorient", "Tiff3DIO"),
)


@dataclass(frozen=True)
class Description:
    """In JSON values.

    Attributes:
        channels: Their names, in order.
        classes: The labels of each class but the background, by its name.
        order: If the classes are regions, the label that each is painted with.
        is_complete: Whether the masks may hold no other labels.
    """

    channels: list[str] = field(default_factory=list)
    classes: dict[str, list[int]] = field(default_factory=dict)
    ignore: int | None = None
    order: list[int] | None = None
    is_complete: bool = True

    def label_settings(self, regions: bool) -> dict[str, Any]:
        """For the mask's `Treatment`."""
        pairs, unpaired = self._pairs()
        settings: dict[str, Any] = {"ignore": self.ignore, "pairs": pairs, "unpaired": unpaired}
        if self.order and regions:
            settings |= {"regions": list(self.classes.values()), "order": self.order}
        return settings

    def applied_to(
        self, treatments: Mapping[str, Treatment], ignore_label: Any, regions: bool
    ) -> dict[str, Treatment]:
        """The masks gain what their labels mean. The last two arguments are a builder's."""
        masks = {key: t for key, t in treatments.items() if t.kind == "mask"}
        if KEY in masks:
            masks[KEY] = replace(masks[KEY], **self.label_settings(regions), labels=self.labels)
        if ignore_label is not None:
            if not masks:
                raise UsageError("ignore_label needs a mask. Name its key with masks=.")
            masks = {key: _ignoring(t, ignore_label) for key, t in masks.items()}
        return {**treatments, **masks}

    @property
    def labels(self) -> list[int]:
        """All that a mask may hold. Empty if that isn't said."""
        listed = {label for labels in self.classes.values() for label in labels}
        return sorted({0, *listed, self.ignore or 0}) if listed and self.is_complete else []

    def _pairs(self) -> tuple[list[sides.Pair], list[str]]:
        """The labels for left and right, and the classes whose mirror image is in doubt."""
        named, doubts = sides.named_pairs(self.classes)
        own_labels = self.order or [labels[0] for labels in self.classes.values()]
        label = dict(zip(self.classes, own_labels, strict=True))
        pairs: list[sides.Pair] = [[label[one], label[other]] for one, other in named]
        order = sides.mirrored_channels(list(self.classes.values()), pairs)
        names = list(self.classes)
        if order and all(names[order[names.index(one)]] == other for one, other in named):
            return pairs, doubts
        return [], [*doubts, *(name for pair in named for name in pair)]


def _ignoring(treatment: Treatment, label: Any) -> Treatment:
    if label is False:
        return replace(treatment, ignore=None)
    check_int("ignore_label", label, -(2**31))
    if any(label in (0, 1, *labels) for labels in treatment.regions or ()):
        raise UsageError(f"ignore_label can't be {label}, which the regions use.")
    labels = treatment.labels and sorted({*treatment.labels, int(label)})
    return replace(treatment, ignore=int(label), labels=labels)


def read(path: Path) -> dict[str, Any]:
    with as_data_error(path):
        text = "".join(tables.lines(path))
    try:
        about = json.loads(text)
        if not isinstance(about, dict):
            raise ValueError("it is no object")
    except ValueError as error:
        raise DataError(f"{path} is no Decathlon dataset.json ({error!r}).") from error
    return about


def channel_names(about: Mapping[str, Any]) -> Any:
    names = about.get("channel_names") or about.get("modality") or {}
    return [names] if isinstance(names, str) else names


def describe(path: Path, about: Mapping[str, Any]) -> Description:
    """Raises `DataError` for a part that contradicts itself, or that tfpipe can't honour."""
    try:
        _check_format(about)
        classes, ignore = _classes(about.get("labels") or {})
        order = _order(classes, about.get("regions_class_order"))
        return Description(_channels(channel_names(about)), classes, ignore, order)
    except ValueError as error:
        raise DataError(f"{path}: {error}") from None


def _check_format(about: Mapping[str, Any]) -> None:
    ending = about.get("file_ending")
    if ending is not None and not SUFFIX.search(f"scan{ending}"):
        raise ValueError(
            f"its file_ending {ending!r:.20} is no format of 3D scans. For 2D images with masks, "
            "use from_source."
        )
    reader = about.get("overwrite_image_reader_writer")
    if reader and reader not in _READERS:
        raise ValueError(
            f"tfpipe can't read as its overwrite_image_reader_writer {reader!r:.50} does. Convert "
            "the scans to NIfTI."
        )
    if str(about.get("tensorImageSize", "3D")).upper() not in ("3D", "4D"):
        raise ValueError(f"its tensorImageSize is {about['tensorImageSize']!r:.20}, not 3D or 4D.")


def _channels(names: Any) -> list[str]:
    if isinstance(names, list):
        return list(map(str, names))
    if not isinstance(names, dict) or not all(map(str.isdecimal, names)):
        raise ValueError("its channel_names or modality must give each channel's number a name.")
    by_number = {int(number): str(name) for number, name in names.items()}
    if sorted(by_number) != list(range(len(names))):
        raise ValueError("its channel_names or modality must be numbered from 0, without gaps.")
    return [by_number[number] for number in range(len(names))]


def _classes(labels: Any) -> tuple[dict[str, list[int]], int | None]:
    """Also returns the label to ignore. The Decathlon names numbers, and nnU-Net 2 the reverse."""
    if isinstance(labels, list):
        labels = {str(number): name for number, name in enumerate(labels)}
    if not isinstance(labels, dict):
        raise ValueError("its labels must give each class's name a number.")
    named: Iterable[tuple[str, Any]] = labels.items()
    if all(map(str.isdecimal, labels)) and all(isinstance(v, str) for v in labels.values()):
        named = [(name, number) for number, name in labels.items()]

    classes: dict[str, list[int]] = {}
    ignore = None
    for name, given in named:
        numbers = _numbers(f"the label {name!r:.50}", given)
        word = name.strip().lower()
        if word == "background" and numbers != [0]:
            raise ValueError(f"its label 'background' must be 0, not {given!r:.50}.")
        if word == "ignore":
            if len(numbers) > 1 or numbers == [0]:
                raise ValueError(f"its label 'ignore' must be one number above 0, not {given}.")
            (ignore,) = numbers
        elif any(numbers):
            classes[f"{name} {given}" if name in classes else name] = numbers
    if any(ignore in numbers for numbers in classes.values()):
        raise ValueError(f"its label 'ignore', {ignore}, also belongs to a class.")
    return classes, ignore


def _numbers(name: str, given: Any) -> list[int]:
    numbers = given if isinstance(given, list) else [given]
    numbers = [str(number).removesuffix(".0") for number in numbers]
    if not numbers or not all(map(str.isdecimal, numbers)):
        raise ValueError(f"{name} must be whole numbers from 0 up, not {given!r:.50}.")
    return list(map(int, numbers))


def _order(classes: Mapping[str, list[int]], given: Any) -> list[int] | None:
    if all(len(labels) == 1 for labels in classes.values()):
        return None
    if given is None:
        raise ValueError("its labels are regions, so it needs a regions_class_order.")
    order = _numbers("its regions_class_order", given)
    if len(order) != len(classes):
        raise ValueError(
            f"its regions_class_order has {len(order)} entries, for {len(classes)} regions."
        )
    return order
