"""Protobuf's wire format, without a schema. Unlike Google's parser, this leaves large values in the file.

A message is a run of fields. Each has a number, and is a varint, four or eight bytes, or a length and so many bytes.
A repeated number is either a field for each value, or *packed*: one field whose bytes are all the values.
"""

import io
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from ckport import Damaged, Data, check_limit

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_WIDTHS = {_FIXED64: 8, _FIXED32: 4}
_SMALL = 1 << 12  # read at once, since parsing in memory is faster


def varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise Damaged("a number in it is cut short or too long")


def signed(number: int) -> int:
    """The int32 or int64 that a varint stands for."""
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


class Cursor:
    """A position in bytes that are parsed from the front."""

    def __init__(self, data: Data) -> None:
        self.file: BinaryIO
        if data.size > _SMALL:
            self.data, self.file = data, data.open()
        else:
            content = data.read()
            self.data, self.file = Data.of(content), io.BytesIO(content)

    def take(self, size: int) -> Data:
        """The next bytes, unread."""
        start = self.file.tell()
        part = self.data.slice(start, start + size)
        self.file.seek(start + size)
        return part


def fields(data: Data) -> Iterator[tuple[int, int | Data]]:
    """The number and the value of each field, in the order that they are stored."""
    cursor = Cursor(data)
    while cursor.file.tell() < data.size:
        field, kind = divmod(varint(cursor.file), 8)
        if kind == _VARINT:
            yield field, varint(cursor.file)
        elif kind == _BYTES:
            yield field, cursor.take(varint(cursor.file))
        elif kind in _WIDTHS:
            yield field, cursor.take(_WIDTHS[kind])
        else:
            raise Damaged("a record in it is malformed")


class Message:
    """A message's fields, by number. One that is absent is zero or empty. Inner messages are parsed when asked for."""

    def __init__(self, data: Data) -> None:
        self._fields: dict[int, list[int | Data]] = {}
        for count, (field, value) in enumerate(fields(data), 1):
            self._fields.setdefault(field, []).append(value)
            if not count % 4096:
                check_limit("leaves", count, "fields in one record")

    def __contains__(self, field: int) -> bool:
        return field in self._fields

    def number(self, field: int) -> int:
        found = self._fields.get(field, [0])[-1]
        if not isinstance(found, int):
            raise Damaged("a record in it has bytes where a number belongs")
        return found

    def numbers(self, field: int) -> list[int]:
        """A short list of repeated varints, such as a shape."""
        packed = self.varints(field)
        check_limit("leaves", packed.size, "bytes in one list of numbers")
        file, found = io.BytesIO(packed.read()), []
        while file.tell() < packed.size:
            found.append(varint(file))
        return found

    def varints(self, field: int) -> Data:
        """Repeated varints in their packed form, however they are stored."""
        values = self._fields.get(field, [])
        return Data.join(Data.of(encode_varint(each)) if isinstance(each, int) else each for each in values)

    def parts(self, field: int) -> list[Data]:
        """Each value of a field of bytes. Joined, those of a repeated float are its packed form."""
        found = self._fields.get(field, [])
        parts = [each for each in found if not isinstance(each, int)]
        if len(parts) < len(found):
            raise Damaged("a record in it has a number where bytes belong")
        return parts

    def content(self, field: int) -> bytes:
        data = Data.join(self.parts(field))
        if data.size > _SMALL:
            check_limit("header", data.size, "bytes in one name")
        return data.read()

    def text(self, field: int) -> str:
        return self.content(field).decode(errors="backslashreplace")

    def message(self, field: int) -> "Message":
        return Message(Data.join(self.parts(field)))

    def messages(self, field: int) -> list["Message"]:
        return [Message(part) for part in self.parts(field)]


def widened(varints: Data, count: int, width: int) -> Data:
    """`count` packed varints as little-endian integers: the lowest `width` bytes of each."""
    return Data.stream(count * width, partial(_widened_chunks, varints, width))


def _widened_chunks(varints: Data, width: int) -> Iterator[bytes]:
    import numpy as np

    rest = b""
    for chunk in varints.chunks():
        content = np.frombuffer(rest + chunk, "u1")
        ends = np.flatnonzero(content < 0x80) + 1
        if not len(ends):
            raise Damaged("a number in it is too long")
        starts, rest = np.concatenate([[0], ends[:-1]]), content[ends[-1] :].tobytes()
        shifts = 7 * (np.arange(ends[-1]) - np.repeat(starts, ends - starts))
        groups = (content[: ends[-1]] & 0x7F).astype("u8") << shifts.astype("u8")
        yield np.bitwise_or.reduceat(groups, starts).astype(f"<u{width}").tobytes()


def encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def encode_field(field: int, value: int | bytes) -> bytes:
    """A varint, or bytes such as an inner message."""
    if isinstance(value, int):
        return encode_varint(8 * field + _VARINT) + encode_varint(value)
    return encode_varint(8 * field + _BYTES) + encode_varint(len(value)) + value


def encode_fixed32(field: int, value: int) -> bytes:
    return encode_varint(8 * field + _FIXED32) + value.to_bytes(4, "little")
