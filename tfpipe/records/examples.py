"""`tf.train.Example` without TensorFlow, on protobuf's own parser.

An "opening" is the tags and lengths that precede a value on the wire. With those, a large value
is written and read without a copy.
"""

import functools
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

_KIND = descriptor_pb2.FieldDescriptorProto


def _classes(*names: str) -> list[Any]:
    """Builds the named message classes, which are wire-compatible with TensorFlow's."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def add(message: Any, name: str, kind: str, many: bool = False, **more: Any) -> None:
        more |= {"type_name": kind} if kind[0] == "." else {}
        message.field.add(
            name=name,
            number=len(message.field) + 1,
            type=getattr(_KIND, "TYPE_MESSAGE" if kind[0] == "." else f"TYPE_{kind.upper()}"),
            label=_KIND.LABEL_REPEATED if many else _KIND.LABEL_OPTIONAL,
            **more,
        )

    def add_map(name: str, kind: str) -> None:
        message = file.message_type.add(name=name)
        entry = message.nested_type.add(name="FeatureEntry", options={"map_entry": True})
        add(entry, "key", "string")
        add(entry, "value", kind)
        add(message, "feature", f".{name}.FeatureEntry", many=True)

    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for name in ("bytes", "float", "int64"):
        add(file.message_type.add(name=f"{name}s"), "value", name, many=True)
        add(feature, f"{name}_list", f".{name}s", oneof_index=0)
    add_map("Features", ".Feature")
    add(file.message_type.add(name="Example"), "features", ".Features")

    add(file.message_type.add(name="FeatureList"), "steps", ".Feature", many=True)
    add_map("FeatureLists", ".FeatureList")
    sequence = file.message_type.add(name="SequenceExample")
    add(sequence, "context", ".Features")
    add(sequence, "lists", ".FeatureLists")

    # `Entries` parses many concatenated examples in one call. It declares the feature map as a
    # single message, so protobuf merges all entries into one list of keys and one of values.
    joined = file.message_type.add(name="Joined")
    add(joined, "keys", "bytes", many=True)
    add(joined, "values", "bytes", many=True)
    add(file.message_type.add(name="JoinedFeatures"), "entries", ".Joined")
    add(file.message_type.add(name="Entries"), "features", ".JoinedFeatures")

    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


Example, FeatureMessage, Entries, _Sequence = _classes(
    "Example", "Feature", "Entries", "SequenceExample"
)


def features(record: bytes) -> dict[str, tuple[str, Any]]:
    """Each feature's type ("bytes", "float" or "int64") and values. Empty if it's no Example."""
    typed = {name: typed_values(feature) for name, feature in feature_messages(record).items()}
    return {name: values for name, values in typed.items() if values}


def feature_lists(record: bytes) -> dict[str, list[tuple[str, Any]]]:
    """The type and values of each step in each feature list of a `SequenceExample`."""
    try:
        lists = _Sequence.FromString(record).lists.feature
    except DecodeError:
        return {}
    return {
        name: [typed_values(step) or ("", ()) for step in feature_list.steps]
        for name, feature_list in lists.items()
    }


def feature_messages(record: bytes) -> Any:
    """By name. Empty if it's no Example."""
    try:
        return Example.FromString(record).features.feature
    except DecodeError:
        return {}


def typed_values(feature: Any) -> tuple[str, Any] | None:
    kind = feature.WhichOneof("kind")
    if not kind:
        return None
    return (kind.removesuffix("_list"), getattr(feature, kind).value)


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def opening(number: int, size: int) -> bytes:
    """What precedes `size` bytes in a message's field `number`."""
    return bytes([number << 3 | 2]) + varint(size)


@functools.lru_cache(256)
def value_opening(size: int, floats: bool = False) -> bytes:
    """What precedes the value in a `Feature` of one bytes value, or of packed floats."""
    value = opening(1, size)  # BytesList.value, or FloatList.value
    return opening(2 if floats else 1, len(value) + size) + value


@functools.lru_cache(256)
def entry_opening(name: str, size: int, floats: bool = False) -> bytes:
    """What precedes such a value in the entry `name` of a `Features` message."""
    key = name.encode()
    value = value_opening(size, floats)
    value = opening(1, len(key)) + key + opening(2, len(value) + size) + value
    return opening(1, len(value) + size) + value


def serialize_with_last(
    features: Mapping[str, Any], name: str, value: bytes, floats: bool = False
) -> bytes:
    """An ordinary `tf.train.Example` whose last feature is `value`.

    Args:
        features: The other features, each an `FeatureMessage`.
    """
    others = Example(features={"feature": features}).features.SerializeToString(deterministic=True)
    others += entry_opening(name, len(value), floats)
    return b"".join([opening(1, len(others) + len(value)), others, value])


@functools.lru_cache(4096)
def example_openings(size: int, removed: int) -> tuple[bytes, bytes]:
    """How an example of `size` bytes begins, and how it would without its last `removed` bytes."""
    body = next(size - n for n in range(2, 12) if len(opening(1, max(size - n, 0))) <= n)
    return opening(1, max(body, 0)), opening(1, max(body - removed, 0))
