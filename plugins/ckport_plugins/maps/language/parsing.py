"""From a tree of lines to a flat list of statements, each with the prefixes and conditions of its blocks."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from ckport import Error, Location, dtypes
from ckport.text import suggest

from ...messages import within
from .axes import REST, Axis, parse_axes
from .expressions import Expression
from .lines import Block, Scanner, blocks_of
from .names import Name
from .statements import (
    Condition,
    Definition,
    Hint,
    KeepTheRest,
    Line,
    Map,
    Need,
    Omission,
    Operation,
    Option,
    Padding,
    Rule,
    Side,
    Spelling,
    Statement,
    Tie,
    View,
)

VERSION = 1

_LARGEST_FILE = 1 << 24  # a larger one is a checkpoint that was named by mistake
_MOST_STATEMENTS = 100_000  # blocks and includes multiply them
_KEYWORDS = (
    *("version", "include", "option", "size", "pad", "let", "in", "if", "unless", "spell", "keep"),
    *("ignore", "drop", "need", "tie", "levels", "format", "layout", "note"),
)
# A tensor may be called `size`, and then `=` or its axes follow.
_KEYWORD = re.compile(rf"({'|'.join(_KEYWORDS)})\s+(?![=\[\s])")
_IDENTIFIER = r"\s*([A-Za-z][A-Za-z0-9_]*)"
_NUMBER = "{number}"
_CONDITIONS = ("if", "unless")
_FLAGS = ("optional", "replicated", "copy")
_MODIFIERS = (*_CONDITIONS, "times", "plus", "as", *_FLAGS)
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")

#: Gives the name and the content of a file that a map includes, from the name of the map and the name as written.
Includer = Callable[[str, str], tuple[str, bytes]]


def read(file: Location, *, label: str | None = None, opened: Callable[[Location], object] | None = None) -> Map:
    """The map in a file. Messages call it `label`. `opened` is told of each file that it includes."""
    places = {label or str(file): file}

    def content(name: str) -> bytes:
        if places[name].data().size > _LARGEST_FILE:
            raise Error(f"{name} is too large to be a map.")
        return places[name].read()

    def include(including: str, name: str) -> tuple[str, bytes]:
        place = places[including].parent / name
        if not place.is_file():
            raise Error(f"there is no file {place}.")
        if opened is not None:
            opened(place)
        shown = str(place) if label is None else name
        places[shown] = place
        return shown, content(shown)

    return parse(content(label or str(file)), label or str(file), include)


def parse(content: bytes, file: str, include: Includer | None = None) -> Map:
    parser = _Parser(include)
    parser.add_file(content, _Scope(files=(file,)))
    found = Map(file, tuple(parser.statements))
    sizes = {each.name for each in found.all(Definition) if each.keyword != "let"}
    for rule in found.all(Rule):
        with within(f"in {rule.line}"):
            rule.check(sizes)
    if not found.all(Rule) and not found.all(KeepTheRest):
        raise Error(f"{file} has no rules", remedy="Write one a line, as in `fc.weight [out in] = fc/kernel [in out]`.")
    return found


@dataclass(frozen=True)
class _Scope:
    """What the blocks around a line give it."""

    files: tuple[str, ...]  # those that include it, and then its own
    left: View = View(Name())  # noqa: RUF009  # it is frozen
    right: View = View(Name())  # noqa: RUF009
    conditions: tuple[Condition, ...] = ()


class _Parser:
    def __init__(self, include: Includer | None) -> None:
        self.statements: list[Statement] = []
        self._include, self._count = include, 0

    def add_file(self, content: bytes, scope: _Scope) -> None:
        blocks = blocks_of(content, scope.files[-1])
        if choices := [block.line for block in _every(blocks) if block.code.startswith("?")]:
            raise Error(
                f"{scope.files[-1]} has unresolved choices, from line {choices[0].number} on",
                [f"line {line.number}: {line.text}" for line in choices[:10]],
                remedy="Of the lines that start with ?, delete the wrong ones, and take the ? off the right ones.",
            )
        self._add_blocks(blocks, scope)

    def _add_blocks(self, blocks: list[Block], scope: _Scope) -> None:
        scopes: list[_Scope] = []  # of headers in a row, which share the body of the last
        for block in blocks:
            self._count += 1
            scanner = Scanner(block.code)
            keyword = scanner.take(_KEYWORD)
            is_header = block.is_header
            with within(f"in {block.line}"):
                if self._count > _MOST_STATEMENTS:
                    raise Error(f"the map has more than {_MOST_STATEMENTS:,} statements.")
                if (scopes and not is_header) or (is_header and block is blocks[-1] and not block.body):
                    raise Error(
                        "an `in`, `if` or `unless` line has no block", remedy="Indent the lines that it is for."
                    )
                if is_header:
                    scopes.append(_header(keyword, scanner, scope))
                elif keyword == "include":
                    name, content = self._included(scanner, scope)
                elif keyword == "version":
                    _check_version(scanner.rest)
                else:
                    self.statements.append(_statement(keyword, scanner, block.line, scope))
            if keyword == "include":
                self.add_file(content, replace(scope, files=(*scope.files, name)))
            while block.body and scopes:
                self._add_blocks(block.body, scopes.pop(0))

    def _included(self, scanner: Scanner, scope: _Scope) -> tuple[str, bytes]:
        if self._include is None:
            raise Error("only a map in a file can include another.")
        name, content = self._include(scope.files[-1], scanner.name())
        _clauses(scanner, ())
        if name in scope.files:
            raise Error(f"{name} includes itself.")
        return name, content


def _every(blocks: list[Block]) -> Iterator[Block]:
    for block in blocks:
        yield block
        yield from _every(block.body)


def _check_version(text: str) -> None:
    if text.strip() != str(VERSION):
        raise Error(f"this ckport reads maps of version {VERSION}", remedy="Upgrade ckport.")


def _header(keyword: str | None, scanner: Scanner, scope: _Scope) -> _Scope:
    if keyword != "in":
        scanner.rest = f"{keyword} {scanner.rest}"
    else:
        left = _prefix(scanner, scope.left)
        scanner.equals()
        scope = replace(scope, left=left, right=_prefix(scanner, scope.right))
    return replace(scope, conditions=_conditions(_clauses(scanner, _CONDITIONS), scope))


def _prefix(scanner: Scanner, outer: View) -> View:
    name, frame = _view(scanner)
    if frame is not None and REST not in frame:
        raise Error("the axes of an `in` line need `...`", remedy="It stands for the rule's axes: [layer ...].")
    return View(outer.name + name, frames=outer.frames if frame is None else (frame, *outer.frames))


def _view(scanner: Scanner) -> tuple[Name, tuple[Axis, ...] | None]:
    name, axes = Name.parse(scanner.name()), scanner.axes()
    return name, None if axes is None else parse_axes(axes)


def _statement(keyword: str | None, scanner: Scanner, line: Line, scope: _Scope) -> Statement:
    if keyword is None:
        return _rule(scanner, line, scope)
    scanner.rest, clauses = _before_conditions(scanner.rest)
    common: dict[str, Any] = {"line": line, "conditions": _conditions(clauses, scope)}
    if keyword == "keep":
        scanner.need(r"(the\s+rest)$", "`the rest`")
        return KeepTheRest(**common)
    if keyword == "spell":
        return _spelling(*_two_names(scanner), common)
    pads_tensor = keyword == "pad" and re.match(r"(left|right)\s+[^=\s]", scanner.rest)
    if keyword in ("option", "size", "pad", "let") and not pads_tensor:
        return _definition(keyword, scanner, common)
    side = cast(Side, scanner.need(r"(left|right)\s+", "`left` or `right`"))
    return _one_sided(keyword, scanner, getattr(scope, side).name, {"side": side, **common})


def _spelling(left: str, right: str, common: dict[str, Any]) -> Spelling:
    if is_before_number := left.endswith(_NUMBER) and right.endswith(_NUMBER):
        left, right = left.removesuffix(_NUMBER), right.removesuffix(_NUMBER)
    left, right = _plain(Name.parse(left)), _plain(Name.parse(right))
    if not left or not right:
        raise Error("`spell` needs some text on each side.")
    return Spelling(left=left, right=right, is_before_number=is_before_number, **common)


def _definition(keyword: str, scanner: Scanner, common: dict[str, Any]) -> Statement:
    side = scanner.take(r"(left|right)\s+(?=\w)") if keyword == "option" else None
    name = scanner.need(_IDENTIFIER, "a name")
    if keyword in ("size", "pad") and not scanner.rest.strip():
        return Definition(keyword=keyword, name=name, value=None, **common)
    scanner.equals()
    if keyword != "option":
        return Definition(keyword=keyword, name=name, value=Expression.parse(scanner.rest), **common)
    if common["conditions"]:
        raise Error("an option cannot have a condition.")
    values = tuple(Expression.parse(text).value(str) for text in scanner.rest.split("|"))  # a bare word is text
    return Option(side=cast(Side, side or "right"), name=name, values=values, **common)


def _one_sided(keyword: str, scanner: Scanner, prefix: Name, common: dict[str, Any]) -> Statement:
    if keyword in ("ignore", "drop"):
        return Omission(names=_names(scanner, prefix), is_loss=keyword == "drop", **common)
    if keyword == "need":
        scanner.rest, count = re.subn(r"\soptional$", "", scanner.rest.rstrip())
        return Need(names=_names(scanner, prefix), is_optional=count > 0, **common)
    if keyword == "pad":
        name = _plain(prefix + Name.parse(scanner.name()))
        stored = Expression.parse(scanner.need(r"\s*from\s(.+)\sto\s", "`from X to Y`"))
        return Padding(name=name, stored=stored, padded=Expression.parse(scanner.rest), **common)
    if keyword == "tie":
        alias, original = (_plain(prefix + Name.parse(text)) for text in _two_names(scanner))
        return Tie(alias=alias, original=original, **common)
    return Hint(keyword=keyword, value=Expression.parse(scanner.rest), **common)


def _names(scanner: Scanner, prefix: Name) -> tuple[Name, ...]:
    names = []
    while scanner.rest.strip():
        names.append(prefix + Name.parse(scanner.name()))
    return tuple(names)


def _two_names(scanner: Scanner) -> tuple[str, str]:
    first = scanner.name()
    scanner.equals()
    second = scanner.name()
    _clauses(scanner, ())
    return first, second


def _plain(name: Name) -> str:
    if name.placeholders:
        raise Error(f"'{name}' must be one name, without placeholders.")
    return str(name)


def _rule(scanner: Scanner, line: Line, scope: _Scope) -> Rule:
    left_name, left_axes = _view(scanner)
    if scanner.take(r"\s*(=)") is None:
        hint = suggest(str(left_name), _KEYWORDS) if scanner.rest.strip() and left_axes is None else ""
        raise Error("it is neither a rule, LEFT = RIGHT, nor a statement", remedy=hint or None)
    right_name, right_axes = _view(scanner)
    left_name, right_name = scope.left.name + left_name, scope.right.name + right_name
    given = next(axes for axes in (left_axes, right_axes, (REST,)) if axes is not None)

    def view(name: Name, other: Name, axes: tuple[Axis, ...] | None, outer: View) -> View:
        resolved = name.resolved(name.placeholders + other.placeholders)
        return View(resolved, given if axes is None else axes, outer.frames)

    clauses = _clauses(scanner, _MODIFIERS)
    flags = {keyword for keyword, _ in clauses}
    dtype = dict(clauses).get("as")
    if dtype is not None and not (dtypes.itemsize(dtype) and dtypes.is_float(dtype)):
        raise Error(f"`as` takes a floating-point dtype, not {dtype}.")
    return Rule(
        line=line,
        conditions=_conditions(clauses, scope),
        left=view(left_name, right_name, left_axes, scope.left),
        right=view(right_name, left_name, right_axes, scope.right),
        operations=tuple(
            Operation(word, Expression.parse(text)) for word, text in clauses if word in ("times", "plus")
        ),
        dtype=dtype,
        is_optional="optional" in flags,
        is_replicated="replicated" in flags,
        is_copy="copy" in flags,
    )


def _before_conditions(text: str) -> tuple[str, list[tuple[str, str]]]:
    start = next((word.start() for word in _WORD.finditer(text) if word[0] in _CONDITIONS), len(text))
    return text[:start].rstrip(), _clauses(Scanner(text[start:]), _CONDITIONS)


def _clauses(scanner: Scanner, allowed: tuple[str, ...]) -> list[tuple[str, str]]:
    """The rest of the line, as each keyword with the text after it."""
    clauses: list[tuple[str, list[str]]] = []
    for word in _WORD.findall(scanner.rest):
        if word in allowed:
            clauses.append((word, []))
        elif clauses and clauses[-1][0] not in _FLAGS:
            clauses[-1][1].append(word)
        else:
            remedy = f"{suggest(word, allowed) if allowed else ''} Put a name that has spaces in double quotes."
            raise Error(f"'{word}' has no meaning there", remedy=remedy.strip())
    return [(keyword, " ".join(words)) for keyword, words in clauses]


def _conditions(clauses: list[tuple[str, str]], scope: _Scope) -> tuple[Condition, ...]:
    own = (Condition(Expression.parse(text), word == "if") for word, text in clauses if word in _CONDITIONS)
    return (*scope.conditions, *own)
