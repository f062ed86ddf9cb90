"""Writes a set of shards.

Each rank writes its share as drafts, under temporary names. Rank 0 then renames them all.
"""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tfpipe.console import progress
from tfpipe.distributed.group import Group
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, Error
from tfpipe.parallel import threaded_map
from tfpipe.records import framing, index, schema
from tfpipe.records.encoding import EncodedExample
from tfpipe.records.features import Features
from tfpipe.records.index import Index
from tfpipe.storage import buckets, files, handles, writing
from tfpipe.storage.faults import retrying
from tfpipe.storage.files import NUMBERED

SHARD_BYTES = 2**27  # by default
_AT_ONCE = 16  # small requests to the storage


@dataclass(frozen=True)
class PlannedShard:
    """A shard to write.

    Attributes:
        path: Its final name.
        key: Its draft's name, which includes a digest of what is known of its contents.
        numbers: The numbers of its examples.
        read: Encodes the examples with the given numbers. For one that is left out, it gives the
            reason as a string.
        checked: The positions in `numbers` that are compared before an earlier draft is kept.
    """

    path: str
    key: str
    numbers: range
    read: Callable[[Sequence[int]], Iterable[EncodedExample | str]]
    checked: Sequence[int] = ()


@dataclass(frozen=True)
class Draft:
    index: Index
    features: Features
    left_out: dict[int, str]  # the reason, by example number


class _OtherShardFailed(Exception):
    """Another shard has failed."""


@contextmanager
def locked_folder(folder: str, group: Group) -> Iterator[None]:
    """Locks `folder`, so that a second job that writes there fails. A bucket is not locked."""
    with ExitStack() as stack:
        if not files.is_remote(folder):
            group.from_first(lambda: stack.enter_context(writing.sole_writer(Path(folder))))
        yield


def draft_share(
    folder: str, planned: Sequence[PlannedShard], world: World, workers: int = 1
) -> None:
    """Writes this rank's drafts into `folder`, except those that an earlier run has finished."""
    share = planned[world.rank :: world.size]
    stopped = threading.Event()

    def draft(shard: PlannedShard) -> None:
        try:
            earlier = _load_draft(folder, shard)
            if earlier and not earlier.left_out and holds(earlier.index, shard, shard.checked):
                advance(len(shard.numbers))
            else:
                retrying(shard.path, lambda: _write(folder, shard, advance, stopped))
        except _OtherShardFailed:
            pass
        except BaseException:
            stopped.set()
            raise

    if world.size > 1:
        title = f"Writing rank 0's share of {world.size}"
    else:
        title = "Writing"
    with progress(title, sum(len(shard.numbers) for shard in share), "examples") as advance:
        if workers == 1:  # on the caller's thread, which a user's dataset may need
            for shard in share:
                draft(shard)
            return
        with closing(threaded_map(draft, share, workers, name="write")) as results:
            try:
                list(results)
            finally:
                stopped.set()


def holds(stored: Index, shard: PlannedShard, places: Sequence[int]) -> bool:
    """Whether the shard's examples at `places` are the records that were written there."""
    if len(stored.sizes) != len(shard.numbers):
        return False
    if len(places):
        encoded = shard.read([shard.numbers[place] for place in places])
    else:
        encoded = ()
    return all(
        isinstance(example, EncodedExample)
        and len(example.record) + framing.OVERHEAD == stored.sizes[place]
        and framing.masked(framing.crc32c(example.record)) == stored.checksums[place]
        for place, example in zip(places, encoded, strict=True)
    )


def _write(
    folder: str, shard: PlannedShard, advance: Callable[[int], object], stopped: threading.Event
) -> None:
    path = os.path.join(folder, shard.key)
    sizes = []
    checksums = []
    left_out = {}
    features: Features = {}
    files.remove(f"{path}.json")
    with files.creating(path) as file:
        for number, example in zip(shard.numbers, shard.read(shard.numbers), strict=True):
            if stopped.is_set():
                raise _OtherShardFailed
            advance(1)
            if isinstance(example, str):
                left_out[number] = example
                continue
            features = schema.merged(features, example.features, f"Example {number}")
            framed = framing.frame(example.record)
            file.write(framed)
            sizes.append(len(framed))
            checksums.append(int.from_bytes(framed[-framing.FOOTER.size :], "little"))
            if files.is_remote(path) and file.tell() > buckets.MAX_MOVED_BYTES:
                raise DataError(
                    f"{shard.path} is above the limit of {buckets.MAX_MOVED_BYTES >> 30} GiB for "
                    "a shard in a bucket. Use more shards."
                )
    note = {"sizes": sizes, "checksums": checksums, "features": schema.as_json(features)}
    with files.creating(f"{path}.json") as file:
        file.write(json.dumps(note | {"left_out": left_out}).encode())


def _load_draft(folder: str, shard: PlannedShard) -> Draft | None:
    path = os.path.join(folder, shard.key)
    data = files.stat(path)
    stored = data and files.stat(f"{path}.json")
    if not (data and stored):
        return None
    try:
        note = json.loads(handles.contents(stored))
        left_out = {int(number): why for number, why in note["left_out"].items()}
        draft_index = Index.of(note["sizes"], note["checksums"])
        draft = Draft(draft_index, schema.from_json(note["features"]), left_out)
    except (ValueError, KeyError, TypeError):
        return None
    return draft if draft_index.size == data.size else None


def drafts(folder: str, planned: Sequence[PlannedShard]) -> list[Draft]:
    """The finished drafts of all ranks, each with the features that fit the whole set."""
    finished = []
    features: Features = {}
    loaded = threaded_map(lambda shard: _load_draft(folder, shard), planned, _AT_ONCE, name="write")
    for shard, draft in zip(planned, list(loaded), strict=True):
        if draft is None:
            raise Error(f"Rank 0 can't see {shard.path} in {folder}. All ranks must share it.")
        features = schema.merged(features, draft.features, f"Example {shard.numbers[0]}")
        finished.append(draft)
    return [replace(draft, features=features) for draft in finished]


def existing(prefix: str) -> list[str]:
    """The paths of the shards that have this prefix, whatever their total."""
    folder, start = os.path.split(prefix)
    numbered = filter(None, map(NUMBERED.fullmatch, files.names_in(folder)))
    return [os.path.join(folder, f[0]) for f in numbered if f[1] == f"{start}-" and not f[5]]


def remove(prefix: str) -> None:
    """Deletes the shards at `prefix`, with their index (of either version) and their schema."""
    old = existing(prefix)
    described = {index.set_file(name, suffix) for name in old for suffix in (".npz", schema.SUFFIX)}
    place = os.path.join(os.path.dirname(prefix), index.FOLDER)
    described |= {os.path.join(place, f"{os.path.basename(name)}.npz") for name in old}
    for names in (old, filter(None, described)):
        list(threaded_map(files.remove, names, _AT_ONCE, name="write"))


def publish(folder: str, planned: Sequence[PlannedShard], done: Sequence[Draft]) -> None:
    """Renames the drafts, and writes the schema and the index.

    Until the last shard has its name, a reader raises `DataError` for the missing one.
    """

    def rename(shard: PlannedShard) -> None:
        files.move(os.path.join(folder, shard.key), shard.path)

    schema.save(planned[0].path, done[0].features)
    list(threaded_map(rename, planned, _AT_ONCE, name="write"))
    names = [os.path.basename(shard.path) for shard in planned]
    # Last, since an index that is older than its shards has to be checked against them.
    with files.creating(str(index.set_file(planned[0].path, ".npz"))) as file:
        index.save_indexes(
            file, {name: draft.index for name, draft in zip(names, done, strict=True)}
        )
