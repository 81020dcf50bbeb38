"""torch.distributed.checkpoint: a pickle `.metadata`, and one `.distcp` file for each rank.

The metadata puts each chunk of each tensor at a range of one of those files, and each range is a whole torch file.
"""

import math
import re
from functools import partial
from itertools import pairwise
from typing import Any

from ckport import (
    Checkpoint,
    Context,
    Damaged,
    Data,
    Error,
    Format,
    Kind,
    Location,
    Node,
    Path,
    Registry,
    Tensor,
    check_limit,
    dtypes,
    note,
)
from ckport.text import some

from .leftovers import note_tail
from .pickle import Global, Machine, Record, attributes, entries, is_count, plain, sizes_of
from .torch import read_torch

_METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__\d+\.metadata")
_SIDE_FILES = ("common.pt", "meta.pt")  # where Megatron and Lightning put what is not sharded

Offsets = tuple[int, ...]
#: The bytes and the file of each chunk, by its tensor's name and its offsets; of another value, by its name and None.
Ranges = dict[tuple[str, Offsets | None], tuple[Data, Location]]


class TorchDcp(Format):
    """A directory that torch.distributed.checkpoint saved, on any number of ranks, as whole tensors.

    Example: ckport convert checkpoint/ model.safetensors -t 'subtree model'
    """

    def sniff(self, source: Location) -> bool:
        return source.is_dir() and (b"torch.distributed" in (source / _METADATA).head or _has_rank_metadata(source))

    def locate(self, source: Location) -> Location | None:
        if source.exists() and self.sniff(source.parent):
            return source.parent
        if source.name.endswith(".distcp") and source.is_file():
            raise Damaged(
                f"it holds only one rank's chunks. Their names and places are in {_METADATA}, which is missing",
                remedy=f"Put the {_METADATA} of the same save beside it.",
            )
        return None

    def read(self, source: Location, context: Context) -> Checkpoint:
        if _has_rank_metadata(source) and not (source / _METADATA).exists():
            raise Error(
                "each rank saved its own metadata, which ckport does not join",
                remedy="Load it with torch, and save it again with use_collectives=True.",
            )
        found = Machine((source / _METADATA).data()).load()
        note_tail(found.tail, f"the pickle in {_METADATA}")
        metadata = found.root
        ranges = _ranges(source, entries(_field(metadata, "storage_data")))
        paths = entries(_fields(metadata).get("planner_data") or {})
        tree = Node()
        for name, described in entries(_field(metadata, "state_dict_metadata")).items():
            if type(described) is Record and described.name.endswith("TensorStorageMetadata"):
                value = _tensor(name, described, ranges, context.registry)
            else:
                stored, file = _range(ranges, name, None)
                value = read_torch(stored, context.registry, file=file).to_nodes()
            _put(tree, _path(paths.get(name, (name,))), value)
        flat = Checkpoint.from_tree(tree)
        return flat.replace(flat)  # a list with a hole becomes a dict


def _has_rank_metadata(directory: Location) -> bool:
    return any(map(_RANK_METADATA.fullmatch, directory.names()))


def _fields(record: Any) -> dict[Any, Any]:
    return (attributes(record) if type(record) is Record else None) or {}


def _field(record: Any, name: str) -> Any:
    if (value := _fields(record).get(name)) is None:
        raise Damaged(f"an object in its {_METADATA} lacks the field '{name}'")
    return plain(value)


def _ranges(directory: Location, places: dict[Any, Any]) -> Ranges:
    ranges: Ranges = {}
    files: dict[str, Location] = {}
    ends: dict[str, int] = {}
    for index, place in places.items():
        if _fields(place).get("transform_descriptors"):
            raise Error("it was saved with a stream transform, such as compression, which ckport does not undo.")
        name, offsets = _field(index, "fqn"), _fields(index).get("offset")
        file, start, length = (_field(place, field) for field in ("relative_path", "offset", "length"))
        if type(name) is not str or type(file) is not str or not is_count(start) or not is_count(length):
            raise Damaged(f"its {_METADATA} gives a malformed place for a chunk")
        rank = files.setdefault(file, directory / file)
        ends[file] = max(ends.get(file, 0), start + length)
        stored = Data.later(length, partial(_as_torch_file, rank.data().slice(start, start + length), rank))
        ranges[name, None if offsets is None else sizes_of(offsets)] = stored, rank
    for file, end in ends.items():
        note_tail(files[file].data().slice(end), f"the last chunk in {file}")
    _note_unused(directory, [name for name in directory.names() if name not in files])
    return ranges


