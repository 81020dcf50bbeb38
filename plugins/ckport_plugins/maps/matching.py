"""Finding the tensors that each rule is about, and the sizes of its axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ckport import Tensor

from . import sizes as arithmetic
from .language.axes import REST, Axis, names_in
from .language.names import Index, Name, Placeholder, Wildcard, Words
from .language.statements import Rule
from .values import Values


class UnknownSize(Exception):
    def __init__(self, name: str, rule: Rule) -> None:
        self.name, self.rule = name, rule


class Sizes(dict[str, int]):
    """The sizes of one rule's axes, over those that all rules share."""

    def __init__(self, rule: Rule, values: Values) -> None:
        self._rule, self._values = rule, values
        self.update({name: int(name) for name in rule.left.mentioned | rule.right.mentioned if name.isdecimal()})
        for each in rule.left.name.placeholders + rule.right.name.placeholders:
            if isinstance(each, Words):
                self.learn(each.name, len(each.words), str(each))
                self[each.name] = len(each.words)
        self.refresh()

    def refresh(self) -> None:
        for name in self._rule.left.mentioned | self._rule.right.mentioned:
            if name not in self and (size := self._values.size(name)) is not None:
                self[name] = size

    def learn(self, name: str, size: int, source: str) -> None:
        if name in self._values.shared and self._values.size(name) is None:
            self._values.learn(name, size, source)
            self.refresh()
        self.setdefault(name, size)

    def __missing__(self, name: str) -> int:
        raise UnknownSize(name, self._rule)


@dataclass(frozen=True)
class Match:
    """A source tensor, and what its name says."""

    name: str
    tensor: Tensor
    positions: Mapping[str, int]
    texts: Mapping[str, str]  # of the wildcards


@dataclass
class Application:
    """One use of a rule: the tensors whose names agree in all that the other side's name carries over."""

    rule: Rule
    source_axes: tuple[Axis, ...]
    result_axes: tuple[Axis, ...]
    sizes: Sizes
    matches: list[Match] = field(default_factory=list)

    @property
    def first(self) -> Match:
        return self.matches[0]

    @property
    def stacked(self) -> list[str]:
        """The axes that go from the source's names into the result's shape."""
        return [name for name in self.first.positions if name in self.rule.own_names(self.result_axes)]

    @property
    def unstacked(self) -> list[str]:
        """The axes of the result's names that the source's do not have."""
        return [name for name in self.rule.own_names(self.rule.right.index_axes) if name not in self.first.positions]

    def solve(self) -> bool:
        """Learn what the shape tells. Says whether that was anything."""
        known = len(self.sizes)
        self.sizes.refresh()
        for axis, length in zip(self.source_axes, self.first.tensor.shape, strict=True):
            if found := arithmetic.solved(axis, length, self.sizes):
                self.sizes.learn(*found, self.first.name)
        return len(self.sizes) > known


def apply_rule(rule: Rule, tensors: Mapping[str, Tensor], values: Values) -> list[Application]:
    in_result_name = {*rule.own_names(rule.right.index_axes), *rule.right.wildcards}
    applications: dict[tuple[object, ...], Application] = {}
    for match in _matches(rule, tensors, Sizes(rule, values)):
        key = tuple(value for name, value in {**match.positions, **match.texts}.items() if name in in_result_name)
        if key not in applications:
            axes = _axes_for(rule, match.tensor)
            if axes is None and (rule.left.wildcards or rule.is_optional):
                continue  # such a rule is only about tensors with its number of axes
            applications[key] = Application(rule, *(axes or _as_written(rule)), Sizes(rule, values))
        applications[key].matches.append(match)
    return list(applications.values())


def _matches(rule: Rule, tensors: Mapping[str, Tensor], sizes: Sizes) -> Iterator[Match]:
    pattern = rule.left.name
    for name, tensor in tensors.items():
        if (texts := pattern.match(name)) is not None and (match := _decoded(rule, name, tensor, texts, sizes)):
            yield match


def _decoded(rule: Rule, name: str, tensor: Tensor, texts: tuple[str, ...], sizes: Sizes) -> Match | None:
    positions: dict[str, int] = {}
    wildcards: dict[str, str] = {}
    for placeholder, text in zip(rule.left.name.placeholders, texts, strict=True):
        found: dict[str, int] | None = {}
        if isinstance(placeholder, Wildcard):
            wildcards[placeholder.name] = text
        elif isinstance(placeholder, Words):
            found = {placeholder.name: placeholder.words.index(text)}
        elif isinstance(placeholder, Index):
            found = arithmetic.positions_of(placeholder.axis, int(text), rule, sizes)
        if found is None or any(positions.setdefault(axis, at) != at for axis, at in found.items()):
            return None
    return Match(name, tensor, positions, wildcards)


def spelt(name: Name, rule: Rule, positions: Mapping[str, int], texts: Mapping[str, str], sizes: Sizes) -> str:
    """The inverse of reading a tensor's name."""

    def text_for(placeholder: Placeholder) -> str:
        if isinstance(placeholder, Index):
            return f"{arithmetic.index_of(placeholder.axis, positions, rule, sizes):0{placeholder.digits}}"
        if isinstance(placeholder, Words):
            return placeholder.words[positions[placeholder.name]]
        assert isinstance(placeholder, Wildcard)  # a rule has no glob
        return texts[placeholder.name]

    return name.filled(map(text_for, name.placeholders))


def _axes_for(rule: Rule, tensor: Tensor) -> tuple[tuple[Axis, ...], tuple[Axis, ...]] | None:
    """Both sides' axes, with as many for `...` as the tensor has to spare. None if it has another number of axes."""
    unnamed = len(tensor.shape) - len(rule.left.named_axes)
    if unnamed < 0 or (unnamed and REST not in rule.left.own_axes):
        return None
    source, result = rule.left.axes(unnamed), rule.right.axes(unnamed)
    return None if source is None or result is None else (source, result)


def _as_written(rule: Rule) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Axes with which to say what was expected."""
    return next(
        (source, result)
        for unnamed in range(65)
        if (source := rule.left.axes(unnamed)) is not None and (result := rule.right.axes(unnamed)) is not None
    )


def solve_sizes(applications: list[Application], values: Values) -> None:
    """Count the indices in names, and then take from the shapes whatever they tell."""
    highest: dict[str, tuple[int, str]] = {}
    for application in applications:
        for match in application.matches:
            for name, position in match.positions.items():
                highest[name] = max(highest.get(name, (0, "")), (position + 1, match.name))
    for name, (count, tensor) in highest.items():
        if name in values.shared and values.size(name) is None:
            values.learn(name, count, tensor)
    for application in applications:
        application.sizes.refresh()
        for name in application.stacked:
            application.sizes.setdefault(name, max(match.positions[name] for match in application.matches) + 1)
    pending = [each for each in applications if len(each.source_axes) == len(each.first.tensor.shape)]
    while any([each.solve() for each in pending]):  # noqa: C419  # each of them, also after one has learned
        pending = [each for each in pending if not each.sizes.keys() >= set(names_in(each.source_axes))]
    for application in applications:
        application.sizes.refresh()
