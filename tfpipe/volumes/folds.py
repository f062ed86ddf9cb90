"""Which ids are one person's, and cross-validation folds that share no person."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from tfpipe.arguments import check_int
from tfpipe.distributed.shared_work import once_for_all_ranks
from tfpipe.errors import UsageError
from tfpipe.imaging.manifest import PatientFiles, PatientsSource, all_paths, read_patients
from tfpipe.plan import splitting
from tfpipe.storage import folders
from tfpipe.storage.files import map_concurrently
from tfpipe.tables import columns, key
from tfpipe.tables.cells import comparable, is_missing
from tfpipe.tables.columns import factorize


def split_patients(
    patients: PatientsSource,
    folds: int = 5,
    *,
    seed: int = 0,
    group: Callable[[str], Hashable] | None = None,
    layout: str | None = None,
) -> list[tuple[dict[str, PatientFiles], dict[str, PatientFiles]]]:
    """Returns a `(train, test)` pair of patients for each fold. Each patient is tested once.

    Both halves are dicts that `from_volumes` and `from_patches` accept. A person's ids stay in one
    fold: those that share a file, a cell of the manifest's `person` column, or a BIDS or BraTS
    subject. If a person has several ids in another way, give `group`, a function from an id to the
    person. `layout` is as in `read_patients`.

    It raises `UsageError` if there are fewer unrelated patients than folds.
    """
    check_int("folds", folds, 2)
    check_int("seed", seed, 0)
    files = read_patients(patients, layout)
    names = sorted(files)
    ties = [*relations({name: files[name] for name in names}, _real_paths(files)).values()]
    if group:
        ties.append(factorize(map(group, names))[1])
    groups = splitting.connected_groups([np.arange(len(names)), *ties])
    firsts, person = np.unique(groups, return_inverse=True)
    count = len(firsts)
    if count < folds:
        raise UsageError(f"{folds} folds need as many unrelated patients, and there are {count}.")
    fold = dict(zip(names, splitting.assign(count, [1] * folds, seed)[person], strict=True))
    return [
        (
            {name: files[name] for name in files if fold[name] != number},
            {name: files[name] for name in files if fold[name] == number},
        )
        for number in range(folds)
    ]


def _real_paths(patients: Mapping[str, PatientFiles]) -> Callable[[Path], str]:
    paths = all_paths(patients)
    resolve_all = partial(map_concurrently, folders.real_path, paths)
    real_paths = once_for_all_ranks("real-paths-v1", None, paths, resolve_all)
    return dict(zip(paths, real_paths, strict=True)).__getitem__


def relations(
    patients: Mapping[str, PatientFiles], real_path: Callable[[Path], str]
) -> dict[str, np.ndarray]:
    """Arrays with a value for each id. Ids with an equal value in any of them are one person's."""
    persons = [_persons(files) for files in patients.values()]
    related = {}
    for title in dict.fromkeys(title for of_id in persons for title in of_id):
        values = (of_id.get(title, name) for name, of_id in zip(patients, persons, strict=True))
        related[title] = columns.from_texts(list(map(comparable, values)))
    return related | {"file": _shared_files(patients, real_path)}


def _persons(files: PatientFiles) -> dict[str, str]:
    """Who a patient is, according to the layout and to each column that says so."""
    persons = {
        title: cell.text
        for title, cell in getattr(files, "cells", {}).items()
        if (columns.names_a_person(title) or key(title) == "subject") and not is_missing(cell.text)
    }
    person = getattr(files, "person", None)
    if person:
        persons["person in the layout"] = person
    return persons


def _shared_files(
    patients: Mapping[str, PatientFiles], real_path: Callable[[Path], str]
) -> np.ndarray:
    """For each id, the first file of the first id that shared files link it with."""
    paths = [
        [real_path(path) for of_key in files.values() for path in of_key]
        for files in patients.values()
    ]
    holders = Counter(path for of_id in paths for path in set(of_id))
    # A further file that everybody has is an atlas or a template, and no person's.
    paths = [
        of_id[:1] + [path for path in of_id[1:] if holders[path] < len(paths)] for of_id in paths
    ]
    counts = np.array(list(map(len, paths)))
    holder = np.repeat(np.arange(len(paths)), counts)
    first_holder = splitting.connected_groups(
        [holder, factorize(p for of_id in paths for p in of_id)[1]]
    )
    return np.array([paths[first][0] for first in first_holder[np.cumsum(counts) - counts]], object)
