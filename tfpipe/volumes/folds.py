"""Cross-validation folds that share no patient."""

import os
from collections.abc import Callable, Hashable

from tfpipe.errors import UsageError, check_int
from tfpipe.plan import splitting
from tfpipe.volumes.manifest import Files, Patients, read_patients


def split_patients(
    patients: Patients,
    folds: int = 5,
    *,
    seed: int = 0,
    group: Callable[[str], Hashable] | None = None,
) -> list[tuple[dict[str, Files], dict[str, Files]]]:
    """Returns a `(train, test)` pair of patients for each fold. Each patient is tested once.

    Both halves are dicts that `from_volumes` and `from_patches` accept. Ids that share a file stay
    in one fold, as do a person's sessions in a BIDS or BraTS folder. If a person has several ids in
    another way, give `group`, a function from an id to the person.

    It raises `UsageError` if there are fewer unrelated patients than folds.
    """
    check_int("folds", folds, 2)
    check_int("seed", seed, 0)
    files = read_patients(patients)
    leader = {name: name for name in files}

    def find(name: str) -> str:
        while leader[name] != name:
            name = leader[name]
        return name

    holders: dict[Hashable, str] = {}
    for name in files:
        ties: list[Hashable] = [
            os.path.realpath(p) for paths in files[name].values() for p in paths
        ]
        if person := getattr(files[name], "person", None):
            ties.append(("person", person))
        for tie in ties + ([("group", group(name))] if group else []):
            first, second = sorted((find(name), find(holders.setdefault(tie, name))))
            leader[second] = first
    people = sorted({find(name) for name in files})
    if len(people) < folds:
        raise UsageError(
            f"{folds} folds need as many unrelated patients, and there are {len(people)}."
        )
    fold = dict(zip(people, splitting.assign(len(people), [1] * folds, seed), strict=True))
    return [
        (
            {name: files[name] for name in files if fold[find(name)] != number},
            {name: files[name] for name in files if fold[find(name)] == number},
        )
        for number in range(folds)
    ]
