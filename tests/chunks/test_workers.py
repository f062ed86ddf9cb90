import signal
from concurrent.futures import ThreadPoolExecutor

import boto3
import keras
import numpy as np
import pytest
from moto.server import ThreadedMotoServer

from tests.support import PYTHON, mpirun, program, run, shared, wait_for
from tfpipe import DataError, chunks, infer_volume
from tfpipe.bench.chunks import unet
from tfpipe.chunks import fleet, jobs, queues
from tfpipe.imaging import ledger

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
    for kind in (queues._Folder, queues._Sqs):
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

    job = jobs.start(chunks.apply(VOXELS, function), str(tmp_path), VOXELS.shape, None)
    fleet.submit(job, queue)
    fleet.work(job, lease=3)
    assert renewals.count(3) >= 2 and not job.missing()


def test_doubles_failures_and_strangers(tmp_path, queue):
    seen, broken = [], [True]

    def function(block):
        if block.shape[0] == 1:
            seen.append(z := int(block.min()) // 20)
            assert not (broken and z == 3), "bad chunk"
        return block

    job = jobs.start(chunks.apply(VOXELS, function), str(tmp_path), (1, 4, 5), None)
    assert fleet.submit(job, queue) == 6
    tasks = fleet._queue(job, queue)
    tasks.put([{"job": "another", "chunk": 1}])
    with ThreadPoolExecutor(2) as pool:
        for worker in [pool.submit(fleet.work, job, lease=600, attempts=2) for _ in range(2)]:
            with pytest.raises(DataError, match=r"chunk 3 \(3:4,.*bad chunk"):
                worker.result()
    assert sorted(seen) == [0, 1, 2, 3, 3, 4, 5] and tasks.size() == 1

    broken.clear()
    assert fleet.submit(job, queue) == fleet.submit(job, queue) == 1
    fleet.work(job, lease=2)
    np.testing.assert_array_equal(chunks.open_volume(tmp_path).read()[..., 0], VOXELS)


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
        "0:16,:,:",
        "--normalize",
        0,
        255,
        "--model",
        folder / "m.keras",
    ]
    volume = chunks.normalize(chunks.cutout(sections, np.s_[:16, :, :]), 0, 255)
    expected = infer_volume(folder / "m.keras", volume, patch=(8, 64, 64))
    return [*options, "--patch", 8, 64, 64, "--chunk", 8, 128, 256], expected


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


def test_ranks_share_the_chunks(stack, tmp_path):
    run([*mpirun(2), *INFER, *stack[0], "--out", f"precomputed://{tmp_path}"])
    np.testing.assert_allclose(chunks.open_volume(tmp_path).read(), stack[1], atol=1e-6)
    assert len(ledger.open_ledger(str(tmp_path)).keys("done/")) == 16
