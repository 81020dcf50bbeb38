"""The variables of a TensorFlow checkpoint.

In V2, the table `PREFIX.index` gives each variable's place in the files `PREFIX.data-K-of-N`. In V1, the table holds
the values, as protobuf. In both, a partitioned variable is stored as slices.
"""

import io
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from ckport import Damaged, Data, Error, Location, Opaque, Tensor, check_limit, dtypes

from ...messages import within
from ..common.arrays import nested
from ..common.crc32c import crc32c
from ..common.protobuf import Message, varint, widened
from ..common.trailing_bytes import is_padding, note_tail
from .table import Block, blocks, masked
from .tensors import DTYPES, NOT_DATA, RAW_FIELDS, STRING, Shape, read_shape, stored_values

#: A field of the index's header that TensorFlow does not know, and so skips. It holds the structure record.
RECORD_FIELD = 7001

#: Where a slice starts, and its elements.
Piece = tuple[Shape, Tensor]


def read_v2(index: Location) -> tuple[dict[str, Any], str | None]:
    """The variables, and the structure record."""
    entries: dict[bytes, Data] = {}
    check_limit("header", index.data().size, "bytes of index")
    for block in blocks(index.data()):
        block.check()
        entries.update(block.entries())
        check_limit("leaves", len(entries), "variables")
    if b"" not in entries:
        raise Damaged("its table has no header")
    bundle = _Bundle(index, entries)
    variables = {_text(key): bundle.variable(key) for key in entries if key[:1] not in (b"", b"\0")}
    bundle.note_tails()
    return variables, Message(entries[b""]).text(RECORD_FIELD) or None


def _data_files(index: Location, count: int) -> Iterator[Location]:
    prefix = index.name.removesuffix(".index")
    return (index.parent / f"{prefix}.data-{number:05}-of-{count:05}" for number in range(count))


class _Bundle:
    def __init__(self, index: Location, entries: dict[bytes, Data]) -> None:
        header = Message(entries[b""])
        self._entries, self._big_endian = entries, header.number(2) == 1
        self._shards = [(file, file.data()) for file in _data_files(index, header.number(1))]
        self._ends = [0] * len(self._shards)  # how far the variables reach into each

    def note_tails(self) -> None:
        for (file, data), end in zip(self._shards, self._ends, strict=True):
            if not is_padding(tail := data.slice(end)):  # a writer may align its tensors
                note_tail(tail, f"the last variable in {file.name}")

    def variable(self, key: bytes) -> Any:
        entry, name = Message(self._entries[key]), _text(key)
        kind, shape = entry.number(1), read_shape(entry.message(2))
        if kind in NOT_DATA:
            self._stored(entry)
            return Opaque(NOT_DATA[kind])
        if 7 not in entry:
            return nested(self._strings(entry, name), shape) if kind == STRING else self._tensor(entry, name)
        slices = []
        for extents in map(_extents, entry.messages(7)):
            if (found := self._entries.get(_slice_key(key, extents))) is None:
                raise Damaged(f"a slice of '{name}' is missing")
            slices.append((tuple(start for start, _ in extents), Message(found)))
        if kind == STRING:
            return _joined_strings([(start, self._strings(each, name)) for start, each in slices], shape, name)
        return _assemble([(start, self._tensor(each, name)) for start, each in slices], shape, name)

    def _stored(self, entry: Message) -> tuple[Location, Data]:
        shard, start = entry.number(3), entry.number(4)
        if shard >= len(self._shards):
            raise Damaged(f"its index puts a variable in data file {shard}, of {len(self._shards)}")
        (file, data), stop = self._shards[shard], start + entry.number(5)
        if stop > data.size:
            raise Damaged(f"the file {file} is cut short")
        self._ends[shard] = max(self._ends[shard], stop)
        return file, data.slice(start, stop)

    def _tensor(self, entry: Message, name: str) -> Tensor:
        file, stored = self._stored(entry)
        data = Data.stream(stored.size, partial(_checked, stored, _checksum(entry), file))
        tensor = Tensor(_dtype(entry.number(1), name), read_shape(entry.message(2)), data)
        return Tensor.from_range(data, 0, tensor.dtype, tensor.shape, big_endian=True) if self._big_endian else tensor

    def _strings(self, entry: Message, name: str) -> list[bytes]:
        """Stored as all lengths, four bytes that check those, and then the strings."""
        (place, stored), count = self._stored(entry), math.prod(read_shape(entry.message(2)))
        check_limit("header", stored.size, f"bytes in the strings '{name}'")
        check_limit("leaves", count, "strings")
        file = io.BytesIO(stored.read())
        lengths = [min(varint(file), stored.size) for _ in range(count)]
        summed = [*(length.to_bytes(4, "little") for length in lengths), file.read(4)]
        strings = [file.read(length) for length in lengths]
        if masked(crc32c(b"".join(summed + strings))) != _checksum(entry):
            raise Damaged(f"'{name}' in {place} does not match its checksum")
        return strings


