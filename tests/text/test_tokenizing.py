"""Many files, and the cache of their tokens."""

import os
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest

import tfpipe
from tests import support
from tests.support import column, flip_byte, mpirun, program, require_ranks, run, shared
from tests.text.test_files import BERT, hub
from tfpipe import DataError
from tfpipe.text import corpus


@pytest.fixture
def folder(tmp_path):
    for file in range(6):
        (tmp_path / f"{file}.txt").write_text("".join(f"{5 * file + n}\n" for n in range(5)))
    return tmp_path


def load(folder, tokenizer=lambda text: [int(text)] * 2000, name="*.txt"):
    options = {"tokenizer_key": "v1", "cache_dir": folder / "cache", "shuffle": False}
    return tfpipe.from_text(folder / name, tokenizer, global_batch_size=5, **options)


def assert_whole(data):
    tokens = column(list(data.batches()), "token_ids")
    assert (tokens == np.arange(len(tokens))[:, None]).all() and len(tokens) == data.num_examples


def test_every_way_to_hold_a_corpus_gives_the_same_batches(tmp_path):
    path = shared("text/banking77/test.csv")
    frame = pd.read_csv(path, keep_default_na=False)
    frame["text"] = frame["text"].str.replace("\r\n", "\n")
    frame[:1000].to_parquet(tmp_path / "a.parquet")
    frame[:0].to_parquet(tmp_path / "b.parquet")
    frame[1000:2000].to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    frame[2000:].reset_index(drop=True).to_feather(tmp_path / "d.arrow")
    ways = [path, tmp_path / "*.*", sorted(tmp_path.iterdir()), datasets.Dataset.from_pandas(frame)]
    whole, *others = (tfpipe.from_text(way, hub(BERT), global_batch_size=64) for way in ways)
    for data in others:
        assert data.fingerprint == whole.fingerprint and data.classes == whole.classes
        np.testing.assert_equal(list(data.batches()), list(whole.batches()))


def test_a_fault_names_its_own_file(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nx,0\ny,1\nz,2\n")
    (tmp_path / "b.csv").write_text("text,label\nx,0\ny,-1\n")
    with pytest.raises(DataError, match=r"b\.csv, line 3: the label is -1"):
        load(tmp_path, str.encode, "*.csv")
    (tmp_path / "b.csv").write_text("text,other\nx,0\n")
    with pytest.raises(DataError, match=r"a\.csv holds a text with labels, and .*b\.csv a text wi"):
        load(tmp_path, str.encode, "*.csv")


@pytest.mark.parametrize("hashed", [False, True])
def test_a_missing_shard_is_an_error(tmp_path, hashed):
    names = [f"t-0000{n}-of-00003{f'-{n:016x}' * hashed}.txt" for n in range(3)]
    for number, name in enumerate(names):
        (tmp_path / name).write_text(str(number))
    assert_whole(load(tmp_path))
    (tmp_path / names[1]).unlink()
    with pytest.raises(DataError, match=r"(?s)1 of 3 shards are missing.*t-00001-of"):
        load(tmp_path)


def test_tokenizing_resumes_by_file(folder):
    calls = []

    def tokenizer(text):
        calls.append(int(text))
        if len(calls) == 18:
            raise KeyboardInterrupt
        return [int(text)]

    with pytest.raises(KeyboardInterrupt):
        load(folder, tokenizer)
    assert_whole(load(folder, tokenizer))
    assert calls[18:] == list(range(15, 30))
    (folder / "6.txt").write_text("30\n")
    assert_whole(load(folder, tokenizer))
    assert calls[33:] == [30]


def test_tokens_are_kept_once_and_serve_other_sets_of_the_same_files(tmp_path):
    tables = ["a b c,x|y\nd,y", "", "e f,z\ng h i j k l,x", "m,y"]
    for number, rows in enumerate(tables):
        (tmp_path / f"{number}.csv").write_text(f"text,label\n{rows}\n")
    calls = []

    def read(pattern, cache):
        def tokenizer(text):
            return calls.append(text) or list(text.encode())

        options = {"tokenizer_key": "1", "label_separator": "|", "cache_dir": tmp_path / cache}
        data = tfpipe.from_text(tmp_path / pattern, tokenizer, global_batch_size=2, **options)
        return data.fingerprint, data.classes, list(data.batches())

    read("*.csv", "c")
    assert len(support.cached(tmp_path / "c", "tokens-v5")) == 1
    assert not list(tmp_path.glob("c/*/*/*.parts"))
    for pattern in ("2.csv", "[123].csv", "[02].csv"):
        calls.clear()
        copied = read(pattern, "c")
        assert not calls
        np.testing.assert_equal(copied, read(pattern, f"fresh{len(pattern)}"))


@pytest.mark.ranks
def test_ranks_share_the_files(folder):
    require_ranks("horovod")
    run([*mpirun(2), *program("tokenizing"), folder])
    done = [list(map(int, (folder / f"rank-{rank}").read_text().split())) for rank in (0, 1)]
    assert sorted(done[0] + done[1]) == list(range(30)) and min(map(len, done)) >= 5


def cut_short(path):
    os.truncate(path, path.stat().st_size // 3)


def zeroed(path):
    with open(path, "r+b") as file:
        file.seek(8000)
        file.write(bytes(4000))


def replaced(path):
    """By the sound tokens of another file, which are as many."""
    other = path.parents[3] / "other"
    other.mkdir(exist_ok=True)
    for source in path.parents[3].glob("*.txt"):
        (other / source.name).write_text("77\n" * 5)
    load(other, name="*.txt" if path.stat().st_size > 99_000 else "0.txt")
    theirs = min(cached(other), key=lambda p: abs(p.stat().st_size - path.stat().st_size))
    shutil.copyfile(theirs, path)


DAMAGES = [cut_short, zeroed, replaced, lambda path: flip_byte(path, -200)]


def cached(folder):
    return support.cached(folder / "cache", "tokens-v5")


@pytest.mark.parametrize("name", ["0.txt", "*.txt"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cache_is_made_again(folder, name, damage):
    load(folder, name=name)
    for path in cached(folder):
        damage(path)
    assert_whole(load(folder, name=name))


@pytest.mark.parametrize("damage", DAMAGES[:3])
def test_damage_under_a_pipeline_is_an_error(folder, damage):
    data = load(folder, name="0.txt")
    (path,) = cached(folder)
    os.utime(path, (0, 0))  # as against a scratch folder's purge
    assert_whole(data)
    damage(path)
    for _ in range(2):
        with pytest.raises(DataError, match=r"token cache .* is damaged"):
            list(data.batches())
    assert_whole(load(folder, name="0.txt"))


def test_a_large_cache_is_checked_as_it_is_read(folder, monkeypatch):
    monkeypatch.setattr(corpus, "_CHECKED_ON_OPENING", 1)
    load(folder)
    flip_byte(max(cached(folder), key=os.path.getsize), 200_000)
    with pytest.raises(DataError, match="damaged"):
        list(load(folder).batches())
    assert_whole(load(folder))
