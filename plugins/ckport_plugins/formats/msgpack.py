"""The msgpack codec, with the extension types of Flax and Orbax. Public: other formats may build on it.

Extension 1 is an array and 3 a NumPy scalar, both msgpack `[shape, dtype name, C-order bytes]`; 2 is a complex
`[real, imaginary]`; 4 is a tuple. An array over 1 GiB is `{"__msgpack_chunked_array__": true, "shape": {"0": …},
"chunks": {"0": flat array, …}}`. The msgpack library can only copy payloads, so it writes but does not read here.
"""

import struct
from typing import Any

from ckport import Damaged, Data, Error, Location, Node, Output, Tensor, check_limit, dtypes, limit

from .common.item_limit import ItemLimit

__all__ = ["DTYPES", "holds_value", "looks_like_msgpack", "read_msgpack", "write_msgpack"]

#: The dtypes whose names NumPy can look up once JAX is imported.
DTYPES = dtypes.STANDARD | dtypes.EXTENDED

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"
_LARGEST_ARRAY = 1 << 30
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + index: struct.Struct(f">{code}") for index, code in enumerate("fdBHIQbhiq")}
_SIZED = {
    **{0xC4 + index: ("bin", 1 << index) for index in range(3)},
    **{0xC7 + index: ("ext", 1 << index) for index in range(3)},
    **{0xD9 + index: ("str", 1 << index) for index in range(3)},
    **{0xDC + index: ("array", 2 << index) for index in range(2)},
    **{0xDE + index: ("map", 2 << index) for index in range(2)},
}
_FIXED = {
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("array", size) for size in range(16)},
    **{0xA0 + size: ("str", size) for size in range(32)},
    **{0xD4 + index: ("ext", 1 << index) for index in range(5)},
}


class _CutShort(Damaged):
    def __init__(self) -> None:
        super().__init__("it is cut short")


def read_msgpack(data: Data, *, file: Location | None = None) -> Any:
    """The tree in `data`: dicts, lists, tuples, plain values, and tensors that stay in the file.

    The larger the `file` that it comes from, the more values it may hold.
    """
    parser = _Parser(data, file)
    tree = parser.value(0)
    if parser.file.tell() != data.size:
        raise Damaged(f"it has {data.size - parser.file.tell():,} bytes after its end")
    return tree


def looks_like_msgpack(head: bytes) -> bool:
    """Whether a file can be a tree that starts like this. The format has no magic number."""
    if not head:
        return False
    kind, size = _FIXED.get(head[0]) or _SIZED.get(head[0]) or ("", 0)
    if kind not in ("map", "array", "ext") or (size == 0 and len(head) > 1):
        return False
    parser = _Parser(Data.of(head))
    try:
        parser.value(0)
    except Error as error:
        is_broken = isinstance(error, Damaged) and not isinstance(error, _CutShort)
        return parser.has_arrays or (parser.has_names and not is_broken)
    return parser.has_arrays or parser.file.tell() == len(head)


class _Parser:
    def __init__(self, data: Data, file: Location | None = None) -> None:
        self.data, self.file = data, data.open()
        self.has_names = self.has_arrays = False
        self._names: dict[str, str] = {}  # the rows of a log all have the same
        self._deepest, self._longest = limit("depth"), limit("header")
        self._items, self._item_limit = 0, ItemLimit(file)

    def _take(self, size: int) -> bytes:
        if size > self.data.size:
            raise _CutShort
        if size > self._longest:
            check_limit("header", size, "bytes in one plain value")
        found = self.file.read(size)
        if len(found) < size:
            raise _CutShort
        return found

    def _start(self) -> tuple[str, Any]:
        """The next item's kind and size, or "value" and the value."""
        first = self.file.read(1)
        if not first:
            raise _CutShort
        tag = first[0]
        if tag < 0x80 or tag >= 0xE0:
            return "value", tag if tag < 0x80 else tag - 256
        if tag in _FIXED:
            return _FIXED[tag]
        if tag in _SIZED:
            kind, width = _SIZED[tag]
            return kind, int.from_bytes(self._take(width))
        if tag in _NUMBERS:
            return "value", _NUMBERS[tag].unpack(self._take(_NUMBERS[tag].size))[0]
        if tag in _CONSTANTS:
            return "value", _CONSTANTS[tag]
        raise Damaged(f"byte {self.file.tell() - 1:,} is not msgpack")

    def value(self, depth: int) -> Any:
        kind, size = self._start()
        if kind == "value":
            return size
        if kind == "str":
            try:
                return self._take(size).decode()
            except UnicodeDecodeError:
                raise Damaged(f"the text before byte {self.file.tell():,} is not UTF-8") from None
        if kind == "bin":
            return self._take(size)
        if depth > self._deepest:
            check_limit("depth", depth, "levels of nesting")
        if kind == "ext":
            return self._extension(size, depth + 1)
        self._items += size
        self._item_limit.check(self._items)
        return self._map(size, depth + 1) if kind == "map" else [self.value(depth + 1) for _ in range(size)]

    def _map(self, size: int, depth: int) -> Any:
        found = {}
        for _ in range(size):
            key = self.value(depth)
            if not isinstance(key, str | int | bytes) or key in found or (depth == 1 and key == 0 and self.has_names):
                raise Damaged(f"the key before byte {self.file.tell():,} is repeated or not a name")
            self.has_names |= isinstance(key, str)
            found[self._names.setdefault(key, key) if size < 16 and type(key) is str else key] = self.value(depth)
        return _unchunk(found) if _CHUNKED in found else found

    def _extension(self, size: int, depth: int) -> Any:
        code, end = self._take(1)[0], self.file.tell() + size
        if code in (_ARRAY, _SCALAR):
            value: Any = self._array()
        elif code == _COMPLEX:
            match self.value(depth):
                case [float(real) | int(real), float(imaginary) | int(imaginary)]:
                    value = complex(real, imaginary)
                case _:
                    raise Damaged(f"the complex number before byte {end:,} is malformed")
        elif code == _TUPLE and isinstance(items := self.value(depth), list):
            value = tuple(items)
        else:
            raise Error(
                f"it holds msgpack extension type {code}, which is not one of Flax's or Orbax's",
                remedy="Load it with the program that saved it, and save its arrays with numpy.savez.",
            )
        if self.file.tell() != end:
            raise Damaged(f"the item that ends at byte {end:,} has the wrong length")
        return value

    def _array(self) -> Tensor:
        kind, rank = self._start() if self._start() == ("array", 3) else ("", 0)
        if kind != "array" or rank > 64:
            raise Damaged(f"the array at byte {self.file.tell():,} is malformed")
        shape = [self._start()[1] for _ in range(rank)]
        (name_kind, length), start = self._start(), self.file.tell()
        name = self._take(length).decode("latin-1") if name_kind in ("str", "bin") else None
        kind, size = self._start()
        if name is None or kind not in ("bin", "str"):
            raise Damaged(f"the array at byte {start:,} is malformed")
        self.has_arrays, start = True, self.file.tell()
        self.file.seek(size, 1)
        return Tensor(name, shape, self.data.slice(start, start + size))


