"""One saved tree. Its structure is in `_METADATA`, or before Orbax 0.4 in the msgpack file `checkpoint`.

A leaf is an array whose name is its keys joined by ".", a string in `_strings.json`, or a value in the msgpack file.
There, `PLACEHOLDER://NAME` or, at first, a TensorStore spec stands for a leaf that lies outside.
"""

import json
import re
import struct
import sys
from functools import cached_property
from typing import Any, NamedTuple

from ckport import (
    Checkpoint,
    Damaged,
    Empty,
    Error,
    Kind,
    Leaf,
    Location,
    Opaque,
    Path,
    Tensor,
    check_limit,
    dtypes,
    note,
    quote_path,
)

from ...messages import within
from ...tensors import STRUCT_CODES
from ..common.json_file import read_json
from ..common.placeholders import missing_arrays, path_in_spec
from ..msgpack import looks_like_msgpack, read_msgpack
from .ocdbt import MANIFEST
from .stores import open_store
from .zarr import Arrays

METADATA, AGGREGATE, STRINGS = "_METADATA", "checkpoint", "_strings.json"
PLACEHOLDER = "PLACEHOLDER://"
SEQUENCE_KEY, DICT_KEY = 1, 2

_INDEX = re.compile(r"[0-9]{1,18}")
_ARRAY_KINDS = ("jax.Array", "np.ndarray", "scalar")
_LIST = Kind("list")
_EMPTY: dict[str, Leaf] = {
    "None": None,
    "NamedTuple": Empty(Kind("namedtuple")),  # with rich types; otherwise optax's EmptyState is saved as None
    "Dict": Empty(),
    "List": Empty(_LIST),
    "Tuple": Empty(Kind("tuple")),
}


class _Entry(NamedTuple):
    """What `_METADATA` says of a leaf."""

    path: Path
    kind: str
    is_aggregated: bool


def is_tree(directory: Location) -> bool:
    return (directory / METADATA).is_file() or looks_like_msgpack((directory / AGGREGATE).head)


def array_name(path: Path) -> str:
    return ".".join(map(str, path))


def name_in_spec(place: str, path: Path) -> str:
    """A spec may name the temporary directory of the save, so only the array's own name is taken from it."""
    name = array_name(path)
    return name if place.endswith(f"/{name}") else place.rpartition("/")[2]


