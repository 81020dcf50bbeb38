"""Holding a checkpoint against the model that will load it."""

import os
from typing import Any

from .._errors import Error, some
from .._ir.checkpoint import Checkpoint
from .._ir.paths import path_text
from .._storage.location import Location
from . import live
from .context import Context


def template(reference: Any, context: Context) -> Checkpoint | None:
    """The template that `like=` names: a path, a checkpoint or a live tree."""
    if reference is None:
        return None
    if isinstance(reference, str | os.PathLike | Location):
        return context.open(reference)
    return live.flatten(reference, context.registry)


def check(ckpt: Checkpoint, wanted: Checkpoint) -> None:
    ours, theirs = (
        {(path_text(path), str(tensor)) for path, tensor in each.tensors.items()} for each in (ckpt, wanted)
    )
    if ours != theirs:
        raise Error(f"it does not fit the template: {some(sorted(ours ^ theirs))}.")
