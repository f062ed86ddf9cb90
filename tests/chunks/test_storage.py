import io
import json
import urllib.request
import zlib

import nibabel
import numpy as np
import pytest
import tensorstore as ts
import tifffile
from PIL import Image
from scipy import ndimage

from tfpipe import DataError, UsageError, World, chunks
from tfpipe.chunks import viewing
from tfpipe.imaging import stores

VOXELS = np.random.default_rng(0).integers(256, size=(12, 70, 45), dtype=np.uint8)


def stored(path, driver="zarr3", **more):
    return ts.open(
        {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}, **more}
    ).result()


def test_inputs_keep_their_axes(tmp_path):
    for kind in ("png", "tif"):
        (tmp_path / kind).mkdir()
        for z, section in enumerate(VOXELS):
            Image.fromarray(section).save(tmp_path / kind / f"s{z}.{kind}")
    tifffile.imwrite(tmp_path / "a.tif", VOXELS)
    tifffile.imwrite(tmp_path / "b.tif", VOXELS, compression="zlib")
    np.save(tmp_path / "a.npy", VOXELS)
    for name in ("a.nii", "a.nii.gz"):
        nibabel.save(nibabel.Nifti1Image(VOXELS.T, np.eye(4)), tmp_path / name)
    stored(tmp_path / "v2", "zarr", metadata={"shape": VOXELS.shape, "dtype": "|u1"}, create=True)[
        ...
    ] = VOXELS
    ome = stored(
        tmp_path / "ome/0",
        "zarr",
        metadata={"shape": (1, 1, *VOXELS.shape), "dtype": "|u1"},
        create=True,
    )
    ome[0, 0] = VOXELS
    finest = {
        "path": "0",
        "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 2, 1, 1]}],
    }
    axes = [{"name": name, "unit": "micrometer"} for name in "tczyx"]
    (tmp_path / "ome/.zattrs").write_text(
        json.dumps({"multiscales": [{"axes": axes, "datasets": [finest]}]})
    )

    for path in tmp_path.iterdir():
        part = chunks.open_volume(path).read(np.s_[1:11, 3:, :20])
        np.testing.assert_array_equal(part[..., 0], VOXELS[1:11, 3:, :20], str(path))
    assert chunks.open_volume(tmp_path / "ome").voxel_size == (2000, 1000, 1000)
    (tmp_path / "png/s5.png").unlink()
    with pytest.raises(DataError, match=r"s6\.png follows s4\.png"):
        chunks.open_volume(tmp_path / "png")


def test_outputs_keep_axes_voxel_size_and_offset(tmp_path):
    part = chunks.cutout(chunks.open_volume(VOXELS, voxel_size=(40, 8, 4)), np.s_[2:, 4:, 8:])
    expected = VOXELS[2:, 4:, 8:]
    chunks.save(part, f"precomputed://{tmp_path}/p", chunk=(4, 32, 16))
    scales = json.loads((tmp_path / "p/info").read_text())["scales"]
    assert [scales[0][k] for k in ("size", "resolution", "voxel_offset")] == [
        [37, 66, 10],
        [4, 8, 40],
        [8, 4, 2],
    ]
    np.testing.assert_array_equal(
        stored(tmp_path / "p", "neuroglancer_precomputed")[..., 0], expected.T
    )
    assert scales[1]["resolution"] == [8, 16, 40]

    chunks.save(tmp_path / "p", tmp_path / "z.zarr", chunk=(5, 16, 99))
    np.testing.assert_array_equal(stored(tmp_path / "z.zarr")[..., 0], expected)
    halved = expected[..., :36].reshape(10, 33, 2, 18, 2).mean(axis=(2, 4))
    np.testing.assert_allclose(
        stored(tmp_path / "z.zarr/pyramid/1")[:, :, :18, 0], halved, atol=0.5
    )

    chunks.save(tmp_path / "z.zarr", tmp_path / "n.nii.gz", chunk=9)
    image = nibabel.load(tmp_path / "n.nii.gz")
    np.testing.assert_array_equal(image.get_fdata(), expected.T)
    np.testing.assert_allclose(image.affine @ [1, 0, 0, 1], [36e-6, 32e-6, 80e-6, 1], 1e-6)


def test_a_niftis_affine_follows_the_steps(tmp_path):
    affine = np.array([[0, -2, 0, 5], [1, 0, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1.0]])
    nibabel.save(nibabel.Nifti1Image(VOXELS.T, affine), tmp_path / "a.nii")
    chunks.save(
        chunks.downsample(chunks.crop(tmp_path / "a.nii", (1, 2, 3)), (1, 2, 1)), tmp_path / "b.nii"
    )
    np.testing.assert_allclose(
        nibabel.load(tmp_path / "b.nii").affine @ [0, 1, 0, 1], affine @ [3, 4.5, 1, 1]
    )


def test_shards_are_never_split_and_data_is_never_overwritten(tmp_path):
    layout = ts.ChunkLayout(
        read_chunk_shape=[4, 8, 8, 1], write_chunk_shape=[4, 32, 32, 1]
    ).to_json()
    schema = {"dtype": "uint8", "domain": {"shape": [12, 70, 45, 1]}, "chunk_layout": layout}
    array = stored(tmp_path, schema=schema, create=True)
    with pytest.raises(UsageError, match="two workers would write one"):
        chunks.save(VOXELS, tmp_path, chunk=(4, 16, 32))
    assert [path.name for path in tmp_path.iterdir()] == ["zarr.json"]
    chunks.save(VOXELS, tmp_path, chunk=(4, 32, 64))
    np.testing.assert_array_equal(array[..., 0], VOXELS)
    with pytest.raises(UsageError, match="already holds other data"):
        chunks.save(VOXELS, tmp_path / "c")


