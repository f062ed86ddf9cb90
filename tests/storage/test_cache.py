import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tfpipe import Error, UsageError
from tfpipe.storage import cache, serialization, writing


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "f").write_text("old")
    with pytest.raises(KeyError), writing.atomic(tmp_path / "f") as temporary:
        temporary.write_text("new")
        raise KeyError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("f", "old")]


def test_one_of_many_makes_the_file(tmp_path):
    made, entry = [], cache.Cache.at(tmp_path).entry("k-v1", 1)

    def make(path):
        made.append(path)
        time.sleep(0.1)
        path.write_text("whole")

    with ThreadPoolExecutor(6) as pool:
        texts = pool.map(lambda _: entry.load(make, Path.read_text), range(6))
        assert list(texts) == ["whole"] * 6
    assert len(made) == 1


def test_an_unwritable_cache_names_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Error, match="TFPIPE_CACHE"):
        cache.Cache.at(tmp_path / "file" / "cache").entry("k-v1", 1).value(list)


def test_a_newer_format_is_refused(tmp_path):
    writing.write_json(tmp_path / "f.json", {"version": 2})
    with pytest.raises(UsageError, match="Upgrade"):
        serialization.read_json(tmp_path / "f.json", 1)
