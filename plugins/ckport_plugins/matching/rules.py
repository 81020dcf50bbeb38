"""A rule says that two views hold the same elements, as a line of a map does."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ckport import Tensor

from .series import Series


@dataclass(frozen=True, eq=False)
class Factor:
    """An axis that both sides have, by itself or as a factor of a stored one."""

    size: int
    role: str = ""  # such as "head_dim", where that is known


@dataclass(frozen=True)
class Axis:
    """An axis of a series, as factors from the slowest to the fastest.

    In a fused tensor, other rules fill a stretch `before` and `after` the factors, within each of the `outer` ones.
    """

    factors: tuple[Factor, ...]
    before: int = 0
    after: int = 0
    outer: tuple[Factor, ...] = ()

    @property
    def length(self) -> int:
        """Of this rule's own stretch."""
        return math.prod(factor.size for factor in self.factors)

    @property
    def is_stretch(self) -> bool:
        return bool(self.before or self.after)

    def position(self, point: Mapping[Factor, int]) -> int:
        stride = self.before + self.length + self.after
        return _ravel(self.outer, point) * stride + self.before + _ravel(self.factors, point)


@dataclass(frozen=True)
class View:
    series: Series
    axes: tuple[Axis, ...]  # one for each of the series', those in its name included

    @property
    def stored(self) -> tuple[Axis, ...]:
        return self.axes[len(self.series.numbers) :]

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in (*axis.outer, *axis.factors)]

    @property
    def indices(self) -> list[Factor]:
        """The factors that are numbers in its name."""
        return [axis.factors[0] for axis in self.axes[: len(self.series.numbers)]]

    def element(self, point: Mapping[Factor, int]) -> tuple[Tensor, int]:
        """A tensor, and how many of its elements precede this one."""
        flat = 0
        for axis, size in zip(self.axes, self.series.shape, strict=True):
            flat = flat * size + axis.position(point)
        member, offset = divmod(flat, self.series.size // len(self.series.tensors))
        return self.series.tensors[member], offset

    def substitute(self, old: Factor, new: tuple[Factor, ...]) -> "View":
        def within(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
            return tuple(each for factor in factors for each in (new if factor is old else (factor,)))

        axes = (replace(axis, factors=within(axis.factors), outer=within(axis.outer)) for axis in self.axes)
        return View(self.series, tuple(axes))


@dataclass(frozen=True)
class Rule:
    source: View
    target: View
    plus: int = 0
    times: float = 1  # the target is the source, times this

    @property
    def views(self) -> Iterator[View]:
        yield self.source
        yield self.target

    @property
    def indices(self) -> list[Factor]:
        """The factors that count layers or experts, going by the names of either side."""
        return list(dict.fromkeys((*self.source.indices, *self.target.indices)))

    @property
    def features(self) -> list[Factor]:
        """The other factors, in the source's order."""
        indices = self.indices
        return [factor for factor in self.source.factors if factor not in indices and factor.size != 1]

    @property
    def is_replicated(self) -> bool:
        """Whether a number in one name only counts copies."""
        return set(self.source.factors) != set(self.target.factors)

    @property
    def is_transposed(self) -> bool:
        """Whether the two sides end in different features."""
        features = self.features
        return features[-1:] != [factor for factor in self.target.factors if factor in features][-1:]

    @property
    def stretch(self) -> Axis:
        """The axis that it shares with the rules for other parts, or with padding."""
        return next(axis for view in self.views for axis in view.axes if axis.is_stretch)

    @property
    def heads(self) -> tuple[Factor, ...]:
        """The features that one side keeps apart and the other has as one axis."""
        features = self.features
        merged = ([each for each in axis.factors if each in features] for view in self.views for axis in view.axes)
        return max((tuple(factors) for factors in merged if factors[1:]), key=len, default=())

    def flipped(self) -> "Rule":
        return Rule(self.target, self.source, -self.plus, 1 / self.times)

    def substitute(self, old: Factor, source: tuple[Factor, ...], target: tuple[Factor, ...]) -> "Rule":
        """With a factor split up, perhaps in two orders."""
        return replace(self, source=self.source.substitute(old, source), target=self.target.substitute(old, target))


#: One way in which some series of the source are some of the target: a rule, or one for each part of a fused tensor.
Option = tuple[Rule, ...]


def _ravel(factors: tuple[Factor, ...], point: Mapping[Factor, int]) -> int:
    position = 0
    for factor in factors:
        position = position * factor.size + point[factor]
    return position
