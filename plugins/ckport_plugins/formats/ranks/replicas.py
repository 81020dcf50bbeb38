"""Whether the ordinary tensors in the ranks' files are copies of each other, as data parallelism leaves them.

Opening reads no weights, so only the start of each tensor is compared, and only in a few ranks. That tells a copy from
another slice or another expert.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ckport import Node, Path, Tensor, argument, note

from ...messages import listed

_COMPARED_BYTES = 4096


def note_unequal(trees: Sequence[Any]) -> None:
    """For the ranks' trees of a checkpoint whose ordinary tensors have been read from the first rank."""
    first, *others = _sample(trees)
    unequal = [
        path
        for path, tensor in first.items()
        if any(_is_like(other.get(path), tensor) and _start(other[path]) != _start(tensor) for other in others)
    ]
    if unequal:
        note(
            f"The ranks have different values for {listed(unequal)}, and only the first rank's were read. "
            f"{argument('src_format', 'partial=true')} opens another rank's file alone.",
            loss=True,
        )


def are_copies(trees: Sequence[Any]) -> bool:
    """Whether each rank has the whole model. Vectors may differ, as a norm's statistics and a generator's state do."""
    ranks = _sample(trees)
    first, *others = ({path: each for path, each in rank.items() if len(each.shape) > 1} for rank in ranks)
    if 2 * _size(first) <= _size(ranks[0]):  # its weights may be flat shards
        return False
    return all(
        other.keys() == first.keys()
        and all(_is_like(other[path], each) and _start(other[path]) == _start(each) for path, each in first.items())
        for other in others
    )


def _sample(trees: Sequence[Any]) -> list[dict[Path, Tensor]]:
    """The tensors of the first, the second and the last rank, which between them cross every axis of a mesh."""
    sampled = trees if len(trees) <= 3 else [trees[0], trees[1], trees[-1]]
    return [dict(_tensors(tree, ())) for tree in sampled]


def _tensors(value: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if type(value) is Tensor:
        yield path, value
    elif type(value) is Node:
        for key, child in value.items():
            yield from _tensors(child, (*path, key))


def _size(tensors: dict[Path, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _is_like(one: Tensor | None, other: Tensor) -> bool:
    return one is not None and (one.dtype, one.shape) == (other.dtype, other.shape)


def _start(tensor: Tensor) -> bytes:
    return tensor.data.read(0, min(tensor.nbytes, _COMPARED_BYTES))
