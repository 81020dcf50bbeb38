"""The arithmetic of axes: their lengths, the positions of parts, and solving for the one name that is not known."""

import math
from collections.abc import Mapping

from .language.axes import Axis, Factor, Term, names_in
from .language.statements import Rule


def term_length(term: Term, sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[name] for name in term)


def factor_length(factor: Factor, sizes: Mapping[str, int]) -> int:
    return sum(term_length(term, sizes) for term in factor)


def axis_length(axis: Axis, sizes: Mapping[str, int]) -> int:
    return math.prod(factor_length(factor, sizes) for factor in axis)


def offset(factor: Factor, term: Term, sizes: Mapping[str, int]) -> int:
    """Where a part of a sum starts."""
    return factor_length(factor[: factor.index(term)], sizes)


def solved(axis: Axis, length: int, sizes: Mapping[str, int]) -> tuple[str, int] | None:
    """The only name without a size, and the whole number that gives the axis this length, if there are such.

    >>> from .language.axes import parse_axes
    >>> solved(parse_axes("(groups (queries + kv))")[0], 10, {"groups": 2, "kv": 2})
    ('queries', 3)
    """
    unknown = [name for name in names_in([axis]) if name not in sizes]
    if len(unknown) != 1:
        return None
    at_zero, at_one = (axis_length(axis, {**sizes, unknown[0]: size}) for size in (0, 1))
    if at_one == at_zero:
        return None
    size, remainder = divmod(length - at_zero, at_one - at_zero)
    return None if remainder or size < 0 else (unknown[0], size)


def index_of(axis: Axis, positions: Mapping[str, int], rule: Rule, sizes: Mapping[str, int]) -> int:
    """The number in a name, from the position along each of its axes. The slowest needs no size."""
    index = 0
    for factor in axis:
        term = rule.own_term(factor)
        inside = 0
        for name in term:
            inside = inside and inside * sizes[name]
            inside += positions[name]
        index = index and index * factor_length(factor, sizes)
        index += offset(factor, term, sizes) + inside
    return index


def positions_of(axis: Axis, index: int, rule: Rule, sizes: Mapping[str, int]) -> dict[str, int] | None:
    """The inverse of `index_of`. None if the number lies in a part of a sum that is another rule's."""
    positions = {}
    for place, factor in reversed(list(enumerate(axis))):
        index, inside = divmod(index, factor_length(factor, sizes) or 1) if place else (0, index)
        term = rule.own_term(factor)
        inside -= offset(factor, term, sizes)
        if inside < 0 or (term != factor[-1] and inside >= term_length(term, sizes)):
            return None
        for name in reversed(term[1:]):
            inside, positions[name] = divmod(inside, sizes[name] or 1)
        positions[term[0]] = inside
    return positions
