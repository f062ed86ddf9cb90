"""Other users of a node can't read our copies, plant their own, or be taken for our ranks."""

import os
import pickle
import socket
import stat
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

import tfpipe
from tests.support import cached, column, example, require, wait_for, write_records
from tests.volumes.common import scan
from tfpipe import Error, UsageError, World
from tfpipe.distributed import messages, rendezvous
from tfpipe.storage.cache import Cache
from tfpipe.training import checkpoints

ANNA, BEN, LAB = 60001, 60002, 60010


def fill(folder, into):
    """Builds a pipeline of each kind that keeps copies, and returns some of their values."""
    options = {"global_batch_size": 1, "cache_dir": into}
    records = tfpipe.from_records(folder / "shard", "auto", stage=into, columns=["n"], **options)
    files = {"image": folder / "P.nii.gz", "mask": folder / "P-mask.nii.gz"}
    patches = tfpipe.from_patches({"P": files}, 8, foreground=1, **options)
    text = tfpipe.from_text(folder / "t.txt", str.encode, tokenizer_key="bytes", **options)
    pairs = (records, "n"), (patches, "mask"), (text, "token_ids")
    sums = [int(column(list(data.batches()), name).sum()) for data, name in pairs]
    wait_for(records.source.store.stage.ready.all, 10)
    return sums


