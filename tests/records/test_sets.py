"""Sets of shards that are wrong, or that only look so."""

import os
import shutil

import pytest

import tfpipe
from tests.support import column, write_records
from tfpipe import DataError
from tfpipe.records import index
from tfpipe.records.framing import frame

pytestmark = pytest.mark.usefixtures("inner_loop")


def read(files, **options):
    data = tfpipe.from_records(files, global_batch_size=4, shuffle=False, **options)
    return list(map(int, column(list(data.batches()), "record")))


def shards(folder, names):
    folder.mkdir(exist_ok=True, parents=True)
    for number, name in enumerate(names):
        (folder / name).write_bytes(frame(b"%d" % number))
    return [folder / name for name in names]


NAMES = [
    [f"train-{n:05}-of-00004" for n in range(4)],
    [f"train.tfrecord-{n:05}-of-00004" for n in range(4)],
    [f"train-{n}-of-4.tfrecord.gz" for n in range(4)],
    [f"train_{n:03}-of-004.tfrec" for n in range(1, 5)],
]


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("lost", [0, 2])
def test_a_missing_shard_is_named(tmp_path, names, lost):
    paths = shards(tmp_path, names)
    assert read(tmp_path / "train*") == [0, 1, 2, 3]
    paths.pop(lost).unlink()
    for build in (tfpipe.from_records, tfpipe.interleave_records):
        for pattern in (tmp_path / "train*", [tmp_path / "**/*"]):
            with pytest.raises(DataError, match=f"(?s)1 of 4 shards are missing.*{names[lost]}"):
                build(pattern, global_batch_size=1)
    assert read(paths) == [n for n in range(4) if n != lost]


def test_a_pattern_may_pick_some_numbers(tmp_path):
    paths = shards(tmp_path, NAMES[0])
    assert read(tmp_path / "train-0000[13]-*") == [1, 3]
    assert read(tmp_path / "train-*2-of-*") == [2]
    paths[3].unlink()
    with pytest.raises(DataError, match=paths[3].name):
        read(tmp_path / "train-0000[13]-*")


def test_sets_in_several_folders(tmp_path):
    shards(tmp_path / "halves/a", NAMES[0][:2]), shards(tmp_path / "halves/b", NAMES[0][2:])
    assert read(tmp_path / "halves/*/train-*") == [0, 1, 0, 1]
    shards(tmp_path / "sites/a", NAMES[0]), shards(tmp_path / "sites/b", NAMES[0][1:])
    with pytest.raises(DataError, match="sites/b/train-00000-of-00004"):
        read(tmp_path / "sites/*/train-*")


def test_inspect_reports_a_missing_shard(cli, tmp_path):
    shards(tmp_path, NAMES[0][1:])
    for path in (tmp_path, tmp_path / "train-*"):
        printed = cli("inspect", path, status=1)
        assert "3 records" in printed and printed.count("train-00000-of-00004") == 1


def test_an_empty_shard_is_warned_of_and_an_older_set_refused(tmp_path, capsys):
    paths = shards(tmp_path, NAMES[0])
    read(tmp_path / "train-*")
    assert not capsys.readouterr().err
    paths[1].write_bytes(b"")
    assert read(tmp_path / "train-*") == [0, 2, 3]
    assert f"0 bytes. Did their writing or copying fail?\n  {paths[1]}" in capsys.readouterr().err
    shards(tmp_path, ["train-00000-of-00001"])
    with pytest.raises(tfpipe.DataError, match="different numbers of shards"):
        read(tmp_path / "train-*")
    assert len(read([tmp_path / "train-*-of-00004", tmp_path / "train-*-of-00001"])) == 4


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_and_its_link_are_both_named(tmp_path, link):
    first, _ = shards(tmp_path, ["s-0", "s-1"])
    link(first, tmp_path / "s-latest")
    with pytest.raises(DataError, match=r"s-0 and .*s-latest are the same file"):
        read(tmp_path / "s-*")
    assert read([tmp_path / "s-1", tmp_path / "s-latest"]) == [1, 0]


