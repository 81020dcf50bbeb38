"""What HuggingFaceStorageWriter leaves with save_distributed=True: `shard-0000R-model-0000I-of-0000N.safetensors`.

R counts the ranks from 1, and I the files that the model is to have. An attribute of each file gives the offsets of its
chunks. Nothing gives the whole shapes or the number of ranks.
"""

import re
from typing import Any

from ckport import Checkpoint, Damaged, Location, Metadata, Tensor, argument, note
from ckport.text import some

from ...messages import within
from ..common.json_file import parse_json
from ..common.pieces import Gap, Piece, Shape, tiled
from ..hub.names import weights_among
from ..hub.shards import DCP_OFFSETS
from ..pickle import is_count
from ..ranks.names import incomplete
from ..safetensors import read_safetensors

_SHARD = re.compile(r"shard-(?P<rank>[0-9]{5})-model-(?P<index>[0-9]{5})-of-(?P<count>[0-9]{5})\.safetensors")
_VERSION = "DCP_VERSION"


def is_shard(file: Location) -> bool:
    return _SHARD.fullmatch(file.name) is not None and file.is_file()


def shards_in(directory: Location) -> dict[str, re.Match[str]]:
    return {name: match for name in directory.names() if (match := _SHARD.fullmatch(name))}


def holds_shards(directory: Location) -> bool:
    """Once they have been consolidated into the same directory, it is a model's like any other."""
    return bool(shards_in(directory)) and not weights_among(directory.names())


def read(source: Location, *, partial: bool) -> Checkpoint:
    directory = source if source.is_dir() else source.parent
    shards = shards_in(directory)
    if source.is_file() and (partial or source.name not in shards or len(shards) == 1):
        piece = read_safetensors(source.data())
        return piece.with_metadata(partial="It is one rank's file from torch.distributed.checkpoint.")
    ranks = {int(match["rank"]) for match in shards.values()}
    absent = [f"shard-{rank:05}" for rank in range(1, max(ranks)) if rank not in ranks]
    pieces: dict[str, list[Piece]] = {}
    attributes: dict[str, str] = {}
    for name in shards:
        with within(f"in {name}"):
            shard = read_safetensors((directory / name).data())
            offsets = parse_json(shard.metadata.attributes.get(DCP_OFFSETS, "{}").encode(), f"its {DCP_OFFSETS}")
            for (key,), tensor in shard.tensors.items():
                pieces.setdefault(str(key), []).append(Piece(_offsets_of(offsets, str(key), tensor), tensor, name))
        attributes |= {
            key: text for key, text in shard.metadata.attributes.items() if key not in (DCP_OFFSETS, _VERSION)
        }
    tensors = {(key,): _whole(key, each, absent) for key, each in pieces.items()}
    if (missing := _what_is_missing(shards, ranks, absent)) is not None and not partial:
        anyway = f"If no rank had more to save, name their directory and pass {argument('src_format', 'partial=true')}."
        raise Damaged(missing, remedy=f"Put the files of all ranks together. {anyway}")
    note(f"{directory} does not say how many ranks saved it. Its shapes assume that these {len(ranks)} are all.")
    return Checkpoint(tensors, metadata=Metadata(attributes=attributes))


def _offsets_of(offsets: Any, key: str, tensor: Tensor) -> Shape:
    match offsets.get(key) if isinstance(offsets, dict) else None:
        case {"saved_offsets": [*start]} if len(start) == len(tensor.shape) and all(map(is_count, start)):
            return tuple(start)
    raise Damaged(f"its {DCP_OFFSETS} does not give the offsets of '{key}'")


def _whole(key: str, pieces: list[Piece], absent: list[str]) -> Tensor:
    # An empty chunk may lie at any offset, and says nothing of the shape unless the whole is empty.
    filled = [piece for piece in pieces if piece.tensor.nbytes] or pieces
    ends = [tuple(map(sum, zip(piece.start, piece.tensor.shape, strict=True))) for piece in filled]
    try:
        return tiled(pieces[0].tensor.dtype, tuple(map(max, zip(*ends, strict=False))), pieces)
    except Damaged as error:
        if isinstance(error, Gap):
            files = f"the files of {some(absent, 5)} are" if absent else "a rank's file is"
            raise incomplete(f"at '{key}', {error.cause}, since {files} missing") from error
        error.within(f"at '{key}'")
        raise


def _what_is_missing(shards: dict[str, re.Match[str]], ranks: set[int], absent: list[str]) -> str | None:
    """What the names show. A rank with nothing to save writes no file, so the user may know better."""
    if absent:
        return f"the files of {some(absent, 5)} are missing"
    if len(ranks) == 1:
        return "it has only the first rank's files, so those of shard-00002 are missing"
    indices: dict[int, set[int]] = {rank: set() for rank in ranks}
    for match in shards.values():
        indices[int(match["rank"])].add(int(match["index"]))
    count = max(int(match["count"]) for match in shards.values())
    for rank, held in indices.items():
        if lacking := next((index for index in range(1, count + 1) if index not in held), None):
            return f"shard-{rank:05}-model-{lacking:05}-of-{count:05}.safetensors is missing"
    return None
