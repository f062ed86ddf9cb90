"""Compares `T.nnunet()` with nnU-Net's own transforms, one by one and as a whole."""

import math

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy import ndimage, stats

from tests.transforms.common import transformed
from tfpipe import transforms as T

SIZE = (16, 16, 16)
COUNT = 3000

torch.set_num_threads(1)
torch.manual_seed(0)
np.random.seed(0)
random = np.random.default_rng(0)
image = ndimage.gaussian_filter(random.normal(size=SIZE), 0.7) + np.indices(SIZE).sum(axis=0) / 90
image = ((image - image.mean()) / image.std()).astype(np.float32)
mask = np.zeros(SIZE, np.int16)
mask[5:12, 6:9, 4:8] = 1

angles = -math.pi / 6, math.pi / 6
recipe = nnUNetTrainer.get_training_transforms(SIZE, angles, None, (0, 1, 2), False)
spatial, *intensities, mirror, _ = recipe.transforms
intensities[1].transform.benchmark = False  # or the clock would choose its arithmetic
rotation, scale, own_mirror, *own_intensities = T.nnunet()


def theirs(transform):
    """nnU-Net's axes are z, y, x, which decides the order of its three rotations."""
    given = {"image": image.T[None].copy(), "segmentation": mask.T[None].copy()}
    results = [transform(**{k: torch.tensor(given[k]) for k in given}) for _ in range(COUNT)]
    return [np.stack([result[k][0].numpy().T for result in results]) for k in given]


def ours(*steps):
    example = {"image": image[..., None], "mask": mask[..., None]}
    # A fill, as scans have one. An array would be reflected.
    for step in steps:
        if step.is_geometry:
            step.fill = 0
    batch = transformed(example, *steps, count=COUNT)
    return batch["image"][..., 0], batch["mask"][..., 0]


def figures(images, masks):
    inner = images[:, 4:-4, 4:-4, 4:-4].reshape(COUNT, -1)
    return {
        "mean": inner.mean(axis=1),
        "deviation": inner.std(axis=1),
        "skew": stats.skew(inner, axis=1),
        "greatest": inner.max(axis=1),
        "roughness": np.diff(inner.reshape(COUNT, -1, 8)).std(axis=(1, 2)),
        "centre": np.array([ndimage.center_of_mass(one > 0)[2] for one in masks]),
    }


def compare(title, own, other):
    kept = []
    for images, masks in (own, other):
        is_changed = np.abs(images - image).max(axis=(1, 2, 3)) > 1e-4
        rounded = {
            k: v[is_changed].astype(float).round(3) for k, v in figures(images, masks).items()
        }
        kept.append((is_changed.mean(), rounded))
    (own_share, own_figures), (other_share, other_figures) = kept
    tests = {k: stats.ks_2samp(own_figures[k], other_figures[k]) for k in own_figures}
    worst = min(tests, key=lambda name: tests[name].pvalue)
    print(
        f"{title}: changes {own_share:.3f} and {other_share:.3f}; {worst} D {tests[worst][0]:.3f}"
    )
    assert abs(own_share - other_share) < 4 * math.sqrt(2 * own_share * (1 - own_share) / COUNT)
    assert tests[worst].pvalue > 1e-4


for step, transform in zip(own_intensities, intensities, strict=True):
    compare(step.name, ours(step), theirs(transform))
compare("Mirroring", ours(own_mirror), theirs(mirror))
spatial.mode_seg = "nearest"
compare("Rotation and scale", ours(rotation, scale), theirs(spatial))
# Mirrored last, as there. In one fixed image, a low resolution would else pick other voxels.
compare("All", ours(rotation, scale, *own_intensities, own_mirror), theirs(recipe))
print("checked")
