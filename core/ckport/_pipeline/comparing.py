"""A whole comparison, as the API and the command line run it."""

import dataclasses
from typing import Any

from .._compare.diffing import Tolerance, compare
from .._compare.result import Diff
from .._errors import Error, explaining
from . import live, transforming
from .converting import Reading


def diff(reading: Reading, b: Any, atol: float | None, rtol: float | None) -> Diff:
    """Each side is a place, a `Checkpoint` or a live tree."""
    tolerance = Tolerance.given(atol, rtol)
    with reading.context() as context:
        if live.is_place(reading.src):
            ckpt = dataclasses.replace(reading, transforms=()).open(context)[1]
        elif reading.step is None and reading.format is None:
            ckpt = live.flatten(reading.src, context.registry)
        else:
            raise Error("cannot compare: step= and format= apply to a path, and the first checkpoint is a tree.")
        other = context.open(b) if live.is_place(b) else live.flatten(b, context.registry)
        context.like = other  # for the transforms that follow a template
        ckpt = transforming.apply(ckpt, reading.transforms, ckpt.metadata.source or "the tree", context)
        with explaining("compare", " with ".join(str(each.metadata.source or "a tree") for each in (ckpt, other))):
            found = compare(ckpt, other, tolerance)
            context._check_unchanged()
    return found
