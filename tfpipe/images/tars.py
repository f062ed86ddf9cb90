"""WebDataset tars, read in place through an index of their members."""

import json
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import IO

import numpy as np

from tfpipe.core.blocks import Arrays
from tfpipe.distributed.shared_work import divide_arrays
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError
from tfpipe.images.catalogue import Catalogue, ImageStore, ReadBytes, StoredLabels, Texts, Wanted
from tfpipe.images.listing import is_image
from tfpipe.parallel import staggered
from tfpipe.records import framing
from tfpipe.records.copies import CachedCopy
from tfpipe.storage import PathLike, files, handles
from tfpipe.storage.cache import Cache
from tfpipe.storage.files import File
from tfpipe.storage.identity import digest
from tfpipe.storage.ranges import Destination, OpenFiles
from tfpipe.storage.read_concurrency import ReadTimings

_GZIP = b"\x1f\x8b"
_MOST_LABEL_BYTES = 2**24  # of a member that holds one
_NO_SAMPLE = re.compile(r"(^|/)(\.[^./]|__[^/]*__($|/)|__MACOSX/)")  # hidden files, and notes

Sample = dict[str, tarfile.TarInfo]  # by suffix


def has_suffix(name: str) -> bool:
    return name.lower().endswith((".tar", ".tgz", ".tar.gz"))


def is_tar(file: File) -> bool:
    if has_suffix(file.name):
        return True
    with closing(handles.Handle(file)) as handle:
        return handle.read(257, 5) == b"ustar"


class TarImages(ImageStore):
    """`tars` are as the user gave them, and `plain` are those or their decompressed copies."""

    def __init__(self, tars: Sequence[File], plain: Sequence[File], index: Arrays) -> None:
        self.tars = tars
        self.plain = plain
        self.names = Texts(index["names"])
        self.offsets = index["offsets"]
        self.sizes = index["sizes"]
        self.ends = np.cumsum(index["counts"])
        self.identity = digest([self.names.digest, Texts(self.sizes.view(np.uint8)).digest])
        self.sources = [tar.path for tar in tars]
        self.timings = ReadTimings()

    def _tar_of(self, numbers: np.ndarray) -> np.ndarray:
        return self.ends.searchsorted(numbers, "right")

    def locate(self, number: int) -> str:
        return f"{self.tars[int(self._tar_of(np.array(number)))].name}, {self.names[number]}"

    @contextmanager
    def open(self) -> Iterator[ReadBytes]:
        def read(index: np.ndarray, epoch: int) -> list[bytes]:
            sizes = self.sizes[index]
            ends = sizes.cumsum()
            joined = np.empty(ends[-1], np.uint8)
            into = Destination(joined, ends - sizes, sizes)
            opened.read(self._tar_of(index), self.offsets[index], [into], epoch=epoch)
            return [part.tobytes() for part in np.split(joined, ends[:-1])]

        with closing(OpenFiles(self.plain, self.timings)) as opened:
            yield read

    def versions(self, parts: Sequence[range]) -> list[str]:
        def version(part: range) -> str:
            first, last = self._tar_of(np.array([part[0], part[-1]])).tolist()
            start = part.start - (int(self.ends[first - 1]) if first else 0)
            states = list(map(_state, self.tars[first : last + 1]))
            return digest([states, start, [self.names[number] for number in part]])

        return list(map(version, parts))


def _state(tar: File) -> list[object]:
    return [tar.path, tar.size, tar.modified, tar.version]


def in_tars(
    tars: Sequence[File], wanted: Wanted, world: World, cache_dir: PathLike | None
) -> Catalogue:
    wanted.refuse("tars", "root")
    key = [list(map(_state, tars)), wanted.image, wanted.label]
    entry = Cache.at(cache_dir).entry("tar-index-v1", key, [tar.path for tar in tars])
    index = divide_arrays(entry, tars, partial(_index, wanted, cache_dir), world, "Indexing")
    if not len(index["sizes"]):
        raise DataError(f"There are no images in {tars[0].name}. Check that it is the right file.")

    def plain(number: int) -> File:
        size = int(index["inflated sizes"][number])
        return _copy_of(tars[number], cache_dir).ensure(size) if size else tars[number]

    readable = staggered(lambda numbers: list(map(plain, numbers)), range(len(tars)), world)
    store = TarImages(tars, readable, index)
    texts = Texts(index["labels"]).tolist()
    labels = None
    if isinstance(wanted.label, str) or any(texts):
        if not all(texts):
            raise DataError(
                f"{store.locate(texts.index(''))} has no label {wanted.label or 'cls'!r}. Name a "
                "suffix or a key of the samples' JSON with label=, or pass label=False."
            )
        labels = StoredLabels.of_cells(texts, store.locate)
    return Catalogue("WebDataset tars", store, store.names, labels)


