"""TensorFlow's types and shapes, and the message `TensorProto`, in which graphs and V1 checkpoints keep values."""

import math
from functools import partial
from typing import Any

from ckport import Damaged, Data, Opaque, Tensor, check_limit, dtypes

from ...tensors import repeated_data
from ..common.arrays import nested
from ..common.protobuf import Message, widened

STRING = 7
#: TensorFlow's number for each dtype.
TYPE_NUMBERS = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "complex64": 8, "int64": 9, "bool": 10,
    "bfloat16": 14, "uint16": 17, "complex128": 18, "float16": 19, "uint32": 22, "uint64": 23, "float8_e5m2": 24,
    "float8_e4m3fn": 25, "float8_e4m3fnuz": 26, "float8_e4m3b11fnuz": 27, "float8_e5m2fnuz": 28, "int4": 29,
    "uint4": 30, "int2": 31, "uint2": 32,
}  # fmt: skip
_QUANTIZED = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}  # as the integers that are stored
DTYPES = {number: dtype for dtype, number in TYPE_NUMBERS.items()} | _QUANTIZED
NOT_DATA = {20: "a TensorFlow resource", 21: "a TensorFlow variant"}

# The fields of a TensorProto. Its values are either all in `_CONTENT`, or in the field for their dtype.
_TYPE, _SHAPE, _CONTENT, _NARROW_INTEGERS, _STRINGS = 1, 2, 4, 7, 8
RAW_FIELDS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
RAW_FIELDS |= {dtype: 18 for dtype in TYPE_NUMBERS if dtype.startswith("float8")}
_VARINT_FIELDS = {"int64": 10, "bool": 11, "float16": 13, "bfloat16": 13, "uint32": 16, "uint64": 17}

Shape = tuple[int, ...]


def read_shape(shape: Message) -> Shape:
    sizes = tuple(axis.number(1) for axis in shape.messages(2))
    if len(sizes) > 64:
        raise Damaged(f"a tensor has {len(sizes)} axes")
    return sizes


def stored_values(proto: Message, dtype: str) -> Data:
    """What the field for a dtype holds: the elements themselves if it is among `RAW_FIELDS`, and otherwise varints."""
    if dtype in RAW_FIELDS:
        return Data.join(proto.parts(RAW_FIELDS[dtype]))
    return proto.varints(_VARINT_FIELDS.get(dtype, _NARROW_INTEGERS))


def read_constant(proto: Message, name: str) -> Any:
    """A constant may list fewer values than its shape has. The last one then repeats, and with none it is zeros."""
    kind, shape = proto.number(_TYPE), read_shape(proto.message(_SHAPE))
    count = math.prod(shape)
    if kind == STRING:
        return nested(_strings(proto, count, name), shape)
    if kind not in DTYPES:
        return Opaque(NOT_DATA.get(kind, f"a tensor of TensorFlow's type number {kind}"))
    dtype = DTYPES[kind]
    size = count * dtypes.itemsize(dtype)
    if (content := Data.join(proto.parts(_CONTENT))).size:
        if content.size != size:
            raise Damaged(f"'{name}' has {content.size:,} bytes, and its shape needs {size:,}")
        return Tensor(dtype, shape, content)
    stored = stored_values(proto, dtype)
    if dtype in RAW_FIELDS and stored.size == size:
        return Tensor(dtype, shape, stored)
    check_limit("broadcast", size - 8 * stored.size, "bytes in one constant beyond those that are stored for it")
    return Tensor(dtype, shape, Data.later(size, partial(_filled, stored, dtype, size, name)))


def _strings(proto: Message, count: int, name: str) -> list[bytes]:
    parts = proto.parts(_STRINGS)
    check_limit("leaves", count, "strings")
    check_limit("header", sum(part.size for part in parts), f"bytes in the strings '{name}'")
    if len(parts) > count or (_CONTENT in proto and not parts):
        raise Damaged(f"the strings '{name}' do not fit their shape")
    strings = [part.read() for part in parts]
    return strings + (strings[-1:] or [b""]) * (count - len(strings))


def _filled(stored: Data, dtype: str, size: int, name: str) -> Data:
    width = dtypes.itemsize(dtype)
    if dtype not in RAW_FIELDS:
        continuing = bytes(range(0x80, 0x100))  # each varint has one byte that is not
        stored = widened(stored, sum(len(chunk.translate(None, continuing)) for chunk in stored.chunks()), width)
    if stored.size > size or stored.size % width:
        raise Damaged(f"the values of '{name}' do not fit its shape")
    if stored.size == size:
        return stored
    last = stored.read(stored.size - width) if stored.size else bytes(width)
    return Data.join([stored, repeated_data(Data.of(last), (size - stored.size) // width)])
