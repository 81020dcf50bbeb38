"""FSDP 1's ShardedTensor. Its state starts with the local shards and their offsets, and then describes the whole."""

from ckport import Damaged, Error, Node, Opaque, Tensor

from ..common.pieces import Piece, Share
from .trees import children, class_of, counts_of, field


def share_of_sharded_tensor(sharded: Node, file: str) -> Share:
    whole = field(sharded, "state", 1)
    pieces = []
    for shard in children(field(sharded, "state", 0)).values():
        local = field(shard, "tensor")
        if type(local) is not Tensor:
            raise Error(
                f"its shard is a {class_of(local) or type(local).__name__}, so ckport cannot join it",
                remedy="Save it with torch.distributed.checkpoint.",
            )
        sizes = counts_of(field(shard, "metadata", "shard_sizes"), "the size of a shard")
        if local.shape != sizes and (all(sizes) or local.nbytes):
            raise Damaged(f"its shard is {local}, where its metadata gives the shape {list(sizes)}")
        if local.shape == sizes:
            pieces.append(Piece(counts_of(field(shard, "metadata", "shard_offsets"), "a shard's offset"), local, file))
    stated = field(whole, "tensor_properties", "state", 0)
    dtype = stated.label.removeprefix("torch.") if type(stated) is Opaque else None
    shards = len(children(field(whole, "shards_metadata")))
    shape = counts_of(field(whole, "size"), "its shape")
    return Share(shape, pieces[0].tensor.dtype if pieces else dtype, pieces, shards)
