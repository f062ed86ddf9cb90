"""The command line's steps as JSON, from which any worker builds the same volume."""

import importlib.util
import os
import re
import runpy
import sys
from collections.abc import Callable
from typing import Any

from tfpipe.chunks import steps
from tfpipe.chunks.inference import infer
from tfpipe.errors import UsageError
from tfpipe.imaging import stores
from tfpipe.imaging.reading import open_volume
from tfpipe.imaging.volume import Volume
from tfpipe.storage.identity import sha256_of_files


def write(
    source: str, voxel_size: Any, chain: list[list[Any]], options: dict[str, Any], key: str | None
) -> dict[str, Any]:
    """The recipe for these steps. Paths become absolute, since workers start elsewhere."""
    if any(name == "model" for name, _ in chain) != ("patch" in options) or (
        options and "patch" not in options
    ):
        raise UsageError("--model needs --patch, and the options for patches need --model.")

    if key and not any(name == "apply" for name, _ in chain):
        raise UsageError("--key names the version of the --apply functions, and there are none.")

    def placed(name: str, value: Any) -> Any:
        if name == "apply" and value[0].rpartition(":")[0].endswith(".py"):
            return [os.path.abspath(value[0]), *value[1:]]
        if name not in ("model", "mask"):
            return value
        return stores.location(value)

    return {
        "input": stores.location(source),
        "voxel_size": voxel_size,
        "steps": [[name, placed(name, value)] for name, value in chain],
        "infer": {name: placed(name, value) for name, value in options.items()},
        "key": key,
    }


def runs_code(recipe: dict[str, Any]) -> list[str]:
    """The names of the recipe's `--apply` functions."""
    return [value[0] for name, value in recipe["steps"] if name == "apply"]


def may_use_tensorflow(recipe: dict[str, Any]) -> bool:
    if runs_code(recipe) and importlib.util.find_spec("tensorflow"):
        return True
    models = [value for name, value in recipe["steps"] if name == "model"]
    if "like" in recipe["infer"]:
        models = recipe["infer"]["model"] or ["the run's own"]
    return not all(re.search(r"\.(pt2|onnx(:.*)?)$", path) for path in models)


def code_digests(recipe: dict[str, Any]) -> dict[str, str]:
    """A digest of each `--apply` function's file. Call it after `build`, which imports them."""
    digests = {}
    for name in runs_code(recipe):
        home = name.rpartition(":")[0]
        path = home if home.endswith(".py") else getattr(sys.modules[home], "__file__", None)
        digests[name] = sha256_of_files([path] if path else [])
    return digests


def build(recipe: dict[str, Any]) -> Volume:
    known: dict[str, Callable[[Volume, Any], Volume]] = {
        "box": lambda volume, text: steps.cutout(volume, _box(text)),
        "normalize": _normalize,
        "mask": steps.mask,
        "model": lambda volume, path: infer(volume, path, **recipe["infer"], prepared=True),
        "crop": steps.crop,
        "threshold": steps.threshold,
        "downsample": steps.downsample,
        "apply": lambda volume, words: _apply(volume, words, recipe.get("key")),
    }
    volume = open_volume(recipe["input"], voxel_size=recipe["voxel_size"])
    for name, value in recipe["steps"]:
        volume = known[name](volume, value)
    return volume


def _box(text: str) -> list[slice]:
    try:
        ends = [part.split(":") for part in text.split(",")]
        return [slice(int(a) if a else None, int(b) if b else None) for a, b in ends]
    except ValueError:
        raise UsageError(f"--box is Z0:Z1,Y0:Y1,X0:X1, not {text!r}.") from None


def _normalize(volume: Volume, bounds: list[float]) -> Volume:
    if len(bounds) not in (0, 2):
        raise UsageError("--normalize takes no number, or LOW and HIGH.")
    return steps.normalize(volume, *bounds)


def _apply(volume: Volume, words: list[str], key: str | None) -> Volume:
    home, _, name = words[0].rpartition(":")
    try:
        if home.endswith(".py"):
            names = runpy.run_path(home)
        else:
            names = vars(importlib.import_module(home))
        function = names[name]
        halo = list(map(int, words[1:])) or 0
    except (ImportError, KeyError, ValueError) as error:
        raise UsageError(
            f"--apply takes FILE.py:FUNCTION or MODULE:FUNCTION, and a halo ({error!r})."
        ) from error
    return steps.apply(volume, function, halo, key=key)
