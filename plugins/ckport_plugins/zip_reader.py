"""Reading zip archives, for the formats that are one and for the store that opens any other.

`zipfile` cannot leave a member in the file as a range.
"""

import struct
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from ckport import Damaged, Data, Error, check_limit

from .inflating import inflated

LOCAL = struct.Struct("<4sHHHHHIIIHH")
_LOCAL_LENGTHS = struct.Struct("<4s22xHH")
CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
END = struct.Struct("<4sHHHHIIH")
END64 = struct.Struct("<4sQHHIIQQQQ")
LOCATOR = struct.Struct("<4sIQI")
WIDE = 0xFFFFFFFF  # stands for a number in the zip64 field
STORED, _DEFLATED, _BZIP2, _LZMA = 0, 8, 12, 14
_ENCRYPTED, UTF8 = 0x1, 0x800
_UNIX = 3, 19  # the systems whose members have a mode
_CHUNK = 1 << 19
_LZMA_MEMORY = 1 << 29  # a member names the size of its own dictionary
_ALWAYS_ALLOWED = 1 << 26  # bzip2 and LZMA honestly exceed the limit on inflation, in a member of zeros
_FIRST_READ = 320  # bytes that usually hold a member's header and that of the .npy in it


def first_name(head: bytes) -> str:
    """The name of an archive's first member, from the file's first bytes; empty if it is no archive."""
    if not head.startswith(b"PK\x03\x04") or len(head) < LOCAL.size:
        return ""
    return head[LOCAL.size :][: LOCAL.unpack_from(head)[9]].decode(errors="replace")


