"""`cast`: which tensors change, and what is reported. `rounding` has the arithmetic."""

from __future__ import annotations

from functools import partial
from typing import Any

from ckport import Checkpoint, Error, Path, Pattern, Tensor, Transform, dtypes, note, path_text, quote_path

from ...messages import listed
from ..common import chosen, is_named
from . import rounding, tables
from .narrow_floats import carrier

_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}


def cast(dtype: str, *patterns: Pattern, saturate: bool = False, optional: bool = False) -> Transform:
    """Give tensors another DTYPE, rounding to nearest even as torch and JAX do, and report values that overflow.

    Integers become floats, and floats integers, only where a pattern spells out the tensor's own name.
    With saturate=true, a value that overflows becomes the nearest one that DTYPE has.

    Example: -t 'cast bfloat16 params/**'
    """
    target = dtype_named(dtype)
    family = _family(target)
    if family is None:
        raise Error(f"{target} is not a type of number.")
    if family in ("integer", "bool") and not patterns:
        raise Error(f"it makes {target} only of tensors that a pattern selects, as in 'cast {target} step'.")

    def apply(ckpt: Checkpoint) -> Checkpoint:
        selected = chosen(ckpt, patterns, optional)
        paths = [path for path in selected if _family(ckpt.tensors[path].dtype) == family or is_named(path, patterns)]
        if patterns and (left := sorted(set(selected).difference(paths), key=path_text)):
            note(f"cast left {listed(left)} unchanged. A tensor becomes {family} only if a pattern ends in its name.")
        names = {ckpt.tensors[path]: path for path in reversed(paths)}
        return ckpt.map_tensors(lambda tensor: _cast(tensor, target, names[tensor], saturate), paths)

    return apply


def dtype_named(name: str) -> str:
    """The dtype that a user means, as by bf16."""
    dtype = _ALIASES.get(name, name)
    dtypes.itemsize(dtype)  # refuses a name that is no dtype, and suggests one
    return dtype


def _family(dtype: str) -> str | None:
    if dtypes.is_float(dtype):
        return "floating-point"
    if dtype.startswith(("int", "uint")):
        return "integer"
    if dtype.startswith("complex"):
        return "complex"
    return "bool" if dtype == "bool" else None


def _cast(tensor: Tensor, dtype: str, path: Path, saturate: bool) -> Tensor:
    source = tensor.dtype
    if source == dtype:
        return tensor
    if _family(source) is None or (_family(source) == "complex" and _family(dtype) != "complex"):
        raise Error(f"{tensor} cannot become {dtype}", remedy="Add a pattern that leaves it out.")
    if _family(dtype) == "integer":
        outcome = "wrapped round" if _family(source) == "integer" and not saturate else "were clamped"
    else:
        outcome = "were clamped" if saturate or dtype in rounding.ALWAYS_FINITE else "became infinite or NaN"
    # The text has no count, so that every block that overflows makes the same, single note.
    overflow = f"Values of {quote_path(path)} overflow {dtype}, and {outcome}."
    convert = partial(_convert, source, dtype, saturate, overflow)
    converted = Tensor.from_function(convert, tensor.view(carrier(source)), dtype=carrier(dtype), elementwise=True)
    return converted.view(dtype)


def _convert(source: str, dtype: str, saturate: bool, overflow: str, block: Any) -> Any:
    if tables.has_table(source, dtype):
        result, overflowed = tables.table(source, dtype, saturate).cast(block)
    else:
        result, overflowed = rounding.rounded(block, source, dtype, saturate)
    if overflowed:
        note(overflow, loss=True)
    return result
