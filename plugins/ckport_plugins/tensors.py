"""Small and repetitive tensors, made and read without NumPy, which a plain copy never imports."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ckport import Data, Tensor, dtypes

#: The dtype that NumPy gives to each of Python's real numbers.
_NUMBER_DTYPES = {bool: "bool", int: "int64", float: "float64"}
STRUCT_CODES = {"bool": "?", "int32": "<i", "int64": "<q", "uint64": "<Q", "float32": "<f", "float64": "<d"}
_CHUNK = 1 << 19


def scalar(number: float, dtype: str | None = None) -> Tensor:
    """A number as a tensor without axes, by default of the dtype that NumPy would choose."""
    dtype = dtype or _NUMBER_DTYPES[type(number)]
    return Tensor(dtype, (), Data.of(struct.pack(STRUCT_CODES[dtype], number)))


def integer(leaf: object) -> int | None:
    """The value of an int, or of an integer tensor without axes, such as a step. None for anything else."""
    if isinstance(leaf, Tensor) and not leaf.shape and leaf.dtype.startswith(("int", "uint")):
        return int.from_bytes(leaf.data.read(), "little", signed=leaf.dtype.startswith("int"))
    return leaf if type(leaf) is int else None


def zeros(dtype: str, shape: Sequence[int]) -> Tensor:
    zero = Data.of(bytes(dtypes.itemsize(dtype)))
    return Tensor.from_range(zero, 0, dtype, [math.prod(shape)], strides=(0,)).reshape(shape)


def repeated_data(unit: Data, count: int) -> Data:
    """`count` copies of `unit`, a few of which are in memory at a time."""
    return Data.stream(unit.size * count, partial(_repetitions, unit.read, count))


def _repetitions(read: Callable[[], bytes], count: int) -> Iterator[bytes]:
    unit = read()
    together = max(_CHUNK // max(len(unit), 1), 1)
    for done in range(0, count, together):
        yield unit * min(together, count - done)


def ceil_div(count: int, size: int) -> int:
    """How many parts of `size` it takes to hold `count` elements."""
    return -(-count // size)
