"""Declares the parts of XLA's protocol buffers that describe a module and its memory.

jaxlib ships no Python classes for them. The numbers are those of XLA's `hlo.proto`,
`xla_data.proto` and `gpu_executable.proto`, and protobuf passes over all fields that are left out.
"""

import functools
from typing import Any

from google.protobuf import (  # type: ignore[import-untyped]
    descriptor_pb2,
    descriptor_pool,
    message_factory,
)

# Each field is its number and its type. A type in a list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "GpuExecutable": {"configured": (1, "Configured"), "assignment": (2, "Assignment")},
    "Configured": {"module": (1, "Module")},
    "Module": {
        "computations": (3, ["Computation"]),
        "entry_id": (6, "int64"),
        "schedule": (7, "Schedule"),
        "stacks": (17, "Stacks"),
    },
    "Computation": {
        "instructions": (2, ["Instruction"]),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
    },
    "Instruction": {
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "parameter_number": (9, "int64"),
        "tuple_index": (13, "int64"),
        "id": (35, "int64"),
        "operand_ids": (36, ["int64"]),
        "callee_ids": (38, ["int64"]),
    },
    "Shape": {"element_type": (2, "int32"), "dimensions": (3, ["int64"]), "parts": (4, ["Shape"])},
    "Metadata": {"op_name": (2, "string"), "frame_id": (15, "int32")},
    "Schedule": {"entries": (1, ["ScheduleEntry"])},
    "ScheduleEntry": {"computation_id": (1, "int64"), "sequence": (2, "Sequence")},
    "Sequence": {"instruction_ids": (1, ["int64"])},
    "Stacks": {
        "files": (1, ["string"]),
        "functions": (2, ["string"]),
        "places": (3, ["Place"]),
        "frames": (4, ["Frame"]),
    },
    "Place": {"file_id": (1, "int32"), "function_id": (2, "int32"), "line": (3, "int32")},
    "Frame": {"place_id": (1, "int32"), "parent_id": (2, "int32")},
    "Assignment": {
        "values": (1, ["Value"]),
        "allocations": (3, ["Allocation"]),
    },
    "Value": {"id": (1, "int64"), "defined_at": (3, "Position")},
    "Position": {"index": (3, ["int64"]), "instruction_id": (4, "int64")},
    "Allocation": {
        "size": (2, "int64"),
        "is_thread_local": (3, "bool"),
        "is_parameter": (5, "bool"),
        "parameter_number": (6, "int64"),
        "is_result": (7, "bool"),
        "memory_space": (8, "int64"),
        "slices": (9, ["Slice"]),
        "is_constant": (12, "bool"),
    },
    "Slice": {"value_id": (1, "int64"), "offset": (2, "int64"), "size": (3, "int64")},
}

# XLA's `PrimitiveType`, in the order of its numbers and under NumPy's names.
_DTYPES = """unknown bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64
    tuple opaque complex64 bfloat16 token complex128 float8_e5m2 float8_e4m3fn int4 uint4
    float8_e4m3b11fnuz float8_e5m2fnuz float8_e4m3fnuz int2 uint2 float8_e4m3 float8_e3m4 int1 uint1
    float4_e2m1fn float8_e8m0fnu buffer float6_e3m2fn float6_e2m3fn""".split()  # noqa: SIM905


def parse(message: str, data: bytes) -> Any:
    """Decodes `data` as the message of this name."""
    described = _pool().FindMessageTypeByName(message)
    return message_factory.GetMessageClass(described).FromString(data)


def dtype_of(shape: Any) -> str:
    """Returns the name of a `Shape`'s element type."""
    return _DTYPES[shape.element_type if shape.element_type < len(_DTYPES) else 0]


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    """Builds the messages in a pool of their own, where they clash with no other library's."""
    fields = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="jaxckpt_buffers.proto", syntax="proto3")
    for name, members in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for member, (number, kind) in members.items():
            field = message.field.add(name=member, number=number, label=fields.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, kind = fields.LABEL_REPEATED, kind[0]
            if kind in _MESSAGES:
                field.type, field.type_name = fields.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(fields, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
