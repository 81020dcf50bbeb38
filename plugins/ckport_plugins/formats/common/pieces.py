"""Tensors from pieces that several files hold. An error names the files at fault."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations, islice
from typing import NamedTuple

from ckport import Damaged, Tensor

Shape = tuple[int, ...]

OTHER_SAVES = "The files may be of different saves. Keep only those of one."
_MOST_PAIRS = 1 << 20  # to look through for the two pieces that overlap


class Piece(NamedTuple):
    start: Shape
    tensor: Tensor
    file: str


@dataclass(frozen=True)
class Share:
    """What one rank holds of a distributed tensor."""

    shape: Shape  # of the whole
    dtype: str | None  # None if the rank has no piece to tell by
    pieces: list[Piece]
    ranks: int  # how many ranks the tensor is spread over


def tiled(dtype: str, shape: Shape, pieces: Iterable[Piece]) -> Tensor:
    """Pieces with the same place and shape are replicas, and the first serves. The rest must tile the shape."""
    distinct: dict[tuple[Shape, str], Piece] = {}
    for piece in pieces:
        if piece.tensor.dtype != dtype or not len(piece.start) == len(piece.tensor.shape) == len(shape):
            raise Damaged(f"{piece.file} has {piece.tensor}, which is not a shard of {dtype}{list(shape)}")
        if all(piece.tensor.shape):
            distinct.setdefault((piece.start, str(piece.tensor)), piece)
    try:
        return Tensor.from_pieces(dtype, shape, [(piece.start, piece.tensor) for piece in distinct.values()])
    except Damaged as error:
        for one, other in islice(combinations(distinct.values(), 2), _MOST_PAIRS):
            if _overlap(one, other):
                raise Damaged(
                    f"the piece at {list(one.start)} in {one.file} "
                    f"overlaps that at {list(other.start)} in {other.file}",
                    remedy=OTHER_SAVES,
                ) from error
        raise Gap(error.cause) from error


class Gap(Damaged):
    """The pieces do not make up the shape. Whoever knows the files can say which are missing."""


def _overlap(one: Piece, other: Piece) -> bool:
    axes = zip(one.start, one.tensor.shape, other.start, other.tensor.shape, strict=True)
    return all(start < its_start + its_size and its_start < start + size for start, size, its_start, its_size in axes)
