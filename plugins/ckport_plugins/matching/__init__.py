"""Pairing the tensors of two checkpoints whose names differ, for `ckport map` and for the hints of `like`.

series      folds repeated layers
words       reads names
candidates  finds what the shapes allow, in the `layouts` that make `rules`
values      proves candidates by equal values, also in `variants`
choosing    takes the likeliest
rivals      doubts those that others could replace
doubts      doubts the order of elements, and arithmetic, from what `model` infers
"""

from .candidates import Match, Names
from .layouts import plain_options
from .pairing import Pairing, pair, pair_paths
from .rules import Axis, Factor, Option, Rule, View
from .series import Series, name_of

__all__ = [
    "Axis",
    "Factor",
    "Match",
    "Names",
    "Option",
    "Pairing",
    "Rule",
    "Series",
    "View",
    "name_of",
    "pair",
    "pair_paths",
    "plain_options",
]
