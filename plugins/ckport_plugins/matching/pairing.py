"""The steps of pairing, in order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from ckport import Path, Tensor

from .candidates import Match, Names, candidates
from .choosing import choose, rank_options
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
    second, found = _one_by_one(first, by_values)
    matches, names = first.matches + second.matches, {**first.names, **second.names}
    for match in second.matches:
        match.doubts += [] if match.is_proven else ["The two sides arrange their layers differently."]
    rank_options(matches, names)
    doubt_layouts(matches, names, head_dim)
    if second.sources and second.targets:
        for match in (match for match in matches if not match.is_proven and not match.doubts):
            if len(names[match.sources[0]].words & names[match.targets[0]].words - {"weight", "bias"}) == 0:
                match.doubts.append("Only the shapes support this, and each side has tensors that the other lacks.")
    matches.sort(key=lambda match: match.sources[0].position)
    return Pairing(matches, second.sources, second.targets, names)


def pair_paths(source: Mapping[Path, Tensor], target: Mapping[Path, Tensor]) -> Iterator[tuple[Path, Path]]:
    """The likeliest partners, certain or not, for `like`. A stacked or fused tensor has several."""
    sources, targets = fold(source), fold(target)
    if max(len(sources), len(targets)) > _HINTED:
        return
    first, _ = _round(sources, targets, by_values=False)
    for match in first.matches + _one_by_one(first, by_values=False)[0].matches:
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
    matches = choose(found, sources, targets, names)
    taken = {series for match in matches for series in match.series}
    sources, targets = ([each for each in side if each not in taken] for side in (sources, targets))
    return Pairing(matches, sources, targets, names), found


def _one_by_one(first: Pairing, by_values: bool) -> tuple[Pairing, list[Match]]:
    """Pair what is left without folding it, since one side's `layers.0` and `layers.1` may be `fc1` and `fc2`."""
    members = {series: series.members() for series in (*first.sources, *first.targets)}
    sources, targets = (
        [each for series in side for each in members[series]] for side in (first.sources, first.targets)
    )
    if not any(series.numbers for series in members) or max(len(sources), len(targets)) > _UNFOLDED:
        return Pairing([], first.sources, first.targets, {}), []
    second, found = _round(sources, targets, by_values)
    unpaired = {*second.sources, *second.targets}

    def refolded(side: list[Series]) -> list[Series]:
        left = {series: [each for each in members[series] if each in unpaired] for series in side}
        return [each for series in side for each in ([series] if left[series] == members[series] else left[series])]

    return Pairing(second.matches, refolded(first.sources), refolded(first.targets), second.names), found