@pytest.mark.parametrize("name", ["run [2]", "[a]/b [0-9]", "50% [done"])
def test_brackets_in_a_folders_name(tmp_path, name):
    shards(tmp_path / name, NAMES[0]), shards(tmp_path / "run 2", ["train-other"])
    assert read(tmp_path / name / "train-*") == [0, 1, 2, 3]
    assert read(tmp_path / name / "train-0000[12]-*") == [1, 2]


def overwrite(path, data):
    with open(path, "r+b") as file:
        file.write(data)


def replace(path, data):
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)


def swapped(path, change, keep_date):
    """Intact records of the same sizes, in another order."""
    before, data = path.stat(), path.read_bytes()
    change(path, data[len(data) // 2 :] + data[: len(data) // 2])
    if keep_date:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("keep_date", [False, True])
@pytest.mark.parametrize("change", [overwrite, replace])
@pytest.mark.parametrize("begun", [False, True])
def test_a_shard_that_changes_during_a_run(tmp_path, change, keep_date, begun):
    path = write_records(tmp_path / "s", [b"1", b"2"])
    steps = tfpipe.from_records(path, global_batch_size=2).batches(500)
    if begun:
        next(steps)
    swapped(path, change, keep_date)
    with pytest.raises(DataError, match=r"/s\b.*changed while it was in use"):
        for batch in steps:
            assert list(map(int, batch["record"])) == list(batch["index"] + 1)


@pytest.mark.parametrize("change", [overwrite, replace])
def test_a_shard_that_was_replaced_with_its_old_date(tmp_path, change):
    tfpipe.write_records({"n": [1, 2]}, tmp_path / "s")
    swapped(tmp_path / "s-00000-of-00001", change, keep_date=True)
    with pytest.raises(DataError, match=r"isn't the one that was indexed.*\.index/s-of-00001.npz"):
        read(tmp_path / "s-*")
    with pytest.raises(DataError, match="isn't the one that was indexed"):
        read(tmp_path / "s-*", stage=tmp_path / "disk")
    (tmp_path / ".index/s-of-00001.npz").unlink()
    data = tfpipe.from_records(tmp_path / "s-*", "auto", global_batch_size=2, shuffle=False)
    assert next(data.batches())["n"].tolist() == [2, 1]


def test_a_copied_set_needs_no_scan(tmp_path, monkeypatch):
    tfpipe.write_records({"n": range(9)}, tmp_path / "a/s", shards=3)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    for path in (tmp_path / "b").glob("s-*"):
        os.utime(path, (2e9, 2e9))
    monkeypatch.delattr(index, "scan")
    data = tfpipe.from_records(tmp_path / "b/s-*", "auto", global_batch_size=9, shuffle=False)
    assert next(data.batches())["n"].tolist() == list(range(9))


def test_ranks_share_the_indexing(tmp_path, monkeypatch):
    """Each starts at its own part. One that is killed then has left that part to the others."""
    shards(tmp_path / "data", [f"s-{n}" for n in range(8)])
    scanned, scan = [], index.scan

    def counted(handle, *more):
        if len(scanned) == limit:
            raise KeyboardInterrupt
        scanned.append(handle.file.name)
        return scan(handle, *more)

    monkeypatch.setattr(index, "scan", counted)
    for rank in (3, 1, 2):
        limit = len(scanned) + 2
        with pytest.raises(KeyboardInterrupt):
            read(tmp_path / "data/s-*", world=tfpipe.World(rank, 4))
    limit = 99
    assert read(tmp_path / "data/s-*", world=tfpipe.World(0, 4)) == [0, 4]
    assert len(scanned) == len(set(scanned)) == 8


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert read(shards(tmp_path, ["s"]), cache_dir=tmp_path / "file/cache") == [0]
    assert "indexed anew at each start" in capsys.readouterr().err


def test_a_python_set_of_files_is_read_in_name_order(tmp_path):
    assert read(set(shards(tmp_path, "abcdefghijkl"))) == list(range(12))