def _unchunk(node: dict[Any, Any]) -> Tensor:
    chunks, shape = _in_order(node.get("chunks")), _in_order(node.get("shape"))
    is_flat = chunks and all(isinstance(chunk, Tensor) and len(chunk.shape) == 1 for chunk in chunks)
    if not is_flat or len({chunk.dtype for chunk in chunks}) > 1:
        raise Damaged("a chunked array's chunks are not flat arrays of one type")
    return Tensor(chunks[0].dtype, shape, Data.join(chunk.data for chunk in chunks))


def _in_order(items: Any) -> list[Any]:
    """A sequence, which Flax stores as a map with the keys "0", "1" and so on."""
    if isinstance(items, list | tuple):
        return list(items)
    if not isinstance(items, dict) or items.keys() != set(map(str, range(len(items)))):
        raise Damaged("a chunked array lacks its shape or some of its chunks")
    return [items[str(index)] for index in range(len(items))]


def holds_value(value: object) -> bool:
    """Whether msgpack can hold a plain value."""
    if isinstance(value, str):
        return value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value)
    return not isinstance(value, int) or -(1 << 63) <= value < 1 << 64


def write_msgpack(tree: Any, out: Output) -> None:
    """Write `Node`s, dicts, lists, plain values and tensors. A `Node` of a sequence kind becomes an array."""
    from msgpack import ExtType, Packer

    packer = Packer()

    def array(tensor: Tensor, shape: tuple[int, ...], start: int, stop: int) -> None:
        head = b"\x93" + packer.pack(shape) + packer.pack(tensor.dtype) + _sized(0xC4, stop - start)
        size = len(head) + stop - start
        out.write((bytes([0xD3 + size.bit_length()]) if size in (8, 16) else _sized(0xC7, size)) + b"\x01" + head)
        out.write_tensor(tensor, start, stop)

    def chunked(tensor: Tensor) -> None:
        width, starts = dtypes.itemsize(tensor.dtype), range(0, tensor.nbytes, _LARGEST_ARRAY)
        shape = {str(axis): size for axis, size in enumerate(tensor.shape)}
        out.write(b"\x83" + b"".join(map(packer.pack, (_CHUNKED, True, "shape", shape, "chunks"))))
        out.write(packer.pack_map_header(len(starts)))
        for index, start in enumerate(starts):
            stop = min(start + _LARGEST_ARRAY, tensor.nbytes)
            out.write(packer.pack(str(index)))
            array(tensor, ((stop - start) // width,), start, stop)

    def write(value: Any) -> None:
        if isinstance(value, Tensor) and value.nbytes > _LARGEST_ARRAY:
            chunked(value)
        elif isinstance(value, Tensor):
            array(value, value.shape, 0, value.nbytes)
        elif isinstance(value, list) or (isinstance(value, Node) and value.kind.is_sequence):
            out.write(packer.pack_array_header(len(value)))
            for child in value.values() if isinstance(value, Node) else value:
                write(child)
        elif isinstance(value, dict):
            if _CHUNKED in value:
                raise Error(f"Flax keeps the key {_CHUNKED} for itself", remedy="Rename it.")
            out.write(packer.pack_map_header(len(value)))
            for key, child in value.items():
                out.write(packer.pack(key))
                write(child)
        elif isinstance(value, complex):
            out.write(packer.pack(ExtType(_COMPLEX, packer.pack((value.real, value.imag)))))
        else:
            out.write(packer.pack(value))

    write(tree)


def _sized(tag: int, size: int) -> bytes:
    """The shortest of three tags that count with 1, 2 and 4 bytes."""
    if size <= 0xFF:
        return struct.pack(">BB", tag, size)
    if size <= 0xFFFF:
        return struct.pack(">BH", tag + 1, size)
    return struct.pack(">BI", tag + 2, size)
