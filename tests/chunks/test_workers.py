import itertools
import json
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import boto3
import keras
import numpy as np
import pytest
from keras import layers
from moto.server import ThreadedMotoServer

from tests.support import PYTHON, ROOT, mpirun, program, run, shared, wait_for
from tfpipe import DataError, chunks, infer_volume
from tfpipe.chunks import chunk_job, ledger, queue_worker, queues
from tfpipe.chunks.ledger import Attempt, open_ledger
from tfpipe.errors import Error

VOXELS = np.arange(6 * 4 * 5, dtype=np.uint8).reshape(6, 4, 5)
INFER = [PYTHON, "-m", "tfpipe", "infer"]


@pytest.fixture(params=["folder", "sqs"])
def queue(request, monkeypatch):
    if request.param == "folder":
        yield None
        return
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
    settings |= {
        "ACCESS_KEY_ID": "none",
        "SECRET_ACCESS_KEY": "none",
        "DEFAULT_REGION": "us-east-1",
    }
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url = boto3.client("sqs").create_queue(QueueName="chunks")["QueueUrl"]
    yield "sqs://chunks"
    boto3.client("sqs").delete_queue(QueueUrl=url)
    server.stop()


@pytest.fixture
def renewals(monkeypatch):
    """The seconds of each renewal of a lease, on a real queue."""
    seconds = []
    for kind in (queues.FolderQueue, queues._SqsQueue):
        monkeypatch.setattr(
            kind, "renew", lambda q, h, s, renew=kind.renew: renew(q, h, s) or seconds.append(s)
        )
    return seconds


def test_a_lease_is_renewed_while_its_chunk_is_computed(tmp_path, queue, renewals):
    def function(block):
        if block.shape == (*VOXELS.shape, 1):
            before = renewals.count(3)
            wait_for(lambda: renewals.count(3) >= before + 2)
        return block

    job = chunk_job.start(chunks.apply(VOXELS, function), str(tmp_path), VOXELS.shape, None)
    queue_worker.submit(job, queue)
    queue_worker.work(job, lease=3)
    assert renewals.count(3) >= 2 and not job.missing()


