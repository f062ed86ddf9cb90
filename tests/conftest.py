import gc
import os
import platform
from collections import Counter

import numpy as np
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network
# The tests' models take longer to compile than to run, and idle threads shouldn't spin.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("HOROVOD_CYCLE_TIME", "5")  # milliseconds between its polls
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
pytest.register_assert_rewrite("tests.support")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    longest = ("training", "distributed", "cluster", "bench")
    longest += ("test_contract", "test_manual", "test_bounded")
    items.sort(key=lambda item: not item.nodeid.removeprefix("tests/").startswith(longest))


def pytest_collection_finish():
    """Collecting garbage would walk TensorFlow's and PyTorch's modules each time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def environment(tmp_path_factory):
    from tests.support import PYTHONPATH

    os.environ["PYTHONPATH"] = PYTHONPATH
    os.environ["TFPIPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """An image folder and its label table."""
    from tfpipe.chexnet import phantoms

    return phantoms.draw(tmp_path_factory.mktemp("phantoms"), 120, 48)


@pytest.fixture(scope="session")
def converted(phantoms, tmp_path_factory):
    from tfpipe import chexnet

    out = tmp_path_factory.mktemp("converted")
    chexnet.convert(*phantoms, out, size=32, shards=3)
    return out


@pytest.fixture
def cli(capsys):
    """Runs a `tfpipe` command in this process, and returns what it printed."""
    from tfpipe.cli import main

    def call(*arguments, status=0):
        result = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert result == status, printed
        return printed.out + printed.err

    return call


@pytest.fixture(scope="session")
def points(tmp_path_factory):
    """With batches of 8, the last has 3 real rows: all of a second rank's are filler."""
    from tests.support import example, write_records

    folder, random = tmp_path_factory.mktemp("points"), np.random.default_rng(0)
    for name, count in (("train", 43), ("val", 19)):
        x = random.normal(size=(count, 4))
        write_records(folder / name, [example(x=row, y=float(row.sum() > 0)) for row in x])
    return folder


@pytest.fixture(scope="session")
def unbroken_plain(points, tmp_path_factory):
    """The model and the folder of a run on one rank, which any number of ranks must equal."""
    from tests.training.common import train

    folder = tmp_path_factory.mktemp("plain")
    return train(points, folder, plain=True), folder


@pytest.fixture(params=["C", "Python"])
def inner_loop(request, monkeypatch):
    """Runs a test with the C extension, and as if it had not been built."""
    from tests.support import require
    from tfpipe.storage import ranges

    if request.param == "Python":
        monkeypatch.setattr(ranges, "read_runs", None)
    elif platform.machine() != "x86_64":
        pytest.skip("the C extension is for x86-64")
    else:
        require(ranges.read_runs, "the C extension: run scripts/setup")


@pytest.fixture
def reads(monkeypatch):
    """How often each scan's file has been read."""
    from tfpipe.imaging import reading

    counted, original = Counter(), reading.read_voxels
    monkeypatch.setattr(
        reading, "read_voxels", lambda h, p: counted.update([h.path.name]) or original(h, p)
    )
    return counted
