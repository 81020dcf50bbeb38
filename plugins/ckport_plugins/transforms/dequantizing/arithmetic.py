"""The arithmetic that the schemes share, a few rows at a time."""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import TYPE_CHECKING

from ckport import Error, Tensor

from ..rows import by_rows

if TYPE_CHECKING:
    from ..rows import Array


def matrix(tensor: Tensor) -> Tensor:
    """With all axes but the last as one."""
    return tensor.reshape((math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])))


def repeated(tensor: Tensor, times: int, axis: int = 0) -> Tensor:
    """Each element along an axis so many times in a row."""
    if times == 1:
        return tensor
    outer, inner = math.prod(tensor.shape[: axis + 1]), math.prod(tensor.shape[axis + 1 :])
    spread = Tensor.from_range(tensor.data, 0, tensor.dtype, (outer, times, inner), strides=(inner, 0, 1))
    return spread.reshape((*tensor.shape[:axis], tensor.shape[axis] * times, *tensor.shape[axis + 1 :]))


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` numbers of so many bits in each row of a matrix, low bits first, as uint8."""
    return by_rows(partial(_unpack, bits=bits, count=count), [words], "uint8", (count,))


def _unpack(words: Array, *, bits: int, count: int) -> Array:
    import numpy as np

    content = words.view("u1")
    if 8 % bits:  # a number may cross from one byte, and one word, into the next
        single = np.unpackbits(content, axis=-1, count=count * bits, bitorder="little")
        return np.packbits(single.reshape(*words.shape[:-1], count, bits), axis=-1, bitorder="little")[..., 0]
    numbers = np.stack([content >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=-1)
    return numbers.reshape(*words.shape[:-1], -1)[..., :count]


def powers_of_two(exponents: Array) -> Array:
    """The scales that the microscaling formats store as a byte each."""
    import numpy as np

    scales: Array = np.ldexp(np.float32(1), exponents.astype("i4") - 127)
    return scales


class Groups:
    """Which scale each column of a weight has: runs of `size` columns share one, unless an `index` says otherwise."""

    def __init__(self, size: int, index: Tensor | None = None) -> None:
        self._size, self._index = size, index

    @cached_property
    def _numbers(self) -> Array | None:
        numbers = None if self._index is None else self._index.numpy()
        return None if numbers is None or (numbers == -1).all() else numbers  # compressed-tensors' mark for no order

    def spread(self, values: Array, columns: int) -> Array:
        """From a value for each group of each row, one for each column, or one that broadcasts."""
        if self._numbers is None:
            return values if values.shape[1] == 1 else values.repeat(self._size, axis=1)[:, :columns]
        if self._numbers.min() < 0 or self._numbers.max() >= values.shape[1]:
            raise Error(f"its g_idx names groups beyond the {values.shape[1]} that have a scale.")
        return values.take(self._numbers, axis=1)


def affine(codes: Tensor, scales: Tensor, zeros: Tensor | int, groups: Groups) -> Tensor:
    """(code - zero) * scale as float32. `codes` is [rows, columns], and `scales` and `zeros` are [rows, groups]."""
    if isinstance(zeros, Tensor):
        return by_rows(partial(_affine, groups), [codes, scales, zeros], "float32", codes.shape[1:])
    return by_rows(partial(_affine, groups, zeros=zeros), [codes, scales], "float32", codes.shape[1:])


def _affine(groups: Groups, codes: Array, scales: Array, zeros: Array | int) -> Array:
    import numpy as np

    columns = codes.shape[1]
    if codes.dtype.name.startswith("float8"):  # a table is several times as fast as ml_dtypes' cast
        values = np.arange(256, dtype="u1").view(codes.dtype).astype("f4").take(codes.view("u1"))
    else:
        values = codes.astype("f4")
    values -= zeros if isinstance(zeros, int) else groups.spread(zeros.astype("f4"), columns)
    if scales.dtype != "f8":  # torch multiplies by its float64 scales before it rounds
        scales = powers_of_two(scales) if scales.dtype == "u1" else scales.astype("f4")
    values *= groups.spread(scales, columns)
    return values
