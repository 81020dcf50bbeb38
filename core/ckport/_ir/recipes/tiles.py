"""Putting a tensor together in *tiles*: ranges of its bytes that fit in memory."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ..data import CHUNK, Access, Bytes, Data, in_chunks
from . import copying
from .blocks import Block, Use
from .copying import ForwardReader
from .pieces import AxisIndex, Box, Piece, Shape, boxes

if TYPE_CHECKING:
    from numpy.typing import NDArray

_STREAM = 8 * CHUNK  # the memory that an open stream may hold
_SMALL_TILE = 4 * CHUNK  # where a larger one would save no reading


@dataclass
class _Reading:
    """One reading of a range of a tensor's elements, with the streams that it has open."""

    first: int
    stop: int
    readers: dict[Use, ForwardReader] = field(default_factory=dict)


class Tiled(Data):
    """A tensor's bytes, put together one tile at a time.

    Pieces that lie in their blocks in the tensor's own order, as shards do, are *merged*: a few blocks at a time are
    read side by side as streams, through small tiles.
    """

    __slots__ = ("_index", "_is_merged", "_shape", "_starts", "_width")

    def __init__(self, shape: Shape, width: int, placed: Sequence[tuple[Piece, Block]], tile: int) -> None:
        self._shape, self._width, self.size = shape, width, math.prod(shape) * width
        pieces = [piece._replace(block=block.data) for piece, block in placed]
        ranges = [piece.flat_range(shape) for piece in pieces]
        self._is_merged = (
            all(piece.is_in_order(width) for piece in pieces)
            and all(block.access not in (Access.COSTLY, Access.WHOLE) for _, block in placed)
            and _most_open(ranges) <= tile // _STREAM
        )
        self._starts = _tile_starts(shape, max((_SMALL_TILE if self._is_merged else tile) // width, 1), pieces)
        uses = []
        for piece, (_, block), flat_range in zip(pieces, placed, ranges, strict=True):
            uses.append(Use(block, piece, flat_range, self._in_first_tile(piece, *flat_range)))
            block.add(uses[-1])
        self._index = AxisIndex(uses, 0)

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        import numpy as np

        width = self._width
        reading = _Reading(start // width, -(-stop // width))
        for first, end in self._tiles(reading):
            tile = np.empty((end - first) * width, "u1")
            self._assemble(first, end, tile, reading)
            wanted = tile.data[max(start - first * width, 0) : stop - first * width]
            # The reader holds the last chunk while the next tile is made, and would keep this one alive through it.
            last = (len(wanted) - 1) // CHUNK * CHUNK
            yield from in_chunks(wanted[:last])
            rest = bytes(wanted[last:])
            del tile, wanted
            yield rest

    def fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        width = self._width
        if start % width or stop % width:
            super().fill(start, stop, out)
            return
        reading = _Reading(start // width, stop // width)
        for first, end in self._tiles(reading):
            self._assemble(first, end, out[first * width - start : end * width - start], reading)

    def access(self) -> Access:
        is_held_whole = any(use.block.access is Access.WHOLE for use in self._uses())
        return Access.WHOLE if is_held_whole else Access.COSTLY

    def cuts(self) -> Sequence[int]:
        """Between any two tiles that no stream spans."""
        streams = sorted((use.first, use.stop) for use in self._uses() if self._is_streamed(use))
        found, reach, following = [], 0, 0
        for start in self._starts[1:-1]:
            while following < len(streams) and streams[following][0] < start:
                reach, following = max(reach, streams[following][1]), following + 1
            if reach <= start:
                found.append(start * self._width)
        return found

    def _uses(self) -> list[Use]:
        return self._index.overlapping(0, self._shape[0])

    def _is_streamed(self, use: Use) -> bool:
        return use.block.is_one_stream and (use.in_one_tile or self._is_merged)

    def _in_first_tile(self, piece: Piece, first: int, stop: int) -> Piece:
        shape, tile_end = self._shape, self._starts[bisect_right(self._starts, first)]
        if stop <= tile_end:
            return piece
        parts = (piece.clipped(box) for box in boxes(shape, first, tile_end))
        largest = max(filter(None, parts), key=lambda part: part.count)
        if shape[0] > 1 and largest.shape[1:] != piece.shape[1:] and tile_end - first >= math.prod(shape[1:]):
            return piece.narrowed(0, piece.start[0], piece.start[0] + 1)
        return largest

    def _tiles(self, reading: _Reading) -> Iterator[tuple[int, int]]:
        first, stop = reading.first, reading.stop
        inner = self._starts[bisect_right(self._starts, first) : bisect_right(self._starts, stop - 1)]
        return pairwise([first, *inner, stop]) if stop > first else iter(())

    def _assemble(self, first: int, stop: int, out: NDArray[Any], reading: _Reading) -> None:
        elements = out.view(copying.element(self._width))
        for box in boxes(self._shape, first, stop):
            count = math.prod(box.shape)
            self._fill_box(box, elements[:count].reshape(box.shape), reading)
            elements = elements[count:]
        for use in [use for use in reading.readers if use.stop <= stop]:
            reading.readers.pop(use).finish()

    def _fill_box(self, box: Box, out: NDArray[Any], reading: _Reading) -> None:
        waiting = []
        for use in self._index.overlapping(box.start[0], box.start[0] + box.shape[0]):
            if (part := use.piece.clipped(box)) is None:
                continue
            is_whole_in_pass = reading.first <= use.first and use.stop <= reading.stop
            if use.block.is_one_stream and part is use.piece:
                reader = use.block.reader()
                copying.stream_piece(reader, part, self._width, out, box.start)
                reader.finish()
            elif use.block.is_one_stream and self._is_merged and is_whole_in_pass:
                if use not in reading.readers:
                    reading.readers[use] = use.block.reader()
                copying.stream_piece(reading.readers[use], part, self._width, out, box.start)
            elif use.block.is_read_in_place(use):
                copying.read_piece(part, self._width, out, box.start)
            elif (copies := use.block.copies_for(use, part.count, wait=False)) is not None:
                self._read_copies(copies, box, out)
            else:
                waiting.append((use, part))  # another thread is passing over its block, so take the next
        for use, part in waiting:
            copies = use.block.copies_for(use, part.count, wait=True)
            assert copies is not None
            self._read_copies(copies, box, out)

    def _read_copies(self, copies: AxisIndex[Piece], box: Box, out: NDArray[Any]) -> None:
        for copy in copies.overlapping(box.start[0], box.start[0] + box.shape[0]):
            if (inside := copy.clipped(box)) is not None:
                copying.read_piece(inside, self._width, out, box.start)


def _most_open(ranges: Sequence[tuple[int, int]]) -> int:
    """The greatest number of ranges that have a point in common."""
    count = most = 0
    for _, change in sorted(event for first, stop in ranges for event in ((first, 1), (stop, -1))):
        count += change
        most = max(most, count)
    return most


def _tile_starts(shape: Shape, most: int, pieces: Sequence[Piece]) -> list[int]:
    """The first element of each tile, and the end. Where it can, a tile ends with the pieces in it."""
    count, row = math.prod(shape), math.prod(shape[1:])
    if row > most:
        step = next(inner for axis in range(2, len(shape) + 1) if (inner := math.prod(shape[axis:])) <= most)
        return [*range(0, count, most // step * step), count]
    edges = sorted({*(piece.start[0] for piece in pieces), shape[0]})
    starts, rows = [0], most // row
    while (first := starts[-1]) < shape[0]:
        following = bisect_right(edges, first + rows)
        if edges[following - 1] > first:
            starts.append(edges[following - 1])
        else:  # equal shares of a band that is too large
            left = edges[following] - first
            starts.append(first + math.ceil(left / math.ceil(left / rows)))
    return [first * row for first in starts]
