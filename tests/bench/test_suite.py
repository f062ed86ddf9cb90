import json

import pytest

from tfpipe.cli.tools import _BENCHMARKS


@pytest.mark.parametrize("name", _BENCHMARKS)
def test_it_runs_without_data(cli, tmp_path, name):
    out = ["--json", tmp_path / "b.json", "--plot", tmp_path / "b.png"]
    assert "Target" in cli("bench", name, "--quick", *out)
    (report,) = json.loads((tmp_path / "b.json").read_text())["reports"]
    assert report["targets"] and all(figure["value"] >= 0 for figure in report["figures"])
    assert (tmp_path / "b.png").stat().st_size > 1000