def _note_unused(directory: Location, names: list[str]) -> None:
    # A rank that has nothing to save leaves an empty file.
    unused = [name for name in names if name in _SIDE_FILES or (name.endswith(".distcp") and (directory / name).head)]
    if unused:
        note(f"Files that {directory / _METADATA} does not list were left out: {some(unused, 5)}.", loss=True)


def _range(ranges: Ranges, name: str, offsets: Offsets | None) -> tuple[Data, Location]:
    if (name, offsets) not in ranges:
        raise Damaged(f"its {_METADATA} does not say which rank's file has a part of '{name}'")
    return ranges[name, offsets]


def _as_torch_file(stored: Data, file: Location) -> Data:
    """`stored`, unless its file is of another kind. Looking waits until a chunk is read, since listing works anyway."""
    if file.head[5:9] == b"\0\0\0{":
        raise Error(
            "its chunks were saved as safetensors, which ckport does not read",
            remedy="Load it with torch, and save it again in the default serialization format.",
        )
    return stored


def _path(keys: Any) -> Path:
    path = tuple(map(plain, keys)) if type(keys) in (tuple, list) else ()
    if not path or not all(type(key) is str or is_count(key) for key in path):
        raise Damaged(f"its {_METADATA} gives a malformed path")
    check_limit("depth", len(path), "levels of nesting")
    return path


def _put(node: Node, path: Path, value: Any) -> None:
    for key, following in pairwise(path):
        node = node.setdefault(key, Node(Kind("list" if isinstance(following, int) else "dict")))
        if type(node) is not Node:
            break
    if type(node) is not Node or path[-1] in node:
        raise Damaged(f"its {_METADATA} puts two values at one path")
    node[path[-1]] = value


def _dtype(properties: Any) -> str:
    match _fields(properties).get("dtype") or properties:
        case Global(name) | Record(state=(Global(name), *_)):
            return name.removeprefix("torch.")
    raise Damaged(f"its {_METADATA} lacks the dtype of a tensor")


def _tensor(name: str, described: Record, ranges: Ranges, registry: Registry) -> Tensor:
    dtype, shape = _dtype(_field(described, "properties")), sizes_of(_field(described, "size"))
    if type(listed := _field(described, "chunks")) not in (list, tuple):
        raise Damaged(f"its {_METADATA} does not list the chunks of '{name}'")
    chunks: dict[Offsets, Tensor] = {}
    for chunk in listed:
        offsets, sizes = sizes_of(_field(chunk, "offsets")), sizes_of(_field(chunk, "sizes"))
        if not len(offsets) == len(sizes) == len(shape):
            raise Damaged(f"a chunk of '{name}' does not have its {len(shape)} axes")
        if nbytes := math.prod(sizes) * dtypes.itemsize(dtype):
            stored, _ = _range(ranges, name, offsets)
            data = Data.later(nbytes, partial(_chunk, stored, registry, name, f"{dtype}{list(sizes)}"))
            chunks[offsets] = Tensor(dtype, sizes, data)
    try:
        return Tensor.from_pieces(dtype, shape, chunks.items())
    except Damaged as error:
        error.within(f"at '{name}'")
        raise


def _chunk(stored: Data, registry: Registry, name: str, expected: str) -> Data:
    found = read_torch(stored, registry).tensors.get(())
    if found is None or str(found) != expected:
        raise Damaged(f"a chunk of '{name}' is {found}, not {expected}")
    return found.data
