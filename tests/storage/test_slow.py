"""Counts of what is asked of slow storage. Its speed is `tfpipe bench storage`'s to measure."""

import json
from collections import Counter

import pytest

from tests.support import program, run
from tfpipe.bench import latency
from tfpipe.training.epochs import explain_wait

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    return run([*program("slow"), folder], env={"LD_PRELOAD": str(latency.build(folder))})


@pytest.fixture(scope="module")
def counts(printed):
    return json.loads(next(line for line in printed.splitlines() if line.startswith("{")))


def test_a_start_asks_once_about_each_shard(counts):
    for name in ("ours", "theirs again"):
        assert 128 <= counts[f"start, {name}"]["stats"] < 128 + 10
        assert counts[f"start, {name}"]["opens"] <= 2
    first = counts["start, theirs"]
    assert 128 <= first["opens"] <= 128 + 2 and first["bytes"] < 1280 * 2**14 * 1.05


@pytest.mark.parametrize("loop", ["C", "Python"])
def test_shards_stay_open_and_many_reads_are_in_flight(counts, loop):
    found = counts[f"two epochs, {loop}"]
    assert found["opens"] == 128 and found["stats"] <= 128 and found["most_at_once"] > 16
    assert 2 * 1280 * 2**14 < found["bytes"] < 2 * 1280 * 2**14 * 1.01


def test_cached_slices_use_the_same_store(counts):
    assert counts["cached slices"]["opens"] == 4 and counts["cached slices"]["most_at_once"] > 8


def test_the_epochs_report_names_latency(printed):
    assert "The input is limited by latency: a read of 16 KiB waited" in printed


@pytest.mark.parametrize(
    ("used", "expected"),
    [
        ({"cpu_ns": 38e9, "waited": 500}, "CPU: the rank's 4 core(s) were 95% busy"),
        ({"waited": 1}, "CPU: the storage kept up"),
        ({"reads": 0}, "the dataset's own reading"),
        ({"waited": 210}, "latency: a read of 64 KiB waited 21 ms"),
        ({"waited": 210, "reopened": 9000}, "raise `ulimit -n`"),
        ({"waited": 2000}, "bandwidth: the storage gave this rank 65.5 MB/s"),
        ({"waited": 210, "bytes": 2e10}, "bandwidth"),
    ],
)
def test_the_cause_of_a_wait(used, expected):
    usual = {"cpu_ns": 10e9, "reads": 10_000, "bytes": 10_000 * 2**16}
    assert expected in explain_wait(Counter(usual | used), shortest=0.02, seconds=10, cores=4)
