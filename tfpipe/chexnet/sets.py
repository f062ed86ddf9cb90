"""One or more converted folders under one list of classes, and their folds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.arguments import as_list
from tfpipe.chexnet import classes as class_names
from tfpipe.chexnet import dataset
from tfpipe.core.joins import concat
from tfpipe.core.pipeline import Pipeline
from tfpipe.errors import UsageError
from tfpipe.storage import PathLike, files

Folders = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class Sets:
    """Converted folders whose labels are mapped to one list of `classes`.

    `places` has, for each folder, each class's index among the folder's own classes, or -1. `same`
    has the pairs of names that the user matched.
    """

    folders: list[str]
    manifests: list[dict[str, Any]]
    classes: list[str]
    same: list[tuple[str, str]]
    places: list[list[int]]

    @property
    def size(self) -> int:
        return self.manifests[0]["size"]

    def digests(self) -> list[dict[str, str]]:
        """The digest of each folder's splits. They stay the same when a folder is moved."""
        return [{k: part["digest"] for k, part in m["splits"].items()} for m in self.manifests]

    def parts(
        self, split: str, fold: Sequence[int] | None = None, **options: Any
    ) -> list[Pipeline]:
        """A pipeline for each folder. Folds divide the training and validation patients anew."""
        pooled = fold and split in ("train", "val")
        splits = ["train", "val"] if pooled else [split]
        parts = [
            dataset.open_splits(folder, splits, self.classes, places, **options)
            for folder, places in zip(self.folders, self.places, strict=True)
        ]
        if not (fold and pooled):
            return parts
        folds = (part.split(fold[1], by=dataset.PATIENT, stratify=dataset.LABEL) for part in parts)
        return [own[fold[0] - 1][split == "val"] for own in folds]

    def matched(self) -> dict[str, list[str]]:
        """The folders' own names of each class that any of them has."""
        found: dict[str, dict[str, None]] = {name: {} for name in self.classes}
        for about, places in zip(self.manifests, self.places, strict=True):
            for name, place in zip(self.classes, places, strict=True):
                found[name] |= {about["classes"][place]: None} if place >= 0 else {}
        return {name: list(own) for name, own in found.items() if own}

    def unmatched(self) -> list[str]:
        """The folders' classes that are none of `classes`."""
        each = zip(self.manifests, self.places, strict=True)
        names = (n for m, own in each for at, n in enumerate(m["classes"]) if at not in own)
        return list(dict.fromkeys(names))


def gather(
    data: Folders,
    match: class_names.Match = (),
    classes: Sequence[str] | None = None,
    known: Sequence[Sequence[str]] = (),
) -> Sets:
    """Reads the folders' manifests, and matches their classes.

    `classes` defaults to those of all the folders. `known` has the pairs matched in training.
    """
    folders = [files.absolute(folder) for folder in as_list(data)]
    if not folders or len(set(folders)) < len(folders):
        raise UsageError("--data takes one or more folders, each once.")
    manifests = list(map(dataset.manifest, folders))
    if len(sizes := {about["size"] for about in manifests}) > 1:
        raise UsageError(f"The folders' images have the sizes {sorted(sizes)}. Convert them alike.")
    theirs = [about["classes"] for about in manifests]
    names = [*(classes or ()), *(name for own in theirs for name in own)]
    same = [*((a, b) for a, b in known), *class_names.pairs(match, names)]
    classes = class_names.union(theirs, same) if classes is None else list(classes)
    return Sets(
        folders, manifests, classes, same, [class_names.places(classes, t, same) for t in theirs]
    )


def joined(parts: list[Pipeline]) -> Pipeline:
    return concat(parts) if len(parts) > 1 else parts[0]


def patients(images: Pipeline, folders: int) -> np.ndarray:
    """A number for each image's patient. Equal ids in two folders are two patients."""
    own = np.unique(images.columns[dataset.PATIENT], return_inverse=True)[1]
    return own * folders + images.columns["source"] if folders > 1 else own


def parse_fold(fold: str | Sequence[int] | None) -> list[int] | None:
    if fold is None:
        return None
    text = "/".join(map(str, fold)) if isinstance(fold, list | tuple) else str(fold)
    found = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", text)
    if not (found and 1 <= int(found[1]) <= int(found[2]) > 1):
        raise UsageError(f"--fold takes K/N, with K from 1 to N, as in 1/5; not {fold!r}.")
    return [int(found[1]), int(found[2])]
