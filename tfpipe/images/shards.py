"""Images in TFRecords: ImageNet's layout and its like, and TFDS folders."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tfpipe.core.blocks import Arrays
from tfpipe.distributed.shared_work import divide_arrays
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError, as_data_error
from tfpipe.images.catalogue import Catalogue, ImageStore, ReadBytes, StoredLabels, Texts, Wanted
from tfpipe.records import examples
from tfpipe.records.files import list_shards
from tfpipe.records.index import Shard, open_shards
from tfpipe.records.store import OpenRecords, RecordStore, sound_records
from tfpipe.storage import PathLike, files, handles
from tfpipe.storage.cache import Cache
from tfpipe.storage.files import File
from tfpipe.storage.identity import digest
from tfpipe.tables import columns

TFDS_FEATURES = "features.json"

_IMAGES = ("image/encoded", "image", "jpeg", "jpg", "png")
_LABELS = ("image/class/label", "label", "class")
_CLASS_NAMES = ("image/class/synset", "image/class/text")
_FILE_NAMES = ("image/filename", "file_name", "filename", "name")
_APART = "\x1f"  # between a label and its class's name


@dataclass(frozen=True)
class Layout:
    """The names of the features that are used."""

    image: str
    label: str | None
    class_name: str | None
    file_name: str | None
    persons: tuple[str, ...]


class RecordImages(ImageStore):
    holds_labels = True

    def __init__(self, shards: Sequence[Shard], layout: Layout) -> None:
        self.records = RecordStore(shards)
        self.layout = layout
        self.identity = digest(
            [[shard.index.digest for shard in shards], layout.image, layout.label]
        )
        self.sources = [files.absolute(shard.name) for shard in shards]
        self.timings = self.records.timings

    def locate(self, number: int) -> str:
        return self.records.locate(number)

    @contextmanager
    def open(self) -> Iterator[ReadBytes]:
        def read(index: np.ndarray, epoch: int) -> list[bytes]:
            pairs = zip(opened.read(index, epoch), index.tolist(), strict=True)
            return [self._image(record, number) for record, number in pairs]

        with closing(OpenRecords(self.records)) as opened:
            yield read

    def _image(self, record: bytes, number: int) -> bytes:
        features = examples.feature_messages(record)
        if self.layout.label and not _text(features, self.layout.label):
            raise self._lacks(number, f"label {self.layout.label!r}")
        if (
            self.layout.image not in features
            or len(features[self.layout.image].bytes_list.value) != 1
        ):
            raise self._lacks(number, f"image {self.layout.image!r}")
        return features[self.layout.image].bytes_list.value[0]

    def _lacks(self, number: int, what: str) -> DataError:
        return DataError(f"{self.locate(number)} has no single {what}. Write that shard again.")

    def versions(self, parts: Sequence[range]) -> list[str]:
        def version(part: range) -> str:
            rows = slice(part.start, part.stop)
            frames = self.records.sizes[rows].tolist(), self.records.checksums[rows].tolist()
            return digest([frames, self.layout.image])

        return list(map(version, parts))


def _text(features: Any, name: str | None) -> str:
    """A feature's only value. Empty if it has none, or several."""
    typed = examples.typed_values(features[name]) if name and name in features else None
    if not typed or len(typed[1]) != 1:
        return ""
    (value,) = typed[1]
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _facts(record: bytes | None, layout: Layout) -> list[str]:
    """Its name, its label with the class's name, and its persons. Empty if it is damaged."""
    features = examples.feature_messages(record or b"")
    label = _text(features, layout.label)
    named = label and f"{label}{_APART}{_text(features, layout.class_name)}"
    return [_text(features, layout.file_name), named, *(_text(features, p) for p in layout.persons)]


def _facts_of_shard(layout: Layout, shard: Shard) -> Arrays:
    store = RecordStore([shard])
    facts = []
    damaged = []
    for record in sound_records(store, np.arange(len(store))):
        facts.append(_facts(record, layout))
        damaged.append(record is None)
    count = 2 + len(layout.persons)
    texts = {str(n): Texts.of(of_record[n] for of_record in facts).packed for n in range(count)}
    return texts | {"damaged": np.array(damaged, bool)}


def _all_facts(store: RecordImages, world: World, cache_dir: PathLike | None) -> list[list[str]]:
    """A list for each of `_facts`. The records are read for it once, by all ranks together."""
    layout = store.layout
    shards = [shard for shard in store.records.shards if len(shard)]
    key = [store.identity, astuple(layout)]
    entry = Cache.at(cache_dir).entry("image-labels-v1", key, store.sources)
    arrays = divide_arrays(entry, shards, partial(_facts_of_shard, layout), world, "Reading labels")
    facts = [Texts(arrays[str(n)]).tolist() for n in range(2 + len(layout.persons))]
    damaged = np.flatnonzero(arrays["damaged"])  # they may have been repaired since
    for number, record in zip(damaged, sound_records(store.records, damaged), strict=True):
        for column, text in zip(facts, _facts(record, layout), strict=True):
            column[number] = text
    return facts


