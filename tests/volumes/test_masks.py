"""One rule says what a mask is, and the pipeline carries the answer."""

import numpy as np
import pytest

import tfpipe
from tests.support import shared
from tests.volumes.common import save
from tfpipe import UsageError, volumes
from tfpipe.imaging.values import is_mask_name

BUILDERS = [tfpipe.from_volumes, lambda people, **o: tfpipe.from_patches(people, 8, **o)]
builders = pytest.mark.parametrize("build", BUILDERS, ids=["slices", "patches"])


def patients(folder, key):
    """The first patient is healthy, so its mask shows nothing."""
    mask = np.zeros((12, 12, 8), np.uint8)
    mask[3:8, 4:9, 2:6] = 2
    image = save(folder / "i.nii", np.random.default_rng(0).random(mask.shape, np.float32))
    masks = save(folder / "0.nii", 0 * mask), save(folder / "1.nii", mask)
    return {f"P{number}": {"t1": image, key: own} for number, own in enumerate(masks)}


def values(data, key):
    return set(np.unique([batch[key] for batch in data.batches()]).tolist())


def as_floats(key):
    return lambda batch: {**batch, key: batch[key] / 1}


@builders
@pytest.mark.parametrize("key", ["truth", "lesion", "seg_tumor"])
def test_a_masks_labels_stay(tmp_path, build, key):
    data = build(patients(tmp_path, key), spacing=0.7, global_batch_size=8)
    assert values(data, key) == {0, 2}
    assert values(data.map(as_floats(key)).random_map(volumes.augment()), key) == {0, 2}


def test_names():
    masks = ["mask", "brainmask", "GT", "gt_2", "tumorSeg", "labels1", "t1_mask", "liver-roi"]
    masks += ["GroundTruth", "aseg"]
    images = ["image", "t1", "T1w", "t1_masked", "lesion_t1", "gt_ct", "length", "segment_count"]
    assert [name for name in masks + images if is_mask_name(name)] == masks


@builders
@pytest.mark.parametrize("options", [{"spacing": 0.7}, {"normalize": "zscore"}, {"window": "lung"}])
def test_an_unnamed_mask_is_refused_before_it_is_blended(tmp_path, build, options):
    people, options = patients(tmp_path, "tumour"), {"global_batch_size": 8, **options}
    with pytest.raises(UsageError, match=r"'tumour' looks like a mask.*masks="):
        build(people, **options)
    assert values(build(people, masks=["tumour"], **options), "tumour") == {0, 2}
    assert values(build(people, masks=[], **options), "tumour") != {0, 2}


@builders
def test_augment_asks_the_pipeline(tmp_path, build):
    people = patients(tmp_path, "tumour")
    unnamed = build(people, global_batch_size=8)
    assert values(unnamed, "tumour") == {0, 2}
    for data in (unnamed, tfpipe.concat([unnamed, unnamed])):
        with pytest.raises(UsageError, match="masks="):
            data.random_map(lambda batch, seeds: volumes.augment()(batch, seeds)).epoch(0)
    soft = build(people, soft_masks=["tumour"], global_batch_size=8)
    assert values(soft.random_map(volumes.augment()), "tumour") == {0, 2}


def test_real_scans_are_told_from_real_masks():
    found = {}
    for path in sorted(shared("volumes/totalseg").rglob("*.nii.gz")):
        data = tfpipe.from_patches({"P": {"other": path}}, 2, global_batch_size=1)
        found[path.name] = data.source.masks()["other"] is None
    assert found == {name: "seg" in name for name in found} and len(set(found.values())) == 2
