"""`stack`: an ensemble from checkpoints of one model."""

from __future__ import annotations

from ckport import Checkpoint, Error, Path, Transform

from ..common import stacked
from .pairing import across


def stack(*others: Checkpoint, at: Path = (), step: str | None = None) -> Transform:
    """Stack each tensor with those of the OTHERS, along a new first axis. `index` takes a member out again.

    Plain values and sidecar files come from the source. at= limits it to one subtree; step= is the others' step.

    Example: -t 'stack member_b member_c'
    """
    if not others:
        raise Error("it needs the other checkpoints, as in 'stack member_b member_c'.")
    return across(others, at, stacked, fits=lambda ours, theirs: str(ours) == str(theirs))
