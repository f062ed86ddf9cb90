"""Whole programs, in the manual's install without TensorFlow."""

import json
import re

import numpy as np
import pytest
import torch

import tfpipe
from tests.buckets import free_ports
from tests.support import PYTHON, ROOT, kill_tree, program, require, run, started
from tests.text.test_files import hub

pytestmark = pytest.mark.ranks
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def python():
    path = ROOT / ".venv/pytorch/bin/python"
    require(path.exists(), "the install without TensorFlow, as .ci/run makes it")
    return path


def torchrun(python):
    address = ["--master-addr", "127.0.0.1", "--master-port", *free_ports(1)]
    return [python, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address]


def killed_at(command, line):
    """What it printed until then."""
    printed = ""
    with started(command, LOOPBACK) as job:
        while line not in printed:
            printed += (more := job.stdout.readline())
            assert more, printed
        kill_tree(job.pid)
    return printed


def test_the_install_lacks_only_tensorflow(python, converted, tmp_path):
    assert "No module named" in run([python, "-c", "import tensorflow"], 1)
    assert "No broken" in run([python, "-m", "pip", "check"], env={"PYTHONPATH": ""}, cwd=tmp_path)
    assert "needs TensorFlow" in run([python, "-m", "tfpipe", "doctor"], 2)
    assert run([python, program("numpy_only")[1], converted, tmp_path]) == "8\n"


def test_data_is_inspected(python, converted, phantoms, tmp_path):
    (tmp_path / "scans").mkdir()
    np.save(tmp_path / "scans/a.npy", np.ones((4, 5, 6), "float32"))
    (tmp_path / "texts.csv").write_text("text,label\nfine,good\npoor,bad\n")
    vocabulary = {"type": "WordLevel", "vocab": {"fine": 0, "poor": 1}, "unk_token": "fine"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": vocabulary}))
    for arguments, expected in [
        ([converted], "120 records"),
        ([phantoms[0], "--images"], "120 images"),
        (["scans"], "4 x 5 x 6"),
        (["texts.csv", "--tokenizer", tmp_path], "2 classes"),
    ]:
        assert expected in run([python, "-m", "tfpipe", "inspect", *arguments], cwd=tmp_path)


def test_chunks_and_their_commands(python, tmp_path):
    volume = np.random.default_rng(0).random((8, 16, 16), np.float32)
    np.save(tmp_path / "in.npy", volume)
    exported = torch.export.export(torch.nn.Sigmoid(), (torch.zeros(1, 1, 8, 8, 8),))
    torch.export.save(exported, tmp_path / "model.pt2")
    infer, out = [python, "-m", "tfpipe", "infer"], ["--out", tmp_path / "out.zarr"]
    model = ["--model", tmp_path / "model.pt2", "--patch", 8, 8, 8]
    run([*infer, "--input", tmp_path / "in.npy", *model, *out])
    run([*infer, "status", *out])
    found = tfpipe.chunks.open_volume(tmp_path / "out.zarr").read()
    np.testing.assert_allclose(np.squeeze(found), 1 / (1 + np.exp(-volume)), atol=1e-5)


def test_ranks_have_one_processs_gradients_and_predictions():
    """TensorFlow is installed here, and must not be imported."""
    printed = run([*torchrun(PYTHON), program("torch_ranks")[1]], env=LOOPBACK)
    assert printed.count("seed: rank 0 has 0, and rank 1 has 1") == 2


def test_x_rays_under_torchrun_resume_alone(python, converted, tmp_path):
    script = [ROOT / "scripts/train_torch.py", "--data", converted, "--checkpoint-every", 2]
    endless = ["--out", tmp_path / "a", "--epochs", 10**6]
    killed_at([*torchrun(python), *script, *endless], "Saved step 4:")
    step = torch.load(tmp_path / "a/checkpoint.pt")["step"]
    more = ["--epochs", step // 3 + 2]
    for name, first in (("a", step + 1), ("b", 2)):
        printed = run([python, *script, *more, "--out", tmp_path / name])
        assert first <= int(re.search(r"step (\d+)", printed)[1]) <= first + 1
    resumed, unbroken = (torch.load(tmp_path / name / "checkpoint.pt") for name in "ab")
    assert resumed["step"] == unbroken["step"] > step
    torch.testing.assert_close(resumed["model"], unbroken["model"], atol=1e-5, rtol=0)


def test_lightning_on_two_ranks_and_its_checkpoints(python, tmp_path):
    def fit(name, ranks, *checkpoint):
        command = [python, program("lightning_fit")[1], tmp_path / name, ranks, *checkpoint]
        run(command, env=LOOPBACK)
        seen = [json.loads((tmp_path / name / f"{r}.json").read_text()) for r in range(ranks)]
        steps = [
            np.concatenate(step).tolist() for step in zip(*(s["train"] for s in seen), strict=True)
        ]
        return steps, [number for s in seen for number in s["val"]], seen[0]["weights"]

    data = tfpipe.from_source(np.arange(17), global_batch_size=4)
    planned = [batch["index"].tolist() for batch in data.batches(3)]
    steps, validated, weights = fit("whole", 2)
    assert steps == planned and sorted(validated) == sorted([*range(11)] * 3)
    resumes = [("step=7", 7, 2), ("step=2", 2, 1), ("step=5", 5, 1), ("epoch=1", 10, 1)]
    for name, step, ranks in resumes:
        steps, validated, resumed = fit(name, ranks, tmp_path / f"whole/{name}.ckpt")
        assert steps == planned[step:], name
        assert len(set(np.bincount(validated))) == 1
        np.testing.assert_allclose(resumed, weights, atol=1e-5)


def test_chats_on_two_ranks_resume_on_one_with_the_same_losses(python, tmp_path):
    hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    with open(tmp_path / "chats.jsonl", "w") as file:
        for n in range(1, 20):
            turns = {"system": "Count.", "user": f"To {n % 9 + 1}, from a{n}."}
            turns["assistant"] = " ".join(f"a{n + k}" for k in range(n % 9 + 1))
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    script = [ROOT / "scripts/train_chat.py", "--chats", tmp_path / "chats.jsonl", "--pack", 96]
    script += ["--global-batch-size", 2]

    def steps(printed):
        lines = re.findall(r"Step (\d+): (\d+) labels, loss (\S+)", printed)
        return np.array(lines, float)

    whole = steps(run([python, *script, "--out", tmp_path / "whole"]))
    (tmp_path / "whole/checkpoint.pt").unlink()
    script += ["--out", tmp_path / "killed", "--checkpoint-every", 3]
    before = steps(killed_at([*torchrun(python), *script], "Step 4:"))
    after = steps(run([python, *script]))
    (tmp_path / "killed/checkpoint.pt").unlink()
    print(whole, before, after, sep="\n")
    assert len(whole) >= 5 and whole[-1, 2] < whole[0, 2]
    np.testing.assert_allclose(before, whole[:4], atol=1e-3, rtol=0)
    np.testing.assert_allclose(after, whole[3:], atol=1e-3, rtol=0)
