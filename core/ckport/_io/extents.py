"""Which ranges of remote files a recipe will read, and in which order. It is a forecast: no result depends on it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import product
from operator import mul

from .._ir.data import Access, Data, Range, Stream
from .._ir.recipes import copying
from .._ir.recipes.gather import Gather
from .._ir.recipes.pieces import Piece
from .storage import OpenFile

#: A file, and the start and the stop of a range in it.
Extent = tuple[OpenFile, int, int]

_LONG_RUN = 1 << 19  # a piece with shorter runs is taken from one pass over all that it spans
_FRAMING = 1 << 16  # what a codec may add to bytes that do not compress, beside a tenth of their size


class Extents:
    """A block that several recipes share is told once."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def of(self, data: Data) -> Iterator[Extent]:
        if type(data) is Range:
            if (file := _remote_file(data)) is not None and self._is_new(data):
                yield file, data.offset, data.offset + data.size
        elif isinstance(data, Gather):
            for piece in data.pieces:
                yield from self._of_piece(piece, data.width)
        else:
            for each in _decoded(data) if isinstance(data, Stream) else data.inputs():
                yield from self.of(each)

    def _of_piece(self, piece: Piece, width: int) -> Iterator[Extent]:
        block = piece.block
        if type(block) is not Range:
            if self._is_new(block):
                yield from self.of(block)
            return
        if (file := _remote_file(block)) is None:
            return
        low, high = (block.offset + at for at in piece.extent(width))
        outer, span = copying.runs(piece, width)
        if not outer or span >= _LONG_RUN:
            strides = [abs(piece.strides[axis]) for axis in outer]
            for indices in product(*(range(piece.shape[axis]) for axis in outer)):
                start = low + sum(map(mul, indices, strides))
                yield file, start, start + span
        elif self._is_new((block, low // _LONG_RUN, high // _LONG_RUN)):
            yield file, low, high

    def _is_new(self, key: Hashable) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _remote_file(data: Range) -> OpenFile | None:
    return data.file if data.access() is Access.COSTLY and isinstance(data.file, OpenFile) else None


def _decoded(stream: Stream) -> list[Data]:
    """The sources that a stream reads whole. Much larger ones are read in part."""
    return [each for each in stream.sources() if each.size <= 1.1 * stream.size + _FRAMING]