def _copy_of(tar: File, cache_dir: PathLike | None) -> CachedCopy:
    return CachedCopy.inflated(tar, cache_dir, framing.inflated_pieces)


def _index(wanted: Wanted, cache_dir: PathLike | None, tar: File) -> Arrays:
    with closing(handles.Handle(tar)) as handle:
        is_compressed = handle.read(0, len(_GZIP)) == _GZIP
    plain = _copy_of(tar, cache_dir).make() if is_compressed else tar
    # A bucket is read through, since a request for each header would take longer.
    buffer = 2**23 if files.is_remote(plain.path) else 2**13
    images = []
    labels = []
    with handles.open_found(plain, buffer) as file:
        for key, sample in _samples(file, plain).items():
            images.append(_image_of(sample, wanted.image, f"{tar.name}: the sample {key!r}"))
            labels.append(_label_of(sample, wanted.label, file, f"{tar.name}, {key}"))
    return {
        "names": Texts.of(member.name.removeprefix("./") for member in images).packed,
        "labels": Texts.of(labels).packed,
        "offsets": np.array([member.offset_data for member in images], np.int64),
        "sizes": np.array([member.size for member in images], np.int64),
        "counts": np.array([len(images)]),
        "inflated sizes": np.array([plain.size if is_compressed else 0]),
    }


def _members(file: IO[bytes], tar: File) -> list[tarfile.TarInfo]:
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            members = archive.getmembers()
            file.seek(archive.offset)
    except tarfile.TarError as error:
        raise DataError(
            f"{tar.name} is no tar, or is cut off ({error}). {framing.REMEDY}"
        ) from None
    # Python takes a damaged or missing header for the end, which really is a block of zeros.
    end = file.tell()
    has_end = tar.size - end >= tarfile.BLOCKSIZE
    if not has_end or any(any(piece) for piece in iter(partial(file.read, 2**16), b"")):
        raise DataError(f"{tar.name} is cut off or damaged at byte {end:,}. {framing.REMEDY}")
    return members


def _samples(file: IO[bytes], tar: File) -> dict[str, Sample]:
    """A sample is the files whose names are equal up to their first dot."""
    samples: dict[str, Sample] = defaultdict(dict)
    earlier: dict[str, tarfile.TarInfo] = {}
    for member in _members(file, tar):
        if member.islnk() and member.linkname in earlier:
            target = earlier[member.linkname]
            member.type, member.offset_data, member.size = (
                target.type,
                target.offset_data,
                target.size,
            )
        earlier[member.name] = member
        if member.isdir() or _NO_SAMPLE.search(member.name) or member.name.endswith("Thumbs.db"):
            continue
        if not member.isreg() or member.issparse() or member.size > framing.MAX_RECORD_BYTES:
            raise DataError(
                f"{tar.name}, {member.name} is no plain file of up to 1 GiB. Remove it."
            )
        folder, name = os.path.split(member.name)
        stem, dot, suffix = name.partition(".")
        sample = samples[os.path.join(folder, stem)] if dot else {}
        if sample.setdefault(suffix.lower(), member) is not member:
            raise DataError(f"{tar.name} has {member.name} twice. Give each sample its own name.")
    return samples


def _image_of(sample: Sample, given: str | None, title: str) -> tarfile.TarInfo:
    if given is None:
        suffixes = [suffix for suffix in sample if is_image(f".{suffix}")]
    else:
        suffixes = [suffix for suffix in sample if suffix == given.lower().lstrip(".")]
    if len(suffixes) != 1:
        error = UsageError if suffixes else DataError
        raise error(
            f"{title} must have one image, and has the suffixes {', '.join(sample)}. If one of "
            "those is the image, name it with image=."
        )
    return sample[suffixes[0]]


def _label_of(sample: Sample, given: str | bool | None, file: IO[bytes], title: str) -> str:
    """From a member of that suffix, or else a key of the sample's JSON. Empty if it has none."""

    def text(suffix: str) -> str:
        file.seek(sample[suffix].offset_data)
        return file.read(min(sample[suffix].size, _MOST_LABEL_BYTES)).decode("utf-8-sig").strip()

    if given is False:
        return ""
    suffix = given.lower().lstrip(".") if isinstance(given, str) else "cls"
    try:
        if suffix in sample:
            return text(suffix)
        notes = json.loads(text("json")) if "json" in sample else None
    except ValueError as error:
        raise DataError(f"The label of {title} can't be read ({error}). Correct it.") from None
    value = notes.get(given or "label") if isinstance(notes, dict) else None
    if isinstance(value, list | dict):
        raise DataError(f"The label of {title} is not one value. Pass another label=, or False.")
    return "" if value is None else str(value)
