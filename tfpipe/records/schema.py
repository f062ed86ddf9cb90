"""Which features a set of shards has: as its writer recorded them, or as a sample shows them."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfpipe.core.source import NESTING
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.records import examples, index
from tfpipe.records.features import Feature, Features
from tfpipe.records.store import RecordStore, some_records, sound_records
from tfpipe.storage import files, handles, serialization
from tfpipe.storage.files import File

VERSION = 1
SUFFIX = ".schema.json"
UNKNOWN = ""  # the encoding of an empty Python list, which fits any type
_SAMPLE = 256
_SAMPLE_BYTES = 2**26


def as_json(features: Features) -> dict[str, Any]:
    return {
        name: {
            "field": f.field.split(NESTING),
            "encoding": f.encoding,
            "shape": list(f.shape),
            "dtype": "text" if f.dtype == object else f.dtype.name,
            "varies": f.varies,
        }
        for name, f in features.items()
    }


def from_json(stored: Mapping[str, Any]) -> dict[str, Feature]:
    return {
        name: Feature(
            NESTING.join(f["field"]),
            f["encoding"],
            tuple(f["shape"]),
            np.dtype(object if f["dtype"] == "text" else f["dtype"]),
            f["varies"],
        )
        for name, f in stored.items()
    }


def save(shard: str, features: Features) -> None:
    """Writes the schema of the whole set that `shard` belongs to."""
    typed = {name: replace(f, encoding=f.encoding or "float") for name, f in features.items()}
    with files.creating(str(index.set_file(shard, SUFFIX))) as file:
        file.write(json.dumps({"version": VERSION, "features": as_json(typed)}, indent=2).encode())


def merged(known: Features, new: Features, where: str) -> Features:
    """The features that describe both `known` and `new`. Only the first axis may differ.

    Args:
        where: Names the origin of `new` in the `DataError` if they don't fit.
    """
    if not known or not new or known == new:
        return known or new
    if known.keys() != new.keys():
        name = min(known.keys() ^ new.keys())
        if name in new:
            fault = "has a field {!r} that earlier ones lack"
        else:
            fault = "lacks the field {!r}"
        raise DataError(f"{where} {fault.format(name)}. Give all examples the same fields.")
    return {name: _fitting_both(known[name], new[name], name, where) for name in known}


def _fitting_both(old: Feature, new: Feature, name: str, where: str) -> Feature:
    if old == new:
        return old
    if UNKNOWN in (old.encoding, new.encoding) and old.shape and new.shape:
        return replace(old if old.encoding else new, varies=True)
    if old.shape and new.shape:
        longest = max(old.shape[0], new.shape[0])
        both = {replace(f, shape=(longest, *f.shape[1:]), varies=True) for f in (old, new)}
        if len(both) == 1:
            return both.pop()
    was, now = (f"{'text' if f.dtype == object else f.dtype} {f.shape}" for f in (old, new))
    raise DataError(
        f"{where} has {now} in the field {name!r}, and earlier ones have {was}. Give a field one "
        "type. Its shape may differ only on the first axis."
    )


def of_shards(
    shard_files: list[File], store: RecordStore, picked: Sequence[str] | None
) -> Features:
    """The features in the shards' schema files. If there are none, those of a sample of records.

    `picked` are the names of those that are wanted, if not all are.
    """
    names = sorted(set(filter(None, (index.set_file(file.path, SUFFIX) for file in shard_files))))
    features: Features = {}
    for file in filter(None, files.stat_all(names)):
        stored = serialization.parse_json(handles.contents(file), file.name, VERSION)
        try:
            features = merged(features, from_json(stored["features"]), file.name)
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{file.name} is damaged ({error!r}). Copy it again.") from error
    if not features:
        return _inferred(store, picked)
    return {name: features[name] for name in _picked(features, picked)}


def _picked(names: Collection[str], picked: Sequence[str] | None) -> Sequence[str]:
    for name in picked or ():
        if name not in names:
            raise UsageError(
                f"fields names {name!r}, and the records have {', '.join(sorted(names))}."
            )
    return [name for name in names if picked is None or name in picked]


def sample_of(store: RecordStore) -> dict[int, bytes]:
    """Evenly spread records, by their numbers. Damage is reported when its turn comes."""
    count = max(2, min(_SAMPLE, _SAMPLE_BYTES // int(store.sizes.max())))
    numbers = np.unique(np.linspace(0, len(store) - 1, count).astype(np.int64))
    pairs = zip(numbers.tolist(), sound_records(store, numbers), strict=True)
    sample = {number: record for number, record in pairs if record is not None}
    return sample or {0: some_records(store, numbers[:1])[0]}  # which raises


def _inferred(store: RecordStore, picked: Sequence[str] | None) -> Features:
    sample = sample_of(store)
    lists = {name for record in sample.values() for name in examples.feature_lists(record)}
    messages = {number: examples.feature_messages(record) for number, record in sample.items()}
    names = sorted(lists.union(*messages.values()))
    features = {}
    problems = []
    for name in _picked(names, picked):
        if name in lists:
            problems.append(f"{name!r} is a feature list of a SequenceExample")
            continue
        kinds: dict[str, int] = {}  # each type, with a record that has it
        lengths = set()
        for number, of_record in messages.items():
            typed = examples.typed_values(of_record[name]) if name in of_record else ("no", ())
            kind, values = typed or (None, ())  # an empty list may have no type
            lengths.add(len(values))
            if kind:
                kinds.setdefault(kind, number)
        if len(kinds) != 1:
            seen = [
                f"has {kind} values in {store.locate(number)}" for kind, number in kinds.items()
            ]
            problems.append(f"{name!r} {', and '.join(seen[:2]) or 'has no values'}")
            continue
        features[name] = _of_lengths(name, next(iter(kinds)), lengths)
    if problems:
        raise DataError(
            "'auto' needs features of one type that every record has. Pick such with fields=, or "
            f"pass a feature spec or a function.{indented_lines(problems)}"
        )
    if not features:
        raise DataError(
            f"{store.locate(0)} is no tf.train.Example, so 'auto' finds no features. Pass a "
            "function, or None for the bytes."
        )
    return features


def _of_lengths(name: str, kind: str, lengths: set[int]) -> Feature:
    dtype = np.dtype({"bytes": object, "float": np.float32, "int64": np.int64}[kind])
    if len(lengths) > 1:
        return Feature(name, kind, (None,), dtype, varies=True)
    (length,) = lengths
    return Feature(name, kind, () if length == 1 else (length,), dtype)
