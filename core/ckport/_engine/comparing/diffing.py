"""Comparing two checkpoints as their bytes stream by. Only blocks whose bytes differ are looked at as numbers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..._io.scheduler import SMALL, Scheduler
from ..._ir import dtypes
from ..._ir.checkpoint import Checkpoint
from ..._ir.data import Cursor
from ..._ir.errors import Error
from ..._ir.paths import Path, untyped
from ..._ir.recipes.computing import as_array
from ..._ir.tensor import Tensor
from ..._ir.tree import Empty, Leaf, describe
from ..progress import Progress, show_no_progress
from . import renames
from .folded import without_equal_values
from .measuring import is_number
from .result import Change, Diff

_BLOCK = 1 << 16  # elements at a time; their float64 copies stay in the CPU's cache
_WIDEST = 80


@dataclass(frozen=True)
class Tolerance:
    """Numbers are equal if |a - b| <= atol + rtol * |b|, whatever their dtypes."""

    atol: float = 0.0
    rtol: float = 0.0

    @classmethod
    def given(cls, atol: float | None, rtol: float | None) -> Tolerance | None:
        for name, value in (("atol", atol), ("rtol", rtol)):
            if value is not None and not 0 <= value < math.inf:
                raise Error(f"{name} must be a finite number, 0 or more, not {value}.")
        return None if atol is None and rtol is None else cls(atol or 0.0, rtol or 0.0)


class _Errors(NamedTuple):
    differing: int
    max_abs: float | None = None
    max_rel: float | None = None

    def plus(self, other: _Errors) -> _Errors:
        if self.max_abs is None or other.max_abs is None:
            return other._replace(differing=self.differing + other.differing)
        largest = max(self.max_abs, other.max_abs), max(self.max_rel or 0.0, other.max_rel or 0.0)
        return _Errors(self.differing + other.differing, *largest)


def compare(
    a: Checkpoint,
    b: Checkpoint,
    tolerance: Tolerance | None,
    scheduler: Scheduler,
    progress: Progress = show_no_progress,
) -> Diff:
    a, b, equal = without_equal_values(a, b, untyped=True)
    shared, removed, added = _pair(a, b)
    changed, tolerated = list[Change](), list[Change]()
    found = scan(dict.fromkeys((a[old], b[new]) for old, new in shared.items()), tolerance, scheduler, progress)
    for old, new in shared.items():
        if change := _change(old, a[old], b[new], found, tolerance):
            within = tolerance is not None and change.differing == 0
            (tolerated if within else changed).append(change)
    renamed, moved = renames.find(a, b, removed, added, {each.path: shared[each.path] for each in changed}, scheduler)
    taken = set(renamed.values())
    return Diff(
        added=tuple(path for path in added if path not in renamed),
        removed=tuple(path for path in removed if path not in taken),
        renamed=tuple((old, new) for new, old in renamed.items()),
        changed=tuple(dataclasses.replace(each, same_as=moved.get(shared[each.path])) for each in changed),
        tolerated=tuple(tolerated),
        identical=equal + len(shared) - len(changed) - len(tolerated),
    )


def _pair(a: Checkpoint, b: Checkpoint) -> tuple[dict[Path, Path], list[Path], list[Path]]:
    """Each path of `a` with its path in `b`, where 0 equals "0"; then those only in `a`, and only in `b`."""
    spare = {untyped(path): path for path in b if path not in a}
    shared, removed = {}, []
    for path in a:
        twin = path if path in b else spare.pop(untyped(path), None)
        if twin is not None:
            shared[path] = twin
        elif path or type(a[path]) is not Empty:  # an empty root is no leaf, but the lack of any
            removed.append(path)
    taken = set(shared.values())
    return shared, removed, [path for path in b if path not in taken and (path or type(b[path]) is not Empty)]


def _change(
    path: Path, a: Leaf, b: Leaf, found: dict[tuple[Leaf, Leaf], _Errors], tolerance: Tolerance | None
) -> Change | None:
    elements, errors = None, None
    if type(a) is Tensor and (errors := found.get((a, b))) is not None:
        elements = math.prod(a.shape)
    elif describe(a) == describe(b):
        return None
    elif isinstance(a, int | float) and isinstance(b, int | float) and bool not in (type(a), type(b)):
        elements, errors = 1, _number_errors(a, b, tolerance)
    texts = [text if len(text) <= _WIDEST else f"{text[:_WIDEST]}..." for text in map(describe, (a, b))]
    return Change(path=path, a=texts[0], b=texts[1], elements=elements, **(errors._asdict() if errors else {}))


def _number_errors(a: float, b: float, tolerance: Tolerance | None) -> _Errors:
    from fractions import Fraction

    try:
        error = float(abs(Fraction(a) - Fraction(b)))
        relative = error / abs(b) if b else math.inf if error else 0.0
        return _Errors(int(tolerance is None or error > tolerance.atol + tolerance.rtol * abs(b)), error, relative)
    except (ValueError, OverflowError):  # NaN, an infinity, or an integer beyond every float
        return _Errors(1, math.inf, math.inf)


def scan(
    pairs: Iterable[tuple[Leaf, Leaf]],
    tolerance: Tolerance | None,
    scheduler: Scheduler,
    progress: Progress = show_no_progress,
) -> dict[tuple[Leaf, Leaf], _Errors]:
    """The errors of the pairs of tensors that can be compared element by element and are not identical."""
    parts: defaultdict[tuple[Leaf, Leaf], list[_Errors]] = defaultdict(list)

    def scan_range(a: Tensor, b: Tensor, start: int, stop: int) -> None:
        for ours, theirs in zip(_blocks(a, start, stop, scheduler), _blocks(b, start, stop, scheduler), strict=True):
            if a.dtype != b.dtype or ours != theirs:
                parts[a, b].append(_block_errors(a, b, ours, theirs, tolerance))
        advance((stop - start) * dtypes.itemsize(a.dtype))

    comparable = [(a, b) for a, b in pairs if type(a) is Tensor and type(b) is Tensor and _is_comparable(a, b)]
    advance = progress("Comparing", sum(a.nbytes for a, _ in comparable))
    scheduler.add(tensor for pair in comparable for tensor in pair)
    for a, b in comparable:
        if not a.nbytes and a.dtype != b.dtype:
            parts[a, b].append(_Errors(0))
        for start, stop in scheduler.element_ranges([a, b]) if a.nbytes else ():
            scheduler.run([a, b], scan_range, a, b, start, stop)
    scheduler.wait()
    return {pair: functools.reduce(_Errors.plus, each) for pair, each in parts.items()}


def _is_comparable(a: Tensor, b: Tensor) -> bool:
    return a is not b and a.shape == b.shape and (a.dtype == b.dtype or (is_number(a.dtype) and is_number(b.dtype)))


def _blocks(tensor: Tensor, start: int, stop: int, scheduler: Scheduler) -> Iterator[bytes]:
    width = dtypes.itemsize(tensor.dtype)
    cursor = Cursor(scheduler.buffers(tensor, start * width, stop * width))
    step = _BLOCK if is_number(tensor.dtype) else max(SMALL // width, 1)
    for at in range(start, stop, step):
        yield bytes(cursor.take(min(step, stop - at) * width))


def _block_errors(a: Tensor, b: Tensor, ours: bytes, theirs: bytes, tolerance: Tolerance | None) -> _Errors:
    from . import elements

    blocks = as_array(ours, a.dtype), as_array(theirs, b.dtype)
    if not is_number(a.dtype):
        return _Errors(elements.count_other_bits(*blocks))
    bounds = tolerance or Tolerance()
    errors = _Errors(*elements.errors(*blocks, bounds.atol, bounds.rtol))
    if tolerance is None and a.dtype == b.dtype:
        return errors._replace(differing=elements.count_other_bits(*blocks))
    return errors
