"""Holding a map against a checkpoint's names and shapes. The outcome is a plan, or the reasons why there is none."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckport import Checkpoint, Empty, Error, Path, Tensor, check_limit, quote_path
from ckport.text import some

from . import checking, padding
from .checking import Region
from .language import Map
from .language.statements import KeepTheRest, Need, Omission, Option, Padding, Rule, Spelling, Tie
from .matching import Application, UnknownSize, apply_rule, solve_sizes, spelt
from .sizes import axis_length
from .values import ImpossibleSize, Values


def name_of(path: Path) -> str:
    """A map does not mind whether a name is one key or several."""
    return "/".join(map(str, path))


@dataclass(frozen=True)
class Contribution:
    """What one rule gives to one tensor of the result."""

    application: Application
    positions: Mapping[str, int]  # along the axes that are unstacked
    region: Region

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(axis_length(axis, self.application.sizes) for axis in self.application.result_axes)


@dataclass
class Fit:
    """One variant of a map, held against a checkpoint."""

    values: Values
    options: dict[str, Any]
    paths: dict[str, Path] = field(default_factory=dict)  # the source's, by name
    tensors: dict[str, Tensor] = field(default_factory=dict)  # those that the rules are to use
    applications: list[Application] = field(default_factory=list)
    results: dict[str, list[Contribution]] = field(default_factory=lambda: defaultdict(list))
    aliases: dict[str, list[tuple[str, Tensor]]] = field(default_factory=lambda: defaultdict(list))  # to compare
    kept: list[str] = field(default_factory=list)  # by `keep the rest`
    dropped: list[str] = field(default_factory=list)  # a loss
    padded: list[str] = field(default_factory=list)  # the source's tensors whose padding is left out
    cut: dict[str, int] = field(default_factory=dict)  # the rows that are kept of the result's padded tensors
    left_over: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        return not self.left_over and not self.problems

    @property
    def distance(self) -> tuple[int, int]:
        """How far it is from fitting: first by the tensors that its rules know."""
        return self._unexplained, len(self.problems)

    @property
    def _unexplained(self) -> int:
        # A general rule matches nearly anything, so it counts only beside the particular ones that anchor it.
        if not any(not each.rule.is_optional for each in self.applications):
            return len(self.tensors)
        return len(self.left_over)

    @property
    def reasons(self) -> list[str]:
        names = some((f"'{name}'" for name in self.left_over), 4)
        return [*([f"no rule uses {names}"] if self.left_over else []), *self.problems]

    @property
    def meaning(self) -> frozenset[object]:
        """Equal for two fits that give the same result."""
        rules = {application.rule for application in self.applications}
        return frozenset((rule.left, rule.right, rule.operations, rule.dtype) for rule in rules)

    @property
    def findings(self) -> dict[str, Any]:
        """What the checkpoint has shown of itself, with which the way back can make another like it."""
        texts = {
            name: text
            for each in reversed(self.applications)
            for name, text in each.first.texts.items()
            if name not in each.rule.right.wildcards
        }
        own = {each.name: self.options[each.name] for each in self.values.map.all(Option) if each.side == "left"}
        return {**own, **self.values.learned, **texts}


def fit_of(
    whole: Map, ckpt: Checkpoint, options: dict[str, Any], given: Mapping[str, Any], config: Mapping[str, Any]
) -> Fit:
    fit = Fit(Values(whole, {**given, **options}, config), options)
    try:
        _work_out(fit, ckpt)
    except UnknownSize as error:
        fit.problems.insert(0, checking.unknown_size_problem(error, fit.values))
    except ImpossibleSize as error:
        fit.problems.insert(0, str(error))
    return fit


def _work_out(fit: Fit, ckpt: Checkpoint) -> None:
    values = fit.values
    others = _sort_leaves(fit, ckpt)
    _pad_sources(fit)
    _set_ties_aside(fit)
    by_rule = _apply_rules(fit)
    fit.applications = [application for applications in by_rule.values() for application in applications]
    used = {match.name for each in fit.applications for match in each.matches}
    unused = [name for name in fit.tensors if name not in used]
    if values.map.all(KeepTheRest):
        fit.kept = unused + others
    else:
        fit.left_over = unused
        fit.dropped += [name for name in others if not isinstance(ckpt[fit.paths[name]], Empty)]
    solve_sizes(fit.applications, values)
    for rule, applications in by_rule.items():
        problems = itertools.chain(
            (problem for each in applications for problem in checking.shape_problems(each, values)),
            checking.absence_problems(rule, applications, values),
        )
        fit.problems += itertools.islice(problems, 1)  # the other layers would only repeat it
    if fit.is_whole:
        _check_sources(fit)
        _plan_results(fit)
        _cut_results(fit)
    if fit.is_whole:
        for need in values.map.all(Need):
            names = fit.tensors if need.side == "left" else [*fit.results, *fit.kept]
            fit.problems += itertools.islice(checking.need_problems(need, names, values), 1)


def _sort_leaves(fit: Fit, ckpt: Checkpoint) -> list[str]:
    """Leave out what the map names as such. Gives the names of the other leaves that are no tensors."""
    omissions = [each for each in fit.values.map.all(Omission) if each.side == "left"]
    others = []
    for path, leaf in ckpt.items():
        name = name_of(path)
        if (other := fit.paths.setdefault(name, path)) != path:
            raise Error(f"{quote_path(other)} and {quote_path(path)} have one name for a map", remedy="Rename one.")
        omission = next((each for each in omissions if any(pattern.covers(name) for pattern in each.names)), None)
        if omission is not None:
            if omission.is_loss and not isinstance(leaf, Empty):
                fit.dropped.append(name)
        elif isinstance(leaf, Tensor):
            fit.tensors[name] = leaf
        else:
            others.append(name)
    return others


def _pad_sources(fit: Fit) -> None:
    for each in fit.values.map.all(Padding):
        if each.side == "left" and (tensor := fit.tensors.get(each.name)) is not None:
            if (longer := padding.lengthened(tensor, each, fit.values)) is None:
                fit.problems.append(padding.length_problem(tensor.shape, each, fit.values))
            else:
                fit.tensors[each.name] = longer


def _cut_results(fit: Fit) -> None:
    for each in fit.values.map.all(Padding):
        if each.side == "right" and each.name in fit.results:
            shape = fit.results[each.name][0].whole_shape
            if (rows := padding.rows_to_keep(shape, each, fit.values)) is None:
                fit.problems.append(padding.length_problem(shape, each, fit.values))
            elif rows < shape[0]:
                fit.cut[each.name] = rows


def _set_ties_aside(fit: Fit) -> None:
    """An alias is a tensor of its own only if it is stored apart, and a rule spells out its name."""
    statements = fit.values.map
    spelt_out = [rule.left.name for rule in statements.all(Rule) if not rule.left.wildcards]
    for tie in statements.all(Tie):
        if tie.side != "left" or (alias := fit.tensors.get(tie.alias)) is None:
            continue
        original = fit.tensors.get(tie.original)
        if alias is not original and any(name.match(tie.alias) is not None for name in spelt_out):
            continue
        del fit.tensors[tie.alias]
        if original is None:
            fit.tensors[tie.original] = alias
        elif alias is not original:
            fit.aliases[tie.original].append((tie.alias, alias))


def _apply_rules(fit: Fit) -> dict[Rule, list[Application]]:
    """A rule with a wildcard takes only what no rule above it has taken."""
    by_rule = {}
    untouched, not_taken_whole = dict(fit.tensors), dict(fit.tensors)
    for rule in fit.values.map.all(Rule):
        if not rule.left.wildcards or _repeats_source(rule):
            candidates = fit.tensors
        else:
            candidates = not_taken_whole if rule.left.is_part else untouched
        by_rule[rule] = apply_rule(rule, candidates, fit.values)
        if _repeats_source(rule):
            continue
        for match in (match for application in by_rule[rule] for match in application.matches):
            untouched.pop(match.name, None)
            if not rule.left.is_part:
                not_taken_whole.pop(match.name, None)
    return by_rule


def _repeats_source(rule: Rule) -> bool:
    return rule.is_copy and not rule.is_reversed


def _check_sources(fit: Fit) -> None:
    uses: dict[str, list[tuple[Region, Rule]]] = defaultdict(list)
    for each in fit.applications:
        region = Region.of(each.source_axes, each, fit.values.padding)
        for match in () if _repeats_source(each.rule) else each.matches:
            uses[match.name].append((region, each.rule))
    for name, its_uses in uses.items():
        fit.problems += checking.tiling_problems(name, its_uses, is_result=False)
        if any(cell.is_padding for cell in its_uses[0][0].all_cells()):
            fit.padded.append(name)


def _plan_results(fit: Fit) -> None:
    spellings = fit.values.map.all(Spelling)
    for application in fit.applications:
        rule, sizes, first = application.rule, application.sizes, application.first
        texts = {name: _respelled(text, spellings) for name, text in first.texts.items()}
        for name in rule.right.wildcards - rule.left.wildcards:
            value = fit.values.lookup(name)
            texts[name] = str(value) if type(value) is int else value
        if unset := [name for name, text in texts.items() if not isinstance(text, str)]:
            problem = f"{rule.line}: nothing determines the text of {{{unset[0]}}}; add {unset[0]}=TEXT to the spec"
            fit.problems += [] if _repeats_source(rule) else [problem]
            continue
        region, unstacked = Region.of(application.result_axes, application, fit.values.padding), application.unstacked
        check_limit("leaves", len(fit.results) + math.prod(sizes[name] for name in unstacked), "leaves")
        for at in itertools.product(*(range(sizes[name]) for name in unstacked)):
            positions = dict(zip(unstacked, at, strict=True))
            name = spelt(rule.right.name, rule, {**first.positions, **positions}, texts, sizes)
            fit.results[name].append(Contribution(application, positions, region))
    for name, contributions in fit.results.items():
        own = [each for each in contributions if not is_second_copy(each)] or contributions[:1]
        uses = [(each.region, each.application.rule) for each in own]
        fit.problems += checking.tiling_problems(name, uses, is_result=True)
    for name in fit.results.keys() & set(fit.kept):
        fit.problems.append(f"'{name}' keeps its name, but {fit.results[name][0].application.rule.line} makes it too")


def is_second_copy(contribution: Contribution) -> bool:
    """Whether it should only repeat what another rule gives."""
    rule = contribution.application.rule
    return rule.is_copy and rule.is_reversed


def _respelled(text: str, spellings: list[Spelling]) -> str:
    """In one pass, so that no replacement is replaced again. Of two that fit at one place, the earlier counts."""
    if not spellings:
        return text
    choices = (f"({re.escape(each.left)})" + (r"(?=\d)" if each.is_before_number else "") for each in spellings)
    return re.sub("|".join(choices), lambda found: spellings[(found.lastindex or 1) - 1].right, text)
