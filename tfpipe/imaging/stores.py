"""Zarr and Neuroglancer precomputed, in folders or buckets, through TensorStore.

Every array here is seen as `(z, y, x, channels)` from 0, whatever its own axes and origin.
"""

import dataclasses
import itertools
import json
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError, as_data_error, import_extra
from tfpipe.imaging.geometry import NiftiForms, nanometres
from tfpipe.imaging.header import Header, changed_error, check_type, reversed_sides
from tfpipe.imaging.volume import UNKNOWN_SIZE, Box, Chunks, Triple, Volume, affine_or_default
from tfpipe.memory import mapped_zeros
from tfpipe.storage import buckets, folders, handles, identity, serialization
from tfpipe.storage.faults import storage_call

PRECOMPUTED = "neuroglancer_precomputed"
OME = "ome-zarr"
FORMATS = ("zarr", OME, "precomputed")
_DRIVERS = {"zarr.json": "zarr3", ".zarray": "zarr", "info": PRECOMPUTED}
_GEOMETRY = "geometry.json"  # neither Zarr nor precomputed has a place for an orientation

LEDGER = ".tfpipe"
LEDGER_VERSION = 3

_MOST_STAMPS, _MOST_IN_BUCKET = 20_000, 64  # blocks that are checked for a store's changes


@dataclass(frozen=True)
class Store:
    array: Any
    driver: str
    unit: Triple  # what is written as a whole: a shard, or else a chunk
    voxel_size: tuple[float, ...]
    offset: Triple
    labels: bool | None
    affine: np.ndarray | None = None
    forms: NiftiForms | None = None


def tensorstore() -> Any:
    return import_extra("tensorstore", "chunks")


def location(name: str) -> str:
    """An absolute path or a bucket's URL, without a format's prefix."""
    name = name.removeprefix("precomputed://").removeprefix("zarr://").removeprefix("file://")
    if "://" in name:
        return name.rstrip("/")
    return os.path.abspath(name)


def folder(name: str) -> Any:
    """TensorStore's key-value store for a folder or a bucket."""
    where = location(name) + "/"
    with as_data_error(name):
        # By default TensorStore writes through one lock file for each key, so two workers would
        # mix their bytes where locks don't span nodes. Without locks, each renames a file of its
        # own into place. That is enough, since a worker writes whole blocks only.
        local = {"driver": "file", "path": where, "file_io_locking": {"mode": "none"}}
        spec = _in_bucket(where) if "://" in where else local
        return tensorstore().KvStore.open(spec).result()


def _in_bucket(url: str) -> Any:
    """TensorStore's own spec, with the variables that records obey and that it would ignore."""
    scheme, _, rest = url.partition("://")
    bucket, _, path = rest.partition("/")
    if scheme == "az":
        raise UsageError(f"Volumes are read from s3:// and gs://, and not from {url}. Copy it.")
    google_endpoint = buckets.variable("GOOGLE_BASE_URL")
    if scheme == "gs" and google_endpoint:
        os.environ["TENSORSTORE_GCS_HTTP_URL"] = google_endpoint
    if scheme != "s3":
        return url
    endpoint = buckets.variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    region = buckets.variable("AWS_REGION", "AWS_DEFAULT_REGION")
    settings = {
        "endpoint": endpoint and endpoint.rstrip("/"),
        "aws_region": region or (endpoint and "us-east-1"),  # obstore's default
        # Else it asks first, and asks without end where a missing key is answered with 412.
        "use_conditional_write": bool(endpoint),
        "aws_credentials": buckets.is_set("AWS_SKIP_SIGNATURE") and {"type": "anonymous"},
    }
    return {"driver": "s3", "bucket": bucket, "path": path} | {
        name: setting for name, setting in settings.items() if setting
    }


def result_of(where: Any, start: Callable[[], Any]) -> Any:
    """The result of TensorStore's future, started again after a passing fault.

    `where` is the array or the key-value store that it is about.
    """
    return storage_call(getattr(where, "kvstore", where).path, lambda: start().result())


def read_file(files: Any, key: str) -> bytes:
    """A file's content, which is empty if it is missing."""
    return result_of(files, lambda: files.read(key)).value


def _version(files: Any, key: str) -> bytes:
    return result_of(files, lambda: files.read(key)).stamp.generation


