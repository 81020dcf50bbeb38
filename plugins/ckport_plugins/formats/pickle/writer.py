"""Writes pickles opcode by opcode, with tensors streaming through. It names only types that are registered."""

import struct
from collections import Counter
from itertools import chain, islice
from typing import Any

from ckport import (
    Checkpoint,
    Empty,
    Error,
    Kind,
    Node,
    Output,
    Path,
    Registry,
    Tensor,
    argument,
    dtypes,
    note,
    quote_path,
)

from ..common.json_file import parse_json
from .machine import RECORD_MARK
from .numbers import BATCH
from .objects import DTYPE, SLOTS, is_simple

_FACTORIES = ("list", "dict", "set", "int", "float")


def holds_dtype(dtype: str) -> bool:
    return dtype in dtypes.EXTENDED or dtypes.to_descr(dtype) is not None


def registered_only(ckpt: Checkpoint, registry: Registry) -> Checkpoint:
    """`ckpt` with plain containers for the classes that are not known to be plain data, and a note of them."""

    def is_known(kind: Kind) -> bool:
        entry = registry.pickle_types.get(kind.name)
        return (
            not kind.name
            or kind == DTYPE
            or (entry is not None and (entry.base, entry.fields) == (kind.base, kind.fields))
        )

    def plain(value: Any) -> Any:
        if type(value) is Node:
            if value.kind.name in foreign and not is_known(value.kind):
                value.kind = Kind(value.kind.base if value.kind.is_sequence else "dict")
            for child in value.values():
                plain(child)
        return value

    foreign: dict[str, Path] = {}
    has_empty = Empty in map(type, ckpt.values())  # asked first, since making millions of paths is slow
    empty = [(path, leaf.kind) for path, leaf in ckpt.items() if type(leaf) is Empty] if has_empty else []
    for path, kind in chain(ckpt.kinds.items(), empty):
        if kind.name and not is_known(kind):
            foreign.setdefault(kind.name, path)
    for name, path in foreign.items():
        note(f"The class {name}, as at {quote_path(path)}, was written as a plain container.", loss=True)
    return Checkpoint.from_tree(plain(ckpt.to_nodes()), metadata=ckpt.metadata) if foreign else ckpt


