"""zarr arrays, versions 2 and 3, as lazy tensors.

An array is a JSON description and a grid of chunks; those at the far edges are padded. In version 3, a chunk may be
a *shard*: a grid of its own, with a table of offsets and lengths and that table's CRC-32C.
"""

import copy
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

from ckport import Damaged, Data, Error, Tensor, check_limit, dtypes, limit, note

from ...tensors import ceil_div, repeated_data
from ..common.crc32c import crc32c
from ..common.json_file import parse_json
from . import fallback
from .chunking import Shape
from .codecs import DECOMPRESSORS
from .stores import Store

DESCRIPTIONS = (".zarray", "zarr.json")
_LITTLE = ({"name": "bytes", "configuration": {"endian": "little"}}, {"name": "bytes"})
_PLAIN_TABLES = [[layout, {"name": "crc32c"}] for layout in _LITTLE]
_ABSENT = (1 << 64) - 1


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

    @property
    def fill_value(self) -> Any:
        return self.description.get("fill_value")

    @cached_property
    def nbytes(self) -> int:
        return self.size(self.shape)

    @cached_property
    def chunk_nbytes(self) -> int:
        return self.size(self.chunk)

    @cached_property
    def is_stored_as_it_is(self) -> bool:
        """Whether its chunks, one after another, are its bytes in C order, with any padding at the end."""
        if self.compression != "" or self.inner is not None or not self.nbytes:
            return False
        cut = [axis for axis, size in enumerate(self.shape) if self.chunk[axis] != size]
        if not cut:
            return True
        is_padded_once = self.shape[cut[-1]] % self.chunk[cut[-1]] == 0 or math.prod(self.shape[: cut[-1]]) == 1
        return math.prod(self.chunk[: cut[-1]]) == 1 and is_padded_once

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

    def has(self, name: str) -> bool:
        return any(self._store.get(f"{name}/{file}") is not None for file in DESCRIPTIONS)

    def open(self, name: str) -> Tensor:
        """Reads only the description."""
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
        if self._store.reuses_names:
            return Tensor(array.dtype, array.shape, self._find_now(name, array))
        return Tensor(array.dtype, array.shape, Data.later(array.nbytes, partial(self._assemble, name, array, None)))

    def _find_now(self, name: str, array: _Array) -> Data:
        """Opens the array's files, so that replacing them later is an error."""
        try:
            if array.is_stored_as_it_is:
                keys = [f"{name}/{key}" for key in array.keys]
                if (whole := self._store.get_adjacent(keys, array.chunk_nbytes)) is not None:
                    return whole if whole.size == array.nbytes else whole.slice(0, array.nbytes)
            return Data.later(array.nbytes, partial(self._assemble, name, array, self._find_chunks(name, array)))
        except Error as error:  # only reading this tensor fails; the others can still be listed and read
            return Data.later(array.nbytes, partial(_fail, error))

    def _assemble(self, name: str, array: _Array, found: list[Data | None] | None) -> Data:
        if not array.nbytes:
            return Data.of(b"")
        stored = zip(array.keys, found or self._find_chunks(name, array), strict=True)
        chunks = [self._chunk(array, packed, self._store.name(f"{name}/{key}")) for key, packed in stored]
        return _join(array.dtype, array.shape, array.chunk, chunks)

    def _find_chunks(self, name: str, array: _Array) -> list[Data | None]:
        """Each chunk as it is stored, or None for one that is left to the fill value. Nothing is read."""
        chunks, stored = [], 0
        for within in array.keys if array.nbytes else ():
            packed = self._store.get(key := f"{name}/{within}")
            if packed is None and (self._every_chunk or array.fill_value is None):
                raise Damaged(f"the chunk {self._store.name(key)} is missing")
            stored += 0 if packed is None else packed.size
            chunks.append(packed)
            size = len(chunks) * array.chunk_nbytes
            if size > stored * self._inflation:  # as arrays of zeros are, so the ratio alone is no reason to refuse
                check_limit("broadcast", size - stored, "bytes in one array beyond those that are stored for it")
        return chunks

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
        if array.fill_value is None:
            raise Damaged(f"the chunk {name} is missing")
        if not self._store.is_complete and not listed:
            note(f"Chunks that {self._store.directory} lacks count as zeros, which this version of Orbax left out.")
        element = _element(array.fill_value, array.dtype)
        return repeated_data(Data.of(element), size // len(element))


def _fail(error: Error) -> NoReturn:
    raise copy.deepcopy(error)  # whoever catches it adds to its fields


def _element(value: Any, dtype: str) -> bytes:
    if str(value) in ("0", "0.0", "False", "[0.0, 0.0]"):
        return bytes(dtypes.itemsize(dtype))
    import numpy as np

    unknown = Error(f"an array of {dtype} has the fill value {value!r}, which ckport does not read.")
    is_complex = isinstance(value, list) and dtype.startswith("complex")
    if dtype not in dtypes.STANDARD | dtypes.EXTENDED or not (is_complex or isinstance(value, int | float | str)):
        raise unknown
    try:
        number = complex(*map(float, value)) if is_complex else float(value) if isinstance(value, str) else value
    except (TypeError, ValueError, OverflowError) as error:
        raise unknown from error
    try:
        return np.array(number, dtypes.to_numpy(dtype)).tobytes()
    except (TypeError, ValueError, OverflowError) as error:
        raise unknown from error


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
    counts = [ceil_div(size, step) for size, step in zip(shape, chunk, strict=True)]
    check_limit("leaves", math.prod(counts), "chunks in one array")
    return counts


def _join(dtype: str, shape: Shape, chunk: Shape, chunks: Sequence[Data]) -> Data:
    """The C-order bytes of a grid, from its chunks in C order."""
    if shape == chunk:
        return chunks[0]
    starts = itertools.product(*(range(0, size, step) for size, step in zip(shape, chunk, strict=True)))
    pieces = []
    for start, data in zip(starts, chunks, strict=True):
        piece = Tensor(dtype, chunk, data)
        for axis, first in enumerate(start):
            if first + chunk[axis] > shape[axis]:
                piece = piece.slice(axis, 0, shape[axis] - first)
        pieces.append((start, piece))
    return Tensor.from_pieces(dtype, shape, pieces).data


def _parse(text: bytes, name: str) -> _Array:
    match description := parse_json(text, name):
        case {"zarr_format": 2}:
            array = _version2(description)
        case {"zarr_format": 3}:
            array = _version3(description)
        case {"zarr_format": version}:
            raise Error(f"{name} has zarr version {version!r}", remedy="Upgrade ckport.")
        case _:
            array = None
    if array is None:
        raise Damaged(f"{name} does not describe an array")
    dtypes.itemsize(array.dtype)
    for shape, least in ((array.shape, 0), (array.chunk, 1), (array.chunk if array.inner is None else array.inner, 1)):
        if len(shape) != len(array.shape) or any(type(size) is not int or size < least for size in shape):
            raise Damaged(f"the shapes in {name} do not make a grid of chunks")
    return array


def _version2(description: dict[str, Any]) -> _Array | None:
    match description, description.get("compressor") or {"id": ""}, description.get("dimension_separator") or ".":
        case {"dtype": str(code), "order": order, "shape": [*shape], "chunks": [*chunk]}, {"id": str(codec)}, str(sep):
            dtype, big_endian = (code, False) if code in dtypes.EXTENDED else dtypes.from_descr(code)
            direct = not big_endian and order == "C" and not description.get("filters") and _known(codec)
            key = partial(_key, (), sep)
            return _Array(description, dtype, tuple(shape), tuple(chunk), key, codec if direct else None)
    return None


def _version3(description: dict[str, Any]) -> _Array | None:
    match description:
        case {
            "data_type": str(dtype),
            "shape": [*shape],
            "chunk_grid": {"configuration": {"chunk_shape": [*chunk]}},
            "chunk_key_encoding": {"name": "default" | "v2"} as encoding,
            "codecs": [*codecs],
        } if key := _key_function(encoding):
            return _Array(description, dtype, tuple(shape), tuple(chunk), key, *_encoding(codecs))
    return None


def _key_function(encoding: dict[str, Any]) -> Callable[[Shape], str] | None:
    start, usual = (("c",), "/") if encoding["name"] == "default" else ((), ".")
    settings = encoding.get("configuration", {})
    separator = settings.get("separator", usual) if isinstance(settings, dict) else None
    return partial(_key, start, separator) if isinstance(separator, str) else None


def _encoding(codecs: list[Any]) -> tuple[str | None, Shape | None]:
    """The `compression` and the `inner` shape of an `_Array` with these codecs."""
    inner = None
    match codecs:
        case [{"name": "sharding_indexed", "configuration": {"codecs": [*within], "chunk_shape": [*shape]} as shard}]:
            if shard.get("index_codecs") in _PLAIN_TABLES and shard.get("index_location", "end") == "end":
                codecs, inner = within, tuple(shape)
    match codecs:
        case [layout] if layout in _LITTLE:
            return "", inner
        case [layout, {"name": str(compression)}] if layout in _LITTLE and compression in DECOMPRESSORS:
            return compression, inner
    return None, None


def _known(compression: str) -> bool:
    return not compression or compression in DECOMPRESSORS


def _key(start: tuple[str, ...], separator: str, position: Shape) -> str:
    return separator.join([*start, *map(str, position)]) or "0"
