"""Rearrangements of a tensor's elements. Each takes its bytes and its shape, and rewrites the pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from ..data import Data, Later
from ..limits import check_limit
from .computing import Elementwise
from .gather import Gather, as_gather, as_one_piece, gathered
from .pieces import Box, Piece, Shape, c_strides, replaced


def strided(data: Data, offset: int, width: int, shape: Shape, strides: Shape) -> Data:
    """A view whose first element is at a byte `offset`. The strides count elements."""
    if not math.prod(shape) * width:
        return Data.of(b"")
    piece = Piece((0,) * len(shape), shape, data, offset, tuple(stride * width for stride in strides))
    start, stop = piece.extent(width)
    data.slice(start, stop)  # refuses a view that reaches past the end
    check_limit("broadcast", math.prod(shape) * width - (stop - start), "bytes in a tensor that repeat others")
    return gathered(shape, width, [piece])


def transposed(data: Data, width: int, shape: Shape, order: Sequence[int]) -> Data:
    def rewrite(data: Data, width: int) -> Data:
        view = _View.of(data, width, shape)
        axes = [inner for axis in order for inner in view.groups[axis]]

        def permuted(values: Shape) -> Shape:
            return tuple(values[axis] for axis in axes)

        pieces = [
            Piece(permuted(piece.start), permuted(piece.shape), piece.block, piece.offset, permuted(piece.strides))
            for piece in view.pieces()
        ]
        return _composed(permuted(view.shape), width, pieces)

    moved = [axis for axis in order if shape[axis] > 1]
    return data if moved == sorted(moved) else _rewritten(rewrite, data, width, math.prod(shape))


def flipped(data: Data, width: int, shape: Shape, axis: int) -> Data:
    def rewrite(data: Data, width: int) -> Data:
        view = _View.of(data, width, shape)
        pieces = view.pieces()
        for inner in view.groups[axis]:
            pieces = [_mirrored(piece, inner, view.shape[inner]) for piece in pieces]
        return _composed(view.shape, width, pieces)

    return data if shape[axis] == 1 else _rewritten(rewrite, data, width, math.prod(shape))


def _mirrored(piece: Piece, axis: int, size: int) -> Piece:
    return piece._replace(
        start=replaced(piece.start, axis, size - piece.start[axis] - piece.shape[axis]),
        offset=piece.offset + (piece.shape[axis] - 1) * piece.strides[axis],
        strides=replaced(piece.strides, axis, -piece.strides[axis]),
    )


def sliced(data: Data, width: int, shape: Shape, axis: int, start: int, stop: int) -> Data:
    def rewrite(data: Data, width: int) -> Data:
        if math.prod(shape[:axis]) == 1 and type(data) is not Gather:
            row = c_strides(shape, width)[axis]
            return data.slice(start * row, stop * row)
        view = _View.of(data, width, shape)
        if (box := view.box_for(axis, start, stop)) is None:
            view = _View.of(as_one_piece(data, width), width, shape)
            box = view.box_for(axis, start, stop)
            assert box is not None
        inner = next(inner for inner in view.groups[axis] if box.shape[inner] < view.shape[inner])
        return _composed(box.shape, width, view.gather.pieces_within(view.shape, box, inner))

    if stop == start:
        return Data.of(b"")
    if stop - start == shape[axis]:
        return data
    return _rewritten(rewrite, data, width, math.prod(replaced(shape, axis, stop - start)))


def concatenated(parts: Sequence[tuple[Data, Shape]], width: int, axis: int) -> Data:
    """The parts agree in every axis but one."""
    parts = [(data, shape) for data, shape in parts if data.size]
    if any(type(data) is Later for data, _ in parts):
        size = sum(data.size for data, _ in parts)
        return Later(size, lambda: concatenated([(data.found(), shape) for data, shape in parts], width, axis))
    if len(parts) <= 1 or (math.prod(parts[0][1][:axis]) == 1 and all(type(data) is not Gather for data, _ in parts)):
        return Data.join(data for data, _ in parts)
    row = math.prod(parts[0][1][axis + 1 :])
    lengths = [shape[axis] * row for _, shape in parts]  # the elements that each part adds to a row of the result
    gathers = [as_gather(data, width) for data, _ in parts]
    if (common := _common_axes(gathers, lengths, row)) is None:
        gathers = [as_one_piece(data, width) for data, _ in parts]
        common = _common_axes(gathers, lengths, row)
        assert common is not None
    outer, inner = common
    pieces, at = [], 0
    for gather, length in zip(gathers, lengths, strict=True):
        size = length // math.prod(inner)
        shift = [*[0] * len(outer), at, *[0] * len(inner)]
        pieces += [piece.moved(shift) for piece in gather.pieces_in((*outer, size, *inner))]
        at += size
    return gathered((*outer, at, *inner), width, pieces)


def _common_axes(gathers: list[Gather], lengths: list[int], row: int) -> tuple[Shape, Shape] | None:
    """The axes before and after the joined one, split so that they can describe the pieces of every part."""
    before, after = {gathers[0].size // gathers[0].width // lengths[0]}, {row}
    for gather, length in zip(gathers, lengths, strict=True):
        for step in c_strides(gather.shape):
            if step < length:
                after.add(step)
            elif step % length:
                return None
            else:
                before.add(step // length)
    outer, inner = _shape_with(before), _shape_with(after)
    if outer is None or inner is None or any(length % math.prod(inner) for length in lengths):
        return None
    return outer, inner


def assembled(shape: Shape, width: int, parts: Iterable[tuple[Box, Data]]) -> Data:
    """The boxes tile the shape, and each has its elements in C order."""
    pieces = []
    for box, data in parts:
        gather = as_gather(data, width)
        if not set(c_strides(gather.shape)) <= {*c_strides(box.shape), math.prod(box.shape)}:
            gather = as_one_piece(data, width)
        pieces += [piece.moved(box.start) for piece in gather.pieces_in(box.shape)]
    return gathered(shape, width, pieces)


def _rewritten(rewrite: Callable[[Data, int], Data], data: Data, width: int, count: int) -> Data:
    """The `count` elements that `rewrite` makes of the pieces, wherever those are.

    An element-wise function does not mind the order, so its inputs are rearranged in its place.
    """
    if not data.size:
        return data
    if type(data) is Later:
        return Later(count * width, partial(_rewritten_when_found, rewrite, data, width, count))
    if type(data) is Elementwise and data.width == width:
        inputs = zip(data.inputs(), data.widths, strict=True)
        return data.with_inputs([_rewritten(rewrite, each, its_width, count) for each, its_width in inputs])
    return rewrite(data, width)


def _rewritten_when_found(rewrite: Callable[[Data, int], Data], data: Later, width: int, count: int) -> Data:
    return _rewritten(rewrite, data.found(), width, count)


def _composed(shape: Shape, width: int, pieces: Sequence[Piece]) -> Data:
    """Like `gathered`, but a view of a function becomes the function of views, so that elements move only once."""

    def plain(piece: Piece) -> Piece:
        if type(piece.block) is not Elementwise or piece.block.width != width:
            return piece
        data = piece.block.slice(*piece.extent(width)) if piece.is_one_range(width) else _rearranged_as(piece, width)
        return piece if data is None else Piece.of(data, Box(piece.start, piece.shape), width)

    return gathered(shape, width, [plain(piece) for piece in pieces])


def _rearranged_as(piece: Piece, width: int) -> Data | None:
    """A piece's elements as slices, flips and a transposition of its block; None if they are not that."""
    axes = [axis for axis, size in enumerate(piece.shape) if size > 1]
    stored = sorted(axes, key=lambda axis: -abs(piece.strides[axis]))
    spans = [piece.block.size, *(abs(piece.strides[axis]) for axis in stored), width]
    low = piece.extent(width)[0]
    if not all(spans) or low % width or any(outer % inner for outer, inner in pairwise(spans)):
        return None
    data, shape = piece.block, tuple(outer // inner for outer, inner in pairwise(spans))
    for place, size in enumerate([*(piece.shape[axis] for axis in stored), 1]):
        first = low % spans[place] // spans[place + 1]
        if first + size > shape[place]:
            return None
        data, shape = sliced(data, width, shape, place, first, first + size), replaced(shape, place, size)
    for place, axis in enumerate(stored):
        if piece.strides[axis] < 0:
            data = flipped(data, width, shape, place)
    return transposed(data, width, shape[:-1], [stored.index(axis) for axis in axes])


@dataclass
class _View:
    """A tensor's pieces, in axes that split both its own and those of its `Gather`."""

    gather: Gather
    shape: Shape
    groups: list[list[int]]  # the axes here that make up each axis of the tensor

    @classmethod
    def of(cls, data: Data, width: int, tensor_shape: Shape) -> _View:
        gather, count = as_gather(data, width), math.prod(tensor_shape)
        steps = c_strides(tensor_shape)
        shape = _shape_with({*steps, *c_strides(gather.shape), count})
        if shape is None:  # as when a transposed 2 by 3 is taken for a 2 by 3 again
            return cls.of(as_one_piece(data, width), width, tensor_shape)
        fine_steps = c_strides(shape)
        groups = [
            [inner for inner, fine in enumerate(fine_steps) if step <= fine < step * size]
            for step, size in zip(steps, tensor_shape, strict=True)
        ]
        return cls(gather, shape, groups)

    def pieces(self) -> list[Piece]:
        return self.gather.pieces_in(self.shape)

    def box_for(self, axis: int, start: int, stop: int) -> Box | None:
        """The box that is a range of an axis of the tensor, if one is."""
        first, shape = [0] * len(self.shape), list(self.shape)
        group = self.groups[axis]
        for inner, step in zip(group, c_strides([self.shape[inner] for inner in group]), strict=True):
            if start % step == 0 and stop % step == 0:
                first[inner], shape[inner] = start // step, (stop - start) // step
                return Box(tuple(first), tuple(shape))
            if start // step != (stop - 1) // step:
                break
            first[inner], shape[inner] = start // step, 1
            start, stop = start - first[inner] * step, stop - first[inner] * step
        return None


def _shape_with(steps: set[int]) -> Shape | None:
    """The shape whose C strides, with its number of elements, are these. None unless each divides the next."""
    ordered = sorted(steps | {1}, reverse=True)
    if any(larger % smaller for larger, smaller in pairwise(ordered)):
        return None
    return tuple(larger // smaller for larger, smaller in pairwise(ordered))
