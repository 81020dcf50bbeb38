"""LevelDB's tables, which TensorFlow's checkpoints are made of. Large values stay in the file.

A table is blocks of sorted keys with their values, a block that lists those blocks, and a footer that finds that one.
"""

import io
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import BinaryIO

from ckport import Damaged, Data, Output, check_limit

from ...tensors import ceil_div
from ..common.crc32c import crc32c
from ..common.protobuf import Cursor, encode_varint, varint

_MAGIC, _FOOTER = bytes.fromhex("57fb808b247547db"), 48
_BLOCK_SIZE = 1 << 18  # as TensorFlow's


def is_table(data: Data) -> bool:
    return data.size >= _FOOTER and data.read(data.size - len(_MAGIC)) == _MAGIC


def masked(crc: int) -> int:
    """A CRC-32C in the form that is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class Block:
    """A block of a table, which is followed by its compression and its checksum."""

    def __init__(self, table: Data, handle: BinaryIO) -> None:
        offset, size = varint(handle), varint(handle)
        self._stored, self._trailer = table.slice(offset, offset + size), table.read(offset + size, offset + size + 5)

    @cached_property
    def _is_sound(self) -> bool:
        crc = 0
        for chunk in self._stored.chunks():
            crc = crc32c(chunk, crc)
        return masked(crc32c(self._trailer[:1], crc)) == int.from_bytes(self._trailer[1:], "little")

    def check(self) -> None:
        if not self._is_sound:
            raise Damaged("a block of its table does not match its checksum")

    def entries(self) -> Iterator[tuple[bytes, Data]]:
        content = self._stored
        if self._trailer[0]:
            self.check()
            content = Data.of(_unsnap(content))
        cursor = Cursor(content)
        content, file = cursor.data, cursor.file
        end = content.size - 4 - 4 * int.from_bytes(content.read(content.size - 4), "little")
        key, spelt = b"", 0
        while file.tell() < end:
            shared, own, size = varint(file), varint(file), varint(file)
            if (spelt := spelt + shared + own) > 1 << 20:
                check_limit("header", spelt, "bytes of names in one block")
            key = key[:shared] + cursor.take(own).read()
            yield key, cursor.take(size)


def blocks(table: Data) -> Iterator[Block]:
    """A table's blocks of entries, in order. They are not checked yet, since one may hold a large tensor."""
    if not is_table(table):
        raise Damaged("it is cut short: the footer of its table is missing")
    footer = io.BytesIO(table.read(table.size - _FOOTER))
    varint(footer), varint(footer)  # the block of filters, of which there are none
    index, end = Block(table, footer), 0
    index.check()
    for _, value in index.entries():
        handle = io.BytesIO(value.read(0, min(value.size, 20)))
        if (start := varint(handle)) < end:
            raise Damaged("the blocks of its table overlap")
        end = start + varint(handle) + 1
        handle.seek(0)
        yield Block(table, handle)


def _unsnap(packed: Data) -> bytes:
    """Snappy's raw format, in which some releases compress an index: runs of literal bytes, and copies."""
    file, out = packed.open(), bytearray()
    size = varint(file)
    check_limit("header", size, "bytes in one compressed block")
    while len(out) <= size and (tag := file.read(1)):
        length, kind = divmod(tag[0], 4)
        if kind == 0:
            length = length if length < 60 else int.from_bytes(file.read(length - 59), "little")
            out += file.read(min(length, size) + 1)
            continue
        back = int.from_bytes(file.read(1 << kind - 1), "little")
        length, back = (length % 8 + 4, length // 8 << 8 | back) if kind == 1 else (length + 1, back)
        if not 0 < back <= len(out):
            raise Damaged("a block of its table does not decompress")
        start = len(out) - back
        out += (out[start : start + length] * ceil_div(length, back))[:length]  # a copy may overlap its own output
    if len(out) != size:
        raise Damaged("a block of its table does not decompress")
    return bytes(out)


def write_table(entries: Mapping[bytes, bytes], out: Output) -> None:
    handles: dict[bytes, bytes] = {}  # of each block, by its last key
    block: dict[bytes, bytes] = {}
    keys, size = sorted(entries), 0
    for key in keys:
        block[key] = entries[key]
        size += len(key) + len(entries[key])
        if size >= _BLOCK_SIZE or key == keys[-1]:
            handles[key] = _write_block(block, out)
            block, size = {}, 0
    filters, index = _write_block({}, out), _write_block(handles, out)
    out.write((filters + index).ljust(_FOOTER - len(_MAGIC), b"\0") + _MAGIC)


def _write_block(entries: Mapping[bytes, bytes], out: Output) -> bytes:
    """Returns its handle. No key shares a prefix with the one before it, so a search may restart at each."""
    content, restarts = bytearray(), []
    for key, value in entries.items():
        restarts.append(len(content))
        content += encode_varint(0) + encode_varint(len(key)) + encode_varint(len(value)) + key + value
    restarts = restarts or [0]
    content += b"".join(number.to_bytes(4, "little") for number in (*restarts, len(restarts)))
    handle = encode_varint(out.tell()) + encode_varint(len(content))
    stored = bytes(content) + b"\0"  # not compressed
    out.write(stored + masked(crc32c(stored)).to_bytes(4, "little"))
    return handle
