"""One open file or object, which is opened again after a passing fault."""

import errno
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from tfpipe.errors import DataError, SystemFault
from tfpipe.storage import PathLike, buckets, files
from tfpipe.storage.faults import storage_call
from tfpipe.storage.files import File, is_remote

_PIECE = 2**23
_OBJECT_BUFFER = 2**22  # each read is a request


class FileChanged(SystemFault):
    """A file was changed or deleted after it was found. `path` says which."""

    path = ""


class Descriptor:
    """Closes when its last user lets go. If it closed sooner, its number could be reused."""

    number = -1

    def __init__(self, path: PathLike) -> None:
        self.number = os.open(path, os.O_RDONLY)
        self.status = os.fstat(self.number)

    def __del__(self, close: Any = os.close) -> None:
        if self.number >= 0:
            close(self.number)


class Handle:
    """Raises `FileChanged` if the file has changed since it was found. Threads may share it.

    Attributes:
        descriptor: None for an object in a bucket, and after a fault.
    """

    def __init__(self, file: File, descriptor: Descriptor | None = None) -> None:
        self.file = file
        self.descriptor = descriptor
        self._object = None
        if is_remote(file.path):
            self._object = buckets.ObjectReader(file.path, file.version)
        else:
            with self._as_data_errors():
                storage_call(file.name, self._opened)

    def close(self) -> None:
        self.descriptor = None

    def _opened(self) -> Descriptor:
        descriptor = self.descriptor
        if descriptor is None:
            descriptor = Descriptor(self.file.path)
            self._check_unchanged(descriptor.status)
            self.descriptor = descriptor
        return descriptor

    def check(self) -> None:
        """Raises `FileChanged` if the file has changed, or another file has taken its name."""
        descriptor = self.descriptor
        if descriptor:
            with self._as_data_errors():
                status = storage_call(self.file.name, lambda: os.stat(self.file.path))
                self._check_unchanged(status)
                if self.file.modified is not None and status.st_ino != descriptor.status.st_ino:
                    raise buckets.Changed

    def read(self, offset: int, size: int) -> bytearray:
        """Returns `size` bytes, or fewer at the file's end."""
        data = bytearray(max(0, min(size, self.file.size - offset)))
        self.read_into(offset, [memoryview(data)])
        return data

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        """Fills `views` with consecutive bytes."""
        left = sum(map(len, views))
        with self._as_data_errors():
            while left:
                count = storage_call(self.file.name, lambda: self._read_once(offset, views))  # noqa: B023
                if not count:
                    raise buckets.Changed
                offset = offset + count
                left = left - count
                views = _after(views, count) if left else ()

    def _read_once(self, offset: int, views: Sequence[memoryview]) -> int:
        if self._object:
            data = self._object.read(offset, offset + sum(map(len, views)))
            return sum(map(io.BytesIO(data).readinto, views))
        descriptor = self._opened()
        try:
            return os.preadv(descriptor.number, views, offset)
        except OSError:
            self.descriptor = None  # a stale one stays stale
            raise

    def _check_unchanged(self, status: os.stat_result) -> None:
        if status.st_size != self.file.size or self.file.modified not in (None, status.st_mtime_ns):
            raise buckets.Changed

    @contextmanager
    def _as_data_errors(self) -> Iterator[None]:
        try:
            yield
        except buckets.Changed:
            problem = "changed while it was in use. Once it is written, start again."
        except FileNotFoundError:
            problem = "was deleted while it was in use. Start again."
        except OSError as error:
            raise DataError(f"Can't read {self.file.name}: {error.strerror}.") from error
        else:
            return
        changed = FileChanged(f"{self.file.name} {problem}")
        changed.path = self.file.path
        raise changed


def _after(views: Sequence[memoryview], count: int) -> list[memoryview]:
    """What is left of `views` after their first `count` bytes."""
    rest = []
    for view in views:
        rest.append(view[count:])
        count = max(0, count - len(view))
    return rest


def pieces(file: File) -> Iterator[bytearray]:
    """The whole file, from its start."""
    with closing(Handle(file)) as handle:
        for offset in range(0, file.size, _PIECE):
            yield handle.read(offset, _PIECE)


