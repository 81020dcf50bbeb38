"""Orders of elements that no shape shows: RoPE's pairs, the order of fused parts, and parts fused head by head."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

from .candidates import Match
from .rules import Factor, Option, Rule, View


def swapped(rule: Rule, factor: Factor, parts: tuple[Factor, Factor, Factor, Factor]) -> Rule:
    """With a factor as four, of which the two in the middle change places from the source to the target."""
    outer, first, second, inner = parts
    source, target = (
        tuple(each for each in order if each.size > 1) for order in (parts, (outer, second, first, inner))
    )
    return rule.substitute(factor, source, target)


def rotary(rule: Rule, factor: Factor, head_dim: int) -> list[Rule]:
    """RoPE rotates pairs of a head's features. Some models pair neighbours, and others the head's two halves."""
    heads, two, half = Factor(factor.size // head_dim, "heads"), Factor(2, "2"), Factor(head_dim // 2, "half")
    return [swapped(rule, factor, (heads, *order, Factor(1))) for order in ((two, half), (half, two))]


def reordered(match: Match) -> Iterator[Option]:
    """A fusion's options, with the parts in every other order."""
    for parts in list(permutations(match.parts))[1:]:
        yield from (Match(parts, match.targets) if match.sources[1:] else Match(match.sources, parts)).options


def by_groups(option: Option, groups: int) -> list[Option]:
    """A fusion that has the first group of heads of each part, then the second of each, and so on; if there is one."""
    rules = []
    for rule in option:
        axis = rule.stretch
        if not axis.factors or any(size % groups for size in (axis.factors[0].size, axis.before, axis.after)):
            return []
        old = axis.factors[0]
        group, rest = Factor(groups, "groups"), Factor(old.size // groups)
        rule = rule.substitute(old, (group, rest), (group, rest))
        rules.append(replace(rule, source=_grouped(rule.source), target=_grouped(rule.target)))
    return [tuple(rules)]


def every_variant(match: Match) -> Iterator[Option]:
    """All that equal values are asked about."""
    if match.is_fusion:
        options = [*match.options, *reordered(match)]
        yield from options[len(match.options) :]
        for option in options:
            rows = math.gcd(*(rule.stretch.length for rule in option))
            yield from (each for groups in _divisors(rows)[1:] for each in by_groups(option, groups))
        return
    yield from ((each,) for (rule,) in match.options for each in shuffled(rule))


def shuffled(rule: Rule) -> Iterator[Rule]:
    """The rule, with the elements along one axis in each other order that is in use."""
    for factor in rule.features:
        yield from (swapped(rule, factor, parts) for parts in _swaps(factor.size))
    yield from merged_otherwise(rule)


def merged_otherwise(rule: Rule) -> Iterator[Rule]:
    """Where one side has several axes as one, the other orders that they may have in it."""
    for is_source, view in ((True, rule.source), (False, rule.target)):
        for at, axis in enumerate(view.axes):
            for factors in list(permutations(axis.factors))[1:]:
                changed = View(view.series, (*view.axes[:at], replace(axis, factors=factors), *view.axes[at + 1 :]))
                yield replace(rule, source=changed) if is_source else replace(rule, target=changed)


def _swaps(size: int) -> Iterator[tuple[Factor, Factor, Factor, Factor]]:
    one = Factor(1)
    for rest in _divisors(size)[1:-1]:
        yield one, Factor(rest), Factor(size // rest), one  # channels and positions
        for count in (count for count in (2, 3) if rest % count == 0 and rest > count):
            few, many, other = Factor(count, "part"), Factor(rest // count, "heads"), Factor(size // rest, "head_dim")
            yield from ((one, few, many, other), (one, many, few, other))  # fused parts, and heads
            if count == 2:
                heads, two, half = Factor(size // rest, "heads"), Factor(2, "2"), Factor(rest // 2, "half")
                yield from ((heads, two, half, one), (heads, half, two, one))


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def _grouped(view: View) -> View:
    """With the stretch inside its first factor."""
    axes = list(view.axes)
    for at, axis in enumerate(axes):
        if axis.is_stretch:
            group, *rest = axis.factors
            before, after = axis.before // group.size, axis.after // group.size
            axes[at] = replace(axis, outer=(group,), factors=tuple(rest), before=before, after=after)
    return View(view.series, tuple(axes))
