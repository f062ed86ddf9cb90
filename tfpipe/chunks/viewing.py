"""Volumes in Neuroglancer, served to this machine alone."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tfpipe.chunks.ledger import open_ledger
from tfpipe.errors import import_extra
from tfpipe.imaging import stores
from tfpipe.imaging.reading import open_volume
from tfpipe.imaging.volume import Volume
from tfpipe.storage import folders

_OVERLAY = "void main() { emitRGBA(vec4(1, 0.3, 0, toNormalized(getDataValue()))); }"


class _Voxels:
    """A volume as the array that Neuroglancer reads, which can't be float16 or float64."""

    def __init__(self, volume: Volume) -> None:
        self.volume = volume
        self.shape = volume.shape
        if volume.labels or volume.dtype.kind == "b":
            kind = "u"
        else:
            kind = volume.dtype.kind
        self.dtype = np.dtype(
            "f4" if volume.dtype.kind == "f" else f"{kind}{volume.dtype.itemsize}"
        )

    def __getitem__(self, parts: tuple[slice, ...]) -> np.ndarray:
        return self.volume.read(parts[:3])[..., parts[3]].astype(self.dtype, copy=False)


def _pyramid(name: str, volume: Volume) -> list[tuple[np.ndarray, Volume]]:
    """The volume and its stored levels, each with the factors by which its axes are shrunk."""
    levels = [(np.ones(4, int), volume)]
    if "content" in volume.history[-1] and volume.history[-1]["source"] == stores.location(name):
        first, *others = stores.pyramid(stores.folder(name))
        for store in others:
            factors = np.append(np.divide(store.voxel_size, first.voxel_size), 1)
            shape = tuple(store.array.shape)
            whole = np.rint(factors).clip(1).astype(int)
            if np.allclose(factors, whole) and np.array_equal(np.ceil(volume.shape / whole), shape):
                levels.append(
                    (whole, replace(volume, shape=shape, fetch=partial(stores.read, store)))
                )
    return levels


def _source(name: str, volume: Volume, space: Any, kind: str) -> Any:
    """Answers each request from the coarsest level that is fine enough."""
    local = import_extra("neuroglancer", "view").LocalVolume
    levels = _pyramid(name, volume)
    # Neuroglancer shrinks by 64 at most. A level's own factors come on top.
    most = 64 * int(max(factors.prod() for factors, _ in levels))
    options = {"volume_type": kind, "voxel_offset": [*volume.offset, 0], "max_downsampling": most}
    sources = [(factors, local(_Voxels(level), space, **options)) for factors, level in levels]

    def answer(data_format: str, start: Any, end: Any, scale_key: str) -> Any:
        wanted = np.array(scale_key.split(","), int)
        fitting = (pair for pair in sources if not (wanted % pair[0]).any())
        factors, source = max(fitting, key=lambda pair: pair[0].prod())
        rest = ",".join(map(str, wanted // factors))
        return local.get_encoded_subvolume(source, data_format, start, end, rest)

    sources[0][1].get_encoded_subvolume = answer
    return sources[0][1]


def with_input(names: Sequence[str]) -> list[tuple[str, Volume]]:
    """Opens the volumes. If the only one is a job's output, the job's input is put before it."""
    opened = [(name, open_volume(name, unfinished=True)) for name in names]
    if len(names) > 1 or folders.is_file(names[0]):
        return opened
    recipe = (open_ledger(names[0]).get("job.json") or {}).get("recipe")
    if recipe:
        source = open_volume(recipe["input"], voxel_size=recipe["voxel_size"])
        opened.insert(0, (recipe["input"], source))
    return opened


def view(volumes: Sequence[tuple[str, Volume]], port: int = 0) -> Any:
    """Returns the viewer, whose text is its address."""
    neuroglancer = import_extra("neuroglancer", "view")
    neuroglancer.set_server_bind_address("127.0.0.1", port)
    viewer = neuroglancer.Viewer()
    with viewer.txn() as state:
        for number, (name, volume) in enumerate(volumes):
            space = neuroglancer.CoordinateSpace(
                names=["z", "y", "x", "c'"], units=["nm"] * 3 + [""], scales=[*volume.voxel_size, 1]
            )
            if number == 0:
                state.dimensions = neuroglancer.CoordinateSpace(
                    names=["x", "y", "z"], units="nm", scales=volume.voxel_size[::-1]
                )
            if volume.labels and volume.dtype.kind != "f":
                kind = "segmentation"
            else:
                kind = "image"
            source = _source(name, volume, space, kind)
            if kind == "segmentation":
                layer = neuroglancer.SegmentationLayer
            else:
                layer = neuroglancer.ImageLayer
            title = os.path.basename(name.rstrip("/"))
            title += f" ({number + 1})" * (title in state.layers)
            state.layers[title] = layer(source=source)
            if number and kind == "image":  # drawn over the first
                state.layers[title].shader = _OVERLAY
    return viewer
