"""Real processes, for which file locks do nothing or fail, as between a cluster's nodes."""

import errno
import os
import signal
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from tests.support import PYTHON, ROOT, run, started, wait_for
from tfpipe import UsageError, chunks
from tfpipe.storage import writing

pytestmark = pytest.mark.system

START = """
import pathlib, socket, sys, time
from tfpipe.storage import writing, cache
folder, host = pathlib.Path(sys.argv[1]), sys.argv[2]
socket.gethostname = lambda: host
"""
OWNER = """
with writing.sole_writer(folder):
    print("holding", flush=True)
    with writing.atomic(folder / "result") as temporary:
        temporary.write_text(host)
        input()
"""


@pytest.fixture(scope="module", params=[0, errno.ENOSYS], ids=["no-op", "ENOSYS"])
def env(request, tmp_path_factory):
    library = tmp_path_factory.mktemp("locks") / "broken.so"
    run(["gcc", "-shared", "-fPIC", "-o", library, ROOT / "tests/programs/broken_locks.c"])
    return {"LD_PRELOAD": str(library), "LOCK_ERRNO": str(request.param)}


@pytest.fixture
def node(env, tmp_path):
    """Starts code as if on the named host."""

    @contextmanager
    def start(code, host):
        with started([PYTHON, "-c", START + code, tmp_path, host], env, stdin=-1) as process:
            yield process

    return start


def test_nodes_fill_the_cache_at_once_and_keep_one_whole_file(node, tmp_path):
    code = """
def make(path):
    with open(path, "w") as file:
        print("writing", flush=True)
        input()
        file.write(host * 1000)
print(cache.Cache.at(folder).entry("kind-v1", 1).load(make, pathlib.Path.read_text) == "one" * 1000)
"""
    with node(code, "one") as one:
        assert one.stdout.readline() == "writing\n"
        with node(code, "two") as two:
            assert two.stdout.readline() == "writing\n"
            assert [p.communicate("\n", 30)[0] for p in (one, two)] == ["True\n"] * 2
    assert not list(tmp_path.glob("*/kind-v1/.tmp*"))


def test_of_jobs_that_start_together_one_gets_the_folder(node, tmp_path):
    with ExitStack() as stack:
        jobs = [stack.enter_context(node("input()" + OWNER, f"host{n}")) for n in range(4)]
        for job in jobs:
            print(file=job.stdin, flush=True)
        (winner,) = wait_for(
            lambda: len(live := [j for j in jobs if j.poll() is None]) < 2 and live
        )
        assert all("Another job is writing" in j.stdout.read() for j in jobs if j is not winner)
        winner.communicate("\n", 30)
    assert os.listdir(tmp_path) == ["result"]
    assert (tmp_path / "result").read_text() == f"host{jobs.index(winner)}"


def test_a_frozen_job_loses_the_folder_and_can_write_no_more(node, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SILENCE", 3.0)
    with node(OWNER, "elsewhere") as first:
        first.stdout.readline()
        with pytest.raises(UsageError, match="from elsewhere"), writing.sole_writer(tmp_path):
            pass
        first.send_signal(signal.SIGSTOP)
        with writing.sole_writer(tmp_path):
            writing.write_json(tmp_path / "result", "second")
            first.send_signal(signal.SIGCONT)
            assert "no longer holds" in first.communicate("\n", 30)[0]
            writing.write_json(tmp_path / "more", "second")
    assert (tmp_path / "result").read_text() == '"second"\n'
    assert sorted(os.listdir(tmp_path)) == ["more", "result"]


def test_a_job_that_was_killed_on_this_host_frees_the_folder_at_once(node, tmp_path, capsys):
    with node(OWNER, os.uname().nodename) as first:
        first.stdout.readline()
    with writing.sole_writer(tmp_path):
        assert "Waiting" not in capsys.readouterr().out
    assert not os.listdir(tmp_path)


def test_only_leftovers_of_dead_or_long_silent_writers_are_deleted(node, tmp_path):
    code = "with writing.atomic(folder / host) as t: t.touch(); print(flush=True); input()"
    for host in (os.uname().nodename, "recent", "old"):
        with node(code, host) as killed:
            killed.stdout.readline()
    os.utime(next(tmp_path.glob(".tmp-*-old")), (0, 0))
    with writing.atomic(tmp_path / "live") as temporary:
        temporary.touch()
        writing.remove_leftovers(tmp_path)
        assert sorted(path.name.split("-")[-1] for path in tmp_path.iterdir()) == ["live", "recent"]


def test_workers_write_the_same_chunks_of_a_store(env, tmp_path):
    code = """
import sys, numpy as np
from tfpipe.imaging import stores
from tfpipe.imaging.reading import open_volume
like = open_volume(np.zeros((32, 64, 64), np.uint16))
store = stores.create(stores.folder(sys.argv[1]), "zarr3", like, (32, 64, 64))
print(flush=True), input()
for size in range(1, 150):  # the compressed lengths differ, so a mixture would show
    block = np.random.default_rng(size).integers(size * int(sys.argv[2]), size=like.shape)
    store.array.write(block.astype(np.uint16)).result()
    store.array.read().result()
store.array.write(np.full(like.shape, 7, np.uint16)).result()
"""
    with ExitStack() as stack:
        commands = ([PYTHON, "-c", code, tmp_path / "out.zarr", scale] for scale in (1, 400))
        workers = [stack.enter_context(started(c, env, stdin=-1)) for c in commands]
        for worker in workers:
            assert "\n" in worker.stdout
        for worker in workers:
            print(file=worker.stdin, flush=True)
        assert [(worker.stdout.read(), worker.wait()) for worker in workers] == [("", 0)] * 2
    assert np.all(chunks.open_volume(tmp_path / "out.zarr").read() == 7)
