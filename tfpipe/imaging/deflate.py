"""Checks zlib and gzip streams, for the libraries that ignore their checksums."""

import zlib
from typing import IO

_PIECE = 2**20


def check(file: IO[bytes], name: str) -> None:
    """Raises `ValueError` unless an intact stream begins at the file's position."""
    data = b""
    while True:
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either format
        while not inflater.eof:
            data = data or file.read(_PIECE)
            try:
                inflated = inflater.decompress(data, _PIECE)
            except zlib.error as error:
                raise ValueError(f"{name} is damaged ({error})") from error
            if not (data or inflated or inflater.eof):
                raise ValueError(f"{name} is truncated")
            data = inflater.unconsumed_tail
        data = inflater.unused_data + file.read(2)
        if not data.startswith(b"\x1f\x8b"):  # a further member of gzip
            return
