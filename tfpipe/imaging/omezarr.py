"""The metadata of an OME-Zarr image, which is a group of arrays from fine to coarse."""

from typing import Any

import numpy as np

from tfpipe.imaging.geometry import nanometres
from tfpipe.imaging.volume import UNKNOWN_SIZE, Volume


def levels(attributes: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Each array's path, and its geometry as our own attributes. Empty for any other Zarr."""
    found = []
    for image in attributes.get("ome", attributes).get("multiscales", [])[:1]:
        axes = [{"name": a} if isinstance(a, str) else a for a in image.get("axes", "tczyx")]
        names = [axis["name"].lower() for axis in axes]
        if not set("zyx") <= set(names):
            raise ValueError(f"its axes are {', '.join(names)}, and a volume has z, y and x")
        zyx = [names.index(name) for name in "zyx"]
        units = [nanometres(axes[i].get("unit") or "nm") for i in zyx]
        for level in image["datasets"]:
            scale, shift = np.ones(len(axes)), np.zeros(len(axes))
            for part in (level, image):  # the image's own apply after each level's
                for move in part.get("coordinateTransformations") or []:
                    factor = np.array(move.get("scale", 1))
                    scale, shift = scale * factor, shift * factor + move.get("translation", 0)
            geometry = {"voxel_size": scale[zyx] * units, "offset": (shift / scale)[zyx]}
            found.append((level["path"], geometry | {"_ARRAY_DIMENSIONS": names}))
    return found


def group(like: Volume, count: int) -> dict[str, Any]:
    """The `zarr.json` of version 0.5, for `count` arrays that each halve y and x."""
    unit = {} if like.voxel_size == UNKNOWN_SIZE else {"unit": "nanometer"}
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
