"""`shrink=`: a smaller copy of each image, as shards in the cache."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tfpipe.console import progress
from tfpipe.core.damage import sound_or
from tfpipe.distributed.world import World, own_cores
from tfpipe.errors import DataError, is_damage
from tfpipe.images.catalogue import ImageStore, ReadBytes
from tfpipe.imaging import photos
from tfpipe.parallel import staggered, threaded_map
from tfpipe.records import framing
from tfpipe.records.copies import CachedCopy
from tfpipe.records.image_feature import naming
from tfpipe.records.index import Shard, open_shards
from tfpipe.records.store import OpenRecords, RecordStore
from tfpipe.storage import PathLike, files
from tfpipe.storage.cache import Cache
from tfpipe.transforms.resampling import resized

QUALITY = 90
_SHARD_IMAGES = 2048
_AT_ONCE = 32  # images that are read together
_DAMAGED = b""  # the record of an image that can't be decoded


class ShrunkImages(ImageStore):
    """A damaged image has no copy. Its original is read instead, and says what is wrong."""

    def __init__(
        self, original: ImageStore, side: int, world: World, cache_dir: PathLike | None, count: int
    ) -> None:
        self.original = original
        self.side = side
        self.identity = original.identity
        self.sources = original.sources
        cuts = [*range(0, count, _SHARD_IMAGES), count]
        parts = list(itertools.starmap(range, itertools.pairwise(cuts)))
        cache = Cache.at(cache_dir)
        copies = []
        for part, version in zip(parts, original.versions(parts), strict=True):
            entry = cache.entry("shrunk-images-v2", [version, side], self.sources)
            copies.append(CachedCopy(str(entry.path), entry, partial(self._write, part)))
        self._make_missing(copies, world)
        self.records = RecordStore(_shards(copies, parts, world, cache_dir))
        self.timings = self.records.timings

    def _make_missing(self, copies: list[CachedCopy], world: World) -> None:
        def make(copy: CachedCopy) -> None:
            copy.entry.make(copy.write)
            copy.entry.note_use()
            advance(1)

        def make_all(in_turn: list[CachedCopy]) -> list[None]:
            return list(threaded_map(make, in_turn, own_cores(world), name="shrink"))

        statuses = files.map_concurrently(lambda copy: copy.entry.status(), copies)
        for copy in itertools.compress(copies, statuses):
            copy.entry.note_use()
        missing = [copy for copy, status in zip(copies, statuses, strict=True) if not status]
        with progress("Shrinking", len(missing), "shards") as advance:
            staggered(make_all, missing, world)

    def _write(self, part: range, path: Path) -> None:
        def smaller(index: np.ndarray) -> list[bytes]:
            return list(map(self._smaller, read(index, 0)))

        with open(path, "wb") as file, self.original.open() as read:
            for first in range(0, len(part), _AT_ONCE):
                index = np.array(part[first : first + _AT_ONCE])
                file.writelines(map(framing.frame, sound_or(_DAMAGED, smaller, index)))

    def _smaller(self, data: bytes) -> bytes:
        """An image that is small enough stays as it is, so it loses nothing."""
        image = photos.EncodedImage(data, 3)
        if image.is_grey:
            image = photos.EncodedImage(data, 1)
        shorter = min(image.shape[:2])
        if shorter <= self.side:
            image[...]  # raises if it is damaged
            return data
        size = [side * self.side // shorter for side in image.shape[:2]]  # as `Resize` rounds
        return photos.as_jpeg(resized(image, size), QUALITY)

    def locate(self, number: int) -> str:
        return self.original.locate(number)

    @contextmanager
    def open(self) -> Iterator[ReadBytes]:
        def read(index: np.ndarray, epoch: int) -> list[bytes]:
            images = copies.read(index, epoch)
            for row in [row for row, data in enumerate(images) if data == _DAMAGED]:
                (data,) = read_original(index[row : row + 1], epoch)
                with naming(self.locate, int(index[row])):
                    images[row] = self._smaller(data)
            return list(map(photos.SoundImage, images))

        with closing(OpenRecords(self.records)) as copies, self.original.open() as read_original:
            yield read

    def versions(self, parts: Sequence[range]) -> list[str]:
        return [f"{version} {self.side}" for version in self.original.versions(parts)]


def _shards(
    copies: list[CachedCopy], parts: list[range], world: World, cache_dir: PathLike | None
) -> list[Shard]:
    """A copy that is damaged is made again, now or when it is read."""

    def opened(some: list[CachedCopy], world: World) -> list[Shard]:
        found = files.stat_all([copy.name for copy in some])
        return open_shards(list(filter(None, found)), world, cache_dir)

    def whole(some: list[CachedCopy], counts: list[int], world: World) -> list[Shard] | None:
        try:
            shards = opened(some, world)
        except DataError as error:
            if not is_damage(error):
                raise
            return None
        return shards if list(map(len, shards)) == counts else None

    shards = whole(copies, list(map(len, parts)), world)
    if shards is None:
        for copy, part in zip(copies, parts, strict=True):
            if not whole([copy], [len(part)], World()):
                copy.make()
        shards = opened(copies, world)
    pairs = zip(shards, copies, strict=True)
    return [replace(shard, file=copy.file(shard.file.size), copy=copy) for shard, copy in pairs]
