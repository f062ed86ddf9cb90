"""Feature specs that are parsed without TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.core.blocks import Block
from tfpipe.core.source import Field, check_reserved_names
from tfpipe.errors import UsageError
from tfpipe.records import features
from tfpipe.records.features import Feature, Features, RawFeature
from tfpipe.records.image_feature import ImageFeature, image_column

Spec = Mapping[str, Any]

_ENCODINGS = {"O": "bytes", "f": "float", "i": "int64", "u": "int64", "b": "int64"}


def check_names(spec: Spec) -> Spec:
    fields = [getattr(feature, "field", None) or name for name, feature in spec.items()]
    check_reserved_names(dict.fromkeys(fields), "a parse function, in place of the feature spec")
    return spec


def is_for_numpy(spec: object) -> bool:
    """Whether it has an entry that TensorFlow can't parse. Then it parses none of the others."""
    if not isinstance(spec, Mapping):
        return False
    return any(isinstance(entry, Field | ImageFeature) for entry in spec.values())


@dataclass(frozen=True)
class NumpySpec:
    """The `stored` features, and those of them that are `images`, by their names in a record."""

    stored: Features
    images: Mapping[str, ImageFeature]

    @classmethod
    def of(cls, spec: Spec) -> "NumpySpec":
        stored = {name: as_feature(name, entry) for name, entry in spec.items()}
        images = {name: entry for name, entry in spec.items() if isinstance(entry, ImageFeature)}
        return cls(stored, images)

    @property
    def fields(self) -> dict[str, Field]:
        decoded = {self.stored[name].field: image.as_field() for name, image in self.images.items()}
        return features.fields_of(self.stored) | decoded

    def parse(
        self,
        records: Sequence[bytes],
        locate: Callable[[int], str],
        sizes: np.ndarray,
        lazily: bool = False,
        forbid_others: bool = False,
    ) -> Block:
        """The arguments are those of `features.parse` and `image_column`."""
        block = features.parse(records, self.stored, locate, sizes, forbid_others)
        for name, image in self.images.items():
            field = self.stored[name].field
            block[field] = image_column(block[field], image.as_field(), locate, sizes, lazily)
        return block


def as_feature(name: str, entry: Any) -> Feature:
    if isinstance(entry, Feature):
        return entry
    if isinstance(entry, ImageFeature):
        return Feature(entry.field or name, "bytes", (), np.dtype(object))
    if isinstance(entry, RawFeature):
        return Feature(entry.field or name, "raw", (*entry.shape,), entry.numpy_dtype)
    if isinstance(entry, Field):
        return _listed(name, entry.shape, entry.dtype, None)
    kind = type(entry).__name__
    if kind not in ("FixedLenFeature", "VarLenFeature", "FixedLenSequenceFeature"):
        raise UsageError(
            f"Beside an ImageFeature or a Field, {name!r} can't be a {kind}. Make it a Field, such "
            "as Field((None,), 'int64') for a list of any length."
        )
    dtype = np.dtype(entry.dtype.as_numpy_dtype)
    if kind == "FixedLenFeature":
        return _listed(name, tuple(entry.shape), dtype, entry.default_value)
    if getattr(entry, "default_value", None):
        raise UsageError(f"Beside an ImageFeature or a Field, {name!r} is padded with zeros only.")
    return _listed(name, (None, *getattr(entry, "shape", ())), dtype, None)


def _listed(name: str, shape: tuple[Any, ...], dtype: np.dtype, default: Any) -> Feature:
    if None in shape[1:] or dtype.kind not in _ENCODINGS:
        raise UsageError(
            f"{name!r} must be numbers or text, and only its first axis may vary; not {dtype} "
            f"{shape}."
        )
    varies = shape[:1] == (None,)
    if varies:
        default = np.empty((0, *shape[1:]), dtype)
    elif default is not None:
        values = [
            v.encode() if isinstance(v, str) else v for v in np.ravel(np.array(default, object))
        ]
        default = np.array(values, dtype).reshape(shape)
    return Feature(name, _ENCODINGS[dtype.kind], shape, dtype, varies, default)
