"""Specs, `NAME ARG… KEY=VALUE…`, bound to the typed signature of a factory or of a format's method."""

from __future__ import annotations

import inspect
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple, NewType

from .._ir.errors import Error
from .._ir.matching import Matcher, suggest
from .._ir.paths import Path, parse_path
from .._ir.patterns import Pattern
from .._ir.text import without_credentials

#: An option that is a number of bytes, written as 1024, 500MB or 2GiB.
Size = NewType("Size", int)

_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s"'])+""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_ITEM = re.compile(r"(?:\{(?:[^{}]|\{[^{}]*\})*\}|[^,])+")  # of a list; a pattern's {1,3} has a comma of its own
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_BRACKETS = {"(": 1, "[": 1, ")": -1, "]": -1}
_REQUIRED = object()  # not `Parameter.empty`, with which Python 3.11.2 cannot make a dataclass


class Word(NamedTuple):
    text: str
    key: str | None  # what stands before an unquoted "=", which may or may not be an option's name


def split_spec(spec: str) -> tuple[str | None, list[Word]]:
    """The name, if the spec starts with one, and the other words. Quotes group, and backslashes stay as typed."""
    if _WORD.sub("", spec).strip():
        raise Error(
            f"the spec {spec!r} has a quote that is not closed", remedy="Put quotes of the other kind around it."
        )
    words = []
    for raw in _WORD.findall(spec):
        key = re.match(r"([A-Za-z][\w-]*)=", raw)
        words.append(Word(_QUOTED.sub(lambda m: m[1] or m[2] or "", raw), key[1].replace("-", "_") if key else None))
    return (words[0].text, words[1:]) if words and words[0].key is None else (None, words)


def plain_spec(spec: str) -> str:
    """A spec without what may change while its meaning stays: spacing, and credentials."""
    return without_credentials(" ".join(_WORD.findall(spec)))


@dataclass(frozen=True)
class Option:
    name: str
    type: Any = str
    default: Any = _REQUIRED
    kind: inspect._ParameterKind = inspect.Parameter.KEYWORD_ONLY

    @property
    def required(self) -> bool:
        return self.default is _REQUIRED and not self.many

    @property
    def many(self) -> bool:
        return self.kind is inspect.Parameter.VAR_POSITIONAL

    @property
    def positional(self) -> bool:
        return self.kind is not inspect.Parameter.KEYWORD_ONLY

    def __str__(self) -> str:
        if self.positional:
            text = self.name.upper() + "…" * self.many
        elif self.required or self.default in (None, ()):
            text = f"{self.name}={_describe(self.type)}"
        else:
            text = f"{self.name}={str(self.default).lower() if isinstance(self.default, bool) else self.default}"
        return text if self.required else f"[{text}]"


@cache
def parameters(function: Callable[..., Any], skip: int = 0) -> dict[str, Option]:
    """The parameters after the first `skip`. One without a type takes that of its default, or else is text."""
    found = list(inspect.signature(function).parameters.values())[skip:]
    options = {}
    for parameter in found:
        if parameter.kind is inspect.Parameter.VAR_KEYWORD:
            raise Error(
                f"{function.__qualname__} takes **{parameter.name}", remedy="Name each option, so that a typo fails."
            )
        hint = parameter.annotation
        if hint is parameter.empty:
            hint = type(parameter.default) if isinstance(parameter.default, int | float) else str
        elif isinstance(hint, str):
            # One at a time, since a return type may be imported for type checkers alone.
            hint = typing.get_type_hints(types.SimpleNamespace(__annotations__={"it": hint}), _scope(function))["it"]
        default = _REQUIRED if parameter.default is parameter.empty else parameter.default
        options[parameter.name] = Option(parameter.name, hint, default, parameter.kind)
    return options


