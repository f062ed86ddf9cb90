"""`tf.train.Example` without TensorFlow, on protobuf's own parser."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError


def _example_class() -> Any:
    kind = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    nested = {"type": kind.TYPE_MESSAGE, "label": kind.LABEL_OPTIONAL}
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, name in enumerate(("bytes", "float", "int64"), 1):
        values = {"type": getattr(kind, f"TYPE_{name.upper()}"), "label": kind.LABEL_REPEATED}
        file.message_type.add(name=f"{name}s").field.add(name="value", number=1, **values)
        feature.field.add(
            name=f"{name}_list", number=number, type_name=f".{name}s", oneof_index=0, **nested
        )
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=kind.TYPE_STRING, label=kind.LABEL_OPTIONAL)
    entry.field.add(name="value", number=2, type_name=".Feature", **nested)
    many = nested | {"label": kind.LABEL_REPEATED}
    features.field.add(name="feature", number=1, type_name=".Features.FeatureEntry", **many)
    example = file.message_type.add(name="Example")
    example.field.add(name="features", number=1, type_name=".Features", **nested)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


Example = _example_class()


def features(record: bytes) -> dict[str, tuple[str, Any]]:
    """Each feature's type ("bytes", "float" or "int64") and values. Another message has none."""
    try:
        found = Example.FromString(record).features.feature
    except DecodeError:
        return {}
    kinds = {name: feature.WhichOneof("kind") for name, feature in found.items()}
    return {
        name: (kind.removesuffix("_list"), getattr(found[name], kind).value)
        for name, kind in kinds.items()
        if kind
    }
