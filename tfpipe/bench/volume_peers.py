"""The loaders that people use for slices of scans. This module must not import TensorFlow."""

import functools
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.errors import import_extra

SHUFFLED, IN_ORDER = "DataLoader, shuffled", "DataLoader, in patient order"
ONE_EACH = "DataLoader, one worker per patient"
DISK, RAM = "MONAI `PersistentDataset` (disk)", "MONAI `CacheDataset` (RAM)"
MAPS = "DataLoader over slice-major memory maps"
NAMES = (SHUFFLED, IN_ORDER, ONE_EACH, DISK, RAM, MAPS)

_built: dict[str, Any] = {}


def rate(
    name: str, patients: dict[str, Any], slices: range, work: Path, workers: int, batch: int
) -> float:
    """Slices a second. Building caches and starting workers isn't counted."""
    torch_data = import_extra("torch.utils.data", "bench")
    files = [(str(p["image"]), str(p["mask"])) for p in patients.values()]
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    if workers:
        options["multiprocessing_context"] = "fork"  # type: ignore[assignment]
    if name in (DISK, RAM):
        monai_data = import_extra("monai.data", "bench")
        if name not in _built:
            _built[name] = _monai(name, files, slices, work)
        loader = monai_data.DataLoader(_built[name], batch_size=batch, **options)
    elif name == MAPS:
        if name not in _built:
            _built[name] = _Maps(files, slices, work)
        loader = torch_data.DataLoader(_built[name], batch, shuffle=True, **options)
    elif name == ONE_EACH:
        loader = torch_data.DataLoader(_one_each(files, slices), batch_size=batch, **options)
    else:
        # A shuffled epoch would take minutes, so it is measured on a few slices of each patient.
        items = _Slices(files, slices[:2] if name == SHUFFLED else slices)
        size = 4 if name == SHUFFLED else batch
        loader = torch_data.DataLoader(items, size, shuffle=name == SHUFFLED, **options)
    if name in (DISK, RAM, MAPS):
        for _ in loader:
            pass
    epochs, start = 10 if name == MAPS else 1, time.perf_counter()
    count = sum(len(batch["image"]) for _ in range(epochs) for batch in loader)
    return count / (time.perf_counter() - start)


@functools.lru_cache(1)
def _load(image: str, mask: str) -> tuple[np.ndarray, np.ndarray]:
    import nibabel

    loaded: list[Any] = [nibabel.load(image), nibabel.load(mask)]
    return np.asarray(loaded[0].dataobj, np.float32), np.asarray(loaded[1].dataobj)


def _item(files: tuple[str, str], number: int) -> dict[str, np.ndarray]:
    image, mask = _load(*files)
    return {"image": image[None, :, :, number].copy(), "mask": mask[None, :, :, number].copy()}


class _Slices:
    """Remembers the last patient, as such datasets usually do."""

    def __init__(self, files: list[tuple[str, str]], slices: range) -> None:
        self.items = list(itertools.product(files, slices))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return _item(*self.items[index])


class _Maps:
    """Each scan was saved once as a `.npy` file, slice by slice. Masks stay bytes."""

    def __init__(self, files: list[tuple[str, str]], slices: range, work: Path) -> None:
        self.items = list(itertools.product(range(len(files)), slices))
        self.maps = []
        for number, pair in enumerate(files):
            paths = {key: work / f"{key}-{number}.npy" for key in ("image", "mask")}
            for path, voxels, dtype in zip(paths.values(), _load(*pair), ("f4", "u1"), strict=True):
                np.save(path, np.ascontiguousarray(np.moveaxis(voxels, 2, 0), dtype))
            # Copy-on-write, so that PyTorch takes a slice without a copy of its own.
            self.maps.append({key: np.asarray(np.load(path, "c")) for key, path in paths.items()})

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        patient, number = self.items[index]
        return {key: stack[None, number] for key, stack in self.maps[patient].items()}


def _one_each(files: list[tuple[str, str]], slices: range) -> Any:
    from torch.utils.data import IterableDataset, get_worker_info

    class Patients(IterableDataset):
        def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
            worker: Any = get_worker_info()
            for pair in files[worker.id :: worker.num_workers]:
                yield from (_item(pair, number) for number in np.random.permutation(slices))

    return Patients()


def _monai(name: str, files: list[tuple[str, str]], slices: range, work: Path) -> Any:
    """MONAI's recipe for 2D from 3D: cached volumes under a `GridPatchDataset` and a buffer."""
    from monai import data, transforms

    keys = ["image", "mask"]
    slab = [slice(None), slice(None), slice(slices.start, slices.stop)]
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.SpatialCropd(keys, roi_slices=slab),  # deterministic, so only the slab is cached
    ]
    items = [dict(zip(keys, pair, strict=True)) for pair in files]
    volumes: Any
    if name == RAM:
        volumes = data.CacheDataset(
            items, transforms.Compose(steps), progress=False, copy_cache=False
        )
    else:
        volumes = data.PersistentDataset(items, transforms.Compose(steps), work / "monai")
    patches = data.GridPatchDataset(
        volumes,
        data.PatchIterd(keys, patch_size=(None, None, 1)),
        transforms.SqueezeDimd(keys, dim=-1),
        with_coordinates=False,
    )
    return data.ShuffleBuffer(patches, buffer_size=64)
