"""The protobuf messages that TFRecord files hold, declared here so that TensorFlow is not needed.

Only the fields that we use are declared. Text is declared as bytes, since a file may have any.
"""

from functools import cache
from typing import Any

from expstore.errors import require

# Each field is its number, its type and its name. A type that ends in [] is a list.
_MESSAGES = {
    "Example": ("1 Features features",),
    "Features": ("1 NamedFeature[] feature",),
    "NamedFeature": ("1 bytes key", "2 Feature value"),
    "Feature": ("1 BytesList bytes_list", "2 FloatList float_list", "3 Int64List int64_list"),
    "BytesList": ("1 bytes[] value",),
    "FloatList": ("1 float[] value",),
    "Int64List": ("1 int64[] value",),
    "Event": ("1 double wall_time", "2 int64 step", "3 bytes file_version", "5 Summary summary"),
    "Summary": ("1 Value[] value",),
    "Value": (
        "1 bytes tag",
        "2 float simple_value",
        "4 bytes image",
        "5 Histogram histo",
        "6 bytes audio",
        "8 Tensor tensor",
        "9 Metadata metadata",
        # This field is ours. TensorBoard passes over it, as over any that it does not know.
        "29045 Metric metric",
    ),
    "Metadata": ("1 Plugin plugin_data",),
    "Plugin": ("1 bytes plugin_name",),
    "Histogram": (
        "1 double min",
        "2 double max",
        "3 double num",
        "4 double sum",
        "5 double sum_squares",
        "6 double[] bucket_limit",
        "7 double[] bucket",
    ),
    "Tensor": (
        "1 int32 dtype",
        "2 Shape tensor_shape",
        "4 bytes tensor_content",
        "5 float[] float_val",
        "6 double[] double_val",
        "7 int32[] int_val",
        "10 int64[] int64_val",
        "11 bool[] bool_val",
        "13 int32[] half_val",
        "16 uint32[] uint32_val",
        "17 uint64[] uint64_val",
    ),
    "Shape": ("2 Dimension[] dim",),
    "Dimension": ("1 int64 size",),
    # A row of our metrics, where an event cannot hold it as it is.
    "Metric": (
        "1 bytes group",
        "2 bytes name",
        "3 bool lacks_step",
        "4 double value",
        "5 DoubleList values",
    ),
    "DoubleList": ("1 double[] value",),
}


def message_class(name: str) -> Any:
    """The class of a message. Raises `MissingExtraError` if protobuf is not installed."""
    return _classes()[name]


@cache
def _classes() -> dict[str, Any]:
    descriptors = require("google.protobuf.descriptor_pb2", extra="convert")
    factory = require("google.protobuf.message_factory", extra="convert")
    file = descriptors.FileDescriptorProto(name="expstore.proto")
    for message, lines in _MESSAGES.items():
        fields = file.message_type.add(name=message).field
        for number, kind, name in map(str.split, lines):
            label = "LABEL_REPEATED" if kind.endswith("[]") else "LABEL_OPTIONAL"
            kind = kind.removesuffix("[]")
            if kind in _MESSAGES:
                typed = {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
            else:
                typed = {"type": f"TYPE_{kind.upper()}"}
            fields.add(name=name, number=int(number), label=label, **typed)
    # The classes get a pool of their own, so they cannot clash with TensorFlow's.
    return dict(factory.GetMessages([file]))
