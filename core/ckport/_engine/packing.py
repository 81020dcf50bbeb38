"""Folds in the structure record, where a node for each value would take too much room. One is

    {"opaque": LABEL, "shapes": [[KIND, KEYS, IS_FLAT]…], "forms": [FORM…], "values": [VALUE…]}

KEYS are a container's, or their number if they are 0, 1, … `forms` has the containers depth first, each as its index in
`shapes`, and null for a value beside a container. `values` are JSON's own, or else as the module `values` writes them.
The first release sees only the label, and takes the fold for something that is not data.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from .._ir.folds import Fold
from .._ir.limits import check_limit, limit
from .._ir.tree import VALUES, Empty, Kind
from . import values
from .values import Misfit

_FORMS_IN_A_LEAF = 2
_SHARE = 0.8  # of each limit on the record; the rest of the tree needs room too
_PLAIN = frozenset(VALUES)


def weight(text: str) -> int:
    """How many leaves a record counts as. Parsed JSON is many times its text, so this is asked first."""
    return max(text.count("[") + text.count("{"), text.count(",") // 8)


def label(fold: Fold) -> dict[str, Any]:
    return {"opaque": f"{fold.count():,} plain values"}


class Packer:
    """Packs the folds of one record, as long as that stays within the limits that it is read with."""

    def __init__(self, number_of: Callable[[Kind], int]) -> None:
        self._number_of = number_of
        self._bytes, self._weight, self._forms = 0, 0, 0

    def pack(self, fold: Fold) -> dict[str, Any] | None:
        shapes: dict[tuple[Kind, Any, bool], int] = {}
        forms: list[int | None] = []

        def add(each: Any) -> None:
            if type(each) is not Fold:
                forms.append(None)
                return
            keys = len(each.children) if each.keys is None else each.keys
            forms.append(shapes.setdefault((each.kind, keys, each.is_flat), len(shapes)))
            for child in () if each.is_flat else each.children:
                add(child)

        add(fold)
        node = label(fold) | {
            "shapes": [[self._number_of(kind), keys, is_flat] for kind, keys, is_flat in shapes],
            "forms": forms,
            "values": [_encode(value) for value in fold.values() if type(value) is not Empty],
        }
        return node if self._admits(json.dumps(node, separators=(",", ":")), len(forms)) else None

    def _admits(self, text: str, forms: int) -> bool:
        escapes = text.count('"') + text.count("\\")  # a format may keep the record as a string in its own JSON
        size, heavy, forms = self._bytes + len(text) + escapes, self._weight + weight(text), self._forms + forms
        if size > _SHARE * limit("header") or max(heavy, forms // _FORMS_IN_A_LEAF) > _SHARE * limit("leaves"):
            return False
        self._bytes, self._weight, self._forms = size, heavy, forms
        return True


def _encode(value: Any) -> Any:
    if type(value) is float:
        is_json = math.isfinite(value)
    else:
        is_json = value.bit_length() <= 64 if type(value) is int else type(value) not in (bytes, complex)
    return value if is_json else values.encode(value)


class Unpacker:
    """The inverse, for the folds of one record."""

    def __init__(self, kinds: Sequence[Kind]) -> None:
        self._kinds, self._forms = kinds, 0

    def unpack(self, node: dict[str, Any], levels: int) -> Fold:
        """It may be `levels` deep."""
        if not all(type(node.get(key)) is list for key in ("shapes", "forms", "values")):
            raise Misfit
        self._forms += len(node["forms"])
        check_limit("leaves", self._forms // _FORMS_IN_A_LEAF, "leaves in its structure record")
        shapes, forms = list(map(self._shape, node["shapes"])), iter(node["forms"])
        plain: Iterator[Any] = (each if type(each) in _PLAIN else _decode(each) for each in node["values"])

        def take(count: int) -> tuple[Any, ...]:
            if len(found := tuple(islice(plain, count))) < count:
                raise Misfit
            return found

        def build(levels: int) -> Any:
            form = next(forms, -1)
            if form is None:
                return take(1)[0]
            if type(form) is not int or not 0 <= form < len(shapes) or levels <= 0:
                raise Misfit
            kind, keys, count, is_flat = shapes[form]
            return Fold(kind, keys, take(count) if is_flat else tuple(build(levels - 1) for _ in range(count)))

        fold = build(levels)
        if type(fold) is not Fold or any(True for _ in forms) or any(True for _ in plain):
            raise Misfit
        return fold

    def _shape(self, described: Any) -> tuple[Kind, Any, int, bool]:
        match described:
            case [int(number), keys, bool(is_flat)] if 0 <= number < len(self._kinds):
                kind = self._kinds[number]
            case _:
                raise Misfit
        if type(keys) is int and 0 <= keys < 1 << 62 and (not keys or not kind.fields):
            return kind, None, keys, is_flat
        if type(keys) is not list or not all(type(key) in (str, int) for key in keys) or len(set(keys)) < len(keys):
            raise Misfit
        if kind.is_sequence or (kind.fields and tuple(keys) != kind.fields):
            raise Misfit
        return kind, tuple(keys), len(keys), is_flat


def _decode(node: Any) -> Any:
    if type(value := values.decode_leaf(node)) not in _PLAIN:
        raise Misfit
    return value
