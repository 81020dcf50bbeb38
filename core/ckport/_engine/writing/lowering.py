"""Fitting a checkpoint to what a format holds. What does not fit is recorded, reported or refused."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from ..._contract.formats import Holds
from ..._ir import dtypes
from ..._ir.checkpoint import Checkpoint, paths_by_tensor
from ..._ir.errors import Error
from ..._ir.folds import Fold
from ..._ir.limits import limit
from ..._ir.notes import note
from ..._ir.paths import Part, Path, path_text, quote_path, untyped
from ..._ir.tensor import Tensor
from ..._ir.text import some
from ..._ir.tree import DICT, LIST, Empty, Kind, Node, Opaque
from .. import record, string_arrays

_OPAQUE = "Functions and other non-data were left out"
_CLASSES = "Classes were written as plain containers"
_VALUES = "Plain values were left out"
_FOLDED_KINDS = "Large containers of plain values changed their types or keys"
_CROWD = "Millions of plain values were left out of the tree"
_UNRECORDED = (_OPAQUE, _CLASSES, _FOLDED_KINDS, _CROWD)  # losses, whatever the record says
_LEFT_OUT = object()
#: Up to so many values are recorded one by one, which is the form that the first release reads.
FEW_VALUES = 500_000


def lower(ckpt: Checkpoint, holds: Holds, name: str, options: Mapping[str, Any]) -> Checkpoint:
    """What the writer of the format `name` is given, with the structure record in its metadata."""
    recording = holds.record and options.get("record", True)
    if strings := _string_arrays(ckpt, holds, recording):
        ckpt = string_arrays.as_lists(ckpt, list(strings))
    _refuse_tensors(ckpt, holds, name)
    if strings and not recording:
        paths = some(map(quote_path, strings))
        note(f"Arrays of strings became lists, because {name} has no place for them: {paths}.", loss=True)
    ckpt = _folded_if_crowded(ckpt)
    lowering = _Lowering(ckpt, holds, once=options.get("ties") == "once")
    sep = options.get("sep", holds.sep)
    native = lowering.positional() if not holds.names else lowering.nested() if sep is None else lowering.flat(sep)
    metadata = ckpt.metadata
    unheld = dataclasses.replace(
        metadata,
        attributes={} if holds.attributes else metadata.attributes,
        properties={} if holds.properties else metadata.properties,
    )
    # What only says how the source was laid out means nothing to another format.
    properties = [key for key in unheld.properties if key != "layout"]
    for what, keys in (("attributes", list(unheld.attributes)), ("properties", properties)):
        if keys and not recording:
            note(f"The {what} {some(keys)} were left out, because {name} has no place for them.", loss=True)
    for change, places in lowering.changes.items():
        if change in _UNRECORDED or not recording:
            note(f"{change}, because {name} has no place for that: {some(map(quote_path, places))}.", loss=True)
    text = record.make(ckpt if lowering.changes else None, lowering.absent, sep, unheld, strings) if recording else None
    return native.with_metadata(
        record=text, attributes=metadata.attributes if holds.attributes else {}, aliases=lowering.aliases
    )


def _string_arrays(ckpt: Checkpoint, holds: Holds, recording: bool) -> dict[Path, Tensor]:
    """Those that the format has no dtype for, if their strings have a place in the record or in the file itself."""
    if holds.dtypes is None:
        return {}
    holds_dtype, holds_value = _test(holds.dtypes, str), _test(holds.values, type)

    def becomes_lists(dtype: str) -> bool:
        element = string_arrays.element_type(dtype)
        return element is not None and not holds_dtype(dtype) and (recording or holds_value(element()))

    listed = set(filter(becomes_lists, {tensor.dtype for tensor in ckpt.tensors.values()}))
    return {
        path: tensor
        for path, tensor in (ckpt.tensors.items() if listed else ())
        if tensor.dtype in listed and string_arrays.is_small(tensor.dtype, tensor.shape)
    }


def _folded_if_crowded(ckpt: Checkpoint) -> Checkpoint:
    """The same tree, without folds if it has few values. A transform may have unfolded those of one with many."""
    leaves, _ = ckpt.folded()
    count, unfolded = len(ckpt) - len(ckpt.tensors), len(leaves) - len(ckpt.tensors)
    if count <= FEW_VALUES:
        if Fold not in map(type, leaves.values()):
            return ckpt
        return Checkpoint.unchecked(dict(ckpt.items()), dict(ckpt.kinds.items()), ckpt.metadata)
    return Checkpoint.from_tree(ckpt.folded_nodes(), metadata=ckpt.metadata) if 2 * unfolded > FEW_VALUES else ckpt


def _test(allowed: Collection[Any] | Callable[[Any], bool], key: Callable[[Any], Any]) -> Callable[[Any], bool]:
    return allowed if callable(allowed) else lambda it: key(it) in allowed


def _refuse_tensors(ckpt: Checkpoint, holds: Holds, name: str) -> None:
    def refuse(paths: list[Path], what: str, remedy: str) -> Error:
        first, more = paths[0], f" ({len(paths) - 1} more tensors too)" if len(paths) > 1 else ""
        key = "".join(f" (the key {part})" for part in first[-1:] if path_text((part,)) != str(part))
        cause = f"{quote_path(first)}{key} {what}, which {name} cannot record{more}"
        return Error(cause, remedy=f"{remedy}, or choose another format.")

    if holds.dtypes is not None:
        held = _test(holds.dtypes, str)
        if unheld := {dtype for dtype in {tensor.dtype for tensor in ckpt.tensors.values()} if not held(dtype)}:
            paths = [path for path, tensor in ckpt.tensors.items() if tensor.dtype in unheld]
            dtype = ckpt.tensors[paths[0]].dtype
            can_cast = dtype in dtypes.STANDARD | dtypes.EXTENDED  # unlike a date, a string or raw bytes
            raise refuse(paths, f"is {dtype}", f"{'Cast or drop' if can_cast else 'Drop'} it first with a transform")
    if not holds.names and not ckpt.tensors:
        raise Error(f"it has no tensors, and {name} holds nothing else", remedy="Choose another format.")
    if not holds.zero_size and (paths := [path for path, tensor in ckpt.tensors.items() if 0 in tensor.shape]):
        raise refuse(paths, "has no elements", "Drop it first with a transform")


def _collision(path: Path, key: Part) -> Error:
    return Error(f"under {quote_path(path)}, the keys {key} and '{key}' would become one", remedy="Rename one.")


class _Lowering:
    def __init__(self, ckpt: Checkpoint, holds: Holds, once: bool) -> None:
        self._ckpt, self._holds = ckpt, holds
        self._leaves, self._kinds = ckpt.folded()
        self._holds_value = _test(holds.values, type)
        self.changes: defaultdict[str, list[Path]] = defaultdict(list)
        self.absent: set[Path] = set()  # leaves that the file will not hold
        self.aliases: dict[str, str] = {}  # with ties=once, the name that holds each name left out
        self._twins: dict[Path, Path] = {}
        if not holds.ties and len(set(ckpt.tensors.values())) < len(ckpt.tensors):
            self._find_ties(once)

    def _find_ties(self, once: bool) -> None:
        for paths in paths_by_tensor(self._ckpt).values():
            first, *others = sorted(paths, key=untyped)
            for path in others:
                self.changes["Tied tensors were written under one name" if once else "Ties became copies"].append(path)
                if once:
                    self._twins[path] = first
                    self.absent.add(path)

    def positional(self) -> Checkpoint:
        tensors: dict[Path, Any] = {}
        for path, leaf in self._leaves.items():
            if type(leaf) is not Tensor:
                self._leave_out(path, leaf)
            elif path not in self._twins:
                if path != (len(tensors),):
                    self.changes["Names were left out"].append(path)
                tensors[len(tensors),] = leaf
        return Checkpoint(tensors, kinds={(): LIST}, metadata=self._ckpt.metadata)

    def flat(self, sep: str) -> Checkpoint:
        ckpt, native = self._ckpt, dict[Path, Any]()
        regained = self._holds.splits and sep == self._holds.sep
        for path, leaf in self._leaves.items():
            if type(leaf) in (Empty, Opaque, Fold) or (type(leaf) is not Tensor and not self._holds_value(leaf)):
                if leaf != Empty() or path:
                    self._leave_out(path, leaf)
                continue
            name = record.flat_name(path, sep)
            read_back = tuple(name.split(self._holds.sep)) if self._holds.splits else (name,)
            if path != read_back or (len(path) > 1 and not regained):
                self.changes[f"Paths were joined by '{sep}'"].append(path)
            if path in self._twins:
                self.aliases[name] = record.flat_name(self._twins[path], sep)
            elif (name,) in native:
                other = next(each for each in self._leaves if each != path and record.flat_name(each, sep) == name)
                raise Error(
                    f"{quote_path(other)} and {quote_path(path)} would both be named '{name}'",
                    remedy="Rename one, or choose another separator with the format's option sep=.",
                )
            else:
                native[name,] = leaf
        if self._kinds:
            self.changes["Containers lost their types"] += self._kinds
        return Checkpoint.unchecked(dict(native) or {(): Empty()}, {}, ckpt.metadata)

    def nested(self) -> Checkpoint:
        root = self._ckpt.folded_nodes()
        lowered = self._visit(root, ())
        if lowered is _LEFT_OUT or (type(root) not in (Node, Fold) and not self._holds.bare_root):
            self.changes[f"The root was put under '{record.ROOT}'"].append(())
            lowered = {} if lowered is _LEFT_OUT else {record.ROOT: lowered}
        return Checkpoint.from_tree(lowered, metadata=self._ckpt.metadata) if self.changes else self._ckpt

    def _visit(self, value: Any, path: Path) -> Any:
        if type(value) is Tensor:
            return _LEFT_OUT if path in self._twins else value
        if type(value) is Fold:
            return self._visit_fold(value, path)
        if type(value) is not Node:
            return value if type(value) is not Opaque and self._holds_value(value) else self._leave_out(path, value)
        node = Node(self._holds.kind(value.kind))
        if node.kind != value.kind:
            is_class = self._holds.classes and value.kind.name != node.kind.name
            self.changes[_CLASSES if is_class else "Containers changed their types"].append(path)
        for key, child in value.items():
            lowered = self._visit(child, (*path, key))
            if lowered is _LEFT_OUT:
                if not node.kind.is_sequence and node.kind.base != "namedtuple":
                    continue
                lowered = None if self._holds_value(None) else Node(DICT)  # it keeps the positions of the others
            if type(key) is int and not node.kind.is_sequence and not self._holds.int_keys:
                if str(key) in value:
                    raise _collision(path, key)
                if not value.kind.is_sequence:
                    self.changes["Integer keys became strings"].append((*path, key))
                key = str(key)
            node[key] = lowered
        return node

    def _visit_fold(self, fold: Fold, path: Path) -> Any:
        # A format that has no way to store a value by itself makes each an entry, such as an array or a file.
        if not self._holds.bare_root and len(self._ckpt) > limit("leaves"):
            self.changes[_CROWD].append(path)
            self.absent.add(path)
            return _LEFT_OUT
        if not all(self._holds_value(value) for value in fold.values() if type(value) is not Empty):
            return self._visit(fold.opened(), path)
        changes: set[str] = set()

        @cache
        def fitted(
            kind: Kind, keys: tuple[Part, ...] | None, count: int
        ) -> tuple[Kind, tuple[Part, ...] | None] | None:
            """The kind and the keys that a container is written with; None if they stay."""
            new_kind, new_keys = self._holds.kind(kind), keys
            if not new_kind.is_sequence and not self._holds.int_keys:
                new_keys = tuple(map(str, range(count) if keys is None else keys))
                if keys is not None and len(set(new_keys)) < count:
                    raise _collision(path, Counter(new_keys).most_common(1)[0][0])
            if (new_kind, new_keys) == (kind, keys):
                return None
            changes.add(_CLASSES if self._holds.classes and kind.name != new_kind.name else _FOLDED_KINDS)
            return new_kind, new_keys

        def refit(each: Any) -> Any:
            if type(each) is not Fold:
                return each
            form = fitted(each.kind, each.keys, len(each.children))
            children = each.children if each.is_flat else tuple(map(refit, each.children))
            return Fold(*(form or (each.kind, each.keys)), children) if changes else each

        lowered = refit(fold)
        for change in sorted(changes):
            self.changes[change].append(path)
        return lowered

    def _leave_out(self, path: Path, leaf: object) -> object:
        what = _OPAQUE if type(leaf) is Opaque else "Empty containers were left out" if type(leaf) is Empty else _VALUES
        self.changes[what].append(path)
        self.absent.add(path)
        return _LEFT_OUT
