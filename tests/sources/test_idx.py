import gzip
import struct

import numpy as np
import pytest

from tests.support import shared
from tfpipe import DataError, read_idx

TYPES = {8: "B", 9: "b", 11: "h", 12: "i", 13: "f", 14: "d"}


def idx(code, shape, values):
    return struct.pack(
        f">HBB{len(shape)}I{len(values)}{TYPES[code]}", 0, code, len(shape), *shape, *values
    )


@pytest.mark.parametrize("code", TYPES)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_type(tmp_path, code, pack):
    last = 200 if code == 8 else -100
    (tmp_path / "f").write_bytes(pack(idx(code, (2, 2), [1, 2, 3, last])))
    array = read_idx(tmp_path / "f")
    assert array.tolist() == [[1, 2], [3, last]] and isinstance(array, np.memmap) == (pack is bytes)


def test_mnist():
    assert read_idx(shared("idx/mnist/t10k-images-idx3-ubyte.gz")).shape == (10_000, 28, 28)
    labels = read_idx(shared("idx/mnist/uncompressed/t10k-labels-idx1-ubyte"))
    assert labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89PNG....", "magic number"),
        (b"\0\0\x08\x02\0\0", "inside its header"),
        (idx(8, (3,), [1, 2]), "only 2"),
        (idx(8, (1,), [1, 2]), "holds more"),
        (idx(14, (2**31, 2**31), [1]), "claims"),
    ],
)
def test_bad_files(tmp_path, pack, content, message):
    (tmp_path / "f").write_bytes(pack(content))
    with pytest.raises(DataError, match=message):
        read_idx(tmp_path / "f")
