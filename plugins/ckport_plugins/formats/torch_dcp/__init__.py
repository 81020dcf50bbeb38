"""torch.distributed.checkpoint: a pickle `.metadata`, and one `.distcp` file for each rank.

The metadata puts each chunk of each tensor at a range of one of those files, and each range is a whole torch file.
There are three variants:

    without collectives   Each rank R has its own `__R.metadata`, with only its chunks.
    as safetensors        A rank's chunks are one safetensors file, at the end of its `.distcp`.
    for Hugging Face      No metadata. Each safetensors file gives the offsets of its own chunks.
"""

import dataclasses

from ckport import Checkpoint, Context, Damaged, Format, Kind, Location

from ..torch import Torch
from . import hugging_face, reading, writing
from .metadata import METADATA, rank_metadata


class TorchDcp(Format):
    """A directory that torch.distributed.checkpoint saved, on any number of ranks, as whole tensors.

    It is written with whole tensors too, which dcp.load reshards for any number of ranks and any sharding.

    Example: ckport convert checkpoint/ model.safetensors -t 'subtree model'
    """

    holds = dataclasses.replace(
        Torch.holds,
        kind=lambda kind: Kind(kind.base if kind.is_sequence else "dict"),
        classes=False,
        int_keys=False,
        bare_root=False,
        ties=False,
    )

    def sniff(self, source: Location) -> bool:
        if not source.is_dir():
            return hugging_face.is_shard(source)
        return _has_metadata(source) or hugging_face.holds_shards(source)

    def locate(self, source: Location) -> Location | None:
        if hugging_face.is_shard(source):
            return source  # so that it can still be opened alone
        if source.name.endswith((".distcp", METADATA)) and source.exists() and _has_metadata(source.parent):
            return source.parent
        if source.name.endswith(".distcp") and source.is_file():
            raise Damaged(
                f"it holds only one rank's chunks. Their names and places are in {METADATA}, which is missing",
                remedy=f"Put the {METADATA} of the same save beside it.",
            )
        return None

    def files(self, source: Location) -> list[Location]:
        if not source.is_dir():
            return [source]
        if not _has_metadata(source):
            return [source / name for name in hugging_face.shards_in(source)]
        return [source / name for name in reading.own_files(source)]

    def read(self, source: Location, context: Context, *, partial: bool = False) -> Checkpoint:
        if source.is_file() or (not _has_metadata(source) and hugging_face.holds_shards(source)):
            return hugging_face.read(source, partial=partial)
        return reading.read(source, context.registry)

    def prepare(self, ckpt: Checkpoint, target: Location) -> Checkpoint:
        return writing.with_dict_as_root(ckpt)

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        writing.write(ckpt, target)


def _has_metadata(directory: Location) -> bool:
    return b"torch.distributed" in (directory / METADATA).head or bool(rank_metadata(directory))
