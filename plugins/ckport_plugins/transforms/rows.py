"""Computing on whole rows of a tensor, a few at a time, so that neither it nor the result is ever in memory whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ckport import Data, Tensor, dtypes

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]


def row_ranges(height: int, width: int, elements: int) -> Iterator[tuple[int, int]]:
    """The start and stop of runs of rows that have about so many elements each."""
    return pairwise([*range(0, height, _rows_in(elements, width)), height])


def row_blocks(tensor: Tensor, elements: int = 1 << 18) -> Iterator[Array]:
    """Read the tensor as matrices of whole rows, as for a sum over them."""
    width = math.prod(tensor.shape[1:])
    return (block.reshape(-1, width) for block in tensor.blocks(_rows_in(elements, width) * width))


def _rows_in(elements: int, width: int) -> int:
    return max(elements // max(width, 1), 1)


def by_rows(function: Callable[..., Array], tensors: Sequence[Tensor], dtype: str, row: Sequence[int]) -> Tensor:
    """`function` of equal runs along the tensors' first axis. Each step along it gives an array of the shape `row`.

    A whole row is one element of an element-wise computation. So any part of the result costs only its own rows, and
    the scheduler runs it on every core.
    """
    count = tensors[0].shape[0]
    if not count * math.prod(row):
        return Tensor(dtype, (count, *row), Data.of(b""))
    whole_rows = [Tensor(f"void{8 * (tensor.nbytes // count)}", (count,), tensor.data) for tensor in tensors]
    on_rows = partial(_on_rows, function, [(tensor.dtype, tensor.shape[1:]) for tensor in tensors])
    result_row = f"void{8 * math.prod(row) * dtypes.itemsize(dtype)}"
    results = Tensor.from_function(on_rows, *whole_rows, dtype=result_row, elementwise=True)
    return Tensor(dtype, (count, *row), results.data)


def _on_rows(function: Callable[..., Array], forms: Sequence[tuple[str, tuple[int, ...]]], *rows: Array) -> Array:
    import numpy as np

    arrays = [
        each.view(dtypes.to_numpy(dtype)).reshape(-1, *row) for each, (dtype, row) in zip(rows, forms, strict=True)
    ]
    with np.errstate(all="ignore"):  # a scale may be infinite, and the value then says so
        result = np.ascontiguousarray(function(*arrays))
    return result.reshape(-1).view(f"V{result.nbytes // len(result)}")
