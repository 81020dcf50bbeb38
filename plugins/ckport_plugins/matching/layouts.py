"""The ways in which one shape may be another: transposed, split into heads, stacked or fused."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations, islice, product

from .rules import Axis, Factor, Option, Rule, View
from .series import Series, Shape

#: Some axes of one side that together are one of the other's.
_Group = tuple[tuple[int, ...], tuple[int, ...]]
Layout = tuple[_Group, ...]

_MERGED = 3  # axes in one, at most
_SEARCHED = 720  # layouts; a tensor of ten equal axes has millions


def plain_options(source: Series, target: Series) -> list[Option]:
    found = layouts(source.shape, len(source.numbers), target.shape, len(target.numbers))
    return [(_rule(source, source.shape, target, layout),) for layout in found]


def fused_options(whole: Series, parts: Sequence[Series]) -> list[Option]:
    """The rules from a tensor to parts that follow each other along one of its axes."""
    options = []
    for axis in range(len(whole.numbers), len(whole.shape)):
        row = whole.size // whole.shape[axis]
        if any(part.size % row for part in parts):
            continue
        lengths = [part.size // row for part in parts]
        ways = [_stretches(whole, axis, sum(lengths[:at]), lengths[at], part) for at, part in enumerate(parts)]
        for layout, first in ways[0].items() if all(ways) else ():
            alike = [_laid_out_like(first, layout, rules) for rules in ways]
            options += [tuple(filter(None, alike))] if all(alike) else []
    fewest = min((len(option[0].features) for option in options), default=0)
    return [option for option in options if len(option[0].features) == fewest]


def sharded_options(pieces: Series, whole: Series) -> list[Option]:
    """The rules from the pieces of tensor-parallel ranks to the tensor that they make, or that each is a copy of."""
    rank, shape, indices = Factor(pieces.ranks, "rank"), pieces.shape[1:], len(pieces.numbers) - 1

    def rules(own: Shape) -> Iterator[Rule]:
        return (_rule(pieces, own, whole, each) for each in layouts(own, indices, whole.shape, len(whole.numbers)))

    def with_rank(rule: Rule, axes: Sequence[Axis]) -> Option:
        return (Rule(View(pieces, (Axis((rank,)), *axes)), rule.target),)

    if pieces.size != whole.size:
        return [with_rank(rule, rule.source.axes) for rule in rules(shape)]
    options = []
    for axis in range(indices, len(shape)):
        for rule in rules((*shape[:axis], shape[axis] * rank.size, *shape[axis + 1 :])):
            cut = rule.source.axes[axis].factors[0]
            if cut.size % rank.size == 0 and cut not in rule.target.indices:
                piece = Factor(cut.size // rank.size, "piece")
                rule = rule.substitute(cut, (piece,), (rank, piece))
                options.append(with_rank(rule, rule.source.axes))
    return options


def padded_options(longer: Series, shorter: Series) -> list[Option]:
    """The rules from a tensor to one that lacks the end of one axis, as with a vocabulary that is rounded up."""
    options: list[Option] = []
    for axis in range(len(longer.numbers), len(longer.shape)):
        length, remainder = divmod(shorter.size, longer.size // longer.shape[axis])
        if not remainder and length in shorter.tensors[0].shape:
            options += zip(_stretches(longer, axis, 0, length, shorter).values())
    return options


@lru_cache(maxsize=4096)
def layouts(left: Shape, left_indices: int, right: Shape, right_indices: int) -> list[Layout]:
    """The simplest layouts. The first `indices` axes of a shape are numbers in a name, which are never merged.

    >>> layouts((32, 24), 0, (24, 4, 8), 0)
    [(((0,), (1, 2)), ((1,), (0,)))]
    """
    if 0 in left or 0 in right:
        return [tuple(((axis,), (axis,)) for axis in range(len(left)))] if left == right else []
    if left_indices == right_indices and (convolutions := _convolutions(left, right, left_indices)):
        return convolutions

    def search(ours: tuple[int, ...], theirs: tuple[int, ...]) -> Iterator[Layout]:
        if not ours or not theirs:
            yield from [()] if ours == theirs else []
            return
        groups: list[_Group] = [((ours[0],), some) for some in _subsets(theirs, _MERGED)]
        groups += [((ours[0], *more), (axis,)) for more in _subsets(ours[1:], _MERGED - 1) for axis in theirs]
        for own, other in groups:
            merges_index = len(own + other) > 2 and (own[0] < left_indices or other[0] < right_indices)
            if not merges_index and math.prod(left[at] for at in own) == math.prod(right[at] for at in other):
                rest = tuple(at for at in ours if at not in own), tuple(at for at in theirs if at not in other)
                yield from (((own, other), *tail) for tail in search(*rest))

    def simplicity(layout: Layout) -> tuple[int, int]:
        """Layers that are numbered on both sides are the same layers, and axes that can stay whole do."""
        return sum(own == other and own[0] < min(left_indices, right_indices) for own, other in layout), len(layout)

    ours, theirs = (tuple(axis for axis, size in enumerate(shape) if size > 1) for shape in (left, right))
    found = list(islice(search(ours, theirs), _SEARCHED))
    simplest = max(map(simplicity, found), default=None)
    return [layout for layout in found if simplicity(layout) == simplest]


def _convolutions(left: Shape, right: Shape, indices: int) -> list[Layout]:
    """The layouts that keep a kernel's axes of space together and in order, before or after its two of channels."""
    rank = len(left)
    if rank != len(right) or rank - indices < 4:
        return []
    # The two axes of channels, and then those of space.
    as_torch, as_flax = tuple(range(indices, rank)), (rank - 2, rank - 1, *range(indices, rank - 2))
    found: dict[Layout, None] = {}
    for own, (a, b, *space) in product((as_torch, as_flax), repeat=2):
        sides = {left[axis] for axis in own[2:]}
        if len(sides) > 1 or left[own[0]] == left[own[1]] < min(sides):
            continue  # these are the channels, not the space
        if own == (a, b, *space) == as_flax and min(sides) % 2 == 0:
            continue  # these may as well be layers and experts, which one side could have the other way round
        for other in ((a, b, *space), (b, a, *space)):
            pairs = [*((axis, axis) for axis in range(indices)), *sorted(zip(own, other, strict=True))]
            if all(left[i] == right[j] for i, j in pairs):
                found[tuple(((i,), (j,)) for i, j in pairs if left[i] > 1)] = None
    return list(found)


