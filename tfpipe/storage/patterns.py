"""The files that a user's pattern means, and the numbered shards that are missing among them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from tfpipe.errors import DataError, listing
from tfpipe.storage import files as storage
from tfpipe.storage.files import File, is_remote

NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,6})(-of-)(\d{1,6})(\D.*)?", re.DOTALL)
_OWN_HASH = re.compile(r"^-[0-9a-f]{16}(?=\.)")  # after the numbers, in some of Hugging Face's sets


def matches(pattern: str) -> tuple[list[File], str]:
    """The files, and the pattern as it was read.

    Brackets are first taken as part of a name, as in `run [2]`, and then as wildcards.
    """
    parts = (pattern if is_remote(pattern) else os.path.expanduser(pattern)).split("/")
    plain = [part.replace("[", "[[]") for part in parts]
    readings = ("/".join(plain[:count] + parts[count:]) for count in range(len(parts), -1, -1))
    for reading in dict.fromkeys(readings):
        if found := storage.matching(reading):
            return found, reading
    hint = "the bucket's name" if is_remote(pattern) else "the working directory"
    raise DataError(f"No file matches {pattern}. Check the path, and {hint}.")


def gaps(names: Sequence[str], pattern: str) -> list[str]:
    """Of sets named like `-00001-of-00004`: the shards that `pattern` would match, but are missing.

    A set may be spread over folders, and several folders may each hold a set of one name.
    """
    sets: dict[tuple[str, str, str], list[tuple[str, str]]] = defaultdict(list)
    for folder, name in map(os.path.split, names):
        if found := NUMBERED.fullmatch(name):
            sets[found[1], found[4], _OWN_HASH.sub("", found[5] or "")].append((folder, found[2]))
    problems, wanted = [], os.path.basename(pattern).replace("**", "*")
    for (start, total, end), members in sets.items():
        counts = Counter(int(number) for _, number in members)
        first = int(not counts[0] and counts[int(total)] > 0)  # some writers count from 1
        most, width = max(counts.values()), min(len(number) for _, number in members)
        missing = []
        for number in (n for n in range(first, first + int(total)) if counts[n] < most):
            name = f"{start}{number:0{width}}-of-{total}{end}"
            having = {folder for folder, own in members if int(own) == number} if most > 1 else ()
            if storage.matches(name, wanted):
                folder = next((f for f, _ in members if f not in having), members[0][0])
                missing.append(os.path.join(folder, name))
        if missing:
            problems.append(
                f"{len(missing):,} of {int(total):,} shards are missing. Copy or write them again. "
                f"To read only some, pass a list of their names.{listing(missing, 10)}"
            )
    kinds = Counter((m[0][0], start, end) for (start, _, end), m in sets.items())
    for folder, start, _ in (kind for kind, count in kinds.items() if count > 1):
        problems.append(
            f"{os.path.join(folder, start)}* holds sets with different numbers of shards, so one "
            "may be an older copy. Delete it, or pass a list with a pattern for each set."
        )
    return problems
