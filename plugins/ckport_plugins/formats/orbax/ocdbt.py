"""TensorStore's OCDBT key-value store: a manifest, and a B+tree whose leaves hold small values or point to large ones.

A manifest or node is a big-endian magic number, its length as u64, a version, a compression method, a body, and a
CRC-32C. Bodies are stored by column, in LEB128 numbers. Keys and file names drop the prefix that they share with the
one before.
"""

import re
from collections.abc import Iterator
from functools import partial

from ckport import Damaged, Data, Location, check_limit, limit

from ..common.crc32c import crc32c
from ..common.json_file import decode_text
from .codecs import unzstd

MANIFEST, DATA = "manifest.ocdbt", "d"
MANIFEST_MAGIC, NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
#: What stands for a store's random UUID in the manifests that ckport writes, with the version of their layout.
OWN_ID = b"ckport ocdbt v1\0"
_VERSION = 0
_NO_ROOT = (1 << 64) - 1

#: Bytes that lie in the index itself, or a file with an offset and a length.
Value = bytes | tuple[Location, int, int]


class UnknownVersion(Exception):
    """The store is sound, but newer than this reader."""


def read_index(directory: Location) -> dict[bytes, Value]:
    """Every key of the newest version. No data file is opened, other than those that hold the index."""
    body = _Body(directory / MANIFEST, MANIFEST_MAGIC)
    if body.config_is_numbered():
        numbered = [name for name in directory.names() if re.fullmatch(r"manifest\.[0-9a-f]{16}", name)]
        body = _Body(directory / max(numbered, default="manifest.0000000000000001"), MANIFEST_MAGIC)
        body.config_is_numbered()
    files = body.files(directory, "")
    count = body.count()
    _generations, heights = body.numbers(count), body.take(count)
    roots, offsets, lengths = body.choices(count, files), body.numbers(count), body.numbers(count)
    index: dict[bytes, Value] = {}
    if count and offsets[-1] != _NO_ROOT:
        seen: set[tuple[Location, int]] = set()
        pending = [(roots[-1], offsets[-1], lengths[-1], b"", heights[-1])]
        while pending:
            (base, file), offset, length, prefix, height = pending.pop()
            node = _Body(file, NODE_MAGIC, offset, offset + length)
            if node.take(1)[0] != height or (file, offset) in seen:
                raise Damaged(f"the index in {file} is not a tree")
            seen.add((file, offset))
            files = node.files(directory, base)
            if height:
                pending += [(*child, height - 1) for child in _children(node, files, prefix)]
            else:
                index.update(_entries(node, files, prefix))
    return index


def value_data(value: Value) -> Data:
    if isinstance(value, bytes):
        return Data.of(value)
    file, offset, length = value
    return _range(file, offset, offset + length)


def adjacent_data(values: list[Value | None], length: int) -> Data | None:
    """Values of one length as a single range, if they follow each other in a file."""
    if not isinstance(first := values[0], tuple):
        return None
    file, start, _ = first
    for number, value in enumerate(values):
        if value != (file, start + number * length, length):
            return None
    return _range(file, start, start + len(values) * length)


def _range(file: Location, start: int, stop: int | None) -> Data:
    data = file.data()
    if (stop or 0) > data.size:
        raise Damaged(f"the file {file} is cut short: it has {data.size:,} bytes, of at least {stop:,}")
    return data.slice(start, stop)


#: A data file, with the directory that the file names in its nodes start from.
_File = tuple[str, Location]


