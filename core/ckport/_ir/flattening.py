"""The way from nested Python to flat paths."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from .errors import Error
from .folds import Fold, Folder
from .limits import check_limit, limit
from .notes import note
from .paths import Path, quote_path
from .tree import DICT, LEAVES, LIST, TUPLE, Empty, Kind, Leaf, Node, Opaque, class_name, expand_python

WIDE = 256  # a container of so many children is folded, if it can be
CROWDED = 100_000  # after so many leaves, any container is


class Flattener:
    """One walk over a tree, which may share containers and have cycles."""

    def __init__(self, expand: Callable[[Any], Any] | None) -> None:
        self.leaves: dict[Path, Leaf | Fold] = {}
        self.kinds: dict[Path, Kind] = {}
        self._expand = expand
        self._expanded: dict[int, tuple[object, Any]] = {}  # holds the object, so that its id is not used again
        self._seen: set[int] = set()
        self._above: set[int] = set()
        self._repeated = 0
        self._folder = Folder(self._expansion)
        self._deepest, self._most, self._most_repeated = limit("depth"), limit("leaves"), limit("sharing")

    def walk(self, value: Any, path: Path) -> None:
        cls = type(value)
        if cls is dict or cls is Node:
            self._container(value, DICT if cls is dict else value.kind, value.items(), path)
        elif cls is list or cls is tuple:
            self._container(value, LIST if cls is list else TUPLE, enumerate(value), path)
        elif cls in LEAVES:
            self.leaves[path] = value
        elif cls is Fold:
            self.leaves[path] = value if value.children else Empty(value.kind)
        else:
            self.walk(self._expansion(value, path), path)

    def _expansion(self, value: object, path: Path) -> Any:
        if known := self._expanded.get(id(value)):
            return known[1]
        result = NotImplemented if self._expand is None else self._expand(value)
        if result is NotImplemented:
            result = expand_python(value)
        if result is NotImplemented:
            raise Error(
                f"{quote_path(path)} is a {class_name(value)}, which is neither an array, a plain value nor a "
                "container",
                remedy="Convert it to one, or leave it out.",
            )
        if type(value).__module__ != "numpy" or type(value).__name__ == "ndarray":  # a shared scalar is no tie
            self._expanded[id(value)] = value, result
        return result

    def _container(self, value: Any, kind: Kind, items: Iterable[tuple[Any, Any]], path: Path) -> None:
        leaves, identity = self.leaves, id(value)
        if not value or identity in self._above:
            leaves[path] = Opaque("a reference back up a cycle") if value else Empty(kind)
            return
        width, count = len(value), len(leaves)
        if (width >= WIDE or count > CROWDED) and (fold := self._folder.fold(value, path)) is not None:
            leaves[path] = self._folder.keep(fold)
            return
        if identity in self._seen:
            self._repeated += width * (len(path) + 1)
        if len(path) >= self._deepest or count + width > self._most or self._repeated > self._most_repeated:
            check_limit("depth", len(path) + 1, "levels of nesting")
            check_limit("leaves", count + width, "leaves")
            check_limit("sharing", self._repeated, "path parts that come from shared containers")
        self._seen.add(identity)
        self._above.add(identity)
        if kind != DICT:
            self.kinds[path] = kind
        texts: Counter[str] | None = None
        for key, child in items:
            if type(key) is not str and type(key) is not int:
                key = _as_part(key, value, path, texts := texts or Counter())
            if type(child) in LEAVES:
                leaves[(*path, key)] = child
            else:
                self.walk(child, (*path, key))
        self._above.remove(identity)


def _as_part(key: object, container: Any, path: Path, used: Counter[str]) -> str:
    """The text of a key that is neither str nor int, numbered if another key has the same."""
    if isinstance(key, str):
        return str.__str__(key)
    note(f"Keys under {quote_path(path)} that are neither strings nor integers became their text.", loss=True)
    text = repr(key)
    while True:
        used[text] += 1
        part = text if used[text] == 1 else f"{text} #{used[text]}"
        if part not in container:
            return part
