"""Real processes and real files for the tests."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
PYTHON = sys.executable
PYTHONPATH = f"{ROOT}:{ROOT}/tests/startup"
BACKENDS = ("horovod", "tensorflow")

# Open MPI on this machine alone, as any user, with more ranks than cores.
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")


def require_ranks(backend="horovod"):
    require(shutil.which("mpirun"), "mpirun")
    if backend == "horovod":
        require(importlib.util.find_spec("horovod"), "Horovod: run scripts/install-horovod")


def shared(path):
    require((SHARED / path).exists(), f"the real data {path} in ../shared/data")
    return SHARED / path


def mpirun(ranks, *options):
    require_ranks("any")
    return ["mpirun", "--oversubscribe", *(options or ("--bind-to", "none")), "-np", ranks]


def program(name):
    return [PYTHON, ROOT / "tests" / "programs" / f"{name}.py"]


@contextmanager
def started(command, env=None, **options):
    """A process whose output is merged. It is killed with its children when the block ends."""
    process = subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, **LOCAL_MPI, "PYTHONPATH": PYTHONPATH, **(env or {})},
        **options,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
        process.stdout.close()
        process.wait()


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        top = psutil.Process(pid)
        for process in [*top.children(recursive=True), top]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def run(command, status=0, timeout=300, **options):
    """The output of a command that must end with `status`; None stands for any failure."""
    with started(command, **options) as process:
        output = process.communicate(timeout=timeout)[0]
    assert process.returncode == status if status is not None else process.returncode, output
    return output


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def batches(dataset):
    return list(dataset.as_numpy_iterator())


def column(steps, name, valid_only=True):
    return np.concatenate([b[name][b["valid"]] if valid_only else b[name] for b in steps])


def example(**features):
    """A serialized tf.train.Example, from TensorFlow's own classes."""
    import tensorflow as tf

    def feature(value):
        if isinstance(value, bytes):
            return tf.train.Feature(bytes_list={"value": [value]})
        values = np.ravel(value)
        kind = "float_list" if values.dtype.kind == "f" else "int64_list"
        return tf.train.Feature(**{kind: {"value": values.tolist()}})

    named = {name: feature(value) for name, value in features.items()}
    return tf.train.Example(features={"feature": named}).SerializeToString(deterministic=True)


def write_records(path, records, compression=""):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def flip_byte(path, at):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 0xFF
    Path(path).write_bytes(data)


def cached(folder, kind="*"):
    """The entries in a cache, without the notes beside them."""
    return sorted(path for path in Path(folder).glob(f"tfpipe-*/{kind}/*") if not path.suffix)
