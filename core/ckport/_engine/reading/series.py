"""Finding the numbered series of a directory."""

from __future__ import annotations

import re

from ..._contract.entries import FormatEntry
from ..._contract.formats import Step
from ..._io.location import Location
from ..._ir.errors import Error
from ..._ir.text import some
from ..names import Name, Series, parse_name
from ..operation import Operation
from . import sniffing

_SAMPLED = 3  # the newest members may be damaged, but a series of logs may be long


def all_series(directory: Location, operation: Operation) -> list[Series]:
    """The numbered series that hold checkpoints of any format."""
    groups: dict[tuple[str, str], list[tuple[Name, Location]]] = {}
    for name in directory.names():
        if (parsed := parse_name(name, operation.registry)) is not None:
            groups.setdefault((parsed.prefix, parsed.suffix), []).append((parsed, Location(directory) / name))
    found = []
    for (prefix, suffix), members in groups.items():
        members.sort(key=lambda member: -member[0].number)
        if (format := _format_among([place for _, place in members], operation)) is not None:
            steps = [Step(name.number, place, series=prefix) for name, place in members]
            padded = [name.digits for name, _ in members if re.fullmatch(r"0\d+", name.digits)]
            found.append(Series(prefix, suffix, steps, max(map(len, padded), default=0), format))
    return [each for each in found if not _are_shards(each, found, operation)]


def _are_shards(series: Series, found: list[Series], operation: Operation) -> bool:
    """Whether numbered files belong to one step of another series, as its index says."""
    others = [each for each in found if each is not series and each.format is series.format]
    if not others:
        return False
    try:
        whole = sniffing.whole_of(series.steps[0].location, [series.format], operation)
    except Error:
        return False
    return any(step.location == whole for each in others for step in each.steps)


def _format_among(members: list[Location], operation: Operation) -> FormatEntry | None:
    sample = members if len(members) <= _SAMPLED else [*members[:_SAMPLED], members[-1]]
    for place in sample:
        try:
            identified = sniffing.identify(place, operation)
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
        formats = {each.format for each in series}
        raise several([str(each) for each in series], [each.prefix for each in series], by_format=len(formats) > 1)
    return next(iter(series), None)


def several(names: list[str], prefixes: list[str], *, by_format: bool = False) -> Error:
    if len(set(prefixes)) > 1:
        remedy = f"Choose one by the option prefix=, as in 'prefix={prefixes[0]}'."
    else:
        remedy = "Choose one by the format's name." if by_format else "Name a step's own file, or give them one suffix."
    return Error(f"it holds several series of steps: {some(names, 8)}", remedy=remedy)
