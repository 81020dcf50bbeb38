"""The structure record: JSON that carries what a format has no word for, so that A → B → A gives A.

Version 1 is an object. `step`, `layout` and `attributes` are metadata. `tree` is there if the structure differs from
the file's: `kinds` lists container kinds as [base, name, fields, extra], `sep` joins a path into its name in a flat
format, and a node of `tree` is one of

    0                               the leaf that the file holds at this path
    [KIND, KEY, NODE, KEY, NODE…]   a container, with KIND an index into `kinds`
    {"tie": N, "stored": BOOL}      the same tensor as the Nth `0`; `stored` if the file holds a copy here too
    {"value": JSON}, {"int": HEX}, {"float": HEX}, {"complex": HEX}, {"bytes": HEX}, {"opaque": LABEL}
"""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Mapping
from typing import Any

from .._errors import Error
from .._ir.checkpoint import Checkpoint, Metadata
from .._ir.data import Data
from .._ir.layout import Elementwise
from .._ir.paths import Path
from .._ir.tensor import Tensor
from .._ir.tree import VALUES, Empty, Kind, Node, Opaque
from .._limits import check_limit, limit
from .._notes import note

VERSION = 1
ROOT = "value"  # the name of a root that is one leaf, in a format that needs a name
_SAMPLE = 4096
_HEX = re.compile(r"[0-9a-f]*")


def flat_name(path: Path, sep: str) -> str:
    return sep.join(map(str, path)) if path else ROOT


def make(
    tree: Checkpoint | None, absent: set[Path], sep: str | None, metadata: Metadata, attributes: Mapping[str, str]
) -> str | None:
    """The record's text, or None if it would say nothing. `absent` are the leaves that the file will not hold."""
    said = {"step": metadata.step, "layout": metadata.layout, "attributes": dict(attributes) or None}
    record: dict[str, Any] = {key: value for key, value in said.items() if value is not None}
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
                return _encode_value(value)
            numbers[path] = len(numbers)
            return 0

        record["tree"] = encode(tree.to_nodes(), ())
        for tie, tensor in ties:
            tie["tie"] = numbers[holders[tensor]]
        record["kinds"] = [[kind.base, kind.name, kind.fields, kind.extra] for kind in kinds]
        record["sep"] = sep
    if not record:
        return None
    text = json.dumps({"version": VERSION, **record}, separators=(",", ":"))
    check_limit("header", len(text), "bytes of structure and plain values to record")
    return text


def _encode_value(value: Any) -> dict[str, Any]:
    if type(value) is Opaque:
        return {"opaque": value.label}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if type(value) is complex:
        return {"complex": struct.pack(">dd", value.real, value.imag).hex()}
    if type(value) is float and not math.isfinite(value):
        return {"float": struct.pack(">d", value).hex()}
    if type(value) is int and value.bit_length() > 64:
        return {"int": hex(value)}
    return {"value": value}


class _Misfit(Exception):
    """Why a record is of no use."""

    def __init__(self, why: str = "it is malformed") -> None:
        super().__init__(why)


def _decode_value(node: Any) -> Any:
    match node:
        case {"value": value} if isinstance(value, VALUES):
            return value
        case {"opaque": str(label)}:
            return Opaque(label)
        case {"bytes": str(digits)} if len(digits) % 2 == 0 and _HEX.fullmatch(digits):
            return bytes.fromhex(digits)
        case {"complex": str(digits)} if len(digits) == 32 and _HEX.fullmatch(digits):
            return complex(*struct.unpack(">dd", bytes.fromhex(digits)))
        case {"float": str(digits)} if len(digits) == 16 and _HEX.fullmatch(digits):
            return struct.unpack(">d", bytes.fromhex(digits))[0]
        case {"int": str(digits)} if re.fullmatch(r"-?0x[0-9a-f]+", digits):
            return int(digits, 16)
    raise _Misfit


