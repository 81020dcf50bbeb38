"""Writing the index of an OCDBT store: a B+tree in one file, and a manifest with its one version.

`ocdbt` describes the encoding. Nothing is compressed, so the bytes do not depend on a library's version.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ckport import Location, Output

from ..common.crc32c import crc32c
from ..common.protobuf import encode_varint
from .ocdbt import DATA, MANIFEST, MANIFEST_MAGIC, NODE_MAGIC, OWN_ID

_LEAF_BYTES = 1 << 18
_ENTRY_BYTES = 24  # more than an entry's numbers take
_CHILDREN = 64
_INDEX_FILE = 0


class Extent(NamedTuple):
    """Bytes in a data file."""

    file: int
    offset: int
    length: int


class _Node(NamedTuple):
    """A node that has been written, with the totals that its parent records."""

    first_key: bytes
    extent: Extent
    keys: int
    tree_bytes: int
    value_bytes: int  # of the values that lie outside the index


def file_name(number: int) -> str:
    """TensorStore names a data file by 128 random bits. These are counted, and the first holds the index."""
    return f"{DATA}/{number:032x}"


def write_index(values: Mapping[bytes, bytes | Extent], directory: Location) -> None:
    """There must be at least one value."""
    with (directory / file_name(_INDEX_FILE)).create() as out:
        level = [_write_leaf(keys, [values[key] for key in keys], out) for keys in _keys_by_leaf(values)]
        height = 0
        while len(level) > 1:
            height += 1
            groups = (level[start : start + _CHILDREN] for start in range(0, len(level), _CHILDREN))
            level = [_write_interior(children, height, out) for children in groups]
    with (directory / MANIFEST).create() as out:
        out.write(_framed(MANIFEST_MAGIC, _manifest(level[0], height)))


def _keys_by_leaf(values: Mapping[bytes, bytes | Extent]) -> Iterator[list[bytes]]:
    keys: list[bytes] = []
    used = 0
    for key in sorted(values):
        value = values[key]
        size = _ENTRY_BYTES + len(key) + (len(value) if isinstance(value, bytes) else 0)
        if keys and used + size > _LEAF_BYTES:
            yield keys
            keys, used = [], 0
        keys.append(key)
        used += size
    yield keys


def _write_leaf(keys: list[bytes], values: list[bytes | Extent], out: Output) -> _Node:
    outside = [value for value in values if isinstance(value, Extent)]
    places = {file: place for place, file in enumerate(sorted({value.file for value in outside}))}
    columns = [
        bytes([0]),  # the height
        _file_table(list(places)),
        _names(keys),
        _numbers([value.length if isinstance(value, Extent) else len(value) for value in values]),
        bytes(isinstance(value, Extent) for value in values),
        _numbers([places[value.file] for value in outside]),
        _numbers([value.offset for value in outside]),
        *(value for value in values if isinstance(value, bytes)),
    ]
    extent = _append(columns, out)
    return _Node(keys[0], extent, len(keys), extent.length, sum(value.length for value in outside))


def _write_interior(children: list[_Node], height: int, out: Output) -> _Node:
    keys = _names([child.first_key for child in children], marked=True)  # a child's own keys are written in full
    extent = _append([bytes([height]), _file_table([_INDEX_FILE]), keys, _references(children)], out)
    return _Node(
        children[0].first_key,
        extent,
        keys=sum(child.keys for child in children),
        tree_bytes=extent.length + sum(child.tree_bytes for child in children),
        value_bytes=sum(child.value_bytes for child in children),
    )


def _manifest(root: _Node, height: int) -> list[bytes]:
    # The settings are for whoever adds to the store. Orbax refuses to open one that does not have its own.
    settings = [
        OWN_ID,
        _numbers([0, 1024, 100_000_000]),  # one manifest; the most bytes of a value inside a node, and of a node
        bytes([4]),  # the logarithm of the version tree's arity
        _numbers([1]) + bytes(4),  # zstd, at its default level
    ]
    version = [
        _numbers([1, 1]),  # one version, with the number 1
        bytes([height]),
        _references([root]),
        (1).to_bytes(8, "little"),  # its time
    ]
    return [*settings, _file_table([_INDEX_FILE]), *version, _numbers([0])]  # no older versions


def _references(nodes: list[_Node]) -> bytes:
    rows = [(0, node.extent.offset, node.extent.length, node.keys, node.tree_bytes, node.value_bytes) for node in nodes]
    return b"".join(map(_numbers, zip(*rows, strict=True)))


def _append(columns: list[bytes], out: Output) -> Extent:
    offset = out.tell()
    out.write(_framed(NODE_MAGIC, columns))
    return Extent(_INDEX_FILE, offset, out.tell() - offset)


def _framed(magic: bytes, columns: list[bytes]) -> bytes:
    body = b"".join([_numbers([0, 0]), *columns])  # the version, and no compression
    content = magic + (len(magic) + 8 + len(body) + 4).to_bytes(8, "little") + body
    return content + crc32c(content).to_bytes(4, "little")


def _file_table(files: list[int]) -> bytes:
    return _names([file_name(number).encode() for number in files], marked=True)


def _names(names: list[bytes], *, marked: bool = False) -> bytes:
    """A count and a column of names. If it is `marked`, each has the position 0."""
    shared = [_shared_length(before, name) for before, name in pairwise([b"", *names])]
    own = [name[length:] for name, length in zip(names, shared, strict=True)]
    marks = bytes(len(names)) if marked else b""
    return b"".join([_numbers([len(names)]), _numbers(shared[1:]), _numbers(list(map(len, own))), marks, *own])


def _shared_length(first: bytes, second: bytes) -> int:
    """Of their common prefix. As numbers, they differ from the highest bit that is set in their XOR."""
    length = min(len(first), len(second))
    difference = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    return length - (difference.bit_length() + 7) // 8


def _numbers(numbers: Sequence[int]) -> bytes:
    if max(numbers, default=0) <= 0x7F:
        return bytes(numbers)
    return b"".join(map(encode_varint, numbers))
