"""A checkpoint's tree as rows for people, with long repeats folded."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby, islice
from typing import Any, NamedTuple

from .display import Row, counted, size
from .folds import Fold
from .layers import LAYER_NUMBER
from .tensor import Tensor
from .tree import Leaf, Node, Opaque, describe

_REPEATS = 4  # fewer than this are shown in full
_WIDEST = 60
_LONG, _SAMPLE = 10_000, 3  # of a longer container of plain values, only the first few are shown


class _Child(NamedTuple):
    label: str
    value: Any
    form: int  # equal for children of the same structure, dtypes and shapes


def outline(
    tree: Any, remarks: Mapping[Tensor, str], *, fold: bool, formats: Mapping[Leaf, str] | None = None
) -> list[Row]:
    """`tree` is what `Checkpoint.folded_nodes` gives. `formats` has that of each bytes value that is a checkpoint."""

    def opened(value: Any) -> Any:
        return value.opened() if type(value) is Fold and (not fold or len(value.children) <= _LONG) else value

    def rows(label: str, value: Any, depth: int) -> Iterator[Row]:
        label = "  " * depth + label
        value = opened(value)
        if type(value) is Tensor:
            yield label, str(value), size(value.nbytes), remarks.get(value, "")
        elif type(value) is Fold:
            yield f"{label}/", f"{value.count():,} plain values"
            for key, child in islice(value.items(), _SAMPLE):
                yield from rows(str(key), child, depth + 1)
            yield (f"{'  ' * (depth + 1)}... and {len(value.children) - _SAMPLE:,} more",)
        elif type(value) is bytes and formats and value in formats:
            yield label, f"<{formats[value]} checkpoint as bytes>", size(len(value))
        elif type(value) is not Node:
            text = f"<{value.label}>" if type(value) is Opaque else describe(value)
            yield label, text if len(text) <= _WIDEST else f"{text[:_WIDEST]}..."
        elif not value:
            yield label, f"empty {value.kind.name or value.kind.base}"
        else:
            yield (f"{label}/", value.kind.name) if value.kind.name else (f"{label}/",)
            yield from children(value, depth + 1)

    def children(node: Node, depth: int) -> Iterator[Row]:
        folded = _folded(node) if fold and not remarks else [(str(key), value) for key, value in node.items()]
        for label, value in folded:
            yield from rows(label, value, depth)

    root = opened(tree)
    return list(children(root, 0) if type(root) is Node and root else rows("(root)", root, 0))


def totals(tensors: Collection[Tensor]) -> str:
    distinct = set(tensors)
    elements = sum(math.prod(tensor.shape) for tensor in distinct)
    twins = len(tensors) - len(distinct)
    tied = f" ({twins:,} tied)" if twins else ""
    total = size(sum(tensor.nbytes for tensor in distinct))
    return f"{counted(len(tensors), 'tensor')}{tied}, {counted(elements, 'element')}, {total}"


def _folded(node: Node) -> list[tuple[str, Any]]:
    """The children to show. Like ones whose keys differ only in a layer's index become one, as in `layers.{0..11}`."""
    children = [_Child(str(key), value, _form(value)) for key, value in node.items()]
    for position in range(max(len(LAYER_NUMBER.findall(child.label)) for child in children)):
        children = _fold_index(children, position)
    return [(child.label, child.value) for child in children]


def _fold_index(children: list[_Child], position: int) -> list[_Child]:
    """Fold the runs of consecutive numbers that labels have at one of their indices."""
    alike: dict[tuple[str, str, int], dict[int, _Child]] = {}
    for child in children:
        indices = list(LAYER_NUMBER.finditer(child.label))
        if position < len(indices) and indices[position][0].isdecimal():
            before, after = child.label[: indices[position].start()], child.label[indices[position].end() :]
            alike.setdefault((before, after, child.form), {})[int(indices[position][0])] = child
    labels: dict[str, str | None] = {}  # None for a child that another stands for
    for (before, after, _), members in alike.items():
        for _, run in groupby(enumerate(sorted(members)), lambda pair: pair[1] - pair[0]):
            numbers = [number for _, number in run]
            if len(numbers) >= _REPEATS:
                labels |= {members[number].label: None for number in numbers}
                labels[members[numbers[0]].label] = f"{before}{{{numbers[0]}..{numbers[-1]}}}{after}"
    shown = [(labels.get(child.label, child.label), child) for child in children]
    return [child._replace(label=label) for label, child in shown if label is not None]


def _form(value: Any) -> int:
    if type(value) is Fold and value.is_flat and len(value.children) > _LONG:
        return hash((value.kind, value.keys, *map(type, value.children)))
    if type(value) in (Node, Fold):
        return hash((value.kind, *((key, _form(child)) for key, child in value.items())))
    return hash(str(value) if type(value) is Tensor else type(value))
