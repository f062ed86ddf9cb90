"""The TFRecord container: each record is length, CRC of the length, data, CRC of the data."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from fastcrc import crc32

from tfpipe.errors import DataError

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
OVERHEAD = HEADER.size + FOOTER.size
MAX_RECORD_BYTES = 2**30
MAX_INFLATED_BYTES = 2**38
REMEDY = "Copy or write that file again, or leave it out."

crc32c = crc32.iscsi


def masked(crc: Any) -> Any:
    """TFRecord's masked form of a CRC, for a number or an array of uint32."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def header_for(length: int) -> bytes:
    return HEADER.pack(length, masked(crc32c(length.to_bytes(8, "little"))))


def frame(record: bytes) -> bytes:
    return header_for(len(record)) + record + FOOTER.pack(masked(crc32c(record)))


def record_length(header: bytes) -> int | None:
    """The length that `header` states, or None if it isn't a whole, intact header."""
    length = int.from_bytes(header[:8], "little")
    return length if header == header_for(length) else None


def compression_of(start: bytes, name: str) -> str:
    """'', 'GZIP' or 'ZLIB', from a file's first 12 bytes. File names say nothing reliable."""
    # Plain comes first: a record's length can begin with the same bytes as either magic number.
    if not start or record_length(start) is not None:
        return ""
    if start[:2] == b"\x1f\x8b":
        return "GZIP"
    if start[0] & 0x8F == 8 and int.from_bytes(start[:2], "big") % 31 == 0:
        return "ZLIB"
    raise not_records(name)


def not_records(name: str) -> DataError:
    return DataError(
        f"{name} is not a TFRecord file, or its first bytes are damaged. "
        "Narrow the pattern so that it matches only shards, or write the file again. For tars of "
        "images, use from_images."
    )


def bad_frame(name: str, number: int, offset: int, header: bytes) -> DataError:
    length = record_length(header)
    if length is None and len(header) == HEADER.size:
        return DataError(f"{name}: record {number} (byte {offset}) has a damaged header. {REMEDY}")
    if length is not None and length > MAX_RECORD_BYTES:
        return DataError(
            f"{name}: record {number} claims {length:,} bytes, above the limit of "
            f"{MAX_RECORD_BYTES:,}. Write smaller records."
        )
    return DataError(f"{name} is truncated inside record {number} (byte {offset}). {REMEDY}")


def inflate(compressed: Iterable[bytearray], name: str) -> Iterator[bytes]:
    """Decompresses a gzip or zlib shard in pieces, and stops at the first bad header."""
    count = 0
    next_header = 0  # its place in the inflated file
    start = 0  # that of the next piece
    unread = b""  # the beginning of a header that the last piece ended in
    for piece in inflated_pieces(compressed, name):
        data = unread + piece
        first = start - len(unread)
        start += len(piece)
        while next_header + HEADER.size <= start:
            header = data[next_header - first : next_header - first + HEADER.size]
            length = record_length(header)
            if length is None and not count:
                raise not_records(name)
            if length is None or length > MAX_RECORD_BYTES:
                raise bad_frame(name, count, next_header, header)
            next_header += length + OVERHEAD
            count += 1
        unread = data[next_header - first :]
        yield piece


def inflated_pieces(compressed: Iterable[bytearray], name: str) -> Iterator[bytes]:
    """The pieces have a bounded size. The file may have several members."""
    inflater = None
    total = 0
    data = b""
    small = (
        big[start : start + 2**16] for big in compressed for start in range(0, len(big), 2**16)
    )
    try:
        while data or (data := bytes(next(small, b""))):
            if inflater is None or inflater.eof:
                inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            piece = inflater.decompress(data)  # at most about 1,000 times its input
            data = inflater.unused_data
            total += len(piece)
            if total > MAX_INFLATED_BYTES:
                raise DataError(
                    f"{name} inflates to more than the limit of {MAX_INFLATED_BYTES >> 30} GiB. "
                    "Split it, or store it uncompressed."
                )
            yield piece
    except zlib.error as error:
        raise DataError(f"{name}: its compressed data is damaged ({error}). {REMEDY}") from error
    if inflater is not None and not inflater.eof:
        raise DataError(f"{name} is truncated: its compressed data ends early. {REMEDY}")
