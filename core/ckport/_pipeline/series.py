"""Numbered names, and what they say: a step of a run, a piece of a checkpoint, or neither for sure."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .._errors import Error
from .._plugins.contract import Step
from .._plugins.registry import FormatEntry
from .._storage.location import Location
from . import sniffing

if TYPE_CHECKING:
    from .context import Context

Number = int | float

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_SUFFIX = r"(?P<suffix>(?:\.[A-Za-z]\w*)*)"
# A minus is a sign only where it cannot be the prefix's own hyphen: model_-3, but ckpt-10.
_NAME = re.compile(rf"(?P<prefix>.*?)(?P<number>(?:(?<![^_=-])-)?{_NUMBER}){_SUFFIX}")
# In epoch=1-step=400-loss=0.5 the last number is not the step.
_FIELD = re.compile(rf"(?:(?P<counter>step|iter[a-z]*|epoch)[=_-]?|(?:loss|acc[a-z]*)[_-]?|=)(?P<number>{_NUMBER})")
_STEP_WORD = r"(checkpoint|ckpt|chkpt|step|epoch|iter\w*|model)"
_NO_STEP = re.compile(r"(^|[._-])(tmp|temp|partial|part|incomplete|lock)($|[._-])|^\.|^__|\d-of-\d")
#: Prefixes that count nothing but the progress of training.
_COUNTS_STEPS = re.compile(
    r"#|(checkpoint|ckpt|chkpt|steps?|epoch|(?<![a-z])iter[a-z]*|snapshot|episode|update)[._=-]?$", re.IGNORECASE
)
#: Prefixes that trainers use for steps, and a few libraries for shards.
_USUALLY_STEPS = re.compile(r"(model[._=-]?)?", re.IGNORECASE)
_PIECE = re.compile(r"(?<![a-z])(rank|shard|part|partition|consolidated|tp|pp)[._=-]?(?P<number>\d+)", re.IGNORECASE)
_SAMPLED = 3  # the newest members may be damaged, but a series of logs may be long


class Name(NamedTuple):
    """A name of the form PREFIX NUMBER SUFFIX."""

    prefix: str
    digits: str
    suffix: str

    @property
    def number(self) -> Number:
        return parse_number(self.digits)


def parse_number(text: str) -> Number:
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def parse_name(name: str) -> Name | None:
    match = _NAME.fullmatch(name) if len(name) < 256 and not _NO_STEP.search(name) else None
    if match is None:
        return None
    prefix, fields = match["prefix"], list(_FIELD.finditer(name.lower()))
    counters = sorted((field for field in fields if field["counter"]), key=lambda field: field["counter"] == "epoch")
    if counters and len(fields) > 1:
        series = _FIELD.sub(lambda field: field[0].removesuffix(field["number"]) + "#", name.lower())
        return Name(series.removesuffix(match["suffix"].lower()), counters[0]["number"], match["suffix"])
    # resnet18 and resnet50 are not two steps of a run.
    if prefix[-1:].isalpha() and not re.search(rf"{_STEP_WORD}$", prefix, re.IGNORECASE):
        return None
    return Name(prefix, match["number"], match["suffix"])


def number_in(name: str) -> Number | None:
    """The step that a checkpoint's own name tells, when it is opened alone."""
    parsed = parse_name(name)
    if parsed is None or not re.search(rf"^$|#|{_STEP_WORD}[._=-]?$", parsed.prefix, re.IGNORECASE):
        return None
    return parsed.number


def other_pieces(place: Location) -> list[str]:
    """The names beside `place` that differ from it only in a rank's or a shard's number."""
    for match in _PIECE.finditer(place.name):
        before, after = place.name[: match.start("number")], place.name[match.end("number") :]
        sibling = re.compile(rf"{re.escape(before)}(\d+){re.escape(after)}")
        numbers = {name: int(found[1]) for name in place.parent.names() if (found := sibling.fullmatch(name))}
        # lora_rank_8 and lora_rank_16 are two adapters, and tp1 and tp2 two exports.
        may_count_from_one = match[1].lower() not in ("tp", "pp")
        if len(numbers) > 1 and (0 in numbers.values() or (may_count_from_one and _counts_up(numbers.values()))):
            return [name for name in numbers if name != place.name]
    return []


def _counts_up(numbers: Collection[Number | None]) -> bool:
    """Whether the numbers are 0, 1, 2… or 1, 2, 3…, as those of a checkpoint's pieces are."""
    count = len(numbers)
    return count > 1 and set(numbers) in (set(range(count)), set(range(1, count + 1)))


@dataclass
class Series:
    """The entries of a directory that differ only in their number, newest first."""

    prefix: str
    suffix: str
    steps: list[Step]
    width: int  # the digits that numbers are padded to
    format: FormatEntry

    @property
    def is_named_as_steps(self) -> bool:
        """False for the likes of fold_1 and resnet_50, which may be steps or separate models."""
        if not self.prefix and self.steps[0].location.is_dir():  # 1/ and 2/ are as often seeds or versions
            return self.format.step_name == "{}"
        return bool(_COUNTS_STEPS.search(self.prefix) or _USUALLY_STEPS.fullmatch(self.prefix))

    @property
    def may_be_pieces(self) -> bool:
        """Whether only the members' contents can tell that they are not the pieces of one checkpoint."""
        return not _COUNTS_STEPS.search(self.prefix) and _counts_up([step.number for step in self.steps])

    def name(self, step: Number) -> str:
        digits = f"{step:0{self.width}d}" if isinstance(step, int) else str(step)
        return f"{self.prefix}{digits}{self.suffix}"

    def __str__(self) -> str:
        return f"{self.prefix}*{self.suffix}"


def all_series(directory: Location, context: Context) -> list[Series]:
    """The numbered series that hold checkpoints of any format."""
    groups: dict[tuple[str, str], list[tuple[Name, Location]]] = {}
    for name in directory.names():
        if (parsed := parse_name(name)) is not None:
            groups.setdefault((parsed.prefix, parsed.suffix), []).append((parsed, directory._fresh() / name))
    found = []
    for (prefix, suffix), members in groups.items():
        members.sort(key=lambda member: -member[0].number)
        if (format := _format_among([place for _, place in members], context)) is not None:
            steps = [Step(name.number, place, series=prefix) for name, place in members]
            padded = [name.digits for name, _ in members if re.fullmatch(r"0\d+", name.digits)]
            found.append(Series(prefix, suffix, steps, max(map(len, padded), default=0), format))
    return found


def _format_among(members: list[Location], context: Context) -> FormatEntry | None:
    sample = members if len(members) <= _SAMPLED else [*members[:_SAMPLED], members[-1]]
    for place in sample:
        try:
            identified = sniffing.identify(place, context)
        except Error:
            continue
        if identified is not None:
            return identified[0]
    return None


def one_series(series: list[Series], prefix: str | None) -> Series | None:
    if prefix is not None:
        exact = [each for each in series if each.prefix == prefix]
        series = exact or [each for each in series if each.prefix.rstrip("._-") == prefix]
    if len(series) > 1:
        raise several([str(each) for each in series], [each.prefix for each in series])
    return next(iter(series), None)


def several(names: list[str], prefixes: list[str]) -> Error:
    remedy = f"the option prefix=, as in 'prefix={prefixes[0]}'" if len(set(prefixes)) > 1 else "the format's name"
    return Error(f"it holds several series of steps: {', '.join(names)}. Choose one by {remedy}.")
