"""Arrays of strings, such as the names of classes, as nested lists for a format that has no such arrays.

The structure record lists each as [path, dtype, shape], so that reading makes an array of it again.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from .._ir import dtypes
from .._ir.checkpoint import Checkpoint
from .._ir.data import Data
from .._ir.errors import Error
from .._ir.folds import Fold
from .._ir.limits import limit
from .._ir.paths import Path, quote_path
from .._ir.tensor import Tensor
from .._ir.tree import Node
from .values import Misfit

_ENCODING = ("utf-32-le", "surrogatepass")  # NumPy's


def element_type(dtype: str) -> type | None:
    """`str` or `bytes` for a dtype of strings."""
    return str if dtype.startswith("str") else bytes if dtype.startswith("bytes") else None


def is_small(dtype: str, shape: tuple[int, ...]) -> bool:
    """Whether its strings may all be held in memory, as plain values are."""
    count = math.prod(shape)
    return count <= limit("leaves") and max(count, 1) * dtypes.itemsize(dtype) <= limit("header")


def as_lists(ckpt: Checkpoint, paths: list[Path]) -> Checkpoint:
    top = Node(children={0: ckpt.folded_nodes()})  # so that the root has a parent too
    for path in paths:
        parent, key = _parent_and_key(top, path)
        try:
            parent[key] = _lists(ckpt.tensors[path])
        except UnicodeDecodeError:
            raise Error(f"the strings of {quote_path(path)} are not Unicode", remedy="Drop them.") from None
    return Checkpoint.from_tree(top[0], metadata=ckpt.metadata)


def _lists(tensor: Tensor) -> Any:
    content, width = tensor.data.read(), dtypes.itemsize(tensor.dtype)
    padded = (content[index * width : (index + 1) * width] for index in range(math.prod(tensor.shape)))
    is_text = element_type(tensor.dtype) is str
    items: list[Any] = [each.decode(*_ENCODING).rstrip("\0") if is_text else each.rstrip(b"\0") for each in padded]
    if not items:
        return []
    for size in reversed(tensor.shape):
        items = [items[start : start + size] for start in range(0, len(items), size)]
    return items[0]


def as_arrays(ckpt: Checkpoint, listed: Any) -> Checkpoint:
    """The inverse, from the record's list. Lists that no longer fit their array have been edited, and stay lists."""
    if type(listed) is not list:
        raise Misfit
    top = Node(children={0: ckpt.folded_nodes()})
    for entry in listed:
        path, dtype, shape = _parse(entry)
        parent, key = _parent_and_key(top, path)
        if key not in parent:
            continue
        strings = _strings(parent[key], shape if all(shape) else (0,))
        if strings is None or any(type(each) is not element_type(dtype) for each in strings):
            continue
        items = [each.encode(*_ENCODING) if type(each) is str else each for each in strings]
        width = dtypes.itemsize(dtype)
        if all(len(item) <= width for item in items):
            parent[key] = Tensor(dtype, shape, Data.stream(len(items) * width, partial(_padded, items, width)))
    return Checkpoint.from_tree(top[0], metadata=ckpt.metadata)


def _parse(entry: Any) -> tuple[Path, str, tuple[int, ...]]:
    match entry:
        case [[*path], str(dtype), [*shape]] if element_type(dtype) and dtypes.to_descr(dtype) and len(shape) <= 64:
            is_shape = all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
            if is_shape and {str, int}.issuperset(map(type, path)) and is_small(dtype, tuple(shape)):
                return tuple(path), dtype, tuple(shape)
    raise Misfit


def _parent_and_key(top: Node, path: Path) -> tuple[dict[Any, Any], Any]:
    """The container of what is at a path under `top[0]`, and its key there; an empty one if the path leads nowhere."""
    parent: Node = top
    key: Any = 0
    for part in path:
        child = parent.get(key)
        if type(child) is Fold:
            child = parent[key] = child.opened()
        if type(child) is not Node:
            return {}, part
        parent, key = child, part
    return parent, key


def _strings(value: Any, shape: tuple[int, ...]) -> list[Any] | None:
    """What nested lists of this shape hold, in order."""
    level = [value]
    for size in shape:
        rows = [each.opened() if type(each) is Fold else each for each in level]
        if not all(type(row) is Node and row.kind.is_sequence and len(row) == size for row in rows):
            return None
        level = [item for row in rows for item in row.values()]
    return level


def _padded(items: list[bytes], width: int) -> Iterator[bytes]:
    return (item.ljust(width, b"\0") for item in items)
