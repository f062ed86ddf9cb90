"""Probabilities for new X-rays, and maps of where they come from."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL.PngImagePlugin import PngInfo

from tfpipe import prediction, tables
from tfpipe.arguments import as_list, check_int
from tfpipe.chexnet import activation_maps, run_folder
from tfpipe.chexnet.images import list_images, read_grey
from tfpipe.chexnet.model import ModelChoice
from tfpipe.chexnet.report import is_scores
from tfpipe.distributed import job
from tfpipe.distributed.world import own_cores
from tfpipe.errors import DataError, UsageError, indented_lines, some_names
from tfpipe.sources.builder import from_source
from tfpipe.storage import PathLike, folders, writing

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
    model: ModelChoice | None = None,
    overwrite: bool = False,
    flip: bool = False,
) -> np.ndarray:
    """Applies a run's model to image files, and returns `(images, classes)` probabilities.

    The rows are in the order given, and a folder's images are in name order. The columns are the
    run's classes. Each image is prepared as the run's training images were.

    - `run`: a folder that `train` wrote.
    - `images`: files and folders.
    - `out`: a CSV file to write the probabilities to.
    - `cam`: a folder for class activation maps, of `cam_class` or of each image's likeliest class.
    - `batch_size`: images in a step on each rank.
    - `backend`: as in `tfpipe.init`.
    - `model`: the function that built the model, if Keras alone can't load it.
    - `overwrite`: lets `out` replace a file that holds no earlier scores, unless it is an input.
    - `flip`: average each image's probabilities and maps with those of its mirror image.

    Raises `DataError` if an image or the run can't be read, and `UsageError` for a wrong argument.
    """
    world = job.init(backend)
    check_int("batch_size", batch_size)
    paths = _expand(as_list(images))
    if out is not None:
        inputs = [*paths, *folders.named_like(run, "*.keras"), *folders.named_like(run, "*.json")]
        writing.check_replaceable([out], inputs, is_scores, overwrite)
    network = run_folder.load_model(run, model)
    about = run_folder.about(run)
    run_folder.check_model_is_used(model, [about])
    classes = about["classes"]
    chosen = None
    if cam_class is not None:
        keys = {tables.key(name): place for place, name in enumerate(classes)}
        if cam_class in classes:
            chosen = classes.index(cam_class)
        else:
            chosen = keys.get(tables.key(cam_class))
        if chosen is None or cam is None:
            raise UsageError(f"--cam-class goes with --cam, and is one of {some_names(classes)}.")

    pictures = _XRayFiles(paths, about["size"], about["preparation"])
    rows_in_all = batch_size * world.size
    data = from_source(pictures, own_cores(world), threads=True, global_batch_size=rows_in_all)
    if cam is None:
        scores = prediction.predict(_with_mirror_image(network) if flip else network, data)
    else:
        mapping = activation_maps.activation_maps(network, flip)
        scores, activations = prediction.predict(mapping, data)
        for row in range(world.rank, len(paths), world.size):
            which = int(scores[row].argmax()) if chosen is None else chosen
            # The row's number keeps equal names from different folders apart.
            name = re.sub(r"[^\w.-]", "_", f"{row:06}-{paths[row].stem[:50]}-{classes[which][:30]}")
            grey = read_grey(paths[row], _MAP_SIZE, about["preparation"])
            title = f"{' '.join(classes[which].split())[:80]}: {scores[row, which]:.3f}"
            _draw(Path(cam, f"{name}.png"), grey, activations[row, ..., which], title)
    if out is not None:
        rows = ([str(path), *row] for path, row in zip(paths, scores, strict=True))
        job.group().from_first(lambda: tables.write(out, [["image", *classes], *rows]))
    return scores


def _with_mirror_image(network: keras.Model) -> Callable[[Any], Any]:
    def mean_scores(images: Any) -> Any:
        return (network(images, training=False) + network(images[:, :, ::-1], training=False)) / 2

    return mean_scores


def _expand(given: Sequence[PathLike]) -> list[Path]:
    missing = [f"{path} is missing" for path in given if not folders.exists(path)]
    if missing:
        raise DataError(f"Check these paths.{indented_lines(missing)}")
    paths = [
        p
        for path_given in given
        for p in (list_images(path_given) if folders.is_folder(path_given) else [Path(path_given)])
    ]
    if not paths:
        raise DataError(f"There are no images in {', '.join(map(str, given))}.")
    return paths


@dataclass
class _XRayFiles:
    paths: list[Path]
    size: int
    preparation: int

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        return {"image": read_grey(self.paths[number], self.size, self.preparation)[..., None]}


def _draw(path: Path, grey: np.ndarray, activation: np.ndarray, title: str) -> None:
    picture = activation_maps.overlay(grey, activation_maps.heat(activation, len(grey)))
    about = PngInfo()
    activation_maps.write_title(picture, title)
    about.add_text("Title", title)
    writing.write(path, lambda temporary: picture.save(temporary, pnginfo=about))
