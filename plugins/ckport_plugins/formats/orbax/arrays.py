"""Writing a tree's arrays as zarr2: in chunks in the data files of an OCDBT store, or as a plain directory each."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial

from ckport import Location, Output, Tensor, dtypes

from ...tensors import scalar
from .chunking import Chunk, Grid, Shape, chunk_key, grid_for
from .codecs import LEVEL, zstd_frame
from .indexing import Extent, file_name, write_index

Number = bool | int | float

_FILE_SIZE = 1_000_000_000


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How the arrays are stored."""

    ocdbt: bool = True
    zstd: bool = False
    file_size: int | None = None  # the most bytes of chunks in one data file, before compression


def write_arrays(arrays: Mapping[str, Tensor | Number], directory: Location, encoding: Encoding) -> None:
    """`arrays` are by name. There must be at least one."""
    if not encoding.ocdbt:
        for name, leaf in arrays.items():
            _write_plain(leaf if isinstance(leaf, Tensor) else scalar(leaf), directory / name, encoding.zstd)
        return
    tensors = {name: leaf for name, leaf in arrays.items() if isinstance(leaf, Tensor)}
    with ExitStack() as stack:
        packer = _Packer(directory, _FILE_SIZE if encoding.file_size is None else encoding.file_size, stack)
        if encoding.zstd:
            packer.compress(tensors)
        else:
            packer.copy(tensors)
    for name, leaf in arrays.items():
        if not isinstance(leaf, Tensor):  # a number is at hand even in a dry run, so it can lie in the index
            tensor = scalar(leaf)
            packer.values[f"{name}/.zarray".encode()] = _description(tensor.dtype, (), (), False)
            packer.values[f"{name}/{chunk_key(())}".encode()] = tensor.data.read()
    write_index(packer.values, directory)


def _write_plain(tensor: Tensor, directory: Location, zstd: bool) -> None:
    with (directory / ".zarray").create() as out:
        out.write(_description(tensor.dtype, tensor.shape, tensor.shape, zstd))
    with (directory / chunk_key((0,) * len(tensor.shape))).create(compress="zst" if zstd else None) as out:
        out.write_tensor(tensor)


class _Packer:
    """Fills one data file after another, and collects the values of their index. `stack` holds the open file.

    Files are cut by the sizes before compression, so that a dry run finds the same ones.
    """

    def __init__(self, directory: Location, file_size: int, stack: ExitStack) -> None:
        self._directory, self._file_size, self._stack = directory, file_size, stack
        self._file = self._used = 0
        self._out: Output | None = None
        self.values: dict[bytes, bytes | Extent] = {}

    def copy(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            prefix, grid = self._describe(name, tensor, zstd=False)
            for out, chunks in self._by_file(grid):
                first = out.tell()
                for number, chunk in enumerate(chunks):
                    self.values[prefix + chunk.key] = Extent(self._file, first + number * grid.nbytes, grid.nbytes)
                _copy_chunks(tensor, chunks, out)

    def compress(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            prefix, grid = self._describe(name, tensor, zstd=True)
            for out, chunks in self._by_file(grid):
                at, edges = out.tell(), [chunks[0].start, *(chunk.stop for chunk in chunks)]
                sizes = out.write_encoded(tensor, edges, partial(_padded_frame, grid.nbytes))
                for chunk, size in zip(chunks, sizes, strict=True):
                    self.values[prefix + chunk.key] = Extent(self._file, at, size)
                    at += size

    def _describe(self, name: str, tensor: Tensor, *, zstd: bool) -> tuple[bytes, Grid]:
        prefix, grid = f"{name}/".encode(), grid_for(tensor.shape, dtypes.itemsize(tensor.dtype))
        self.values[prefix + b".zarray"] = _description(tensor.dtype, tensor.shape, grid.shape, zstd)
        return prefix, grid

    def _by_file(self, grid: Grid) -> Iterator[tuple[Output, Sequence[Chunk]]]:
        """An array's chunks, with the file for each run of them. Only one that no file could hold is divided."""
        left, whole = grid.chunks, grid.nbytes * len(grid.chunks)
        needed = whole if whole <= self._file_size else grid.nbytes
        while left:
            if self._out is None or self._used + needed > self._file_size:
                self._stack.close()
                self._file, self._used = self._file + 1, 0
                self._out = self._stack.enter_context((self._directory / file_name(self._file)).create())
            count = max((self._file_size - self._used) // grid.nbytes, 1)
            taken, left = left[:count], left[count:]
            self._used += len(taken) * grid.nbytes
            yield self._out, taken


def _copy_chunks(tensor: Tensor, chunks: Sequence[Chunk], out: Output) -> None:
    """In as few ranges as the padding allows, since a source that streams is then read straight through."""
    start = chunks[0].start
    for chunk in chunks:
        if chunk.padding or chunk is chunks[-1]:
            out.write_tensor(tensor, start, chunk.stop)
            start = chunk.stop
        if chunk.padding:
            out.write(bytes(chunk.padding))


def _padded_frame(size: int, chunk: bytes) -> bytes:
    return zstd_frame(chunk.ljust(size, b"\0"))


@lru_cache(256)
def _description(dtype: str, shape: Shape, chunk: Shape, zstd: bool) -> bytes:
    description = {
        "chunks": chunk,
        "compressor": {"id": "zstd", "level": LEVEL} if zstd else None,
        "dimension_separator": ".",
        "dtype": dtypes.to_descr(dtype) or dtype,
        "fill_value": None,
        "filters": None,
        "order": "C",
        "shape": shape,
        "zarr_format": 2,
    }
    return json.dumps(description, separators=(",", ":")).encode()
