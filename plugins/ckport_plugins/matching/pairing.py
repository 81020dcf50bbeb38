"""The steps of pairing, in order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from ckport import Path, Tensor

from .candidates import Match, Names, candidates, padded_candidates
from .choosing import choose, rank_options, words_of
from .doubts import doubt_layouts
from .rivals import doubt_partners
from .series import Series, fold
from .values import prove
from .words import read_names

_UNFOLDED = 500  # tensors on a side that are paired one by one, at most
_HINTED = 1000  # series on a side; a hint for more is not worth the wait


@dataclass(frozen=True)
class Pairing:
    matches: list[Match]  # in the source's order
    sources: list[Series]  # that are left over
    targets: list[Series]
    names: Names


def pair(
    source: Mapping[Path, Tensor], target: Mapping[Path, Tensor], *, by_values: bool, head_dim: int | None = None
) -> Pairing:
    """Each match has its doubts, and one without any is certain. Only `by_values` reads tensors."""
    first, found = _round(fold(source), fold(target), by_values)
    doubt_partners(first.matches, found, first.names)
    padded = _padded(first)
    second = _one_by_one(padded, by_values)
    for match in padded.matches:
        match.doubts.append("One side is longer. Its end is taken for padding, which is dropped or filled with zeros.")
    for match in (match for match in second.matches if not match.is_proven):
        match.doubts.append("The two sides arrange their layers differently.")
    matches, names = first.matches + padded.matches + second.matches, {**first.names, **second.names}
    rank_options(matches, names)
    doubt_layouts(matches, names, head_dim)
    for match in matches if second.sources and second.targets else ():
        shared = words_of(match.sources, names) & words_of(match.targets, names) - {"weight", "bias"}
        if not (match.is_proven or match.doubts or shared):
            match.doubts.append("Only the shapes support this, and each side has tensors that the other lacks.")
    matches.sort(key=lambda match: match.sources[0].position)
    return Pairing(matches, second.sources, second.targets, names)


def pair_paths(source: Mapping[Path, Tensor], target: Mapping[Path, Tensor]) -> Iterator[tuple[Path, Path]]:
    """The likeliest partners, certain or not, for `like`. A stacked or fused tensor has several."""
    sources, targets = fold(source), fold(target)
    if max(len(sources), len(targets)) > _HINTED:
        return
    first, _ = _round(sources, targets, by_values=False)
    for match in first.matches + _one_by_one(first, by_values=False).matches:
        for ours, theirs in product(match.sources, match.targets):
            # Where one side stacks what the other numbers, each of its tensors stands for several in a row.
            count = max(len(ours.paths), len(theirs.paths))
            for at in range(count):
                yield ours.paths[at * len(ours.paths) // count], theirs.paths[at * len(theirs.paths) // count]


def _round(sources: Sequence[Series], targets: Sequence[Series], by_values: bool) -> tuple[Pairing, list[Match]]:
    """What is chosen, and from which candidates."""
    names = read_names(list(sources)) | read_names(list(targets))
    found = candidates(sources, targets, names)
    if by_values:
        prove(found)
    return _without(choose(found, sources, targets, names), sources, targets, names), found


def _padded(first: Pairing) -> Pairing:
    """Pair the tables that are left, if they differ only in length."""
    tables = {"embedding", "head"}
    sources, targets = ([s for s in side if first.names[s].words & tables] for side in (first.sources, first.targets))
    matches = choose(padded_candidates(sources, targets), sources, targets, first.names)
    return _without(matches, first.sources, first.targets, first.names)


def _without(matches: list[Match], sources: Sequence[Series], targets: Sequence[Series], names: Names) -> Pairing:
    taken = {series for match in matches for series in match.series}
    return Pairing(matches, [s for s in sources if s not in taken], [s for s in targets if s not in taken], names)


def _one_by_one(first: Pairing, by_values: bool) -> Pairing:
    """Pair what is left without folding it, since one side's `layers.0` and `layers.1` may be `fc1` and `fc2`."""
    members = {series: series.members() for series in (*first.sources, *first.targets)}
    sources, targets = (
        [each for series in side for each in members[series]] for side in (first.sources, first.targets)
    )
    if not any(series.numbers for series in members) or max(len(sources), len(targets)) > _UNFOLDED:
        return Pairing([], first.sources, first.targets, {})
    second, _ = _round(sources, targets, by_values)
    unpaired = {*second.sources, *second.targets}

    def refolded(side: list[Series]) -> list[Series]:
        left = {series: [each for each in members[series] if each in unpaired] for series in side}
        return [each for series in side for each in ([series] if left[series] == members[series] else left[series])]

    return Pairing(second.matches, refolded(first.sources), refolded(first.targets), second.names)
