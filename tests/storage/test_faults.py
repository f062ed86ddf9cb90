"""Faults that pass, faults that last, and calls that never return."""

import errno
import gzip
import os
import shutil
import signal
import time
from functools import partial

import nibabel
import numpy as np
import pytest

import tfpipe
from tests import faults
from tests.builders import BUILDERS, Case
from tests.faults import HANG, LIST, OPEN, READ, failing, with_faults
from tests.support import PYTHON, example, mpirun, require_ranks, run, started, write_records
from tests.volumes.common import save, write_series
from tfpipe import DataError
from tfpipe.errors import StorageError

pytestmark = pytest.mark.system
VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)


def case_of(build):
    return Case(build, None, None)


def compressed(folder, count):
    for site in "ab":
        (folder / "sites" / site).mkdir(parents=True)
        records = [example(n=n, site=site.encode()) for n in range(count)]
        write_records(folder / "sites" / site / "train-0", records, "GZIP")
    return case_of(partial(tfpipe.from_records, folder / "sites/*/train-*", "auto", columns=["n"]))


def staged(folder, count):
    return case_of(partial(BUILDERS["written records"](folder, count).build, stage=folder / "disk"))


def scans(folder, count, suffixes):
    import SimpleITK as sitk
    import tifffile

    from tfpipe import chunks

    writers = {
        ".nii": lambda path: save(path, VOXELS),
        ".img": lambda path: nibabel.save(nibabel.AnalyzeImage(VOXELS, np.eye(4)), path),
        ".npy": lambda path: np.save(path, VOXELS),
        ".tif": lambda path: tifffile.imwrite(path, VOXELS.T, photometric="minisblack"),
        ".zarr": lambda path: chunks.save(chunks.open_volume(VOXELS.T), path),
        ".mha": lambda path: sitk.WriteImage(sitk.GetImageFromArray(VOXELS.T), path, True),
        ".mhd": lambda path: sitk.WriteImage(sitk.GetImageFromArray(VOXELS.T), path),
        ".nrrd": lambda path: sitk.WriteImage(sitk.GetImageFromArray(VOXELS.T), path),
        "": lambda path: write_series(path, VOXELS),
    }
    for number, suffix in enumerate(suffixes):
        (folder / f"scans/P{number}").mkdir(parents=True)
        writers[suffix](folder / f"scans/P{number}/ct{suffix}")
    return case_of(partial(tfpipe.from_volumes, folder / "scans"))


def labelled(folder, count):
    for kind in ("images", "labels"):
        (folder / kind).mkdir()
        save(folder / kind / "A.nii.gz", VOXELS % 2)
    options = {"foreground": 0.5, "cache_dir": folder / "cache", "per_patient": 40}
    return case_of(partial(tfpipe.from_patches, folder, 3, **options))


def texts(folder, count):
    import pandas as pd

    frame = pd.DataFrame({"text": ["a" * n for n in range(1, count)]})
    frame.to_parquet(folder / "t1.parquet")
    frame.to_feather(folder / "t2.arrow")
    (folder / "t3.csv.gz").write_bytes(gzip.compress(frame.to_csv(index=False).encode()))
    return case_of(partial(tfpipe.from_text, folder / "t*", str.encode, tokenizer_key="bytes"))


class Files:
    """A user's dataset, which opens a file for each item."""

    def __init__(self, folder, count):
        self.paths = [folder / f"{number}.txt" for number in range(count)]
        for path in self.paths:
            path.write_text(path.stem)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        return {"drawn": np.random.random(), "n": int(self.paths[number].read_text())}


def stream(folder, count):
    files = Files(folder, count)
    return case_of(partial(tfpipe.from_iterable, lambda: map(files.__getitem__, range(count))))


CASES = BUILDERS | {
    "compressed records": compressed,
    "staged records": staged,
    "plain scans": partial(scans, suffixes=[".nii", ".img", ".npy", ".tif"]),
    "ITK's scans": partial(scans, suffixes=[".mha", ".mhd", ".nrrd"]),
    "DICOM": partial(scans, suffixes=["", ".nii"]),
    "Zarr": partial(scans, suffixes=[".zarr", ".nii"]),
    "patches of a layout": labelled,
    "texts": texts,
    "a user's files": lambda *a: case_of(partial(tfpipe.from_source, Files(*a))),
    "a user's stream": stream,
}


