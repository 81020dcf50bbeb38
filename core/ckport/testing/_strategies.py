"""Hypothesis strategies for what checkpoints hold."""

import math
from collections.abc import Iterable
from typing import Any

from hypothesis import strategies as st

from .._contract.formats import Holds
from .._ir import dtypes as known
from .._ir.checkpoint import Checkpoint
from .._ir.data import Data
from .._ir.tensor import Tensor

_DTYPES = sorted(known.STANDARD | known.EXTENDED)
_VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | st.text() | st.binary()


def keys() -> st.SearchStrategy[str]:
    """Names as people write them, and odd ones: with separators, spaces, digits and accents."""
    return st.sampled_from(["w", "bias", "Dense_0", "0", "a.b", "a/b", "x y", "é", "名"]) | st.text(
        "ab_1./:|$-", min_size=1, max_size=4
    )


@st.composite
def tensors(draw: st.DrawFn, dtypes: Iterable[str] = _DTYPES, *, zero_size: bool = True) -> Tensor:
    """Small tensors of any bits, NaNs included: 0-d ones, zero-size ones, and non-contiguous views."""
    dtype = draw(st.sampled_from(sorted(dtypes)))
    shape = draw(st.lists(st.integers(0 if zero_size else 1, 3), max_size=3))
    if dtype.startswith("float4"):  # files hold it in pairs along the last axis, which may be transposed below
        shape = [2 * length for length in shape or [1]]
    size = math.prod(shape) * known.itemsize(dtype)
    content = draw(st.binary(min_size=size, max_size=size))
    for prefixes, mask in (("bool", 1), (("int2", "uint2"), 3), (("int4", "uint4", "float4"), 15), ("float6", 63)):
        if dtype.startswith(prefixes):  # the other bits of such a byte are no part of the value
            content = bytes(byte & mask for byte in content)
    tensor = Tensor(dtype, shape, Data.of(content))
    return tensor.transpose(range(len(shape))[::-1]) if draw(st.booleans()) else tensor


@st.composite
def checkpoints(
    draw: st.DrawFn, holds: Holds | None = None, *, names: st.SearchStrategy[str] | None = None
) -> Checkpoint:
    """Nested trees with ties, plain values and empty nodes, whose tensors are ones that `holds` allows."""
    holds, names = holds or Holds(), keys() if names is None else names
    allowed = holds.dtypes if holds.dtypes is not None else _DTYPES
    usable = filter(allowed if callable(allowed) else allowed.__contains__, _DTYPES)
    fresh = tensors(list(usable), zero_size=holds.zero_size)
    tied = draw(fresh)

    def containers(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        items = st.lists(children, max_size=3)
        return st.dictionaries(names | st.integers(0, 11), children, max_size=3) | items | items.map(tuple)

    branch = st.recursive(fresh | fresh | st.just(tied) | _VALUES, containers, max_leaves=5)
    return Checkpoint.from_tree(draw(st.dictionaries(names, branch, min_size=1, max_size=4)))
