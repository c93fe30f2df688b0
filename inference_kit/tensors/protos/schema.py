"""Builds message classes from field lists, in a private descriptor pool.

Generated modules are tied to a protobuf version, and would conflict with TensorFlow's own.
"""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def build_message_classes(messages: Mapping[str, Sequence[str]]) -> SimpleNamespace:
    """Each field has the form `NUMBER [repeated|map] TYPE NAME`; maps have string keys.

    The syntax is proto2, so `HasField` works on scalars too.
    """
    file = descriptor_pb2.FileDescriptorProto(name="kit.proto", package="kit")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for line in fields:
            number, *label, type_name, field = line.split()
            if label == ["map"]:
                entry = message.nested_type.add(name=field.title().replace("_", "") + "Entry")
                entry.options.map_entry = True
                _add_field(entry, 1, "string", "key", repeated=False)
                _add_field(entry, 2, type_name, "value", repeated=False)
                type_name = f"{name}.{entry.name}"
            _add_field(message, int(number), type_name, field, repeated=bool(label))
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return SimpleNamespace(
        **{
            name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"kit.{name}"))
            for name in messages
        }
    )


def _add_field(message: Any, number: int, type_name: str, name: str, repeated: bool) -> None:
    label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=number, label=label)
    if type_name[0].isupper():
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".kit.{type_name}"
    else:
        field.type = getattr(_Field, f"TYPE_{type_name.upper()}")
