"""The text of a draft: rules in blocks by layer, with each doubt as a choice."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from ckport import Checkpoint
from ckport.text import some

from ...matching import Match, Pairing, name_of, pair
from .axes import AxisNames
from .leftovers import copy_for, original_of, set_aside
from .spelling import Line, Name, Speller, escaped, quoted, shared_start

_ALTERNATIVES = 8  # that are shown for one choice
_VALUES = 20  # of the template's plain values, which no rule can give, that are listed
_WIDTH = 116

_HOW_TO_SETTLE = """\
# Each line that starts with ? is a guess, and the map refuses to run until there are none. If the guess is right,
# delete the ?. Otherwise correct it, or take one of the alternatives beneath it."""
_UNPROVEN = "# Names and shapes cannot show everything, so compare the outputs of the two models."


@dataclass(frozen=True)
class Draft:
    lines: list[str]
    summary: str


@dataclass(frozen=True)
class _Entry:
    """The rules of one match."""

    guess: list[Line]
    doubts: list[str]
    alternatives: list[list[Line]] = field(default_factory=list)

    def text(self, skipped: tuple[int, int]) -> Iterator[str]:
        yield from _comment(" ".join(self.doubts))
        yield from (f"{'? ' if self.doubts else ''}{line.text(skipped)}" for line in self.guess)
        for lines in self.alternatives:
            yield from (f"#   {'  ' if at else 'or'} {line.text(skipped)}" for at, line in enumerate(lines))


def draft(source: Checkpoint, template: Checkpoint, *, by_values: bool, head_dim: int | None = None) -> Draft:
    ours, left_out = set_aside(source.tensors, template.tensors)
    theirs, unfilled = set_aside(template.tensors, source.tensors)
    pairing = pair(ours, theirs, by_values=by_values, head_dim=head_dim)
    axes = AxisNames([match.options[0][0] for match in pairing.matches], pairing.names)
    speller = Speller(axes, map(name_of, source.tensors), map(name_of, template.tensors))
    copied = {target: match for target in pairing.targets if (match := copy_for(target, pairing))}
    entries = [_entry(match, speller) for match in pairing.matches]
    entries += [_entry(match, speller, " copy") for match in copied.values()]
    lacking = [speller.name(target, 1) for target in pairing.targets if target not in copied]
    lacking += [quoted((name,)) for _, name in unfilled]
    values = (path for path, leaf in template.items() if isinstance(leaf, int | float | str))
    lacking += [quoted((escaped(name_of(path)),)) for path in islice(values, _VALUES)]
    body = [
        *_blocks(entries),
        [f"{keyword} left {quoted((name,))}" for keyword, name in left_out],
        list(_spare(pairing, speller)),
        list(_lacking(lacking)),
    ]
    choices = sum(line.lstrip().startswith("?") for lines in body for line in lines)
    header = [f"# {source.metadata.source or 'source'} = {template.metadata.source or 'template'}"]
    header += _HOW_TO_SETTLE.splitlines() if choices else []
    header += [] if all(match.is_proven for match in pairing.matches) else [_UNPROVEN]
    sections = [[*header, *_casts(pairing.matches), "version 1"], axes.statements, *body]
    lines = [line for section in sections if section for line in ("", *section)][1:]
    return Draft(lines, _summary([*pairing.matches, *copied.values()], len(template.tensors), choices))


def _entry(match: Match, speller: Speller, ending: str = "") -> _Entry:
    guess, *others = (speller.lines(option, ending) for option in match.options[: _ALTERNATIVES + 1])
    return _Entry(guess, match.doubts, others)


def _blocks(entries: Sequence[_Entry]) -> Iterator[list[str]]:
    """What is not part of a layer, and then a block for each list of layers."""
    blocks: dict[tuple[Name, Name], list[_Entry]] = {((), ()): []}
    for entry in entries:
        blocks.setdefault((_layer(entry.guess[0].left), _layer(entry.guess[0].right)), []).append(entry)
    for key, members in blocks.items():
        lines = [line for entry in members for line in entry.guess]
        if key == ((), ()) or not lines[1:]:
            yield [text for entry in members for text in entry.text((0, 0))]
            continue
        left, right = _prefix([line.left for line in lines]), _prefix([line.right for line in lines])
        rules = (f"  {text}" for entry in members for text in entry.text((len(left), len(right))))
        yield [f"in {quoted(left)} = {quoted(right)}", *rules]


def _layer(name: Name) -> Name:
    """Up to the number of its layer."""
    return next((name[: at + 1] for at, piece in enumerate(name[:-1]) if "{layer" in piece), ())


def _prefix(names: list[Name]) -> Name:
    return shared_start([name[:-1] for name in names])


def _spare(pairing: Pairing, speller: Speller) -> Iterator[str]:
    unpaired = []
    for series in pairing.sources:
        if series.numbers or (match := original_of(series, 0, pairing)) is None:
            unpaired.append(series)
            continue
        (original,) = match.sources
        tie = f"tie left {speller.name(series, 0)} = {speller.name(original, 0)}"
        yield tie if original.tensors == series.tensors else f"? {tie}  # a copy, going by its name"
    if unpaired:
        yield "# The template has no place for these."
    yield from (f"? drop left {speller.name(series, 0)}  # {series.tensors[0]}" for series in unpaired)


def _lacking(names: list[str]) -> Iterator[str]:
    if names:
        yield "# The source has nothing for these. After the map, -t 'merge TEMPLATE' takes them from the template."
    yield from (f"? ignore right {name}" for name in names)


def _casts(matches: Sequence[Match]) -> Iterator[str]:
    kinds = ((match.sources[0].tensors[0].dtype, match.targets[0].tensors[0].dtype) for match in matches)
    if wanted := sorted({theirs for ours, theirs in kinds if ours != theirs}):
        yield f"# The template has {some(wanted)} where the source does not, so add -t 'cast {wanted[0]}'."


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)]


def _summary(matches: Sequence[Match], total: int, choices: int) -> str:
    def count(some_matches: Iterator[Match]) -> int:
        return sum(len(target.paths) for match in some_matches for target in match.targets)

    certain, guessed = count(m for m in matches if not m.doubts), count(m for m in matches if m.doubts)
    proven, unpaired = count(m for m in matches if m.is_proven and not m.doubts), total - certain - guessed
    facts = f"{certain:,} paired{f' ({proven:,} by equal values)' * bool(proven)}, {guessed:,} guessed"
    advice = f" Resolve the {choices:,} lines that start with ?." if choices > 1 else " Resolve the line with a ?."
    return f"Of the template's {total:,} tensors: {facts}, {unpaired:,} without a source.{advice if choices else ''}"
