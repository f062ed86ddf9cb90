import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfpipe import Error, UsageError
from tfpipe.storage import cache


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "f").write_text("old")
    with pytest.raises(KeyError), cache.atomic(tmp_path / "f") as temporary:
        temporary.write_text("new")
        raise KeyError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("f", "old")]


def test_one_of_many_makes_the_file(tmp_path):
    made = []

    def make(path):
        made.append(path)
        time.sleep(0.1)
        path.write_text("whole")

    with ThreadPoolExecutor(6) as pool:
        texts = pool.map(lambda _: cache.cached("k-v1", 1, make, tmp_path).read_text(), range(6))
        assert list(texts) == ["whole"] * 6
    assert len(made) == 1


def test_an_unwritable_cache_names_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Error, match="TFPIPE_CACHE"):
        cache.cached("k-v1", 1, print, tmp_path / "file" / "cache")


def test_a_newer_format_is_refused(tmp_path):
    cache.write_json(tmp_path / "f.json", {"version": 2})
    with pytest.raises(UsageError, match="Upgrade"):
        cache.read_json(tmp_path / "f.json", 1)
