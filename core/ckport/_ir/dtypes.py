"""A dtype is its NumPy or ml_dtypes name. Knowing its width imports neither."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from .errors import Error
from .matching import suggest

if TYPE_CHECKING:
    import numpy as np

_CODES = {
    "bool": "b1",
    **{f"int{8 * width}": f"i{width}" for width in (1, 2, 4, 8)},
    **{f"uint{8 * width}": f"u{width}" for width in (1, 2, 4, 8)},
    **{f"float{8 * width}": f"f{width}" for width in (2, 4, 8, 16)},
    **{f"complex{8 * width}": f"c{width}" for width in (8, 16, 32)},
}
_NAMES = {code: name for name, code in _CODES.items()}
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_NARROW = ("int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")  # a byte each
_EXTENDED = {
    "bfloat16": 2,
    "complex32": 4,
    **{f"float8_{variant}": 1 for variant in _FLOAT8},
    **dict.fromkeys(_NARROW, 1),
}
_FLEXIBLE = {"void": ("V", 8), "bytes": ("S", 8), "str": ("U", 32)}  # the letter, and the bits that it counts
_TIMES = {"datetime64": "M8", "timedelta64": "m8"}
_TIME_UNIT = r"\[[0-9]{0,9}(?:[YMWDhms]|[munpfa]s)\]"

#: The numbers that NumPy has on every platform.
STANDARD = frozenset(_CODES) - {"float128", "complex256"}
#: The numbers that ml_dtypes adds.
EXTENDED = frozenset(_EXTENDED)


@lru_cache(256)
def itemsize(dtype: str) -> int:
    """The bytes of one element. Raises `Error` for a name that is no dtype."""
    if dtype in _EXTENDED:
        return _EXTENDED[dtype]
    descr = to_descr(dtype)
    if descr is None:
        raise Error(f"{dtype!r} is not a dtype that ckport knows", remedy=suggest(dtype, sorted(STANDARD | EXTENDED)))
    return int(descr[2:].partition("[")[0]) * (4 if descr[1] == "U" else 1)


def is_float(dtype: str) -> bool:
    """Whether the dtype holds real floating-point numbers."""
    return dtype.startswith(("float", "bfloat"))


@lru_cache(256)
def to_descr(dtype: str) -> str | None:
    """NumPy's little-endian type string, such as "<f4"; None for a dtype that NumPy alone does not have."""
    if code := _CODES.get(dtype):
        return ("|" if code[1:] == "1" else "<") + code
    if (match := re.fullmatch(r"(void|bytes|str)([0-9]{0,12})", dtype)) is not None:
        letter, bits = _FLEXIBLE[match[1]]
        count, odd = divmod(int(match[2] or 0), bits)
        return None if odd else f"{'<' if letter == 'U' else '|'}{letter}{count}"
    if (match := re.fullmatch(f"(datetime64|timedelta64)({_TIME_UNIT})?", dtype)) is not None:
        return f"<{_TIMES[match[1]]}{match[2] or ''}"
    return None


@lru_cache(256)
def from_descr(descr: str) -> tuple[str, bool]:
    """The dtype of a NumPy type string, and whether its bytes are big-endian."""
    code = descr.lstrip("<>|=")
    big_endian = descr.startswith(">")
    if code in _NAMES:
        return _NAMES[code], big_endian
    for name, (letter, bits) in _FLEXIBLE.items():
        if re.fullmatch(letter + "[0-9]{1,10}", code):
            return f"{name}{int(code[1:]) * bits or ''}", big_endian and letter == "U"
    for name, start in _TIMES.items():
        if re.fullmatch(f"{start}({_TIME_UNIT})?", code):
            return name + code[2:], big_endian
    raise Error(f"NumPy's type {descr!r} is not one that ckport reads", remedy="Save the array as plain numbers.")


@lru_cache(256)
def to_numpy(dtype: str) -> np.dtype[Any]:
    """The NumPy dtype. ml_dtypes is slow to import, so only its own types pay for it."""
    import numpy as np

    if dtype not in _EXTENDED:
        if itemsize(dtype) >= 1 << 31:
            raise Error(f"one element of {dtype} is larger than NumPy allows", remedy="Drop it with a transform.")
        return np.dtype(to_descr(dtype))
    import ml_dtypes

    if not hasattr(ml_dtypes, dtype):
        raise Error(f"the installed ml_dtypes has no {dtype}", remedy="Upgrade it: pip install --upgrade ml_dtypes.")
    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype))
    return found
