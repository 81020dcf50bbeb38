"""A GGUF file's header, read and written.

    "GGUF", u32 version, u64 count of tensors, u64 count of metadata entries
    each entry:  string key, u32 type, value
    each tensor: string name, u32 rank, u64 sizes with the fastest axis first, u32 type, u64 offset in the data
    zeros up to a multiple of general.alignment, and then the data

A string is a u64 length and UTF-8. An array is a u32 type, a u64 length and the values. Only the version tells the byte
order. The `gguf` package's reader is not used: it maps a local file, makes two NumPy arrays for each token of the
vocabulary, and fails on a file with one tensor of an unknown type.

In Python a uint32 is an int, a float32 a float, and an array of strings or of arrays a list. Any other number or
array is a tensor, so each value keeps its exact type. A string that is not UTF-8 is bytes.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckport import Damaged, Data, Error, Tensor, check_limit, dtypes, limit

MAGIC = b"GGUF"
ALIGNMENT = "general.alignment"
#: The types of tensor that are plain numbers.
DTYPES = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16"}

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY, _UINT64, _INT64 = range(4, 12)
_NUMBERS = {
    0: "uint8", 1: "int8", 2: "uint16", 3: "int16", _UINT32: "uint32", _INT32: "int32", _FLOAT32: "float32",
    _BOOL: "bool", _UINT64: "uint64", _INT64: "int64", 12: "float64",
}  # fmt: skip
_NUMBER_TYPES = {dtype: number for number, dtype in _NUMBERS.items()}
_PLAIN = {_UINT32: "I", _FLOAT32: "f", _BOOL: "?"}  # the types that Python's own stand for, with struct's codes
_FIRST_READ = 1 << 16


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the values, with the slowest axis first
    type: int
    offset: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    big_endian: bool
    size: int  # without the padding that follows


def alignment_of(metadata: Mapping[str, Any]) -> int:
    alignment = metadata.get(ALIGNMENT, _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment < 1 << 32:
        raise Damaged(f"its {ALIGNMENT} is {alignment!r:.80}, which is not a positive uint32")
    return alignment


def read_header(data: Data) -> Header:
    start = data.read(0, 8)
    if not start.startswith(MAGIC):
        raise Damaged("it does not start as a GGUF file does")
    big_endian = start[4:6] == b"\0\0"
    version = int.from_bytes(start[4:], "big" if big_endian else "little")
    if version not in _VERSIONS:
        remedy = "Convert the model again with a current llama.cpp." if version < min(_VERSIONS) else "Upgrade ckport."
        raise Error(f"it is GGUF version {version}, and ckport reads versions 2 and 3", remedy=remedy)
    parser = _Parser(data, len(start), big_endian)
    tensor_count, entry_count = parser.count(), parser.count()
    check_limit("leaves", tensor_count + entry_count, "tensors and metadata entries")
    metadata: dict[str, Any] = {}
    for _ in range(entry_count):
        if (key := parser.name()) in metadata:
            raise Damaged(f"its metadata has the key {key!r:.80} twice")
        metadata[key] = parser.value(parser.number("I"))
    tensors = [parser.tensor_info() for _ in range(tensor_count)]
    return Header(metadata, tensors, big_endian, parser.at)


class _Parser:
    """Nothing says how long the header is, so each read doubles what is held. A URL then takes few requests."""

    def __init__(self, data: Data, at: int, big_endian: bool) -> None:
        self._data, self.at, self._big_endian = data, at, big_endian
        self._order = ">" if big_endian else "<"
        self._held = b""
        self._arrays = 0

    def _take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self._held):
            if self.at > self._data.size:
                raise Damaged("it is cut short in its header")
            check_limit("header", self.at, "bytes of header")
            ahead = min(max(2 * len(self._held), _FIRST_READ), self._data.size, limit("header"))
            self._held += self._data.read(len(self._held), max(self.at, ahead))
        return self._held[start : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(self._order + code, self._take(struct.calcsize(code)))[0]

    def count(self) -> int:
        """Of things that follow, each of which takes at least a byte."""
        count = int.from_bytes(self._take(8), "big" if self._big_endian else "little")
        if count > self._data.size:
            raise Damaged(f"its header has a length of {count:,}, which is more than the file holds")
        return count

    def string(self) -> str | bytes:
        content = self._take(self.count())
        try:
            return content.decode()
        except UnicodeDecodeError:
            return content

    def name(self) -> str:
        if isinstance(name := self.string(), bytes):
            raise Damaged(f"its header has the name {name!r:.80}, which is not UTF-8")
        return name

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array(depth + 1)
        return self.number(_PLAIN[kind]) if kind in _PLAIN else self._numbers(kind, ())

    def _array(self, depth: int) -> Any:
        self._arrays += 1
        check_limit("depth", depth, "levels of arrays in its metadata")
        check_limit("leaves", self._arrays, "arrays in its metadata")
        kind, count = self.number("I"), self.count()
        if kind in (_STRING, _ARRAY):
            return [self.value(kind, depth) for _ in range(count)]
        return self._numbers(kind, (count,))

    def _numbers(self, kind: int, shape: tuple[int, ...]) -> Tensor:
        if kind not in _NUMBERS:
            raise Damaged(f"its metadata has a value of the type {kind}, which is none of GGUF's")
        dtype = _NUMBERS[kind]
        content = self._take((shape[0] if shape else 1) * dtypes.itemsize(dtype))
        return Tensor.from_range(Data.of(content), 0, dtype, shape, big_endian=self._big_endian)

    def tensor_info(self) -> TensorInfo:
        name, rank = self.name(), self.number("I")
        if rank > 64:
            raise Damaged(f"{name!r:.80} has {rank:,} axes")
        sizes = [self.number("Q") for _ in range(rank)]
        return TensorInfo(name, tuple(reversed(sizes)), self.number("I"), self.number("Q"))


def encode_header(metadata: Mapping[str, Any], tensors: Sequence[TensorInfo]) -> bytes:
    """Version 3, little-endian."""
    parts = [MAGIC, struct.pack("<IQQ", max(_VERSIONS), len(tensors), len(metadata))]
    for key, value in metadata.items():
        kind, content = _encode(value)
        parts += _encode_string(key), struct.pack("<I", kind), content
    for name, shape, kind, offset in tensors:
        parts += _encode_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, offset)
    return b"".join(parts)


def can_encode(value: Any) -> bool:
    try:
        _encode(value)
    except (_NoType, OverflowError, UnicodeEncodeError):
        return False
    return True


class _NoType(Exception):
    """GGUF has no type for a value."""


def _encode(value: Any) -> tuple[int, bytes]:
    match value:
        case str() | bytes():
            return _STRING, _encode_string(value)
        case bool():
            return _BOOL, bytes([value])
        case int():
            kind = _integer_type([value])
            return kind, _encode_integers([value], kind)
        case float():
            return _FLOAT32, struct.pack("<f", value)
        case Tensor(shape=()) if value.dtype in _NUMBER_TYPES:
            return _NUMBER_TYPES[value.dtype], value.data.read()
        case Tensor(shape=(count,)) if value.dtype in _NUMBER_TYPES:
            return _ARRAY, struct.pack("<IQ", _NUMBER_TYPES[value.dtype], count) + value.data.read()
        case list() | tuple():
            kind, content = _encode_items(value)
            return _ARRAY, struct.pack("<IQ", kind, len(value)) + content
    raise _NoType


def _encode_items(items: Sequence[Any]) -> tuple[int, bytes]:
    if items and all(type(item) is int for item in items):
        kind = _integer_type(items, preferred=_INT32)  # as llama.cpp expects of token types and of sizes by layer
        return kind, _encode_integers(items, kind)
    encoded = list(map(_encode, items))
    kinds = {kind for kind, _ in encoded} or {_STRING}
    if len(kinds) > 1:
        raise _NoType
    return kinds.pop(), b"".join(content for _, content in encoded)


def _integer_type(numbers: Sequence[int], preferred: int = _UINT32) -> int:
    ranges = {_UINT32: range(1 << 32), _INT32: range(-1 << 31, 1 << 31), _INT64: range(-1 << 63, 1 << 63)}
    low, high = min(numbers), max(numbers)
    return next((kind for kind in (preferred, *ranges) if low in ranges[kind] and high in ranges[kind]), _UINT64)


def _encode_integers(numbers: Sequence[int], kind: int) -> bytes:
    width, signed = dtypes.itemsize(_NUMBERS[kind]), kind in (_INT32, _INT64)
    return b"".join(number.to_bytes(width, "little", signed=signed) for number in numbers)


def _encode_string(text: str | bytes) -> bytes:
    content = text.encode() if isinstance(text, str) else text
    return len(content).to_bytes(8, "little") + content
