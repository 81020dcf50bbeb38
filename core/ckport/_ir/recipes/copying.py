"""Moving the elements of pieces out of their block. The block is always read forwards, and each byte once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

from ..data import Cursor, Data
from .pieces import Piece, Shape, c_strides

if TYPE_CHECKING:
    from numpy.typing import NDArray

SLAB = 1 << 21  # bytes of a block that are in memory at a time, while one piece is read in place
_GAP = 1 << 12  # it is cheaper to read across a gap this small than to make another call
_TILE = 256  # elements on a side of a square that a transposition keeps in the cache
_NARROW = 16  # an axis this short gives no rows that are worth a copy of their own
_LINE = 64  # bytes of a cache line


def element(width: int) -> str:
    """A NumPy dtype that only moves bytes."""
    return f"u{width}" if width in (1, 2, 4, 8) else f"V{width}"


def runs(piece: Piece, width: int) -> tuple[list[int], int]:
    """The axes that step from one run of the block to another, outermost first, and the bytes that a run spans."""
    axes = sorted(
        (axis for axis, size in enumerate(piece.shape) if size > 1), key=lambda axis: -abs(piece.strides[axis])
    )
    span = width
    while axes and abs(piece.strides[axes[-1]]) - span <= max(_GAP, span // 16):
        axis = axes.pop()
        span += (piece.shape[axis] - 1) * abs(piece.strides[axis])
    return axes, span


def stream_piece(reader: ForwardReader, piece: Piece, width: int, out: NDArray[Any], origin: Shape) -> None:
    """Copy a piece into `out`, whose first element is at `origin` in the tensor. It lies ahead of the reader."""
    for window in windows([piece], width, SLAB):
        for (_, part), elements in zip(window, read_window(reader, window, width), strict=True):
            copy_elements(_place_of(part, out, origin), elements)


def read_piece(piece: Piece, width: int, out: NDArray[Any], origin: Shape) -> None:
    """Likewise, by reading only the runs of its block that it lies in."""
    import numpy as np

    if piece.count * width <= SLAB and piece.strides == c_strides(piece.shape, width):
        # A tile may be made of thousands of these.
        buffer = np.empty(piece.count * width, "u1")
        piece.block.fill(piece.offset, piece.offset + len(buffer), buffer)
        _place_of(piece, out, origin)[...] = buffer.view(out.dtype).reshape(piece.shape)
        return
    outer, span = runs(piece, width)
    if not outer:
        stream_piece(ForwardReader(piece.block, streams=False), piece, width, out, origin)
        return
    *others, last = outer
    batch = max(SLAB // span, 1)
    for indices in product(*(range(piece.start[axis], piece.start[axis] + piece.shape[axis]) for axis in others)):
        row = piece
        for axis, index in zip(others, indices, strict=True):
            row = row.narrowed(axis, index, index + 1)
        for first in range(row.start[last], row.start[last] + row.shape[last], batch):
            part = row.narrowed(last, first, first + batch)
            if part.shape[last] == 1:
                read_piece(part, width, out, origin)
            else:
                copy_elements(_place_of(part, out, origin), _read_runs(part, width, last, span))


def _read_runs(piece: Piece, width: int, axis: int, span: int) -> NDArray[Any]:
    """The elements of a piece that has a run of `span` bytes for each index of one axis."""
    import numpy as np

    low = piece.narrowed(axis, piece.start[axis], piece.start[axis] + 1).extent(width)[0]
    buffer = np.empty((piece.shape[axis], span), "u1")
    for index, row in enumerate(buffer):
        start = low + index * piece.strides[axis]
        piece.block.fill(start, start + span, row)
    strides = (*piece.strides[:axis], span, *piece.strides[axis + 1 :])
    return np.ndarray(piece.shape, element(width), buffer, piece.offset - low, strides)


#: The parts of pieces that lie together in a block, each with its piece's number.
Window = list[tuple[int, Piece]]


def windows(pieces: Sequence[Piece], width: int, slab: int) -> list[Window]:
    """The steps of one pass over the pieces' block, each of about `slab` bytes."""
    found: defaultdict[int, Window] = defaultdict(list)
    for number, piece in enumerate(pieces):
        for part in _parts(piece, width, slab):
            found[part.extent(width)[0] // slab].append((number, part))
    return [found[position] for position in sorted(found)]


def read_window(reader: ForwardReader, window: Window, width: int) -> list[NDArray[Any]]:
    """The elements of each of its parts."""
    import numpy as np

    lows, highs = zip(*(part.extent(width) for _, part in window), strict=True)
    buffer = reader.read(start := min(lows), max(highs))
    return [np.ndarray(part.shape, element(width), buffer, part.offset - start, part.strides) for _, part in window]


def _parts(piece: Piece, width: int, most: int) -> Iterator[Piece]:
    """A piece, cut across its longest strides until each part spans at most `most` bytes of the block."""
    low, high = piece.extent(width)
    if high - low <= max(most, width):
        yield piece
        return
    axis = max(range(len(piece.shape)), key=lambda axis: abs(piece.strides[axis]) if piece.shape[axis] > 1 else -1)
    rows = max(min(most // abs(piece.strides[axis]), (piece.shape[axis] + 1) // 2), 1)
    for first in range(piece.start[axis], piece.start[axis] + piece.shape[axis], rows):
        yield from _parts(piece.narrowed(axis, first, first + rows), width, most)


class ForwardReader:
    """Gives ranges of a block whose starts never go back. What two of them share is read once.

    One that `streams` reads every byte, so that the block has been checked after `finish`.
    """

    def __init__(self, block: Data, *, streams: bool) -> None:
        import numpy as np

        self._block, self._cursor = block, Cursor(block.buffers(0, block.size)) if streams else None
        self._held: NDArray[Any] = np.empty(0, "u1")
        self._end = 0  # of what has been read

    def read(self, start: int, stop: int) -> NDArray[Any]:
        import numpy as np

        shared = self._held[len(self._held) - max(self._end - start, 0) :]
        if stop <= self._end:
            self._held = shared
            return shared
        self._held = np.empty(stop - start, "u1")
        self._held[: len(shared)] = shared
        self._fill(start + len(shared), stop, self._held[len(shared) :])
        self._end = stop
        return self._held

    def finish(self) -> None:
        self._skip_to(self._block.size)

    def _fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        import numpy as np

        if self._cursor is None:
            self._block.fill(start, stop, out)
            return
        self._skip_to(start)
        for part in self._cursor.parts(stop - start):
            out[: len(part)], out = np.frombuffer(part, "u1"), out[len(part) :]

    def _skip_to(self, offset: int) -> None:
        for _ in self._cursor.parts(offset - self._end) if self._cursor is not None else ():
            pass


def _place_of(part: Piece, out: NDArray[Any], origin: Shape) -> NDArray[Any]:
    return out[
        tuple(
            slice(at - first, at - first + size) for at, first, size in zip(part.start, origin, part.shape, strict=True)
        )
    ]


def copy_elements(target: NDArray[Any], source: NDArray[Any]) -> None:
    """`target[...] = source`. NumPy walks one of the two against its grain, which is slow beyond the cache."""
    fast_in, fast_out = _fastest_axis(source), _fastest_axis(target)
    if fast_in == fast_out or math.prod(source.shape) <= _TILE * _TILE:
        target[...] = source
        return
    rows, columns = source.shape[fast_out], source.shape[fast_in]
    if min(rows, columns) > _NARROW and rows * columns >= _TILE * _TILE // 4:
        _copy_planes(target, source, fast_out, fast_in)
        return
    index: list[Any] = [slice(None)] * source.ndim
    for first_in in range(0, source.shape[fast_in], _TILE):
        index[fast_in] = slice(first_in, first_in + _TILE)
        for first_out in range(0, source.shape[fast_out], _TILE):
            index[fast_out] = slice(first_out, first_out + _TILE)
            target[tuple(index)] = source[tuple(index)]


def _copy_planes(target: NDArray[Any], source: NDArray[Any], fast_out: int, fast_in: int) -> None:
    """Through a scratch tile with padded rows. Rows whose length is a power of two evict each other from the cache."""
    import numpy as np

    target, source = (np.moveaxis(each, (fast_out, fast_in), (-2, -1)) for each in (target, source))
    scratch = np.empty((2 * _TILE, _TILE + max(_LINE // source.itemsize, 1)), source.dtype)
    rows, columns = range(0, source.shape[-2], 2 * _TILE), range(0, source.shape[-1], _TILE)
    for plane, row, column in product(np.ndindex(source.shape[:-2]), rows, columns):
        index = (*plane, slice(row, row + 2 * _TILE), slice(column, column + _TILE))
        part = source[index]
        held = scratch[: part.shape[0], : part.shape[1]]
        held[...] = part
        target[index] = held


def _fastest_axis(array: NDArray[Any]) -> int:
    return min(range(array.ndim), key=lambda axis: abs(array.strides[axis]) if array.shape[axis] > 1 else math.inf)