def _scope(function: Callable[..., Any]) -> dict[str, Any]:
    """The globals that a callable's annotations were written in. It may be a class, an object or a partial."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    if not inspect.isroutine(function):
        function = function.__init__ if inspect.isclass(function) else function.__call__
    return getattr(inspect.unwrap(function), "__globals__", {})


def usage(name: str, options: Iterable[Option]) -> str:
    return " ".join([name, *map(str, options)])


def bind(name: str, words: list[Word], options: Mapping[str, Option]) -> dict[str, list[str]]:
    """The texts that a spec gives for each option."""
    given: dict[str, list[str]] = {}
    named = [key for key, option in options.items() if not option.many]
    help_text = f"Usage: {usage(name, options.values())}"
    loose = []
    for word in words:
        if word.key in given:
            raise Error(f"'{name}' is given {word.key}= twice.")
        if word.key in named:
            given[str(word.key)] = [word.text.partition("=")[2]]
        else:
            loose.append(word)
    slots = [option for option in options.values() if option.positional and option.name not in given]
    for word in loose:
        if word.key is not None and (not slots or Matcher(named).nearest(word.key)):
            quote = " If it is an argument, put it in quotes." if slots else ""
            raise Error(f"'{name}' has no option '{word.key}'", remedy=suggest(word.key, named) + quote)
        if not slots:
            raise Error(f"'{name}' does not expect '{word.text}'", remedy=f"Quote a name that has spaces. {help_text}")
        given.setdefault(slots[0].name, []).append(word.text)
        if not slots[0].many:
            slots.pop(0)
    for option in options.values():
        if option.required and option.name not in given:
            raise Error(f"'{name}' needs {option}", remedy=help_text)
    return given


def parse(name: str, option: Option, text: str, makers: Mapping[type, Callable[[str], Any]]) -> Any:
    """`text` as a value of the option's type. `makers` make the types that need a context."""
    try:
        return _parse(option.type, text, makers)
    except (ValueError, KeyError):
        raise Error(f"'{name}' wants {_describe(option.type)} for {option.name}, not '{text}'.") from None


def _is_enclosed(text: str) -> bool:
    """Whether the bracket that it starts with closes at its end, as in "[a,b]" but not in "[a],[b]"."""
    depths = list(accumulate(_BRACKETS.get(character, 0) for character in text))
    return len(depths) > 1 and depths[-1] == 0 and min(depths[:-1]) > 0


def _parse(hint: Any, text: str, makers: Mapping[type, Callable[[str], Any]]) -> Any:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if hint == Path:
        return parse_path(text.removesuffix("/"))
    if origin is Literal:
        return {str(member): member for member in members}[text]
    if origin in (types.UnionType, typing.Union):
        for member in (member for member in members if member is not type(None)):
            try:
                return _parse(member, text, makers)
            except (ValueError, KeyError):
                continue
        raise ValueError(text)
    if origin in (tuple, list):
        items = text[1:-1] if _is_enclosed(text) else text
        return origin(_parse(members[0], part.strip(), makers) for part in _ITEM.findall(items))
    if hint is bool:
        return _TRUTH[text.lower()]
    if hint is Size:
        return parse_size(text)
    if hint in (int, float, str, Pattern):
        return hint(text)
    if hint in makers:
        return makers[hint](text)
    raise Error(f"an option cannot have the type {hint}", remedy="See the list in docs/api.md.")


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([\d.]+) ?(?:([KMGT])(I?))?B?", text.upper())
    if match is None:
        raise ValueError(text)
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def _describe(hint: Any) -> str:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if hint == Path:
        return "PATH"
    if origin is Literal:
        return "|".join(map(str, members))
    if origin in (types.UnionType, typing.Union):
        return "|".join(_describe(member) for member in members if member is not type(None))
    if origin in (tuple, list):
        return f"{_describe(members[0])},…"
    words = {bool: "true|false", str: "TEXT", float: "NUMBER"}
    return words.get(hint) or str(getattr(hint, "__name__", hint)).upper().replace("LOCATION", "FILE")
