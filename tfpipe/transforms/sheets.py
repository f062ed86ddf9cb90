"""`preview`: what a pipeline's transforms make of a few examples."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe import plots
from tfpipe.arguments import check_int
from tfpipe.core.blocks import each_row, load
from tfpipe.core.joins import with_its_work
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import first_rows
from tfpipe.core.source import all_sources
from tfpipe.core.steps import Context, Example, as_examples
from tfpipe.core.transformed import Transform, TransformedSource
from tfpipe.errors import UsageError
from tfpipe.storage import PathLike
from tfpipe.transforms.pictures import Pictures, find_pictures, space_of, with_channels

_INCHES = 2.0  # of a picture's side
_MOST_CELLS = 400


def preview(data: Pipeline, path: PathLike, *, examples: int = 4, epochs: int = 5) -> Path:
    """Draws a sheet of the pipeline's first `examples`, each in `epochs` epochs. Returns its path.

    The examples are from the first global batch. Each image has a row, with the masks over it and
    the example's `index` and label beside it. A patch shows its middle axial plane. The suffix of
    `path` gives the format, as in "sheet.png". It raises `UsageError` if there is no image, or if
    `path` is another kind of file.
    """
    if not isinstance(data, Pipeline):
        raise UsageError(f"preview takes a pipeline, not {data!r:.100}.")
    check_int("examples", examples)
    check_int("epochs", epochs)
    if examples * epochs > _MOST_CELLS:
        raise UsageError(f"A sheet holds {_MOST_CELLS} pictures. Give fewer examples or epochs.")
    plots.check_output(path, "preview")
    by_epoch = _in_epochs(data, examples, epochs)
    pictures = _pictures(data, by_epoch[0][0])
    is_scan = space_of(data.source, "preview", pictures.rank).pad_value is not None
    is_scan |= pictures.rank == 3

    size = by_epoch[0][0][pictures.images[0]].shape[: pictures.rank]
    masks = [name for name in pictures.masks if by_epoch[0][0][name].shape[: len(size)] == size]

    rows = [(row, name) for row in range(len(by_epoch[0])) for name in pictures.images]
    with plots.figure(path, _INCHES * epochs + 0.6, _INCHES * len(rows) + 0.3) as sheet:
        grid = sheet.subplots(len(rows), epochs, squeeze=False)
        for cells, (row, name) in zip(grid, rows, strict=True):
            versions = [of_epoch[row] for of_epoch in by_epoch]
            shown_versions = [_as_planes(version, pictures) for version in versions]
            _draw_row(cells, shown_versions, name, masks, is_scan)
            shown = f", {name}" if len(pictures.images) > 1 else ""
            title = f"index {versions[0]['index']}{shown}\n{_label(versions[0], data.classes)}"
            cells[0].set_ylabel(title.strip(), fontsize=8)
        for epoch, cell in enumerate(grid[0]):
            cell.set_title(f"epoch {epoch}", fontsize=8)
    return Path(path)


def _in_epochs(data: Pipeline, count: int, epochs: int) -> list[list[Example]]:
    """The same examples, with each epoch's draws."""
    first = first_rows(data.plan, data.selection, count)
    requests = []
    for epoch in range(epochs):
        bits = data.plan.bits(epoch, first.index, np.arange(len(first.index)))
        requests.append(
            data._reader.for_source(replace(first, epoch=epoch, bits=bits, unstacked=True))
        )
    by_epoch = []
    for block in with_its_work(data).read(iter(requests)):
        columns = {
            name: list(map(load, each_row(field, first.sizes))) for name, field in block.items()
        }
        columns["index"] = list(first.index)
        by_epoch.append(as_examples(columns))
    return by_epoch


def _pictures(data: Pipeline, example: Example) -> Pictures:
    """With the roles that the user has given to the last transform."""
    stages = (s.transform for s in all_sources(data.source) if isinstance(s, TransformedSource))
    last = next(stages, Transform([], 0, None, None))
    context = Context(data.source, example, last.images, last.masks)
    pictures = find_pictures(context, None, "preview", with_masks=True)
    if not pictures.images:
        raise UsageError("preview found masks, but no image. Name it in transform(images=).")
    return pictures


def _as_planes(example: Example, pictures: Pictures) -> Example:
    """A volume shows its middle axial plane."""
    planes = {name: with_channels(example[name], pictures.rank) for name in pictures.names}
    if pictures.rank == 2:
        return planes
    return {name: volume[:, :, volume.shape[2] // 2] for name, volume in planes.items()}


def _draw_row(
    cells: Any, versions: list[Example], name: str, masks: list[str], is_scan: bool
) -> None:
    def upright(picture: np.ndarray) -> np.ndarray:
        return np.rot90(picture) if is_scan else picture  # a scan's first axis runs across

    images = [_shown_channels(example[name], is_scan) for example in versions]
    low, high = 0.0, 255.0
    if images[0].dtype != np.uint8:  # one scale for the row, or changes of brightness wouldn't show
        low = min(float(image.min()) for image in images)
        high = max(float(image.max()) for image in images)
    for cell, image, example in zip(cells, images, versions, strict=True):
        shares = (image.astype(np.float32) - low) / ((high - low) or 1)
        cell.imshow(upright(shares.clip(0, 1)), cmap="gray", vmin=0, vmax=1)
        for number, mask in enumerate(masks):
            labels = upright(_labels(example[mask]))
            colours = np.ma.masked_where(labels == 0, (labels + 3 * number) % 10)
            cell.imshow(colours, cmap="tab10", vmin=0, vmax=10, alpha=0.5, interpolation="nearest")
        cell.set(xticks=[], yticks=[])


def _shown_channels(image: np.ndarray, is_scan: bool) -> np.ndarray:
    """RGB, or else the middle channel, which is the slice itself among its neighbours."""
    image = with_channels(image)
    channels = image.shape[2]
    if channels in (3, 4) and not is_scan:
        return image[..., :3]
    return image[..., channels // 2]


def _labels(mask: np.ndarray) -> np.ndarray:
    """A number for each pixel. Several channels are a flag for each class."""
    mask = with_channels(mask)
    if mask.shape[2] == 1:
        return np.rint(mask[..., 0].astype(np.float64)).astype(np.int64)
    return np.where(mask.max(axis=2) > 0.5, mask.argmax(axis=2) + 1, 0)


def _label(example: Mapping[str, Any], classes: tuple[Any, ...] | None) -> str:
    label = example.get("label", example.get("y"))
    if isinstance(label, bytes):
        return label.decode(errors="replace")[:30]
    if label is None or label.ndim > 1:
        return ""
    if classes and label.shape == (len(classes),):
        return ", ".join(str(classes[n]) for n in np.flatnonzero(label == 1))[:30] or "no class"
    if classes and not label.ndim and label in range(len(classes)):
        return str(classes[int(label)])[:30]
    return f"label {label}"[:30]
