import numpy as np
import pytest

from tests.support import PYTHON, run, wait_for
from tfpipe import UsageError, World
from tfpipe.core import requests
from tfpipe.core.requests import planned_requests
from tfpipe.plan import mixing, sampling
from tfpipe.plan.order import Plan, RunPlan
from tfpipe.plan.randomness import ORDER, _splitmix, permutation, random_bits, seed_pairs


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    state = np.array([1234567], np.uint64)
    assert _splitmix(state, np.arange(3, dtype=np.uint64)).tolist() == published


def test_order_and_seeds_never_change():
    plan = Plan(10, 4, seed=7)
    assert plan.layout(3).index.tolist() == [0, 4, 2, 6, 9, 8, 1, 5, 3, 7, 0, 4]
    assert seed_pairs(next(planned_requests(plan, World(), range(1), 0, 1)).bits)[0].tolist() == [
        1481532498,
        3197960334,
    ]


@pytest.mark.parametrize("seed", range(150))
def test_any_plan_on_any_ranks(seed):
    random = np.random.default_rng(seed)
    count, ranks, rows, length, block = random.integers(1, [200, 6, 6, 9, 5]).tolist()
    plan = RunPlan(count, ranks * rows, seed, bool(seed % 5), "pad", length)
    steps = plan.steps_per_epoch
    start = int(random.integers(2 * steps))

    def read(world, start):
        blocks = list(planned_requests(plan, world, range(2), start, block))
        index = np.concatenate([np.where(b.valid, b.index, -1 - b.index) for b in blocks])
        return index.reshape(2 * steps - start, -1)

    whole = read(World(), 0)
    for epoch in (whole[:steps], whole[steps:]):
        assert sorted(epoch[epoch >= 0]) == list(range(count))
        assert epoch.min() >= -count
    joined = np.hstack([read(World(rank, ranks), start) for rank in range(ranks)])
    np.testing.assert_array_equal(joined, whole[start:])


def test_every_example_is_as_likely_in_every_place():
    places = np.zeros((6, 6))
    for epoch in range(3000):
        places[Plan(6, 2).order(epoch), range(6)] += 1
    assert ((places - 500) ** 2 / 500).sum() < 60  # chi-square with 25 degrees of freedom


def test_a_row_follows_a_run_of_neighbours():
    steps = RunPlan(6400, 8, run_length=16).order(0).reshape(-1, 16, 8)
    assert (np.diff(steps, axis=1) % 6400 == 1).all()
    assert np.median(np.ptp(steps[:, 0], axis=1)) > 4000


@pytest.mark.parametrize(
    "options", [{"seed": -1}, {"seed": 0.5}, {"remainder": "keep"}, {"remainder": "drop"}]
)
def test_wrong_options_are_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Plan(3, 4, **options)


@pytest.mark.parametrize(
    ("start", "stop"), [(0, 1), (0, 9000), (123_456, 140_000), (299_990, None)]
)
def test_a_stretch_of_a_permutation_is_that_of_the_whole(start, stop):
    for seed in range(5):
        whole = np.argsort(random_bits(np.arange(300_000), seed))
        np.testing.assert_array_equal(
            permutation(300_000, seed, start=start, stop=stop), whole[start:stop]
        )


@pytest.mark.parametrize("seed", range(60))
def test_windows_change_nothing(seed, monkeypatch):
    random = np.random.default_rng(seed)
    count, other, rows, length, block = random.integers(1, [300, 90, 9, 5, 5]).tolist()
    a, b = RunPlan(count, 2 * rows, seed, bool(seed % 7), "pad", length), Plan(other, 2 * rows)
    drawn = sampling.sampled(a, sampling.weighted(random.random(count), other), "pad")
    mixed = mixing.mixed([a, b, drawn], random.integers(1, 9, 3))
    for plan in (a, drawn, mixed, mixing.mixed([mixed, b], [3, 1])):
        start = int(random.integers(plan.steps_per_epoch))

        def read(start, plan=plan):
            found = list(planned_requests(plan, World(1, 2), range(2), start, block))
            return np.hstack([[r.index, r.valid, r.bits.view(np.int64)] for r in found])

        whole = read(0)
        with monkeypatch.context() as patch:
            patch.setattr(requests, "_MOST_WINDOW_ROWS", 1)
            patch.setattr(requests, "_MOST_WINDOWS", 7)
            patch.setattr(requests, "_STRETCH_ROWS", 5)
            np.testing.assert_array_equal(read(start), whole[:, start * rows :])


def test_the_next_epoch_is_laid_out_before_it_is_asked_for(monkeypatch):
    epochs, layout = [], Plan.layout
    monkeypatch.setattr(Plan, "layout", lambda p, e, s: epochs.append(e) or layout(p, e, s))
    rows = planned_requests(Plan(100, 10), World(), range(3, 9), 0, 1)
    next(rows)
    assert wait_for(lambda: len(epochs) == 2) and epochs == [3, 4]
    rows.close()


@pytest.mark.system
def test_a_huge_epoch_is_never_laid_out_whole():
    code = (
        "import tfpipe\n"
        "data = tfpipe.from_source(range(30_000_000), global_batch_size=4)\n"
        "print(*next(data.batches(None, 11_000_000))['x'])\n"
        # The peak, in KiB. `getrusage` would count the parent's too.
        "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) < 400 * 1024)"
    )
    order = np.argsort(random_bits(np.arange(30_000_000), ORDER, 0, 1))
    assert run([PYTHON, "-c", code]).split() == [*map(str, order[14_000_000:][:4]), "True"]
