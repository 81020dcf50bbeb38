"""How the pieces in one block are read, once all of them are known.

A piece is read in place if that reads its block once, in runs that are long enough. Otherwise one pass over the block
writes all the pieces that lie in it to a temporary file, each in its tensor's order, and they are read from there.
Thousands of thin slices, each of which spans the block, travel as one piece, and are parted afterwards.
"""

from __future__ import annotations

import copy
import math
import threading
from typing import TYPE_CHECKING, Any

from .. import spool
from ..data import TINY, Access, Data, Range
from . import copying
from .copying import ForwardReader
from .pieces import AxisIndex, Box, Piece

if TYPE_CHECKING:
    from numpy.typing import NDArray

#: The shortest run that is worth a read of its own.
_SHORTEST_RUN = {Access.LOCAL: 1 << 14, Access.COSTLY: 1 << 19}
_SMALLEST_PART = 1 << 13  # of a piece, for each slab of a pass; handling one costs as much as copying this


class Use:
    """A piece, and what the plan has found out about it."""

    __slots__ = ("block", "copies", "first", "in_one_tile", "piece", "sample", "shape", "start", "stop", "unread")

    def __init__(self, block: Block, piece: Piece, flat_range: tuple[int, int], sample: Piece) -> None:
        self.block, self.piece, self.start, self.shape = block, piece, piece.start, piece.shape
        self.first, self.stop = flat_range  # in its tensor
        self.sample, self.in_one_tile = sample, sample is piece  # as much of it as one tile takes
        self.copies: AxisIndex[Piece] | None = None  # in the temporary file, until all of it has been read
        self.unread = piece.count


class Block:
    """A block, and every use that is made of it."""

    def __init__(self, data: Data, width: int, slab: int) -> None:
        self.data, self.access, self._width, self._slab = data, data.access(), width, slab
        self.uses: list[Use] = []
        self._lock = threading.Lock()
        self._copied: set[Use] | None = None
        self._shared: _Pass | None = None  # the pass under way, with which waiting threads help

    def add(self, use: Use) -> None:
        self.uses.append(use)
        self._copied = None

    @property
    def is_one_stream(self) -> bool:
        """Whether it must be read from start to end, and only one piece wants it."""
        return len(self.uses) == 1 and self.access >= Access.CHECKED

    def reader(self) -> ForwardReader:
        return ForwardReader(self.data, streams=self.access >= Access.CHECKED)

    def is_read_in_place(self, use: Use) -> bool:
        if self._copied is None:
            self._copied = self._to_copy()
        return use not in self._copied

    def _to_copy(self) -> set[Use]:
        """The uses that need a pass over the block, and those that such a pass would read anyway."""
        if (len(self.uses) == 1 and self.uses[0].in_one_tile) or self.data.size <= TINY:
            return set()
        extents = {use: use.piece.extent(self._width) for use in self.uses}
        # A copy of a piece that repeats elements could be of any size.
        extents = {
            use: (low, high) for use, (low, high) in extents.items() if use.piece.count * self._width <= high - low
        }
        scattered = [extent for use, extent in extents.items() if not self._has_long_runs(use)]
        if not scattered:
            return set()
        if self.access >= Access.CHECKED:
            return set(extents)
        start, stop = min(low for low, _ in scattered), max(high for _, high in scattered)
        return {use for use, (low, high) in extents.items() if low < stop and start < high}

    def _has_long_runs(self, use: Use) -> bool:
        if self.access is Access.CHECKED:  # the checksum is put together from the ranges
            return use.sample.is_one_range(self._width)
        if (shortest := _SHORTEST_RUN.get(self.access)) is None:
            return False
        outer, span = copying.runs(use.sample, self._width)
        read = span * math.prod(use.sample.shape[axis] for axis in outer)
        return read <= 1.1 * use.sample.count * self._width and (not outer or span >= shortest)

    def copies_for(self, use: Use, count: int, *, wait: bool) -> AxisIndex[Piece] | None:
        """A use's pieces in the temporary file, of which `count` elements will be read.

        None if another thread is passing over the block, unless the caller will `wait`.
        """
        if wait and (shared := self._shared) is not None:
            shared.work()
        if not self._lock.acquire(blocking=wait):
            return None
        try:
            if use.copies is None:
                if use.unread <= 0:  # it is read for a second time
                    use.unread = use.piece.count
                self._copy_out(use)
            copies, use.unread = use.copies, use.unread - count
            if use.unread <= 0:
                use.copies = None
            return copies
        finally:
            self._lock.release()

    def _copy_out(self, wanted: Use) -> None:
        waiting = (use for use in self.uses if use.copies is None and use.unread > 0)
        groups = self._grouped([use for use in waiting if use is wanted or not self.is_read_in_place(use)])
        pieces = [group[0].piece if len(group) == 1 else _stacked(group) for group in groups]
        copying_out = _Pass(self.reader(), pieces, self._width, self._slab)
        self._shared = copying_out
        try:
            copies = copying_out.finish()
        finally:
            self._shared = None
        for group, piece, found in zip(groups, pieces, copies, strict=True):
            if len(group) == 1:
                group[0].copies = AxisIndex(found, 0)
            else:
                self._part(group, piece, found)

    def _grouped(self, uses: list[Use]) -> list[list[Use]]:
        """Each use alone, but for thin ones that are alike and evenly spaced."""
        groups: list[list[Use]] = []
        for use in sorted(uses, key=lambda use: (use.shape, use.piece.strides, use.piece.offset)):
            low, high = use.piece.extent(self._width)
            size, slabs = use.piece.count * self._width, (high - low) // self._slab + 1
            is_thin = slabs > 1 and size < slabs * _SMALLEST_PART
            if is_thin and groups and _continues(groups[-1], use) and (len(groups[-1]) + 1) * size <= self._slab:
                groups[-1].append(use)
            else:
                groups.append([use])
        return groups

    def _part(self, group: list[Use], stack: Piece, copies: list[Piece]) -> None:
        """Put a group together, and give each of its uses one range."""
        import numpy as np

        elements = np.empty(stack.shape, copying.element(self._width))
        for each in copies:
            copying.read_piece(each, self._width, elements, stack.start)
        stored, size = _spooled(elements), elements[0].nbytes
        for index, use in enumerate(group):
            use.copies = AxisIndex([Piece.of(stored, Box(use.start, use.shape), self._width, index * size)], 0)


