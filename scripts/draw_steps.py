#!/usr/bin/env python
"""Draws the manual's picture of each step, from a synthetic scene.

python scripts/draw_steps.py docs/transforms.png
"""

import sys

import numpy as np
from PIL import Image, ImageDraw

import tfpipe
from tfpipe import plots
from tfpipe import transforms as T

EPOCHS = 3
STEPS = {
    'Flip("xy")': T.Flip("xy"),
    "Affine(30, 0.2, 0.1)": T.Affine(30, 0.2, 0.1, fill=0),
    "Elastic(12)": T.Elastic(12),
    "RandomResizedCrop(96)": T.RandomResizedCrop(96),
    "Resize(24)": T.Resize(24),
    "CenterCrop(64)": T.CenterCrop(64),
    "Brightness(0.3)": T.Brightness(0.3),
    "Contrast(0.8)": T.Contrast(0.8),
    "Gamma(2)": T.Gamma(2),
    "Noise(0.2)": T.Noise(0.2),
    "Blur((1, 4))": T.Blur((1, 4)),
    "LowResolution((0.1, 0.4))": T.LowResolution((0.1, 0.4)),
    "Colour(0.8, 90)": T.Colour(0.8, 90),
    "Erase(p=1)": T.Erase(p=1),
    "RandAugment(7)": T.RandAugment(7, fill=0),
}


def scene() -> dict[str, np.ndarray]:
    """A house under the sun, and the house's mask."""
    image = Image.new("RGB", (128, 96), (140, 190, 230))
    mask = Image.new("L", image.size)
    house = [(16, 82), (16, 48), (42, 24), (68, 48), (68, 82)]
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 70, 128, 96), (80, 150, 70))
    draw.ellipse((92, 8, 116, 32), (245, 215, 80))
    draw.polygon(house, (190, 90, 70))
    draw.rectangle((24, 58, 36, 82), (70, 45, 35))
    for post in range(76, 128, 6):
        draw.line((post, 62, post, 82), (235, 235, 225), 2)
    ImageDraw.Draw(mask).polygon(house, 1)
    return {"image": np.array(image), "mask": np.array(mask)}


def main(path: str) -> None:
    data = tfpipe.from_source([scene()], global_batch_size=1, seed=1, world=tfpipe.World())
    pipelines = {"No step": data} | {title: data.transform(step) for title, step in STEPS.items()}
    with plots.figure(path, 8, 9.6) as sheet:
        panels = sheet.subfigures(len(pipelines) // 2, 2).ravel()
        for panel, (title, pipeline) in zip(panels, pipelines.items(), strict=True):
            panel.suptitle(title, fontsize=9)
            for cell, batch in zip(
                panel.subplots(1, EPOCHS), pipeline.batches(EPOCHS), strict=True
            ):
                cell.imshow(batch["image"][0], interpolation="nearest")
                cell.contour(batch["mask"][0], [0.5], colors="black", linewidths=0.8)
                cell.set_axis_off()


if __name__ == "__main__":
    main(sys.argv[1])
