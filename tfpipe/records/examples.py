"""`tf.train.Example` without TensorFlow, on protobuf's own parser."""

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


Example, Feature, Entries, _Sequence = _classes("Example", "Feature", "Entries", "SequenceExample")


def features(record: bytes) -> dict[str, tuple[str, Any]]:
    """Each feature's type ("bytes", "float" or "int64") and values. Empty if it's no Example."""
    return {name: values for name, own in _features(record).items() if (values := _values(own))}


def serialized_features(record: bytes) -> dict[str, bytes]:
    return {name: feature.SerializeToString() for name, feature in _features(record).items()}


def feature_lists(record: bytes) -> dict[str, list[tuple[str, Any]]]:
    """The type and values of each step in each feature list of a `SequenceExample`."""
    try:
        found = _Sequence.FromString(record).lists.feature
    except DecodeError:
        return {}
    return {name: [_values(step) or ("", ()) for step in own.steps] for name, own in found.items()}


def _features(record: bytes) -> Any:
    try:
        return Example.FromString(record).features.feature
    except DecodeError:
        return {}


def _values(feature: Any) -> tuple[str, Any] | None:
    kind = feature.WhichOneof("kind")
    return (kind.removesuffix("_list"), getattr(feature, kind).value) if kind else None
