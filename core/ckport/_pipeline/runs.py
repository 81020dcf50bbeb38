"""Run directories: finding their steps, choosing one, naming the next, and pruning."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .._errors import Error, some
from .._plugins.calling import Bound
from .._plugins.contract import Step
from .._plugins.registry import FormatEntry
from .._storage.location import Location
from . import sniffing

if TYPE_CHECKING:
    from .context import Context

Number = int | float
#: A number, "latest", or a label such as "best".
Choice = Number | str | None

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_SUFFIX = r"(?P<suffix>(?:\.[A-Za-z]\w*)*)"
# A minus is a sign only where it cannot be the prefix's own hyphen: model_-3, but ckpt-10.
_NAME = re.compile(rf"(?P<prefix>.*?)(?P<number>(?:(?<![^_=-])-)?{_NUMBER}){_SUFFIX}")
# In epoch=1-step=400-loss=0.5 the last number is not the step.
_FIELD = re.compile(rf"(?:(?P<counter>step|iter[a-z]*|epoch)[=_-]?|(?:loss|acc[a-z]*)[_-]?|=)(?P<number>{_NUMBER})")
_STEP_WORD = r"(checkpoint|ckpt|chkpt|step|epoch|iter\w*|model)"
_NO_STEP = re.compile(r"(^|[._-])(tmp|temp|partial|part|incomplete|lock)($|[._-])|^\.|^__|\d-of-\d")
_BEST = re.compile(r"(^|[._-])best($|[._-])")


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


@dataclass
class Series:
    """The entries of a directory that differ only in their number, newest first."""

    prefix: str
    suffix: str
    steps: list[Step]
    width: int  # the digits that numbers are padded to
    format: FormatEntry

    def name(self, step: Number) -> str:
        return (
            f"{self.prefix}{step:0{self.width}d}{self.suffix}"
            if isinstance(step, int)
            else f"{self}".replace("*", f"{step}")
        )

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
        for _, place in members[:3] + members[3:][-1:]:  # the newest may be damaged, and logs may be many
            try:
                identified = sniffing.identify(place, context)
            except Error:
                continue
            if identified is not None:
                steps = [Step(name.number, place, series=prefix) for name, place in members]
                width = max((len(name.digits) for name, _ in members if re.fullmatch(r"0\d+", name.digits)), default=0)
                found.append(Series(prefix, suffix, steps, width, identified[0]))
                break
    return found


def one_series(series: list[Series], prefix: str | None) -> Series | None:
    if prefix is not None:
        exact = [each for each in series if each.prefix == prefix]
        series = exact or [each for each in series if each.prefix.rstrip("._-") == prefix]
    if len(series) > 1:
        raise _several([str(each) for each in series], [each.prefix for each in series])
    return next(iter(series), None)


def _several(names: list[str], prefixes: list[str]) -> Error:
    remedy = f"the option prefix=, as in 'prefix={prefixes[0]}'" if len(set(prefixes)) > 1 else "the format's name"
    return Error(f"it holds several series of steps: {', '.join(names)}. Choose one by {remedy}.")


@dataclass
class Run:
    steps: list[Step]  # the preferred one first
    format: FormatEntry | None  # the format whose own layout it is; otherwise each step is sniffed

    def candidates(self, choice: Choice) -> list[Step]:
        """The steps that may serve, in the order to try them."""
        if choice in (None, "all"):
            return [step for step in self.steps if step.label == self.steps[0].label]
        if not isinstance(choice, str):
            return [step for step in self.steps if step.number == choice][:1] or [
                step for step in self.steps if step.number is None and step.label is None
            ]
        labelled = [step for step in self.steps if step.label == choice]
        return labelled or [step for step in self.steps if step.label is None and choice == "latest"]

    def lacks(self, choice: Choice) -> Error:
        names = dict.fromkeys(each for step in self.steps for each in (step.number, step.label) if each is not None)
        return Error(
            f"it has no step {choice}. " + (f"Choose from {some(names, 12)}." if names else "Leave out --step.")
        )


def find_run(directory: Location, wanted: Bound | None, prefix: str | None, context: Context) -> Run | None:
    """The steps of a directory: in a format's own layout if one knows it, or else by their numbered names."""
    if wanted is not None and wanted.has("steps"):
        listings = [(wanted.entry, list(wanted.call("steps", directory)))]
    elif wanted is None:
        asked = sniffing.offering("steps", context)
        listings = [(each.entry, list(sniffing.ask(each, "steps", directory) or ())) for each in asked]  # type: ignore[call-overload]
    else:
        listings = []
    if known := {entry: in_series(steps, prefix) for entry, steps in listings if in_series(steps, prefix)}:
        entry = sniffing.one_of(list(known), directory)
        return Run(known[entry], entry)
    series = all_series(directory, context)
    if wanted is not None:
        series = [each for each in series if each.format.name in (wanted.entry.name, wanted.entry.refines)] or series
    chosen = one_series(series, prefix)
    if chosen is None:
        if series:
            raise Error(f"no steps start with '{prefix}'. It holds {some(series)}.")
        return None
    best = [name for name in directory.names() if _BEST.search(name) and name.endswith(chosen.suffix)]
    best = [name for name in best if sniffing.is_checkpoint(directory / name, context)]
    return Run(chosen.steps + [Step(None, directory / name, label="best") for name in best if len(best) == 1], None)


def in_series(steps: list[Step], prefix: str | None) -> list[Step]:
    if prefix is not None:
        steps = [step for step in steps if prefix in (step.series, step.series.rstrip("._-"))]
    if len(prefixes := list(dict.fromkeys(step.series for step in steps))) > 1:
        raise _several([f"{each}*" for each in prefixes], prefixes)
    return steps


def surplus(steps: list[Step], new: Number, keep: int) -> list[Step]:
    """The steps older than `new` that are not among the `keep` newest once it is there, oldest first."""
    numbered = [(step.number, step) for step in steps if step.number is not None]
    kept = sorted({new, *(number for number, _ in numbered)}, reverse=True)[:keep]
    return [step for number, step in sorted(numbered, key=lambda it: it[0]) if number < new and number not in kept]
