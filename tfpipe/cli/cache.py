"""The command `cache`."""

import argparse
import re
import time
from typing import Any

from tfpipe.cli.common import command
from tfpipe.console import table

_UNITS = ("B", "kB", "MB", "GB", "TB")


def add_commands(commands: Any) -> None:
    add = command(commands, "cache", cache).add_argument
    add(
        "folder", nargs="?", metavar="DIR", help="a cache_dir or --stage (default: the usual cache)"
    )
    add("--older-than", type=_days, metavar="DAYS", help="entries unused for that long")
    add("--beyond", type=_bytes, metavar="SIZE", help="all but the last used, such as 50G of them")
    add("--source", metavar="PATH", help="entries made from this file, or from files below it")
    add("--delete", action="store_true", help="delete the entries that are listed")


def _days(word: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?", word):
        raise argparse.ArgumentTypeError(f"give a number of days, not {word!r}")
    return float(word)


def _bytes(word: str) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)b?", word.lower())
    if not size:
        raise argparse.ArgumentTypeError(f"give a size such as 500M or 2T, not {word!r}")
    return round(float(size[1]) * 1000 ** " kmgt".index(size[2] or " "))


def _readable(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_UNITS) - 1)
    return f"{size / 1000**power:.{1 if power else 0}f} {_UNITS[power]}"


def cache(
    folder: str | None = None,
    older_than: float | None = None,
    beyond: int | None = None,
    source: str | None = None,
    delete: bool = False,
) -> None:
    """List the cache's entries, or delete some. Whatever is needed again is made again."""
    from tfpipe.storage.cache import Cache, choose_entries, delete_entry, list_entries

    entries = choose_entries(list_entries(folder), older_than, beyond, source)
    rows = []
    for entry in entries:
        first, *others = entry.sources or ["-"]
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        more = f" and {len(others):,} more" if others else ""
        rows.append([entry.kind, _readable(entry.size), used, first + more])
        if delete:
            delete_entry(entry)
    if rows:
        print(table(["kind", "size", "last use", "source"], rows))
    total = _readable(sum(entry.size for entry in entries))
    root = Cache.private(folder).folder.parent
    print(f"{'Deleted ' * delete}{len(entries):,} entries, {total}, in {root}.")
