"""zarr arrays, versions 2 and 3, as lazy tensors.

An array is a JSON description and a grid of chunks; those at the far edges are padded. In version 3, a chunk may be
a *shard*: a grid of its own, with a table of offsets and lengths and that table's CRC-32C.
"""

import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ckport import Damaged, Data, Error, Tensor, check_limit, dtypes, limit, note

from ..crc32c import crc32c
from ..json_file import parse_json
from . import fallback
from .codecs import DECOMPRESSORS
from .stores import Store

DESCRIPTIONS = (".zarray", "zarr.json")
_LITTLE = ({"name": "bytes", "configuration": {"endian": "little"}}, {"name": "bytes"})
_ABSENT = (1 << 64) - 1
_BLOCK = 1 << 16

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Array:
    """What a description says. Arrays with the same one share it."""

    description: dict[str, Any]
    dtype: str
    shape: Shape
    chunk: Shape
    key: Callable[[Shape], str]  # of the chunk at a position in the grid
    #: A name in `DECOMPRESSORS`, "" for none, or None if only TensorStore can decode a chunk.
    compression: str | None
    inner: Shape | None = None  # of the chunks in a shard

    def size(self, shape: Shape) -> int:
        return math.prod(shape) * dtypes.itemsize(self.dtype)

    @cached_property
    def nbytes(self) -> int:
        return self.size(self.shape)

    @cached_property
    def chunk_nbytes(self) -> int:
        return self.size(self.chunk)

    @cached_property
    def keys(self) -> list[str]:
        """Of every chunk, in C order."""
        counts = _counts(self.shape, self.chunk)
        return [self.key(position) for position in itertools.product(*map(range, counts))]


