"""`--without`: images and patients that a run leaves out, by their names."""

import os
from collections.abc import Sequence

import numpy as np

from tfpipe import tables
from tfpipe.chexnet import dataset
from tfpipe.chexnet.image_names import without_suffix
from tfpipe.core.pipeline import Pipeline
from tfpipe.errors import UsageError


def is_named(images: Pipeline, names: Sequence[str]) -> np.ndarray:
    """For each image, whether one of `names` is its own, its file's or its patient's."""
    if not names:
        return np.zeros(len(images.index), bool)
    wanted = set(map(_form, names))
    return np.array([not wanted.isdisjoint(forms) for forms in _forms(images)])


def check_known(images: Pipeline, names: Sequence[str]) -> None:
    known = set().union(*_forms(images)) if names else set()
    for name in names:
        if _form(name) not in known:
            raise UsageError(f"--without names {name!r}, which is no image or patient of the data.")


def remaining(images: Pipeline, names: Sequence[str]) -> Pipeline:
    left_out = is_named(images, names)
    return images.select(~left_out) if left_out.any() else images


def _forms(images: Pipeline) -> list[tuple[str, ...]]:
    files, patients = (images.columns[title].tolist() for title in (dataset.NAME, dataset.PATIENT))
    pairs = zip(files, patients, strict=True)
    return [
        (_form(file), _form(os.path.basename(file)), _form(str(person))) for file, person in pairs
    ]


def _form(name: str) -> str:
    return tables.identifier(without_suffix(name.strip().casefold()))
