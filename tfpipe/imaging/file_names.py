"""Finds the file that a table's name for an image refers to."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence


def matching_paths(
    names: Sequence[str], paths: Sequence[str], is_image: Callable[[str], bool]
) -> list[list[int]]:
    """For each name, the indices of the paths that end in it. Case and suffix don't matter.

    Names may start with folders that the paths lack. The same number of folders is then removed
    from all names, so that a missing `patient5/view1.jpg` is never taken for another patient's.
    """

    @functools.cache
    def by_ending(depth: int) -> dict[str, list[int]]:
        index = defaultdict(list)
        for place, path in enumerate(paths):
            ending = "/".join(path.casefold().rsplit("/", depth)[-depth:])
            index[ending].append(place)
            if is_image(ending):
                index[ending.rpartition(".")[0]].append(place)
        return index

    def ending_in(name: str) -> list[int]:
        candidates = by_ending(name.count("/") + 1).get(name.casefold(), [])
        # Prefer a match in the same case. Skip that for many matches, where it would be quadratic.
        if 1 < len(candidates) < 9:
            exact = [place for place in candidates if name in paths[place]]
        else:
            exact = candidates
        return exact or candidates

    endings = ["/".join(part for part in name.split("/") if part.strip(".")) for name in names]
    count = len(set(endings))
    while not any(matches := list(map(ending_in, endings))):
        shorter = [ending.partition("/")[2] or ending for ending in endings]
        if shorter == endings or len(set(shorter)) < count:
            return matches
        endings = shorter
    if not all(matches):  # where no file name occurs twice, the folders don't matter
        bases = [ending.rpartition("/")[2] for ending in endings]
        if len(set(bases)) == count and len({p.rpartition("/")[2] for p in paths}) == len(paths):
            return [places or ending_in(base) for places, base in zip(matches, bases, strict=True)]
    return matches
