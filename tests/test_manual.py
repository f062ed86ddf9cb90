"""Each page's examples run as printed, one after another, in a folder that starts with no data."""

import os
import re
from pathlib import Path

import pytest

from tests.support import PYTHON, ROOT, require_ranks, run

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# A comment on the line above a block says why it can't run here: <!-- needs a Slurm cluster -->
BLOCK = re.compile(
    r"(<!-- needs [^\n]+ -->\n)?^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE
)
WITHOUT_EXAMPLES = {"CHANGELOG.md", "CONTRIBUTING.md", "README.md", "api.md"}


def examples(page):
    return [(kind, code) for needs, kind, code in BLOCK.findall(page.read_text()) if not needs]


@pytest.mark.docs
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if page.name not in WITHOUT_EXAMPLES:
        assert not BLOCK.search(page.read_text())[1], "the first example must run anywhere"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    shell = {
        "PATH": f"{Path(PYTHON).parent}:{os.environ['PATH']}",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    names = {"__name__": "example"}
    for number, (kind, code) in enumerate(examples(page)):
        if kind == "sh":
            if "mpirun" in code or "launch" in code:
                require_ranks()
            run(["bash", "-euo", "pipefail", "-c", code], env=shell)
        else:
            (path := tmp_path / f"example_{number}.py").write_text(code)  # AutoGraph reads it
            exec(compile(code, path, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\(([\w./-]+\.(?:md|png))", page.read_text()):
        assert (page.parent / target).exists()