def _catalogue(
    kind: str,
    shards: Sequence[Shard],
    layout: Layout,
    as_labels: Callable[[list[str], np.ndarray, Callable[[int], str]], StoredLabels | None],
    world: World,
    cache_dir: PathLike | None,
) -> Catalogue:
    store = RecordImages(shards, layout)
    names, texts, *persons = _all_facts(store, world, cache_dir)
    distinct, codes = columns.factorize(["", *texts])
    labels = None
    if layout.label:
        if len(distinct) == 1:
            raise DataError(
                f"No record has a single {layout.label!r}. Pass another label=, or False."
            )
        labels = as_labels(distinct[1:], codes[1:] - 1, store.locate)
    titles = (name or os.path.basename(store.locate(n)) for n, name in enumerate(names))
    of_persons = dict(zip(layout.persons, map(columns.from_texts, persons), strict=True))
    return Catalogue(kind, store, Texts.of(titles), labels, columns=lambda: of_persons)


def first_features(shards: Sequence[Shard]) -> dict[str, tuple[str, Any]]:
    """Those of the first record that is sound."""
    store = RecordStore(shards)
    if not len(store):
        raise DataError(f"There are no records in {shards[0].name}. Write the files again.")
    records = sound_records(store, np.arange(min(len(store), 16)))
    return next(filter(None, (examples.features(record or b"") for record in records)), {})


def _choose(option: str, given: Any, usual: Sequence[str], present: Sequence[str]) -> str | None:
    if isinstance(given, str) and given not in present:
        raise UsageError(f"{option}= names {given!r}, and the features are {', '.join(present)}.")
    if given is not None:
        return given or None
    return next((name for name in usual if name in present), None)


def in_records(
    shard_files: Sequence[File], wanted: Wanted, world: World, cache_dir: PathLike | None
) -> Catalogue:
    wanted.refuse("TFRecords", "root")
    shards = open_shards(shard_files, world, cache_dir)
    features = first_features(shards)
    present = sorted(features)
    image = _choose("image", wanted.image, _IMAGES, present)
    if image is None:
        raise UsageError(
            f"Name the images' feature with image=. {shard_files[0].name} has "
            f"{', '.join(present) or 'no tf.train.Example'}."
        )
    label = _choose("label", wanted.label, _LABELS, present)
    class_name = None
    if label == _LABELS[0]:
        class_name = next(
            (name for name in _CLASS_NAMES if any(features.get(name, ("", ()))[1])), None
        )
    layout = Layout(
        image,
        label,
        class_name,
        _choose("name", None, _FILE_NAMES, present),
        tuple(filter(columns.names_a_person, present)),
    )
    return _catalogue("TFRecords", shards, layout, _by_class_names, world, cache_dir)


def _by_class_names(
    texts: list[str], codes: np.ndarray, where: Callable[[int], str]
) -> StoredLabels:
    """Writers count from 0 or from 1, so the classes' names decide, if each has its own."""
    numbers, _, names = map(list, zip(*(text.partition(_APART) for text in texts), strict=True))
    if all(names) and len(set(names)) == len(set(numbers)) == len(texts):
        classes = sorted(names)
        places = {name: place for place, name in enumerate(classes)}
        return StoredLabels(classes, np.array([*map(places.get, names), -1])[codes], True, where)
    distinct, places_of_texts = columns.factorize(numbers)
    return StoredLabels(distinct, np.append(places_of_texts, -1)[codes], False, where)


