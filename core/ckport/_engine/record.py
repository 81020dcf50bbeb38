"""The structure record: JSON that carries what a format has no word for, so that A → B → A gives A.

Version 1 is an object. `step`, `layout` and `attributes` are metadata. `tree` is there if the structure differs from
the file's: `kinds` lists container kinds as [base, name, fields, extra], `sep` joins a path into its name in a flat
format, and a node of `tree` is one of

    0                               the leaf that the file holds at this path
    [KIND, KEY, NODE, KEY, NODE…]   a container, with KIND an index into `kinds`
    {"tie": N, "stored": BOOL}      the same tensor as the Nth `0`; `stored` if the file holds a copy here too
    a plain value, as `values` writes it
    a large container of plain values, as `packing` writes it

Four keys are optional, and the first release ignores them. `properties` is that metadata as one typed value. `whole`
lists the paths of large containers of plain values that are taken from the file as they are, whatever their node.
`extras` has each kind's `extra` that is not text, by the kind's index. One that is made of (name, value) pairs stands
in `kinds` as the text of a JSON object, which the first release understands, and in `extras` only as "pairs".
`strings` lists the lists in `tree` that stand for arrays of strings, as `string_arrays` describes.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from .._ir import dtypes
from .._ir.checkpoint import Checkpoint, Metadata
from .._ir.data import Bytes
from .._ir.errors import Error
from .._ir.folds import Fold, unfolded
from .._ir.limits import check_limit, limit
from .._ir.notes import argument, note
from .._ir.paths import Path, quote_path, untyped
from .._ir.recipes.computing import Elementwise
from .._ir.tensor import Tensor
from .._ir.text import some
from .._ir.tree import Empty, Kind, Node
from . import packing, string_arrays, values
from .values import Misfit

VERSION = 1
ROOT = "value"  # the name of a root that is one leaf, in a format that needs a name
_SAMPLE = 4096


def flat_name(path: Path, sep: str) -> str:
    return sep.join(untyped(path)) if path else ROOT


def make(
    tree: Checkpoint | None, absent: set[Path], sep: str | None, metadata: Metadata, strings: Mapping[Path, Tensor]
) -> str | None:
    """The record's text, or None if it would say nothing.

    `absent` are the leaves that the file will not hold, and `strings` the arrays that have become lists.
    """
    said = {"step": metadata.step, "layout": metadata.layout, "attributes": dict(metadata.attributes) or None}
    record: dict[str, Any] = {key: value for key, value in said.items() if value is not None}
    if metadata.properties:
        record["properties"] = values.encode(metadata.properties)
    if tree is not None:
        record |= _Recording(absent).run(tree) | {"sep": sep}
    if strings:
        record["strings"] = [[path, tensor.dtype, tensor.shape] for path, tensor in strings.items()]
    if not record:
        return None
    text = json.dumps({"version": VERSION, **record}, separators=(",", ":"))
    check_limit("header", len(text), "bytes of structure and plain values to record")
    return text


class _Recording:
    def __init__(self, absent: set[Path]) -> None:
        self._absent = absent
        self._kinds: dict[Kind, int] = {}
        self._holders: dict[Tensor, Path] = {}
        self._numbers: dict[Path, int] = {}
        self._ties: list[tuple[dict[str, Any], Tensor]] = []
        self._packer = packing.Packer(self._number_of)
        self._whole: list[Path] = []  # folds that the file holds
        self._too_large: list[Path] = []

    def run(self, tree: Checkpoint) -> dict[str, Any]:
        record = {"tree": self._encode(tree.folded_nodes(), ())}
        for tie, tensor in self._ties:
            tie["tie"] = self._numbers[self._holders[tensor]]
        written = [values.encode_extra(kind.extra) for kind in self._kinds]
        record["kinds"] = [[kind.base, kind.name, kind.fields, written[at][0]] for kind, at in self._kinds.items()]
        if extras := {index: typed for index, (_, typed) in enumerate(written) if typed is not None}:
            record["extras"] = extras
        if self._whole:
            record["whole"] = self._whole
        if self._too_large:
            paths = some(map(quote_path, self._too_large))
            note(f"Plain values were left out, because the structure record has no room for them: {paths}.", loss=True)
        return record

    def _number_of(self, kind: Kind) -> int:
        return self._kinds.setdefault(kind, len(self._kinds))

    def _encode(self, value: Any, path: Path) -> Any:
        if type(value) is Node:
            node: list[Any] = [self._number_of(value.kind)]
            for key, child in value.items():
                node += key, self._encode(child, (*path, key))
            return node
        if type(value) is Fold:
            return self._encode_fold(value, path)
        if type(value) is Tensor and (path in self._absent or self._holders.setdefault(value, path) != path):
            self._ties.append(({"tie": None, "stored": path not in self._absent}, value))
            return self._ties[-1][0]
        if path in self._absent:
            return values.encode(value)
        self._numbers[path] = len(self._numbers)
        return 0

    def _encode_fold(self, fold: Fold, path: Path) -> Any:
        if path in self._absent:
            if (packed := self._packer.pack(fold)) is not None:
                return packed
            self._too_large.append(path)
        elif path in self._incomplete or not fold.children:
            return self._encode(fold.opened(), path)
        else:
            self._whole.append(path)
        return packing.label(fold)

    @cached_property
    def _incomplete(self) -> set[Path]:
        """The containers of which the file lacks a part."""
        return {path[:depth] for path in self._absent for depth in range(len(path))}


def restore(native: Checkpoint, source: str) -> Checkpoint:
    """The checkpoint that was written, from the file's own tree and its record. A misfit is ignored, with a note."""
    text, native = native.metadata.record or "", native.with_metadata(record=None)
    check_limit("leaves", packing.weight(text), "leaves in its structure record")
    try:
        return _apply(_parse(text), native)
    except Misfit as why:
        note(f"The structure record of {source} was ignored: {why}.", loss=True)
        return native


