"""Containers and their kinds, and the way from nested Python to flat paths."""

from __future__ import annotations

import dataclasses
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .errors import Error
from .limits import check_limit, limit
from .notes import note
from .paths import Part, Path, quote_path
from .tensor import Tensor, has_mask


@dataclass(frozen=True, slots=True)
class Kind:
    """What a container was. The children of a list, tuple or set are 0, 1, ...; a class's name is a mere label."""

    base: Literal["dict", "list", "tuple", "set", "namedtuple", "object"] = "dict"
    name: str = ""  # such as "collections.OrderedDict"
    fields: tuple[str, ...] = ()  # a namedtuple's
    extra: Any = ""  # whatever else the format that read it needs to write it back: a plain value, or tuples of them

    @property
    def is_sequence(self) -> bool:
        return self.base in ("list", "tuple", "set")

    def fits(self, keys: list[Part]) -> bool:
        """Whether a container of this kind can have exactly these keys."""
        if self.is_sequence:
            return set(keys) == set(range(len(keys)))
        return self.base != "namedtuple" or set(keys) == set(self.fields)


DICT, LIST, TUPLE, SET = Kind("dict"), Kind("list"), Kind("tuple"), Kind("set")


@dataclass(frozen=True, slots=True)
class Empty:
    """A container with nothing in it. It is a leaf, because it holds a position."""

    kind: Kind = DICT


@dataclass(frozen=True, slots=True)
class Opaque:
    """Stands for what is not data, such as a function or a reference back up a cycle."""

    label: str


Value = None | bool | int | float | complex | str | bytes
Leaf = Tensor | Value | Empty | Opaque
VALUES = (type(None), bool, int, float, complex, str, bytes)
LEAVES = frozenset({Tensor, Empty, Opaque, *VALUES})


def describe(leaf: Leaf) -> str:
    """Text that is equal for equal plain values, and for tensors of equal dtype and shape."""
    if type(leaf) is Empty:
        return "an empty container"
    if type(leaf) is int and leaf.bit_length() > 64:
        return hex(leaf)  # Python refuses to write a very long one in decimal
    return str(leaf) if type(leaf) is Tensor else repr(leaf)


class Node(dict[Any, Any]):
    """A container of any kind, as a dict of its children in order."""

    __slots__ = ("kind",)

    def __init__(self, kind: Kind = DICT, children: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = ()) -> None:
        super().__init__(children)
        self.kind = kind


def _class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def expand_python(value: Any) -> Any:
    """A `Node` or a leaf for the containers and values of Python and NumPy; `NotImplemented` for anything else."""
    numpy = sys.modules.get("numpy")  # if it was never imported, this is no array
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        if has_mask(value):  # as a pickled one opens
            return Node(DICT, {"data": value.data, "mask": value.mask, "fill": value.fill_value})
        return Tensor.from_array(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = tuple(value._fields)
        return Node(Kind("namedtuple", _class_name(value), fields), zip(fields, value, strict=True))
    if isinstance(value, Mapping):
        return Node(Kind("dict", _class_name(value)), value)
    if isinstance(value, list | tuple):
        return Node(LIST if isinstance(value, list) else TUPLE, enumerate(value))
    if isinstance(value, set | frozenset):
        return Node(SET, enumerate(sorted(value, key=repr)))  # the same order in every process
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return Node(Kind("object", _class_name(value)), children)
    if callable(value):
        return Opaque(getattr(value, "__qualname__", _class_name(value)))
    return NotImplemented


class Flattener:
    """One walk over a tree, which may share containers and have cycles."""

    def __init__(self, expand: Callable[[Any], Any] | None) -> None:
        self.leaves: dict[Path, Leaf] = {}
        self.kinds: dict[Path, Kind] = {}
        self._expand = expand
        self._expanded: dict[int, tuple[object, Any]] = {}  # holds the object, so that its id is not used again
        self._seen: set[int] = set()
        self._above: set[int] = set()
        self._repeated = 0
        self._deepest, self._most, self._most_repeated = limit("depth"), limit("leaves"), limit("sharing")

    def walk(self, value: Any, path: Path) -> None:
        cls = type(value)
        if cls is dict or cls is Node:
            self._container(value, DICT if cls is dict else value.kind, value.items(), path)
        elif cls is list or cls is tuple:
            self._container(value, LIST if cls is list else TUPLE, enumerate(value), path)
        elif cls in LEAVES:
            self.leaves[path] = value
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
                f"{quote_path(path)} is a {_class_name(value)}, which is neither an array, a plain value nor a "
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
        if identity in self._seen:
            self._repeated += len(value) * (len(path) + 1)
        if len(path) >= self._deepest or len(leaves) + len(value) > self._most or self._repeated > self._most_repeated:
            check_limit("depth", len(path) + 1, "levels of nesting")
            check_limit("leaves", len(leaves) + len(value), "leaves")
            check_limit("sharing", self._repeated, "path parts that come from shared containers")
        self._seen.add(identity)
        self._above.add(identity)
        if kind is not DICT:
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