def test_doubles_failures_and_strangers(tmp_path, queue):
    seen, broken = [], [True]

    def function(block):
        if block.shape[0] == 1:
            seen.append(z := int(block.min()) // 20)
            assert not (broken and z == 3), "bad chunk"
        return block

    job = chunk_job.start(chunks.apply(VOXELS, function, key="v1"), str(tmp_path), (1, 4, 5), None)
    assert queue_worker.submit(job, queue) == 6
    shared_queue = queues.find_tasks(job.ledger).queue
    shared_queue.put([{"job": "another", "chunk": 1}])
    with ThreadPoolExecutor(2) as pool:
        for worker in [
            pool.submit(queue_worker.work, job, lease=600, attempts=2) for _ in range(2)
        ]:
            with pytest.raises(DataError, match=r"chunk 3 \(3:4,.*bad chunk"):
                worker.result()
    assert set(seen) == set(range(6)) and shared_queue.holds("another")
    assert job.ledger.tries(3).count == 2

    broken.clear()
    assert queue_worker.submit(job, queue) == queue_worker.submit(job, queue) == 1
    queue_worker.work(job, lease=2)
    np.testing.assert_array_equal(chunks.open_volume(tmp_path).read()[..., 0], VOXELS)


ROWS = np.arange(1, 31, dtype=np.uint8).repeat(6).reshape(30, 2, 3)


def rows(out, fails=lambda number: False, error=RuntimeError):
    """A job of 30 chunks, which asks `fails` about each."""

    def function(block):
        if len(block) == 1 and fails(int(block.min()) - 1):
            raise error("no device")
        return block

    return chunk_job.start(chunks.apply(ROWS, function, key="v1"), str(out), (1, 2, 3), None)


def begun(out, done, queue=None):
    job = rows(out)
    queue_worker.submit(job, queue)
    for number in range(done):
        job.compute(number)
    return job


def is_right(out):
    return np.array_equal(chunks.open_volume(out).read()[..., 0], ROWS)


@pytest.mark.parametrize("attempts", [1, 2])
@pytest.mark.parametrize(("done", "breaks_after"), [(0, 0), (0, 7), (29, 0), (26, 2)])
def test_a_broken_worker_stops_and_uses_no_attempts(tmp_path, attempts, done, breaks_after):
    job, calls = begun(tmp_path, done), itertools.count()
    with pytest.raises(Error, match=r"(?s)This worker .*stops.*RuntimeError: no device"):
        queue_worker.work(rows(tmp_path, lambda _: next(calls) >= breaks_after), 600, attempts)
    assert not job.ledger.keys("tries/") and not job.ledger.keys("failed/")
    assert queue_worker.work(job, 600, attempts) == 30 - done - breaks_after and is_right(tmp_path)


def test_a_broken_worker_beside_a_slower_sound_one(tmp_path, queue):
    begun(tmp_path, 0, queue)
    stopped = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        sound = pool.submit(
            queue_worker.work, rows(tmp_path, lambda _: not stopped.wait(60)), 600, 1
        )
        with pytest.raises(Error, match="no device"):
            queue_worker.work(rows(tmp_path, lambda _: True), 600, 1)
        stopped.set()
        assert sound.result() == 30 and is_right(tmp_path)


def test_chunks_that_need_no_network_dont_show_that_it_works(tmp_path):
    def job(broken):
        def model(batch):
            assert not broken, "no device"
            return batch

        volume = ROWS * (np.arange(30) % 10 == 9)[:, None, None]
        steps = chunks.infer(volume, model, patch=(1, 2, 3), skip_empty=True)
        return chunk_job.start(steps, str(tmp_path), (1, 2, 3), None)

    broken = job(faults := [])
    faults.append(True)
    queue_worker.submit(broken, None)
    with pytest.raises(Error, match="This worker"):
        queue_worker.work(broken, 600, 1)
    queue_worker.work(job([]), 600, 1)
    assert not broken.missing()


@pytest.mark.parametrize("attempts", [1, 2])
@pytest.mark.parametrize("bad", [{0}, set(range(12)), set(range(29))], ids=len)
def test_a_single_worker_sets_bad_chunks_aside(tmp_path, bad, attempts):
    job = rows(tmp_path, bad.__contains__)
    queue_worker.submit(job, None)
    with pytest.raises(DataError, match=rf"(?s)^{len(bad)} chunk.*chunk 0 \(0:1,.*no device"):
        queue_worker.work(job, 600, attempts)
    assert set(job.missing()) == job.ledger.numbers("failed") == bad


def test_a_jobs_only_chunk_is_tried_again_but_not_set_aside(tmp_path):
    faults = iter([True] * 6)

    def function(block):
        assert not (len(block) == len(ROWS) and next(faults, False)), "no device"
        return block

    job = chunk_job.start(chunks.apply(ROWS, function), str(tmp_path), ROWS.shape, None)
    queue_worker.submit(job, None)
    with pytest.raises(DataError, match=r"(?s)This worker stops.*chunk 0 .*no device"):
        queue_worker.work(job, 600, 1)
    assert queue_worker.work(job, 600, 1) == 1 and is_right(tmp_path)


class Death(BaseException):
    """Ends a worker before it can write anything more about its chunk."""


@pytest.mark.parametrize("attempts", [1, 3])
def test_deaths_set_aside_only_a_chunk_that_kills_sound_workers(tmp_path, attempts):
    job = begun(tmp_path, 27)
    for _ in range(10):
        with pytest.raises(Death):
            queue_worker.work(rows(tmp_path, lambda _: True, Death), 600, attempts)
    assert not job.ledger.keys("failed/")
    with pytest.raises(DataError, match=r"(?s)^1 chunk.*chunk 28 .*kills"):
        for _ in range(attempts + 2):
            with suppress(Death):
                queue_worker.work(rows(tmp_path, lambda number: number == 28, Death), 600, attempts)
    assert job.missing() == [28]


def test_no_chunk_lists_all_the_others(tmp_path, monkeypatch):
    listed, keys = Counter(), ledger.Ledger.keys
    monkeypatch.setattr(
        ledger.Ledger, "keys", lambda book, prefix: listed.update([prefix]) or keys(book, prefix)
    )
    monkeypatch.setattr(queues, "_PART", 40)
    job = chunk_job.start(chunks.open_volume(np.ones((250, 1, 1), "u1")), str(tmp_path), 1, None)
    queue_worker.submit(job, None)
    assert max(Counter(p.parent for p in tmp_path.glob(".tfpipe/queue/**/*.json")).values()) == 40
    assert queue_worker.work(job) == 250 and not job.missing()
    # TensorStore lists the whole folder of a prefix.
    sizes = Counter(key.rpartition("/")[0] for key in keys(job.ledger, "done/"))
    assert max(sizes.values()) == 100 and "done" not in sizes
    assert sum(count for prefix, count in listed.items() if prefix.count("/") == 1) < 15


def test_an_idle_worker_doesnt_keep_listing(tmp_path, monkeypatch):
    job = begun(tmp_path, 0)
    queues.find_tasks(job.ledger).queue.lease(600)
    listings, missing = [], ledger.Ledger.missing
    monkeypatch.setattr(ledger.Ledger, "missing", lambda book: listings.append(1) or missing(book))
    worker = queue_worker._Worker(job, 600, 1)
    assert not any(worker._finished() for _ in range(20)) and len(listings) == 1


def test_a_first_version_job_keeps_its_done_chunks(tmp_path):
    shutil.copytree(ROOT / "tests/stored/v1/out.zarr", tmp_path / "out")
    book, other = (ledger.open_ledger(str(tmp_path / "out")) for _ in range(2))
    assert other.done_key(0) and not other.done_key(1)
    book.mark_done(1, {"started": 0, "seconds": {}})
    assert book.done_key(0).startswith("done/0-") and chunks.status(tmp_path / "out")["done"] == 2
    wait_for(lambda: other.done_key(1))


@pytest.mark.parametrize(
    ("sentence", "state"),
    [
        ("its workers died, perhaps for lack of memory", Attempt.STARTED),
        (
            "it kills workers that do other chunks, perhaps for lack of memory",
            Attempt.STARTED_AFTER_CHECK,
        ),
        ("ValueError: bad", Attempt.FAILED),
    ],
)
def test_tries_that_earlier_releases_stored_as_sentences(sentence, state, tmp_path):
    ledger = open_ledger(str(tmp_path))
    ledger.put("tries/3", [2, sentence])
    ledger.put("failed/4", sentence)
    assert (ledger.tries(3).count, ledger.tries(3).last) == (2, state)
    assert state is Attempt.STARTED or ledger.tries(4, "failed").describe() == sentence


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("how", ["copied", "copied without empty folders", "moved"])
@pytest.mark.parametrize("where", [None, "old/queue", "old/out/tasks", "never submitted"])
def test_a_half_done_output_resumes_elsewhere(tmp_path, where, how):
    old, new = tmp_path / "old", tmp_path / "new"
    if where == "never submitted":
        list(map(rows(old / "out").compute, range(10)))
    else:
        job = begun(old / "out", 10, where and str(tmp_path / where))
        while queues.find_tasks(job.ledger).queue.lease(600):  # as by the original's workers
            pass
    before = {} if how == "moved" else files(old)
    (shutil.move if how == "moved" else shutil.copytree)(old, new)
    for path in sorted(new.rglob("*"), reverse=True) if "empty" in how else ():
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    if how == "moved" and where is None:  # the same output, whose workers' leases must run out
        queues.find_tasks(ledger.open_ledger(str(new / "out"))).queue.current.release_all()
    assert queue_worker.work(rows(new / "out")) == 20 and is_right(new / "out")
    assert files(old) == before and old.exists() == (how != "moved")


@pytest.mark.parametrize("way", ["work", "submit", "older release", "same queue"])
def test_a_copy_leaves_the_originals_tasks(tmp_path, queue, way):
    queue = queue or str(tmp_path / "queue")
    original = begun(tmp_path / "old", 28, queue)
    copy = rows(shutil.copytree(tmp_path / "old", tmp_path / "new"))
    theirs = queues.find_tasks(original.ledger)
    if way == "same queue":
        assert queues.assign_queue(copy.ledger, queue).name != theirs.name
        return
    if way == "submit":
        queue_worker.submit(copy, None)
    if way == "older release":
        copy.ledger.put("place.json", None)
    assert queue_worker.work(copy) == 2 and is_right(tmp_path / "new")
    assert original.missing() == [28, 29]
    assert len(list(iter(lambda: theirs.queue.lease(600), None))) == 30


def test_lost_and_damaged_tasks_are_queued_again(tmp_path):
    job = begun(tmp_path, 0)
    for path in tmp_path.glob(".tfpipe/queue/queue/*"):
        if json.loads(path.read_text())["chunk"] < 3:
            path.unlink()
        elif json.loads(path.read_text())["chunk"] == 3:
            path.write_text("")
    assert queue_worker.work(job, 600) == 30


@pytest.mark.parametrize("way", ["run", "work"])
def test_the_commands_resume_a_copy(cli, tmp_path, way):
    np.save(tmp_path / "in.npy", ROWS)
    options = ["--input", tmp_path / "in.npy", "--chunk", 1, 2, 3]
    cli("infer", "submit", *options, "--out", tmp_path / "old", "--queue", tmp_path / "queue")
    job = chunk_job.start(
        chunks.open_volume(tmp_path / "in.npy"), str(tmp_path / "old"), None, None
    )
    list(map(job.compute, range(10)))
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "old")
    printed = cli("infer", way, *options * (way == "run"), "--out", tmp_path / "new")
    assert ("20 of 30" if way == "run" else "did 20 chunks") in printed
    assert is_right(tmp_path / "new") and not (tmp_path / "old").exists()


