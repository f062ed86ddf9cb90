"""Training, validation and test sets that share no patient."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tfpipe import tables
from tfpipe.chexnet.label_rows import Example
from tfpipe.chexnet.names import is_image, matches, without_suffix
from tfpipe.console import warn
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.plan.randomness import SPLIT, permutation
from tfpipe.storage import PathLike

SPLITS = ("train", "val", "test")


def split(
    examples: Sequence[Example], seed: int, lists: Mapping[str, PathLike]
) -> dict[str, list[Example]]:
    """Splits as `lists` say, or else by the examples' own `split`, or else 70/10/20 by patient.

    A missing test or validation set is taken from the training patients, if there are any.
    """
    if lists and "test" not in lists:
        raise UsageError("A list for training or validation needs a test list beside it.")
    parts: dict[str, list[Example]] = _listed(examples, lists) if lists else {}
    for example in () if lists else examples:
        parts.setdefault(example.split or "train", []).append(example)
    if "train" in parts and "test" not in parts and examples[0].split:
        warn("No image is in the table's test split, so a fifth of the training patients are.")
    for number, (name, share) in enumerate((("test", 0.2), ("val", 1 / 8))):
        if "train" in parts and name not in parts:
            parts["train"], parts[name] = _cut(parts["train"], share, seed, number)

    splits_of = defaultdict(set)
    for name, part in parts.items():
        for example in part:
            splits_of[example.patient].add(name)
    leaks = [f"patient {p}: {', '.join(sorted(s))}" for p, s in splits_of.items() if len(s) > 1]
    if leaks:
        source = "lists" if lists else "split column"
        raise DataError(f"Patients are in two splits. Correct the {source}.{indented_lines(leaks)}")
    for name in SPLITS:
        if name in parts and not parts[name]:
            raise DataError(
                f"The {name} split is empty. There must be at least 3 patients, and each list "
                "must name images of the label table."
            )
    return {name: parts[name] for name in SPLITS if name in parts}


def _cut(
    examples: Sequence[Example], share: float, seed: int, number: int
) -> tuple[list[Example], list[Example]]:
    """Holds out `share` of the patients. Returns the rest, and the held-out examples."""
    patients = sorted({example.patient for example in examples})  # the rows' order mustn't matter
    order = permutation(len(patients), SPLIT, seed, number)
    held = {patients[i] for i in order[: max(1, round(share * len(patients)))]}
    rest = [example for example in examples if example.patient not in held]
    return rest, [example for example in examples if example.patient in held]


def _listed(examples: Sequence[Example], lists: Mapping[str, PathLike]) -> dict[str, list[Example]]:
    images = [example.image for example in examples]
    places = {name: _read_list(path, images) for name, path in lists.items()}
    parts = {name: [examples[at] for at in sorted(own)] for name, own in places.items()}
    taken = set().union(*places.values())
    rest = [example for at, example in enumerate(examples) if at not in taken]
    if "train" in parts and rest:
        warn(f"{len(rest):,} labelled images are in no list, such as {rest[0].image}; left out.")
    return {"train": rest} | parts


def _read_list(path: PathLike, images: Sequence[str]) -> set[int]:
    """The indices of the `images` that a file names. Lines that match none are skipped."""
    rows = (row.cells for row in tables.rows(path, spaces=True))
    listed = (next(filter(is_image, cells), cells[0]).strip() for cells in rows)
    names = list(dict.fromkeys(without_suffix(name).replace("\\", "/") for name in listed))
    found = matches(names, images)
    for name, own in zip(names, found, strict=True):
        if len(own) > 1:
            raise DataError(
                f"{name} in {path} could be {images[own[0]]} or {images[own[1]]}. "
                "List the images with their folders."
            )
    return {own[0] for own in found if own}
