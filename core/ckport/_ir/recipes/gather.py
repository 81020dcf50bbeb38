"""A tensor's bytes as a list of pieces."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..data import Access, Bytes, Data, Joined, Planner, Slice, in_chunks
from . import copying
from .pieces import AxisIndex, Box, Piece, Shape, boxes
from .planning import TILE, Plan

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Gather(Data):
    """The C-order bytes of a shape that the pieces tile. Its axes need not be the tensor's, so a reshape is free."""

    __slots__ = ("_indexes", "pieces", "shape", "width")

    def __init__(self, shape: Shape, width: int, pieces: Sequence[Piece]) -> None:
        self.shape, self.width, self.pieces, self.size = shape, width, pieces, math.prod(shape) * width
        self._indexes: dict[Shape, tuple[list[Piece], dict[int, AxisIndex[Piece]]]] = {}

    def pieces_in(self, shape: Shape) -> list[Piece]:
        """The pieces in a shape that only splits this one's axes, or adds axes of size 1."""
        if shape not in self._indexes:
            factors = _factors(self.shape, shape)
            split = (
                self.pieces if shape == self.shape else (p for each in self.pieces for p in each.split_axes(factors))
            )
            self._indexes[shape] = list(split), {}
        return self._indexes[shape][0]

    def pieces_within(self, shape: Shape, box: Box, axis: int) -> list[Piece]:
        """The pieces of a box of that shape, which is narrow along `axis`. A stack may be cut into thousands."""
        pieces, indexes = self.pieces_in(shape), self._indexes[shape][1]
        if axis not in indexes:
            indexes[axis] = AxisIndex(pieces, axis)
        near = indexes[axis].overlapping(box.start[axis], box.start[axis] + box.shape[axis])
        inside = filter(None, (piece.clipped(box) for piece in near))
        return [piece.moved(-first for first in box.start) for piece in inside]

    def planned(self, planner: Planner, tile: int) -> Data:
        assert isinstance(planner, Plan)
        return planner.tiled(self.shape, self.width, self.pieces, tile)

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        if stop - start < self.size:
            yield from self._part_in_place(start, stop)
            return
        plan = Plan()
        yield from _finishing(plan.planned(self, TILE).buffers(start, stop), plan)

    def fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        if stop - start < self.size:
            super().fill(start, stop, out)
            return
        plan = Plan()
        plan.planned(self, TILE).fill(start, stop, out)
        plan.finish()

    def inputs(self) -> Sequence[Data]:
        return list(dict.fromkeys(piece.block for piece in self.pieces))

    def with_inputs(self, inputs: Sequence[Data]) -> Data:
        new = dict(zip(self.inputs(), inputs, strict=True))
        return Gather(self.shape, self.width, [piece._replace(block=new[piece.block]) for piece in self.pieces])

    def access(self) -> Access:
        return max(Access.COSTLY, super().access())

    def _part(self, start: int, stop: int) -> Data:
        if start % self.width or stop % self.width:
            return super()._part(start, stop)
        found = boxes(self.shape, start // self.width, stop // self.width)
        return Data.join(gathered(box.shape, self.width, self.pieces_within(self.shape, box, 0)) for box in found)

    def _part_in_place(self, start: int, stop: int) -> Iterator[Bytes]:
        """A plan reads whole blocks, which a part may not be worth."""
        import numpy as np

        self.verify()
        width, step = self.width, max(TILE // self.width, 1)
        first, end = start // width, -(-stop // width)
        at = first * width
        for box in (box for low in range(first, end, step) for box in boxes(self.shape, low, min(low + step, end))):
            out = np.empty(box.shape, copying.element(width))
            for piece in self.pieces_within(self.shape, box, 0):
                copying.read_piece(piece, width, out, (0,) * len(box.shape))
            yield from in_chunks(out.reshape(-1).view("u1").data[max(start - at, 0) : stop - at])
            at += out.nbytes

    def recipe(self) -> tuple[Any, ...]:
        return Gather, (self.shape, self.width, list(self.pieces))


def _finishing(buffers: Iterator[Bytes], plan: Plan) -> Iterator[Bytes]:
    """The last one comes only after the checks, since a reader may stop once it has all the bytes."""
    last = next(buffers)
    for following in buffers:
        yield last
        last = following
    plan.finish()
    yield last


def _factors(coarse: Shape, fine: Shape) -> list[Shape]:
    """The axes of `fine` that make up each axis of `coarse`."""
    rest, found = list(fine), []
    for size in coarse:
        taken = [rest.pop(0)]
        while math.prod(taken) < size:
            taken.append(rest.pop(0))
        found.append(tuple(taken))
    found[-1] += tuple(rest)
    return found


def gathered(shape: Shape, width: int, pieces: Sequence[Piece]) -> Data:
    """The bytes of pieces that tile a shape, in the simplest form. Plain ranges then go straight through."""
    if not math.prod(shape) * width:
        return Data.of(b"")
    if not shape:
        return pieces[0].block.slice(pieces[0].offset, pieces[0].offset + width)
    for axis in reversed(range(len(shape) - 1)):
        merged = []
        for piece in pieces:
            if (found := piece.merge_axes(axis, shape[axis + 1])) is None:
                break
            merged.append(found)
        else:
            shape, pieces = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]), merged
    if len(shape) > 1 or any(piece.shape[0] > 1 and piece.strides[0] != width for piece in pieces):
        return Gather(shape, width, pieces)
    ranges: list[tuple[Data, int, int]] = []
    for piece in sorted(pieces, key=lambda piece: piece.start):
        start, stop = piece.extent(width)
        if ranges and ranges[-1][0] is piece.block and ranges[-1][2] == start:
            start = ranges.pop()[1]
        ranges.append((piece.block, start, stop))
    return Data.join(block.slice(start, stop) for block, start, stop in ranges)


def as_gather(data: Data, width: int) -> Gather:
    """Any bytes as pieces. Those that are not made of any are one flat piece of themselves."""
    if type(data) is Gather and data.width == width:
        return data
    is_split = type(data) is Joined and all(part.size % width == 0 for part in data.parts)
    parts = zip(data.starts, data.parts, strict=True) if type(data) is Joined and is_split else [(0, data)]
    pieces = []
    for start, part in parts:
        block, offset = (part.whole, part.offset) if type(part) is Slice else (part, 0)
        pieces.append(Piece.of(block, Box((start // width,), (part.size // width,)), width, offset))
    return Gather((data.size // width,), width, pieces)


def as_one_piece(data: Data, width: int) -> Gather:
    """For pieces that no shape of axes can describe any more."""
    count = data.size // width
    return Gather((count,), width, [Piece.of(data, Box((0,), (count,)), width)])
