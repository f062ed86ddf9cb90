"""Probabilities for new X-rays, and maps of where they come from."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image

from tfpipe import tables
from tfpipe.chexnet import run_folder
from tfpipe.chexnet.images import list_images, read_grey
from tfpipe.chexnet.model import activation_maps
from tfpipe.errors import DataError, UsageError, check_int, listing
from tfpipe.sources.builder import from_source
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.training import job, prediction
from tfpipe.world import own_cores

_MAP_SIZE = 512


def predict(
    run: PathLike,
    images: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    cam: PathLike | None = None,
    cam_class: str | None = None,
    batch_size: int = 16,
    backend: str = "auto",
) -> np.ndarray:
    """A row of probabilities for each image, in the order given; a folder's are in name order.

    Args:
        out: A CSV file for them.
        cam: A folder for class activation maps, of `cam_class` or each image's likeliest class.
    """
    world = job.init(backend)
    check_int("batch_size", batch_size)
    paths = _expand([images] if isinstance(images, str | os.PathLike) else images)
    model, about = run_folder.load_model(run), run_folder.about(run)
    classes, chosen = about["classes"], None
    if cam_class is not None:
        chosen = {tables.key(name): i for i, name in enumerate(classes)}.get(tables.key(cam_class))
        if chosen is None or cam is None:
            raise UsageError(f"--cam-class goes with --cam, and is one of {', '.join(classes)}.")

    pictures, rows_in_all = _Pictures(paths, about["size"]), batch_size * world.size
    data = from_source(pictures, own_cores(world), threads=True, global_batch_size=rows_in_all)
    if cam is None:
        scores = prediction.predict(model, data)
    else:
        scores, maps = prediction.predict(activation_maps(model), data)
        for row in range(world.rank, len(paths), world.size):
            which = int(scores[row].argmax()) if chosen is None else chosen
            # The row's number keeps equal names from different folders apart.
            name = re.sub(r"[^\w.-]", "_", f"{row:06}-{paths[row].stem[:50]}-{classes[which][:30]}")
            _draw(Path(cam, f"{name}.png"), paths[row], maps[row, ..., which])
    if out is not None:
        rows = ([str(path), *row] for path, row in zip(paths, scores, strict=True))
        job.from_first(lambda: tables.write(out, [["image", *classes], *rows]))
    return scores


def _expand(given: Sequence[PathLike]) -> list[Path]:
    if missing := [f"{path} is missing" for path in given if not os.path.exists(path)]:
        raise DataError(f"Check these paths.{listing(missing)}")
    paths = [p for one in given for p in (list_images(one) if os.path.isdir(one) else [Path(one)])]
    if not paths:
        raise DataError(f"There are no images in {', '.join(map(str, given))}.")
    return paths


@dataclass
class _Pictures:
    paths: list[Path]
    size: int

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        return {"image": read_grey(self.paths[number], self.size)[..., None]}


def _draw(path: Path, image: Path, activation: np.ndarray) -> None:
    grey = read_grey(image, _MAP_SIZE)[..., None]
    small = Image.fromarray(activation.astype(np.float32))
    heat = np.asarray(small.resize((_MAP_SIZE, _MAP_SIZE), Image.Resampling.BICUBIC))
    heat = (heat - heat.min()) / max(np.ptp(heat), 1e-12)
    opacity = 0.55 * heat[..., None]
    colour = 255 * matplotlib.colormaps["turbo"](heat)[..., :3]
    with cache.atomic(path) as temporary:
        Image.fromarray((grey * (1 - opacity) + colour * opacity).astype(np.uint8)).save(temporary)
