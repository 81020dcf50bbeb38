"""From values under their paths to a tree."""

from collections.abc import Iterable, Sequence
from typing import Any

from ckport import Node


def tree_of(values: Iterable[tuple[Sequence[str | int], Any]]) -> Node:
    """Nested dicts with each value at its path. No path may lie beneath another."""
    tree = Node()
    for (*parents, last), value in values:
        node = tree
        for key in parents:
            if key not in node:
                node[key] = Node()
            node = node[key]
        node[last] = value
    return tree
