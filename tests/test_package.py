import json
import re
import sys

import pytest

import tfpipe
from tests import interface
from tests.support import PYTHON, ROOT, run


def test_public_names_signatures_and_flags_stay_or_have_an_upgrade_step():
    now, pinned = interface.current(), json.loads(interface.PINNED.read_text())
    steps = [row for row in (ROOT / "CHANGELOG.md").read_text().splitlines() if row[:1] == "|"]

    def has_step(*names):
        return any(all(f"`{name}`" in step for name in names) for step in steps)

    assert now.keys() <= pinned.keys(), "run python -m tests.interface"
    for name, parts in pinned.items():
        short = name.removeprefix("tfpipe.")
        assert name in now or has_step(short), name
        for lost in set(parts) - set(now.get(name, parts)):
            has_gained_a_default = any(part.startswith(f"{lost}=") for part in now[name])
            assert (":" in lost and has_gained_a_default) or has_step(short, lost), (name, lost)
        assert all("=" in added for added in set(now.get(name, ())) - set(parts)), name


def test_the_changelog_begins_with_this_version():
    versions = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert versions[0] == tfpipe.__version__


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"keras\.src|\b(model|optimizer|inner|loss|metrics|callback|layer)\._[a-z]", "keras"),
        (r"tensorflow\.python|\b(dataset|concrete|tensor|output)\._(?!indices)[a-z]", "tf"),
    ],
)
def test_private_names_stay_in_one_file(pattern, home):
    using = [p.name for p in (ROOT / "tfpipe").rglob("*.py") if re.search(pattern, p.read_text())]
    assert using == [f"{home}_private.py"]


@pytest.mark.system
def test_help_and_workers_import_nothing_heavy():
    code = (
        "import sys, tfpipe.cli; tfpipe.cli.parser(); print('numpy' in sys.modules)\n"
        "import tfpipe.sources.fetching; print({'tensorflow', 'torch'} & set(sys.modules))"
    )
    assert run([PYTHON, "-c", code]) == "False\nset()\n"


def test_a_missing_extra_names_its_install_line(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert "pip install 'tfpipe[chunks]'" in cli("infer", "status", "--out", tmp_path, status=2)
    extras = set(re.findall(r"^(\w+) =$", (ROOT / "setup.cfg").read_text(), re.MULTILINE))
    for path in (ROOT / "tfpipe").rglob("*.py"):
        assert set(re.findall(r'import_extra\("[\w.]+", "(\w+)"', path.read_text())) <= extras


@pytest.mark.system
def test_a_mistake_is_one_line(tmp_path):
    command = [PYTHON, "-m", "tfpipe", "train", "--data", tmp_path, "--out", tmp_path]
    printed = run(command, 1, env={"TF_CPP_MIN_LOG_LEVEL": "3"})
    assert printed.startswith("tfpipe: error:") and printed.count("\n") == 1


@pytest.mark.system
def test_names_can_be_listed_without_pytorch():
    code = (
        "import inspect, sys; sys.modules['torch'] = None; import tfpipe\n"
        "from tfpipe.text import *; inspect.getmembers(tfpipe); print('torch' in tfpipe.__all__)\n"
        "tfpipe.torch.Loader"
    )
    printed = run([PYTHON, "-c", code], 1)
    assert "False" in printed and "pip install 'tfpipe[torch]'" in printed