def contents(file: File) -> bytes:
    return b"".join(pieces(file))


class _RawFile(io.RawIOBase):
    """A handle as a file object. It has no `fileno`, by which a library could go around it."""

    def __init__(self, handle: Handle) -> None:
        self.name = handle.file.name
        self.size = handle.file.size
        self.fault: DataError | None = None
        self._handle = handle
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("a position lies before the file's start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self.fault:
            raise self.fault
        view = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        try:
            self._handle.read_into(self._position, [view])
        except DataError as error:
            self.fault = error
            raise
        self._position += len(view)
        return len(view)

    def close(self) -> None:
        self._handle.close()
        super().close()


class _Buffered(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        """Reads the rest in one call, and reserves no more than is left for a damaged length."""
        left = max(0, self.raw.size - self.tell())  # type: ignore[attr-defined]
        return super().read(left if size is None or size < 0 else min(size, left))


@contextmanager
def open_file(path: PathLike, buffer: int = 2**16) -> Iterator[IO[bytes]]:
    """Like `open(path, "rb")`, but whoever reads never sees a passing fault. It takes URLs too.

    A lasting fault is raised at the block's end too, since libraries take it for damage, or for
    the file's end.
    """
    name = os.fspath(path)
    if is_remote(name):
        found = files.stat(name)
        if found is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        with open_found(found, max(buffer, _OBJECT_BUFFER)) as stream:
            yield stream
        return
    descriptor = storage_call(name, lambda: Descriptor(name))
    status = descriptor.status
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
    if not stat.S_ISREG(status.st_mode):  # a pipe can't be read again
        with open(descriptor.number, "rb", closefd=False) as pipe:
            yield pipe
        return
    file = File(name, os.path.abspath(name), status.st_size, status.st_mtime_ns)
    handle = Handle(file, descriptor)
    del descriptor
    with _as_stream(handle, buffer) as stream:
        yield stream


def open_found(file: File, buffer: int) -> AbstractContextManager[IO[bytes]]:
    """`open_file`, for a file or an object that has been found."""
    return _as_stream(Handle(file), buffer)


@contextmanager
def _as_stream(handle: Handle, buffer: int) -> Iterator[IO[bytes]]:
    stream = _RawFile(handle)
    try:
        with _Buffered(stream, buffer) as buffered:
            yield buffered
    except Exception:
        if not stream.fault:
            raise
    if stream.fault:
        raise stream.fault


def read_bytes(path: PathLike, size: int = -1) -> bytes:
    """A file's content, or its first `size` bytes."""
    with open_file(path, buffer=512) as file:
        return file.read(size)


def read_small_file(path: str, most: int) -> bytes | None:
    """A file's content in the fewest calls, or None if it has more than `most` bytes."""

    def attempt() -> bytes | None:
        descriptor = Descriptor(path)
        size = descriptor.status.st_size
        if size > most:
            return None
        content = os.read(descriptor.number, size)
        while len(content) < size and (rest := os.read(descriptor.number, size - len(content))):
            content += rest
        return content

    return storage_call(path, attempt)


@contextmanager
def as_data_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SystemFault(f"Can't read {name}: {error.strerror}.") from error


@contextmanager
def local_copy(path: PathLike, *beside: PathLike) -> Iterator[Path]:
    """A private, temporary copy, for a library that opens files itself and hides their faults.

    The files `beside` are copied too, so that a relative path from `path` still leads to them.
    """
    with tempfile.TemporaryDirectory(prefix="tfpipe-") as folder:
        names = list(dict.fromkeys(map(os.path.abspath, (path, *beside))))
        common = os.path.commonpath(list(map(os.path.dirname, names)))
        copies = [Path(folder, os.path.relpath(name, common)) for name in names]
        for name, copy in zip(names, copies, strict=True):
            copy.parent.mkdir(parents=True, exist_ok=True)
            with open_file(name) as source, open(copy, "wb") as target:
                shutil.copyfileobj(source, target, _PIECE)
        yield copies[0]
