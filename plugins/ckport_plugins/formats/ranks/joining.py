"""One tree from the trees of all ranks, in which each distributed tensor is whole."""

from typing import Any

from ckport import Checkpoint, Damaged, Node, Path, Registry, Tensor, note, quote_path

from ...messages import listed, within
from ..common.nesting import tree_of
from ..common.pieces import OTHER_SAVES, Gap, Share, tiled
from .dtensor import share_of_dtensor
from .names import Rank, RankSet, incomplete
from .sharded_tensor import share_of_sharded_tensor
from .trees import class_of, read_rank

_SHARES = {"DTensor": share_of_dtensor, "ShardedTensor": share_of_sharded_tensor}


class Ranks:
    """The trees of a set's files. Each is reduced as it is read, since it describes the whole mesh for every tensor."""

    def __init__(self, files: RankSet, registry: Registry) -> None:
        self._set = files
        self.are_distributed = False  # whether any tensor says how it was cut
        self.partial: str | None = None  # what is missing, other than the pieces of a tensor
        self.trees: dict[Rank, Any] = {}
        for rank, file in files.files.items():
            ckpt = read_rank(file, registry)
            self.trees[rank] = self._with_shares(ckpt.to_nodes(), (), files.names[rank])
            if ckpt.metadata.partial and not self.are_distributed:
                self.partial = f"{file} is not whole. {ckpt.metadata.partial}"
        self._whole: dict[object, Tensor] = {}
        self._replicas: list[Path] = []
        self._unequal: list[Path] = []

    def _with_shares(self, value: Any, path: Path, file: str) -> Any:
        if type(value) is not Node:
            return value
        if value.kind.name.startswith("torch.") and class_of(value) in _SHARES:
            self.are_distributed = True
            with within(f"at {quote_path(path)} in {file}"):
                return _SHARES[class_of(value)](value, file)
        return Node(value.kind, {key: self._with_shares(child, (*path, key), file) for key, child in value.items()})

    def joined(self) -> Checkpoint:
        ckpt = Checkpoint.from_tree(self._join(self.trees, ()))
        if self._replicas:
            names = listed(self._replicas)
            note(
                "Tensors that are not distributed were assumed to be replicated, "
                f"and read from the first rank: {names}."
            )
        if self._unequal:
            names = listed(self._unequal)
            note(f"Values that differ between ranks, but are not distributed, have a key for each rank: {names}.")
        return ckpt

    def _join(self, values: dict[Rank, Any], path: Path) -> Any:
        """`values` has the ranks that have this path. The stages of a pipeline each have their own."""
        first = next(iter(values.values()))
        if any(type(value) is Share for value in values.values()):
            return self._tensor(values, path)
        if all(type(value) is Node for value in values.values()):
            children: dict[Any, dict[Rank, Any]] = {}
            for rank, node in values.items():
                for key, child in node.items():
                    children.setdefault(key, {})[rank] = child
            is_ragged = first.kind.is_sequence and any(len(node) != len(first) for node in values.values())
            if not is_ragged and first.kind.fits(list(children)):
                return Node(first.kind, {key: self._join(each, (*path, key)) for key, each in children.items()})
        elif all(_looks_equal(value, first) for value in values.values()):
            if type(first) is Tensor and len(values) > 1:
                self._replicas.append(path)
            return first
        self._unequal.append(path)
        return tree_of((rank, self._join({rank: value}, path)) for rank, value in values.items())

    def _tensor(self, shares: dict[Rank, Any], path: Path) -> Tensor:
        holder, first = next((rank, share) for rank, share in shares.items() if type(share) is Share)
        for rank, share in shares.items():
            if type(share) is not Share or (share.shape, share.ranks) != (first.shape, first.ranks):
                raise Damaged(
                    f"{self._set.names[holder]} and {self._set.names[rank]} disagree on {quote_path(path)}: "
                    f"it is {_described(first)} in one, and {_described(share)} in the other",
                    remedy=OTHER_SAVES,
                )
        pieces = [piece for share in shares.values() for piece in share.pieces]
        dtype = pieces[0].tensor.dtype if pieces else first.dtype
        # Tied weights are the same local tensors at the same places.
        identity = (first.shape, *pieces) if pieces else path
        if identity not in self._whole:
            try:
                if dtype is None:
                    raise Damaged("it has no dtype")
                self._whole[identity] = tiled(dtype, first.shape, pieces)
            except Gap as gap:
                raise self._explained(gap, shares, first.ranks).within(f"at {quote_path(path)}") from gap
            except Damaged as error:
                error.within(f"at {quote_path(path)}")
                raise
        if len(self._set.names) < first.ranks and (missing := self._set.missing(first.ranks)) is not None:
            self.partial = f"Its tensors are whole, but they were saved by {first.ranks} ranks, and {missing}."
        return self._whole[identity]

    def _explained(self, gap: Gap, shares: dict[Rank, Share], ranks: int) -> Damaged:
        """A gap comes from a file that is not there, or from one that repeats another."""
        names = self._set.names
        if len(names) < ranks and (missing := self._set.missing(ranks)) is not None:
            return incomplete(f"{gap.cause}, since {missing}")
        holders: dict[object, Rank] = {}
        for rank, share in shares.items():
            if share.pieces and (other := holders.setdefault(share.pieces[0].start, rank)) != rank:
                return incomplete(f"{gap.cause}, and {names[rank]} has the same shard as {names[other]}")
        return incomplete(f"{gap.cause}: it is spread over {ranks} ranks, and {len(shares)} of the files have it")


def _looks_equal(one: Any, other: Any) -> bool:
    """Without reading a tensor. Each NaN is unequal to itself."""
    if type(one) is not type(other):
        return False
    return repr(one) == repr(other) if type(one) in (Tensor, float) else bool(one == other)


def _described(value: Any) -> str:
    return f"{list(value.shape)} over {value.ranks} ranks" if type(value) is Share else "not distributed"
