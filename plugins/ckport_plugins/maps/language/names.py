"""Names with placeholders, such as `layers.{layer}.{part:gate|up}_proj.weight`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckport import Error

from .axes import Axis, parse_index, show

_PIECE = re.compile(r"\\(?P<escaped>.)|\{(?P<placeholder>[^{}]*)\}|(?P<glob>\*\*/|\*+)|(?P<text>[^\\{}*]+)|.")
_IDENTIFIER = re.compile(r"[A-Za-z]\w*", re.ASCII)
_MOST_WILDCARDS = 5  # each one multiplies the ways in which a name can be tried


@dataclass(frozen=True)
class Index:
    """A number, which counts along an axis."""

    axis: Axis
    digits: int = 1  # zeros in front make it this long

    @property
    def regex(self) -> str:
        return rf"[0-9]{{{self.digits}}}|[1-9][0-9]{{{self.digits},17}}"

    def __str__(self) -> str:
        return f"{{{show(self.axis)}}}"


@dataclass(frozen=True)
class Words:
    """An axis with a word for each of its positions."""

    name: str
    words: tuple[str, ...]

    @property
    def regex(self) -> str:
        return "|".join(map(re.escape, self.words))

    def __str__(self) -> str:
        return f"{{{self.name}:{'|'.join(self.words)}}}"


@dataclass(frozen=True)
class Wildcard:
    """Text that is carried over: one part of a name, or anything."""

    name: str
    is_one_part: bool

    @property
    def regex(self) -> str:
        return r"[^./]+" if self.is_one_part else r".*"

    def __str__(self) -> str:
        return f"{{{self.name}:{'*' if self.is_one_part else '**'}}}"


@dataclass(frozen=True)
class Glob:
    """Any text, in a name that is only looked for."""

    text: str

    @property
    def regex(self) -> str:
        return r"(?:.*/)?" if self.text.endswith("/") else r".*"

    def __str__(self) -> str:
        return self.text


Placeholder = Index | Words | Wildcard | Glob


@dataclass(frozen=True)
class Name:
    pieces: tuple[str | Placeholder, ...] = ()

    def __post_init__(self) -> None:
        if len([each for each in self.placeholders if isinstance(each, Wildcard | Glob)]) > _MOST_WILDCARDS:
            raise Error(f"a name has more than {_MOST_WILDCARDS} wildcards.")

    @classmethod
    def parse(cls, text: str) -> "Name":
        """
        >>> Name.parse("h{layer}/{part:q|k}").match("h12/k")
        ('12', 'k')
        """
        return cls(tuple(_pieces(text)))

    @cached_property
    def placeholders(self) -> tuple[Placeholder, ...]:
        return tuple(piece for piece in self.pieces if not isinstance(piece, str))

    def match(self, name: str) -> tuple[str, ...] | None:
        """The text that stands for each placeholder."""
        found = self._regex.fullmatch(name)
        return None if found is None else found.groups()

    def covers(self, name: str) -> bool:
        """Whether it matches the name, or a container that the name lies in."""
        return self._regex_of_subtree.fullmatch(name) is not None

    def filled(self, texts: Iterable[str]) -> str:
        """The inverse of `match`."""
        remaining = iter(texts)
        return "".join(piece if isinstance(piece, str) else next(remaining) for piece in self.pieces)

    def resolved(self, known: Sequence[Placeholder]) -> "Name":
        """A bare `{part}` means what `{part:gate|up}` or `{part:*}` has said, the first such in `known`."""
        meanings = {Index((((each.name,),),)): each for each in reversed(known) if isinstance(each, Words | Wildcard)}
        return Name(tuple(meanings.get(piece, piece) if isinstance(piece, Index) else piece for piece in self.pieces))

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        groups: dict[Wildcard, int] = {}
        parts, count = [], 0
        for piece in self.pieces:
            if isinstance(piece, str):
                parts.append(re.escape(piece))
                continue
            count += 1
            first = groups.setdefault(piece, count) if isinstance(piece, Wildcard) else count
            parts.append(f"(?P<g{count}>{piece.regex if first == count else f'(?P=g{first})'})")
        return re.compile("".join(parts), re.DOTALL)

    @cached_property
    def _regex_of_subtree(self) -> re.Pattern[str]:
        return re.compile(f"{self._regex.pattern}(?:/.*)?", re.DOTALL)

    def __add__(self, other: "Name") -> "Name":
        return Name(self.pieces + other.pieces)

    def __str__(self) -> str:
        return "".join(map(str, self.pieces))


def quoted(name: str) -> str:
    r"""A tensor's name as a map has it.

    >>> print(quoted("dense/kernel:0"), quoted("w[0] {a}"))
    dense/kernel:0 "w[0] \{a\}"
    """
    escaped = re.sub(r'[\\{}*"]', r"\\\g<0>", name)
    return f'"{escaped}"' if re.search(r"^$|^[?#]|[\s\[=']", name) else escaped


def _pieces(text: str) -> Iterator[str | Placeholder]:
    for piece in _PIECE.finditer(text):
        match piece.lastgroup:
            case "escaped" | "text":
                yield piece[piece.lastgroup]
            case "glob":
                yield Glob(piece[0])
            case "placeholder":
                yield _placeholder(piece["placeholder"])
            case _:
                raise Error(f"'{text}' has a stray {piece[0]}", remedy="Put \\ before one that is part of the name.")


def _placeholder(text: str) -> Placeholder:
    name, has_form, form = text.partition(":")
    if not has_form:
        return Index(parse_index(text))
    if re.fullmatch("0[1-9]", form):
        return Index(parse_index(name), int(form))
    if not _IDENTIFIER.fullmatch(name):
        raise Error(f"'{name}' cannot name a placeholder", remedy="Write one as in {part:gate|up}.")
    if form in ("*", "**"):
        return Wildcard(name, is_one_part=form == "*")
    words = tuple(form.split("|"))
    if len(set(words)) < len(words):
        raise Error(f"{{{text}}} has a word twice, so it cannot be read backwards.")
    return Words(name, words)
