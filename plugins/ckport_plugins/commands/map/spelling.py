"""Rules in the words of a map."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from ...matching import Axis, Factor, Option, Rule, Series, View
from .axes import AxisNames

#: A name as the pieces between which a block's prefix may end: each up to a separator.
Name = tuple[str, ...]

_PIECE = re.compile(r"(?:\\.|\{[^{}]*\}|[^./])*[./]?", re.DOTALL)


@dataclass(frozen=True)
class Line:
    """A rule."""

    left: Name
    right: Name
    left_axes: str
    right_axes: str
    ending: str

    def text(self, skipped: tuple[int, int] = (0, 0)) -> str:
        """Without the first pieces of each name, which its block has."""
        left, right = quoted(self.left[skipped[0] :]), quoted(self.right[skipped[1] :])
        return f"{left}{self.left_axes} = {right}{self.right_axes}{self.ending}"


class Speller:
    def __init__(self, axes: AxisNames, sources: Iterable[str], targets: Iterable[str]) -> None:
        """`sources` and `targets` are the names of all tensors."""
        self.axes = axes
        self._alike: tuple[dict[str, list[str]], ...] = ({}, {})  # those that differ only in numbers, on each side
        for alike, names in zip(self._alike, (sources, targets), strict=True):
            for name in names:
                alike.setdefault(_unnumbered(name), []).append(name)

    def lines(self, option: Option, ending: str = "") -> list[Line]:
        if option[1:] and (line := self._equal_parts(option)):
            return [line]
        names = [self.axes.of(rule) for rule in option]
        parts = [
            own[rule.stretch.factors[0]] if len(rule.stretch.factors) == 1 else str(rule.stretch.length)
            for rule, own in zip(option, names, strict=True)
            if option[1:]
        ]
        if len(set(parts)) < len(parts):  # a rule knows its own part by its name
            parts = [str(rule.stretch.length) for rule in option]
        return [self._line(rule, names[at], parts[:at], parts[at + 1 :], ending) for at, rule in enumerate(option)]

    def name(self, series: Series, side: int) -> str:
        """For a statement about one side, of which 0 is the source."""
        indices = [f"number{at + 1}" for at in range(len(series.numbers))]
        listed = {name for name, each in zip(indices, series.numbers, strict=True) if self._lists(series, side, each)}
        return quoted(_name(series, [escaped(text) for text in series.texts], indices, listed))

    def _names(self, rule: Rule, names: Mapping[Factor, str], texts: Mapping[int, list[str]]) -> list[Name]:
        """Both sides' names. `texts` replaces those of a side."""
        # A bare placeholder means the words that the other side lists, so either both sides list theirs or neither.
        listed = {
            names[factor]
            for side, view in enumerate(rule.views)
            for factor, numbers in zip(view.indices, view.series.numbers, strict=True)
            if self._lists(view.series, side, numbers)
        }
        return [
            _name(
                view.series,
                texts.get(side) or [escaped(text) for text in view.series.texts],
                [names[factor] for factor in view.indices],
                listed,
            )
            for side, view in enumerate(rule.views)
        ]

    def _lists(self, series: Series, side: int, numbers: Sequence[str]) -> bool:
        """Whether a placeholder must list its numbers: they have gaps, or others have the name too."""
        start = int(numbers[0][:9])
        return list(numbers) != [str(start + step) for step in range(len(numbers))] or self._takes_others(series, side)

    def _takes_others(self, series: Series, side: int) -> bool:
        """Whether a placeholder for any number would match the tensors of another series too."""
        pattern = re.compile("[0-9]+".join(map(re.escape, series.texts)), re.DOTALL)
        alike = self._alike[side][_unnumbered("0".join(series.texts))]
        return sum(map(bool, map(pattern.fullmatch, alike))) > len(series.paths)

    def _line(self, rule: Rule, names: Mapping[Factor, str], before: list[str], after: list[str], ending: str) -> Line:
        def stretch(axis: Axis) -> str:
            own = " ".join(self.axes.state(names[factor], factor.size) for factor in axis.factors)
            others = after if before or after else [self.axes.padding(axis.after)]
            return f"({' + '.join([*before, own, *others])})"

        left, right = self._names(rule, names, {})
        ours, theirs = (self._axes(view, names, stretch) for view in rule.views)
        if rule.is_replicated:
            self.axes.state(names[rank := next(each for each in rule.indices if each.role)], rank.size)
        return _line(left, right, ours, theirs, _arithmetic(rule) + " replicated" * rule.is_replicated + ending)

    def _equal_parts(self, option: Option) -> Line | None:
        """One rule for them all, with a word for each, if they are alike enough."""
        first = option[0]
        side = 1 if first.stretch in first.source.axes else 0  # that of the parts
        parts = [[*rule.views][side].series for rule in option]
        texts = _alternatives(parts)
        if texts is None or len({_form(rule) for rule in option}) > 1:
            return None
        names = self.axes.of(first, is_one_of_equals=True)

        def stretch(axis: Axis) -> str:
            return " ".join(["part", *(names[f] for f in axis.factors if f.size > 1)])

        left, right = self._names(first, names, {side: texts})
        kept = {factor: name for factor, name in names.items() if factor.size > 1}
        ours, theirs = (self._axes(view, kept, stretch) for view in first.views)
        return _line(left, right, ours, theirs, _arithmetic(first))

    def _axes(self, view: View, names: Mapping[Factor, str], stretch: Callable[[Axis], str]) -> str:
        texts = []
        for axis in view.stored:
            factors = [each for each in (*axis.outer, *axis.factors) if each in names]
            for factor in factors[1:]:  # the first follows from the others and the shape
                self.axes.state(names[factor], factor.size)
            words = [names[each] for each in (axis.outer if axis.is_stretch else factors)]
            text = " ".join([*words, stretch(axis)] if axis.is_stretch else words)
            is_one_sum = axis.is_stretch and not words and text.startswith("(")
            texts.append(f"({text})" if " " in text and not is_one_sum else text or "1")
        return f" [{' '.join(texts)}]"


