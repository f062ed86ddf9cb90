"""Synthetic chest-like pictures with planted findings, for the manual, the demo and the tests."""

from pathlib import Path

import numpy as np
from PIL import Image

from tfpipe import tables
from tfpipe.arguments import check_int
from tfpipe.chexnet.images import check_size
from tfpipe.errors import UsageError
from tfpipe.storage import PathLike, files, folders, handles

CLASSES = ("Cardiomegaly", "Effusion", "Mass")


def draw(folder: PathLike, count: int = 600, size: int = 128, seed: int = 0) -> tuple[Path, Path]:
    """Writes `folder/images` and their label table `folder/labels.csv`, and returns both paths.

    Each made-up patient has two images. Raises `UsageError` for a wrong argument, or if `folder`
    has a `labels.csv` that this function didn't write.
    """
    check_int("count", count)
    check_size(size)
    check_int("seed", seed, 0)
    if files.is_remote(files.path_as_text(folder)):
        raise UsageError(f"Phantoms need a local folder, not {files.path_as_text(folder)}.")
    images = Path(folder, "images")
    labels = Path(folder, "labels.csv")
    if folders.exists(labels) and b"\nphantom_00000.png," not in handles.read_bytes(labels):
        raise UsageError(f"{labels} is another table, and would be lost. Use another folder.")
    images.mkdir(parents=True, exist_ok=True)
    rows: list[list[object]] = [["Image Index", "Patient ID", *CLASSES]]
    for number in range(count):
        random = np.random.default_rng([seed, number])
        flags = (random.random(len(CLASSES)) < 0.35).astype(int).tolist()
        name = f"phantom_{number:05}.png"
        Image.fromarray(_chest(random, size, *flags)).save(images / name)
        rows.append([name, number // 2, *flags])
    tables.write(labels, rows)
    return images, labels


def _chest(random: np.random.Generator, size: int, heart: int, fluid: int, mass: int) -> np.ndarray:
    axis = np.linspace(-1, 1, size)
    y = axis[:, None] + random.normal(0, 0.03)
    x = axis[None] + random.normal(0, 0.03)

    def blob(cx: float, cy: float, rx: float, ry: float) -> np.ndarray:
        return np.clip(6 * (1 - np.hypot((x - cx) / rx, (y - cy) / ry)), 0, 1)

    lungs = blob(-0.42, -0.05, 0.34, 0.7) + blob(0.42, -0.05, 0.34, 0.7)
    if fluid:
        lungs = lungs * (1 - (x * random.choice([-1, 1]) > 0) * np.clip(8 * (y - 0.2), 0, 1))
    picture = 0.7 * blob(0, 0.1, 1.05, 1.4) - lungs * (0.45 + 0.05 * np.sin(24 * (y + x**2 / 3)))
    picture = np.maximum(picture, 0.75 * blob(0.1, 0.28, 0.44 if heart else 0.28, 0.3))
    if mass:
        spot = random.choice([-0.42, 0.42]), random.uniform(-0.45, -0.15)
        picture = picture + 0.4 * blob(*spot, 0.13, 0.13)
    picture = picture * random.uniform(0.85, 1.15) + random.normal(0, 0.03, picture.shape)
    return (255 * np.clip(picture, 0, 1)).astype(np.uint8)
