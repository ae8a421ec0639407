"""Reading `tf2xla.Config`, the text file in which tfcompile lists feeds, fetches and variables."""

from __future__ import annotations

import functools
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from ...errors import ArgumentTypeError, StorageError, UsageError
from .._graph import Graph
from .._ir import Node, walk
from .._symbolic import solve_sizes
from ._cut import End, cut, find_end

MOST_BYTES = 16 << 20

# TensorFlow's DataType, in the order of its numbers, with the dtypes that JAX has for them.
_TYPES = {
    **{"INVALID": None, "FLOAT": "float32", "DOUBLE": "float64", "INT32": "int32"},
    **{"UINT8": "uint8", "INT16": "int16", "INT8": "int8", "STRING": None},
    **{"COMPLEX64": "complex64", "INT64": "int64", "BOOL": "bool", "QINT8": None, "QUINT8": None},
    **{"QINT32": None, "BFLOAT16": "bfloat16", "QINT16": None, "QUINT16": None},
    **{"UINT16": "uint16", "COMPLEX128": "complex128", "HALF": "float16", "RESOURCE": None},
    **{"VARIANT": None, "UINT32": "uint32", "UINT64": "uint64", "FLOAT8_E5M2": "float8_e5m2"},
    **{"FLOAT8_E4M3FN": "float8_e4m3fn", "FLOAT8_E4M3FNUZ": "float8_e4m3fnuz"},
    **{"FLOAT8_E4M3B11FNUZ": "float8_e4m3b11fnuz", "FLOAT8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{"INT4": "int4", "UINT4": "uint4", "INT2": "int2", "UINT2": "uint2"},
}
# Each message's fields. A star marks one that repeats.
_MESSAGES = {
    "Dim": "int64 size, string name",
    "Shape": "Dim* dim, bool unknown_rank",
    "TensorId": "string node_name, int64 output_index",
    "Feed": "TensorId id, Shape shape, string name, DataType type",
    "Fetch": "TensorId id, string name, Shape shape, DataType type",
    "Variable": "string node_name, string name, Shape shape, DataType type, bool readonly",
    "ConversionOptions": "bool custom_fake_quant_op_calls",
    "Config": "Feed* feed, Fetch* fetch, Variable* variable, ConversionOptions conversion_options",
}


def subgraph_from(graph: Graph, path: str | os.PathLike[str]) -> Graph:
    """The subgraph that a config describes. It takes the feeds, and then the variables."""
    config, source = _read(path), f"{path}: "
    feeds, variables, fetches = (
        _ends(graph, getattr(config, kind), kind, source) for kind in ("feed", "variable", "fetch")
    )
    entries = [*config.feed, *config.variable, *config.fetch]
    ends = [*feeds, *variables, *fetches]
    # A feed without a shape is a scalar, while a fetch without one may have any.
    shaped = [
        (end, [dim.size for dim in entry.shape.dim])
        for position, (end, entry) in enumerate(zip(ends, entries))
        if (position < len(ends) - len(fetches) or entry.HasField("shape"))
        and not entry.shape.unknown_rank
    ]
    for end, shape in shaped:
        if any(size < 0 for size in shape):
            raise UsageError(f"{end.label}: every size must be given, but the shape is {shape}.")
    tensors, labels = [end.tensor for end, _ in shaped], [end.label for end, _ in shaped]
    solve_sizes(tensors, [shape for _, shape in shaped], labels)
    subgraph = cut(graph, [*feeds, *variables], fetches, source)
    for end, entry, tensor in zip(variables, config.variable, subgraph.inputs[len(feeds) :]):
        if entry.readonly and tensor.is_ref and any(map(_writes, subgraph.readers.get(tensor, ()))):
            raise UsageError(f"{end.label} is `readonly`, but the graph writes to it.")
    return subgraph


def _writes(node: Node) -> bool:
    inside = (child for body in node.bodies for child in walk(body))
    return any(part.op in ("swap", "addupdate") for part in (node, *inside))


def _ends(graph: Graph, entries: Sequence[Any], kind: str, source: str) -> list[End]:
    ends, names = [], dict[str, int]()
    for number, entry in enumerate(entries, 1):
        node = entry.node_name if kind == "variable" else entry.id.node_name
        slot = 0 if kind == "variable" else entry.id.output_index
        label = f"{source}{kind} {number} ({node[:200]}{f':{slot}' * bool(slot)})"
        if not node or slot < 0:
            raise UsageError(f"{label} needs a `node_name`, and no negative `output_index`.")
        if entry.name and names.setdefault(entry.name, number) != number:
            raise UsageError(
                f"{label} has a duplicate name: {kind} {names[entry.name]} is {entry.name!r} too."
            )
        ends.append(end := find_end(graph, f"{node}:{slot}", label))
        if entry.type:
            declared, dtype = list(_TYPES.items())[entry.type]
            if dtype != str(end.tensor.dtype):
                raise UsageError(
                    f"{label} has type DT_{declared}, but the dtype is {end.tensor.dtype}."
                )
    return ends


def _read(path: str | os.PathLike[str]) -> Any:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"`config` is the path of a file, not {type(path).__name__}.")
    try:
        with pathlib.Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise UsageError(
                f"{path} is over {MOST_BYTES >> 20} MB, which is too large for a config."
            )
        return text_format.Parse(text, _config_type()())
    except OSError as error:
        raise StorageError(f"The config {path!s:.200} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save the config as UTF-8.") from None
    except text_format.ParseError as error:
        raise UsageError(f"{path} is not a tf2xla.Config in text format: {error!s:.300}") from None


@functools.cache
def _config_type() -> Any:
    # In proto2, the parser refuses a number that is no DataType.
    file = descriptor_pb2.FileDescriptorProto(name="tf2xla.proto", package="tf2xla")
    enum = file.enum_type.add(name="DataType")
    for number, name in enumerate(_TYPES):
        enum.value.add(name=f"DT_{name}", number=number)
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declaration in enumerate(fields.split(", "), 1):
            kind, field_name = declaration.split()
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind.islower():
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            else:
                field.type_name = f".tf2xla.{kind.rstrip('*')}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("tf2xla.Config"))