def _open(files: Any, spec: dict[str, Any], **options: bool) -> Any:
    return result_of(files, lambda: tensorstore().open(spec, kvstore=files, **options))


def is_store(path: Path) -> bool:
    if not folders.is_folder(path):
        return False
    if any(folders.is_file(path / key) for key in ("zarr.json", ".zarray", ".zattrs", ".zgroup")):
        return True
    return folders.is_file(path / "info") and b'"scales"' in handles.read_bytes(path / "info")


def _json(files: Any, key: str) -> dict[str, Any]:
    return json.loads(read_file(files, key) or "{}")


def _attributes(files: Any) -> dict[str, Any]:
    return _json(files, "zarr.json").get("attributes") or _json(files, ".zattrs")


def find(files: Any) -> Store | None:
    """The array in that folder, or the finest of an OME-Zarr group."""
    group = _ome_levels(_attributes(files))
    store = _in_group(files, *group[0]) if group else _array(files, {})
    text = read_file(files, _GEOMETRY) if store else b""
    if store and text:
        kept = serialization.parse_json(text, _GEOMETRY, 1)
        forms = kept["nifti"] and NiftiForms(**kept["nifti"])
        return replace(store, affine=np.array(kept["affine"]), forms=forms)
    return store


def _in_group(files: Any, path: str, attributes: dict[str, Any]) -> Store:
    store = _array(files / f"{path}/", attributes)
    if store is None:
        raise ValueError(f"its level {path} is missing")
    return replace(store, driver=OME)


def _array(files: Any, attributes: dict[str, Any]) -> Store | None:
    driver = next((d for key, d in _DRIVERS.items() if read_file(files, key)), None)
    if driver is None:
        return None
    array = _open(files, {"driver": driver})
    return _wrap(array, driver, _attributes(files) | attributes)


def _wrap(array: Any, driver: str, attributes: dict[str, Any]) -> Store:
    """Views an array of any axis order and origin as a `Store`."""
    ts = tensorstore()
    names = [name.lower() for name in attributes.get("_ARRAY_DIMENSIONS") or array.domain.labels]
    if not {"z", "y", "x"} <= set(names):
        usual = ["z", "y", "x", "c"][: array.rank]
        known = {"z", "y", "x", "c", "t", "channel", "time"}
        if any(
            name in known and name[0] != expected
            for name, expected in zip(names, usual, strict=False)
        ):
            raise ValueError(f"its axes are {', '.join(names)}, and a volume has z, y and x")
        names = usual
    others = [i for i, name in enumerate(names) if name not in ("z", "y", "x")]
    if array.rank != len(names) or array.rank < 3 or sum(array.shape[i] > 1 for i in others) > 1:
        raise DataError(f"A store of the shape {array.shape} isn't a volume with channels.")
    zyx = [list(names).index(name) for name in "zyx"]
    unit = tuple(array.chunk_layout.write_chunk.shape[axis] for axis in zyx)
    origin = tuple(array.origin[axis] for axis in zyx)
    size = attributes.get("voxel_size", UNKNOWN_SIZE)
    offset = attributes.get("offset", origin)
    labels = attributes.get("labels")
    if driver == PRECOMPUTED:
        size = [array.dimension_units[i].multiplier for i in zyx]
        labels = array.spec().to_json()["multiscale_metadata"]["type"] == "segmentation"
    others.sort(key=lambda i: array.shape[i])
    array = array[ts.d[:].translate_to[0]][ts.d[zyx + others].transpose[:]]
    while array.rank > 4:
        array = array[:, :, :, 0]
    if array.rank != 4:
        array = array[..., ts.newaxis]
    size = tuple(map(float, size))
    whole = tuple(np.rint(offset).astype(int).tolist())
    # An offset that isn't whole voxels is kept as an affine.
    if np.allclose(offset, whole, 0, 1e-3):
        between = None
    else:
        between = affine_or_default(None, size, offset)
    return Store(array, driver, unit, size, whole, labels, between)


def read(store: Store, box: Box) -> np.ndarray:
    part = store.array[box]
    block = mapped_zeros(part.shape, part.dtype.numpy_dtype)
    result_of(part, lambda: tensorstore().array(block, copy=False, write=True).write(part))
    return block


