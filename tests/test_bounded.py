"""The promise of bounded memory, measured on a whole process, so that TensorFlow's counts too."""

import json

from tests.support import program, run


def test_memory_grows_by_far_less_than_the_examples(tmp_path):
    printed = run([*program("memory"), tmp_path], timeout=900)
    growth = json.loads(printed.splitlines()[-1])
    assert growth.pop("kept by TensorFlow") > 1500
    assert {name: size for name, size in growth.items() if size > 1000} == {}