def _subsets(axes: tuple[int, ...], most: int) -> Iterator[tuple[int, ...]]:
    for count in range(1, most + 1):
        yield from combinations(axes, count)


def _rule(source: Series, shape: Shape, target: Series, layout: Layout) -> Rule:
    ours, theirs = [Axis(())] * len(shape), [Axis(())] * len(target.shape)
    for own, other in layout:
        many, one, sizes = (ours, theirs, shape) if own[1:] else (theirs, ours, target.shape)
        apart, (together,) = (own, other) if own[1:] else (other, own)
        factors = tuple(Factor(sizes[axis]) for axis in apart)
        one[together] = Axis(factors)
        for axis, factor in zip(apart, factors, strict=True):
            many[axis] = Axis((factor,))
    return Rule(View(source, tuple(ours)), View(target, tuple(theirs)))


def _stretches(whole: Series, axis: int, start: int, length: int, part: Series) -> dict[Layout, Rule]:
    shape = (*whole.shape[:axis], length, *whole.shape[axis + 1 :])
    rules = {}
    for layout in layouts(shape, len(whole.numbers), part.shape, len(part.numbers)):
        rule = _rule(whole, shape, part, layout)
        if set(rule.source.axes[axis].factors) & set(rule.indices):
            continue  # parts lie side by side within a layer
        axes, part_axes = list(rule.source.axes), list(rule.target.axes)
        if length == 1 and rule.target.stored:  # a stretch is known by its factor, so it needs one
            one, first = Factor(1), len(part.numbers)
            axes[axis], part_axes[first] = Axis((one,)), Axis((one, *part_axes[first].factors))
        axes[axis] = replace(axes[axis], before=start, after=whole.shape[axis] - start - length)
        rules[layout] = Rule(View(whole, tuple(axes)), View(part, tuple(part_axes)))
    return rules


def _laid_out_like(model: Rule, layout: Layout, rules: dict[Layout, Rule]) -> Rule | None:
    """A part with one head has fewer axes than the others, but is transposed if they are."""
    return rules.get(layout) or next(
        (each for each in rules.values() if each.is_transposed == model.is_transposed), None
    )
