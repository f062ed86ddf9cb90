"""One open file or object."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from tfpipe.errors import DataError
from tfpipe.storage import buckets
from tfpipe.storage.files import File, is_remote

_PIECE = 2**23


class Handle:
    """Raises `DataError` if the file has changed since it was found. Threads may share it.

    Attributes:
        fd: The descriptor, or -1 for an object in a bucket.
    """

    def __init__(self, file: File) -> None:
        self.file, self.fd = file, -1
        if is_remote(file.path):
            self._object = buckets.Reader(file.path, file.version)
            return
        with self._faults():
            self.fd = os.open(file.path, os.O_RDONLY)
            try:
                self._compare(os.fstat(self.fd))
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)

    def check(self) -> None:
        """Raises `DataError` if the file has changed, or another file has taken its name."""
        if self.fd >= 0:
            with self._faults():
                self._compare(status := os.stat(self.file.path))
                if self.file.modified is not None and status.st_ino != os.fstat(self.fd).st_ino:
                    raise buckets.Changed

    def read(self, offset: int, size: int) -> bytearray:
        """Returns `size` bytes, or fewer at the file's end."""
        data = bytearray(max(0, min(size, self.file.size - offset)))
        self.read_into(offset, [memoryview(data)])
        return data

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        """Fills `views` with consecutive bytes."""
        left = sum(map(len, views))
        with self._faults():
            while left:
                count = (os.preadv if self.fd >= 0 else self._get)(self.fd, views, offset)
                if not count:
                    raise buckets.Changed
                offset, left = offset + count, left - count
                views = _after(views, count) if left else ()

    def _get(self, _: int, views: Sequence[memoryview], offset: int) -> int:
        data = self._object.read(offset, offset + sum(map(len, views)))
        source = io.BytesIO(data)
        return sum(map(source.readinto, views))

    def _compare(self, status: os.stat_result) -> None:
        if status.st_size != self.file.size or self.file.modified not in (None, status.st_mtime_ns):
            raise buckets.Changed

    @contextmanager
    def _faults(self) -> Iterator[None]:
        name = self.file.name
        try:
            yield
        except buckets.Changed:
            raise DataError(
                f"{name} changed while it was in use. Once it is written, start again."
            ) from None
        except FileNotFoundError:
            raise DataError(f"{name} was deleted while it was in use. Start again.") from None
        except OSError as error:
            raise DataError(f"Can't read {name}: {error.strerror}.") from error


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
