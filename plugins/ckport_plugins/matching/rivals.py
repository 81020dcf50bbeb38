"""Whether a match's series could as well belong to others of their size."""

from collections.abc import Iterator, Sequence

from ckport.text import some

from .candidates import Match, Names
from .choosing import words_of
from .series import Series
from .words import IN_A_LAYER, contradict

Evidence = frozenset[object]


def doubt_partners(chosen: Sequence[Match], candidates: Sequence[Match], names: Names) -> None:
    """Doubt each match unless, for every rival, something speaks for the match and nothing for the rival."""
    owners = {series: match for match in chosen for series in match.series}
    # For each match, the other targets that its source could have, and the other sources for its target.
    targets, sources = ({match: list[Series]() for match in chosen} for _ in range(2))
    for crossed in (each for each in candidates if not each.is_fusion):
        (source,), (target,) = crossed.sources, crossed.targets
        if owners.get(source) is owners.get(target):
            continue
        for own, other, rivals in ((source, target, targets), (target, source, sources)):
            match, rival = owners.get(own), owners.get(other)
            if match and not _is_beaten(match, rival, crossed, own is source, names):
                rivals[match].append(other)
    for match in chosen:
        match.doubts += _doubts(match, targets[match] or sources[match], names)


def _doubts(match: Match, rivals: list[Series], names: Names) -> Iterator[str]:
    if rivals:
        # Within a layer, the end of a name is enough.
        ends = (each.texts[-1].lstrip("./") or each.name for each in rivals)
        yield f"By shape it could also be {some(dict.fromkeys(ends), 4)}."
    if not match.is_proven and contradict(words_of(match.sources, names), words_of(match.targets, names)):
        yield "The shapes fit, but the names suggest different things."


def _is_beaten(match: Match, rival: Match | None, crossed: Match, from_source: bool, names: Names) -> bool:
    """`crossed` pairs a series of `match` with one of `rival`, or with one that is left over."""
    if match.is_proven or (rival and rival.is_proven):
        return True  # if `crossed` is proven too, the two hold the same values, and either will do
    own, other = (*crossed.sources, *crossed.targets) if from_source else (*crossed.targets, *crossed.sources)
    partners = match.targets if from_source else match.sources
    others_partners = () if rival is None else rival.sources if from_source else rival.targets
    if contradict(names[own].words, names[other].words) and not contradict(names[own].words, words_of(partners, names)):
        return True
    own_is, partner_is, other_is = (IN_A_LAYER in names[each].hints for each in (own, partners[0], other))
    if own_is == other_is != partner_is:
        return False  # a model's `output` is no layer's
    # What sets each of the two apart from the other, on this side and on that.
    a, a2, b, b2 = (_evidence(each, names) for each in ((own,), others_partners, partners, (other,)))
    a, a2, b, b2 = a - a2, a2 - a, b - b2, b2 - b
    if a & b2 or a2 & b or not (a & b or a2 & b2):
        return False
    if all("norm" in words_of(each.series if each else (other,), names) for each in (match, rival)):
        # One codebase's norm after attention is another's before the MLP, so no mere likeness of names will do.
        return (a == b and a2 == b2) or names[own].company != names[other].company
    return True


def _evidence(series: Sequence[Series], names: Names) -> Evidence:
    return names[series[0]].evidence if len(series) == 1 else words_of(series, names)
