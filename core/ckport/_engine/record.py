"""The structure record: JSON that carries what a format has no word for, so that A → B → A gives A.

Version 1 is an object. `step`, `layout` and `attributes` are metadata. `tree` is there if the structure differs from
the file's: `kinds` lists container kinds as [base, name, fields, extra], `sep` joins a path into its name in a flat
format, and a node of `tree` is one of

    0                               the leaf that the file holds at this path
    [KIND, KEY, NODE, KEY, NODE…]   a container, with KIND an index into `kinds`
    {"tie": N, "stored": BOOL}      the same tensor as the Nth `0`; `stored` if the file holds a copy here too
    a plain value, as `values` writes it

Two keys are optional, and the first release ignores them: `properties` is that metadata as one typed value, and
`extras` has each kind's `extra` that is not text, by the kind's index. One that is made of (name, value) pairs stands
in `kinds` as the text of a JSON object, which the first release understands, and in `extras` only as "pairs".
"""

from __future__ import annotations

import json
from typing import Any

from .._ir import dtypes
from .._ir.checkpoint import Checkpoint, Metadata
from .._ir.data import Bytes
from .._ir.errors import Error
from .._ir.limits import check_limit, limit
from .._ir.notes import argument, note
from .._ir.paths import Path, untyped
from .._ir.recipes.computing import Elementwise
from .._ir.tensor import Tensor
from .._ir.tree import Empty, Kind, Node
from . import values
from .values import Misfit

VERSION = 1
ROOT = "value"  # the name of a root that is one leaf, in a format that needs a name
_SAMPLE = 4096


def flat_name(path: Path, sep: str) -> str:
    return sep.join(untyped(path)) if path else ROOT


def make(tree: Checkpoint | None, absent: set[Path], sep: str | None, metadata: Metadata) -> str | None:
    """The record's text, or None if it would say nothing. `absent` are the leaves that the file will not hold."""
    said = {"step": metadata.step, "layout": metadata.layout, "attributes": dict(metadata.attributes) or None}
    record: dict[str, Any] = {key: value for key, value in said.items() if value is not None}
    if metadata.properties:
        record["properties"] = values.encode(metadata.properties)
    if tree is not None:
        kinds: dict[Kind, int] = {}
        holders: dict[Tensor, Path] = {}
        numbers: dict[Path, int] = {}
        ties: list[tuple[dict[str, Any], Tensor]] = []

        def encode(value: Any, path: Path) -> Any:
            if type(value) is Node:
                node: list[Any] = [kinds.setdefault(value.kind, len(kinds))]
                for key, child in value.items():
                    node += key, encode(child, (*path, key))
                return node
            if type(value) is Tensor and (path in absent or holders.setdefault(value, path) != path):
                ties.append(({"tie": None, "stored": path not in absent}, value))
                return ties[-1][0]
            if path in absent:
                return values.encode(value)
            numbers[path] = len(numbers)
            return 0

        record["tree"] = encode(tree.to_nodes(), ())
        for tie, tensor in ties:
            tie["tie"] = numbers[holders[tensor]]
        written = [values.encode_extra(kind.extra) for kind in kinds]
        record["kinds"] = [[kind.base, kind.name, kind.fields, written[at][0]] for kind, at in kinds.items()]
        if extras := {index: typed for index, (_, typed) in enumerate(written) if typed is not None}:
            record["extras"] = extras
        record["sep"] = sep
    if not record:
        return None
    text = json.dumps({"version": VERSION, **record}, separators=(",", ":"))
    check_limit("header", len(text), "bytes of structure and plain values to record")
    return text


def restore(native: Checkpoint, source: str) -> Checkpoint:
    """The checkpoint that was written, from the file's own tree and its record. A misfit is ignored, with a note."""
    text, native = native.metadata.record or "", native.with_metadata(record=None)
    check_limit(
        "leaves", max(text.count("[") + text.count("{"), text.count(",") // 4), "leaves in its structure record"
    )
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
        # Only a reader that splits names at "/" gives a flat format paths of several parts.
        self._unused = {self._key(path, "/"): path for path in native}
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
        if code == 0:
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
        else:
            parent[key] = values.decode_leaf(code)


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
        remedy = f"Read them apart with {argument('src_format', 'record=false')}."
        raise Error("the stored copies of a tied tensor differ", remedy=remedy)
    return block
