"""torch.distributed.checkpoint: a pickle `.metadata`, and one `.distcp` file for each rank.

The metadata puts each chunk of each tensor at a range of one of those files, and each range is a whole torch file.
"""

import math
from functools import partial
from itertools import groupby, pairwise
from typing import Any

from ckport import Checkpoint, Context, Damaged, Data, Error, Kind, Location, Node, Path, Registry, Tensor, dtypes

from .pickle import Machine, attributes, entries, plain
from .torch import read_torch

_METADATA = ".metadata"
Chunk = tuple[tuple[int, ...], Tensor]  # with its offset along each axis


class TorchDcp:
    """A directory that torch.distributed.checkpoint saved, on any number of ranks, as whole tensors.

    Example: ckport convert checkpoint/ model.safetensors -t 'subtree model'
    """

    def sniff(self, source: Location) -> bool:
        return source.is_dir() and b"torch.distributed" in (source / _METADATA).head

    def locate(self, source: Location) -> Location | None:
        return source.parent if source.exists() and self.sniff(source.parent) else None

    def read(self, source: Location, context: Context) -> Checkpoint:
        metadata = _fields(Machine((source / _METADATA).data()).load())
        ranges: dict[tuple[str, Any], Data] = {}
        for index, place in entries(metadata["storage_data"]).items():
            index, place = _fields(index), _fields(place)
            if place.get("transform_descriptors"):
                raise Error("it was saved with a stream transform, such as compression, which ckport does not undo.")
            file = (source / plain(place["relative_path"])).data()
            offset = None if index.get("offset") is None else _size(index["offset"])
            ranges[plain(index["fqn"]), offset] = file.slice(place["offset"], place["offset"] + place["length"])
        paths = entries(metadata.get("planner_data") or {})
        tree = Node()
        for name, described in entries(metadata["state_dict_metadata"]).items():
            if described.name.endswith("TensorStorageMetadata"):
                value = _tensor(name, _fields(described), ranges, context.registry)
            else:
                value = read_torch(ranges[name, None], context.registry).to_nodes()
            _put(tree, tuple(map(plain, paths.get(name, (name,)))), value)
        flat = Checkpoint.from_tree(tree)
        return flat.replace(flat)  # a list with a hole becomes a dict


def _fields(record: Any) -> dict[Any, Any]:
    return attributes(record) or {}


def _size(record: Any) -> tuple[int, ...]:
    return tuple(map(int, record.args[0]))


def _put(node: Node, path: Path, value: Any) -> None:
    for key, following in pairwise(path):
        node = node.setdefault(key, Node(Kind("list" if isinstance(following, int) else "dict")))
    node[path[-1]] = value


def _tensor(name: str, described: dict[Any, Any], ranges: dict[tuple[str, Any], Data], registry: Registry) -> Tensor:
    properties = described["properties"]
    dtype = (_fields(properties).get("dtype") or properties.state[0]).name.removeprefix("torch.")
    shape, chunks = _size(described["size"]), list[Chunk]()

    def load(place: Data, expected: str) -> Data:
        found = read_torch(place, registry).tensors.get(())
        if found is None or str(found) != expected:
            raise Damaged(f"a chunk of '{name}' is {found}, not {expected}")
        return found.data

    for chunk in map(_fields, described["chunks"]):
        offsets, sizes = _size(chunk["offsets"]), _size(chunk["sizes"])
        if nbytes := math.prod(sizes) * dtypes.itemsize(dtype):
            data = Data.later(nbytes, partial(load, ranges[name, offsets], f"{dtype}{list(sizes)}"))
            chunks.append((offsets, Tensor(dtype, sizes, data)))
    whole = _assemble(list(dict(chunks).items()), 0) if chunks else Tensor(dtype, shape, Data.of(b""))
    if whole.shape != shape:
        raise Damaged(f"the chunks of '{name}' make {whole}, not the shape {list(shape)}")
    return whole


def _assemble(chunks: list[Chunk], axis: int) -> Tensor:
    if axis == len(chunks[0][0]):
        return chunks[0][1]
    bands, end = [], 0
    for start, band in groupby(sorted(chunks, key=lambda chunk: chunk[0][axis]), lambda chunk: chunk[0][axis]):
        if start != end:
            raise Damaged("the chunks of a tensor overlap or leave a gap")
        bands.append(_assemble(list(band), axis + 1))
        end += bands[-1].shape[axis]
    return Tensor.concat(bands, axis)
