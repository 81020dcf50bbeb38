"""A checkpoint as `dcp.save` would leave it on one rank, so that `dcp.load` finds each entry under the same name."""

from collections.abc import Iterator
from typing import Any

from ckport import Checkpoint, Error, Kind, Location, Node, Output, Path, Tensor, note, quote_path

from ..pickle import Pickler
from ..torch.writer import write_archive
from .metadata import METADATA, OURS, VERSION, Place

_DATA = "__0_0.distcp"
_MODULE = "torch.distributed.checkpoint"
_LAYOUT_VERSION = "1.0.0"  # torch's own


def with_dict_as_root(ckpt: Checkpoint) -> Checkpoint:
    root = ckpt.to_nodes()
    if type(root) is not Node or not root.kind.is_sequence:
        return ckpt
    note(f"The {root.kind.base} at the root was written as a dict, since a state dict is one.", loss=True)
    return Checkpoint.from_tree(Node(children=root), metadata=ckpt.metadata)


def write(ckpt: Checkpoint, directory: Location) -> None:
    entries: dict[str, tuple[Path, Any]] = {}
    empty: list[tuple[int, Path]] = []
    for position, (path, value) in enumerate(_flattened(ckpt.to_nodes(), ())):
        name = ".".join(map(str, path))
        if _is_dict(value):
            empty.append((position, path))
        elif entries.setdefault(name, (path, value))[0] != path:
            cause = f"{quote_path(entries[name][0])} and {quote_path(path)} would both be named '{name}'"
            raise Error(cause, remedy="Rename one.")
    places = {}
    with (directory / _DATA).create() as out:
        for name, (_, value) in entries.items():
            start = out.tell()
            write_archive(Checkpoint.from_tree(value), out)
            places[name] = Place(_DATA, start, out.tell() - start)
    with (directory / METADATA).create() as out:
        _MetadataPickler(out).write(entries, places, tuple(empty), ckpt.metadata.record)


def _is_dict(value: Any) -> bool:
    return type(value) is Node and not value.kind.is_sequence


def _is_entered(value: Any) -> bool:
    """torch's rule: it enters every dict, and the lists that hold a dict or a tensor. Anything else is one entry."""
    if type(value) is Node and value.kind == Kind("list"):
        return any(type(child) is Tensor or _is_entered(child) for child in value.values())
    return _is_dict(value)


def _flattened(node: Node, path: Path) -> Iterator[tuple[Path, Any]]:
    for key, child in node.items():
        if _is_entered(child) and child:
            yield from _flattened(child, (*path, key))
        else:
            yield (*path, key), child


class _MetadataPickler:
    """Makes the opcodes of torch's metadata classes. They remember names, so each is used in the order made."""

    def __init__(self, out: Output) -> None:
        self._out, pickler = out, Pickler(out, protocol=4)
        self._name, self._value = pickler.name, pickler.value

    def write(
        self, entries: dict[str, tuple[Path, Any]], places: dict[str, Place], empty: tuple[Any, ...], record: str | None
    ) -> None:
        value = self._value
        start = b"\x80\x04" + self._new("metadata.Metadata")
        fields = self._fields(
            state_dict_metadata=_dict(value(name) + self._described(each) for name, (_, each) in entries.items()),
            planner_data=_dict(value(name) + value(path) for name, (path, _) in entries.items()),
            storage_data=_dict(
                self._index(name, each) + self._place(places[name]) for name, (_, each) in entries.items()
            ),
            storage_meta=value(None),
            version=value(_LAYOUT_VERSION),
            **{OURS: self._fields(version=value(VERSION), record=value(record), empty=value(empty))},
        )
        self._out.write(start + fields + b"b.")

    def _described(self, entry: Any) -> bytes:
        if type(entry) is not Tensor:
            return self._new("metadata.BytesStorageMetadata")
        start = self._new("metadata.TensorStorageMetadata")
        properties, size = self._properties(entry.dtype), self._size(entry.shape)
        chunk = self._new("metadata.ChunkStorageMetadata")
        chunk += self._fields(offsets=self._origin(entry), sizes=self._size(entry.shape)) + b"b"
        return start + self._fields(properties=properties, size=size, chunks=b"]" + chunk + b"a") + b"b"

    def _properties(self, dtype: str) -> bytes:
        """Its state is the dtype, the layout, requires_grad, the memory format (contiguous) and pin_memory."""
        parts = [
            self._new("metadata.TensorProperties") + b"(" + self._name(f"torch.{dtype}"),
            self._name("torch.serialization._get_layout") + self._value(("torch.strided",)) + b"R",
            self._value(False),
            self._name(f"{_MODULE}.metadata._MEM_FORMAT_ENCODING") + self._value((0,)) + b"R",
            self._value(False) + b"tb",
        ]
        return b"".join(parts)

    def _index(self, name: str, entry: Any) -> bytes:
        start = self._new("metadata.MetadataIndex")
        offset = self._origin(entry) if type(entry) is Tensor else self._value(None)
        return start + self._fields(fqn=self._value(name), offset=offset, index=self._value(None)) + b"b"

    def _place(self, place: Place) -> bytes:
        file, offset, length = map(self._value, place)
        return (
            self._new("filesystem._StorageInfo") + self._fields(relative_path=file, offset=offset, length=length) + b"b"
        )

    def _origin(self, tensor: Tensor) -> bytes:
        return self._size((0,) * len(tensor.shape))

    def _size(self, sizes: tuple[int, ...]) -> bytes:
        return self._name("torch.Size") + self._value((sizes,)) + b"R"

    def _new(self, name: str) -> bytes:
        """An object, for the opcode `b` to give its state to."""
        return self._name(f"{_MODULE}.{name}") + b")\x81"

    def _fields(self, **fields: bytes) -> bytes:
        return _dict(self._value(name) + opcodes for name, opcodes in fields.items())


def _dict(pairs: Iterator[bytes]) -> bytes:
    return b"}(" + b"".join(pairs) + b"u"
