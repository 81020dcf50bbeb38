"""Deciding how each piece is read, once all that will be read is known.

A tensor is put together in *tiles*: ranges of its bytes that fit in memory. A piece is read in place if that reads
its block once, in runs that are long enough. Otherwise one pass over the block writes all the pieces that lie in it to
a temporary file, each in its tensor's order, and the tiles are read from there.
"""

from __future__ import annotations

import math
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from .. import spool
from ..data import CHUNK, Access, Bytes, Data, Range, in_chunks
from ..errors import Error
from . import copying
from .pieces import AxisIndex, Box, Piece, Shape, boxes

if TYPE_CHECKING:
    from numpy.typing import NDArray

TILE = 1 << 25
#: The shortest run that is worth a read of its own.
_SHORTEST_RUN = {Access.LOCAL: 1 << 14, Access.COSTLY: 1 << 19}
_TINY = 1 << 14  # a block that may be read any number of times


class Plan:
    """The reading of some tensors. Pass each to `planned` before any is read, and call `finish` at the end."""

    def __init__(self, tile: int = TILE) -> None:
        self.tile = tile
        self._planned: dict[Data, Data] = {}
        self._blocks: dict[tuple[Data, int], _Block] = {}
        self._unverified: dict[Data, object] = {}
        self.tensor: object = None  # the one that is being planned, which an error is then blamed on

    def planned(self, data: Data, tile: int) -> Data:
        if type(data) is Range:
            return data
        if data in self._planned:
            return self._planned[data]
        if (found := data.planned(self, tile)) is not data:
            self._planned[data] = found
        return found

    def verify_later(self, data: Data) -> None:
        self._unverified.setdefault(data, self.tensor)

    def finish(self) -> None:
        """Check the checksums of the blocks of which only parts were wanted."""
        while self._unverified:
            data, tensor = self._unverified.popitem()
            try:
                data.verify()
            except Error as error:
                error.tensor = tensor
                raise

    def tiled(self, shape: Shape, width: int, pieces: Sequence[Piece], tile: int) -> Data:
        cuts = _tile_starts(shape, max(max(tile, CHUNK) // width, 1), pieces)
        uses = []
        for piece in pieces:
            if (key := (piece.block, width)) not in self._blocks:
                # A block that is itself put together gets small tiles, since any part of it may be asked for.
                self._blocks[key] = _Block(self.planned(piece.block, CHUNK), width, self.tile // 4)
            uses.append(self._blocks[key].use(piece, shape, cuts))
        return Tiled(shape, width, uses, cuts)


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


class _Use:
    """A piece, and what the plan has found out about it."""

    __slots__ = ("block", "copies", "in_one_tile", "piece", "sample", "shape", "start", "unread")

    def __init__(self, block: _Block, piece: Piece, in_one_tile: bool, sample: Piece) -> None:
        self.block, self.piece, self.start, self.shape = block, piece, piece.start, piece.shape
        self.in_one_tile, self.sample = in_one_tile, sample  # the sample is as much of it as one tile takes
        self.copies: list[Piece] | None = None  # in the temporary file, until all of it has been read
        self.unread = piece.count


class _Block:
    """A block, and every use that is made of it."""

    def __init__(self, data: Data, width: int, slab: int) -> None:
        self._data, self._width, self._slab = data, width, slab
        self._access = data.access()
        self._uses: list[_Use] = []
        self.lock = threading.Lock()

    def use(self, piece: Piece, shape: Shape, cuts: list[int]) -> _Use:
        piece = piece._replace(block=self._data)
        first, stop = piece.flat_range(shape)
        tile_end = cuts[bisect_right(cuts, first)]
        sample = piece
        if stop > tile_end:
            parts = (piece.clipped(box) for box in boxes(shape, first, tile_end))
            sample = max(filter(None, parts), key=lambda part: part.count)
            if shape[0] > 1 and sample.shape[1:] != piece.shape[1:] and tile_end - first >= math.prod(shape[1:]):
                sample = piece.narrowed(0, piece.start[0], piece.start[0] + 1)
        self._uses.append(use := _Use(self, piece, stop <= tile_end, sample))
        return use

    def is_only_use(self, use: _Use) -> bool:
        return use.in_one_tile and len(self._uses) == 1 and self._access >= Access.CHECKED

    def is_read_in_place(self, use: _Use) -> bool:
        if (use.in_one_tile and len(self._uses) == 1) or self._data.size <= _TINY:
            return True
        low, high = use.piece.extent(self._width)
        if use.piece.count * self._width > high - low:  # it repeats elements, so a copy could be of any size
            return True
        if (shortest := _SHORTEST_RUN.get(self._access)) is None:
            return False
        outer, span = copying.runs(use.sample, self._width)
        read = span * math.prod(use.sample.shape[axis] for axis in outer)
        return read <= 1.1 * use.sample.count * self._width and (not outer or span >= shortest)

    def copy_out(self, wanted: _Use) -> list[Piece]:
        """The pieces of a use in the temporary file. Call it with the lock held."""
        import numpy as np

        if wanted.copies is not None:
            return wanted.copies
        if wanted.unread <= 0:  # it is read for a second time
            wanted.unread = wanted.piece.count
        uses = [use for use in self._uses if use.copies is None and use.unread > 0 and not self.is_read_in_place(use)]
        copies: list[list[Piece]] = [[] for _ in uses]
        pieces = [use.piece for use in uses]
        for number, part, elements in copying.sweep(self._data, pieces, self._width, self._slab, to_the_end=True):
            ordered = np.empty(part.shape, elements.dtype)
            copying.copy_elements(ordered, elements)
            file, offset = spool.append(ordered.reshape(-1).view("u1").data)
            stored = Range(file, offset, ordered.nbytes)
            copies[number].append(Piece.of(stored, Box(part.start, part.shape), self._width))
        for use, found in zip(uses, copies, strict=True):
            use.copies = found
        return copies[uses.index(wanted)]


class Tiled(Data):
    """A tensor's bytes, put together one tile at a time."""

    __slots__ = ("_cuts", "_index", "_shape", "_width")

    def __init__(self, shape: Shape, width: int, uses: list[_Use], cuts: list[int]) -> None:
        self._shape, self._width, self._cuts, self.size = shape, width, cuts, math.prod(shape) * width
        self._index = AxisIndex(uses, 0)

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        import numpy as np

        width = self._width
        for first, end in self._tiles(start // width, -(-stop // width)):
            tile = np.empty((end - first) * width, "u1")
            self._assemble(first, end, tile)
            yield from in_chunks(tile.data[max(start - first * width, 0) : stop - first * width])

    def fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        width = self._width
        if start % width or stop % width:
            super().fill(start, stop, out)
            return
        for first, end in self._tiles(start // width, stop // width):
            self._assemble(first, end, out[first * width - start : end * width - start])

    def access(self) -> Access:
        uses = self._index.overlapping(0, self._shape[0])
        is_held_whole = any(use.piece.block.access() is Access.WHOLE for use in uses)
        return Access.WHOLE if is_held_whole else Access.COSTLY

    def cuts(self) -> Sequence[int]:
        return [first * self._width for first in self._cuts[1:-1]]

    def _tiles(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        inner = self._cuts[bisect_right(self._cuts, first) : bisect_right(self._cuts, stop - 1)]
        return pairwise([first, *inner, stop]) if stop > first else iter(())

    def _assemble(self, first: int, stop: int, out: NDArray[Any]) -> None:
        elements, found = out.view(copying.element(self._width)), list(boxes(self._shape, first, stop))
        for box in found:
            count = math.prod(box.shape)
            self._fill_box(box, elements[:count].reshape(box.shape))
            elements = elements[count:]

    def _fill_box(self, box: Box, out: NDArray[Any]) -> None:
        waiting = []
        for use in self._index.overlapping(box.start[0], box.start[0] + box.shape[0]):
            if (part := use.piece.clipped(box)) is None:
                continue
            if use.block.is_read_in_place(use):
                is_only_use = part is use.piece and use.block.is_only_use(use)
                copying.read_piece(part, self._width, out, box.start, is_only_use=is_only_use)
            elif not self._read_copies(use, part, box, out, wait=False):
                waiting.append((use, part))  # another thread is passing over its block, so take the next
        for use, part in waiting:
            self._read_copies(use, part, box, out, wait=True)

    def _read_copies(self, use: _Use, part: Piece, box: Box, out: NDArray[Any], *, wait: bool) -> bool:
        if not use.block.lock.acquire(blocking=wait):
            return False
        try:
            copies = use.block.copy_out(use)
            use.unread -= part.count
            if use.unread <= 0:
                use.copies = None
        finally:
            use.block.lock.release()
        for copy in copies:
            if (inside := copy.clipped(box)) is not None:
                copying.read_piece(inside, self._width, out, box.start, is_only_use=False)
        return True
