"""The arithmetic of `cast`, on one flat block at a time.

- Whatever is narrower than float32 is reached through float32, as in torch, though that rounds a float64 twice.
- Where the two disagree, JAX decides: NaN keeps its sign, float8_e4m3fn overflows to NaN, and a float that no
  integer of the dtype can hold is clamped.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ckport import dtypes

from .narrow_floats import LAYOUTS, narrowed, widened

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Block = NDArray[Any]

#: The floats that have neither infinity nor NaN.
ALWAYS_FINITE = ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")


def rounded(block: Block, source: str, dtype: str, saturate: bool) -> tuple[Block, bool]:
    """A block of `source` as `dtype`, each in its carrier, and whether any value overflowed."""
    import numpy as np

    if dtypes.is_float(dtype):
        result, overflow = to_float(block, source, dtype, saturate)
        return result, overflow is not None and bool(overflow.any())
    with np.errstate(all="ignore"):
        block = _native(block, source)
        if dtype.startswith(("int", "uint")):
            return _to_integer(block, dtype, saturate)
        result = block.astype(dtypes.to_numpy(dtype))
        return result, bool((np.isfinite(block) & ~np.isfinite(result)).any())


def to_float(block: Block, source: str, dtype: str, saturate: bool) -> tuple[Block, Block | None]:
    """Likewise, with a mask of the values that overflowed, or None if none can have."""
    import numpy as np

    with np.errstate(all="ignore"):
        block = _native(block, source)
        if dtypes.itemsize(dtype) >= 4 and dtypes.itemsize(dtype) >= block.itemsize:
            return block.astype(dtype, copy=False), None
        low, high = _limits(dtype)
        ordinary = low <= float(block.min()) and float(block.max()) <= high  # never with a NaN
        result = _narrowed(block, dtype, ordinary=ordinary)
        if ordinary:
            return result, None
        back = _native(result, dtype)
        overflow = np.where(np.isfinite(block), ~np.isfinite(back), np.isinf(block) & np.isnan(back))
        if dtype in ALWAYS_FINITE:
            overflow = ~(np.abs(block) <= high)
        if saturate:
            result[overflow] = _narrowed(block[overflow].astype("f8").clip(low, high), dtype, ordinary=True)
        return result, overflow


def _native(block: Block, dtype: str) -> Block:
    """The same values in a dtype of NumPy's own."""
    if dtype in LAYOUTS:
        return widened(block, dtype)
    return block.astype("c8" if dtype == "complex32" else "f4") if dtype in dtypes.EXTENDED else block


def _narrowed(block: Block, dtype: str, *, ordinary: bool) -> Block:
    if dtypes.itemsize(dtype) < 4:
        block = block.astype("f4", copy=False)
    return narrowed(block, dtype, ordinary=ordinary) if dtype in LAYOUTS else block.astype(dtypes.to_numpy(dtype))


def _to_integer(block: Block, dtype: str, saturate: bool) -> tuple[Block, bool]:
    import numpy as np

    (low, high), target = _limits(dtype), dtypes.to_numpy(dtype)
    is_float = block.dtype.kind == "f"
    if is_float:
        block = np.trunc(block.astype("f8"))
    if low <= block.min().item() and block.max().item() <= high:  # Python compares ints and floats exactly
        return block.astype(target), False
    if not is_float:
        own = np.iinfo(block.dtype)
        return (block.clip(max(low, own.min), min(high, own.max)) if saturate else block).astype(target), True
    above, below = block >= float(high + 1), block < low
    result = np.where(above | below | np.isnan(block), 0, block).astype(target)
    result[above], result[below] = high, low
    return result, True


def _limits(dtype: str) -> tuple[Any, Any]:
    """The least and the greatest finite value, as Python's numbers."""
    if dtype in LAYOUTS:
        return -LAYOUTS[dtype].largest, LAYOUTS[dtype].largest
    if dtype in dtypes.EXTENDED:
        import ml_dtypes as library
    else:
        import numpy as library
    if dtypes.is_float(dtype):
        info = library.finfo(dtypes.to_numpy(dtype))
        return float(info.min), float(info.max)
    info = library.iinfo(dtypes.to_numpy(dtype))
    return int(info.min), int(info.max)
