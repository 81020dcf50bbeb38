"""A whole comparison, as the API and the command line run it."""

from typing import Any

from ..._io.scheduler import Scheduler
from ..._ir.checkpoint import naming_tensors
from ..._ir.errors import explaining
from .. import live, transforming
from ..context import open_input
from ..progress import Progress
from ..request import Request
from .diffing import Tolerance, compare
from .result import Diff


def diff(request: Request, b: Any, atol: float | None, rtol: float | None, progress: Progress) -> Diff:
    """Each side is a place, a `Checkpoint` or a live tree."""
    tolerance = Tolerance.given(atol, rtol)
    with request.start().running() as operation:
        ckpt = request.read(operation)
        other = open_input(operation, b) if live.is_place(b) else live.flatten(b, operation.registry)
        operation.like = other  # for the transforms that follow a template
        ckpt = transforming.apply(ckpt, request.transforms, ckpt.metadata.source or "the tree", operation)
        with explaining("compare", " with ".join(str(each.metadata.source or "a tree") for each in (ckpt, other))):
            with naming_tensors(ckpt), naming_tensors(other), Scheduler(memory=operation.memory) as scheduler:
                found = compare(ckpt, other, tolerance, scheduler, progress)
            operation.check_unchanged()
    return found
