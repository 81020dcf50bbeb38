"""Transforms of several checkpoints. The core opens the others, at `step`."""

from .averaging import average
from .merging import merge
from .stacking import stack

__all__ = ["average", "merge", "stack"]
