"""The proof that a map uses every element of each side exactly once. Each check yields what is wrong."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckport.text import some

from .language.axes import Axis, factors_in, is_sum, names_in, show
from .language.names import Index, Name, Placeholder, Words
from .language.statements import Need, Rule
from .matching import Application, Match, Sizes, UnknownSize, spelt
from .sizes import axis_length, term_length
from .values import Values

_MOST_NAMED = 3


class Stretch(NamedTuple):
    name: str
    length: int
    is_padding: bool = False


@dataclass(frozen=True)
class Region:
    """The part of a tensor that one view takes.

    A tensor is seen as a grid: each sum in its axes is a dimension with several stretches, and what lies between two
    sums is a dimension with one. A view takes one cell, so views tile a tensor if they take each cell once.
    """

    grid: tuple[tuple[Stretch, ...], ...]
    cell: tuple[int, ...]

    @classmethod
    def of(cls, axes: Sequence[Axis], application: Application, padding: Collection[str]) -> Region:
        sizes = application.sizes
        grid: list[tuple[Stretch, ...]] = [(Stretch("", 1),)]
        cell = [0]
        for factor in factors_in(axes):
            if is_sum(factor):
                stretches = (
                    Stretch(" ".join(term), term_length(term, sizes), any(name in padding for name in term))
                    for term in factor
                )
                grid += [tuple(stretches), (Stretch("", 1),)]
                cell += [factor.index(application.rule.own_term(factor)), 0]
            else:
                grid[-1] = (Stretch("", grid[-1][0].length * term_length(factor[0], sizes)),)
        return cls(tuple(grid), tuple(cell))

    @property
    def lengths(self) -> list[list[int]]:
        """Of the stretches of each dimension."""
        return [[stretch.length for stretch in stretches] for stretches in self.grid]

    @property
    def whole_shape(self) -> list[int]:
        return list(map(sum, self.lengths))

    @property
    def start(self) -> list[int]:
        return [sum(each.length for each in stretches[:at]) for stretches, at in zip(self.grid, self.cell, strict=True)]

    @property
    def stretches(self) -> list[Stretch]:
        return [stretches[at] for stretches, at in zip(self.grid, self.cell, strict=True)]

    @property
    def shape(self) -> list[int]:
        return [stretch.length for stretch in self.stretches]

    @property
    def is_padding(self) -> bool:
        return any(stretch.is_padding for stretch in self.stretches)

    def all_cells(self) -> Iterator[Region]:
        """Those of its grid that have elements."""
        cells = (Region(self.grid, cell) for cell in itertools.product(*(range(len(each)) for each in self.grid)))
        return (cell for cell in cells if all(cell.shape))


def shape_problems(application: Application, values: Values) -> Iterator[str]:
    """Whether the tensors are as the rule says, and all those of a stack are there."""
    rule, sizes, first = application.rule, application.sizes, application.first
    for match in application.matches:
        if not _has_shape(match, application):
            yield f"{rule.line.place}: '{match.name}' is {match.tensor}, but {_expectation(application, values)}"
            return
        if match.tensor.dtype != first.tensor.dtype:
            dtypes = f"'{match.name}' is {match.tensor.dtype}, but '{first.name}' is {first.tensor.dtype}"
            yield f"{rule.line}: {dtypes}; cast them first"
            return
        for name, position in match.positions.items():
            if name in sizes and position >= sizes[name]:
                yield f"{rule.line}: there is a '{match.name}', but {_fact(name, sizes, values)}"
                return
    source, result = (
        {*rule.own_names(view.index_axes), *rule.own_names(axes)}
        for view, axes in ((rule.left, application.source_axes), (rule.right, application.result_axes))
    )
    copies = rule.own_names([*rule.left.index_axes, *rule.right.index_axes]) if rule.is_replicated else []
    for name in sorted((source ^ result).difference(copies)):
        if sizes[name] != 1:
            yield f"{rule.line}: only one side has the axis '{name}', but {_fact(name, sizes, values)}"
    if not rule.is_replicated:
        seen: dict[tuple[int, ...], Match] = {}
        for match in application.matches:
            if (other := seen.setdefault(tuple(match.positions.values()), match)) is not match:
                yield f"{rule.line}: '{other.name}' and '{match.name}' would become the same elements"
    yield from _missing(rule, application.matches, application.stacked, sizes)


def _has_shape(match: Match, application: Application) -> bool:
    axes, sizes = application.source_axes, application.sizes
    if len(axes) != len(match.tensor.shape):
        return False
    for axis in axes:
        if len(unknown := [name for name in names_in([axis]) if name not in sizes]) > 1:
            raise UnknownSize(unknown[0], application.rule)
    # A single size that is still unknown has no solution.
    return sizes.keys() >= set(names_in(axes)) and match.tensor.shape == tuple(axis_length(a, sizes) for a in axes)


def _expectation(application: Application, values: Values) -> str:
    sizes, axes = application.sizes, application.source_axes
    lengths = [axis_length(axis, sizes) if sizes.keys() >= set(names_in([axis])) else show(axis) for axis in axes]
    facts = [_fact(name, sizes, values) for name in dict.fromkeys(names_in(axes)) if values.size(name) is not None]
    shape = ", ".join("any" if str(length).startswith("#") else str(length) for length in lengths)
    return f"the rule ({application.rule.line.text}) expects [{shape}]" + (f"; {', '.join(facts)}" if facts else "")


def _fact(name: str, sizes: Sizes, values: Values) -> str:
    return f"{name} is {sizes[name]}" + ("" if values.size(name) is None else f" ({values.origin(name)})")


def absence_problems(rule: Rule, applications: list[Application], values: Values) -> Iterator[str]:
    """A rule that is not optional must find a tensor for each of its words, and each index that has a size."""
    sizes = Sizes(rule, values)
    is_about_nothing = any(sizes.get(name) == 0 for name in rule.own_names(rule.left.index_axes + rule.left.named_axes))
    if rule.is_optional or is_about_nothing or (rule.is_copy and rule.is_reversed):
        return
    if not applications:
        yield f"{rule.line}: there is no tensor '{rule.left.name}'"
        return
    matches = [match for application in applications for match in application.matches]
    counted = [name for name in matches[0].positions if name in sizes and name in rule.right.mentioned]
    yield from _missing(rule, matches, [name for name in counted if name not in applications[0].stacked], sizes)


def _missing(rule: Rule, matches: list[Match], names: list[str], sizes: Sizes) -> Iterator[str]:
    """The tensors that are lacking for every position along these axes to be there."""
    found = {tuple(match.positions[name] for name in names) for match in matches}
    # No range needs to be longer for the first few that are missing to show.
    ranges = [range(min(sizes[name], len(found) + _MOST_NAMED + 1)) for name in names]
    lacking = list(itertools.islice((at for at in itertools.product(*ranges) if at not in found), _MOST_NAMED + 1))
    if lacking:
        places = ({**matches[0].positions, **dict(zip(names, at, strict=True))} for at in lacking[:_MOST_NAMED])
        shown = [f"'{spelt(rule.left.name, rule, at, matches[0].texts, sizes)}'" for at in places]
        yield f"{rule.line}: there is no {', '.join(shown)}" + (" and more" if len(lacking) > _MOST_NAMED else "")


def need_problems(need: Need, names: Collection[str], values: Values) -> Iterator[str]:
    """Whether these names have each word and each index of those that are needed, and no index beyond its size."""
    found = {
        pattern: {name: texts for name in names if (texts := pattern.match(name)) is not None} for pattern in need.names
    }
    if need.is_optional and not any(found.values()):
        return
    whose = "there is" if need.side == "left" else "the result would have"
    for pattern, matches in found.items():
        wanted = [
            _wanted(each, [texts[at] for texts in matches.values()], values)
            for at, each in enumerate(pattern.placeholders)
        ]
        present = set(matches.values())
        for texts in itertools.product(*wanted):
            if texts not in present:
                yield f"{need.line.place}: {whose} no '{pattern.filled(texts)}'{_counts(pattern, values)}"
        for name, texts in matches.items():
            if any(text not in choices for text, choices in zip(texts, wanted, strict=True)):
                yield f"{need.line.place}: {whose} a '{name}'{_counts(pattern, values)}"


def _wanted(placeholder: Placeholder, seen: list[str], values: Values) -> Sequence[str]:
    """The texts that must stand for a placeholder. What has no words or size is judged by those that were seen."""
    if isinstance(placeholder, Words):
        return placeholder.words
    if not isinstance(placeholder, Index):
        return sorted(set(seen)) or [str(placeholder)]
    size = values.size(show(placeholder.axis))
    count = max(map(int, seen), default=0) + 1 if size is None else size
    # No range needs to be longer for one that is missing to show.
    return [f"{index:0{placeholder.digits}}" for index in range(min(count, len(seen) + 1))]


def _counts(pattern: Name, values: Values) -> str:
    axes = [show(each.axis) for each in pattern.placeholders if isinstance(each, Index)]
    return "".join(
        f"; {axis} is {size} ({values.origin(axis)})" for axis in axes if (size := values.size(axis)) is not None
    )


def tiling_problems(name: str, uses: Sequence[tuple[Region, Rule]], *, is_result: bool) -> Iterator[str]:
    """Whether these views take each element of one tensor once."""
    (first, first_rule), what = uses[0], f"the result's '{name}'" if is_result else f"'{name}'"
    takers: dict[tuple[int, ...], Rule] = {}
    for region, rule in uses:
        if region.lengths != first.lengths:
            yield f"{what} is split in one way by {first_rule.line}, and in another by {rule.line}"
            return
        if region.cell in takers:
            yield f"{what} is {'made' if is_result else 'used'} twice: by {takers[region.cell].line} and {rule.line}"
            return
        takers[region.cell] = rule
    for region in first.all_cells():
        if region.cell not in takers and not region.is_padding:
            parts = " and ".join(stretch.name for stretch in region.stretches if stretch.name)
            yield f"{first_rule.line}: no rule {'fills' if is_result else 'uses'} the part '{parts}' of {what}"


def unknown_size_problem(error: UnknownSize, values: Values) -> str:
    keys = values.missing_keys(error.name)
    setting = f"add {(keys or [error.name])[0]}=N to the spec"
    remedy = f"add config=PATH for a config with {some(keys)}, or {setting}" if keys else setting
    return f"{error.rule.line}: the shapes do not determine the size '{error.name}'; {remedy}"
