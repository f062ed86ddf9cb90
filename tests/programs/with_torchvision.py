"""Compares steps with torchvision's, and runs its transforms as steps."""

import numpy as np
import pytest
import torch
from scipy import stats

import tfpipe
from tests.transforms.common import changed, distance, positions, scene, transformed
from tfpipe import transforms as T

if torch.__version__.endswith("+cpu"):
    # PyPI's torchvision is compiled for CUDA. Its transforms are Python, and need only the import.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")

from torchvision import transforms as v1
from torchvision.transforms import v2


def theirs(transform, image):
    return transform(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0).numpy()


for shape in ((75, 100), (101, 64), (33, 500), (16, 19)):
    image = scene((*shape, 3))
    for size in (15, 22, (40, 17)):
        wanted = theirs(v2.CenterCrop(size), image)
        np.testing.assert_array_equal(changed(image, T.CenterCrop(size)), wanted)
    wanted = theirs(v2.Compose([v2.Resize(32), v2.CenterCrop(27)]), image)
    assert distance(changed(image, T.Resize(32), T.CenterCrop(27)), wanted) <= 5

# Many boxes don't fit this picture, so the tries matter.
torch.manual_seed(0)
draw = v1.RandomResizedCrop.get_params
boxes = np.array([draw(torch.empty(60, 150), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)])
maps = changed(positions(60, 150), T.RandomResizedCrop(128), count=2000)
pitch = (maps[:, 96, 96] - maps[:, 32, 32]) / 64
ours = np.rint(np.column_stack([maps[:, 32, 32] - 32.5 * pitch, 128 * pitch]))
assert stats.ks_2samp(ours, boxes).pvalue.min() > 1e-3

mask = (scene((24, 36)) > 128) * np.uint8(200)
example = {"image": mask[..., None].repeat(3, 2), "mask": mask}
moving = T.External(v2.Compose([v2.RandomHorizontalFlip(), v2.RandomRotation(40)]))
batch = transformed(example, moving, count=12)
np.testing.assert_array_equal(batch["image"][..., 0], batch["mask"])
np.testing.assert_equal(transformed(example, moving, count=12), batch)
assert len(np.unique(batch["mask"], axis=0)) == 12

usual = v1.Compose([v1.RandomHorizontalFlip(1), v1.ToTensor(), v1.Normalize(0.5, 0.5)])
assert distance(changed(image, T.External(usual)), image[:, ::-1] / 127.5 - 1) < 1e-6
np.testing.assert_array_equal(changed(image, T.External(v1.RandomVerticalFlip(1))), image[::-1])
with pytest.raises(tfpipe.UsageError, match="v2"):
    transformed(example, T.External(usual))
print("checked")
