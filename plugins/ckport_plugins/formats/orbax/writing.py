"""Writing a tree as plain zarr2, with one uncompressed chunk for each array, alone or as a manager's step."""

import json
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any

from ckport import (
    Checkpoint,
    Data,
    Empty,
    Error,
    Holds,
    Kind,
    Leaf,
    Location,
    Node,
    Opaque,
    Path,
    Tensor,
    argument,
    dtypes,
    quote_path,
)

from ..msgpack import holds_value, write_msgpack
from .items import COMMITTED, CUSTOM, DEFAULT, JSON_FILE, RECORD, STEP_METADATA, TOP_FILES, item_kinds
from .stores import PROCESS
from .tree import AGGREGATE, DICT_KEY, METADATA, NUMBERS, PLACEHOLDER, SEQUENCE_KEY, STRINGS, array_name, pointer_keys

_HANDLERS = {
    "tree": "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler",
    "json": "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler",
}
_DTYPES = {bool: "bool", int: "int64", float: "float64"}
_MARK = "The checkpoint is complete.\n"
_LONGEST_NAME = 255  # in bytes, on nearly every file system

# Orbax gives tuples back as lists and classes as dicts, but tells them apart when they are empty.
_TUPLE, _CLASS = Kind("list", extra="Tuple"), Kind("dict", extra="None")
#: What Orbax gives back as None, as it does optax's EmptyState.
EMPTY_CLASS = Empty(_CLASS)


def _kind(kind: Kind) -> Kind:
    return {"dict": Kind(), "list": Kind("list"), "set": Kind("list"), "tuple": _TUPLE}.get(kind.base, _CLASS)


def _holds_value(value: object) -> bool:
    return -(1 << 63) <= value < 1 << 63 if type(value) is int else not isinstance(value, bytes | complex)


_NOT_IN_TENSORSTORE = {"complex32", "float8_e4m3", "float6_e2m3fn", "float6_e3m2fn", "uint2", "uint4"}
HOLDS = Holds(
    dtypes=dtypes.STANDARD | (dtypes.EXTENDED - _NOT_IN_TENSORSTORE),
    zero_size=False,
    sep=None,
    kind=_kind,
    values=_holds_value,
    record=True,
    attributes=True,
    directory=True,
)


def check_tree(ckpt: Checkpoint) -> None:
    """Refuse an empty tree, as Orbax does, and one whose arrays cannot each have the directory that Orbax looks in."""
    if not any(_is_held(leaf) and (path or type(leaf) is not Empty) for path, leaf in ckpt.items()):
        raise Error("the tree holds nothing that Orbax can load", remedy="Choose another format.")
    rename = f"Rename it with {argument('transforms')}."
    arrays: dict[str, Path] = {}
    strings: dict[str, Path] = {}
    for path, leaf in ckpt.items():
        if path and isinstance(leaf, Tensor | int | float | str) and _holds_value(leaf):
            name = array_name(path)
            if (other := (strings if type(leaf) is str else arrays).setdefault(name, path)) != path:
                raise Error(
                    f"{quote_path(other)} and {quote_path(path)} would both be named '{name}', "
                    "and Orbax would keep only one",
                    remedy=f"Rename one with {argument('transforms')}.",
                )
    for name, path in strings.items():
        if re.search("~(?![01])", name) or any(name[:end] in strings for end, c in enumerate(name) if c == "/"):
            raise Error(f"Orbax could not find the string at {quote_path(path)} by that name", remedy=rename)
    for name, path in arrays.items():
        if (flaw := _flaw(name, arrays, ckpt)) is not None:
            raise Error(f"{quote_path(path)} would be the directory {name!r}, {flaw}", remedy=rename)


def _is_held(leaf: Leaf) -> bool:
    return type(leaf) is not Opaque and _holds_value(leaf)


def _flaw(name: str, arrays: Mapping[str, Path], ckpt: Checkpoint) -> str | None:
    parts = name.split("/")
    if (
        "\0" in name
        or not holds_value(name)
        or any(part in ("", ".", "..") for part in name.replace("\\", "/").split("/"))
    ):
        return "which no directory inside the checkpoint can be named"
    if any(len(part.encode()) > _LONGEST_NAME for part in parts):
        return f"whose name is over {_LONGEST_NAME} bytes"
    if parts[0] in TOP_FILES or PROCESS.fullmatch(parts[0]) or name.endswith(".__lock"):
        return "a name that Orbax keeps for itself"
    for depth in range(1, len(parts)):
        if (above := arrays.get("/".join(parts[:depth]))) is not None:
            leaf = ckpt[above]
            if parts[depth] in (".zarray", _chunk_name(leaf.shape if isinstance(leaf, Tensor) else ())):
                return f"where a file of {quote_path(above)} lies"
    return None


