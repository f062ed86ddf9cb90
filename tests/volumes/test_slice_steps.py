"""A step's way to its slice's scans, and lists of slices in either numbering."""

from collections import Counter

import numpy as np
import pytest

import tfpipe
from tests.support import column
from tests.volumes.common import canonical, save, scan
from tfpipe import DataError, UsageError, volumes
from tfpipe import transforms as T
from tfpipe.imaging import reading


def with_slab(example, rng, scans):
    image = scans["image"]
    numbers = np.clip(example["slice"] + np.arange(-1, 2), 0, image.shape[2] - 1)
    return example | {"slab": image[:, :, numbers], "total": scans["mask"][...].sum()}


@pytest.mark.parametrize("way", ["files", "cache", "hook", "join"])
def test_a_step_adds_a_slab_and_each_scan_is_read_once(tmp_path, monkeypatch, way):
    people = {name: scan(tmp_path, name) for name in "AB"}
    reads = Counter()
    read_voxels = reading.read_voxels

    def counting(header, *planes):
        reads[header.path] += 1
        return read_voxels(header, *planes)

    options = {"global_batch_size": 2, "size": (22, 16), "pad_value": -1, "patients_in_memory": 2}
    options |= {"cache": {"cache_dir": tmp_path / "cache"}, "hook": {"hook": dict}}.get(way, {})
    data = tfpipe.from_volumes(people, [0, 5, 6], **options)
    wanted = tfpipe.from_volumes(people, [0, 5, 6], neighbours=1, **options)
    if way == "join":
        data, wanted = (tfpipe.concat([one.select([0, 1, 2]), one]) for one in (data, wanted))
    slabs = data.transform(with_slab)
    monkeypatch.setattr(reading, "read_voxels", counting)
    steps = list(slabs.batches())
    assert set(reads.values()) == {"cache": set(), "join": {1, 2}}.get(way, {1})
    np.testing.assert_array_equal(
        column(steps, "slab")[..., 0], column(list(wanted.batches()), "image")
    )
    assert steps[0].keys() == {*next(data.batches()), "slab", "total"}
    assert 0 < column(steps, "total").min() <= canonical(people["A"]["mask"]).sum()


def test_scans_are_indexed_like_arrays(tmp_path):
    files = scan(tmp_path)
    kept = []
    data = tfpipe.from_volumes({"P": files}, [2], axis="coronal", global_batch_size=1)
    data.transform(lambda example, rng, scans: kept.append(scans) or example)
    image, wanted = kept[0]["image"], canonical(files["image"])
    for key in (3, (1, 2, 3, 0), np.s_[..., 0], np.s_[:, ::-3], np.s_[:, 4:4], wanted > 130):
        np.testing.assert_array_equal(image[key], wanted[key])
    np.testing.assert_array_equal(np.asarray(image), wanted)
    assert kept[0]["mask"][0].dtype == np.int32


def test_a_slab_turns_with_its_slice(tmp_path):
    data = tfpipe.from_volumes({"P": scan(tmp_path)}, global_batch_size=8).transform(with_slab)
    for moved in (
        data.transform(T.Affine(30), T.Flip("xy"), T.Blur(), images=["image", "slab"]),
        data.random_map(volumes.augment(flip=0.5, intensity=0)),
    ):
        batch = next(moved.batches())
        np.testing.assert_allclose(batch["slab"][:, :, :, 1], batch["image"], atol=1e-3)


def test_where_there_are_no_scans_to_give(tmp_path):
    people = {"P": scan(tmp_path)}
    data = tfpipe.from_volumes(people, global_batch_size=2)
    with pytest.raises(UsageError, match="Put it before"):
        data.transform(T.Flip("x"), with_slab)
    with pytest.raises(UsageError, match="Leave out workers"):
        data.transform(with_slab, workers=1)
    with pytest.raises(UsageError, match="Only from_volumes"):
        tfpipe.from_patches(people, 4, global_batch_size=2).transform(with_slab)


def downwards(folder):
    """Each voxel holds 1 more than its slice's number in the file, whose last slice is blank."""
    image = np.tile(np.float32([1, 2, 3, 4, 5, 6, 7, 0]), (4, 4, 1))
    return {"P": {"image": save(folder / "a.nii", image, np.diag([1, 1, -2, 1]))}}


@pytest.mark.parametrize("options", [{}, {"crop": "nonzero"}, {"spacing": (2, 2, None)}])
@pytest.mark.parametrize("slices", [[1, 6], {"P": [1, 6]}])
def test_lists_in_the_files_own_numbering(tmp_path, capsys, slices, options):
    options = {"global_batch_size": 2, "shuffle": False, **options}
    data = tfpipe.from_volumes(downwards(tmp_path), slices, slice_numbers="file", **options)
    batch = next(data.batches())
    assert batch["image"][:, 0, 0, 0].tolist() == [2, 7]
    assert f"slice {batch['slice'][0]} of P is slice 1 in its file" in capsys.readouterr().err


def test_the_log_tells_where_the_numberings_differ(tmp_path, capsys):
    people = downwards(tmp_path)
    tfpipe.from_volumes(people, [1], global_batch_size=1)
    printed = capsys.readouterr().err
    assert "slice 1 of P is slice 6 in its file" in printed and "slice_numbers='file'" in printed
    tfpipe.from_volumes(people, global_batch_size=1)
    tfpipe.from_volumes(people, [1], axis="coronal", global_batch_size=1)
    assert "numbers the slices" not in capsys.readouterr().err
    for options, message in [({"spacing": 1}, "None for Z"), ({"crop": "nonzero"}, "slice 7 away")]:
        with pytest.raises(DataError, match=message):
            tfpipe.from_volumes(people, [7], slice_numbers="file", global_batch_size=1, **options)
