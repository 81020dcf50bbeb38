"""What a map says. Everything is applied from left to right, so a map is turned round to run backwards."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from ckport import Error

from .axes import ONE, REST, Axis, Factor, Term, factors_in, is_number, is_sum, names_in
from .expressions import Expression
from .names import Glob, Index, Name, Wildcard, Words

Side = Literal["left", "right"]
S = TypeVar("S", bound="Statement")


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    text: str

    @property
    def place(self) -> str:
        return f"line {self.number} of {self.file}"

    def __str__(self) -> str:
        return f"{self.place} ({self.text})"


@dataclass(frozen=True)
class Condition:
    expression: Expression
    wanted: bool  # True after `if`, False after `unless`


@dataclass(frozen=True, kw_only=True, eq=False)
class Statement:
    line: Line
    conditions: tuple[Condition, ...] = ()  # its own, and those of the blocks around it

    def reversed(self: S) -> S:
        return self

    def expressions(self) -> list[Expression]:
        return [condition.expression for condition in self.conditions]


@dataclass(frozen=True, kw_only=True, eq=False)
class Definition(Statement):
    keyword: str  # "size", "pad" or "let"
    name: str
    value: Expression | None

    def expressions(self) -> list[Expression]:
        return [*super().expressions(), *([self.value] if self.value else [])]


@dataclass(frozen=True, kw_only=True, eq=False)
class Spelling(Statement):
    """How the text of a wildcard changes from one side to the other."""

    left: str
    right: str
    is_before_number: bool = False

    def reversed(self) -> Spelling:
        return replace(self, left=self.right, right=self.left)


@dataclass(frozen=True, kw_only=True, eq=False)
class KeepTheRest(Statement):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class OneSided(Statement):
    side: Side

    def reversed(self) -> Any:
        return replace(self, side="right" if self.side == "left" else "left")


@dataclass(frozen=True, kw_only=True, eq=False)
class Option(OneSided):
    """A way in which the checkpoints of one side differ."""

    name: str
    values: tuple[Any, ...]  # the default first


@dataclass(frozen=True, kw_only=True, eq=False)
class Omission(OneSided):
    names: tuple[Name, ...]
    is_loss: bool  # `drop`, as opposed to `ignore`


@dataclass(frozen=True, kw_only=True, eq=False)
class Need(OneSided):
    """Tensors without which one side is not a whole model, where general rules would not miss them."""

    names: tuple[Name, ...]
    is_optional: bool  # all of them, or none


@dataclass(frozen=True, kw_only=True, eq=False)
class Padding(OneSided):
    """A tensor that the rules see with more rows than its side stores."""

    name: str
    stored: Expression
    padded: Expression

    def expressions(self) -> list[Expression]:
        return [*super().expressions(), self.stored, self.padded]


@dataclass(frozen=True, kw_only=True, eq=False)
class Tie(OneSided):
    alias: str
    original: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Hint(OneSided):
    """Something to heed when one side is the result."""

    keyword: str  # "levels", "format", "layout" or "note"
    value: Expression


@dataclass(frozen=True)
class View:
    """One side of a rule."""

    name: Name
    own_axes: tuple[Axis, ...] = (REST,)
    frames: tuple[tuple[Axis, ...], ...] = ()  # the axes of the `in` lines around it, the innermost first

    def axes(self, unnamed: int = 0) -> tuple[Axis, ...] | None:
        """With so many axes for `...`. None if a frame needs more than that gives."""
        axes = _spliced(self.own_axes, tuple((((f"#{number}",),),) for number in range(unnamed)))
        for frame in self.frames:
            if frame.count(ONE) > len(axes):
                return None
            inner = iter(axes)
            placed = tuple(next(inner) if axis == ONE else axis for axis in frame)
            axes = _spliced(placed, tuple(inner))
        return axes

    @cached_property
    def named_axes(self) -> list[Axis]:
        return [axis for axes in (self.own_axes, *self.frames) for axis in axes if axis not in (REST, ONE)]

    @cached_property
    def index_axes(self) -> list[Axis]:
        """The axes that are spelt in the name."""
        found = (
            each.axis if isinstance(each, Index) else (((each.name,),),)
            for each in self.name.placeholders
            if isinstance(each, Index | Words)
        )
        return list(dict.fromkeys(found))

    @cached_property
    def wildcards(self) -> set[str]:
        return {each.name for each in self.name.placeholders if isinstance(each, Wildcard)}

    @cached_property
    def mentioned(self) -> set[str]:
        return {*names_in(self.named_axes), *names_in(self.index_axes)}

    @cached_property
    def is_part(self) -> bool:
        """Whether other rules may use the rest of its tensor."""
        return any(map(is_sum, factors_in(self.named_axes)))


def _spliced(axes: tuple[Axis, ...], rest: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(each for axis in axes for each in (rest if axis == REST else [axis]))


@dataclass(frozen=True)
class Operation:
    keyword: str  # "times" or "plus"
    operand: Expression


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule(Statement):
    """Two views that hold the same elements."""

    left: View
    right: View
    operations: tuple[Operation, ...] = ()  # these and `dtype` lead from the left to the right as it was written
    dtype: str | None = None
    is_optional: bool = False
    is_replicated: bool = False  # an index that only one name has counts copies
    is_copy: bool = False  # the right side, as it was written, repeats what another rule has given it
    is_reversed: bool = False

    def reversed(self) -> Rule:
        return replace(self, left=self.right, right=self.left, is_reversed=not self.is_reversed)

    def expressions(self) -> list[Expression]:
        return [*super().expressions(), *(operation.operand for operation in self.operations)]

    @cached_property
    def common(self) -> set[str]:
        """The axes that both sides have."""
        return self.left.mentioned & self.right.mentioned

    def own_term(self, factor: Factor) -> Term:
        """Of a sum, the part that this rule is about: the one that the other side has too."""
        if not is_sum(factor):
            return factor[0]
        terms = [term for term in factor if not is_number(term) and self.common.issuperset(term)]
        if len(terms) != 1:
            parts = " + ".join(" ".join(term) or "1" for term in factor)
            remedy = "A rule is about one part of a sum, and other rules are about the others."
            raise Error(f"the other side must have exactly one part of ({parts}), not {len(terms)}", remedy=remedy)
        return terms[0]

    def own_names(self, axes: list[Axis] | tuple[Axis, ...]) -> list[str]:
        return [name for factor in factors_in(axes) for name in self.own_term(factor)]

    def check(self, sizes: set[str]) -> None:
        """Refuse what could not hold for any checkpoint. `sizes` are those that the map defines."""
        if (REST in self.left.own_axes) != (REST in self.right.own_axes):
            raise Error("`...` must stand on both sides, or on neither.")
        own = {}
        for side, view in (("left", self.left), ("right", self.right)):
            if ONE in view.own_axes or any(isinstance(each, Glob) for each in view.name.placeholders):
                raise Error("a rule cannot have `_` or a bare `*`", remedy="Name it, as in {name:*} or [width].")
            if view.axes(unnamed=64) is None:
                raise Error(f"the {side} side has fewer axes than the `_` of its `in` line.")
            own[side] = [*self.own_names(view.index_axes), *self.own_names(view.named_axes)]
            if twice := [name for name in own[side] if own[side].count(name) > 1]:
                raise Error(f"the {side} side has the axis '{twice[0]}' twice", remedy="Give each its own name.")
            if mixed := view.wildcards & (self.left.mentioned | self.right.mentioned):
                raise Error(f"'{min(mixed)}' is both a wildcard and an axis.")
        for side, other, view in (("left", "right", self.left), ("right", "left", self.right)):
            # A size of the map may be 1, and then needs no counterpart.
            copies = self.own_names(view.index_axes) if self.is_replicated else []
            if lone := set(own[side]).difference(own[other], sizes, copies):
                remedy = "If each value of an index has the same elements, add `replicated`."
                raise Error(f"the axis '{min(lone)}' is only on the {side} side", remedy=remedy)


@dataclass(frozen=True)
class Map:
    file: str
    statements: tuple[Statement, ...]

    def reversed(self) -> Map:
        return Map(self.file, tuple(each.reversed() for each in self.statements))

    def all(self, kind: type[S]) -> list[S]:
        return [each for each in self.statements if isinstance(each, kind)]

    def defined(self) -> set[str]:
        return {each.name for each in self.statements if isinstance(each, Option | Definition)}

    def settable(self) -> set[str]:
        """The names to which a user may give a value: options, sizes, keys of the config, and wildcards."""
        return {
            *self.defined(),
            *(name for each in self.statements for expression in each.expressions() for name in expression.names),
            *(name for rule in self.all(Rule) for name in rule.left.wildcards ^ rule.right.wildcards),
        }