def ledger_folder(name: str) -> Any:
    """Where the inference that writes a store keeps its ledger."""
    return folder(name) / f"{LEDGER}/"


def missing_chunks(name: str) -> list[int]:
    """The chunks that the inference which writes this store has yet to do. They read as zeros."""
    ledger = ledger_folder(name)
    settings = _json(ledger, "job.json")
    if not settings:
        return []
    serialization.check_version(name, settings["version"], LEDGER_VERSION)
    count = len(Chunks(tuple(settings["shape"][:3]), tuple(settings["chunk"])))
    done_chunks = map(chunk_number, keys_with(ledger, "done/"))
    return sorted(set(range(count)).difference(done_chunks))


def keys_with(files: Any, prefix: str) -> list[str]:
    keys = result_of(files, lambda: files.list(files.KeyRange(prefix, prefix + "~")))
    return [key.decode() for key in keys if not key.endswith(b"__lock")]


def chunk_number(key: str) -> int:
    """The number in a ledger's key such as `done/12xx/1234-TIME` or `tries/1234`."""
    return int(key.rpartition("/")[2].partition("-")[0])


def read_header(name: str) -> Header:
    store = find(folder(name))
    if store is None:
        raise DataError(f"{name} is no Zarr array or precomputed volume.")
    array = store.array
    files = store.array.kvstore
    check_type(array.dtype.numpy_dtype)
    key = next(key for key in _DRIVERS if read_file(files, key))

    version = partial(_version, files, key)

    def fetch(box: Box) -> np.ndarray:
        block = read(store, box)
        if version() != opened:  # blocks that are gone read as zeros, without an error
            raise changed_error(name)
        return block

    def content() -> str:
        if version() != opened:
            raise changed_error(name)
        return _content(files, "://" in location(name))

    opened = version()
    return Header(
        path=Path(location(name)),
        shape=reversed_sides(tuple(array.shape)),
        parts=(),
        open=lambda: fetch,
        affine=store.affine,
        forms=store.forms,
        voxel_size=store.voxel_size,
        offset=store.offset,
        labels=store.labels,
        content=content,
    )


