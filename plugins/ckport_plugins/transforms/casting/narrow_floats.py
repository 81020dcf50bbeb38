"""The common floats below 32 bits, as arithmetic on their bits.

It is several times as fast as the libraries' own conversions, and importing ml_dtypes alone takes as long as casting a
gigabyte. A dtype that NumPy lacks travels in its *carrier*, the unsigned integer of its width.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Block = NDArray[Any]


class Layout(NamedTuple):
    carrier: str
    mantissa: int  # bits
    bias: int
    largest: float
    overflow: int  # the code after that of the largest value: infinity, or NaN where there is none
    nan: int


LAYOUTS = {
    "bfloat16": Layout("uint16", 7, 127, float.fromhex("0x1.fep127"), 0x7F80, 0x7FC0),
    "float16": Layout("float16", 10, 15, 65504.0, 0x7C00, 0x7E00),
    "float8_e4m3fn": Layout("uint8", 3, 7, 448.0, 0x7F, 0x7F),
    "float8_e5m2": Layout("uint8", 2, 15, 57344.0, 0x7C, 0x7E),
}


def carrier(dtype: str) -> str:
    return LAYOUTS[dtype].carrier if dtype in LAYOUTS else dtype


def widened(block: Block, dtype: str) -> Block:
    """The values in a carrier, as a dtype of NumPy's own."""
    if carrier(dtype) == dtype:
        return block
    if dtype != "bfloat16":
        return _float8_values(dtype).take(block)
    wide = block.astype("u4")  # its bits are the upper half of a float32's
    wide <<= 16
    return wide.view("f4")


@cache
def _float8_values(dtype: str) -> Block:
    import numpy as np

    layout, codes = LAYOUTS[dtype], np.arange(128)
    exponents, fractions = codes >> layout.mantissa, codes % (1 << layout.mantissa) / (1 << layout.mantissa)
    values = np.ldexp(fractions + (exponents > 0), np.maximum(exponents, 1) - layout.bias)
    values[layout.overflow :] = np.nan
    if layout.overflow != layout.nan:
        values[layout.overflow] = np.inf
    return np.concatenate([values, -values]).astype("f4")


def narrowed(block: Block, dtype: str, *, ordinary: bool) -> Block:
    """float32 values in the carrier of `dtype`. `ordinary` promises that all are within its finite range."""
    if dtype == "bfloat16":
        return _to_bfloat16(block, ordinary)
    import numpy as np

    layout, bits = LAYOUTS[dtype], block.view("u4")
    width = np.dtype(layout.carrier).itemsize
    magnitudes = abs(block) if ordinary else np.fmin(abs(block), np.float32(2 * layout.largest))
    codes = _codes(magnitudes, layout)
    if not ordinary:
        codes = np.where(block != block, layout.nan, np.minimum(codes, layout.overflow))
    codes = codes.astype(f"u{width}")
    signs = (bits >> (32 - 8 * width)).astype(codes.dtype)
    signs &= 1 << (8 * width - 1)
    codes |= signs
    result: Block = codes.view(layout.carrier)
    if not ordinary and dtype == "float16":
        result[block != block] = block[block != block]  # NumPy keeps a NaN's payload
    return result


def _codes(magnitudes: Block, layout: Layout) -> Block:
    """The codes of finite, positive values, which it overwrites."""
    import numpy as np

    # Adding a power of two that is far enough above the value makes the FPU round away the bits that the dtype lacks.
    # The sum's low bits are then the significand, which is added to the exponent so that it may carry.
    lacking, smallest_normal = 23 - layout.mantissa, (128 - layout.bias) << 23
    power = magnitudes.view("u4") & 0x7F800000
    np.maximum(power, smallest_normal, out=power)
    power += lacking << 23
    magnitudes += power.view("f4")
    codes: Block = magnitudes.view("u4")
    codes -= power
    power -= smallest_normal + (lacking << 23)
    power >>= lacking
    codes += power
    return codes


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
