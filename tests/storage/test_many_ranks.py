"""What a large job asks of the storage and of the system."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import tfpipe
from tests import faults
from tests.faults import OPEN, failing, with_faults
from tests.support import PYTHON, cached, column, example, mpirun, run, wait_for, write_records
from tests.volumes.common import save
from tfpipe import World
from tfpipe.records import copies


def scans(folder, count, layout="paired"):
    original = save(folder / "scan.nii.gz", np.ones((4, 4, 4), np.uint8))
    for number in range(count // 2):
        for kind in ("images", "labels"):
            name = f"{kind}/P{number}" if layout == "paired" else f"P{number}/{kind[:-1]}"
            (path := folder / "data" / f"{name}.nii.gz").parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(original, path)
    if layout != "table":
        return folder / "data"
    rows = [f"P{n},P{n}/image.nii.gz,P{n}/label.nii.gz,{n}/1/2020\n" for n in range(count // 2)]
    (folder / "data/patients.csv").write_text("".join(["id,image,label,seen\n", *rows]))
    return folder / "data/patients.csv"


def start(folder, patients, name):
    """Notes the calls of a start, on the scans and on the cache."""
    os.environ["TFPIPE_CACHE"] = str(folder / "cache")
    options = {"global_batch_size": 4, "cache_dir": folder / "cache"}
    with failing(folder) as counted:
        if "patches" in name:
            data = tfpipe.from_patches(patients, 2, foreground=0.5, **options)
        else:
            data = tfpipe.from_volumes(patients, tfpipe.volumes.Foreground(), **options)
        data.split(2)
    (folder / f"{name}-{data.world.rank}.json").write_text(json.dumps(counted.calls))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("layout", "kind"), [("paired", "patches"), ("cases", "slices"), ("table", "slices")]
)
def test_a_later_start_asks_twice_for_each_file_at_most(tmp_path, layout, kind):
    patients = scans(tmp_path, 1000, layout)

    def calls(name, ranks):
        command = faults.command(start, tmp_path, patients, f"{kind} {name}")
        run([*(mpirun(ranks) if ranks > 1 else []), *command], env=faults.environment())
        return [json.loads(path.read_text()) for path in tmp_path.glob(f"{kind} {name}-*.json")]

    first, later, alone = calls("first", 4), calls("later", 4), calls("alone", 1)
    print(first, later, alone)
    assert len(later) == 4 and sum(later) <= 2000 and alone[0] <= 2000
    assert max(first) < sum(first) / 2


def index_together(folder, ranks):
    for number in range(ranks):
        write_records(folder / f"part-{number}", [example(n=number)])

    def build(rank):
        options = {"global_batch_size": ranks, "cache_dir": folder / "cache", "columns": ["n"]}
        data = tfpipe.from_records(folder / "part-*", None, world=World(rank, ranks), **options)
        return sorted(data.columns["n"])

    with failing(folder, OPEN) as counted, ThreadPoolExecutor(ranks) as pool:
        assert list(pool.map(build, range(ranks))) == [list(range(ranks))] * ranks
    assert counted.calls < 50 * ranks, counted


@pytest.mark.system
def test_the_first_start_on_foreign_shards_opens_a_few_files_for_each_rank(tmp_path):
    with_faults(index_together, tmp_path, 128)


def test_ranks_with_two_patches_each_load_few_scans(tmp_path, reads):
    voxels = np.ones((4, 4, 4), "f4")
    patients = {f"P{n}": {"image": save(tmp_path / f"{n}.nii", voxels)} for n in range(40)}
    for rank in range(32):
        data = tfpipe.from_patches(patients, 2, global_batch_size=64, world=World(rank, 32))
        assert len(list(data.batches())) == 10
    assert 40 <= reads.total() <= 72


@pytest.mark.parametrize("derived", ["plain", "mix"])
def test_a_run_on_patches_that_an_earlier_release_began_keeps_its_lanes(tmp_path, derived):
    values = (np.full((2, 2, 2), n, "f4") for n in range(12))
    patients = {f"P{n}": {"image": save(tmp_path / f"{n}.nii", v)} for n, v in enumerate(values)}

    def fit(run, epochs, **options):
        data = tfpipe.from_patches(patients, 2, global_batch_size=32, per_patient=8, **options)
        data = tfpipe.mix([data, data.select(range(40))]) if derived == "mix" else data
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((2, 2, 2, 1)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.005), "mse")
        tfpipe.fit(model, data.supervised("image", "image"), epochs=epochs, run_dir=tmp_path / run)
        return model.get_weights()[0].item()

    unbroken = fit("unbroken", 2, patients_in_memory=8)  # the default of tfpipe 0.2.0
    fit("resumed", 1, patients_in_memory=8)
    assert fit("resumed", 2) == unbroken != fit("new", 2)


@pytest.mark.system
@pytest.mark.parametrize("hard", [1000, 60])
def test_more_ranks_than_open_files(hard):
    code = f"""
import os, resource, tfpipe
from tfpipe.distributed import rendezvous
resource.setrlimit(resource.RLIMIT_NOFILE, (40, {hard}))
rank = 0
for other in range(1, 80 if {hard} > 80 else 0):
    if not os.fork():
        rank = other
        break
peers = rendezvous.meet(tfpipe.World(rank, 80, rank, 80, "srun", "{hard}"), 60)[0]
rank or print(len(peers), "met")
"""
    printed = run([PYTHON, "-c", code], int(hard < 80))
    assert ("`ulimit -n`" if hard < 80 else "80 met") in printed


@pytest.fixture
def shards(tmp_path):
    examples = {"n": np.arange(40), "filling": np.zeros((40, 2**16), np.uint8)}
    tfpipe.write_records(examples, tmp_path / "s", shards=4)

    def build(**options):
        return tfpipe.from_records(tmp_path / "s-*", "auto", global_batch_size=4, **options)

    return build, column(list(build().batches(2)), "n")


def test_training_starts_before_the_staged_copies_are_made(shards, tmp_path, monkeypatch):
    (build, expected), allowed, copy = shards, threading.Event(), copies._Copier._copy
    monkeypatch.setattr(copies._Copier, "_copy", lambda *args: allowed.wait() and copy(*args))
    steps = build(stage=tmp_path / "disk").batches(2)
    first = [next(steps) for _ in range(3)]
    assert not cached(tmp_path / "disk")
    allowed.set()
    wait_for(lambda: len(cached(tmp_path / "disk")) == 4)
    np.testing.assert_array_equal(column([*first, *steps], "n"), expected)


def test_staging_stops_at_a_share_of_the_disk(shards, tmp_path, monkeypatch, capsys):
    def usage(_):
        used = sum(
            path.stat().st_size for path in (tmp_path / "disk").glob("*/*/*") if path.is_file()
        )
        return type(real)(2_000_000, used, 2_000_000 - used)

    (build, expected), real = shards, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(copies, "_COPYING_THREADS", 1)
    data = build(stage=tmp_path / "disk")
    for _ in range(2):
        np.testing.assert_array_equal(column(list(data.batches(2)), "n"), expected)
        wait_for(lambda: "tfpipe-stage" not in [thread.name for thread in threading.enumerate()])
    assert len(cached(tmp_path / "disk")) == 2
    assert "over 80% full (TFPIPE_STAGE_SHARE)" in capsys.readouterr().err
