"""Pairing the tensors of two checkpoints whose names differ, for `ckport map` and for the hints of `like`.

series      folds repeated layers
words       reads names
candidates  finds what the shapes allow, in the `layouts` that make `rules`
values      proves candidates by equal values, also in `variants`
choosing    takes the likeliest
rivals      doubts those that others could replace
doubts      doubts the order of elements, and arithmetic
"""

from .pairing import Pairing, pair, pair_paths

__all__ = ["Pairing", "pair", "pair_paths"]