class Arrays:
    """The arrays of one store. With `every_chunk`, the writer is known to have stored chunks of fill values too."""

    def __init__(self, store: Store, *, every_chunk: bool) -> None:
        self._store, self._every_chunk = store, every_chunk
        self._parsed: dict[bytes, _Array] = {}
        self._inflation, self._header = limit("inflation"), limit("header")

    def open(self, name: str) -> Tensor:
        """Reads only the description. Chunks are looked for when the tensor is first read."""
        for file in DESCRIPTIONS:
            if (found := self._store.get(f"{name}/{file}")) is not None:
                break
        else:
            raise Damaged(f"the array {self._store.name(name)} is missing, or has neither .zarray nor zarr.json")
        if found.size > self._header:
            check_limit("header", found.size, f"bytes in {file}")
        text = found.read()
        if (array := self._parsed.get(text)) is None:
            array = self._parsed[text] = _parse(text, self._store.name(f"{name}/{file}"))
        return Tensor(array.dtype, array.shape, Data.later(array.nbytes, partial(self._assemble, name, array)))

    def _assemble(self, name: str, array: _Array) -> Data:
        if not array.nbytes:
            return Data.of(b"")
        chunks, stored = [], 0
        for within in array.keys:
            packed = self._store.get(key := f"{name}/{within}")
            stored += 0 if packed is None else packed.size
            chunks.append(self._chunk(array, packed, self._store.name(key)))
            size = len(chunks) * array.chunk_nbytes
            if size > stored * self._inflation:  # as arrays of zeros are, so the ratio alone is no reason to refuse
                check_limit("broadcast", size - stored, "bytes in one array beyond those that are stored for it")
        return _join(array.dtype, array.shape, array.chunk, chunks)

    def _chunk(self, array: _Array, packed: Data | None, name: str) -> Data:
        if packed is None:
            return self._fill(array, array.chunk_nbytes, name)
        if array.inner is None:
            return _decode(array, array.chunk_nbytes, packed, name)
        count, size = math.prod(_counts(array.chunk, array.inner)), array.size(array.inner)
        table = packed.read(max(packed.size - 16 * count - 4, 0))
        if len(table) != 16 * count + 4 or crc32c(table[:-4]) != int.from_bytes(table[-4:], "little"):
            raise Damaged(f"the table of the chunk {name} is cut short or does not match its checksum")
        parts = [
            self._fill(array, size, name, listed=True)
            if offset == _ABSENT
            else _decode(array, size, packed.slice(offset, offset + length), name)
            for offset, length in struct.iter_unpack("<QQ", table[:-4])
        ]
        return _join(array.dtype, array.chunk, array.inner, parts)

    def _fill(self, array: _Array, size: int, name: str, *, listed: bool = False) -> Data:
        """What stands for an absent chunk, where its absence is no damage."""
        value = array.description.get("fill_value")
        if value is None or (self._every_chunk and not listed):
            raise Damaged(f"the chunk {name} is missing")
        if not self._store.is_complete and not listed:
            note(f"Chunks that {self._store.directory} lacks count as zeros, which this version of Orbax left out.")
        element = _element(value, array.dtype)

        def repeat() -> Iterator[bytes]:
            for start in range(0, size // len(element), _BLOCK):
                yield element * min(_BLOCK, size // len(element) - start)

        return Data.stream(size, repeat)


def _element(value: Any, dtype: str) -> bytes:
    if str(value) in ("0", "0.0", "False", "[0.0, 0.0]"):
        return bytes(dtypes.itemsize(dtype))
    import numpy as np

    try:
        number = complex(*map(float, value)) if isinstance(value, list) else value
        return np.array(float(number) if isinstance(number, str) else number, dtypes.to_numpy(dtype)).tobytes()
    except (TypeError, ValueError, OverflowError) as error:
        raise Error(f"an array of {dtype} has the fill value {value!r}, which ckport does not read.") from error


def _decode(array: _Array, size: int, packed: Data, name: str) -> Data:
    what = f"the chunk {name}"
    if array.compression is None:
        return Data.stream(size, partial(fallback.decode_chunk, array.description, packed, what))
    if array.compression:
        return Data.stream(size, partial(DECOMPRESSORS[array.compression], packed, what))
    if packed.size != size:
        raise Damaged(f"{what} has {packed.size:,} bytes where {size:,} are expected")
    return packed


def _counts(shape: Shape, chunk: Shape) -> list[int]:
    counts = [-(-size // step) for size, step in zip(shape, chunk, strict=True)]
    check_limit("leaves", math.prod(counts), "chunks in one array")
    return counts


def _join(dtype: str, shape: Shape, chunk: Shape, chunks: Sequence[Data]) -> Data:
    """The C-order bytes of a grid, from its chunks in C order."""
    if shape == chunk:
        return chunks[0]
    parts = [Tensor(dtype, chunk, data) for data in chunks]
    for axis in reversed(range(len(shape))):
        whole, rest = divmod(shape[axis], chunk[axis])
        count = whole + bool(rest)
        rows = [parts[start : start + count] for start in range(0, len(parts), count)]
        parts = [Tensor.concat([*row[:-1], row[-1].slice(axis, 0, rest)] if rest else row, axis) for row in rows]
    return parts[0].data


def _parse(text: bytes, name: str) -> _Array:
    description = parse_json(text, name)
    try:
        if description["zarr_format"] not in (2, 3):
            raise Error(f"{name} has zarr version {description['zarr_format']!r}. Upgrade ckport.")
        array = _version2(description) if description["zarr_format"] == 2 else _version3(description)
        dtypes.itemsize(array.dtype)
        for shape, least in ((array.shape, 0), (array.chunk, 1), (array.inner or array.chunk, 1)):
            if len(shape) != len(array.shape) or any(type(size) is not int or size < least for size in shape):
                raise ValueError
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Damaged(f"{name} does not describe an array") from error
    return array


def _version2(description: dict[str, Any]) -> _Array:
    code = description["dtype"]
    dtype, big_endian = (code, False) if code in dtypes.EXTENDED else dtypes.from_descr(code)
    compression = (description.get("compressor") or {"id": ""})["id"]
    direct = not big_endian and description["order"] == "C" and not description.get("filters")
    key = partial(_key, (), description.get("dimension_separator") or ".")
    shape, chunk = tuple(description["shape"]), tuple(description["chunks"])
    return _Array(description, dtype, shape, chunk, key, compression if direct and _known(compression) else None)


def _version3(description: dict[str, Any]) -> _Array:
    encoding = description["chunk_key_encoding"]
    start, usual = {"default": (("c",), "/"), "v2": ((), ".")}[encoding["name"]]
    key = partial(_key, start, encoding.get("configuration", {}).get("separator", usual))
    shape, chunk = tuple(description["shape"]), tuple(description["chunk_grid"]["configuration"]["chunk_shape"])
    codecs, inner = description["codecs"], None
    match codecs:
        case [{"name": "sharding_indexed", "configuration": {"index_codecs": [table, {"name": "crc32c"}]} as shard}]:
            if table in _LITTLE and shard.get("index_location", "end") == "end":
                codecs, inner = shard["codecs"], tuple(shard["chunk_shape"])
    compression = codecs[1]["name"] if len(codecs) > 1 else ""
    if codecs[0] not in _LITTLE or len(codecs) > 2 or not _known(compression):
        compression, inner = None, None
    return _Array(description, description["data_type"], shape, chunk, key, compression, inner)


def _known(compression: str) -> bool:
    return not compression or compression in DECOMPRESSORS


def _key(start: tuple[str, ...], separator: str, position: Shape) -> str:
    return separator.join([*start, *map(str, position)]) or "0"
