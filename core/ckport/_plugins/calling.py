"""Calling a format's methods, each with just the options and extras that its signature asks for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .._errors import Error
from .._storage.location import Location
from .contract import Holds
from .registry import FormatEntry
from .specs import Option, Word, bind, parameters, parse

#: The methods of each side, and how many arguments each takes by position.
READING = {"read": 1, "steps": 1}
WRITING = {"prepare": 2, "write": 2, "read_back": 2}
_POSITIONAL = {**READING, **WRITING, "sniff": 1, "locate": 1, "files": 1, "is_finished": 2}
#: Parameters that the core fills in, and so are no options.
SUPPLIED = ("context", "base", "step")

_CORE_READING = [Option("prefix", str, None), Option("record", bool, True), Option("partial", bool, False)]
_CORE_WRITING = [Option("step", int | float, None), Option("keep", int, None)]


def holds_of(entry: FormatEntry) -> Holds:
    return getattr(entry.plugin, "holds", None) or Holds()


def declared(entry: FormatEntry, method: str) -> dict[str, Option]:
    """The keyword parameters of one of a format's methods; none if it lacks the method."""
    function = getattr(entry.plugin, method, None)
    return {} if function is None else parameters(function, _POSITIONAL[method])


def read_options(entry: FormatEntry | None) -> dict[str, Option]:
    return _options(entry, READING, _CORE_READING)


def write_options(entry: FormatEntry) -> dict[str, Option]:
    holds, core = holds_of(entry), list(_CORE_WRITING)
    if not hasattr(entry.plugin, "steps"):
        core.append(Option("prefix", str, None))
    if holds.sep is not None:
        core.append(Option("sep", str, holds.sep))
    if not holds.ties:
        core.append(Option("ties", Literal["full", "once"], "full"))
    if holds.record:
        core.append(Option("record", bool, True))
    return _options(entry, WRITING, core)


def _options(entry: FormatEntry | None, methods: Mapping[str, int], core: list[Option]) -> dict[str, Option]:
    own = [option for method in methods for option in declared(entry, method).values()] if entry else []
    options = [Option(each.name, each.type, each.default) for each in own if each.name not in SUPPLIED]
    return {option.name: option for option in (*options, *core)}


def parse_options(
    name: str, words: list[Word], options: dict[str, Option], file: Callable[[str], Location]
) -> dict[str, Any]:
    given = bind(name, words, options)
    return {key: parse(name, options[key], texts[0], {Location: file}) for key, texts in given.items()}


@dataclass(frozen=True)
class Bound:
    """A format with the user's options, and whatever the core supplies."""

    entry: FormatEntry
    values: Mapping[str, Any] = field(default_factory=dict)

    def has(self, method: str) -> bool:
        return hasattr(self.entry.plugin, method)

    def call(self, method: str, *arguments: object, **supplied: object) -> Any:
        if not self.has(method):
            raise Error(f"the format {self.entry} has no method {method}.")
        offered = {**self.values, **supplied}
        wanted = {name: offered[name] for name in declared(self.entry, method) if name in offered}
        return getattr(self.entry.plugin, method)(*arguments, **wanted)

    def __str__(self) -> str:
        return f"the format {self.entry}"
