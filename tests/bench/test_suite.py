import json
import math
import time

import numpy as np
import pytest
from PIL import Image

from tfpipe.bench import measure
from tfpipe.bench.report import Report
from tfpipe.cli.bench import BENCHMARKS


@pytest.mark.benchmarks
@pytest.mark.parametrize("name", BENCHMARKS)
def test_it_runs_without_data(cli, tmp_path, name):
    out = ["--json", tmp_path / "b.json", "--plot", tmp_path / "b.png"]
    printed = cli("bench", name, "--quick", *out)
    (report,) = json.loads((tmp_path / "b.json").read_text())["reports"]
    assert report["name"] == name and report["figures"] and report["targets"]
    for figure in report["figures"]:
        assert 0 < figure["value"] < (100 if figure["unit"].startswith("%") else math.inf), figure
        assert figure["low"] <= figure["value"] <= figure["high"] and figure["way"] in printed
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines()]
    for target in report["targets"]:
        value, limit = target["value"], target["limit"]
        met = value <= limit if target["at_most"] else value >= limit
        (row,) = (row for row in rows if row[:1] == [target["what"]])
        assert 0 < value < math.inf and row[-1] == ("met" if met else "MISSED")
    colours = np.asarray(Image.open(tmp_path / "b.png").convert("RGB")).reshape(-1, 3)
    assert any((colours == bar).all(axis=1).any() for bar in ((44, 160, 44), (214, 39, 40)))


def test_ways_take_turns_and_a_figure_is_a_median_with_its_spread():
    clock = iter([10, 2, 40, 5, 30, 10])
    found = measure.medians({"ours": clock.__next__, "theirs": clock.__next__}, 3)
    report = Report("job", "three rounds")
    report.add("Way", "Items/s", found)
    report.add("Way", "Shapes", {"ours": 16})
    report.at_least(7, "ours ÷ theirs", found["ours"] / found["theirs"])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in str(report).splitlines()]
    assert ["ours", "30 (10 to 40)", "16"] in rows and ["theirs", "5 (2 to 10)", ""] in rows
    assert ["ours ÷ theirs", "6 (3 to 8)", "≥ 7", "MISSED"] in rows


def test_closing_an_iterator_is_not_timed(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def batches():
        try:
            now[0] += 1
            yield
        finally:
            now[0] += 100

    assert measure.first_batch(batches) == 1 and now == [101]


def test_all_benchmarks_name_the_folders_that_their_data_lacks(cli, tmp_path):
    (tmp_path / "cxr/images").mkdir(parents=True)
    printed = cli("bench", "--data", tmp_path, status=2)
    assert "volumes/ms_lesions" in printed and "cxr/images" not in printed
