"""Boxes of a tensor's elements, and the views of stored bytes that fill them."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, product
from operator import mul
from typing import Generic, NamedTuple, Protocol, TypeVar

from ..data import Data

Shape = tuple[int, ...]


def c_strides(shape: Sequence[int], width: int = 1) -> Shape:
    return tuple(accumulate(shape[:0:-1], mul, initial=width))[::-1] if shape else ()


class Box(NamedTuple):
    start: Shape
    shape: Shape


def boxes(shape: Sequence[int], first: int, stop: int) -> Iterator[Box]:
    """The few boxes that hold the elements from `first` to `stop`, in C order.

    >>> [tuple(box) for box in boxes((4, 10), 5, 32)]
    [((0, 5), (1, 5)), ((1, 0), (2, 10)), ((3, 0), (1, 2))]
    """
    strides = c_strides(shape)
    while first < stop:
        start = tuple(first // stride % size for size, stride in zip(shape, strides, strict=True))
        axis = next(axis for axis, stride in enumerate(strides) if first % stride == 0 and stride <= stop - first)
        count = min(shape[axis] - start[axis], (stop - first) // strides[axis])
        yield Box(start, (*[1] * axis, count, *shape[axis + 1 :]))
        first += count * strides[axis]


class Piece(NamedTuple):
    """A box of a tensor that is a strided view of a block. The offset and the strides count bytes."""

    start: Shape
    shape: Shape
    block: Data
    offset: int  # of the box's first element
    strides: Shape  # negative on a flipped axis, and zero on one that repeats

    @classmethod
    def of(cls, block: Data, box: Box, width: int, offset: int = 0) -> Piece:
        """The piece whose elements lie in C order in a block."""
        return cls(box.start, box.shape, block, offset, c_strides(box.shape, width))

    def extent(self, width: int) -> tuple[int, int]:
        """The range of the block that its elements lie in."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + width

    def narrowed(self, axis: int, start: int, stop: int) -> Piece:
        """The part that lies from `start` to `stop` on an axis of the tensor, which must not be empty."""
        first, end = max(start, self.start[axis]), min(stop, self.start[axis] + self.shape[axis])
        offset = self.offset + (first - self.start[axis]) * self.strides[axis]
        return Piece(
            replaced(self.start, axis, first), replaced(self.shape, axis, end - first), self.block, offset, self.strides
        )

    def moved(self, shift: Iterable[int]) -> Piece:
        return self._replace(start=tuple(index + step for index, step in zip(self.start, shift, strict=True)))

    def clipped(self, box: Box) -> Piece | None:
        """The part that lies in a box, if there is one."""
        piece = self
        for axis, (start, size) in enumerate(zip(*box, strict=True)):
            first, end = self.start[axis], self.start[axis] + self.shape[axis]
            if end <= start or start + size <= first:
                return None
            if first < start or start + size < end:
                piece = piece.narrowed(axis, start, start + size)
        return piece

    def split_axes(self, factors: Sequence[Shape]) -> Iterator[Piece]:
        """The same elements once each axis of the tensor has been split into its factors."""
        choices = []
        for first, size, stride, parts in zip(self.start, self.shape, self.strides, factors, strict=True):
            steps = c_strides(parts)
            found = boxes(parts, first, first + size) if len(parts) > 1 else [Box((first,), (size,))]
            strides = tuple(step * stride for step in steps)
            choices.append([(box, (sum(map(mul, box.start, steps)) - first) * stride, strides) for box in found])
        for choice in product(*choices):
            yield Piece(
                start=tuple(index for box, _, _ in choice for index in box.start),
                shape=tuple(size for box, _, _ in choice for size in box.shape),
                block=self.block,
                offset=self.offset + sum(shift for _, shift, _ in choice),
                strides=tuple(stride for _, _, strides in choice for stride in strides),
            )

    def merge_axes(self, axis: int, inner_size: int) -> Piece | None:
        """The same elements once an axis of the tensor and the next have become one; None if they are no view then."""
        (outer, inner), (outer_stride, inner_stride) = self.shape[axis : axis + 2], self.strides[axis : axis + 2]
        if outer > 1 and (inner < inner_size or (inner > 1 and outer_stride != inner * inner_stride)):
            return None

        def merged(values: Shape, value: int) -> Shape:
            return (*values[:axis], value, *values[axis + 2 :])

        start = merged(self.start, self.start[axis] * inner_size + self.start[axis + 1])
        strides = merged(self.strides, inner_stride if inner > 1 else outer_stride)
        return Piece(start, merged(self.shape, outer * inner), self.block, self.offset, strides)

    def flat_range(self, shape: Shape) -> tuple[int, int]:
        """The positions in C order of its first element in a tensor, and of the one after its last."""
        strides = c_strides(shape)
        first = sum(map(mul, self.start, strides))
        return first, first + sum(map(mul, self.shape, strides)) - sum(strides) + 1

    def is_in_order(self, width: int) -> bool:
        """Whether its elements come in the same order in the block as in the tensor."""
        span = width
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and stride < span:
                return False
            span += (size - 1) * stride
        return True

    def is_one_range(self, width: int) -> bool:
        low, high = self.extent(width)
        return high - low == self.count * width and self.is_in_order(width)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)


def replaced(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


class HasBox(Protocol):
    @property
    def start(self) -> Shape: ...

    @property
    def shape(self) -> Shape: ...


T = TypeVar("T", bound=HasBox)


class AxisIndex(Generic[T]):
    """Finds the boxes that reach into a range of one axis, without a look at the thousands that do not."""

    def __init__(self, items: Sequence[T], axis: int) -> None:
        self._items, self._axis = sorted(items, key=lambda item: item.start[axis]), axis
        self._starts = [item.start[axis] for item in self._items]
        self._longest = max(item.shape[axis] for item in items)

    def overlapping(self, start: int, stop: int) -> list[T]:
        near = self._items[bisect_right(self._starts, start - self._longest) : bisect_left(self._starts, stop)]
        return [item for item in near if item.start[self._axis] + item.shape[self._axis] > start]


def tiling_fault(shape: Shape, parts: Sequence[Box]) -> tuple[Shape, int] | None:
    """The first element that boxes inside a shape do not cover exactly once, and how often they cover it.

    Give each corner of a box the sign that makes their running sum the box. Boxes tile a shape exactly when their
    corners cancel down to the shape's own.
    """
    axes = [axis for axis, size in enumerate(shape) if any(box.shape[axis] < size for box in parts)]
    corners: dict[Shape, int] = {}
    for box, weight in (*((box, 1) for box in parts), (Box((0,) * len(shape), shape), -1)):
        ends = [((box.start[axis], 1), (box.start[axis] + box.shape[axis], -1)) for axis in axes]
        for corner in product(*ends):
            place = tuple(index for index, _ in corner)
            corners[place] = corners.get(place, 0) + weight * math.prod(sign for _, sign in corner)
    first = min((place for place, excess in corners.items() if excess), default=None)
    if first is None:
        return None
    indices = dict(zip(axes, first, strict=True))
    return tuple(indices.get(axis, 0) for axis in range(len(shape))), 1 + corners[first]
