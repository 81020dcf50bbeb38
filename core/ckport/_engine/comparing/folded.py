"""Setting aside what the folds of two checkpoints have in common, so that only the rest needs a path for each value."""

import marshal
from typing import Any

from ..._ir.checkpoint import Checkpoint
from ..._ir.folds import Fold
from ..._ir.tree import DICT


def without_equal_values(a: Checkpoint, b: Checkpoint, *, untyped: bool) -> tuple[Checkpoint, Checkpoint, int]:
    """Both without some of their equal leaves, and how many those were. If `untyped`, the position 0 is the key "0"."""
    ours, theirs = a.folded()[0], b.folded()[0]
    shared = [path for path, leaf in ours.items() if type(leaf) is Fold and type(theirs.get(path)) is Fold]
    if not shared:
        return a, b, 0
    ours, theirs, equal = dict(ours), dict(theirs), 0
    for path in shared:
        equal += ours[path].count()
        ours[path], theirs[path] = _differing(ours[path], theirs[path], untyped)
        equal -= 0 if ours[path] is None else ours[path].count()
        for leaves in (ours, theirs):
            if leaves[path] is None:
                del leaves[path]
    return Checkpoint.unchecked(ours, {}, a.metadata), Checkpoint.unchecked(theirs, {}, b.metadata), equal


def _differing(a: Fold, b: Fold, untyped: bool) -> tuple[Fold | None, Fold | None]:
    """What is left of each, if anything, without the leaves that are equal and at the same position."""
    if a.is_flat and b.is_flat and a.keys == b.keys and _bits(a.children) == _bits(b.children):
        return None, None
    if not a.children or not b.children:
        return (a, b) if a.children or b.children else (None, None)
    by_text = untyped and (a.keys is None or b.keys is None) and int not in map(type, a.keys or b.keys or ())
    ours, theirs = [], []
    for (key, child), (other_key, other) in zip(a.items(), b.items(), strict=False):
        is_paired = key == other_key or (by_text and str(key) == str(other_key))
        if is_paired and type(child) is Fold and type(other) is Fold:
            child, other = _differing(child, other, untyped)
            ours += [] if child is None else [(key, child)]
            theirs += [] if other is None else [(other_key, other)]
        elif not is_paired or Fold in (type(child), type(other)) or _bits(child) != _bits(other):
            ours.append((key, child))
            theirs.append((other_key, other))
    common = min(len(a.children), len(b.children))
    return _rest(ours, a, common), _rest(theirs, b, common)


def _rest(items: list[tuple[Any, Any]], fold: Fold, start: int) -> Fold | None:
    items += zip(fold.parts[start:], fold.children[start:], strict=True)
    return Fold(DICT, tuple(key for key, _ in items), tuple(child for _, child in items)) if items else None


def _bits(value: Any) -> bytes:
    """Unlike ==, it tells 1 from 1.0 and 0.0 from -0.0. This version of the format knows no shared objects."""
    return marshal.dumps(value, 2)
