"""Making an axis shorter or longer, as a vocabulary's is. The model's config follows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from ckport import Checkpoint, Data, Error, Pattern, Tensor, Transform, dtypes, note

from ..messages import listed
from ..tensors import repeated_data
from .common import checked_axis, chosen
from .config_updates import follow_sizes
from .rows import row_blocks


def slice(span: str, *patterns: Pattern, axis: int = 0, optional: bool = False) -> Transform:
    """Keep the elements START:STOP of an axis, as in Python: either may be left out, or count from the end.

    Example: -t 'slice :32000 *embed_tokens* lm_head*'
    """
    if (ends := re.fullmatch(r"(-?[0-9]+)?:(-?[0-9]+)?", span)) is None:
        raise Error(f"'{span}' is not a range", remedy="Write START:STOP, as in 0:100, :100 or -100:.")

    def change(tensor: Tensor) -> Tensor:
        size = tensor.shape[checked_axis(tensor, axis)]
        start, stop = (int(end) for end in (ends[1] or 0, ends[2] or size))
        start, stop = (end + size if end < 0 else end for end in (start, stop))
        # Python would clip the range, and so hide a wrong axis or pattern.
        if not 0 <= start < stop <= size:
            raise Error(f"axis {axis} of {tensor} has no elements {span}", remedy="Check axis= and the patterns.")
        return tensor if stop - start == size else tensor.slice(axis, start, stop)

    return _resizing(change, patterns, optional)


def pad(
    size: int, *patterns: Pattern, axis: int = 0, value: Literal["mean"] | int | float = 0, optional: bool = False
) -> Transform:
    """Lengthen an axis to SIZE, at its end. The new elements are value=, or the mean of those that are there.

    Example: -t 'pad 32064 *embed_tokens* lm_head* value=mean'
    """

    def change(tensor: Tensor) -> Tensor:
        along = checked_axis(tensor, axis)
        count, rest = size - tensor.shape[along], (*tensor.shape[:along], *tensor.shape[along + 1 :])
        if count < 0:
            raise Error(f"axis {axis} of {tensor} is longer than {size}", remedy="SIZE is the new total length.")
        if count == 0:
            return tensor
        if value != "mean":
            shape = (*rest[:along], count, *rest[along:])
            filler = Tensor(tensor.dtype, shape, repeated_data(_element(value, tensor.dtype), math.prod(shape)))
            return Tensor.concat([tensor, filler], along)
        if not dtypes.is_float(tensor.dtype) or not tensor.shape[along]:
            raise Error(f"{tensor} has no mean along axis {axis}", remedy="Give a number as value=.")
        others = [each for each in range(len(tensor.shape)) if each != along]
        row = Data.later(tensor.nbytes // tensor.shape[along], partial(_mean, tensor.transpose([along, *others])))
        rows = Tensor(tensor.dtype, (count, *rest), repeated_data(row, count))
        filler = rows.transpose([*range(1, along + 1), 0, *range(along + 1, len(tensor.shape))])
        return Tensor.concat([tensor, filler], along)

    return _resizing(change, patterns, optional)


def _resizing(change: Callable[[Tensor], Tensor], patterns: tuple[Pattern, ...], optional: bool) -> Transform:
    def apply(ckpt: Checkpoint) -> Checkpoint:
        paths = dict.fromkeys(chosen(ckpt, patterns, optional))
        # A model cannot load a tie whose names have different shapes.
        selected = {ckpt.tensors[path] for path in paths}
        if twins := [path for path, tensor in ckpt.tensors.items() if tensor in selected and path not in paths]:
            note(f"Tensors tied to a resized one were resized with it: {listed(twins)}.")
        return follow_sizes(ckpt, ckpt.map_tensors(change, [*paths, *twins]))

    return apply


def _element(value: float, dtype: str) -> Data:
    import numpy as np

    try:
        with np.errstate(all="ignore"):
            made = np.array(value).astype(dtypes.to_numpy(dtype)) if value else np.zeros((), dtypes.to_numpy(dtype))
        # A float may round the value, but must not overflow.
        fits = math.isfinite(made) == math.isfinite(value) if dtypes.is_float(dtype) else not value or made == value
    except (TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        raise Error(f"{dtype} cannot hold {value}", remedy="Give another value=.")
    return Data.of(made.tobytes())


def _mean(tensor: Tensor) -> Data:
    """Of its rows, a few of which are in memory at a time."""
    import numpy as np

    total: Any = np.zeros(math.prod(tensor.shape[1:]))
    for rows in row_blocks(tensor):
        total += rows.astype("f8").sum(axis=0)
    return Data.of((total / len(tensor)).astype(dtypes.to_numpy(tensor.dtype)).tobytes())