@pytest.fixture
def node():
    """A folder of data that all may read, with a `tmp` in which all may write."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        scan(folder)
        write_records(folder / "shard", [example(n=7)], "GZIP")
        (folder / "t.txt").write_text("text")
        (folder / "tmp").mkdir()
        (folder / "tmp").chmod(0o1777)
        yield folder


@contextmanager
def as_user(user):
    require(os.geteuid() == 0, "root, to be other users")
    groups = os.getgroups()
    os.setgroups([LAB])
    os.setegid(user)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


def test_every_copy_is_its_owners_alone(node):
    fill(node, node / "tmp")
    kinds = {path.parent.name for path in cached(node / "tmp")}
    assert kinds >= {"staged-v1", "inflated-v1", "volumes-v2", "centres-v2", "tokens-v5"}
    assert modes(node / "tmp") == {0o700, 0o600}


def test_two_users_stage_in_one_folder(node):
    expected = fill(node, node / "warm")  # which imports all that is needed
    for user in (ANNA, BEN):
        with as_user(user):
            assert fill(node, node / "tmp") == expected
    assert sorted(os.listdir(node / "tmp")) == [f"tfpipe-{ANNA}", f"tfpipe-{BEN}"]
    with as_user(BEN), pytest.raises(PermissionError):
        os.listdir(node / f"tmp/tfpipe-{ANNA}")


@pytest.mark.parametrize("planted", ["folder", "link"])
def test_another_users_files_are_never_used(node, planted):
    fill(node, node / "warm")
    ours = node / f"tmp/tfpipe-{ANNA}"
    with as_user(BEN):
        fill(node, node / "tmp")
        theirs = node / f"tmp/tfpipe-{BEN}"
        for path in (theirs, *theirs.rglob("*")):
            path.chmod(0o777)
        ours.symlink_to(theirs) if planted == "link" else theirs.rename(ours)
    files = {"P": {"image": node / "P.nii.gz", "mask": node / "P-mask.nii.gz"}}
    with as_user(ANNA), pytest.raises(Error, match=f"belongs to the user {BEN}"):
        tfpipe.from_patches(files, 8, global_batch_size=1, cache_dir=node / "tmp")


def test_a_group_shares_a_cache_by_asking(node, monkeypatch, reads):
    expected = fill(node, node / "warm")
    monkeypatch.setenv("TFPIPE_CACHE_GROUP", str(LAB))
    for user, decoded in ((ANNA, 2), (BEN, 0)):
        reads.clear()
        with as_user(user):
            assert fill(node, node / "tmp") == expected and reads.total() == decoded
    assert os.listdir(node / "tmp") == [f"tfpipe-group-{LAB}"]
    assert modes(node / "tmp") == {0o2770, 0o660}
    monkeypatch.setenv("TFPIPE_CACHE_GROUP", "60011")
    with pytest.raises(UsageError, match="one of your groups"):
        Cache.at()


def test_on_one_host_the_token_is_private_and_the_port_on_loopback(tmp_path, monkeypatch):
    monkeypatch.setenv("TFPIPE_CACHE", str(tmp_path))

    def listening():
        found = psutil.Process().net_connections()
        return {own.laddr for own in found if own.status == psutil.CONN_LISTEN}

    before = listening()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(rendezvous.meet, World(0, 2, 0, 2, "srun", "1.0"), 20)
        wait_for(lambda: list(tmp_path.glob("*/*/*.about")))
        ((host, port),) = listening() - before
        assert host == "127.0.0.1" and wait_for(lambda: modes(tmp_path) == {0o700, 0o600}, 5)
        with socket.create_connection((host, port)) as stranger:
            rendezvous.send(stranger, {"token": "a guess", "rank": 1, "endpoints": {}})
            assert stranger.recv(1) == b""
        peers = rendezvous.meet(World(1, 2, 1, 2, "srun", "1.0"), 20)[0]
        assert first.result()[0] == peers and all(peer.startswith("127.") for peer in peers)
    assert not list(tmp_path.glob("*/*/*"))


def test_what_ranks_exchange_comes_back_as_it_was():
    arrays = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros((0, 3)), np.array(True)]
    arrays += [np.array([b"a", "b"], object), np.ones(2, ml_dtypes.bfloat16), np.array(["é"])]
    checkpoint = checkpoints.Checkpoint(3, {"a": [1, None]}, {}, {"model": arrays})
    plain = {
        (1, "a"): (b"\0", ..., 1e-300, float("inf"), 2**70),
        2: np.float32(0.1),
        "p": Path("a"),
    }
    found, same = messages.decode(messages.encode([checkpoint, plain]) + bytes(9))
    assert same == plain and type(same[2]) is np.float32 and found.identity == {"a": [1, None]}
    for theirs, ours in zip(found.arrays["model"], arrays, strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)
        assert theirs.flags.writeable


def test_nothing_that_a_rank_receives_is_unpickled_or_called(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UsageError, match="can't exchange"):
        messages.encode(Planted())
    data = pickle.dumps(Planted())
    texts = b'["eval", "1"]', b'["array", "O", [1]]'
    for message in (data, *(len(text).to_bytes(8, "little") + text + data for text in texts)):
        with pytest.raises((ValueError, KeyError)):
            messages.decode(message)
    assert not (tmp_path / "ran").exists()


def test_the_cache_command(node, cli):
    def kinds(*options):
        printed = cli("cache", into, *options)
        return sorted(line.split()[1] for line in printed.splitlines()[2:-1])

    expected = fill(node, into := node / "tmp")
    unused = Cache.at(into).folder / "volumes-v1"
    unused.mkdir()
    (unused / ("a" * 32)).write_bytes(bytes(2_000_000))
    (unused / "notes.txt").touch()
    (into / ("b" * 32)).touch()
    printed = cli("cache", into)
    assert time.strftime("%Y-%m-%d") in printed and str(node / "P-mask.nii.gz") in printed
    assert "| 2.0 MB " in printed and kinds().count("volumes-v2") == 2
    assert kinds("--source", node / "t.txt") == ["tokens-held-v2", "tokens-v5"]
    assert not kinds("--source", node / "t") and not kinds("--older-than", 1)

    for path in into.rglob("*"):
        if not path.parent.name.startswith("staged"):
            os.utime(path, (time.time() - 3 * 86400,) * 2)
    assert "staged-v1" not in (old := kinds("--older-than", 2)) and "volumes-v2" in old
    fill(node, into)
    assert kinds("--older-than", 2) == ["tokens-held-v2", "volumes-v1"]
    assert "volumes-v1" in kinds("--beyond", "1M") and "volumes-v2" not in kinds("--beyond", "1M")
    assert "Deleted" in cli("cache", into, "--beyond", "1M", "--delete")
    assert "volumes-v1" not in kinds() and "volumes-v2" in kinds()
    cli("cache", into, "--delete")
    left = sorted(path.name for path in into.rglob("*") if path.is_file())
    assert left == ["b" * 32, "notes.txt"] and fill(node, into) == expected