class _Body:
    """The checked and decompressed content of a manifest or a node, read from start to end."""

    def __init__(self, file: Location, magic: bytes, start: int = 0, stop: int | None = None) -> None:
        data, self._file = _range(file, start, stop), file
        check_limit("header", data.size, f"bytes of index in {file.name}")
        whole = data.read()
        if whole[:4] != magic or int.from_bytes(whole[4:12], "little") != len(whole):
            raise Damaged(f"the file {file} is cut short, or is no OCDBT index")
        if crc32c(whole[:-4]) != int.from_bytes(whole[-4:], "little"):
            raise Damaged(f"the index in {file} does not match its checksum")
        self._bytes, self._at = whole[12:-4], 0
        version, compression = self.numbers(2)
        if version != _VERSION or compression > 1:
            raise UnknownVersion
        if compression:
            content, most = bytearray(), limit("header")
            for chunk in unzstd(Data.of(self._bytes[self._at :]), f"the index in {file}"):
                content += chunk
                if len(content) > most:
                    check_limit("header", len(content), f"bytes of index in {file.name}")
            self._bytes, self._at = bytes(content), 0

    def take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._bytes):
            raise self._malformed()
        return self._bytes[self._at - size : self._at]

    def numbers(self, count: int) -> list[int]:
        content, at = self._bytes, self._at
        if (short := content[at : at + count]).isascii() and len(short) == count:  # a byte each, as most columns are
            self._at += count
            return list(short)
        found = []
        for _ in range(count):
            number = shift = 0
            while at < len(content) and content[at] > 0x7F and shift < 63:
                number, shift, at = number | (content[at] & 0x7F) << shift, shift + 7, at + 1
            if at == len(content):
                raise self._malformed()
            found.append(number | content[at] << shift)
            at += 1
        self._at = at
        return found

    def choices(self, count: int, files: list[_File]) -> list[_File]:
        """A column of positions in a table of files, as those files."""
        places = self.numbers(count)
        if max(places, default=-1) >= len(files):
            raise self._malformed()
        return [files[place] for place in places]

    def count(self) -> int:
        (count,) = self.numbers(1)
        check_limit("leaves", count // 2, "arrays in one node of its index")  # an array has two keys or more
        return count

    def names(self, count: int, prefix: bytes = b"", *, marked: bool = False) -> tuple[list[bytes], list[int]]:
        """A column of names after `prefix`, and if it is `marked`, a position in each."""
        shared, own = [0, *self.numbers(max(count - 1, 0))], self.numbers(count)
        marks = self.numbers(count) if marked else []
        check_limit("header", sum(shared) + count * len(prefix), "bytes of names in one node of its index")
        names, name, start = [], prefix, len(prefix)
        for kept, size in zip(shared, own, strict=False):
            name = name[: start + kept] + self.take(size)
            names.append(name)
        return names, marks

    def config_is_numbered(self) -> bool:
        """Pass over a manifest's settings. Returns whether its versions are in files of their own."""
        self.take(16)
        kind, _, _ = self.numbers(3)
        self.take(1)
        (compression,) = self.numbers(1)
        if kind > 1 or compression > 1:
            raise UnknownVersion
        self.take(4 * compression)
        return kind == 1

    def files(self, directory: Location, base: str) -> list[_File]:
        names, marks = self.names(self.count(), marked=True)
        text = partial(decode_text, what=f"a file name in {self._file}")
        return [
            (base + text(name[:mark]), directory / (base + text(name)) if name else directory)
            for name, mark in zip(names, marks, strict=True)
        ]

    def _malformed(self) -> Damaged:
        return Damaged(f"the index in {self._file} is malformed")


def _children(node: _Body, files: list[_File], prefix: bytes) -> Iterator[tuple[_File, int, int, bytes]]:
    count = node.count()
    keys, common = node.names(count, prefix, marked=True)
    places, offsets, lengths = node.choices(count, files), node.numbers(count), node.numbers(count)
    for key, shared, place, offset, length in zip(keys, common, places, offsets, lengths, strict=True):
        yield place, offset, length, key[: len(prefix) + shared]


def _entries(node: _Body, files: list[_File], prefix: bytes) -> Iterator[tuple[bytes, Value]]:
    count = node.count()
    keys, _ = node.names(count, prefix)
    lengths, indirect = node.numbers(count), node.take(count)
    outside = count - indirect.count(0)
    places = zip(node.choices(outside, files), node.numbers(outside), strict=True)
    alike: dict[bytes, bytes] = {}  # arrays of one shape have one description
    for key, length, is_outside in zip(keys, lengths, indirect, strict=True):
        if is_outside:
            (_, file), offset = next(places)
            yield key, (file, offset, length)
        else:
            value = node.take(length)
            yield key, alike.setdefault(value, value)