def sweep(root, names):
    for name in names:
        (folder := root / str(list(CASES).index(name))).mkdir()
        sweep_one(folder, name)


def sweep_one(folder, name):
    """The caches lie on the failing storage too. A first start makes them, and a later reads."""
    os.environ["TFPIPE_CACHE"] = str(folder / "cache")
    case = CASES[name](folder, 4 if "patches" in name else 21)

    def epoch(is_first, **fault):
        for made in ("cache", "disk") if is_first else ():
            shutil.rmtree(folder / made, ignore_errors=True)
        with failing(folder, **fault) as counted:
            return list(case.build(global_batch_size=4, seed=1).batches()), counted

    expected = epoch(True)[0]
    for is_first in (True, False):
        count = min(epoch(is_first)[1].calls, int(os.environ.get("SWEPT_CALLS", 200)))
        for call in range(1, count + 1):
            error = (errno.EIO, errno.ESTALE)[(call + is_first) % 2]
            try:
                np.testing.assert_equal(epoch(is_first, first=call, error=error)[0], expected)
            except Exception as fault:
                raise AssertionError(f"{name}: call {call}, first start: {is_first}") from fault
        print(f"{name}: {count} calls")


@pytest.mark.parametrize("part", range(3))
def test_any_one_fault_leaves_the_batches_as_they_are(tmp_path, part):
    printed = with_faults(sweep, tmp_path, list(CASES)[part::3], timeout=900)
    assert "200 calls" in printed and printed.count("Warning") == printed.count("have 0 bytes")


def lasting(folder):
    from tfpipe import chexnet, chunks
    from tfpipe.chexnet import phantoms
    from tfpipe.training import checkpoints

    os.environ["TFPIPE_RETRY_SECONDS"] = "0.2"
    always = partial(failing, first=1, every=1)

    def gives_up(name):
        return pytest.raises(StorageError, match=rf"kept failing for 0.2 s, at .*{name}: Input/out")

    save(folder / "a.nii", VOXELS)
    with always(folder, READ), gives_up("a.nii"):
        tfpipe.from_volumes({"P": {"image": folder / "a.nii"}}, global_batch_size=1)
    with always(folder, READ), gives_up("a.nii"):
        chunks.open_volume(folder / "a.nii")

    write_records(folder / "shard", [b"record"])
    data = tfpipe.from_records(folder / "shard", None, global_batch_size=1)
    with always(folder, READ), gives_up("shard"):
        list(data.batches())

    keep = checkpoints.Keeping(newest=2, epochs=0, steps_per_epoch=1)
    for step in (1, 2):
        checkpoints.save(folder / "run", checkpoints.Checkpoint(step, {}, {}, {}), keep)
    with failing(folder, READ, first=1):
        assert checkpoints.newest(folder / "run").step == 2
    with always(folder, READ), gives_up("2.npz"):
        checkpoints.newest(folder / "run")
    with always(folder, LIST), gives_up("run"):
        checkpoints.newest(folder / "run")

    images, labels = phantoms.draw(folder / "drawn", 40, 32)
    convert = partial(chexnet.convert, images, labels, size=16, skip_bad=True)
    with always(images / "phantom_00007.png", OPEN | READ), gives_up("00007.png"):
        convert(folder / "data")
    with failing(images, first=1, every=7) as counted:
        convert(folder / "data")
    about = chexnet.manifest(folder / "data")
    assert counted.faults > 10 and about["skipped"] == 0
    assert sum(split["count"] for split in about["splits"].values()) == 40


def test_a_lasting_fault_names_the_file_and_is_never_taken_for_damage(tmp_path):
    assert "damaged" not in with_faults(lasting, tmp_path)


