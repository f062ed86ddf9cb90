"""What a cache holds, and which of it to delete."""

import json
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tfpipe.storage import PathLike, files, folders, handles
from tfpipe.storage.cache import ABOUT, Cache

# What releases up to 0.2.0 kept directly in the chosen folder, which may hold anything else too.
_EARLIER_KINDS = re.compile(
    r"(centres|cropped|dicom-series|foreground|horovod|inflated|record-columns|record-index"
    r"|rendezvous|scales|staged|tokens|volumes)-v\d+"
)
_NAME = re.compile(r"(?:\.tmp-.*-)?([0-9a-f]{32})(\..*)?")
_DAY = 24 * 3600


@dataclass
class Held:
    """An entry with all its files. `used` is in seconds since 1970."""

    kind: str
    paths: list[Path]
    size: int
    used: float
    sources: list[str]
    uses: list[Path]


def contents(cache_dir: PathLike | None) -> list[Held]:
    """The user's and the group's entries, from the one that was used last."""
    homes = dict.fromkeys([Cache.at(cache_dir).folder, Cache.private(cache_dir).folder])
    kinds = [child for home in homes for child in folders.children(home)]
    for child in folders.children(Cache.private(cache_dir).folder.parent):
        if _EARLIER_KINDS.fullmatch(child.name) and child.path.stat().st_uid == os.geteuid():
            kinds.append(child)
    found = {path: held for kind in kinds for path, held in _entries(kind.path)}
    for held in found.values():
        for other in filter(None, map(found.get, held.uses)):
            other.used = max(other.used, held.used)
    return sorted(found.values(), key=lambda held: -held.used)


def _entries(kind: Path) -> Iterator[tuple[Path, Held]]:
    grouped = defaultdict(list)
    for child in folders.children(kind, hidden=True):
        if named := _NAME.fullmatch(child.name):
            grouped[kind / named[1]].append(child)
    for path, children in grouped.items():
        paths = [child.path for child in children]
        inside = [f.path for c in children if c.is_folder for f in folders.below(c.path, True)]
        found = list(filter(None, map(folders.status, paths + inside)))
        about = {}
        with suppress(FileNotFoundError, ValueError, handles.FileChanged):
            about = json.loads(handles.read_bytes(f"{path}{ABOUT}"))
        size = sum(status.st_size for status in found)
        used = max((status.st_mtime for status in found), default=0)
        uses = [kind.parent / name for name in about.get("uses", ())]
        yield path, Held(kind.name, paths, size, used, about.get("sources", []), uses)


def chosen(
    entries: Sequence[Held], older_than: float | None, beyond: int | None, source: str | None
) -> list[Held]:
    """Those of `contents` that meet every condition that is given.

    Args:
        older_than: Days without a use.
        beyond: Bytes. The entries that were used last, up to that size, aren't chosen.
        source: A file, or a folder above it.
    """
    found = list(entries)
    if source is not None:
        names = {files.absolute(source).rstrip("/"), folders.real_path(source)}
        starts = tuple(f"{name}/" for name in names)
        found = [held for held in found if any(f"{s}/".startswith(starts) for s in held.sources)]
    while beyond is not None and found and found[0].size <= beyond:
        beyond -= found.pop(0).size
    if older_than is not None:
        found = [held for held in found if held.used < time.time() - older_than * _DAY]
    return found


def delete(held: Held) -> None:
    for path in held.paths:
        if folders.is_folder(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            files.remove(str(path))
