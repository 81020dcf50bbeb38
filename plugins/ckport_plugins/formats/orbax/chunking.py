"""How an array is cut into chunks, so that a host which restores a slice fetches little else.

A chunk has one index of the leading axes, some of the next, and all of the rest. So it is a range of the tensor's
bytes, and the chunks in order are a plain copy.
"""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from ...tensors import ceil_div

Shape = tuple[int, ...]

#: An axis is cut into this many parts, while each keeps this many bytes. Larger arrays go to larger meshes.
_PARTS = ((16, 1 << 18), (64, 1 << 20))
_SMALLEST, _LARGEST = 1 << 18, 1 << 23
_SHORT = 128  # an axis up to this size may count layers, with the mesh dividing the next one
_MOST_PADDING = 1 / 32


class Chunk(NamedTuple):
    key: bytes
    start: int  # in the tensor's bytes
    stop: int
    padding: int  # zarr stores a chunk at the far edge in full size


class Grid(NamedTuple):
    shape: Shape  # of each chunk
    nbytes: int  # likewise
    chunks: tuple[Chunk, ...]


@lru_cache(256)
def grid_for(shape: Shape, width: int) -> Grid:
    """The chunks of an array whose elements have `width` bytes, in C order."""
    chunk_shape = _chunk_shape(shape, width)
    nbytes, chunks, start = math.prod(chunk_shape) * width, [], 0
    counts = [ceil_div(size, step) for size, step in zip(shape, chunk_shape, strict=True)]
    for position in itertools.product(*map(range, counts)):
        sizes = (min(step, size - at * step) for at, size, step in zip(position, shape, chunk_shape, strict=True))
        length = math.prod(sizes) * width
        chunks.append(Chunk(chunk_key(position).encode(), start, start + length, nbytes - length))
        start += length
    return Grid(chunk_shape, nbytes, tuple(chunks))


def chunk_key(position: Shape) -> str:
    return ".".join(map(str, position)) or "0"


def _chunk_shape(shape: Shape, width: int) -> Shape:
    """
    >>> _chunk_shape((4096, 2048), 4), _chunk_shape((16, 4096, 512), 2), _chunk_shape((32, 32), 4)
    ((128, 2048), (1, 256, 512), (32, 32))
    """
    chunk = list(shape)
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    for number, axis in enumerate(long_axes):
        size, nbytes = shape[axis], math.prod(chunk) * width
        parts = 1 << (ceil_div(nbytes, _LARGEST) - 1).bit_length()  # a power of two, as most meshes are
        if number < 2:
            parts = max(parts, *(min(count, _power_of_two_in(nbytes // least)) for count, least in _PARTS))
        if parts == 1:
            break
        is_short = number == 0 and size <= _SHORT and nbytes // size >= 2 * _SMALLEST
        chunk[axis] = 1 if is_short else _step(size, parts)
        if chunk[axis] > 1:
            break
    return tuple(chunk)


def _step(size: int, parts: int) -> int:
    """The length that cuts an axis into about `parts` or more with little padding, at equal shares if it can."""
    while 2 * parts <= size:
        counts = range(parts, 2 * parts + 1, math.gcd(size, parts))
        step = min((ceil_div(size, count) for count in counts), key=lambda step: -size % step)
        if -size % step <= size * _MOST_PADDING:
            return step
        parts *= 2
    return 1


def _power_of_two_in(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
