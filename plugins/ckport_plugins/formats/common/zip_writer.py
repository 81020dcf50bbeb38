"""Writing zip archives, for npz and torch.

`zipfile` cannot let threads write members side by side.
"""

import struct
from dataclasses import dataclass
from functools import partial

from zlib_ng import zlib_ng

from ckport import Error, Output, Tensor

from ...zip_reader import CENTRAL, END, END64, LOCAL, LOCATOR, STORED, UTF8, WIDE

_DESCRIPTOR = 0x8  # a flag: the checksum follows the member
_EPOCH = 0x21  # 1980-01-01, the earliest date there is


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
        extra = struct.pack("<HHQQ", 1, 16, size, size) if size >= WIDE else b""
        if self._align > 1:
            padding = -(offset + LOCAL.size + len(encoded) + len(extra) + 4) % self._align
            extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        narrow, version = min(size, WIDE), 45 if size >= WIDE else 20
        fields = version, UTF8 | _DESCRIPTOR, STORED, 0, _EPOCH, 0, narrow, narrow, len(encoded), len(extra)
        out.write(LOCAL.pack(b"PK\x03\x04", *fields) + encoded + extra + content)
        if tensor is not None:
            out.write_tensor(tensor)
        entry = _Entry(encoded, size, offset, zlib_ng.crc32(content), tensor)
        out.write_later(16 if size < WIDE else 24, partial(self._descriptor, entry))
        self._members.append(entry)

    def _crc(self, entry: _Entry) -> int:
        if (tensor := entry.unsummed) is not None:
            entry.crc, entry.unsummed = zlib_ng.crc32_combine(entry.crc, self._out.crc32(tensor), tensor.nbytes), None
        return entry.crc

    def _descriptor(self, entry: _Entry) -> bytes:
        layout = "<4sIQQ" if entry.size >= WIDE else "<4sIII"
        return struct.pack(layout, b"PK\x07\x08", self._crc(entry), entry.size, entry.size)

    def finish(self, comment: bytes = b"") -> None:
        out, start, count = self._out, self._tell(), len(self._members)
        for entry in self._members:
            name, size, offset, extra = entry.name, entry.size, entry.offset, b""
            if size >= WIDE or offset >= WIDE:
                extra, size, offset = struct.pack("<HHQQQ", 1, 24, size, size, offset), WIDE, WIDE
            fields = 45, 45 if extra else 20, UTF8 | _DESCRIPTOR, STORED, 0, _EPOCH, self._crc(entry), size, size
            out.write(CENTRAL.pack(b"PK\x01\x02", *fields, len(name), len(extra), 0, 0, 0, 0, offset) + name + extra)
        end = self._tell()
        if count >= 0xFFFF or end >= WIDE:
            out.write(END64.pack(b"PK\x06\x06", END64.size - 12, 45, 45, 0, 0, count, count, end - start, start))
            out.write(LOCATOR.pack(b"PK\x06\x07", 0, end, 1))
        count = min(count, 0xFFFF)
        out.write(END.pack(b"PK\x05\x06", 0, 0, count, count, min(end - start, WIDE), min(start, WIDE), len(comment)))
        out.write(comment)
