"""Reading tensors in order to measure them."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from .._ir.data import Access
from .._ir.tensor import Tensor, blaming
from .._storage.output import SMALL
from .._workers import Workers

T = TypeVar("T")


def is_number(dtype: str) -> bool:
    return dtype.startswith(("bool", "int", "uint", "float", "bfloat", "complex"))


def chunks_of(tensor: Tensor, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """A range of a tensor's bytes. An error remembers the tensor, so that it can be named."""
    with blaming(tensor):
        yield from tensor.data.chunks(start, stop)


def sha256(tensor: Tensor) -> str:
    import hashlib

    digest = hashlib.sha256()
    for chunk in tensor.data.chunks():
        digest.update(chunk)
    return digest.hexdigest()


def measure(tensors: Iterable[Tensor], function: Callable[[Tensor], T]) -> dict[Tensor, T]:
    """`function` of each tensor, on all cores. A tie is read once."""
    results: dict[Tensor, T] = {}

    def run(tensor: Tensor) -> None:
        with blaming(tensor):
            results[tensor] = function(tensor)

    with Workers() as workers:
        for tensor in dict.fromkeys(tensors):
            if tensor.nbytes < SMALL or tensor.data._access() is Access.WHOLE:
                run(tensor)
            else:
                workers.submit(run, tensor)
    return results