class _Member(NamedTuple):
    flags: int
    method: int
    crc: int
    packed: int
    size: int
    offset: int
    mode: int | None  # as `stat` gives it, if the member was packed on Unix

    @property
    def is_stored(self) -> bool:
        return self.method == STORED

    @property
    def encoding(self) -> str:
        return _encoding(self.flags)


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
        return [name for name, member in self.members.items() if not _is_ignored(name, member)]

    def open(self, name: str) -> Data:
        """A member's bytes, held against its checksum as they are read."""
        return self.rest(name, b"")

    def peek(self, name: str, count: int) -> bytes:
        """Up to `count` of a member's first bytes, at the cost of only those."""
        member, start, first = self._find(name)
        if member.method == STORED:
            count = min(count, member.size)
            return first[:count] if count <= len(first) else self._data.read(start, start + count)
        found = b""
        for chunk in _unpack(self._data.slice(start, start + member.packed), name, member.method, step=4096):
            if len(found := found + chunk) >= count:
                break
        return found[:count]

    def rest(self, name: str, before: bytes) -> Data:
        """What follows `before` in a member, held against the member's checksum as it is read."""
        data = self.unchecked(name, len(before))
        if not self._checked:
            return data
        return data.checked(self.members[name].crc, f"the member '{name}'", seed=zlib_ng.crc32(before))

    def unchecked(self, name: str, skip: int = 0) -> Data:
        """A member's bytes after the first `skip`, without its checksum."""
        member, start, _ = self._find(name)
        if member.method == STORED:
            return self._data.slice(start + skip, start + member.size)
        packed = self._data.slice(start, start + member.packed)
        return Data.stream(max(member.size - skip, 0), partial(_unpack, packed, name, member.method, skip=skip))

    def _find(self, name: str) -> tuple[_Member, int, bytes]:
        """A member, the offset of its content, and as much of that as came with its header."""
        if (last := self._last) is not None and last[0] == name:  # threads may open members side by side
            return last[1]
        if name not in self.members:
            raise Damaged(f"it lacks the member '{name}'")
        member = flags, method, _, packed, size, offset, _ = self.members[name]
        first = self._data.read(offset, max(min(offset + _FIRST_READ, self._data.size), offset + LOCAL.size))
        magic, length, extra = _LOCAL_LENGTHS.unpack_from(first)
        if magic != b"PK\x03\x04" or (method == STORED and packed != size):
            raise Damaged(f"the header of its member '{name}' is broken")
        # No checksum covers a name, but it is stored twice.
        start, stop = LOCAL.size, LOCAL.size + length
        local_name = first[start:stop] if stop <= len(first) else self._data.read(offset + start, offset + stop)
        if local_name != name.encode(_encoding(flags)):
            raise Damaged(f"the member that its directory calls '{name}' has another name in its own header")
        if flags & _ENCRYPTED or method not in (STORED, _DEFLATED, _BZIP2, _LZMA):
            raise Error(
                f"its member '{name}' is encrypted, or compressed by method {method}",
                remedy="Pack it again with deflate and no encryption.",
            )
        if method == _DEFLATED or (method != STORED and size > _ALWAYS_ALLOWED):
            check_limit("inflation", size // max(packed, 1), "decompressed bytes for each compressed one")
        length += LOCAL.size + extra
        found = member, offset + length, first[length:]
        self._last = name, found
        return found


def _is_ignored(name: str, member: _Member) -> bool:
    is_directory = name.endswith("/") and not member.size
    return is_directory or name.startswith("__MACOSX/") or name.rpartition("/")[2] == ".DS_Store"


def _encoding(flags: int) -> str:
    return "utf-8" if flags & UTF8 else "cp437"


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
    wide = END64.size + LOCATOR.size  # what zip64 puts before the usual record
    for reach in (256, 0xFFFF + END.size + wide):  # a comment is rare, and may be long
        tail = data.read(max(data.size - reach, 0))
        at = tail.rfind(b"PK\x05\x06", 0, max(len(tail) - END.size + 4, 0))
        if at >= wide or (at >= 0 and len(tail) == data.size):
            break
    else:
        return None
    *_, count, size, offset, length = END.unpack_from(tail, at)
    comment, start = tail[at + END.size :][:length], data.size - len(tail) + at
    if len(comment) < length:
        raise Damaged("it is a zip archive that is cut short")
    stop = start + END.size + length
    if at >= wide and tail.startswith(b"PK\x06\x07", at - LOCATOR.size):
        is_adjacent = tail.startswith(b"PK\x06\x06", at - wide)
        start = start - wide if is_adjacent else LOCATOR.unpack_from(tail, at - LOCATOR.size)[2]
        *_, count, size, offset = END64.unpack(data.read(start, start + END64.size))
    return _End(count, size, offset, comment, start, stop)


def _members(directory: bytes, count: int) -> Iterator[tuple[str, _Member]]:
    at = 0
    for _ in range(count):
        if at + CENTRAL.size > len(directory) or not directory.startswith(b"PK\x01\x02", at):
            raise Damaged("its zip directory is broken")
        _, made_by, _, flags, method, _, _, crc, packed, size, *rest = CENTRAL.unpack_from(directory, at)
        named, extra, comment, _, _, attributes, offset = rest
        at += CENTRAL.size + named
        try:
            name = directory[at - named : at].decode(_encoding(flags))
        except UnicodeDecodeError:
            raise Damaged("a name in its zip directory is not UTF-8") from None
        if WIDE in (size, packed, offset):
            size, packed, offset = _widened([size, packed, offset], directory[at : at + extra])
        at += extra + comment
        mode = attributes >> 16 if made_by >> 8 in _UNIX else None
        yield name, _Member(flags, method, crc, packed, size, offset, mode)
    if at != len(directory):
        raise Damaged("its zip directory is broken")


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """`numbers`, with those from the zip64 field of `extra` in place of the ones that did not fit."""
    count = numbers.count(WIDE)
    while len(extra) >= 4 + 8 * count:
        tag, size = struct.unpack_from("<HH", extra)
        if tag == 1 and size >= 8 * count:
            wide = iter(struct.unpack_from(f"<{count}Q", extra, 4))
            return [next(wide) if each == WIDE else each for each in numbers]
        extra = extra[4 + size :]
    raise Damaged("its zip directory lacks the size or the place of a large member")


def _unpack(packed: Data, name: str, method: int, *, skip: int = 0, step: int = _CHUNK) -> Iterator[bytes]:
    chunks = (packed.read(start, min(start + step, packed.size)) for start in range(0, packed.size, step))
    what = f"its member '{name}'"
    if method == _DEFLATED:
        blocks = inflated(chunks, what, step, is_raw=True)
    else:
        blocks = _decompressed(chunks, method, what, step)
    for block in blocks:
        yield block[skip:]
        skip = max(skip - len(block), 0)


def _decompressed(chunks: Iterable[bytes], method: int, what: str, block_size: int) -> Iterator[bytes]:
    import bz2
    import lzma

    decoder: Any = bz2.BZ2Decompressor() if method == _BZIP2 else lzma.LZMADecompressor(lzma.FORMAT_ALONE, _LZMA_MEMORY)
    for index, chunk in enumerate(chunks):
        if method == _LZMA and not index:
            # Zip has a version and a length before the five bytes of settings, and .lzma an unknown size after them.
            chunk = chunk[4:9] + b"\xff" * 8 + chunk[9:]
        while not decoder.eof and (chunk or not decoder.needs_input):
            try:
                block = decoder.decompress(chunk, block_size)
            except (OSError, lzma.LZMAError) as error:
                raise Damaged(f"{what} does not decompress ({error})") from error
            chunk = b""
            yield block
