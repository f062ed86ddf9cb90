"""Other libraries' loaders for ImageNet's training recipe. This must not import TensorFlow."""

import functools
import itertools
from pathlib import Path
from typing import Any

from tfpipe.errors import import_extra
from tfpipe.timing import rates

SIDE = 224
BATCH = 64
WARM_UP = 8  # batches


@functools.cache
def _recipe() -> Any:
    """On Pillow's images, and to uint8, which leaves the conversion to the GPU."""
    torch = import_extra("torch", "bench")
    torch.set_num_threads(1)  # idle threads would spin
    if torch.__version__.endswith("+cpu"):  # torchvision's wheel then lacks these, and fails
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    steps = import_extra("torchvision.transforms", "bench")
    return steps.Compose(
        [steps.RandomResizedCrop(SIDE), steps.RandomHorizontalFlip(), steps.PILToTensor()]
    )


def _rates(data: Any, seconds: float, workers: int, **options: Any) -> tuple[float, float]:
    if workers:
        options |= {"persistent_workers": True, "multiprocessing_context": "fork"}
    loader = import_extra("torch.utils.data", "bench").DataLoader(
        data, num_workers=workers, **options
    )
    return rates((step for _ in itertools.count() for step in loader), BATCH, seconds, WARM_UP)


def image_folder(folder: Path, seconds: float, workers: int) -> tuple[float, float]:
    recipe = _recipe()
    data = import_extra("torchvision.datasets", "bench").ImageFolder(folder, recipe)
    return _rates(data, seconds, workers, batch_size=BATCH, shuffle=True, drop_last=True)


def web_dataset(tars: list[str], seconds: float, workers: int) -> tuple[float, float]:
    """It shuffles the tars, and the encoded samples in a buffer."""
    recipe = _recipe()
    data = import_extra("webdataset", "bench").WebDataset(tars, resampled=True, shardshuffle=False)
    data = data.shuffle(1000).decode("pil").to_tuple("jpg", "cls").map_tuple(recipe, None)
    return _rates(data.batched(BATCH, partial=False), seconds, workers, batch_size=None)


def dali(
    shards: list[str], indexes: list[str], seconds: float, threads: int
) -> tuple[float, float]:
    """NVIDIA DALI on the CPU. It decodes only the crop, and antialiases."""
    from nvidia.dali import fn, pipeline_def, tfrecord

    def graph() -> tuple[Any, Any]:
        features = {
            "image/encoded": tfrecord.FixedLenFeature([], tfrecord.string, ""),
            "image/class/label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
        }
        fields: Any = fn.readers.tfrecord(
            path=shards, index_path=indexes, features=features, random_shuffle=True
        )
        image = fn.decoders.image_random_crop(fields["image/encoded"], random_area=[0.08, 1.0])
        image = fn.resize(image, size=[SIDE, SIDE])
        return fn.flip(image, horizontal=fn.random.coin_flip()), fields["image/class/label"]

    pipeline = pipeline_def(graph, batch_size=BATCH, num_threads=threads, device_id=None)()
    return rates((pipeline.run() for _ in itertools.count()), BATCH, seconds, WARM_UP)