class _Pass:
    """One pass over a block, into the temporary file. Threads take turns to read, and rearrange side by side."""

    def __init__(self, reader: ForwardReader, pieces: list[Piece], width: int, slab: int) -> None:
        self._reader, self._width = reader, width
        self._windows = iter(copying.windows(pieces, width, slab))
        self._copies: list[list[Piece]] = [[] for _ in pieces]
        self._turn = threading.Condition()
        self._working = 0
        self._failure: BaseException | None = None

    def work(self) -> None:
        """Take windows until none is left."""
        with self._turn:
            self._working += 1
        try:
            while self._copy_window():
                pass
        except BaseException as error:
            self._failure = self._failure or error
            raise
        finally:
            with self._turn:
                self._working -= 1
                self._turn.notify_all()

    def finish(self) -> list[list[Piece]]:
        """The copies of each piece."""
        self.work()
        with self._turn:
            self._turn.wait_for(lambda: not self._working)
        if self._failure is not None:
            raise copy.copy(self._failure)  # whoever catches it adds to its message
        self._reader.finish()
        return self._copies

    def _copy_window(self) -> bool:
        import numpy as np

        with self._turn:
            if self._failure is not None or (window := next(self._windows, None)) is None:
                return False
            try:
                found = copying.read_window(self._reader, window, self._width)
            except BaseException as error:  # before another thread asks the broken reader
                self._failure = error
                raise
        for (number, part), elements in zip(window, found, strict=True):
            ordered = np.empty(part.shape, elements.dtype)
            copying.copy_elements(ordered, elements)
            self._copies[number].append(Piece.of(_spooled(ordered), Box(part.start, part.shape), self._width))
        return True


def _continues(group: list[Use], use: Use) -> bool:
    last, piece = group[-1].piece, use.piece
    is_even = len(group) == 1 or piece.offset - last.offset == last.offset - group[-2].piece.offset
    return is_even and (last.shape, last.strides) == (piece.shape, piece.strides)


def _stacked(group: list[Use]) -> Piece:
    first, step = group[0].piece, group[1].piece.offset - group[0].piece.offset
    shape = (len(group), *first.shape)
    return Piece((0,) * len(shape), shape, first.block, first.offset, (step, *first.strides))


def _spooled(elements: NDArray[Any]) -> Data:
    file, offset = spool.append(elements.reshape(-1).view("u1").data)
    return Range(file, offset, elements.nbytes)
