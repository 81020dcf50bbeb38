"""What a `.metadata` pickle says: each entry of the flattened state dict, and where its parts are stored."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckport import Damaged, Error, Location, Path, check_limit

from ..common.pieces import Shape
from ..common.trailing_bytes import note_tail
from ..pickle import Global, Machine, Record, attributes, entries, is_count, plain, sizes_of

METADATA = ".metadata"
#: An attribute of the metadata that torch never looks at: `version`, the structure `record`, and the `empty` dicts,
#: each as its position among the entries and its path. As entries, those would make dcp.load take it for an old save.
OURS, VERSION = "ckport", 1

_RANK_METADATA = re.compile(r"__([0-9]{1,9})\.metadata")


class Place(NamedTuple):
    file: str
    start: int
    length: int


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    place: Place


class Chunked(NamedTuple):
    """A tensor. Its chunks are those that have elements."""

    dtype: str
    shape: Shape
    chunks: list[Chunk]


@dataclass
class Listing:
    """One metadata file."""

    name: str
    contents: dict[str, Chunked | Place]  # what is no tensor is one torch file
    paths: dict[str, Path]
    places: list[Place]
    empty: list[tuple[int, Path]]
    record: str | None


def rank_metadata(directory: Location) -> dict[int, str]:
    matches = filter(None, map(_RANK_METADATA.fullmatch, directory.names()))
    return dict(sorted((int(match[1]), match[0]) for match in matches))


def read_listing(file: Location) -> Listing:
    found = Machine(file.data()).load()
    note_tail(found.tail, f"the pickle in {file.name}")
    places = dict(_place(index, info) for index, info in entries(_field(found.root, "storage_data")).items())
    planned = entries(_fields(found.root).get("planner_data") or {})
    contents: dict[str, Chunked | Place] = {}
    for name, described in entries(_field(found.root, "state_dict_metadata")).items():
        is_tensor = type(described) is Record and described.name.endswith("TensorStorageMetadata")
        contents[name] = _chunked(name, described, places) if is_tensor else _place_of(places, name, None)
    paths = {name: _path(planned.get(name, (name,))) for name in contents}
    return Listing(file.name, contents, paths, list(places.values()), *_ours(_fields(found.root).get(OURS)))


def _fields(record: Any) -> dict[Any, Any]:
    return (attributes(record) if type(record) is Record else None) or {}


def _field(record: Any, name: str) -> Any:
    if (value := _fields(record).get(name)) is None:
        raise Damaged(f"an object in its metadata lacks the field '{name}'")
    return plain(value)


#: By a chunk's name and offsets. What is no tensor has None for offsets.
_Places = dict[tuple[str, Shape | None], Place]


def _place(index: Any, info: Any) -> tuple[tuple[str, Shape | None], Place]:
    if _fields(info).get("transform_descriptors"):
        raise Error("it was saved with a stream transform, such as compression, which ckport does not undo.")
    name, offsets = _field(index, "fqn"), _fields(index).get("offset")
    file, start, length = (_field(info, field) for field in ("relative_path", "offset", "length"))
    if type(name) is not str or type(file) is not str or not is_count(start) or not is_count(length):
        raise Damaged("its metadata gives a malformed place for a chunk")
    return (name, None if offsets is None else sizes_of(offsets)), Place(file, start, length)


def _place_of(places: _Places, name: str, offsets: Shape | None) -> Place:
    if (name, offsets) not in places:
        raise Damaged(f"its metadata does not say which rank's file has a part of '{name}'")
    return places[name, offsets]


def _chunked(name: str, described: Record, places: _Places) -> Chunked:
    dtype, shape = _dtype(_field(described, "properties")), sizes_of(_field(described, "size"))
    if type(listed := _field(described, "chunks")) not in (list, tuple):
        raise Damaged(f"its metadata does not list the chunks of '{name}'")
    chunks = []
    for chunk in listed:
        offsets, sizes = sizes_of(_field(chunk, "offsets")), sizes_of(_field(chunk, "sizes"))
        if not len(offsets) == len(sizes) == len(shape):
            raise Damaged(f"a chunk of '{name}' does not have its {len(shape)} axes")
        if all(sizes):
            chunks.append(Chunk(offsets, sizes, _place_of(places, name, offsets)))
    return Chunked(dtype, shape, chunks)


def _dtype(properties: Any) -> str:
    match _fields(properties).get("dtype") or properties:
        case Global(name) | Record(state=(Global(name), *_)):
            return name.removeprefix("torch.")
    raise Damaged("its metadata lacks the dtype of a tensor")


def _path(keys: Any) -> Path:
    path = tuple(map(plain, keys)) if type(keys) in (tuple, list) else ()
    if not path or not all(type(key) is str or is_count(key) for key in path):
        raise Damaged("its metadata gives a malformed path")
    check_limit("depth", len(path), "levels of nesting")
    return path


def _ours(additions: Any) -> tuple[list[tuple[int, Path]], str | None]:
    match additions:
        case None:
            return [], None
        case {"version": int(version)} if version > VERSION:
            raise Error(f"it has version {version} of ckport's additions", remedy="Upgrade ckport.")
        case {"empty": [*empty], "record": record} if isinstance(record := plain(record), str | None):
            if all(type(each) is tuple and len(each) == 2 and is_count(each[0]) for each in empty):
                return [(position, _path(path)) for position, path in empty], record
    raise Damaged("what ckport has added to its metadata is malformed")
