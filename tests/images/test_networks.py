"""A pretrained network on the real photographs."""

import re

import pytest

from tests.support import PYTHON, ROOT, mpirun, program, require, require_ranks, run, shared


@pytest.mark.system
def test_published_weights_see_what_they_see_with_timm():
    folder = ROOT / ".venv/torchvision"
    require((folder / "timm").exists(), "timm, which .ci/run installs")
    printed = run([*program("with_timm"), shared("photos")], env={"PYTHONPATH": f"{ROOT}:{folder}"})
    assert int(printed.split()[-1]) >= 0.97 * 150


@pytest.mark.ranks
def test_the_script_fine_tunes_on_two_ranks(tmp_path):
    require_ranks("horovod")
    script = [PYTHON, ROOT / "scripts/train_images.py", "--images", shared("photos")]
    printed = run([*mpirun(2), *script, "--out", tmp_path, "--epochs", 3], timeout=600)
    assert float(re.search(r"30 held-out images: accuracy (\S+)", printed)[1]) >= 0.8