def in_tfds(folder: str, wanted: Wanted, world: World, cache_dir: PathLike | None) -> Catalogue:
    wanted.refuse("a TFDS folder", "root")
    with as_data_error(f"The TFDS folder {folder}"):
        info = json.loads(_contents(folder, "dataset_info.json"))
        features = _tfds_features(json.loads(_contents(folder, TFDS_FEATURES)))
        split = _tfds_split(folder, info, wanted.split)
        counts = list(map(int, split["shardLengths"]))
        names = _tfds_shard_names(info, split)
        image = _tfds_feature("image", wanted.image, "Image", features, info)
        label = None
        if wanted.label is not False:
            label = _tfds_feature("label", wanted.label, "ClassLabel", features, info)
        if image is None:
            raise UsageError(f"{folder} has no image among its features {', '.join(features)}.")
        size = _tfds_size(features[image][1])
        classes = _tfds_classes(folder, label, features[label][1]) if label else []

    shards = open_shards(
        list_shards([os.path.join(folder, name) for name in names]), world, cache_dir
    )
    for shard, count in zip(shards, counts, strict=True):
        if len(shard) != count:
            raise DataError(
                f"{shard.name} has {len(shard):,} records, and dataset_info.json lists {count:,}. "
                "Copy it again."
            )

    def as_labels(
        texts: list[str], codes: np.ndarray, where: Callable[[int], str]
    ) -> StoredLabels | None:
        numbers = [int(text.removesuffix(_APART)) for text in texts]
        if numbers == [-1]:  # a test split whose labels are secret
            return None
        for code, number in enumerate(numbers):
            if not 0 <= number < len(classes):
                raise DataError(
                    f"{where(int((codes == code).argmax()))} has the label {number}, which is none "
                    f"of the {len(classes):,} classes. To read no labels, pass label=False."
                )
        return StoredLabels(classes, np.array([*numbers, -1])[codes], True, where)

    file_name = _choose("name", None, _FILE_NAMES, list(features))
    layout = Layout(image, label, None, file_name, tuple(filter(columns.names_a_person, features)))
    catalogue = _catalogue("a TFDS folder", shards, layout, as_labels, world, cache_dir)
    return replace(catalogue, size=size)


def _contents(folder: str, name: str) -> bytes:
    file = files.stat(os.path.join(folder, name))
    if file is None:
        raise DataError(f"{folder} has no {name}. Copy the whole folder.")
    return handles.contents(file)


def _tfds_features(about: dict[str, Any]) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each top-level feature's class and settings. TFDS has written three forms of this file."""
    content = about.get("featuresDict") or about["content"]
    features = {}
    for name, feature in content.get("features", content).items():
        kind = (feature.get("pythonClassName") or feature["type"]).rpartition(".")[2]
        settings = next((value for value in feature.values() if isinstance(value, dict)), {})
        features[name] = kind, settings
    return features


def _tfds_split(folder: str, info: dict[str, Any], given: str | None) -> dict[str, Any]:
    if info.get("fileFormat", "tfrecord") != "tfrecord":
        raise UsageError(
            f"{folder} holds {info['fileFormat']}. Prepare it with the format tfrecord."
        )
    splits = {split["name"]: split for split in info["splits"]}
    if given is None and len(splits) == 1:
        (given,) = splits
    if given not in splits:
        raise UsageError(f"Pass split= one of {', '.join(splits)}, which {folder} has.")
    return splits[given]


def _tfds_shard_names(info: dict[str, Any], split: dict[str, Any]) -> list[str]:
    template = split.get("filepathTemplate", "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}")
    total = len(split["shardLengths"])
    fixed = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
    names = []
    for number in range(total):
        own = {"SHARD_INDEX": f"{number:05}", "NUM_SHARDS": f"{total:05}"}
        own["SHARD_X_OF_Y"] = f"{number:05}-of-{total:05}"
        name = template
        for word, value in (fixed | own).items():
            name = name.replace(f"{{{word}}}", value)
        names.append(name)
    return names


def _tfds_feature(
    option: str, given: Any, kind: str, features: dict[str, Any], info: dict[str, Any]
) -> str | None:
    """The only feature of that class, or the one that the data set is supervised by."""
    names = [name for name, (its_kind, _) in features.items() if its_kind == kind]
    supervised = json.dumps(info.get("supervisedKeys"))
    if given is None and len(names) > 1:
        chosen = [name for name in names if json.dumps(name) in supervised]
    else:
        chosen = [name for name in names if given in (None, name)]
    if len(chosen) != 1 and (names or given):
        raise UsageError(
            f"Pass {option}= one of the {kind} features: {', '.join(names) or 'none'}."
        )
    return next(iter(chosen), None)


def _tfds_size(settings: dict[str, Any]) -> tuple[int, int] | None:
    shape = settings.get("shape") or ()
    sides = [
        int(side or -1)
        for side in (shape.get("dimensions", ()) if isinstance(shape, dict) else shape)
    ]
    if len(sides) < 2 or min(sides[:2]) < 1:
        return None
    return sides[0], sides[1]


def _tfds_classes(folder: str, label: str, settings: dict[str, Any]) -> list[Any]:
    """In TFDS's own order, which published weights have."""
    file = files.stat(os.path.join(folder, f"{label.replace('/', '-')}.labels.txt"))
    if file:
        return [
            name.strip() for name in handles.contents(file).decode().splitlines() if name.strip()
        ]
    return list(range(int(settings.get("numClasses") or settings["num_classes"])))
