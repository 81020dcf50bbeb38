"""Which series of the two sides could hold the same elements, going by their shapes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

from .layouts import fused_options, layouts, padded_options, plain_options, sharded_options
from .rules import Option
from .series import Series
from .words import PROJECTIONS, Name, is_fused

Names = Mapping[Series, Name]

_PARTS = 4  # in one fused tensor, at most
_SIBLINGS = 12  # among more, no parts are looked for


@dataclass(eq=False)
class Match:
    """A series of each side, or one and the parts that are fused in it."""

    sources: tuple[Series, ...]
    targets: tuple[Series, ...]
    is_proven: bool = False  # by equal values
    starts_alike: bool = False  # their first values are equal
    doubts: list[str] = field(default_factory=list)  # none if it is certain

    @cached_property
    def options(self) -> list[Option]:
        """The ways in which they could. In the end, the likeliest is first."""
        if self.sources[1:]:
            return [tuple(rule.flipped() for rule in each) for each in fused_options(self.targets[0], self.sources)]
        if self.targets[1:]:
            return fused_options(self.sources[0], self.targets)
        (source,), (target,) = self.sources, self.targets
        if _is_sharded(source, target):
            return plain_options(source, target) or sharded_options(source, target)
        if _is_sharded(target, source):
            return plain_options(source, target) or [(rule.flipped(),) for (rule,) in sharded_options(target, source)]
        if source.size < target.size:
            return [(rule.flipped(),) for (rule,) in padded_options(target, source)]
        return padded_options(source, target) if source.size > target.size else plain_options(source, target)

    @property
    def series(self) -> tuple[Series, ...]:
        return self.sources + self.targets

    @property
    def is_fusion(self) -> bool:
        return len(self.series) > 2

    @property
    def whole(self) -> Series:
        return self.targets[0] if self.sources[1:] else self.sources[0]

    @property
    def parts(self) -> tuple[Series, ...]:
        return self.sources if self.sources[1:] else self.targets


def candidates(sources: Sequence[Series], targets: Sequence[Series], names: Names) -> list[Match]:
    by_size = _by_size(targets)
    found = [
        Match((source,), (target,))
        for source in sources
        for target in by_size.get(source.size, ())
        if layouts(source.shape, len(source.numbers), target.shape, len(target.numbers))
    ]
    others = [Match((whole,), parts) for whole, parts in _fusions(sources, targets, names)]
    others += [Match(parts, (whole,)) for whole, parts in _fusions(targets, sources, names)]
    if any(each.ranks > 1 for each in (*sources, *targets)):
        pairs = ((a, b) for a in sources for b in targets if _is_sharded(a, b) or _is_sharded(b, a))
        others += [Match((a,), (b,)) for a, b in pairs if not plain_options(a, b)]
    return found + [match for match in others if match.options]


def padded_candidates(sources: Sequence[Series], targets: Sequence[Series]) -> list[Match]:
    pairs = ((source, target) for source in sources for target in targets if source.numbers == target.numbers)
    found = (Match((a,), (b,)) for a, b in pairs if a.size / 2 < b.size < a.size * 2 and a.size != b.size)
    return [match for match in found if match.options]


def _is_sharded(pieces: Series, whole: Series) -> bool:
    return pieces.ranks > whole.ranks == 1 and pieces.size in (whole.size, whole.size * pieces.ranks)


def _by_size(series: Sequence[Series]) -> dict[int, list[Series]]:
    found: dict[int, list[Series]] = {}
    for each in series:
        found.setdefault(each.size, []).append(each)
    return found


def _fusions(
    wholes: Sequence[Series], others: Sequence[Series], names: Names
) -> Iterator[tuple[Series, tuple[Series, ...]]]:
    """Sizes add up by chance all the time, so it takes a name such as `qkv`, or too few partners of either size."""
    surplus = Counter(each.size for each in wholes)
    surplus.subtract(each.size for each in others)
    by_size = _by_size([each for each in wholes if each.size and (surplus[each.size] > 0 or is_fused(names[each]))])
    for parts in dict.fromkeys(_sibling_sets(others, names)) if by_size else ():
        for whole in by_size.get(sum(part.size for part in parts), ()):
            if is_fused(names[whole]) or all(surplus[part.size] < 0 for part in parts):
                yield whole, parts


def _sibling_sets(series: Sequence[Series], names: Names) -> Iterator[tuple[Series, ...]]:
    """Tensors of one module, or the weights or the biases of its children, in the order that fusing usually has."""

    def usual_order(each: Series) -> tuple[int, int]:
        said = names[each].words | (names[each].hints & {*PROJECTIONS})
        return next((at for at, word in enumerate(PROJECTIONS) if word in said), 0), each.position

    families: dict[object, list[Series]] = {}
    for each in sorted((each for each in series if each.size), key=usual_order):
        parts = names[each].parts
        families.setdefault((parts[:-1], each.numbers), []).append(each)
        families.setdefault((parts[:-2], parts[-1], each.numbers), []).append(each)
    for siblings in families.values():
        for count in range(2, _PARTS + 1) if len(siblings) <= _SIBLINGS else ():
            yield from combinations(siblings, count)