def _checksum(entry: Message) -> int:
    return int.from_bytes(entry.content(6), "little")


def _checked(data: Data, expected: int, file: Location) -> Iterator[bytes]:
    crc = 0
    for chunk in data.chunks():
        crc = crc32c(chunk, crc)
        yield chunk
    if masked(crc) != expected:
        raise Damaged(f"the data in {file} does not match its checksum")


def _slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """A slice's key, in a code that sorts as its parts do: 0, the name, the rank, and each start and length."""

    def signed(number: int) -> bytes:
        size = max(number, 0).bit_length() // 7 + 1
        return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size)

    escaped = b"".join({0: b"\0\xff", 0xFF: b"\xff\0"}.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(signed(number) for extent in extents for number in extent)


def read_v1(files: list[Location]) -> dict[str, Any]:
    declared: dict[str, tuple[int, Shape]] = {}
    slices: defaultdict[str, list[tuple[Shape, Any]]] = defaultdict(list)
    for block in (block for file in files for block in blocks(file.data())):
        for key, value in block.entries():
            if not key:
                block.check()
                for each in Message(value).message(1).messages(1):
                    declared[each.text(1)] = each.number(3), read_shape(each.message(2))
                continue
            saved = Message(value).message(2)
            name, extents = saved.text(1), _extents(saved.message(2))
            if name not in declared:
                raise Damaged(f"its table holds '{name}', which its header does not list")
            kind, whole = declared[name]
            if len(extents) != len(whole):
                raise Damaged(f"a slice of '{name}' does not have its {len(whole)} axes")
            shape = tuple(size if length < 0 else length for size, (_, length) in zip(whole, extents, strict=True))
            content = _v1_value(saved.message(3), kind, shape, name, block)
            slices[name].append((tuple(start for start, _ in extents), content))
        check_limit("leaves", len(declared), "variables")
    if not declared:
        raise Error(
            "it is a LevelDB table, but not a checkpoint", remedy="If it is the index of one, end its name in .index."
        )
    return {
        name: (_joined_strings if kind == STRING else _assemble)(slices[name], shape, name)
        for name, (kind, shape) in sorted(declared.items())
    }


def _v1_value(value: Message, kind: int, shape: Shape, name: str, block: Block) -> Any:
    if kind == STRING:
        block.check()
        check_limit("header", sum(part.size for part in value.parts(8)), f"bytes in the strings '{name}'")
        return [part.read() for part in value.parts(8)]
    dtype, count = _dtype(kind, name), math.prod(shape)
    width = dtypes.itemsize(dtype)
    stored = stored_values(value, dtype)
    if stored.size < count:
        raise Damaged(f"'{name}' has fewer values than its shape needs")
    return Tensor(dtype, shape, Data.later(count * width, partial(_v1_elements, block, stored, dtype, count)))


def _v1_elements(block: Block, stored: Data, dtype: str, count: int) -> Data:
    block.check()
    width = dtypes.itemsize(dtype)
    return stored if dtype in RAW_FIELDS else widened(stored, count, width)


def _assemble(pieces: list[Piece], shape: Shape, name: str) -> Tensor:
    if not pieces:
        raise Damaged(f"'{name}' has no slices")
    with within(f"at '{name}'"):
        return Tensor.from_pieces(pieces[0][1].dtype, shape, pieces)


def _joined_strings(slices: list[tuple[Shape, list[bytes]]], shape: Shape, name: str) -> Any:
    if any(any(start[1:]) for start, _ in slices):
        raise Error(f"the strings '{name}' are partitioned along an inner axis, which ckport does not read.")
    strings = [string for _, part in sorted(slices) for string in part]
    if len(strings) != math.prod(shape):
        raise Damaged(f"the slices of '{name}' do not make up its shape {list(shape)}")
    return nested(strings, shape)


def _dtype(kind: int, name: str) -> str:
    if kind not in DTYPES:
        raise Error(f"'{name}' has TensorFlow's type number {kind}, which ckport does not read.")
    return DTYPES[kind]


def _extents(described: Message) -> list[tuple[int, int]]:
    """A slice's start and length on each axis; -1 is the whole axis."""
    return [(axis.number(1), axis.number(2) if 2 in axis else -1) for axis in described.messages(1)]


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
