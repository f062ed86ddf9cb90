"""Mutated and oversized files for our own parsers, under a cap on memory.

Usage: fuzz.py FOLDER ROUNDS
"""

import gzip
import random
import resource
import struct
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import nibabel
import psutil

from tfpipe import DataError, World, read_idx, tables
from tfpipe.imaging import reading
from tfpipe.records import framing, index
from tfpipe.records.files import list_shards
from tfpipe.records.index import open_shards
from tfpipe.records.store import RecordStore, all_records

folder, rounds, dice = Path(sys.argv[1]), int(sys.argv[2]), random.Random(0)
cap = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
RECORDS = [b"", b"first", bytes(range(200)), b"last"]
SHARD = b"".join(map(framing.frame, RECORDS))
IDX = struct.pack(">HBBII6h", 0, 0x0B, 2, 2, 3, *range(6))


def mutated(data):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 2, 8])):
        at, size = dice.randrange(len(data) + 1), dice.choice([1, 1, 4, 40])
        data[at : at + size] = dice.choice([dice.randbytes(size), b"\xff" * size, bytes(size), b""])
    return data[: dice.randrange(len(data) + 1)] if dice.random() < 0.2 else data


def written(name, data):
    (folder / name).write_bytes(data)
    return folder / name


def records(path):
    return list(all_records(RecordStore(open_shards(list_shards(path), World(), folder / "cache"))))


intact = written("intact-00000-of-00001", SHARD)
(folder / ".index").mkdir()
with open(folder / ".index/intact-of-00001.npz", "wb") as file:
    index.save_indexes(file, {intact.name: open_shards(list_shards(intact), World())[0].index})
good_index = Path(file.name).read_bytes()
for number in range(rounds):
    pack = dice.choice([bytes, gzip.compress, zlib.compress])
    with suppress(DataError):  # a cut between records leaves a whole, shorter file
        assert set(records(written(f"s{number}", mutated(pack(SHARD))))) <= set(RECORDS)
    Path(file.name).write_bytes(mutated(good_index))
    assert records(intact) == RECORDS
    with suppress(DataError):
        read_idx(written(f"i{number}", mutated(dice.choice([bytes, gzip.compress])(IDX)))).sum()

scan = nibabel.Nifti1Header()
scan.set_data_shape((3000, 3000, 3000))
zeros = gzip.compress(bytes(2**24))
for read, path in [
    (records, written("huge-record", framing.header_for(2**40))),
    (records, written("bomb", zeros * 200)),
    (read_idx, written("huge-idx", gzip.compress(b"\0\0\x08\x02" + b"\xff" * 8) + zeros * 200)),
    (reading.read_header, written("huge.nii.gz", gzip.compress(scan.binaryblock) + zeros * 200)),
    (lambda p: list(tables.rows(p)), written("line.csv.gz", gzip.compress(b"a" * 2**24) * 200)),
]:
    try:
        read(path)
    except DataError as error:
        print("refused:", error)
