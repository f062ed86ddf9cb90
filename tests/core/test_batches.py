"""`batches()` in other frameworks' loops, in processes that can't import TensorFlow."""

import re

import numpy as np
import pytest

import tfpipe
from tests.support import PYTHON, PYTHONPATH, ROOT, kill_tree, program, run, started

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def without_tensorflow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocked")
    for name in ("tensorflow", "keras"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    return {
        "PYTHONPATH": f"{folder}:{PYTHONPATH}",
        "JAX_PLATFORMS": "cpu",
    }


def killed_after(command, step, env):
    with started([*command, "--epochs", 10**6], env) as job:
        assert any(line.startswith(f"Saved step {step}:") for line in job.stdout)
        kill_tree(job.pid)


def test_every_builder_and_operation(without_tensorflow, converted, tmp_path):
    assert run([*program("numpy_only"), converted, tmp_path], env=without_tensorflow) == "8\n"


def test_a_jax_loop_resumes(without_tensorflow, converted, tmp_path):
    script = [PYTHON, ROOT / "scripts/train_jax.py", "--data", converted, "--checkpoint-every", 2]
    killed_after([*script, "--out", tmp_path / "a"], 4, without_tensorflow)
    step = int(np.load(tmp_path / "a/checkpoint.npz")["step"])
    for name, first in (("a", step + 1), ("b", 2)):
        command = [*script, "--epochs", step // 3 + 300, "--out", tmp_path / name]
        saved = re.findall(r"step (\d+): loss (\S+)", run(command, env=without_tensorflow))
        assert first <= int(saved[0][0]) <= first + 1
    assert float(saved[-1][1]) < 0.9 * float(saved[0][1])
    np.testing.assert_equal(*(dict(np.load(tmp_path / name / "checkpoint.npz")) for name in "ab"))


def test_work_in_the_graph_gives_writable_arrays_and_our_errors():
    data = tfpipe.from_source([1, 2, 3, "four"], global_batch_size=2, shuffle=False)
    batch = next(data.select([0, 1]).map(lambda b: {"x": 2 * b["x"]}).batches())
    assert batch["x"].tolist() == [2, 4] and batch["x"].flags.writeable
    x, y, weight = next(data.select([2]).supervised("x", "x").batches())
    assert (x.tolist(), y.tolist(), weight.tolist()) == ([3, 3], [3, 3], [1, 0])
    with pytest.raises(tfpipe.DataError, match=r"^Item 3"):
        list(data.map(dict).batches())
    with pytest.raises(tfpipe.UsageError, match="start_step"):
        data.batches(1, -1)