def write_checkpoint(ckpt: Checkpoint, target: Location, *, as_step: bool) -> Location:
    """Write one tree, or a step of a CheckpointManager. Returns the file that commits it."""
    root = ckpt.to_nodes()
    items = _items(ckpt) if as_step else None
    handlers: Any = _HANDLERS["tree"] if items is None else {name: _HANDLERS[kind] for name, kind in items.items()}
    if ckpt.metadata.record is not None:
        _put(target / RECORD, ckpt.metadata.record)
    if items is None:
        _write_tree(root, target)
    for name, kind in (items or {}).items():
        if kind == "json":
            _put(target / name / JSON_FILE, json.dumps(ckpt.subtree((name,)).to_tree()))
        else:
            _write_tree(root if list(items or ()) == [DEFAULT] else root[name], target / name)
        _put(target / name / COMMITTED, _MARK)
    said = {"item_handlers": handlers, "metrics": {}, CUSTOM: _custom(ckpt.metadata.attributes)}
    _put(target / STEP_METADATA, json.dumps(said))
    _put(target / COMMITTED, _MARK)  # without it, Orbax on gs:// lists no step, and its clean-up deletes the directory
    return target / COMMITTED


def _items(ckpt: Checkpoint) -> dict[str, str]:
    """The source's items while the tree still consists of them; otherwise the unnamed one."""
    known, names = item_kinds(ckpt.metadata), list(map(str, ckpt.children()))
    if names in ([], [DEFAULT]) or not all(name in known and ckpt.children((name,)) for name in names):
        return {DEFAULT: "tree"}
    binary = {path[0] for path, leaf in ckpt.items() if isinstance(leaf, Tensor) or leaf == EMPTY_CLASS}
    return {name: "json" if known[name] == "json" and name not in binary else "tree" for name in names}


def _custom(attributes: Mapping[str, str]) -> Any:
    if list(attributes) == [CUSTOM]:
        with suppress(ValueError):
            if isinstance(custom := json.loads(attributes[CUSTOM]), dict):
                return custom
    return dict(attributes)


def _write_tree(root: Node, directory: Location) -> None:
    """The files that make a directory a tree come last, since a remote store publishes them in this order."""
    strings: dict[str, Any] = {}
    for keys, _, leaf in _leaves(root, (), ()):
        kind, name = _value_type(leaf), array_name(keys)
        if kind == "string":
            *above, last = pointer_keys(name)
            reduce(lambda node, key: node.setdefault(key, {}), above, strings)[last] = leaf
        elif kind in ("np.ndarray", "scalar"):
            _write_array(leaf if type(leaf) is Tensor else _as_tensor(leaf), directory / name)
    if strings:
        _put(directory / STRINGS, json.dumps(strings))
    with (directory / METADATA).create() as out:
        out.write(b'{"tree_metadata": {')
        for number, (keys, described, leaf) in enumerate(_leaves(root, (), ())):
            skip = "true" if leaf is None or type(leaf) is Node else "false"
            out.write(
                f'{", " if number else ""}{json.dumps(str(keys))}: {{"key_metadata": [{", ".join(described)}], '
                f'"value_metadata": {{"value_type": "{_value_type(leaf)}", "skip_deserialize": {skip}}}}}'.encode()
            )
        out.write(b'}, "use_ocdbt": false, "use_zarr3": false, "store_array_data_equal_to_fill_value": true}')
    with (directory / AGGREGATE).create() as out:  # Orbax before 0.6 finds the structure only here
        write_msgpack(_placeholders(root, ()), out)


def _leaves(
    node: Node, keys: tuple[str, ...], described: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], tuple[str, ...], Any]]:
    """Each leaf with its keys, and those as JSON. Orbax needs the elements of a list in their order."""
    key_type = SEQUENCE_KEY if node.kind.is_sequence else DICT_KEY
    for key, child in node.items():
        below = (*keys, str(key)), (*described, f'{{"key": {json.dumps(str(key))}, "key_type": {key_type}}}')
        if type(child) is Node and child:
            yield from _leaves(child, *below)
        else:
            yield *below, child


def _value_type(leaf: Any) -> str:
    if type(leaf) is Node:
        return leaf.kind.extra or leaf.kind.base.title()
    return {Tensor: "np.ndarray", str: "string", type(None): "None"}.get(type(leaf), "scalar")


def _placeholders(value: Any, path: Path) -> Any:
    if type(value) is not Node:
        return None if value is None else PLACEHOLDER + array_name(path)
    if not value and value.kind == _CLASS:
        return None
    return Node(value.kind, {key: _placeholders(child, (*path, key)) for key, child in value.items()})


def _as_tensor(number: bool | int | float) -> Tensor:
    dtype = _DTYPES[type(number)]
    return Tensor(dtype, (), Data.of(struct.pack(NUMBERS[dtype], number)))


def _write_array(tensor: Tensor, directory: Location) -> None:
    _put(directory / ".zarray", _description(tensor.dtype, tensor.shape))
    with (directory / _chunk_name(tensor.shape)).create() as out:
        out.write_tensor(tensor)


@lru_cache(256)
def _description(dtype: str, shape: tuple[int, ...]) -> str:
    fixed = {"compressor": None, "dimension_separator": ".", "fill_value": None, "filters": None, "order": "C"}
    own = {"chunks": shape, "dtype": dtypes.to_descr(dtype) or dtype, "shape": shape, "zarr_format": 2}
    return json.dumps(fixed | own, sort_keys=True, separators=(",", ":"))


def _chunk_name(shape: tuple[int, ...]) -> str:
    return ".".join("0" * len(shape)) or "0"


def _put(file: Location, text: str) -> None:
    with file.create() as out:
        out.write(text.encode())
