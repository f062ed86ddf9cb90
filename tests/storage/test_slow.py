"""Counts of what is asked of slow storage. Its speed is `tfpipe bench storage`'s to measure."""

import json

import pytest

from tests.support import program, run
from tfpipe.bench import latency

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
