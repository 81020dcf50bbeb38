"""Arithmetic on blocks of elements. Importing this imports NumPy, so it waits until a value is needed."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._ir import dtypes
from ..._ir.tensor import Tensor

Block = NDArray[Any]


def _widened(block: Block) -> Block:
    """As 64-bit floats or wider, in which NumPy can compute whatever the dtype was."""
    if block.dtype.name in ("float128", "complex256"):
        return block
    return block.astype(np.complex128 if block.dtype.name.startswith("complex") else np.float64)


def _is_long(block: Block) -> bool:
    return block.dtype.kind in "iu" and block.itemsize == 8


def _halves(block: Block) -> tuple[Block, Block | int]:
    """Two floats whose sum is exactly each element, since one cannot hold a 64-bit integer."""
    if not _is_long(block):
        return _widened(block), 0
    low = np.fmod(block, 1 << 32)
    return _widened(block - low), _widened(low)


def count_other_bits(a: Block, b: Block) -> int:
    raw = f"u{a.itemsize}" if a.itemsize in (1, 2, 4, 8) else f"V{a.itemsize}"
    return int(np.count_nonzero(a.view(raw) != b.view(raw)))


def errors(a: Block, b: Block, atol: float, rtol: float) -> tuple[int, float, float]:
    """How many elements are out of tolerance, the largest error, and the largest error relative to `b`."""
    with np.errstate(all="ignore"):
        if _is_long(a) or _is_long(b):
            (a, a_low), (b, b_low) = _halves(a), _halves(b)
            error, scale = np.abs((a - b) + (a_low - b_low)), np.abs(b + b_low)
        else:
            a, b = _widened(a), _widened(b)
            error, scale = np.abs(a - b), np.abs(b)
        if not np.isfinite(error.max()):  # a NaN or an infinity equals itself, and is far from all else
            odd = ~np.isfinite(error)
            a, b = a[odd], b[odd]
            error[odd], scale[odd] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf), 1
        beyond = np.count_nonzero(error > atol + rtol * scale)
        return int(beyond), float(error.max()), float(np.fmax.reduce(error / scale, initial=0))


def statistics(tensor: Tensor) -> dict[str, Any]:
    """The counts of NaNs and infinities, and the minimum, maximum and mean of the rest; magnitudes if complex."""
    total = math.prod(tensor.shape)
    lows, highs, shares, nans, infinities = [], [], [], 0, 0
    for block in tensor.blocks():
        with np.errstate(all="ignore"):
            if dtypes.is_float(tensor.dtype) or tensor.dtype.startswith("complex"):
                block = np.abs(_widened(block)) if tensor.dtype.startswith("complex") else _widened(block)
                if not (finite := np.isfinite(block)).all():
                    nans += int(np.isnan(block).sum())
                    infinities += int(np.isinf(block).sum())
                    block = block[finite]
            elif block.dtype.kind not in "iu":
                block = block.astype(np.int8)  # bool, and the integers that are narrower than a byte
            if block.size:
                number = float if block.dtype.kind == "f" else int
                lows.append(number(block.min()))
                highs.append(number(block.max()))
                share = block.sum(dtype=np.float64) / total
                shares.append(float(share if np.isfinite(share) else (block / total).sum()))
    mean = sum(shares) * (total / (total - nans - infinities)) if shares else None
    low, high = min(lows, default=None), max(highs, default=None)
    return {"min": low, "max": high, "mean": mean, "nan": nans, "inf": infinities}
