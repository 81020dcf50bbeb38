"""The merged weights, as recipes. Sums are taken in float32, or in float64 for such a weight, and rounded once.

A row of `B @ A` needs only a row of B. So the product is a tensor of bands of rows, which threads compute side by
side, and which is added to the weight element by element. Neither is ever in memory whole. A band is a
stream, so that it reads A once; `by_rows` would read it for every block, or keep every layer's in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ckport import Data, Error, Tensor, dtypes, note

from ..casting.narrow_floats import carrier
from ..casting.rounding import rounded
from ..rows import row_blocks, row_ranges
from .adapter import Layer

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BAND = 1 << 22  # elements that one thread takes
_BLOCK = 1 << 18  # elements of one product, which stay in the CPU's cache


class Change(NamedTuple):
    delta: Tensor
    magnitude: Tensor | None = None  # with DoRA, the length that each output's weights have after the delta
    is_transposed: bool = False  # the outputs are columns


def low_rank(layer: Layer, weight: Tensor, scaling: float, is_transposed: bool) -> Change:
    """A convolution's A has the kernel's axes too, and its B has the size 1 there."""
    rank, outputs = layer.a.shape[0], layer.b.shape[0]
    wanted = (*layer.a.shape[1:], outputs) if is_transposed else (outputs, *layer.a.shape[1:])
    if weight.shape != wanted or math.prod(layer.b.shape[1:]) != rank:
        raise Error(
            f"{weight} does not fit the adapter's factors, {layer.a} and {layer.b}",
            remedy="The source must be the model that it was trained on. Grouped convolutions cannot be merged.",
        )
    if layer.magnitude is not None and math.prod(layer.magnitude.shape) != outputs:
        raise Error(f"{weight} does not fit the adapter's magnitudes, {layer.magnitude}", remedy="Save it again.")
    a, b = layer.a.reshape((rank, math.prod(layer.a.shape[1:]))), layer.b.reshape((outputs, rank))
    left, right = (a.transpose((1, 0)), b.transpose((1, 0))) if is_transposed else (b, a)
    magnitude = None if layer.magnitude is None else layer.magnitude.reshape((outputs,))
    return Change(_product(left, right, scaling, _wide(weight)), magnitude, is_transposed)


def bias_change(bias: Tensor, own: Tensor, scaling: float) -> Change:
    if bias.shape != own.shape or bias.ndim != 1:
        raise Error(f"{own} does not fit the adapter's bias, {bias}", remedy="Save it again.")
    return Change(_product(bias.reshape((len(bias), 1)), _ones(1, 1), scaling, _wide(own)))


def with_rows(weight: Tensor, rows: Sequence[int], values: Tensor) -> Tensor:
    """`weight`, with `values` in those rows."""
    if values.shape != (len(rows), *weight.shape[1:]) or not all(0 <= row < len(weight) for row in rows):
        raise Error(f"{weight} does not fit the adapter's tokens, {values}", remedy="Use pad for a larger vocabulary.")
    values, parts, done = applied(values, [], weight.dtype, "the adapter's tokens"), [], 0
    for row, index in sorted({row: index for index, row in enumerate(rows)}.items()):
        parts += [weight.slice(0, done, row), values.slice(0, index, index + 1)]
        done = row + 1
    return Tensor.concat([*parts, weight.slice(0, done, len(weight))])


def applied(weight: Tensor, changes: Sequence[Change], dtype: str, name: str) -> Tensor:
    """The weight after each of the changes, as `dtype`."""
    if not changes and weight.dtype == dtype:
        return weight
    terms: list[Tensor] = []
    is_factor: list[bool] = []

    def so_far(dtype: str) -> Tensor:
        combine = partial(_combined, weight.dtype, dtype, tuple(is_factor), name)
        inputs = weight.view(carrier(weight.dtype)), *(term.reshape(weight.shape) for term in terms)
        return Tensor.from_function(combine, *inputs, dtype=carrier(dtype), elementwise=True).view(dtype)

    for change in changes:
        terms.append(change.delta)
        is_factor.append(False)
        if change.magnitude is not None:
            summed = so_far(_wide(weight)).reshape(change.delta.shape)
            terms.append(_rescaling(summed, change.magnitude, change.is_transposed))
            is_factor.append(True)
    return so_far(dtype)


def _wide(weight: Tensor) -> str:
    return "float64" if weight.dtype == "float64" else "float32"


def _combined(
    source: str, dtype: str, is_factor: tuple[bool, ...], name: str, block: NDArray[Any], *terms: NDArray[Any]
) -> NDArray[Any]:
    import numpy as np

    wide = "float64" if source == "float64" else "float32"
    total = rounded(block, source, wide, saturate=False)[0]
    with np.errstate(all="ignore"):
        for term, multiplies in zip(terms, is_factor, strict=True):
            total = total * term if multiplies else total + term
    result, overflowed = rounded(total, wide, dtype, saturate=False)
    if overflowed:
        note(f"With the adapter, values of '{name}' overflow {dtype}, and became infinite.", loss=True)
    return result


def _product(left: Tensor, right: Tensor, scaling: float, dtype: str) -> Tensor:
    width = right.shape[1]
    bands = [
        Data.stream(
            (stop - start) * width * dtypes.itemsize(dtype),
            partial(_product_chunks, left.slice(0, start, stop), right, scaling, dtype),
        )
        for start, stop in row_ranges(len(left), width, _BAND)
    ]
    return Tensor(dtype, (len(left), width), Data.join(bands))


def _product_chunks(left: Tensor, right: Tensor, scaling: float, dtype: str) -> Iterator[Any]:
    rows, columns = _read(left, dtype), _read(right, dtype)
    for start, stop in row_ranges(len(rows), columns.shape[1], _BLOCK):
        block = rows[start:stop] @ columns
        block *= scaling  # after the product, as PEFT does
        yield memoryview(block).cast("B")


def _rescaling(summed: Tensor, magnitude: Tensor, is_transposed: bool) -> Tensor:
    """For each element, the factor that gives its output's weights their magnitude. It takes a pass of its own."""
    (height, width), dtype = summed.shape, summed.dtype

    def factors(part: Tensor, wanted: Tensor) -> Data:
        return Data.later(len(wanted) * dtypes.itemsize(dtype), partial(_factors, part, wanted, is_transposed))

    if is_transposed:
        return _product(_ones(height, 1), Tensor(dtype, (1, width), factors(summed, magnitude)), 1, dtype)
    bands = [factors(summed.slice(0, *band), magnitude.slice(0, *band)) for band in row_ranges(height, width, _BAND)]
    return _product(Tensor(dtype, (height, 1), Data.join(bands)), _ones(1, width), 1, dtype)


def _factors(summed: Tensor, magnitude: Tensor, is_transposed: bool) -> Data:
    import numpy as np

    blocks = row_blocks(summed, _BLOCK)
    with np.errstate(all="ignore"):
        squares = (np.square(block).sum(axis=0 if is_transposed else 1, dtype="f8") for block in blocks)
        norms = np.sqrt(sum(squares) if is_transposed else np.concatenate(list(squares))).astype(summed.dtype)
        return Data.of((_read(magnitude, summed.dtype) / norms).tobytes())


def _ones(*shape: int) -> Tensor:
    return Tensor("uint8", shape, Data.of(b"\1" * math.prod(shape)))


def _read(tensor: Tensor, dtype: str) -> NDArray[Any]:
    return tensor.numpy().astype(dtype, copy=False)