def unlistable(folder):
    from tfpipe import chexnet, cli

    for site in "abc":
        (inner := folder / "sites" / site).mkdir(parents=True)
        write_records(inner / "train-0", [example(n=1)])
        (inner / "t.txt").write_text("text")
        save(inner / "ct.nii", VOXELS)
    (folder / "labels.csv").write_text("image,patient,Mass\nx.png,1,0\n")
    sites, options = folder / "sites", {"global_batch_size": 1}
    calls = [
        lambda: tfpipe.from_records(sites / "*/train-*", None, **options),
        lambda: tfpipe.from_records(sites / "**/train-*", None, **options),
        lambda: tfpipe.from_text(sites / "*/*.txt", str.encode, **options),
        lambda: tfpipe.from_volumes(sites, **options),
        lambda: tfpipe.interleave_records(str(sites / "*/train-*"), None, **options),
        lambda: chexnet.convert(sites, folder / "labels.csv", folder / "out"),
        lambda: chexnet.images.list_images(sites),
    ]
    with failing(sites / "b", LIST, first=1, every=1, error=errno.EACCES):
        for call in calls:
            with pytest.raises(DataError, match=r"Can't list .*sites/b: Permission denied"):
                call()
        assert cli.main(["inspect", f"{sites}/*/train-*"]) == 1


def test_a_folder_that_cannot_be_listed_is_an_error(tmp_path):
    assert "Can't list" in with_faults(unlistable, tmp_path)


def hanging(folder, graph):
    from tfpipe.storage import faults as storage_faults

    storage_faults.TICK, storage_faults._GIVEN_UP = 0.1, 1.0
    write_records(folder / "shard", [b"record"] * 9)
    data = tfpipe.from_records(folder / "shard", None, global_batch_size=1)
    signal.signal(signal.SIGTERM, lambda *_: None)  # as while training
    with failing(folder, READ, first=1, error=HANG):
        print("reading", flush=True)
        list(data.dataset() if graph else data.batches())


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("number", [None, signal.SIGTERM, signal.SIGINT])
def test_a_read_that_hangs_is_named_and_can_be_ended(tmp_path, graph, number):
    env = faults.environment() | {"TFPIPE_STALL_TIMEOUT": "60" if number else "3"}
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell may have ignored it
    with started(faults.command(hanging, tmp_path, graph), env, preexec_fn=restore) as process:
        assert "reading\n" in process.stdout
        if number:
            time.sleep(3)
            process.send_signal(number)
        printed = process.communicate(timeout=30)[0]
    assert process.returncode == (128 + number if number else 1), printed
    assert f"s, at {tmp_path}/shard" in printed
    assert number or ("Warning: The storage has not" in printed and "STALL_TIMEOUT" in printed)


def forking(folder):
    data = BUILDERS["records"](folder, 3000).build(global_batch_size=4)
    plain = BUILDERS["volumes"](folder, 300).build(global_batch_size=4)
    workers = BUILDERS["source"](folder, 300).build(global_batch_size=4, workers=1)
    sources = plain.batches(), workers.batches(), data.batches(), data.dataset(1)
    for source in (*sources, data.dataset(1).map(lambda batch: batch).as_numpy_iterator()):
        next(steps := iter(source))
        if not (child := os.fork()):
            signal.alarm(20)
            with pytest.raises(tfpipe.UsageError, match="before the process was forked"):
                list(steps)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert len(list(steps)) in (74, 749)


def test_a_forked_child_that_goes_on_gets_an_error(tmp_path):
    run(faults.command(forking, tmp_path), timeout=100)


@pytest.mark.ranks
def test_chexnet_on_two_ranks_ends_with_the_same_weights(converted, tmp_path):
    from tfpipe.training import checkpoints

    require_ranks("horovod")

    def weights(name, **fault):
        shutil.copytree(converted, (folder := tmp_path / name) / "data")
        options = ["--data", folder / "data", "--out", folder / "run", "--stage", folder / "disk"]
        options += ["--model", "small", "--epochs", 3, "--global-batch-size", 8]
        env = faults.environment(folder, **fault) | {"TFPIPE_CACHE": str(folder / "cache")}
        run([*mpirun(2), PYTHON, "-m", "tfpipe", "train", *options], env=env)
        return checkpoints.newest(folder / "run/checkpoints").arrays["model"]

    expected = weights("calm")
    for error in (errno.EIO, errno.ESTALE):
        reads = weights(
            f"reads-{error}", kinds=faults.ANY ^ faults.WRITE, first=3, every=13, error=error
        )
        np.testing.assert_equal(reads, expected)
    np.testing.assert_equal(weights("all", first=5, every=257), expected)
