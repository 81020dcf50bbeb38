"""ONNX's TensorProto and SparseTensorProto, as lazy tensors.

The values are little-endian bytes in `raw_data` or in another file, or else in the repeated field for their type.
"""

import math
import posixpath
from functools import partial
from typing import Any

from ckport import Damaged, Data, Kind, Location, Node, Opaque, Tensor, dtypes, note

from ...messages import within
from ...tensors import ceil_div
from ..common.arrays import nested
from ..common.protobuf import Message, signed, widened

NAME = 8
_DIMS, _DATA_TYPE, _SEGMENT, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 3, 9, 13, 14
_FLOAT_DATA, _INT32_DATA, _STRING_DATA, _INT64_DATA, _DOUBLE_DATA, _UINT64_DATA = 4, 5, 6, 7, 10, 11
SPARSE_VALUES, _SPARSE_INDICES, _SPARSE_DIMS = 1, 2, 3
_KEY, _VALUE = 1, 2

_STRING = 8
_DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128", 16: "bfloat16", 17: "float8_e4m3fn",
    18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4_e2m1fn",
    24: "float8_e8m0fnu", 25: "uint2", 26: "int2", 27: "float6_e2m3fn", 28: "float6_e3m2fn",
}  # fmt: skip
_BITS = {"uint2": 2, "int2": 2, "uint4": 4, "int4": 4, "float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}
_FIXED_FIELDS = {"float32": _FLOAT_DATA, "complex64": _FLOAT_DATA, "float64": _DOUBLE_DATA, "complex128": _DOUBLE_DATA}
_VARINT_FIELDS = {"int64": _INT64_DATA, "uint32": _UINT64_DATA, "uint64": _UINT64_DATA}  # any other is in int32_data


def string_map(entries: list[Message]) -> dict[str, str]:
    return {entry.text(_KEY): entry.text(_VALUE) for entry in entries}


def strings(parts: list[Data]) -> list[str | bytes]:
    """Text where it is UTF-8, as ONNX asks."""
    found: list[str | bytes] = []
    for content in (part.read() for part in parts):
        try:
            found.append(content.decode())
        except UnicodeDecodeError:
            found.append(content)
    return found


class TensorReader:
    """Reads the tensors of the model in `directory`, from where the names of external files start."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory

    def dense(self, proto: Message) -> Any:
        """A `Tensor`; nested lists for strings; `Opaque` for a type that is newer than this table."""
        shape, kind = _shape(proto, _DIMS), proto.number(_DATA_TYPE)
        if kind == _STRING:
            return nested(strings(proto.parts(_STRING_DATA)), shape)
        if kind not in _DTYPES or _SEGMENT in proto:
            what = "a segment of a tensor" if kind in _DTYPES else f"a tensor of the ONNX type {kind}"
            note(f"{proto.text(NAME)!r:.80} is {what}, which ckport does not read.", loss=True)
            return Opaque(what)
        dtype, count = _DTYPES[kind], math.prod(shape)
        bits = _BITS.get(dtype, 8 * dtypes.itemsize(dtype))
        size = ceil_div(count * bits, 8)
        if proto.number(_DATA_LOCATION):
            stored = self._external(string_map(proto.messages(_EXTERNAL_DATA)), size)
        elif _RAW_DATA in proto:
            stored = proto.parts(_RAW_DATA)[-1]
        elif dtype in _FIXED_FIELDS:
            stored = Data.join(proto.parts(_FIXED_FIELDS[dtype]))
        else:
            if bits == 6:  # unlike the other narrow types, these are not packed here
                bits, size = 8, count
            stored = _from_varints(proto.varints(_VARINT_FIELDS.get(dtype, _INT32_DATA)), size, dtype)
        if stored.size != size:
            raise Damaged(f"a tensor of {dtype}{shape} has {stored.size:,} bytes")
        return Tensor(dtype, shape, _unpacked(stored, bits).slice(0, count) if bits < 8 else stored)

    def sparse(self, proto: Message) -> Node:
        """Its components, under the names that those of torch's have."""
        indices, values = (self.dense(proto.message(field)) for field in (_SPARSE_INDICES, SPARSE_VALUES))
        parts = {"indices": indices, "values": values, "size": _shape(proto, _SPARSE_DIMS)}
        return Node(Kind("object", "onnx.SparseTensorProto"), parts)

    def _external(self, place: dict[str, str], size: int) -> Data:
        if not place.get("location"):
            raise Damaged("its data is external, but no file is named")
        data = (self._directory / posixpath.normpath(place["location"])).data()
        start, length = _count(place.get("offset") or "0"), _count(place.get("length") or "0") or size
        with within(f"in {place['location']}"):
            return data.slice(start, start + length)


def _shape(proto: Message, field: int) -> list[int]:
    shape = [signed(size) for size in proto.numbers(field)]
    if len(shape) > 64 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 59:
        raise Damaged(f"no array can have the shape {shape!r:.80}")
    return shape


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise Damaged(f"its external data has {text!r:.80} where a count of bytes belongs")
    return int(text)


def _from_varints(varints: Data, size: int, dtype: str) -> Data:
    """Each varint holds the bits of one element, or one byte of packed ones."""
    width = dtypes.itemsize(dtype)
    count = size // width
    if not count <= varints.size <= 10 * count:
        raise Damaged(f"{varints.size:,} bytes cannot be the {count:,} numbers of its shape")
    return widened(varints, count, width)


def _unpacked(stored: Data, bits: int) -> Data:
    """A byte for each value of so many bits, the first of which is in the lowest bits. The last may be padding."""
    group = math.lcm(bits, 8) // 8  # the fewest bytes that hold whole values
    padded = Data.join([stored, Data.of(bytes(-stored.size % group))])
    groups = Tensor(f"void{8 * group}", (padded.size // group,), padded)
    spread = f"void{8 * (8 * group // bits)}"
    return Tensor.from_function(partial(_spread, bits), groups, dtype=spread, elementwise=True).data


def _spread(bits: int, groups: Any) -> Any:
    import numpy as np

    content = groups.view("u1").reshape(len(groups), -1).astype("u4")
    words = sum(content[:, [index]] << 8 * index for index in range(groups.itemsize))
    shifts = np.arange(0, 8 * groups.itemsize, bits, dtype="u4")
    return (words >> shifts & (1 << bits) - 1).astype("u1").reshape(-1).view(f"V{len(shifts)}")
