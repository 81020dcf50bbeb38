"""Zip archives with lazy members. Public: npz, torch and Keras build on it.

`zipfile` can neither leave a member in the file as a range nor let threads write members side by side.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from zlib_ng import zlib_ng

from ckport import Damaged, Data, Error, Output, Tensor, check_limit

from .inflating import inflated

__all__ = ["Archive", "ArchiveWriter", "first_name"]

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_LOCAL_LENGTHS = struct.Struct("<4s22xHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_LOCATOR = struct.Struct("<4sIQI")
_WIDE = 0xFFFFFFFF  # stands for a number in the zip64 field
_STORED, _DEFLATED = 0, 8
_ENCRYPTED, _DESCRIPTOR, _UTF8 = 0x1, 0x8, 0x800
_EPOCH = 0x21  # 1980-01-01, the earliest date there is
_CHUNK = 1 << 19
_GLANCE = 320  # bytes that usually hold a member's header and that of the .npy in it


def first_name(head: bytes) -> str:
    """The name of an archive's first member, from the file's first bytes; empty if it is no archive."""
    if not head.startswith(b"PK\x03\x04") or len(head) < _LOCAL.size:
        return ""
    return head[_LOCAL.size :][: _LOCAL.unpack_from(head)[9]].decode(errors="replace")


class _Member(NamedTuple):
    flags: int
    method: int
    crc: int
    packed: int
    size: int
    offset: int


class _End(NamedTuple):
    """The records that end an archive."""

    members: int
    directory_size: int
    directory_offset: int  # from the start of its own archive
    comment: bytes
    start: int  # of these records in the file
    stop: int


class Archive:
    """The directory of the first archive in a file. Opening reads nothing else."""

    def __init__(self, data: Data) -> None:
        count, size, self.directory_offset, self.comment, _, stop = _first_end(data)
        self._data, self.tail = data, data.slice(stop)
        check_limit("leaves", count, "members")
        check_limit("header", size, "bytes of directory")
        self.members = dict(_members(data.read(self.directory_offset, self.directory_offset + size), count))
        if len(self.members) < count:
            raise Damaged("two of its members have one name")
        if sum(member.packed for member in self.members.values()) > data.size:
            raise Damaged("its members overlap or reach past its end")
        # torch can be told to write no checksums, and then all are zero.
        self._checked = any(member.crc for member in self.members.values())
        self._last: tuple[str, tuple[_Member, int, bytes]] | None = None  # `peek` and `rest` come in pairs

    def files(self) -> list[str]:
        """The names of the members, without those of directories and of what macOS adds."""
        return [name for name, member in self.members.items() if not _is_litter(name, member)]

    def open(self, name: str) -> Data:
        """A member's bytes, held against its checksum as they are read."""
        return self.rest(name, b"")

    def peek(self, name: str, count: int) -> bytes:
        """Up to `count` of a member's first bytes, at the cost of only those."""
        member, start, first = self._find(name)
        if member.method == _STORED:
            count = min(count, member.size)
            return first[:count] if count <= len(first) else self._data.read(start, start + count)
        found = b""
        for chunk in _inflate(self._data.slice(start, start + member.packed), name, step=4096):
            if len(found := found + chunk) >= count:
                break
        return found[:count]

    def rest(self, name: str, before: bytes) -> Data:
        """What follows `before` in a member, held against the member's checksum as it is read."""
        member, start, _ = self._find(name)
        if member.method == _STORED:
            data = self._data.slice(start + len(before), start + member.size)
        else:
            packed = self._data.slice(start, start + member.packed)
            data = Data.stream(max(member.size - len(before), 0), partial(_inflate, packed, name, skip=len(before)))
        return data.checked(member.crc, f"the member '{name}'", seed=zlib_ng.crc32(before)) if self._checked else data

    def _find(self, name: str) -> tuple[_Member, int, bytes]:
        """A member, the offset of its content, and as much of that as came with its header."""
        if self._last is not None and self._last[0] == name:
            return self._last[1]
        if name not in self.members:
            raise Damaged(f"it lacks the member '{name}'")
        member = flags, method, _, packed, size, offset = self.members[name]
        first = self._data.read(offset, max(min(offset + _GLANCE, self._data.size), offset + _LOCAL.size))
        magic, length, extra = _LOCAL_LENGTHS.unpack_from(first)
        if magic != b"PK\x03\x04" or (method == _STORED and packed != size):
            raise Damaged(f"the header of its member '{name}' is broken")
        # No checksum covers a name, but it is stored twice.
        start, stop = _LOCAL.size, _LOCAL.size + length
        local_name = first[start:stop] if stop <= len(first) else self._data.read(offset + start, offset + stop)
        if local_name != name.encode(_encoding(flags)):
            raise Damaged(f"the member that its directory calls '{name}' has another name in its own header")
        if flags & _ENCRYPTED or method not in (_STORED, _DEFLATED):
            raise Error(
                f"its member '{name}' is encrypted, or compressed by method {method}", remedy="Pack it again plainly."
            )
        if method == _DEFLATED:
            check_limit("inflation", size // max(packed, 1), "decompressed bytes for each compressed one")
        length += _LOCAL.size + extra
        self._last = name, (member, offset + length, first[length:])
        return self._last[1]


def _is_litter(name: str, member: _Member) -> bool:
    is_directory = name.endswith("/") and not member.size
    return is_directory or name.startswith("__MACOSX/") or name.rpartition("/")[2] == ".DS_Store"


def _encoding(flags: int) -> str:
    return "utf-8" if flags & _UTF8 else "cp437"


def _first_end(data: Data) -> _End:
    """Saving twice to one open file puts one archive after another, and each counts offsets from its own start."""
    end, archives = _last_end(data), 1
    if end is None:
        raise Damaged("it is a zip archive that is cut short: the directory at its end is missing")
    while (start := end.start - end.directory_size - end.directory_offset) > 0:
        if (earlier := _last_end(data.slice(0, start))) is None:
            break
        end, archives = earlier, archives + 1
        check_limit("leaves", archives, "archives")
    return end


def _last_end(data: Data) -> _End | None:
    wide = _END64.size + _LOCATOR.size  # what zip64 puts before the usual record
    for reach in (256, 0xFFFF + _END.size + wide):  # a comment is rare, and may be long
        tail = data.read(max(data.size - reach, 0))
        at = tail.rfind(b"PK\x05\x06", 0, max(len(tail) - _END.size + 4, 0))
        if at >= wide or (at >= 0 and len(tail) == data.size):
            break
    else:
        return None
    *_, count, size, offset, length = _END.unpack_from(tail, at)
    comment, start = tail[at + _END.size :][:length], data.size - len(tail) + at
    if len(comment) < length:
        raise Damaged("it is a zip archive that is cut short")
    stop = start + _END.size + length
    if at >= wide and tail.startswith(b"PK\x06\x07", at - _LOCATOR.size):
        is_adjacent = tail.startswith(b"PK\x06\x06", at - wide)
        start = start - wide if is_adjacent else _LOCATOR.unpack_from(tail, at - _LOCATOR.size)[2]
        *_, count, size, offset = _END64.unpack(data.read(start, start + _END64.size))
    return _End(count, size, offset, comment, start, stop)


def _members(directory: bytes, count: int) -> Iterator[tuple[str, _Member]]:
    at = 0
    for _ in range(count):
        if at + _CENTRAL.size > len(directory) or not directory.startswith(b"PK\x01\x02", at):
            raise Damaged("its zip directory is broken")
        _, _, _, flags, method, _, _, crc, packed, size, named, extra, comment, _, _, _, offset = _CENTRAL.unpack_from(
            directory, at
        )
        at += _CENTRAL.size + named
        try:
            name = directory[at - named : at].decode(_encoding(flags))
        except UnicodeDecodeError:
            raise Damaged("a name in its zip directory is not UTF-8") from None
        if _WIDE in (size, packed, offset):
            size, packed, offset = _widened([size, packed, offset], directory[at : at + extra])
        at += extra + comment
        yield name, _Member(flags, method, crc, packed, size, offset)
    if at != len(directory):
        raise Damaged("its zip directory is broken")


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """`numbers`, with those from the zip64 field of `extra` in place of the ones that did not fit."""
    count = numbers.count(_WIDE)
    while len(extra) >= 4 + 8 * count:
        tag, size = struct.unpack_from("<HH", extra)
        if tag == 1 and size >= 8 * count:
            wide = iter(struct.unpack_from(f"<{count}Q", extra, 4))
            return [next(wide) if each == _WIDE else each for each in numbers]
        extra = extra[4 + size :]
    raise Damaged("its zip directory lacks the size or the place of a large member")


def _inflate(packed: Data, name: str, *, skip: int = 0, step: int = _CHUNK) -> Iterator[bytes]:
    chunks = (packed.read(start, min(start + step, packed.size)) for start in range(0, packed.size, step))
    for block in inflated(chunks, f"its member '{name}'", step, is_raw=True):
        yield block[skip:]
        skip = max(skip - len(block), 0)


@dataclass(slots=True)
class _Entry:
    name: bytes
    size: int
    offset: int
    crc: int
    unsummed: Tensor | None  # what `crc` does not cover yet


class ArchiveWriter:
    """Writes stored members in one pass. Each checksum follows its member, so nothing needs to seek."""

    def __init__(self, out: Output, *, align: int = 1) -> None:
        self._out, self._align = out, align
        self._members: list[_Entry] = []
        self._origin = out.tell()  # an archive may lie inside a larger file

    def _tell(self) -> int:
        return self._out.tell() - self._origin

    def add(self, name: str, content: bytes, tensor: Tensor | None = None) -> None:
        """A member that holds `content`, followed by the bytes of `tensor`."""
        out, encoded, offset = self._out, name.encode(), self._tell()
        if len(encoded) > 0xFFFF or "\0" in name:
            raise Error(f"{name[:80]!r} cannot name a member of a zip archive", remedy="Rename it.")
        size = len(content) + (tensor.nbytes if tensor else 0)
        extra = struct.pack("<HHQQ", 1, 16, size, size) if size >= _WIDE else b""
        if self._align > 1:
            padding = -(offset + _LOCAL.size + len(encoded) + len(extra) + 4) % self._align
            extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        narrow, version = min(size, _WIDE), 45 if size >= _WIDE else 20
        fields = version, _UTF8 | _DESCRIPTOR, _STORED, 0, _EPOCH, 0, narrow, narrow, len(encoded), len(extra)
        out.write(_LOCAL.pack(b"PK\x03\x04", *fields) + encoded + extra + content)
        if tensor is not None:
            out.write_tensor(tensor)
        entry = _Entry(encoded, size, offset, zlib_ng.crc32(content), tensor)
        out.write_later(16 if size < _WIDE else 24, partial(self._descriptor, entry))
        self._members.append(entry)

    def _crc(self, entry: _Entry) -> int:
        if (tensor := entry.unsummed) is not None:
            entry.crc, entry.unsummed = zlib_ng.crc32_combine(entry.crc, self._out.crc32(tensor), tensor.nbytes), None
        return entry.crc

    def _descriptor(self, entry: _Entry) -> bytes:
        layout = "<4sIQQ" if entry.size >= _WIDE else "<4sIII"
        return struct.pack(layout, b"PK\x07\x08", self._crc(entry), entry.size, entry.size)

    def finish(self, comment: bytes = b"") -> None:
        out, start, count = self._out, self._tell(), len(self._members)
        for entry in self._members:
            name, size, offset, extra = entry.name, entry.size, entry.offset, b""
            if size >= _WIDE or offset >= _WIDE:
                extra, size, offset = struct.pack("<HHQQQ", 1, 24, size, size, offset), _WIDE, _WIDE
            fields = 45, 45 if extra else 20, _UTF8 | _DESCRIPTOR, _STORED, 0, _EPOCH, self._crc(entry), size, size
            out.write(_CENTRAL.pack(b"PK\x01\x02", *fields, len(name), len(extra), 0, 0, 0, 0, offset) + name + extra)
        end = self._tell()
        if count >= 0xFFFF or end >= _WIDE:
            out.write(_END64.pack(b"PK\x06\x06", _END64.size - 12, 45, 45, 0, 0, count, count, end - start, start))
            out.write(_LOCATOR.pack(b"PK\x06\x07", 0, end, 1))
        count = min(count, 0xFFFF)
        out.write(
            _END.pack(b"PK\x05\x06", 0, 0, count, count, min(end - start, _WIDE), min(start, _WIDE), len(comment))
        )
        out.write(comment)
