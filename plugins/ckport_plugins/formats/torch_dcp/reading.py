"""The state dict that one metadata file describes, or those of all ranks together."""

import math
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

from ckport import (
    Checkpoint,
    Damaged,
    Data,
    Kind,
    Location,
    Metadata,
    Node,
    Path,
    Registry,
    Tensor,
    dtypes,
    note,
)
from ckport.text import some

from ...messages import within
from ..common.pieces import OTHER_SAVES, Gap, Piece, tiled
from ..common.trailing_bytes import note_tail
from ..safetensors import read_safetensors
from ..torch import read_torch
from .metadata import METADATA, Chunk, Chunked, Listing, Place, rank_metadata, read_listing

_SIDE_FILES = ("common.pt", "meta.pt")  # where Megatron and Lightning put what is not sharded
_ALL_RANKS = "Put the files of all ranks together."


def read(directory: Location, registry: Registry) -> Checkpoint:
    listings = _listings(directory)
    files = _DataFiles(directory, registry)
    described: dict[str, list[tuple[Listing, Chunked | Place]]] = {}
    for listing in listings:
        for name, entry in listing.contents.items():
            described.setdefault(name, []).append((listing, entry))
    items = [(found[0][0].paths[name], files.value(name, found)) for name, found in described.items()]
    for position, path in listings[0].empty:
        items.insert(position, (path, Node()))
    files.note_unread([place for listing in listings for place in listing.places])
    tree = Node()
    for path, value in items:
        _put(tree, path, value)
    flat = Checkpoint.from_tree(tree, metadata=Metadata(record=listings[0].record))
    return flat.replace(flat)  # a list with a hole becomes a dict


def own_files(directory: Location) -> list[str]:
    """The metadata and the files that it lists. Of damaged metadata, only itself is sure."""
    names = [METADATA] if (directory / METADATA).exists() else list(rank_metadata(directory).values())
    listed: dict[str, None] = {}
    for name in names:
        with suppress(Damaged):
            listed |= dict.fromkeys(place.file for place in read_listing(directory / name).places)
    return [name for name in (*names, *listed) if (directory / name).is_file()]


def _listings(directory: Location) -> list[Listing]:
    ranks = rank_metadata(directory)
    if not ranks or (directory / METADATA).exists():
        return [read_listing(directory / METADATA)]
    for rank in range(len(ranks) + 1):
        has_saved = rank < len(ranks) or (directory / f"__{rank}_0.distcp").exists()
        if has_saved and rank not in ranks:
            raise Damaged(f"the metadata of rank {rank}, __{rank}.metadata, is missing", remedy=_ALL_RANKS)
    return [read_listing(directory / name) for name in ranks.values()]


class _DataFiles:
    def __init__(self, directory: Location, registry: Registry) -> None:
        self._directory, self._registry = directory, registry
        self._files: dict[str, Location] = {}
        self._safetensors: dict[str, Checkpoint] = {}

    def value(self, name: str, found: list[tuple[Listing, Chunked | Place]]) -> Any:
        """An entry, from each listing that has it. What is no tensor is the first rank's."""
        listing, first = found[0]
        if isinstance(first, Place):
            return read_torch(self._range(first), self._registry, file=self._file(first.file)).to_nodes()
        pieces = []
        for other, entry in found:
            if not isinstance(entry, Chunked) or (entry.dtype, entry.shape) != (first.dtype, first.shape):
                raise Damaged(f"{listing.name} and {other.name} disagree on '{name}'", remedy=OTHER_SAVES)
            pieces += [Piece(c.offsets, self._chunk(name, first.dtype, c), c.place.file) for c in entry.chunks]
        try:
            return tiled(first.dtype, first.shape, pieces)
        except Damaged as error:
            if isinstance(error, Gap) and listing.name != METADATA:
                rank = len(rank_metadata(self._directory))
                cause = f"at '{name}', {error.cause}, so rank {rank} (__{rank}.metadata) is missing"
                raise Damaged(cause, remedy=_ALL_RANKS) from error
            error.within(f"at '{name}'")
            raise

    def note_unread(self, places: list[Place]) -> None:
        ends: dict[str, int] = {}
        for place in places:
            self._range(place)  # a replica's file must be whole too
            ends[place.file] = max(ends.get(place.file, 0), place.start + place.length)
        for name, end in ends.items():
            if name not in self._safetensors and end:
                note_tail(self._file(name).data().slice(end), f"the last chunk in {name}")
        # A rank that has nothing to save leaves an empty file.
        unlisted = (name for name in self._directory.names() if name not in ends)
        unused = [
            name for name in unlisted if name in _SIDE_FILES or (name.endswith(".distcp") and self._file(name).head)
        ]
        if unused:
            note(f"Files that {self._directory / METADATA} does not list were left out: {some(unused, 5)}.", loss=True)

    def _file(self, name: str) -> Location:
        if name not in self._files:
            self._files[name] = self._directory / name
        return self._files[name]

    def _range(self, place: Place) -> Data:
        try:
            return self._file(place.file).data().slice(place.start, place.start + place.length)
        except Damaged as error:
            if self._file(place.file).exists():
                error.within(f"in {place.file}")
            raise

    def _chunk(self, name: str, dtype: str, chunk: Chunk) -> Tensor:
        nbytes, expected = math.prod(chunk.sizes) * dtypes.itemsize(dtype), f"{dtype}{list(chunk.sizes)}"
        if chunk.place.length == nbytes:  # a torch file is longer than its elements
            return _as_expected(self._as_safetensors(chunk.place).tensors.get((name,)), name, expected)
        # Listing needs no more than the metadata, so each chunk's own header waits until it is read.
        find = partial(_in_torch_file, self._range(chunk.place), self._registry, name, expected)
        return Tensor(dtype, chunk.sizes, Data.later(nbytes, find))

    def _as_safetensors(self, place: Place) -> Checkpoint:
        """Every chunk's place is the start of the header, which has the real ones."""
        if place.file not in self._safetensors:
            data = self._file(place.file).data()
            with within(f"in {place.file}"):
                self._safetensors[place.file] = read_safetensors(data.slice(place.start))
        return self._safetensors[place.file]


def _in_torch_file(stored: Data, registry: Registry, name: str, expected: str) -> Data:
    return _as_expected(read_torch(stored, registry).tensors.get(()), name, expected).data


def _as_expected(found: Tensor | None, name: str, expected: str) -> Tensor:
    if found is None or str(found) != expected:
        raise Damaged(f"a chunk of '{name}' is {found or 'missing'}, not {expected}")
    return found


def _put(node: Node, path: Path, value: Any) -> None:
    for key, following in pairwise(path):
        node = node.setdefault(key, Node(Kind("list" if isinstance(following, int) else "dict")))
        if type(node) is not Node:
            break
    if type(node) is not Node or path[-1] in node:
        raise Damaged("its metadata puts two values at one path")
    node[path[-1]] = value
