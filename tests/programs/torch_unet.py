"""Trains a PyTorch U-Net with deep supervision and segments with it, where TensorFlow can't load.

Arguments: the patients, a folder for the results, and the epochs. It prints the mean Dice.
"""

import sys
from pathlib import Path

sys.modules["tensorflow"] = sys.modules["keras"] = None

import numpy as np  # noqa: E402
import torch  # noqa: E402
from torch import nn  # noqa: E402

import tfpipe  # noqa: E402
from tfpipe import transforms as T  # noqa: E402
from tfpipe import volumes  # noqa: E402


def block(before, after):
    def layers(channels):
        return (
            nn.Conv3d(channels, after, 3, padding=1),
            nn.InstanceNorm3d(after, affine=True),
            nn.ReLU(),
        )

    return nn.Sequential(*layers(before), *layers(after))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(1, 8), block(8, 16), block(16, 32)])
        self.up = nn.ModuleList([block(48, 16), block(24, 8)])
        self.heads = nn.ModuleList([nn.Conv3d(16, 3, 1), nn.Conv3d(8, 3, 1)])

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(nn.functional.max_pool3d(skips[-1], 2) if skips else x))
        x, outputs = skips.pop(), []
        for up, head in zip(self.up, self.heads, strict=True):
            x = up(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
            outputs.insert(0, head(x))
        return outputs


def dice_and_crossentropy(logits, mask):
    labels = torch.from_numpy(mask[..., 0]).long()
    hot, scores = nn.functional.one_hot(labels, 3).movedim(-1, 1), logits.softmax(1)
    dice = (2 * (hot * scores).sum((0, 2, 3, 4)) + 1) / ((hot + scores).sum((0, 2, 3, 4)) + 1)
    return nn.functional.cross_entropy(logits, labels) + 1 - dice[1:].mean()


patients, out, epochs = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
seen, unseen = volumes.split_patients(patients, folds=5)[0]
options = {"per_patient": 8, "foreground": 0.5, "spacing": "median", "normalize": "zscore"}
train = tfpipe.from_patches(
    seen, (32, 48, 32), global_batch_size=4, cache_dir=out / "cache", **options
)
train = train.transform(*T.nnunet(), T.DeepSupervision([2]))

torch.manual_seed(0)
model = UNet()
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * train.steps_per_epoch)
for batch in train.batches(epochs):
    full, half = model(torch.from_numpy(batch["image"]).movedim(-1, 1))
    loss = 2 * dice_and_crossentropy(full, batch["label"])
    loss += dice_and_crossentropy(half, batch["label_1"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

volumes.save_preparation(train, out)
options = {"first_output": True, "largest_component": True}
found = volumes.segment(model, unseen, like=out, out=out / "found", **options)
print(np.mean([row["dice"] for row in volumes.evaluate(found, unseen)]))
