import json
import math

import numpy as np
import pytest
from PIL import Image

from tfpipe.cli.tools import _BENCHMARKS


@pytest.mark.parametrize("name", _BENCHMARKS)
def test_it_runs_without_data(cli, tmp_path, name):
    out = ["--json", tmp_path / "b.json", "--plot", tmp_path / "b.png"]
    printed = cli("bench", name, "--quick", *out)
    (report,) = json.loads((tmp_path / "b.json").read_text())["reports"]
    assert report["name"] == name and report["figures"] and report["targets"]
    for figure in report["figures"]:
        assert 0 < figure["value"] < (100 if figure["unit"].startswith("%") else math.inf), figure
        assert figure["way"] in printed
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines()]
    for target in report["targets"]:
        value, limit = target["value"], target["limit"]
        met = value <= limit if target["at_most"] else value >= limit
        (row,) = (row for row in rows if row[:1] == [target["what"]])
        assert 0 < value < math.inf and row[-1] == ("met" if met else "MISSED")
    colours = np.asarray(Image.open(tmp_path / "b.png").convert("RGB")).reshape(-1, 3)
    assert any((colours == bar).all(axis=1).any() for bar in ((44, 160, 44), (214, 39, 40)))
