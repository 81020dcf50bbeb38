"""Casting between floats of at most 16 bits, by a table of what becomes of every value."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from ckport import dtypes

from . import rounding
from .narrow_floats import LAYOUTS, carrier

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Block = NDArray[Any]

_BATCH = 1 << 15  # NumPy widens the indices to 64 bits, and so many stay in the cache
# The bits of the bfloat16 values at which the normal numbers of float16 start and end.
_FIRST_NORMAL, _PAST_NORMAL = 113 << 7, 143 << 7


def has_table(source: str, dtype: str) -> bool:
    return source in LAYOUTS and dtypes.is_float(dtype) and dtypes.itemsize(dtype) <= 2


class Table:
    def __init__(self, source: str, dtype: str, saturate: bool) -> None:
        import numpy as np

        width = dtypes.itemsize(source)
        codes = np.arange(256**width, dtype=f"u{width}")
        self._results, overflow = rounding.to_float(codes.view(carrier(source)), source, dtype, saturate)
        self._overflows = np.zeros(len(codes), bool) if overflow is None else overflow
        self._codes, self._magnitude = codes.dtype, len(codes) // 2 - 1
        self._least_overflow = int((codes[self._overflows] & self._magnitude).min(initial=self._magnitude + 1))
        self._is_shift = (source, dtype) == ("bfloat16", "float16")

    def cast(self, block: Block) -> tuple[Block, bool]:
        """What `rounding.rounded` gives."""
        codes = block.view(self._codes)
        magnitudes = codes & self._magnitude
        overflowed = int(magnitudes.max()) >= self._least_overflow and bool(self._overflows[codes].any())
        return self._shifted(codes, magnitudes) if self._is_shift else self._looked_up(codes), overflowed

    def _looked_up(self, codes: Block) -> Block:
        import numpy as np

        result = np.empty(len(codes), self._results.dtype)
        for start in range(0, len(codes), _BATCH):
            batch = slice(start, start + _BATCH)
            self._results.take(codes[batch], out=result[batch], mode="wrap")  # which checks no bounds
        return result

    def _shifted(self, codes: Block, magnitudes: Block) -> Block:
        """A bfloat16 that is a normal float16 needs only a new bias and a shift. Most weights are."""
        import numpy as np

        magnitudes -= _FIRST_NORMAL  # smaller ones wrap round
        others = np.flatnonzero(magnitudes >= _PAST_NORMAL - _FIRST_NORMAL)
        if len(others) > len(codes) // 8:
            return self._looked_up(codes)
        magnitudes *= 8
        magnitudes += 1 << 10
        magnitudes |= codes & 0x8000
        result: Block = magnitudes.view("f2")
        result[others] = self._results[codes[others]]
        return result


table = cache(Table)
