"""Training, validation and test sets that share no patient."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from tfpipe import plan, tables
from tfpipe.chexnet.images import is_image
from tfpipe.chexnet.labels import Example
from tfpipe.console import warn
from tfpipe.errors import DataError, UsageError, listing
from tfpipe.storage.cache import PathLike

SPLITS = ("train", "val", "test")


def split(
    examples: Sequence[Example], seed: int, lists: Mapping[str, PathLike]
) -> dict[str, list[Example]]:
    """70/10/20 by patient; or as `lists` say, with validation cut from the training patients."""
    if lists and "test" not in lists:
        raise UsageError("A list for training or validation needs a test list beside it.")
    if lists:
        parts = _listed(examples, lists)
    else:
        parts = dict(zip(("train", "test"), _cut(examples, 0.2, seed, 0), strict=True))
    if "val" not in parts:
        parts["train"], parts["val"] = _cut(parts["train"], 1 / 8, seed, 1)

    homes = defaultdict(set)
    for name, part in parts.items():
        for example in part:
            homes[example.patient].add(name)
    leaks = [f"patient {p}: {', '.join(sorted(s))}" for p, s in homes.items() if len(s) > 1]
    if leaks:
        raise DataError(f"Patients are in two splits. Correct the lists.{listing(leaks)}")
    for name in SPLITS:
        if not parts[name]:
            raise DataError(
                f"The {name} split is empty. There must be at least 3 patients, and each list "
                "must name images of the label table."
            )
    return {name: parts[name] for name in SPLITS}


def _cut(
    examples: Sequence[Example], share: float, seed: int, number: int
) -> tuple[list[Example], list[Example]]:
    patients = sorted({example.patient for example in examples})  # the rows' order mustn't matter
    order = plan.permutation(len(patients), plan.SPLIT, seed, number)
    held = {patients[i] for i in order[: max(1, round(share * len(patients)))]}
    return [e for e in examples if e.patient not in held], [
        e for e in examples if e.patient in held
    ]


def _listed(examples: Sequence[Example], lists: Mapping[str, PathLike]) -> dict[str, list[Example]]:
    parts = {}
    for name, path in lists.items():
        stems = read_list(path)
        parts[name] = [example for example in examples if _stem(example.image) in stems]
    taken = {example.image for part in parts.values() for example in part}
    rest = [example for example in examples if example.image not in taken]
    if "train" in parts and rest:
        warn(f"{len(rest):,} labelled images are in no list, such as {rest[0].image}; left out.")
    return {"train": rest} | parts


def read_list(path: PathLike) -> set[str]:
    """The images that a file names, without folders, suffixes and case. Titles match none."""
    rows = (row.cells for row in tables.rows(path, spaces=True))
    return {_stem(next(filter(is_image, cells), cells[0])) for cells in rows}


def _stem(name: str) -> str:
    path = PurePosixPath(name.strip().replace("\\", "/").casefold())
    return path.stem if is_image(name) else path.name