class Tree:
    """Reads the tree in a directory."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._settings: dict[str, Any] = {}
        #: The path of each array, by its name.
        self.arrays: dict[str, Path] = {}

    @property
    def custom_metadata(self) -> Any:
        return self._settings.get("custom_metadata")

    def read(self, *, is_recent: bool = False) -> Checkpoint:
        """`is_recent` says that the Orbax which saved it always wrote `_METADATA` for a tree with arrays."""
        if (self._directory / METADATA).is_file():
            return self._from_metadata()
        if not (self._directory / AGGREGATE).is_file():
            raise Damaged(f"the file {self._directory / METADATA} is missing, and so is the older {AGGREGATE}")
        ckpt = Checkpoint.from_tree(self._resolve(self._aggregate, ()))
        if missing := missing_arrays(ckpt):
            raise Error(
                f"ckport cannot follow all that {self._directory / AGGREGATE} refers to. {missing}",
                remedy="Restore it with the library that saved it, and save it again with Orbax.",
            )
        if self.arrays and is_recent:
            raise Damaged(f"the file {self._directory / METADATA} is missing")
        # Nearly every Orbax that merged the stores of its processes wrote the file too.
        if all((self._directory / name).is_file() for name in (MANIFEST, f"ocdbt.process_0/{MANIFEST}")):
            note(f"{self._directory / METADATA} is missing, so Python numbers open as 0-d tensors.", loss=True)
        return ckpt

    def _from_metadata(self) -> Checkpoint:
        file = self._directory / METADATA
        text = file.read()
        try:
            settings = json.loads(text, object_hook=_compact)
        except (ValueError, RecursionError) as error:
            raise Damaged(f"the file {file} is cut short or malformed ({error})") from error
        listed = settings.pop("tree_metadata", None) if type(settings) is dict else None
        if type(listed) is not dict or not all(type(entry) is _Entry for entry in listed.values()):
            raise Damaged(f"the file {file} is malformed: it does not give the keys and the type of each leaf")
        self._settings, entries = settings, list(listed.values())
        check_limit("leaves", len(entries), "leaves")
        check_limit("depth", max((len(path) for path, _, _ in entries), default=0), "levels of nesting")
        leaves = {path: self._leaf(path, kind, skip) for path, kind, skip in entries}
        if len(leaves) < len(entries):
            raise Damaged(f"the file {file} lists a leaf twice")
        lists = {path[:depth]: _LIST for path in leaves for depth, key in enumerate(path) if type(key) is int}
        return Checkpoint(leaves, kinds=lists)

    def _leaf(self, path: Path, kind: str, is_aggregated: bool) -> Any:
        if kind in _EMPTY:
            return _EMPTY[kind]
        if is_aggregated:
            return self._aggregated(path)
        name = array_name(path)
        if kind == "string":
            if name not in self._strings:
                raise Damaged(f"the string {quote_path(path)} is missing from {self._directory / STRINGS}")
            return self._strings[name]
        if kind not in _ARRAY_KINDS and not self._arrays.has(name):
            note(f"{quote_path(path)} was not read, since a program's own TypeHandler saved it.", loss=True)
            return Opaque(kind)
        tensor = self._array(name, path)
        return _number(tensor) if kind == "scalar" else tensor

    def _aggregated(self, path: Path) -> Any:
        value = self._aggregate
        for key in path:
            if isinstance(value, dict) and (key in value or str(key) in value):
                value = value[key if key in value else str(key)]
            elif isinstance(value, list | tuple) and isinstance(key, int) and key < len(value):
                value = value[key]
            else:
                raise Damaged(f"{quote_path(path)} is missing from {self._directory / AGGREGATE}")
        value = self._resolve(value, path)
        if isinstance(value, dict | list | tuple):
            if value:
                raise Damaged(f"{METADATA} and {self._directory / AGGREGATE} disagree about {quote_path(path)}")
            return _EMPTY[type(value).__name__.title()]
        return value

    def _resolve(self, value: Any, path: Path) -> Any:
        """A part of the msgpack file, with what it refers to in place of each reference."""
        match value:
            case str() if value.startswith((PLACEHOLDER, "AGGREGATED://")):
                name = value.partition("://")[2]
                return self._strings[name] if name in self._strings else self._array(name, path)
            case dict() if (place := path_in_spec(value)) is not None:
                return _number(self._array(name_in_spec(place, path), path))  # as the Orbax of that time does
            case dict():
                return {key: self._resolve(child, (*path, key)) for key, child in value.items()}
            case list() | tuple():
                return type(value)(self._resolve(child, (*path, key)) for key, child in enumerate(value))
        return value

    def _array(self, name: str, path: Path) -> Tensor:
        if (other := self.arrays.setdefault(name, path)) != path:
            note(
                f"Orbax saved {quote_path(other)} and {quote_path(path)} under one name in {self._directory}, "
                "so both have the values of one of them.",
                loss=True,
            )
        return self._arrays.open(name)

    @cached_property
    def _arrays(self) -> Arrays:
        every_chunk = bool(self._settings.get("store_array_data_equal_to_fill_value"))
        store = open_store(self._directory, is_ocdbt=bool(self._settings.get("use_ocdbt")))
        return Arrays(store, every_chunk=every_chunk)

    @cached_property
    def _aggregate(self) -> Any:
        file = self._directory / AGGREGATE
        data = file.data()
        with within(f"in {file}"):
            return read_msgpack(data, file=file)

    @cached_property
    def string_files(self) -> list[Location]:
        """Orbax 0.3 puts all strings in the directory of the first one."""
        if (own := self._directory / STRINGS).is_file():
            return [own]
        if not (self._directory / AGGREGATE).is_file():
            return []
        return [file for name in self._directory.names() if (file := self._directory / name / STRINGS).is_file()]

    @cached_property
    def _strings(self) -> dict[str, str]:
        strings: dict[str, str] = {}
        for file in self.string_files:
            strings |= _by_pointer(read_json(file), "", file)
        return strings


def pointer_keys(name: str) -> list[str]:
    """Orbax takes a string's name for a JSON pointer, so a "/" in it nests."""
    return [key.replace("~1", "/").replace("~0", "~") for key in name.split("/")]


def _by_pointer(found: Any, start: str, file: Location) -> dict[str, str]:
    if not isinstance(found, dict):
        raise Damaged(f"the file {file} holds more than strings")
    check_limit("depth", start.count("/"), "levels of nesting")
    strings: dict[str, str] = {}
    for key, value in found.items():
        name = start + key.replace("~", "~0").replace("/", "~1")
        strings |= {name: value} if isinstance(value, str) else _by_pointer(value, f"{name}/", file)
    return strings


def _compact(node: dict[str, Any]) -> Any:
    """Shrinks each object of `_METADATA` as it is parsed, since there are several for each leaf.

    One that is malformed stays as it is, and so does any that holds it.
    """
    if "key_type" in node and type(key := node.get("key")) in (str, int):
        if node["key_type"] != SEQUENCE_KEY:
            return sys.intern(str(key))
        return int(str(key)) if _INDEX.fullmatch(str(key)) else node
    if "skip_deserialize" in node and type(kind := node.get("value_type")) is str:
        return sys.intern(kind), bool(node["skip_deserialize"])
    keys, value = node.get("key_metadata"), node.get("value_metadata")
    if type(keys) is list and type(value) is tuple and all(type(key) in (str, int) for key in keys):
        return _Entry(tuple(keys), *value)
    return node


def _number(tensor: Tensor) -> Any:
    """A Python number for a 0-d tensor; any other stays as it is."""
    if tensor.shape or tensor.dtype not in dtypes.STANDARD | dtypes.EXTENDED:
        return tensor
    if tensor.dtype in STRUCT_CODES:
        return struct.unpack(STRUCT_CODES[tensor.dtype], tensor.data.read())[0]
    return tensor.numpy().item()
