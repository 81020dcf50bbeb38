"""Leaves, containers and their kinds, and what stands for Python's own objects."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .paths import Part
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


def class_name(value: object) -> str:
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
        return Node(Kind("namedtuple", class_name(value), fields), zip(fields, value, strict=True))
    if isinstance(value, Mapping):
        return Node(Kind("dict", class_name(value)), value)
    if isinstance(value, list | tuple):
        return Node(LIST if isinstance(value, list) else TUPLE, enumerate(value))
    if isinstance(value, set | frozenset):
        return Node(SET, enumerate(sorted(value, key=repr)))  # the same order in every process
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return Node(Kind("object", class_name(value)), children)
    if callable(value):
        return Opaque(getattr(value, "__qualname__", class_name(value)))
    return NotImplemented
