"""A checkpoint's tree as lines for people, with long repeats folded."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from .._ir.checkpoint import Checkpoint
from .._ir.tensor import Tensor
from .._ir.tree import Node, Opaque
from .._pipeline.verifying import describe
from .terminal import columns, size

_REPEATS = 4  # fewer than this are shown in full
_WIDEST = 60
Row = tuple[str, ...]


def outline(ckpt: Checkpoint, remarks: Mapping[Tensor, str], *, fold: bool) -> list[str]:
    def rows(label: str, value: Any, depth: int) -> Iterator[Row]:
        label = "  " * depth + label
        if type(value) is Tensor:
            yield label, str(value), size(value.nbytes), remarks.get(value, "")
        elif type(value) is not Node:
            text = f"<{value.label}>" if type(value) is Opaque else describe(value)
            yield label, text if len(text) <= _WIDEST else f"{text[:_WIDEST]}..."
        elif not value:
            yield label, f"empty {value.kind.name or value.kind.base}"
        else:
            yield (f"{label}/", value.kind.name) if value.kind.name else (f"{label}/",)
            yield from children(value, depth + 1)

    def children(node: Node, depth: int) -> Iterator[Row]:
        for key, value, repeats in _folded(node) if fold and not remarks else ((k, v, 0) for k, v in node.items()):
            yield from rows(str(key), value, depth)
            if repeats:
                yield (f"{'  ' * depth}... {repeats:,} more like {key}",)

    root = ckpt.to_nodes()
    return columns(list(children(root, 0) if type(root) is Node and root else rows("(root)", root, 0)))


def _folded(node: Node) -> Iterator[tuple[Any, Any, int]]:
    """Each child to show, and how many it stands for: those that differ only in the numbers in their keys."""
    groups: dict[tuple[str, int], list[Any]] = {}
    if node.kind.is_sequence:  # positions matter, so only neighbours fold
        for index, (_, keys) in enumerate(groupby(node, lambda key: _form(node[key]))):
            groups["", index] = list(keys)
    else:
        for key, value in node.items():
            groups.setdefault((re.sub(r"\d+", "#", str(key)), _form(value)), []).append(key)
    counts = {keys[0]: len(keys) - 1 for keys in groups.values() if len(keys) >= _REPEATS}
    hidden = {key for keys in groups.values() if len(keys) >= _REPEATS for key in keys[1:]}
    return ((key, value, counts.get(key, 0)) for key, value in node.items() if key not in hidden)


def _form(value: Any) -> int:
    if type(value) is Node:
        return hash((value.kind, *((key, _form(child)) for key, child in value.items())))
    return hash(str(value) if type(value) is Tensor else type(value))
