import numpy as np
import pytest

from tfpipe import UsageError, World
from tfpipe.plan import Plan, RunPlan
from tfpipe.plan.randomness import _splitmix, seed_pairs


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    state = np.array([1234567], np.uint64)
    assert _splitmix(state, np.arange(3, dtype=np.uint64)).tolist() == published


def test_order_and_seeds_never_change():
    plan = Plan(10, 4, seed=7)
    assert plan.layout(3).index.tolist() == [0, 4, 2, 6, 9, 8, 1, 5, 3, 7, 0, 4]
    assert seed_pairs(next(plan.rows(World(), range(1), 0, 1)).bits)[0].tolist() == [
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
        blocks = list(plan.rows(world, range(2), start, block))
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
