"""The arithmetic of `cast`, on one flat block at a time.

- Whatever is narrower than float32 is reached through float32, as in torch, though that rounds a float64 twice.
- Where the two disagree, JAX decides: NaN keeps its sign, float8_e4m3fn overflows to NaN, and a float that no
  integer of the dtype can hold is clamped.
- bfloat16 travels as uint16, because importing ml_dtypes takes as long as casting a gigabyte.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ckport import dtypes

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Block = NDArray[Any]

#: The floats that have neither infinity nor NaN.
ALWAYS_FINITE = ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")
_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")
_SMALLEST_NORMAL_FLOAT16 = 0x38800000  # 2**-14, as the bits of a float32


def carrier(dtype: str) -> str:
    """The dtype of the blocks that stand for `dtype` here."""
    return "uint16" if dtype == "bfloat16" else dtype


def from_bfloat16(bits: Block) -> Block:
    """The float32 values of bfloat16's bits, which are their upper halves."""
    wide = bits.astype("u4")
    wide <<= 16
    return wide.view("f4")


def rounded(block: Block, dtype: str, saturate: bool) -> tuple[Block, bool]:
    """The block as `dtype`, and whether any value overflowed."""
    import numpy as np

    with np.errstate(all="ignore"):
        if block.dtype.name in dtypes.EXTENDED:
            block = block.astype("c8" if block.dtype.name == "complex32" else "f4")  # exact, and NumPy's own
        if dtypes.is_float(dtype):
            return _to_float(block, dtype, saturate)
        if dtype.startswith(("int", "uint")):
            return _to_integer(block, dtype, saturate)
        result = block.astype(dtypes.to_numpy(dtype))
        return result, bool((np.isfinite(block) & ~np.isfinite(result)).any())


def _to_float(block: Block, dtype: str, saturate: bool) -> tuple[Block, bool]:
    import numpy as np

    if dtypes.itemsize(dtype) >= 4 and dtypes.itemsize(dtype) >= block.itemsize:
        return block.astype(dtype, copy=False), False
    low, high = _limits(dtype)
    ordinary = low <= float(block.min()) and float(block.max()) <= high  # never with a NaN
    result = _narrowed(block, dtype, ordinary=ordinary)
    if ordinary:
        return result, False
    back = from_bfloat16(result) if dtype == "bfloat16" else result.astype("f8")
    overflow = np.where(np.isfinite(block), ~np.isfinite(back), np.isinf(block) & np.isnan(back))
    if dtype in ALWAYS_FINITE:
        overflow = ~(np.abs(block) <= high)
    if saturate:
        result[overflow] = _narrowed(block[overflow].astype("f8").clip(low, high), dtype, ordinary=True)
    return result, bool(overflow.any())


def _narrowed(block: Block, dtype: str, *, ordinary: bool) -> Block:
    """`ordinary` promises that every value is within the finite range of `dtype`."""
    if dtypes.itemsize(dtype) < 4:
        block = block.astype("f4", copy=False)
    if dtype == "bfloat16":
        return _to_bfloat16(block, ordinary)
    if dtype == "float16":
        return _to_float16(block, ordinary)
    return block.astype(dtypes.to_numpy(dtype))


def _to_bfloat16(block: Block, ordinary: bool) -> Block:
    # Adding just under half a unit, and one more if the kept half is odd, rounds to nearest even.
    bits = block.view("u4")
    total: Block = bits >> 16
    total &= 1
    total += 0x7FFF
    total += bits
    total >>= 16
    if not ordinary:
        nan = block != block
        total[nan] = (bits[nan] >> 16) & 0x8000 | 0x7FC0
    return total.astype("u2")


def _to_float16(block: Block, ordinary: bool) -> Block:
    """Twice as fast as NumPy's own, and forty times for the subnormal results that an optimizer's moments give."""
    import numpy as np

    # Adding a power of two that is 13 places above the value makes the FPU round away the 13 bits that float16 lacks.
    # The sum's low bits are then the significand, which is added to the exponent so that it may carry.
    bits = block.view("u4")
    power = bits & 0x7F800000
    np.maximum(power, _SMALLEST_NORMAL_FLOAT16, out=power)
    power += 13 << 23
    total = abs(block)
    total += power.view("f4")
    total = total.view("u4")
    power -= _SMALLEST_NORMAL_FLOAT16 + (13 << 23)
    power >>= 13
    total += power
    result: Block = total.astype("u2")
    result |= (bits >> 16).astype("u2") & 0x8000
    result = result.view("f2")
    if not ordinary:
        rest = ~(abs(block) <= _limits("float16")[1])
        result[rest] = block[rest]
    return result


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
    if dtype == "bfloat16":
        return -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16
    if dtype in dtypes.EXTENDED:
        import ml_dtypes as library
    else:
        import numpy as library
    if dtypes.is_float(dtype):
        info = library.finfo(dtypes.to_numpy(dtype))
        return float(info.min), float(info.max)
    info = library.iinfo(dtypes.to_numpy(dtype))
    return int(info.min), int(info.max)