def _parse(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Misfit from error
    if not isinstance(record, dict) or "version" not in record:
        raise Misfit
    if record["version"] != VERSION:
        raise Misfit(f"it has version {record['version']}, so upgrade ckport")
    return record


def _apply(record: dict[str, Any], native: Checkpoint) -> Checkpoint:
    step, layout, said = record.get("step"), record.get("layout"), record.get("attributes", {})
    if not isinstance(step, int | float | None) or not isinstance(layout, str | None) or not isinstance(said, dict):
        raise Misfit
    attributes = {key: str(value) for key, value in said.items()}
    properties = values.decode(record.get("properties", {"dict": []}))
    if not isinstance(properties, dict):
        raise Misfit
    ckpt = _Restoring(native, record).run() if "tree" in record else native
    if "strings" in record:
        ckpt = string_arrays.as_arrays(ckpt, record["strings"])
    own = native.metadata
    return ckpt.with_metadata(
        step=step if own.step is None else own.step,
        layout=own.layout or layout,
        attributes=attributes | dict(own.attributes),
        properties=properties | dict(own.properties),
    )


class _Restoring:
    def __init__(self, native: Checkpoint, record: dict[str, Any]) -> None:
        if not isinstance(record.get("sep", 0), str | None) or not isinstance(record.get("kinds"), list):
            raise Misfit
        self._native, self._sep, self._tree = native, record["sep"], record["tree"]
        if not isinstance(extras := record.get("extras", {}), dict):
            raise Misfit
        self._kinds = [_kind(each, extras.get(str(index))) for index, each in enumerate(record["kinds"])]
        self._whole, self._unpacker = _paths(record.get("whole", [])), packing.Unpacker(self._kinds)
        # Only a reader that splits names at "/" gives a flat format paths of several parts.
        self._unused = {self._key(path, "/"): path for path, _ in self._single_leaves()}
        self._held: list[tuple[Node, Any]] = []
        self._ties: list[tuple[Node, Any, int, Any]] = []
        self._deepest = limit("depth")

    def run(self) -> Checkpoint:
        top = Node()
        self._decode(self._tree, (), top, ROOT)
        if any(type(self._native[path]) not in (Empty, type(None)) for path in self._unused.values()):
            raise Misfit("the file has gained entries since")
        if any(type(number) is not int or not 0 <= number < len(self._held) for _, _, number, _ in self._ties):
            raise Misfit
        tied = [(node, key, self._held[number], copy) for node, key, number, copy in self._ties]
        for _, _, (node, key), copy in tied:
            node[key] = node[key] if copy is None else _tie(node[key], copy)
        for node, key, (holder, held), _ in tied:
            node[key] = holder[held]
        return Checkpoint.from_tree(top[ROOT], metadata=self._native.metadata)

    def _single_leaves(self) -> Iterator[tuple[Path, Any]]:
        """The file's leaves, without those that are taken from it as a whole container."""
        names = set(map(untyped, self._whole))

        def is_single(item: tuple[Path, Any]) -> bool:
            return not any(untyped(item[0][:depth]) in names for depth in range(len(item[0]) + 1))

        if not names:
            return iter(self._native.items())
        return filter(is_single, unfolded(filter(is_single, self._native.folded()[0].items())))

    @cached_property
    def _nodes(self) -> Any:
        return self._native.folded_nodes()

    def _take_whole(self, path: Path) -> Any:
        found = self._nodes
        for part in path:
            if type(found) is Fold:
                found = found.at((part,), found.at((str(part),), None))
            else:
                found = found.get(part, found.get(str(part))) if type(found) is Node else None
        if type(found) not in (Node, Fold):
            raise Misfit("the file has lost entries since")
        return found

    def _key(self, path: Path, sep: str) -> object:
        return (untyped(path) or (ROOT,)) if self._sep is None else flat_name(path, sep)

    def _take(self, path: Path) -> Any:
        found = self._unused.pop(self._key(path, self._sep), None)
        if self._sep is None and path in self._native:  # a format with integer keys can hold both 0 and "0"
            found = path
        if found is None:
            raise Misfit("the file has lost entries since")
        return self._native[found]

    def _decode(self, code: Any, path: Path, parent: Node, key: Any) -> None:
        if self._whole and path in self._whole:
            parent[key] = self._take_whole(path)
        elif code == 0:
            parent[key] = self._take(path)
            self._held.append((parent, key))
        elif type(code) is list:
            if len(code) % 2 == 0 or type(code[0]) is not int or not 0 <= code[0] < len(self._kinds):
                raise Misfit
            node = parent[key] = Node(self._kinds[code[0]])
            for inner, child in zip(code[1::2], code[2::2], strict=True):
                if type(inner) not in (str, int) or inner in node or len(path) >= self._deepest:
                    raise Misfit
                self._decode(child, (*path, inner), node, inner)
            if not node.kind.fits(list(node)):
                raise Misfit
        elif type(code) is dict and code.keys() >= {"tie", "stored"}:
            parent[key] = None
            self._ties.append((parent, key, code["tie"], self._take(path) if code["stored"] else None))
        elif type(code) is dict and "forms" in code:
            parent[key] = self._unpacker.unpack(code, self._deepest - len(path))
        else:
            parent[key] = values.decode_leaf(code)


def _paths(listed: Any) -> set[Path]:
    if type(listed) is not list or not all(type(path) is list and {*map(type, path)} <= {str, int} for path in listed):
        raise Misfit
    return set(map(tuple, listed))


def _kind(described: Any, typed_extra: Any) -> Kind:
    match described:
        case ["dict" | "list" | "tuple" | "set" | "namedtuple" | "object" as base, str(name), [*fields], str(extra)]:
            return Kind(base, name, tuple(map(str, fields)), values.decode_extra(extra, typed_extra))
    raise Misfit


def _tie(first: object, copy: object) -> Tensor:
    """One tensor for two stored copies. Samples tell now whether they are still equal; reading it tells for sure."""
    if not isinstance(first, Tensor) or not isinstance(copy, Tensor):
        raise Misfit
    size = first.nbytes
    samples = [(start, min(start + _SAMPLE, size)) for start in {0, size // 2, max(size - _SAMPLE, 0)}]
    if str(first) != str(copy) or any(first.data.read(*at) != copy.data.read(*at) for at in samples):
        raise Misfit("tensors that were tied differ now")
    if not size:
        return first
    width = dtypes.itemsize(first.dtype)
    return Tensor(first.dtype, first.shape, Elementwise(_same, [first.data, copy.data], (width, width), width))


def _same(block: Bytes, other: Bytes) -> Bytes:
    if bytes(block) != bytes(other):  # memoryviews compare ten times slower
        remedy = f"Read them untied with {argument('src_format', 'record=false')}."
        raise Error("the stored copies of a tied tensor differ", remedy=remedy)
    return block
