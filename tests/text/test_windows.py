"""`from_tokens`, against slices of the same arrays."""

import pickle
import tracemalloc

import numpy as np
import pytest

import tfpipe
from tests.support import column
from tfpipe import DataError, UsageError

IDS = np.random.default_rng(0).integers(50_000, size=1000)


def windows(path, length=16, dtype=None, **options):
    return tfpipe.from_tokens(path, length, dtype, global_batch_size=4, **options)


def labels_in_order(data):
    steps = list(data.batches())
    order = column(steps, "index").argsort()
    ids, label, weight = (column(steps, n)[order] for n in ("token_ids", "label", "sample_weight"))
    np.testing.assert_array_equal(ids[:, 1:], label[:, :-1])
    assert (column(steps, "padding_mask")[order] >= weight).all()
    return label[weight > 0].tolist()


@pytest.mark.parametrize("length", [1, 16, 333, 999, 1000, 4096])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64", ">u2"])
def test_every_token_is_a_label_once(tmp_path, dtype, length):
    IDS.astype(dtype).tofile(tmp_path / "t.bin")
    np.save(tmp_path / "t.npy", IDS.astype(dtype))
    data = windows(tmp_path / "t.bin", length, dtype)
    assert data.num_examples == -(-999 // length)
    assert labels_in_order(data) == IDS[1:].tolist()
    assert labels_in_order(windows(tmp_path / "t.npy", length)) == IDS[1:].tolist()


def test_a_folder_of_files_also_empty_ones(tmp_path):
    parts = np.split(IDS.astype(np.uint16), [100, 100, 101])
    for number, part in enumerate(parts):
        part.tofile(tmp_path / f"train-{number}-of-4.BIN")
    (tmp_path / "meta.pkl").write_text("other")
    data = windows(tmp_path, dtype=np.uint16)
    assert labels_in_order(data) == [*IDS[1:100], *IDS[102:]]
    (tmp_path / "train-1-of-4.BIN").unlink()
    with pytest.raises(DataError, match="1 of 4 shards are missing"):
        windows(tmp_path, dtype=np.uint16)


def test_a_folder_of_splits_is_refused(tmp_path):
    for name in ("train.bin", "val.bin"):
        IDS.astype(np.uint16).tofile(tmp_path / name)
    for path in (tmp_path, tmp_path / "*.bin"):
        with pytest.raises(UsageError, match=r"several splits \(train, val\)"):
            windows(path, dtype="uint16")
    assert windows(sorted(tmp_path.iterdir()), dtype="uint16").num_examples == 126


def test_llm_cs_header_is_no_tokens(tmp_path):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, 1000
    (tmp_path / "t.bin").write_bytes(header.tobytes() + IDS.astype("<u2").tobytes())
    assert labels_in_order(windows(tmp_path / "t.bin")) == IDS[1:].tolist()


@pytest.mark.parametrize(
    ("stored", "given"), [("u4", "u2"), ("u2", "u4"), ("i8", "i4"), ("i8", "u2"), ("u2", "i2")]
)
def test_a_wrong_type_is_refused(tmp_path, stored, given):
    IDS.astype(stored).tofile(tmp_path / "t.bin")
    with pytest.raises(DataError, match="Pass the dtype that it was written with"):
        windows(tmp_path / "t.bin", dtype=given)


def test_bad_files_and_arguments(tmp_path):
    np.save(tmp_path / "good.npy", IDS)
    np.save(tmp_path / "rows.npy", IDS.reshape(10, -1))
    np.save(tmp_path / "floats.npy", IDS / 2)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "good.npy").read_bytes()[:-8])
    (tmp_path / "head.npy").write_bytes((tmp_path / "good.npy").read_bytes()[:20])
    (tmp_path / "odd.bin").write_bytes(bytes(5))
    (tmp_path / "empty.bin").touch()
    for name, dtype, named in [
        ("good.npy", "uint16", "holds int64, not uint16"),
        ("rows.npy", None, "no flat list"),
        ("floats.npy", None, "no flat list"),
        ("cut.npy", None, "cut short"),
        ("head.npy", None, "can't be read"),
        ("odd.bin", "uint16", "cut short"),
        ("odd.bin", None, "Pass dtype="),
        ("odd.bin", "float32", "type of whole numbers"),
        ("empty.bin", "uint16", "under two tokens"),
        ("none.bin", "uint16", "No file matches"),
    ]:
        with pytest.raises(tfpipe.Error, match=named):
            windows(tmp_path / name, dtype=dtype)
    with pytest.raises(DataError, match="List each file once"):
        windows([tmp_path / "good.npy"] * 2)
    with pytest.raises(UsageError, match="pass its file's name"):
        windows(np.load(tmp_path / "good.npy", mmap_mode="r"))


def test_the_fingerprint_follows_the_content_and_the_length(tmp_path):
    for name, ids in (("a", IDS), ("b", IDS), ("c", IDS[::-1])):
        np.save(tmp_path / name, ids)
    a, b, c = (windows(tmp_path / f"{name}.npy").fingerprint for name in "abc")
    assert a == b != c
    assert (
        windows(tmp_path / "a.npy", 500).fingerprint != windows(tmp_path / "a.npy", 501).fingerprint
    )


def test_a_huge_memory_map_is_refused_before_it_is_copied(tmp_path):
    ids = np.memmap(tmp_path / "t.bin", np.uint16, "w+", shape=2**27)
    tracemalloc.start()
    try:
        for options in ({"sequences": [ids]}, {"sequences": [[1]], "targets": [ids]}):
            with pytest.raises(DataError, match=r"0 has over 16,777,216 tokens.*from_tokens"):
                tfpipe.from_sequences(**options, global_batch_size=1)
        with pytest.raises(DataError, match="from_tokens"):
            tfpipe.from_sequences(ids, global_batch_size=1)
        data = windows(tmp_path / "t.bin", 1024, "uint16")
        assert len(pickle.dumps(data)) < 10**4
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
