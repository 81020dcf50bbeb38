"""`pad SIDE NAME from X to Y`, for padding that a sum cannot spell because the other side cuts it into pieces."""

from __future__ import annotations

from collections.abc import Sequence

from ckport import Error, Tensor

from ..tensors import zeros
from .language.statements import Padding
from .values import Values


def lengthened(tensor: Tensor, padding: Padding, values: Values) -> Tensor | None:
    """A source's tensor as the rules see it. None if it has another length than the statement says."""
    stored, padded = (values.evaluate(each, padding.line) for each in (padding.stored, padding.padded))
    if tensor.shape[:1] != (stored,):
        return None
    if type(padded) is not int or padded < tensor.shape[0]:
        raise Error(f"in {padding.line}, {stored} rows cannot be padded to {str(padded)[:40]}.")
    return Tensor.concat([tensor, zeros(tensor.dtype, (padded - tensor.shape[0], *tensor.shape[1:]))])


def rows_to_keep(shape: Sequence[int], padding: Padding, values: Values) -> int | None:
    """Of a result's tensor as the rules make it. None if it has fewer, or their number is not known."""
    stored = values.evaluate(padding.stored, padding.line)
    return stored if type(stored) is int and shape and 0 <= stored <= shape[0] else None


def length_problem(shape: Sequence[int], padding: Padding, values: Values) -> str:
    stored = values.evaluate(padding.stored, padding.line)
    expected = f"{padding.stored} is {'not known; add config=PATH' if stored is None else str(stored)[:40]}"
    return f"{padding.line}: '{padding.name}' has the shape {list(shape)}, but {expected}"