class Pickler:
    """Writes one checkpoint whose classes are all safe to name. Tensors become NumPy arrays."""

    def __init__(self, out: Output, protocol: int = 4) -> None:
        self.out, self.write, self._protocol = out, out.write, protocol
        self._memo: dict[object, bytes] = {}
        self._tied: set[Tensor] = set()

    def dump(self, ckpt: Checkpoint, record: str | None = None) -> None:
        self._tied = {tensor for tensor, count in Counter(ckpt.tensors.values()).items() if count > 1}
        self.write(bytes([0x80, self._protocol]))
        if record is not None:
            self.write(self.value(RECORD_MARK + record) + b"0")
        self._save(ckpt.to_nodes())
        self.write(b".")

    def name(self, name: str) -> bytes:
        """The opcodes that push a global. Like all that is remembered, they must be written in the order made."""
        module, _, attribute = name.rpartition(".")
        module = "__builtin__" if module == "builtins" and self._protocol < 3 else module
        return self._memo.get(name) or f"c{module}\n{attribute}\n".encode() + self._remember(name)

    def value(self, value: Any) -> bytes:
        """The opcodes that push a plain value, or a tuple of them."""
        if type(value) is int:
            if 0 <= value < 256:
                return bytes([0x4B, value])
            if -(1 << 31) <= value < 1 << 31:
                return b"J" + value.to_bytes(4, "little", signed=True)
            size = value.bit_length() // 8 + 1
            head = bytes([0x8A, size]) if size < 256 else b"\x8b" + size.to_bytes(4, "little")
            return head + value.to_bytes(size, "little", signed=True)
        if type(value) is str:
            text = value.encode("utf-8", "surrogatepass")
            return b"X" + len(text).to_bytes(4, "little") + text
        if type(value) is tuple:
            return b"(" + b"".join(map(self.value, value)) + b"t" if value else b")"
        if type(value) is float:
            return b"G" + struct.pack(">d", value)
        if type(value) is complex:
            return self.name("builtins.complex") + self.value((value.real, value.imag)) + b"R"
        if type(value) is bytes:
            if self._protocol < 3:
                return self.name("_codecs.encode") + self.value((value.decode("latin-1"), "latin1")) + b"R"
            return b"B" + len(value).to_bytes(4, "little") + value
        return {None: b"N", True: b"\x88", False: b"\x89"}[value]

    def tensor(self, tensor: Tensor) -> None:
        # The private `_reconstruct` that NumPy itself names has moved between NumPy 1 and 2. The class has not.
        start = self.name("numpy.ndarray") + b"K\x00\x85\x85R(K\x01" + self.value(tensor.shape)
        self.write(start + self._dtype(tensor.dtype) + b"\x89")
        self._content(tensor)
        self.write(b"tb")

    def _content(self, tensor: Tensor) -> None:
        size = tensor.nbytes
        if self._protocol < 3:  # as text, which is the one form that both Python 2 and 3 give to NumPy as bytes
            size = sum(len(chunk.decode("latin-1").encode()) for chunk in tensor.data.chunks())
        if size >= 1 << 32 and self._protocol < 4:
            raise Error("a tensor of 4 GiB needs protocol=4.")
        if self._protocol < 3:
            self.write(self.name("_codecs.encode") + b"X" + size.to_bytes(4, "little"))
            for chunk in tensor.data.chunks():
                self.write(chunk.decode("latin-1").encode())
            self.write(self.value("latin1") + b"\x86R")
        else:
            self.write(b"B" + size.to_bytes(4, "little") if size < 1 << 32 else b"\x8e" + size.to_bytes(8, "little"))
            self.out.write_tensor(tensor)

    def _dtype(self, dtype: Any) -> bytes:
        if (DTYPE, dtype) in self._memo:
            return self._memo[DTYPE, dtype]
        if type(dtype) is not str or (dtype != "object" and not holds_dtype(dtype)):
            raise Error(f"a numpy.dtype cannot have the name {dtype!r}.")
        start = self.name("numpy.dtype")
        code = (
            self.name(f"ml_dtypes.{dtype}") if dtype in dtypes.EXTENDED else self.value(dtypes.to_descr(dtype) or "O")
        )
        return start + code + b"\x85R" + self._remember((DTYPE, dtype))

    def _remember(self, key: object) -> bytes:
        index = len(self._memo)
        number = bytes([index]) if index < 256 else index.to_bytes(4, "little")
        self._memo[key] = (b"h" if index < 256 else b"j") + number
        return (b"q" if index < 256 else b"r") + number

    def _save(self, value: Any) -> None:
        if type(value) is Node:
            self._container(value)
        elif type(value) is not Tensor:
            self.write(self.value(value))
        elif value in self._memo:
            self.write(self._memo[value])
        else:
            self.tensor(value)
            if value in self._tied:
                self.write(self._remember(value))

    def member(self, value: Any) -> None:
        """Write an element of a set, which must be hashable."""
        if type(value) is Tensor and not value.shape:
            self.write(self.name("numpy.core.multiarray.scalar") + self._dtype(value.dtype))
            self._content(value)
            self.write(b"\x86R")
        elif type(value) is Node and value.kind == Kind("tuple"):
            self._sequence(b"(", value, b"t", self.member)
        elif type(value) in (Tensor, Node):
            raise Error("a set holds an array or a container, which Python cannot load", remedy="Drop it.")
        else:
            self._save(value)

    def _sequence(self, start: bytes, node: Node, end: bytes, save: Any = None) -> None:
        self.write(start)
        for child in node.values():
            (save or self._save)(child)
        self.write(end)

    def _long_list(self, node: Node) -> None:
        """In batches, so that no reader has it all on its stack."""
        self.write(b"]")
        children = iter(node.values())
        while batch := list(islice(children, BATCH)):
            self.write(b"(")
            if {Node, Tensor}.isdisjoint(map(type, batch)):
                self.write(b"".join(map(self.value, batch)))
            else:
                for child in batch:
                    self._save(child)
            self.write(b"e")

    def _items(self, node: dict[Any, Any]) -> None:
        items = list(node.items())
        for start in range(0, len(items), BATCH):
            self.write(b"(")
            for key, child in items[start : start + BATCH]:
                self.write(self.value(key))
                self._save(child)
            self.write(b"u")

    def _container(self, node: Node) -> None:
        kind = node.kind
        if kind == DTYPE:
            self.write(self._dtype(node.get("name") if len(node) == 1 else None))
        elif kind.base == "set":
            self._sequence(self.name("builtins.set") + b"](", node, b"e\x85R", self.member)
        elif kind.base == "list" and len(node) > BATCH:
            self._long_list(node)
        elif kind.is_sequence:
            self._sequence(b"](" if kind.base == "list" else b"(", node, b"e" if kind.base == "list" else b"t")
        elif kind.base == "namedtuple":
            self._sequence(self.name(kind.name) + b"(", node, b"t\x81")
        elif kind.base == "object":
            self.write(self.name(kind.name) + (b")\x81N}" if kind.extra == SLOTS else b")\x81}"))
            self._items(node)
            self.write(b"\x86b" if kind.extra == SLOTS else b"b")
        else:
            self._mapping(node)

    def _mapping(self, node: Node) -> None:
        name, extra = node.kind.name, node.kind.extra
        start, end = self.name(name) if name else b"}", b""
        if name == "collections.defaultdict":
            start += self.name(f"builtins.{extra}") + b"\x85R" if extra in _FACTORIES else b")R"
        elif name == "collections.OrderedDict":
            start += b")R"
        elif name:
            start, end = start + b"}", b"\x85R"
        self.write(start)
        self._items(node)
        self.write(end)
        if name == "collections.OrderedDict" and extra != "":
            modules = {module: Node(children=facts) for module, facts in _versions(extra).items()}
            self._save(Node(children={"_metadata": Node(Kind("dict", name), modules)}))
            self.write(b"b")


def _versions(extra: Any) -> dict[str, dict[str, Any]]:
    """A state dict's `_metadata`, from its `Versions`, or from the JSON that the first release recorded."""
    if type(extra) is str:
        extra = parse_json(extra.encode(errors="surrogatepass"), "the _metadata of a state dict")
    modules = _as_dict(extra)
    found = {module: _as_dict(facts) for module, facts in modules.items()}
    if not all(is_simple(value) for facts in found.values() for value in facts.values()):
        raise _malformed_versions()
    return found


def _as_dict(pairs: Any) -> dict[str, Any]:
    if type(pairs) is tuple and all(type(pair) is tuple and len(pair) == 2 and type(pair[0]) is str for pair in pairs):
        return dict(pairs)
    if type(pairs) is not dict:
        raise _malformed_versions()
    return pairs


def _malformed_versions() -> Error:
    remedy = f"Read the source with {argument('src_format', 'record=false')}."
    return Error("the _metadata of a state dict is not a version for each module", remedy=remedy)