def shared_start(names: Sequence[Sequence[str]]) -> Name:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*names, strict=False))
    return tuple(column[0] for column in columns)


def quoted(name: Name) -> str:
    text = "".join(name)
    outside_braces = re.sub(r"\\.|\{[^{}]*\}", "", text)
    return f'"{text}"' if not text or re.search(r"[\s\[=']|^[#?]", outside_braces) else text


def escaped(text: str) -> str:
    return re.sub(r'[\\{}*"]', r"\\\g<0>", text)


def _unnumbered(name: str) -> str:
    return re.sub("[0-9]+", "0", name)


def _line(left: Name, right: Name, ours: str, theirs: str, ending: str) -> Line:
    """A rule that only renames needs no axes."""
    return Line(left, right, *(("", "") if ours == theirs else (ours, theirs)), ending)


def _name(series: Series, texts: Sequence[str], indices: Sequence[str], listed: set[str]) -> Name:
    def placeholder(name: str, numbers: Sequence[str]) -> str:
        if name in listed:
            return f"{{{name}:{'|'.join(numbers)}}}"
        return f"{{{name}}}" if numbers[0] == "0" else f"{{{name} + {numbers[0]}}}"

    placeholders = [*map(placeholder, indices, series.numbers), ""]
    whole = "".join(text + each for text, each in zip(texts, placeholders, strict=True))
    return tuple(filter(None, _PIECE.findall(whole))) or ("",)


def _alternatives(parts: Sequence[Series]) -> list[str] | None:
    """The texts of the parts' names as one, such as `{part:gate|up}_proj`, if they differ only in one word."""
    columns = list(zip(*(part.texts for part in parts), strict=True))
    differing = [column for column in columns if len(set(column)) > 1]
    if len(differing) != 1:
        return None
    start = re.sub("[A-Za-z]+$", "", "".join(shared_start(differing[0])))
    end = "".join(shared_start([text[len(start) :][::-1] for text in differing[0]]))[::-1]
    end = re.sub("^[A-Za-z]+", "", end)
    words = [text[len(start) : len(text) - len(end)] for text in differing[0]]
    if not all(re.fullmatch(r"[\w.]+", word) for word in words):
        return None
    merged = f"{escaped(start)}{{part:{'|'.join(words)}}}{escaped(end)}"
    return [merged if column is differing[0] else escaped(column[0]) for column in columns]


def _form(rule: Rule) -> object:
    """Equal for the rules of parts that are laid out alike."""
    places = {factor: (at, factor.size) for at, factor in enumerate(rule.source.factors)}
    axes = (tuple(places[f] for f in (*axis.outer, *axis.factors)) for view in rule.views for axis in view.axes)
    return *axes, rule.plus, rule.times


def _arithmetic(rule: Rule) -> str:
    if rule.plus or rule.times == 1:
        return f" plus {rule.plus}" if rule.plus else ""
    for power in (0.5, -0.5) if rule.times > 0 else ():
        size = round(rule.times ** (1 / power))
        if size > 1 and size**power == rule.times:
            return f" times {size} ** {power}"
    return f" times {rule.times:.8g}"
