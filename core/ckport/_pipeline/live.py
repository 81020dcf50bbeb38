"""Between checkpoints and live trees of arrays."""

import os
from typing import Any

from .._ir.checkpoint import Checkpoint, naming_tensors
from .._ir.data import Access, pieces
from .._ir.tensor import Tensor
from .._plugins.registry import Registry
from .._storage.location import Location
from .._storage.output import SMALL
from .._workers import Workers


def is_place(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Location)


def flatten(tree: Any, registry: Registry) -> Checkpoint:
    return tree if isinstance(tree, Checkpoint) else Checkpoint.from_tree(tree)


def arrays(ckpt: Checkpoint) -> dict[Tensor, Any]:
    """Every tensor as a NumPy array, read on all cores. A tie is read once."""
    found = {}
    with naming_tensors(ckpt), Workers() as workers:
        for tensor in dict.fromkeys(ckpt.tensors.values()):
            found[tensor], fill = tensor._allocate()
            if tensor.nbytes < SMALL or tensor.data._access() is Access.WHOLE:
                fill(0, tensor.nbytes)
            else:
                for start, stop in pieces(tensor.data, 0, tensor.nbytes):
                    workers.submit(fill, start, stop)
    return found


def materialise(ckpt: Checkpoint, into: str | None, like: Any, registry: Registry) -> Any:
    return ckpt.to_tree(arrays(ckpt).__getitem__)