def unet(filters):
    """For anisotropic stacks: it halves y and x only."""

    def block(x, width, depth):
        x = layers.Conv3D(width, (depth, 3, 3), padding="same", activation="relu")(x)
        return layers.Conv3D(width, (1, 3, 3), padding="same", activation="relu")(x)

    image = keras.Input((None, None, None, 1))
    fine = block(image, filters, 1)
    coarse = block(layers.Conv3D(2 * filters, (1, 2, 2), (1, 2, 2))(fine), 2 * filters, 3)
    up = layers.Conv3DTranspose(filters, (1, 2, 2), (1, 2, 2))(coarse)
    return keras.Model(
        image, layers.Conv3D(1, 1, activation="sigmoid")(block(fine + up, filters, 1))
    )


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Options for a U-Net on real sections, and the result in one piece."""
    folder, sections = tmp_path_factory.mktemp("unet"), shared("em/isbi2012/image")
    keras.utils.set_random_seed(0)
    unet(4).save(folder / "m.keras")
    options = [
        "--input",
        sections,
        "--box",
        "0:16,0:256,0:256",
        "--normalize",
        0,
        255,
        "--model",
        folder / "m.keras",
    ]
    volume = chunks.normalize(chunks.cutout(sections, np.s_[:16, :256, :256]), 0, 255)
    expected = infer_volume(folder / "m.keras", volume, patch=(8, 64, 64))
    return [*options, "--patch", 8, 64, 64, "--chunk", 8, 64, 128], expected


@pytest.mark.system
def test_a_killed_worker_is_replaced(cli, stack, tmp_path):
    cli("infer", "submit", *stack[0], "--out", tmp_path)
    work, book = (
        [*INFER, "work", "--out", tmp_path, "--lease", 2],
        ledger.open_ledger(str(tmp_path)),
    )
    run([*program("dying_worker"), *work[3:]], -signal.SIGKILL)
    assert book.numbers("done") and book.numbers("tries") - book.numbers("done")
    assert "finished" in cli(*work[3:])
    np.testing.assert_allclose(chunks.open_volume(tmp_path).read(), stack[1], atol=1e-6)
    assert "16 of 16 chunks done" in cli("infer", "status", "--out", tmp_path)


@pytest.mark.ranks
def test_ranks_share_the_chunks(stack, tmp_path):
    run([*mpirun(2), *INFER, *stack[0], "--out", f"precomputed://{tmp_path}"])
    np.testing.assert_allclose(chunks.open_volume(tmp_path).read(), stack[1], atol=1e-6)
    assert len(ledger.open_ledger(str(tmp_path)).keys("done/")) == 16
