"""Losses and layers that need the whole batch give plain Keras's result, however it is divided."""

import functools
import pickle

import numpy as np
import pytest

import tfpipe
from tests.programs.whole_batch import CASES, with_keras, with_tfpipe
from tests.support import BACKENDS, mpirun, program, require_ranks, run
from tests.training.common import distance

WITHOUT_EXCHANGE = ("mask", "ignore_class", "weighted mean", "sum")
expected = functools.cache(with_keras)


def assert_like_keras(found, name):
    assert distance(found["weights"], expected(name)["weights"]) < 1e-5
    np.testing.assert_allclose(found["loss"], expected(name)["loss"], 1e-5)


@pytest.fixture(scope="module", params=BACKENDS)
def job(request, tmp_path_factory):
    require_ranks(request.param)
    folder = tmp_path_factory.mktemp("parts")
    printed = run([*mpirun(2), *program("whole_batch"), request.param, folder], timeout=600)
    return printed, [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.mark.ranks
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_two_ranks(job, name, xla):
    for rank in job[1]:
        assert_like_keras(rank[name, xla], name)


@pytest.mark.ranks
def test_xla_goes_off_only_where_it_must_and_the_log_says_so(job):
    assert job[0].count("XLA is off") == len(CASES) - len(WITHOUT_EXCHANGE)
    assert job[0].count("a synchronized BatchNormalization") == 2


@pytest.mark.ranks
def test_the_variance_of_zeros_and_tens(job):
    assert [rank["variance"] for rank in job[1]] == [25, 25]


@pytest.mark.ranks
def test_ranks_notice_that_their_streams_differ(job):
    assert all("lambda world" in rank["stream"] for rank in job[1])


@pytest.mark.parametrize("name", WITHOUT_EXCHANGE)
def test_micro_batches(name):
    assert_like_keras(with_tfpipe(name, micro_batches=3), name)


@pytest.mark.parametrize("name", ["two outputs", "sum and regularizer"])
def test_micro_batches_that_would_be_wrong_are_refused(name):
    with pytest.raises(tfpipe.UsageError, match="micro_batches must be 1"):
        with_tfpipe(name, micro_batches=3)