def restore(native: Checkpoint, source: str) -> Checkpoint:
    """The checkpoint that was written, from the file's own tree and its record. A misfit is ignored, with a note."""
    text, native = native.metadata.record or "", native.with_metadata(record=None)
    check_limit(
        "leaves", max(text.count("[") + text.count("{"), text.count(",") // 4), "leaves in its structure record"
    )
    try:
        return _apply(_parse(text), native)
    except _Misfit as why:
        note(f"The structure record of {source} was ignored: {why}.", loss=True)
        return native


def _parse(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _Misfit from error
    if not isinstance(record, dict) or "version" not in record:
        raise _Misfit
    if record["version"] != VERSION:
        raise _Misfit(f"it has version {record['version']}, so upgrade ckport")
    return record


def _apply(record: dict[str, Any], native: Checkpoint) -> Checkpoint:
    step, layout, said = record.get("step"), record.get("layout"), record.get("attributes", {})
    if not isinstance(step, int | float | None) or not isinstance(layout, str | None) or not isinstance(said, dict):
        raise _Misfit
    attributes = {key: str(value) for key, value in said.items()}
    ckpt = _Restoring(native, record).run() if "tree" in record else native
    own = native.metadata
    return ckpt.with_metadata(
        step=step if own.step is None else own.step,
        layout=own.layout or layout,
        attributes=attributes | dict(own.attributes),
    )


class _Restoring:
    def __init__(self, native: Checkpoint, record: dict[str, Any]) -> None:
        if not isinstance(record.get("sep", 0), str | None) or not isinstance(record.get("kinds"), list):
            raise _Misfit
        self._native, self._sep, self._tree = native, record["sep"], record["tree"]
        self._kinds = [_kind(each) for each in record["kinds"]]
        # Only a reader that splits names at "/" gives a flat format paths of several parts.
        self._unused = {self._key(path, "/"): path for path in native}
        self._held: list[tuple[Node, Any]] = []
        self._ties: list[tuple[Node, Any, int, Any]] = []
        self._deepest = limit("depth")

    def run(self) -> Checkpoint:
        top = Node()
        self._decode(self._tree, (), top, ROOT)
        if any(type(self._native[path]) not in (Empty, type(None)) for path in self._unused.values()):
            raise _Misfit("the file has gained entries since")
        if any(type(number) is not int or not 0 <= number < len(self._held) for _, _, number, _ in self._ties):
            raise _Misfit
        tied = [(node, key, self._held[number], copy) for node, key, number, copy in self._ties]
        for _, _, (node, key), copy in tied:
            node[key] = node[key] if copy is None else _tie(node[key], copy)
        for node, key, (holder, held), _ in tied:
            node[key] = holder[held]
        return Checkpoint.from_tree(top[ROOT], metadata=self._native.metadata)

    def _key(self, path: Path, sep: str) -> object:
        return (tuple(map(str, path)) or (ROOT,)) if self._sep is None else flat_name(path, sep)

    def _take(self, path: Path) -> Any:
        found = self._unused.pop(self._key(path, self._sep), None)
        if self._sep is None and path in self._native:  # a format with integer keys can hold both 0 and "0"
            found = path
        if found is None:
            raise _Misfit("the file has lost entries since")
        return self._native[found]

    def _decode(self, code: Any, path: Path, parent: Node, key: Any) -> None:
        if code == 0:
            parent[key] = self._take(path)
            self._held.append((parent, key))
        elif type(code) is list:
            if len(code) % 2 == 0 or type(code[0]) is not int or not 0 <= code[0] < len(self._kinds):
                raise _Misfit
            node = parent[key] = Node(self._kinds[code[0]])
            for inner, child in zip(code[1::2], code[2::2], strict=True):
                if type(inner) not in (str, int) or inner in node or len(path) >= self._deepest:
                    raise _Misfit
                self._decode(child, (*path, inner), node, inner)
            if not node.kind.fits(list(node)):
                raise _Misfit
        elif type(code) is dict and code.keys() >= {"tie", "stored"}:
            parent[key] = None
            self._ties.append((parent, key, code["tie"], self._take(path) if code["stored"] else None))
        else:
            parent[key] = _decode_value(code)


def _kind(described: Any) -> Kind:
    match described:
        case ["dict" | "list" | "tuple" | "set" | "namedtuple" | "object" as base, str(name), [*fields], str(extra)]:
            return Kind(base, name, tuple(map(str, fields)), extra)
    raise _Misfit


def _tie(first: object, copy: object) -> Tensor:
    """One tensor for two stored copies. Samples tell now whether they are still equal; reading it tells for sure."""
    if not isinstance(first, Tensor) or not isinstance(copy, Tensor):
        raise _Misfit
    size = first.nbytes
    samples = [(start, min(start + _SAMPLE, size)) for start in {0, size // 2, max(size - _SAMPLE, 0)}]
    if str(first) != str(copy) or any(first.data.read(*at) != copy.data.read(*at) for at in samples):
        raise _Misfit("tensors that were tied differ now")

    def same(block: bytes, other: bytes) -> bytes:
        if block != other:
            raise Error("the stored copies of a tied tensor differ. Read them apart with --from record=false.")
        return block

    data: Data = Elementwise(same, [first.data, copy.data], size, 1)
    return Tensor(first.dtype, first.shape, data)
