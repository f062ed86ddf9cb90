"""Each page's examples run as printed, one after another, in a folder that starts with no data.

What they print must be what their comments say.
"""

import itertools
import os
import re
import sys
from collections import defaultdict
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


def check_shell(code, output):
    """The comments that end a block are lines of its output, in which `...` is any text."""
    for comment in itertools.takewhile(lambda line: line[:2] == "# ", code.splitlines()[::-1]):
        assert re.search(".*".join(map(re.escape, comment[2:].split("..."))), output), output


def run_python(code, path, names):
    """A comment behind a `print` is its output. In a loop, ", then " stands where that changes."""
    printed = defaultdict(list)

    def noting_print(*values):
        printed[sys._getframe(1).f_lineno].append(" ".join(map(str, values)))

    path.write_text(code)  # AutoGraph reads it
    names["print"] = noting_print
    exec(compile(code, path, "exec"), names)
    for number, line in enumerate(code.splitlines(), 1):
        call, _, comment = line.strip().partition("  # ")
        if call.startswith("print(") and comment:
            outputs = [text for text, _ in itertools.groupby(printed[number])]
            assert ", then ".join(outputs) == comment


def test_a_wrong_comment_fails(tmp_path):
    run_python("for n in (1, 1, 2):\n    print(n)  # 1, then 2", tmp_path / "right.py", {})
    with pytest.raises(AssertionError):
        run_python("print(1 + 1)  # 3", tmp_path / "wrong.py", {})
    with pytest.raises(AssertionError):
        check_shell("echo a\n# b", "a\n")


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
    if page.name == "README.md":
        run([PYTHON, "scripts/draw_photos.py", "photos"])
    names = {"__name__": "example"}
    for number, (kind, code) in enumerate(examples(page)):
        if kind == "sh":
            if "mpirun" in code or "launch" in code:
                require_ranks()
            check_shell(code, run(["bash", "-euo", "pipefail", "-c", code], env=shell))
        else:
            run_python(code, tmp_path / f"example_{number}.py", names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\(([\w./-]+\.(?:md|png))", page.read_text()):
        assert (page.parent / target).exists()
