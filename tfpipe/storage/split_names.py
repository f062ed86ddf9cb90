"""The words by which a file's or a folder's name says which split it holds."""

import re

SPLITS = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")


def words_of(name: str) -> set[str]:
    return set(re.split(r"[^a-z]+", name.lower()))


def splits_in(name: str) -> set[str]:
    """As in `seg_train` or `val2017`."""
    return words_of(name).intersection(SPLITS)
