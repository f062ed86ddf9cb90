import pytest

from tests.support import program, run


@pytest.mark.system
def test_any_bytes_give_data_or_a_data_error(tmp_path):
    assert run([*program("fuzz"), tmp_path, 500], timeout=120).count("refused:") == 5