def test_a_rerun_does_what_is_missing_and_another_job_is_refused(tmp_path):
    calls = []

    def save(gain=1, patch=8, **options):
        calls.clear()
        model = lambda b: calls.append(1) or b * gain  # noqa: E731
        result = chunks.infer(VOXELS, model, patch=(12, patch, 45), key=f"gain {gain}")
        chunks.save(result, tmp_path, **options)
        return len(calls) - 1

    assert save(chunk=(12, 16, 45), world=World(0, 2)) > 0
    report = chunks.status(tmp_path, tmp_path / "o.png")
    assert (report["done"], report["chunks"]) == (3, 5) and report["seconds_left"] > 0
    assert {"read", "network", "write"} <= report["seconds_per_chunk"].keys()
    with pytest.raises(DataError, match="still lacks 2 chunks"):
        chunks.evaluate(tmp_path, VOXELS)
    assert save() > 0 and save() == 0
    np.testing.assert_allclose(stored(tmp_path)[..., 0], VOXELS, atol=1e-3)
    with pytest.raises(UsageError, match="patch: was"):
        save(patch=10)
    assert save(gain=2) > 0
    np.testing.assert_allclose(stored(tmp_path)[..., 0], 2.0 * VOXELS, atol=1e-3)


def test_a_failing_chunk_is_set_aside_while_the_rest_finish(tmp_path):
    broken = [True]

    def fragile(block):
        assert not (broken and block.shape[1] == 6), "the last chunk"
        return block

    with pytest.raises(DataError, match=r"chunk 4 \(0:12,64:70,0:45\): AssertionError: the last"):
        chunks.save(chunks.apply(VOXELS, fragile), tmp_path, chunk=(12, 16, 45))
    assert chunks.status(tmp_path)["done"] == 4
    broken.clear()
    chunks.save(chunks.apply(VOXELS, fragile), tmp_path)
    assert chunks.status(tmp_path)["failed"] == []


def test_steps_chain_in_the_order_given(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = np.random.default_rng(1).random((6, 35, 23)) > 0.2
    np.save("in.npy", VOXELS)
    np.save("mask.npy", mask)
    (tmp_path / "mine.py").write_text(
        "from scipy import ndimage\n"
        "def grow(block): return ndimage.maximum_filter(block, (1, 3, 3, 1))"
    )
    steps = "--box 2:10,:,5:45 --normalize 50 250 --mask mask.npy --apply mine.py:grow 0 1 1"
    steps += " --downsample 2 1 1 --crop 0 1 2 --threshold 0.8"
    cli("infer", "--input", "in.npy", *steps.split(), "--out", "o.zarr", "--chunk", 3, 20, 20)
    fine = mask.repeat(2, 0).repeat(2, 1).repeat(2, 2)[..., :45]
    values = (np.clip((VOXELS.astype("f4") - 50) / 200, 0, 1) * fine)[2:10, :, 5:]
    values = ndimage.maximum_filter(values, (1, 3, 3)).reshape(4, 2, 70, 40).mean(axis=1)
    np.save("truth.npy", values[:, 1:-1, 2:-2] > 0.8)
    np.testing.assert_array_equal(stored("o.zarr")[..., 0], np.load("truth.npy"))
    assert "1.0000" in cli("infer", "evaluate", "--out", "o.zarr", "--labels", "truth.npy")
    assert "--allow-code" in cli("infer", "work", "--out", "o.zarr", status=2)
    stretched = chunks.normalize(VOXELS).read()
    assert 0.005 < (stretched == 0).mean() < 0.02 and stretched.max() == 1


def served(viewer, factors):
    key = viewer.state.layers[0].source[0].url.rpartition("/")[2]
    address = f"{str(viewer).partition('/v/')[0]}/neuroglancer/npz/{key}/{factors}/0,0,0,0/2,3,4,1"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
        return np.load(io.BytesIO(zlib.decompress(answer.read())))


def test_the_viewer_serves_voxels_on_loopback():
    viewer = viewing.view([("in", chunks.open_volume(VOXELS))])
    assert str(viewer).startswith("http://127.0.0.1:")
    np.testing.assert_array_equal(served(viewer, "1,1,1,1")[..., 0], VOXELS[:2, :3, :4])


@pytest.mark.parametrize("name", ["a.zarr", "a.ome.zarr", "a.precomputed"])
def test_the_viewer_reads_the_pyramid_when_zoomed_out(tmp_path, name):
    chunks.save(VOXELS, tmp_path / name)
    finest, half, *_ = stores.pyramid(stores.folder(str(tmp_path / name)))
    expected = half.array[:2, :3, :4].read().result()
    finest.array[...] = 0
    viewer = viewing.view(viewing.with_input([str(tmp_path / name)]))
    np.testing.assert_array_equal(served(viewer, "1,2,2,1"), expected)
    assert served(viewer, "2,16,8,1").all() and not served(viewer, "1,1,1,1").any()