def _content(files: Any, remote: bool) -> str:
    """A digest of the array's file names, the dates of all or an even sample, and a few files."""
    keys = sorted(
        key.decode()
        for key in result_of(files, files.list)
        if not key.startswith(f"{LEDGER}/".encode())
    )
    sample = keys[:: -(-len(keys) // (_MOST_IN_BUCKET if remote else _MOST_STAMPS))]
    stamps = [
        _version(files, key).hex() if remote else folders.stamp(files.path + key)[:2]
        for key in sample
    ]
    sums = [zlib.crc32(read_file(files, key)) for key in keys[:: -(-len(keys) // 4)]]
    return identity.digest([keys, stamps, sums])


def driver_for(name: str, format: str | None, dtype: np.dtype) -> str:
    name = name.rstrip("/")
    if format == OME or (not format and name.lower().endswith(".ome.zarr")):
        return OME
    named = name.startswith("precomputed://") or name.endswith(".precomputed")
    if format == "zarr" or not (format or named):
        return "zarr3"
    if dtype.name in ("float16", "float64", "int64", "bool"):
        raise UsageError(f"The precomputed format has no {dtype}. Use Zarr.")
    return PRECOMPUTED


def create(files: Any, driver: str, like: Volume, unit: Triple, level: int = 0) -> Store:
    """Opens or makes an array for `like`; at `level`, y and x are halved that many times."""
    factors = np.array([1, 2**level, 2**level])
    shape = (-(-np.array(like.shape[:3]) // factors)).tolist()
    offset = (like.offset // factors).tolist()
    size = (factors * like.voxel_size).tolist()
    channels = like.shape[3]
    attributes = {"voxel_size": size, "offset": offset, "labels": like.labels}
    if driver == PRECOMPUTED:
        kind = "segmentation" if like.labels and channels == 1 else "image"
        scale = {"size": shape, "voxel_offset": offset, "resolution": size, "chunk_size": unit}
        spec: dict[str, Any] = {
            "driver": driver,
            "multiscale_metadata": {
                "type": kind,
                "data_type": like.dtype.name,
                "num_channels": channels,
            },
            "scale_metadata": {"encoding": "raw", **{k: list(v[::-1]) for k, v in scale.items()}},
        }
    else:
        if driver == OME:
            files = files / f"{level}/"
            names = ["c", "z", "y", "x"]
            sides = [channels, *shape]
            block = [channels, *unit]
        else:
            files = files / (f"pyramid/{level}/" if level else "")
            names = ["z", "y", "x", "c"]
            sides = [*shape, channels]
            block = [*unit, channels]
        metadata = {
            "shape": sides,
            "data_type": like.dtype.name,
            "dimension_names": names,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": block}},
            "codecs": [{"name": "bytes"}, {"name": "blosc", "configuration": {"cname": "lz4"}}],
            "attributes": {"labels": like.labels} if driver == OME else attributes,
        }
        spec = {"driver": "zarr3", "metadata": metadata}
    array = _open(files, spec, create=True, open=True)
    return _wrap(array, driver, attributes)


def write_metadata(files: Any, driver: str, like: Volume, levels: int) -> None:
    """Writes OME-Zarr's group and `geometry.json`, after the arrays. Existing files stay."""
    if driver == OME:
        written = {"zarr.json": _ome_group(like, levels)}
    else:
        written = {}
    if like.affine is not None:
        forms = like.forms and dataclasses.asdict(like.forms)
        written[_GEOMETRY] = {"version": 1, "affine": like.affine.tolist(), "nifti": forms}
    for key, content in written.items():
        if not (read_file(files, key) or (key == "zarr.json" and _attributes(files))):
            result_of(files, partial(files.write, key, json.dumps(content)))


def pyramid(files: Any) -> list[Store]:
    """All the levels of a store, from the finest."""
    scales = _json(files, "info").get("scales")
    if scales:
        specs = [{"driver": PRECOMPUTED, "scale_index": number} for number in range(len(scales))]
        return [_wrap(_open(files, s), PRECOMPUTED, {}) for s in specs]
    group = _ome_levels(_attributes(files))
    if group:
        return [_in_group(files, *level) for level in group]
    levels = itertools.chain([files], (files / f"pyramid/{n}/" for n in itertools.count(1)))
    return list(filter(None, itertools.takewhile(bool, map(find, levels))))


def _ome_levels(attributes: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Each array's path, and its geometry as our own attributes. Empty for any other Zarr."""
    arrays = []
    for image in attributes.get("ome", attributes).get("multiscales", [])[:1]:
        axes = [{"name": a} if isinstance(a, str) else a for a in image.get("axes", "tczyx")]
        names = [axis["name"].lower() for axis in axes]
        if not set("zyx") <= set(names):
            raise ValueError(f"its axes are {', '.join(names)}, and a volume has z, y and x")
        zyx = [names.index(name) for name in "zyx"]
        units = [nanometres(axes[i].get("unit") or "nm") for i in zyx]
        for level in image["datasets"]:
            scale = np.ones(len(axes))
            shift = np.zeros(len(axes))
            for part in (level, image):  # the image's own apply after each level's
                for move in part.get("coordinateTransformations") or []:
                    factor = np.array(move.get("scale", 1))
                    scale = scale * factor
                    shift = shift * factor + move.get("translation", 0)
            geometry = {"voxel_size": scale[zyx] * units, "offset": (shift / scale)[zyx]}
            arrays.append((level["path"], geometry | {"_ARRAY_DIMENSIONS": names}))
    return arrays


def _ome_group(like: Volume, count: int) -> dict[str, Any]:
    """The `zarr.json` of version 0.5, for `count` arrays that each halve y and x."""
    if like.voxel_size == UNKNOWN_SIZE:
        unit = {}
    else:
        unit = {"unit": "nanometer"}
    axes = [{"name": "c", "type": "channel"}, *({"name": n, "type": "space"} | unit for n in "zyx")]
    datasets = []
    for level in range(count):
        factors = np.array([1, 2**level, 2**level])
        # A translation is to the first voxel's centre. Labels keep each block's first voxel.
        centre = like.offset + (factors - 1) / 2 * (not like.labels)
        moves = [
            {"type": "scale", "scale": [1.0, *(factors * like.voxel_size).tolist()]},
            {"type": "translation", "translation": [0.0, *(centre * like.voxel_size).tolist()]},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": moves})
    image = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    return {"zarr_format": 3, "node_type": "group", "attributes": {"ome": image}}
