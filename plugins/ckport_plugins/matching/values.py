"""Proving matches by their values, where the two checkpoints hold the same model.

A rule is tried on a sample of its elements, from every layer. Each round reads a tensor once at most, and two
checkpoints that start with other values everywhere are read no further than that.
"""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from ckport import Tensor, dtypes

from .candidates import Match
from .rules import Option, Rule
from .variants import every_variant, shuffled

Element = tuple[Tensor, int]

_SAMPLE = 48  # elements of a rule
_INITIAL = {0, 1, -1}  # what untrained biases and norms hold, and so proves nothing
#: How many matches are tried without an equal first value to recommend them: as they are, and in every variant.
_TRIED, _VARIED = 2000, 64


def prove(matches: Sequence[Match]) -> None:
    """Mark the matches whose values are equal, or differ by a constant, and leave them the options that show it."""
    matches = [each for each in matches if all(s.size and _is_real(s.tensors[0].dtype) for s in each.series)]
    first = _read((series.tensors[0], 0) for match in matches for series in match.series)
    for match in matches:
        pairs = [((a.tensors[0], 0), (b.tensors[0], 0)) for a in match.sources for b in match.targets]
        match.starts_alike = any(
            first[a] not in _INITIAL and _are_equal([first[a]], [first[b]], a[0].dtype, b[0].dtype) for a, b in pairs
        )
    _try({match: match.options for match in matches if match.starts_alike})
    _try({match: every_variant(match) for match in _open(matches)[: _VARIED * 100] if match.starts_alike})
    if any(match.is_proven for match in matches):
        _try({match: match.options for match in _open(matches)[:_TRIED]})
        _try({match: every_variant(match) for match in _open(matches)[:_VARIED] if not match.starts_alike})


def _is_real(dtype: str) -> bool:
    return dtypes.is_float(dtype) or dtype.startswith(("int", "uint"))


def _open(matches: Sequence[Match]) -> list[Match]:
    settled = {series for match in matches if match.is_proven for series in match.series}
    return [match for match in matches if settled.isdisjoint(match.series)]


def _try(trials: Mapping[Match, Iterable[Option]]) -> None:
    options = {match: list(each) for match, each in trials.items()}
    fits = _fits(rule for each in options.values() for option in each for rule in option)
    # Where some parts of a fused tensor fit, the others are probably in their places too, but shuffled.
    hopeful = (option for each in options.values() for option in each if any(rule in fits for rule in option))
    variants = {rule: list(shuffled(rule)) for option in hopeful for rule in option if rule not in fits}
    found = _fits(variant for each in variants.values() for variant in each)
    fits |= {rule: found[variant] for rule, each in variants.items() for variant in each[::-1] if variant in found}
    for match, each in options.items():
        # If several hold, it is all one for these values which is taken, and the first is the simplest.
        if proven := next((option for option in each if all(rule in fits for rule in option)), None):
            match.is_proven, match.options = True, [tuple(fits[rule] for rule in proven)]


def _fits(rules: Iterable[Rule]) -> dict[Rule, Rule]:
    """The rules that hold, each with its arithmetic."""
    samples = {rule: _sample(rule) for rule in rules}
    values = _read(element for sample in samples.values() for pair in sample for element in pair)
    return {rule: fit for rule, sample in samples.items() if (fit := _fitted(rule, sample, values))}


def _sample(rule: Rule) -> list[tuple[Element, Element]]:
    chance = random.Random(0)
    layers = rule.indices
    count = max([_SAMPLE, *(factor.size for factor in layers)])
    columns = {
        factor: [chance.randrange(factor.size) for _ in range(count)] for factor in (*layers, *rule.source.factors)
    }
    columns |= {factor: list(islice(cycle(range(factor.size)), count)) for factor in layers[:1]}
    points = [{factor: column[at] for factor, column in columns.items()} for at in range(count)]
    return [(rule.source.element(point), rule.target.element(point)) for point in points]


def _read(elements: Iterable[Element]) -> dict[Element, float]:
    wanted: dict[Tensor, set[int]] = {}
    for tensor, offset in elements:
        wanted.setdefault(tensor, set()).add(offset)
    values = {}
    for tensor, offsets in wanted.items():
        pending, start = sorted(offsets, reverse=True), 0
        flat = tensor.reshape([math.prod(tensor.shape)]).slice(0, 0, pending[0] + 1)
        for block in flat.blocks():
            while pending and pending[-1] < start + len(block):
                offset = pending.pop()
                values[tensor, offset] = float(block[offset - start])
            start += len(block)
    return values


def _fitted(rule: Rule, sample: list[tuple[Element, Element]], values: Mapping[Element, float]) -> Rule | None:
    """The rule, with the arithmetic that makes it true of the sample, if any does."""
    import numpy as np

    ours, theirs = (np.array([values[pair[side]] for pair in sample]) for side in (0, 1))
    kinds = [view.series.tensors[0].dtype for view in rule.views]
    if len(distinct := set(ours)) < min(3, rule.source.series.size) or distinct <= _INITIAL:
        return None
    if _are_equal(ours, theirs, *kinds):
        return rule
    if len(distinct) < 6 or not np.isfinite([ours, theirs]).all() or not all(map(dtypes.is_float, kinds)):
        return None
    rounding = 2 * max(map(_epsilon, kinds))
    times = float(ours @ theirs / (ours @ ours))
    for each in (replace(rule, plus=1), replace(rule, plus=-1), replace(rule, times=_round(times, rounding, rule))):
        made = ours * each.times + each.plus
        tolerance = rounding * (np.abs(made) + abs(each.plus))
        if (np.abs(made - theirs) <= tolerance).all() and np.ptp(theirs) > 16 * tolerance.max():
            return each
    return None


def _round(times: float, rounding: float, rule: Rule) -> float:
    """Such factors are square roots of sizes."""
    if times <= 0:
        return times
    sign = 1 if times >= 1 else -1
    sizes = [*(factor.size for factor in rule.source.factors), round(times ** (2 * sign))]
    roots = [float(size ** (sign / 2)) for size in sizes]
    return next((root for root in roots if abs(root / times - 1) <= rounding), times)


def _are_equal(ours: Any, theirs: Any, *kinds: str) -> bool:
    """In the narrower dtype, since one side may be a cast of the other."""
    import numpy as np

    narrow = dtypes.to_numpy(min(kinds, key=dtypes.itemsize)) if all(map(dtypes.is_float, kinds)) else np.float64
    with np.errstate(all="ignore"):
        return bool((np.array(ours).astype(narrow) == np.array(theirs).astype(narrow)).all())


def _epsilon(dtype: str) -> float:
    import ml_dtypes

    return float(ml_dtypes.finfo(dtypes.to_numpy(dtype)).eps)
