#!/usr/bin/env python
"""Draws a folder of synthetic photographs in two classes, for the README's first example.

python scripts/draw_photos.py photos
"""

import sys
from pathlib import Path

from draw_steps import scene
from PIL import Image, ImageEnhance

BRIGHTNESS = {"day": 1.0, "dusk": 0.6}
EACH = 32


def main(folder: str) -> None:
    house = Image.fromarray(scene()["image"]).resize((512, 384), Image.Resampling.BICUBIC)
    for name, brightness in BRIGHTNESS.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(EACH):
            photo = ImageEnhance.Brightness(house).enhance(brightness)
            photo.crop((number, 0, *photo.size)).save(Path(folder, name, f"{number}.jpg"))


if __name__ == "__main__":
    main(sys.argv[1])
