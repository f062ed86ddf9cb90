"""The promise of bounded memory, measured on a whole process, so that TensorFlow's counts too."""

import json

import pytest

from tests.support import program, run

pytestmark = pytest.mark.memory


def test_memory_grows_by_far_less_than_the_examples(tmp_path):
    printed = run([*program("memory"), tmp_path], timeout=900)
    growth = json.loads(printed.splitlines()[-1])
    assert growth.pop("kept by TensorFlow") > 1500
    assert {name: size for name, size in growth.items() if size > 1000} == {}


def test_memory_is_flat_over_the_epochs_of_fit(tmp_path):
    """An epoch is 125 MiB, in four blocks. Reading ahead has its full depth in the second."""
    peaks = json.loads(run([*program("fit_memory"), tmp_path]).splitlines()[-1])
    assert max(peaks[2:]) - peaks[1] < 64 and max(peaks) - peaks[0] < 125, peaks
