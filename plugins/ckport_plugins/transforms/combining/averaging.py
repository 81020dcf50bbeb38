"""`average`: a model soup, a task vector, or the mean of the last steps of a run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ckport import Checkpoint, Context, Error, Path, Tensor, Transform, argument, dtypes, note
from ckport.text import some

from .pairing import across


def average(
    *others: Checkpoint,
    last: int | None = None,
    weights: tuple[float, ...] = (),
    normalize: bool = True,
    at: Path = (),
    step: str | None = None,
    context: Context,
) -> Transform:
    """Average each floating-point tensor with those of the OTHERS, or over the last= steps of the source's run.

    The sum is taken in float64, and the result has the source's dtype. Integers and plain values come from the source.
    weights= has one for each checkpoint, the source's or the newest step's first. They are divided by their sum, unless
    that is 0 or normalize=false. at= limits it to one subtree; step= is the others' step.

    Example: -t 'average other.pt'
    """
    if bool(others) == (last is not None):
        raise Error("it takes either other checkpoints or last=N.")
    if last is not None:
        if last < 1 or step is not None:
            raise Error(
                f"last= counts steps back from the source's, which {argument('step')} chooses",
                remedy="It must be 1 or more.",
            )
        others = tuple(context.history(last, inclusive=True))
        note(f"average took the steps {some((other.metadata.step for other in others), 12)} of the source's run.")
    shares, divisor = _shares(weights, last or len(others) + 1, normalize)

    def fits(ours: Tensor, theirs: Tensor) -> bool:
        wide = _accumulator(ours)
        return wide is None or (wide, ours.shape) == (_accumulator(theirs), theirs.shape)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        rest, factors = others, shares
        if last is not None and _is_final_model(ckpt, others[0]):
            factors = (0.0, *shares)  # it gives only what is not averaged
        elif last is not None:
            rest = others[1:]  # the first is the source, before any other transform
        return across(rest, at, partial(_mean, factors, divisor), fits)(ckpt)

    return apply


def _accumulator(tensor: Tensor) -> str | None:
    """The dtype in which it is summed; None if it is not averaged."""
    if tensor.dtype.startswith("complex"):
        return "complex128"
    return "float64" if dtypes.is_float(tensor.dtype) else None


def _is_final_model(ckpt: Checkpoint, step: Checkpoint) -> bool:
    """Whether it is the directory that holds the steps, as a Trainer's is at the end."""
    return step.metadata.source is not None and step.metadata.source.parent == ckpt.metadata.source


def _shares(weights: tuple[float, ...], count: int, normalize: bool) -> tuple[tuple[float, ...], float]:
    """What each checkpoint is multiplied by, and what their sum is divided by."""
    if weights and len(weights) != count:
        raise Error(f"weights= has {len(weights)} numbers for {count} checkpoints", remedy="The source's comes first.")
    if weights and (not any(weights) or not all(map(math.isfinite, weights))):
        raise Error("weights= must be finite numbers, and not all 0.")
    shares = weights or (1.0,) * count
    total = math.fsum(shares)
    if not normalize or abs(total) < 1e-12 * max(map(abs, shares)):  # a difference, such as a task vector
        return shares, 1.0
    if weights and not math.isclose(total, 1):
        note(f"average divided the weights by their sum, {total:g}. normalize=false takes them as they are.")
    return shares, total


def _mean(shares: Sequence[float], divisor: float, tensors: Sequence[Tensor]) -> Tensor:
    first, wide = tensors[0], _accumulator(tensors[0])
    if wide is None:
        return first
    # What counts for nothing is not read, and its NaNs stay out.
    counting = [tensor for tensor, share in zip(tensors, shares, strict=True) if share]
    mean = partial(_mean_of_blocks, wide, first.dtype, tuple(filter(None, shares)), divisor)
    return Tensor.from_function(mean, *counting, dtype=first.dtype, elementwise=True)


def _mean_of_blocks(wide: str, dtype: str, shares: Sequence[float], divisor: float, *blocks: Any) -> Any:
    import numpy as np

    with np.errstate(all="ignore"):
        pairs = zip(blocks, shares, strict=True)
        terms = (block.astype(wide) if share == 1 else block.astype(wide) * share for block, share in pairs)
        total = next(terms)
        for term in terms:
            total += term
        total /= divisor
        result = total.astype(dtypes.to_numpy(dtype))
        can_overflow = sum(map(abs, shares)) > abs(divisor) * (1 + 1e-9)  # a true mean lies between its terms
        if can_overflow and (np.isfinite(total) & ~np.isfinite(result)).any():
            note(f"With these weights, some values overflow {dtype}.", loss=True)
        return result
