"""Zarr and Neuroglancer precomputed, in folders or buckets, through TensorStore.

Every array here is seen as `(z, y, x, channels)` from 0, whatever its own axes and origin.
"""

import itertools
import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError, import_extra, reading
from tfpipe.imaging.volume import Triple, Volume

PRECOMPUTED = "neuroglancer_precomputed"
DRIVERS = {"zarr.json": "zarr3", ".zarray": "zarr", "info": PRECOMPUTED}
_NANOMETRES = {"angstrom": 0.1, "nanometer": 1, "micrometer": 1e3, "millimeter": 1e6, "meter": 1e9}


@dataclass(frozen=True)
class Store:
    array: Any
    driver: str
    unit: Triple  # what is written as a whole: a shard, or else a chunk
    voxel_size: tuple[float, ...]
    offset: Triple
    labels: bool | None


def library() -> Any:
    return import_extra("tensorstore", "chunks")


def location(name: str) -> str:
    name = name.removeprefix("precomputed://").removeprefix("zarr://").removeprefix("file://")
    return name.rstrip("/") if "://" in name else os.path.abspath(name)


def folder(name: str) -> Any:
    where = location(name) + "/"
    with reading(name):
        # By default TensorStore writes through one lock file for each key, so two workers would
        # mix their bytes where locks don't span nodes. Without locks, each renames a file of its
        # own into place. That is enough, since a worker writes whole blocks only.
        local = {"driver": "file", "path": where, "file_io_locking": {"mode": "none"}}
        spec = where if "://" in where else local
        return library().KvStore.open(spec).result()


def find(files: Any) -> Store | None:
    """The array in that folder, or the finest of an OME-Zarr group."""
    zarr_3 = json.loads(files.read("zarr.json").result().value or "{}")
    attributes = zarr_3.get("attributes") or json.loads(
        files.read(".zattrs").result().value or "{}"
    )
    for scales in attributes.get("ome", attributes).get("multiscales", [])[:1]:
        finest, axes = scales["datasets"][0], scales["axes"]
        moves = {
            move["type"]: move.get(move["type"]) for move in finest["coordinateTransformations"]
        }
        names = [axis["name"] for axis in axes]
        zyx = [names.index(name) for name in "zyx"]
        scale, shift = np.array(moves["scale"]), np.array(moves.get("translation", [0] * len(axes)))
        size = [scale[i] * _NANOMETRES.get(axes[i].get("unit"), 1) for i in zyx]
        attributes = {
            "voxel_size": size,
            "offset": np.rint(shift / scale)[zyx],
            "_ARRAY_DIMENSIONS": names,
        }
        files = files / f"{finest['path']}/"
    driver = next((d for key, d in DRIVERS.items() if files.read(key).result().value), None)
    if driver is None:
        return None
    return _wrap(library().open({"driver": driver}, kvstore=files).result(), driver, attributes)


def _wrap(array: Any, driver: str, attributes: dict[str, Any]) -> Store:
    ts = library()
    names = attributes.get("_ARRAY_DIMENSIONS") or array.domain.labels
    if not {"z", "y", "x"} <= set(names):
        names = ["z", "y", "x", "channel"][: array.rank]
    others = [i for i, name in enumerate(names) if name not in ("z", "y", "x")]
    if array.rank != len(names) or array.rank < 3 or sum(array.shape[i] > 1 for i in others) > 1:
        raise DataError(f"A store of the shape {array.shape} isn't a volume with channels.")
    zyx = [list(names).index(name) for name in "zyx"]
    unit, origin = (
        tuple(v[i] for i in zyx) for v in (array.chunk_layout.write_chunk.shape, array.origin)
    )
    size, offset = attributes.get("voxel_size", (1, 1, 1)), attributes.get("offset", origin)
    labels = attributes.get("labels")
    if driver == PRECOMPUTED:
        size = [array.dimension_units[i].multiplier for i in zyx]
        labels = array.spec().to_json()["multiscale_metadata"]["type"] == "segmentation"
    others.sort(key=lambda i: array.shape[i])
    array = array[ts.d[:].translate_to[0]][ts.d[zyx + others].transpose[:]]
    while array.rank > 4:
        array = array[:, :, :, 0]
    array = array if array.rank == 4 else array[..., ts.newaxis]
    return Store(array, driver, unit, tuple(map(float, size)), tuple(map(int, offset)), labels)


def read(name: str) -> Volume:
    store = find(folder(name))
    if store is None:
        raise DataError(f"{name} is no Zarr array, precomputed volume, or folder of sections.")
    array, shape = store.array, tuple(store.array.shape)
    about = {"step": "read", "shape": shape, "source": location(name)}
    return Volume(
        shape,
        array.dtype.numpy_dtype,
        lambda box: array[box].read().result(),
        (about,),
        store.voxel_size,
        store.offset,
        store.labels,
    )


def driver_for(name: str, format: str | None, dtype: np.dtype) -> str:
    named = name.startswith("precomputed://") or name.rstrip("/").endswith(".precomputed")
    if format == "zarr" or not (format or named):
        return "zarr3"
    if dtype.name in ("float16", "float64", "int64", "bool"):
        raise UsageError(f"The precomputed format has no {dtype}. Use Zarr.")
    return PRECOMPUTED


def create(files: Any, driver: str, like: Volume, unit: Triple, level: int = 0) -> Store:
    """Opens or makes an array for `like`; at `level`, y and x are halved that many times."""
    factors = np.array([1, 2**level, 2**level])
    shape, offset = (
        (-(-np.array(like.shape[:3]) // factors)).tolist(),
        (like.offset // factors).tolist(),
    )
    size, channels = (factors * like.voxel_size).tolist(), like.shape[3]
    attributes = {"voxel_size": size, "offset": offset, "labels": like.labels}
    if driver == PRECOMPUTED:
        kind = "segmentation" if like.labels and channels == 1 else "image"
        scale = {"size": shape, "voxel_offset": offset, "resolution": size, "chunk_size": unit}
        spec: dict[str, Any] = {
            "multiscale_metadata": {
                "type": kind,
                "data_type": like.dtype.name,
                "num_channels": channels,
            },
            "scale_metadata": {"encoding": "raw", **{k: list(v[::-1]) for k, v in scale.items()}},
        }
    else:
        files = files / f"pyramid/{level}/" if level else files
        metadata = {
            "shape": [*shape, channels],
            "data_type": like.dtype.name,
            "dimension_names": ["z", "y", "x", "c"],
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [*unit, channels]}},
            "codecs": [{"name": "bytes"}, {"name": "blosc", "configuration": {"cname": "lz4"}}],
            "attributes": attributes,
        }
        driver, spec = "zarr3", {"metadata": metadata}
    array = (
        library().open({"driver": driver, **spec}, kvstore=files, create=True, open=True).result()
    )
    return _wrap(array, driver, attributes)


def coarsest(files: Any) -> Any:
    """The smallest level of an output's pyramid."""
    if info := files.read("info").result().value:
        spec = {"driver": PRECOMPUTED, "scale_index": len(json.loads(info)["scales"]) - 1}
        return _wrap(library().open(spec, kvstore=files).result(), PRECOMPUTED, {}).array
    levels = itertools.takewhile(bool, (find(files / f"pyramid/{n}/") for n in itertools.count(1)))
    found: list[Any] = [find(files), *levels]
    return found[-1].array
