"""Copies of shards on a node's own disk."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tfpipe.console import progress
from tfpipe.errors import DataError, Error
from tfpipe.parallel import staggered, threaded
from tfpipe.records import index
from tfpipe.records.indexing import Shard, stale
from tfpipe.storage import cache, handles
from tfpipe.storage.cache import PathLike
from tfpipe.storage.files import File
from tfpipe.world import World


def staged(shards: Sequence[Shard], folder: PathLike, world: World) -> list[Shard]:
    """The shards, read from copies in `folder`. The ranks of a host share the copying."""

    def copy(shard: Shard) -> Shard:
        def make(path: Path) -> None:
            with open(path, "wb") as out:
                out.writelines(handles.pieces(shard.file))
            # The copy is stored under the index's digest, so check that it has that digest.
            with closing(handles.Handle(File(shard.name, str(path), shard.file.size))) as copied:
                digest = index.scan(copied).digest
            if digest != shard.index.digest:
                raise DataError(
                    f"{shard.name} isn't the file that was indexed. {stale(shard.index_file)}"
                )

        def whole(path: Path) -> str:
            if path.stat().st_size != shard.file.size:
                raise ValueError(f"{path} has the wrong size")
            return str(path)

        try:
            path = cache.opened("staged-v1", shard.index.digest, make, whole, folder)
        except cache.Unwritable as error:
            raise Error(f"Can't stage the shards in {folder}: {error.reason}.") from error
        advance(1)
        return replace(shard, file=File(f"{shard.name} (staged as {path})", path, shard.file.size))

    def each(some: list[Shard]) -> list[Shard]:
        return list(threaded(copy, some, 8, name="stage"))

    host = World(world.local_rank % world.local_size, world.local_size)
    with progress("Staging", len(shards), "files") as advance:
        return staggered(each, shards, host)
