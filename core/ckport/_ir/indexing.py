"""NumPy's indexing in two steps: which elements to read, and the index that gives the answer from those."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from .recipes.pieces import Shape

_MOST_RUNS = 1 << 12  # beyond this many scattered runs, reading what lies between them is cheaper


class Selection(NamedTuple):
    axis: int
    wanted: range | list[tuple[int, int]] | None  # ascending positions, or runs of them; None for all
    item: Any  # what stands in the index once only those are left


def selections(index: Any, shape: Shape) -> Iterator[Selection]:
    """One for each item of the index. A wrong index raises what NumPy would."""
    items = [_normalized(item) for item in (index if isinstance(index, tuple) else (index,))]
    spare = len(shape) - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of the shape {list(shape)}")
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    axis = 0
    for item in items:
        if _axes_taken(item) == 1:
            yield _along(axis, shape[axis], item)
        else:
            yield Selection(axis, None, item)
        axis += spare if item is Ellipsis else _axes_taken(item)


def _normalized(item: Any) -> Any:
    """None, an ellipsis, a slice, or an array of integers or booleans."""
    import numpy as np

    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    array = np.asarray(item)
    if array.dtype.kind not in "biu" and array.size:
        raise IndexError(f"an index is made of integers, slices, ..., None and arrays of them, not {item!r:.40}")
    return array if array.dtype.kind == "b" else array.astype(np.int64)


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return 1 if isinstance(item, slice) or item.dtype.kind != "b" else int(item.ndim)


def _along(axis: int, size: int, item: Any) -> Selection:
    import numpy as np

    if isinstance(item, slice):
        positions = range(size)[item]
        direction = slice(None, None, 1 if positions.step > 0 else -1)
        return Selection(axis, positions[direction], direction)
    if item.dtype.kind == "b":
        if len(item) != size:
            raise IndexError(f"a mask of {len(item)} elements does not fit axis {axis}, which has {size}")
        item = np.flatnonzero(item)
    if (outside := item[(item < -size) | (item >= size)]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")
    item = np.where(item < 0, item + size, item)
    if item.ndim == 0:
        position = operator.index(item)
        return Selection(axis, range(position, position + 1), 0)
    distinct = np.unique(item)
    if not distinct.size:
        return Selection(axis, range(0), item)
    gaps = np.flatnonzero(np.diff(distinct) > 1)
    if len(gaps) >= _MOST_RUNS:
        return Selection(axis, range(distinct[0], distinct[-1] + 1), item - distinct[0])
    runs = zip(distinct[[0, *gaps + 1]].tolist(), (distinct[[*gaps, -1]] + 1).tolist(), strict=True)
    return Selection(axis, list(runs), np.searchsorted(distinct, item))
