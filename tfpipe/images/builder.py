"""`from_images`: encoded images, read in place and fully shuffled."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.arguments import check_choice, check_int
from tfpipe.core.blocks import Block
from tfpipe.core.damage import skip_log_for
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import Rows
from tfpipe.core.source import Field, ThreadedSource
from tfpipe.distributed.world import World, current_world, own_cores
from tfpipe.errors import UsageError
from tfpipe.images.catalogue import Catalogue, Wanted
from tfpipe.images.finding import find_images
from tfpipe.images.shrinking import ShrunkImages
from tfpipe.plan.order import FOREVER, RunPlan
from tfpipe.records.image_feature import BLOCK_IMAGES, image_column
from tfpipe.storage import PathLike, files
from tfpipe.storage.identity import digest
from tfpipe.tables import columns
from tfpipe.tables.classes import checked_classes


def from_images(
    path: Any,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    on_error: str = "raise",
    channels: int = 3,
    classes: Sequence[Any] | None = None,
    split: str | None = None,
    image: str | None = None,
    label: str | bool | None = None,
    root: PathLike | None = None,
    shrink: int | None = None,
    run_length: int = 1,
    cache_dir: PathLike | None = None,
) -> Pipeline:
    """Returns a pipeline over encoded images, such as JPEGs, which it reads where they are.

    `path` is a folder with a folder for each class; a table of paths and labels; a TFDS folder; or
    WebDataset tars or TFRecord files, as their folder, a pattern or a list. The last three may be
    in a bucket.

    A batch has `image`, uint8 `(rows, height, width, channels)`, and `label` if there are labels.
    Images of several sizes need a `transform` that gives them one. The `columns` are `name`,
    `label`, and a table's others. `global_batch_size`, `seed`, `shuffle`, `remainder`, `world` and
    `on_error` are as for every builder.

    - `channels`: 3 for RGB, or 1 for grey.
    - `classes`: The classes in the order of their numbers, such as another pipeline's. By default,
      names are sorted, whole numbers stay as they are, and a TFDS folder keeps its own order.
    - `split`: The part of a TFDS folder; or the inner folder, the shards or the table's rows of
      that name.
    - `image`, `label`: A table's column, a record's feature, or a suffix in the tars. For tars,
      `label` may be a key of each sample's JSON. `label=False` reads no labels.
    - `root`: The folder that a table's paths start at. The default is the table's own.
    - `shrink`: Reads a copy whose shorter side is at most that. It is made once, in the cache.
    - `run_length`: As in `from_records`.
    - `cache_dir`: The folder for listings, indexes and copies, in place of the user's cache.

    It raises `UsageError` for wrong arguments, and where one is needed to tell what is meant. It
    raises `DataError` for missing files and bad labels. A damaged image raises it when it is read.
    """
    skip_log = skip_log_for(on_error)
    check_choice("channels", channels, (1, 3))
    check_int("run_length", run_length)
    RunPlan(FOREVER, global_batch_size, seed, shuffle, remainder)  # to fail before any listing
    if shrink is not None:
        check_int("shrink", shrink)
    classes = checked_classes(classes)
    for option, value in (("split", split), ("image", image), ("label", label or None)):
        if not isinstance(value, str | None):
            raise UsageError(f"{option} is a name, not {value!r:.100}.")
    world = world or current_world()
    folder = None if root is None else files.absolute(root)
    wanted = Wanted(split, image, label, folder, has_classes=classes is not None)

    catalogue = find_images(path, wanted, world, cache_dir)
    count = len(catalogue.names)
    plan = RunPlan(count, global_batch_size, seed, shuffle, remainder, run_length)
    source = ImageSource(catalogue, channels, classes, max(2, own_cores(world)))
    if shrink is not None:
        source.read_smaller(int(shrink), world, cache_dir)
    rows = max(1, global_batch_size // world.size)
    source.rows_per_read = plan.steps_in_whole_runs(BLOCK_IMAGES // rows) * rows
    untried = {"shrink": shrink is None, "run_length": run_length < 16 and shrink is not None}
    source.untried = [remedy for remedy, applies in untried.items() if applies]
    return Pipeline(plan, world, source, skip_log=skip_log)


class ImageSource(ThreadedSource):
    """Reads the bytes, and leaves the decoding to a transform if one follows."""

    unit = "images"

    def __init__(
        self, catalogue: Catalogue, channels: int, classes: Sequence[Any] | None, workers: int
    ) -> None:
        self.catalogue = catalogue
        self.workers = workers
        self.store = catalogue.store
        self.shrink: int | None = None
        self.read_timings = [self.store.timings]
        self.fields = {"image": Field((*(catalogue.size or (None, None)), channels), np.uint8)}
        self.labels = None
        if catalogue.labels:
            self.labels, self.classes = catalogue.labels.encoded(classes)
            self.fields["label"] = Field((), self.labels.dtype)
        elif classes is not None:
            self.classes = tuple(classes)
        self.identity = digest([catalogue.store.identity, self._labels_identity()])

    def _labels_identity(self) -> object:
        # Those of records are part of the store's, and unknown while a record is damaged.
        if self.labels is None or self.catalogue.store.holds_labels:
            return list(map(str, self.classes or ()))
        return hashlib.sha256(self.labels.data).hexdigest()

    def read_smaller(self, side: int, world: World, cache_dir: PathLike | None) -> None:
        self.shrink = side
        self.store = ShrunkImages(self.store, side, world, cache_dir, len(self))
        self.read_timings = [self.store.timings]
        *size, channels = self.fields["image"].shape
        if min(known or 0 for known in size) > side:
            self.fields = {**self.fields, "image": Field((None, None, channels), np.uint8)}

    def __len__(self) -> int:
        return len(self.catalogue.names)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        known = {"name": columns.from_texts(self.catalogue.names.tolist())}
        if self.labels is not None:
            known["label"] = self.labels
        return columns.named([*known.items(), *self.catalogue.columns().items()])

    def facts(self) -> dict[str, object]:
        return {"shrink": self.shrink}

    def locate(self, number: int) -> str:
        return self.store.locate(number)

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], Block]]:
        def read_block(rows: Rows) -> Block:
            def locate(row: int) -> str:
                return self.locate(int(rows.index[row]))

            encoded = read(rows.index, rows.epoch)
            images = image_column(encoded, self.fields["image"], locate, rows.sizes, rows.unstacked)
            if self.labels is None:
                return {"image": images}
            return {"image": images, "label": self.labels[rows.index]}

        with self.store.open() as read:
            yield read_block
