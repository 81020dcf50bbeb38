"""Lazy rearrangements of elements, each in bounded memory: views, concatenation and element-wise functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Any

from .._limits import check_limit
from .data import CHUNK, PIECE, Access, Cursor, Data, Stream

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Freeing one large block raises glibc's trim threshold, so a chunk's temporaries are not faulted in afresh each time.
bytes(8 * CHUNK)

_PASSES = 16  # a transposed tensor is gathered in this many blocks at most, each a pass over the source


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1] if shape else ()


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def strided(data: Data, width: int, shape: Sequence[int], strides: Sequence[int]) -> Data:
    """The C-order bytes of a view that starts where `data` does. Strides count elements."""
    size = math.prod(shape) * width
    if not size:
        return Data.of(b"")
    axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length != 1]
    shape, strides = tuple(zip(*axes, strict=True)) or ((), ())
    source = data.slice(0, _span(shape, strides) * width)
    if strides == c_strides(shape):
        return source
    check_limit("broadcast", size - source.size, "bytes in a tensor that repeat others")

    def chunks() -> Iterator[bytes]:
        import numpy as np

        most = max(PIECE // 2, size // _PASSES) // width
        for offset, block in _blocks(shape, strides, max(most, 1)):
            out = np.empty(block, f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")
            _gather(source, offset, strides[-len(block) :], out)
            yield from array_chunks(out)

    return Stream(size, chunks, [source])


def _blocks(shape: Sequence[int], strides: Sequence[int], most: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The offset and shape of consecutive blocks of at most `most` elements."""
    row = math.prod(shape[1:])
    if row > most:
        for index in range(shape[0]):
            for offset, block in _blocks(shape[1:], strides[1:], most):
                yield index * strides[0] + offset, block
    else:
        for index in range(0, shape[0], most // row):
            yield index * strides[0], (min(most // row, shape[0] - index), *shape[1:])


def _gather(source: Data, offset: int, strides: Sequence[int], out: NDArray[Any]) -> None:
    """Fill `out`, halving it along its widest axis until the source of a half fits in a chunk."""
    import numpy as np

    width, span = out.itemsize, _span(out.shape, strides)
    if span * width <= 2 * CHUNK or span == 1:
        buffer = source.slice(offset * width, (offset + span) * width).read()
        out[...] = np.ndarray(out.shape, out.dtype, buffer, strides=[stride * width for stride in strides])
        return
    axis = max(range(out.ndim), key=lambda each: strides[each] * (out.shape[each] > 1))
    half = out.shape[axis] // 2
    low, high = np.split(out, [half], axis)
    _gather(source, offset, strides, low)
    _gather(source, offset + half * strides[axis], strides, high)


def array_chunks(array: NDArray[Any]) -> Iterator[bytes]:
    """An array's C-order little-endian bytes, without a copy of the whole."""
    if array.nbytes <= CHUNK or array.ndim == 0:
        yield (array.byteswap() if array.dtype.str[0] == ">" else array).tobytes()
    elif (rows := CHUNK * len(array) // array.nbytes) > 0:
        for start in range(0, len(array), rows):
            yield from array_chunks(array[start : start + rows])
    else:
        for index in range(len(array)):
            yield from array_chunks(array[index, ...])


def interleaved(parts: Sequence[Data], rows: int) -> Data:
    """The first row of each part, then the second of each, and so on: a concatenation along an inner axis."""
    parts = [part for part in parts if part.size]
    if rows <= 1 or len(parts) <= 1:
        return Data.join(parts)
    runs = [part.size // rows for part in parts]

    def chunks() -> Iterator[bytes]:
        import numpy as np

        cursors = [(Cursor(part.chunks()), run) for part, run in zip(parts, runs, strict=True)]
        if batch := CHUNK // sum(runs):
            for start in range(0, rows, batch):
                count = min(batch, rows - start)
                taken = [np.frombuffer(cursor.take(count * run), "u1").reshape(count, run) for cursor, run in cursors]
                yield np.concatenate(taken, axis=1).tobytes()
        else:
            for cursor, run in (each for _ in range(rows) for each in cursors):
                for start in range(0, run, CHUNK):
                    yield cursor.take(min(CHUNK, run - start))

    return Stream(rows * sum(runs), chunks, parts)


class Elementwise(Data):
    """`function` of equally many elements of each input at a time. Any range costs only its own elements."""

    __slots__ = ("_function", "_sources", "_width", "_widths")

    def __init__(self, function: Callable[..., bytes], sources: Sequence[Data], count: int, width: int) -> None:
        self._function, self._sources, self._width, self.size = function, sources, width, count * width
        self._widths = [source.size // max(count, 1) for source in sources]

    def _inputs(self) -> Iterable[Data]:
        return self._sources

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        first, last = start // self._width, -(-stop // self._width)
        cursors = [
            (Cursor(source.chunks(first * width, last * width)), width)
            for source, width in zip(self._sources, self._widths, strict=True)
        ]
        batch = max(CHUNK // max(self._width, *self._widths), 1)
        for index in range(first, last, batch):
            count, at = min(batch, last - index), index * self._width
            yield self._function(*(cursor.take(count * width) for cursor, width in cursors))[
                max(start - at, 0) : stop - at
            ]


def byte_swapped(data: Data, unit: int) -> Data:
    """`data` with the bytes of each `unit` reversed."""

    def swap(chunk: bytes) -> bytes:
        import numpy as np

        return np.frombuffer(chunk, "u1").reshape(-1, unit)[:, ::-1].tobytes()

    return Elementwise(swap, [data], data.size // unit, unit) if unit > 1 else data


def whole(size: int, compute: Callable[[], NDArray[Any]]) -> Data:
    """The bytes of an array that is computed all at once."""
    return Stream(size, lambda: array_chunks(compute()), cost=Access.WHOLE)
