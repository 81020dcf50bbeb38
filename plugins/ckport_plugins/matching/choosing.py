"""The likeliest match for each series, and the likeliest layout for each match."""

import re
from collections import Counter
from collections.abc import Sequence

from .candidates import Match, Names
from .rules import Option, Rule
from .series import Series
from .words import KINDS, PROJECTIONS, contradict


def choose(matches: Sequence[Match], sources: Sequence[Series], targets: Sequence[Series], names: Names) -> list[Match]:
    """Matches that share no series: by values, then by name and structure, then by order."""
    places = _places(sources, names) | _places(targets, names)
    shared = words_of(sources, names) & words_of(targets, names)

    has_equal = {series for match in matches if not match.is_fusion for series in match.series}

    def likelihood(match: Match) -> tuple[bool, bool, float]:
        ours, theirs = words_of(match.sources, names), words_of(match.targets, names)
        a, b = names[match.sources[0]], names[match.targets[0]]
        # A word that the other side never uses says little.
        score = len(ours & theirs) - 0.6 * len((ours ^ theirs) & shared) - 0.05 * len(ours ^ theirs)
        score -= 4 * contradict(ours, theirs)
        score += 0.4 * len(a.hints & b.hints) + 0.8 * len((a.hints & theirs | b.hints & ours) & {*PROJECTIONS})
        score += 1.5 * (a.company == b.company) + 0.2 * match.is_fusion
        score += 0.3 * _is_laid_out_as_usual(match, names)
        score -= 0.1 * abs(places[match.sources[0]] - places[match.targets[0]])
        is_needed = match.is_fusion and match.whole not in has_equal  # or else its parts would be given away
        return match.is_proven, is_needed, score

    chosen, taken = [], set[Series]()
    for match in sorted(matches, key=likelihood, reverse=True):
        if taken.isdisjoint(match.series):
            chosen.append(match)
            taken.update(match.series)
    return chosen


def rank_options(matches: Sequence[Match], names: Names) -> None:
    """Put first the option that is most like those of the matches that have only one."""
    habits: Counter[object] = Counter()
    for rule in (rule for match in matches if len(match.options) == 1 for rule in match.options[0]):
        habits.update(_habits(rule, names))

    def familiarity(option: Option) -> tuple[object, ...]:
        rule = option[0]
        stacking, as_layer, as_named, at_all = (habits[each] for each in _habits(rule, names))
        is_usual = rule.is_transposed == _differ(rule, names)
        has_kernel = any(names[view.series].parts[-1] in ("kernel", "embedding") for view in rule.views)
        return stacking, as_layer, as_named, has_kernel and is_usual, at_all, is_usual

    for match in matches:
        match.options = sorted(match.options, key=familiarity, reverse=True)


def words_of(series: Sequence[Series], names: Names) -> frozenset[str]:
    return names[series[0]].words if len(series) == 1 else frozenset().union(*(names[each].words for each in series))


def _habits(rule: Rule, names: Names) -> list[object]:
    """Where it stacks layers, and whether it transposes: as a layer with such names, with such names, and at all."""
    indices = {factor for factor in rule.indices if factor.role != "rank"}
    stacking = tuple(at for view in rule.views for at, axis in enumerate(view.stored) if indices & {*axis.factors})
    if len(rule.features) < 2 or _is_table(rule, names):
        return [stacking, None, None, None]
    leaves = tuple(names[view.series].parts[-1] for view in rule.views)
    return [stacking, (leaves, bool(indices), rule.is_transposed), (leaves, rule.is_transposed), rule.is_transposed]


def _is_table(rule: Rule, names: Names) -> bool:
    return any("embedding" in names[view.series].words for view in rule.views) and len(rule.features) == 2


def _differ(rule: Rule, names: Names) -> bool:
    """Whether one side has torch's (out, in) and the other not, going by what they call a weight."""
    ours, theirs = (names[view.series].parts[-1] == "weight" for view in rule.views)
    return ours != theirs and not _is_table(rule, names)


def _is_laid_out_as_usual(match: Match, names: Names) -> bool:
    """This tells an MLP's two matrices apart."""
    if any(len(each.tensors[0].shape) == 1 for each in match.series):
        return True
    return any(rule.is_transposed == _differ(rule, names) for rule, *_ in match.options)


def _places(series: Sequence[Series], names: Names) -> dict[Series, float]:
    """From 0 to 1, among those of one size and kind. Formats that sort names put `10` before `2`."""
    ordered = sorted(series, key=lambda each: each.position)
    if [each.name for each in ordered] == sorted(each.name for each in ordered):
        ordered.sort(key=lambda each: re.sub(r"\d+", lambda number: number[0].zfill(9), each.name))
    alike: dict[object, list[Series]] = {}
    for each in ordered:
        alike.setdefault((each.size, names[each].words & KINDS), []).append(each)
    return {each: at / len(group) for group in alike.values() for at, each in enumerate(group)}
