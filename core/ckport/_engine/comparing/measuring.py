"""Reading tensors in order to measure them."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from ..._io.scheduler import Scheduler
from ..._ir.tensor import Tensor, blaming
from ..progress import Progress, show_no_progress

T = TypeVar("T")


def is_number(dtype: str) -> bool:
    return dtype.startswith(("bool", "int", "uint", "float", "bfloat", "complex"))


def sha256(tensor: Tensor) -> str:
    import hashlib

    digest = hashlib.sha256()
    for chunk in tensor.data.chunks():
        digest.update(chunk)
    return digest.hexdigest()


def measure(
    tensors: Iterable[Tensor],
    function: Callable[[Tensor], T],
    scheduler: Scheduler,
    progress: Progress = show_no_progress,
) -> dict[Tensor, T]:
    """`function` of each tensor. A tie is read once."""
    results: dict[Tensor, T] = {}

    def run(tensor: Tensor) -> None:
        with blaming(tensor):
            results[tensor] = function(Tensor(tensor.dtype, tensor.shape, scheduler.data(tensor)))
        advance(tensor.nbytes)

    scheduler.add(distinct := dict.fromkeys(tensors))
    advance = progress("Reading", sum(tensor.nbytes for tensor in distinct))
    for tensor in distinct:
        scheduler.run([tensor], run, tensor)
    scheduler.wait()
    return results
