"""Large containers of nothing but plain values, such as a history of losses, held without a path for each value."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from .limits import check_limit, limit
from .paths import Part, Path
from .patterns import Pattern
from .tree import DICT, LEAVES, LIST, TUPLE, VALUES, Empty, Kind, Leaf, Node

_PLAIN = frozenset(VALUES)
_PARTS = frozenset({str, int})
_ROW = 16  # a container of so few values is cheaper to copy than to remember
_REUSE = 4  # how many more times a file's values may be used, by sharing their containers


class Fold:
    """An immutable container whose children are plain values and other folds. A checkpoint shows it as its leaves."""

    __slots__ = ("_positions", "children", "is_flat", "keys", "kind", "size")

    def __init__(self, kind: Kind, keys: tuple[Part, ...] | None, children: tuple[Any, ...]) -> None:
        self.kind, self.children = kind, children
        self.keys = keys  # None for 0, 1, ...
        self.is_flat = Fold not in map(type, children)
        #: Its values and containers, itself among them.
        self.size: int = 1 + (len(children) if self.is_flat else sum(map(_size_of, children)))
        self._positions: dict[Part, int] | None = None

    @property
    def parts(self) -> Sequence[Part]:
        return range(len(self.children)) if self.keys is None else self.keys

    def items(self) -> Iterator[tuple[Part, Any]]:
        return zip(self.parts, self.children, strict=True)

    def at(self, path: Path, default: object) -> Any:
        """The leaf or the fold at a path beneath it."""
        found: Any = self
        for part in path:
            if type(found) is not Fold or (position := found.position(part)) is None:
                return default
            found = found.children[position]
        return Empty(found.kind) if type(found) is Fold and not found.children else found

    def position(self, key: Part) -> int | None:
        if self.keys is None:
            return key if isinstance(key, int) and 0 <= key < len(self.children) else None
        if len(self.keys) <= _ROW:
            return self.keys.index(key) if key in self.keys else None
        if self._positions is None:
            self._positions = {part: position for position, part in enumerate(self.keys)}
        return self._positions.get(key)

    def count(self) -> int:
        """Of its leaves."""
        return self.size - sum(1 for each in self.containers() if each.children)

    def leaves(self, path: Path) -> Iterator[tuple[Path, Leaf]]:
        if not self.children:
            yield path, Empty(self.kind)
        for key, child in self.items():
            if type(child) is Fold:
                yield from child.leaves((*path, key))
            else:
                yield (*path, key), child

    def values(self) -> Iterator[Leaf]:
        if self.is_flat:
            yield from self.children or (Empty(self.kind),)
            return
        for child in self.children:
            if type(child) is Fold:
                yield from child.values()
            else:
                yield child

    def containers(self) -> Iterator[Fold]:
        """Itself and all beneath it, level by level."""
        level = [self]
        while level:
            yield from level
            level = [child for each in level if not each.is_flat for child in each.children if type(child) is Fold]

    def kinds(self, path: Path) -> Iterator[tuple[Path, Kind]]:
        """As `Checkpoint.kinds` has them."""
        if self.children and self.kind is not DICT and self.kind != DICT:
            yield path, self.kind
        for key, child in () if self.is_flat else self.items():
            if type(child) is Fold and not (child.is_flat and child.kind is DICT):
                yield from child.kinds((*path, key))

    def opened(self) -> Node:
        """One level of it."""
        return Node(self.kind, self.items())

    def to_nodes(self) -> Node:
        if self.is_flat:
            return self.opened()
        return Node(self.kind, [(key, each.to_nodes() if type(each) is Fold else each) for key, each in self.items()])

    def may_hold_match(self, path: Path, pattern: Pattern) -> bool:
        """False only if the pattern matches no leaf of it, because it spells out some text that none of them has."""
        words = re.split(r"\{.*\}|[*/\\]", pattern.text)
        words = [word for word in words if not word.isdecimal() and not any(word in str(part) for part in path)]
        if not words:
            return True
        shapes = {id(each.keys): each.keys for each in self.containers()}
        names = "/".join(str(key) for keys in shapes.values() for key in keys or ())
        return all(word in names for word in words)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fold, (self.kind, self.keys, self.children)


def unfolded(leaves: Iterable[tuple[Path, Any]]) -> Iterator[tuple[Path, Leaf]]:
    for path, leaf in leaves:
        if type(leaf) is Fold:
            yield from leaf.leaves(path)
        else:
            yield path, leaf


def _size_of(child: object) -> int:
    return child.size if type(child) is Fold else 1


class Folder:
    """Folds the containers of one tree. It looks at each only once, however often it is shared or asked about."""

    def __init__(self, expand: Callable[[Any, Path], Any]) -> None:
        self._expand = expand
        self._known: dict[int, tuple[Fold, int] | None] = {}  # by a container's id, with its levels
        self._keys: dict[tuple[Part, ...], tuple[Part, ...]] = {}  # the rows of a log share theirs
        self._deepest, self._most_repeated = limit("depth"), limit("sharing")
        self._read = self._kept = 0

    def fold(self, container: Any, path: Path) -> Fold | None:
        """None if it holds anything but plain values, or anything that flattening has to note or refuse."""
        found = self._fold(container, path)
        return None if found is None else found[0]

    def keep(self, fold: Fold) -> Fold:
        """Count a fold as a part of the result. A few shared containers can stand for more than memory holds."""
        self._kept += fold.size
        if (repeated := self._kept - (1 + _REUSE) * self._read) > self._most_repeated:
            check_limit("sharing", repeated, "values that come from shared containers")
        return fold

    def _fold(self, container: Any, path: Path) -> tuple[Fold, int] | None:
        if (identity := id(container)) not in self._known:
            self._known[identity] = None  # what a reference back up a cycle finds
            self._known[identity] = self._first_fold(container, path) if len(path) < self._deepest else None
        found = self._known[identity]
        return found if found is not None and len(path) + found[1] <= self._deepest else None

    def _first_fold(self, container: Any, path: Path) -> tuple[Fold, int] | None:
        values = container.values() if isinstance(container, dict) else container
        if _PLAIN.issuperset(map(type, values)):
            return None if (fold := self._made(container, values)) is None else (fold, 1)
        children, levels = [], 0
        for key, child in container.items() if isinstance(container, dict) else enumerate(container):
            while type(child) not in _KNOWN:
                child = self._expand(child, (*path, key))
            if type(child) in _PLAIN:
                children.append(child)
            elif (found := self._inner(child, path, key)) is not None:
                children.append(found[0])
                levels = max(levels, found[1])
            else:
                return None
        return None if (fold := self._made(container, children)) is None else (fold, levels + 1)

    def _inner(self, child: Any, path: Path, key: Part) -> tuple[Fold, int] | None:
        if type(child) is Empty:
            return Fold(child.kind, None, ()), 1
        if type(child) not in _CONTAINERS:
            return None
        values = child.values() if isinstance(child, dict) else child
        if len(child) > _ROW or not _PLAIN.issuperset(map(type, values)):
            return self._fold(child, (*path, key))
        return None if (row := self._made(child, values)) is None else (row, 1)

    def _made(self, container: Any, children: Collection[Any]) -> Fold | None:
        self._read += 1 + len(children)
        if not isinstance(container, dict):
            return Fold(LIST if type(container) is list else TUPLE, None, tuple(children))
        kind, keys = container.kind if type(container) is Node else DICT, tuple(container)
        if not _PARTS.issuperset(map(type, keys)):
            return None
        if kind.is_sequence:
            is_in_order = keys == tuple(range(len(keys)))
            return Fold(kind, None, tuple(children)) if is_in_order else None
        if kind.fields and keys != kind.fields:
            return None
        return Fold(kind, self._keys.setdefault(keys, keys), tuple(children))


_CONTAINERS = frozenset({dict, list, tuple, Node})
_KNOWN = LEAVES | _CONTAINERS | {Fold}
