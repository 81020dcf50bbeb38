"""Patterns over paths.

A name may have braces or slashes of its own, so a pattern can be read in several ways. Against a checkpoint, the most
literal reading that selects anything is the one that counts.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Sequence
from enum import Enum, auto

from .paths import Path, untyped

_JOINT = "\udfff"  # a lone surrogate that no decoder makes, so a part cannot contain it
_TOKENS = re.compile(r"\\[\\/*]|(?:^|(?<=/))\*\*/|/\*\*$|\*\*|.", re.DOTALL)
_NUMBERS = re.compile(r"([0-9]{1,20})(?:\.\.([0-9]{1,20}))?")


class _Reading(Enum):
    LITERAL = auto()  # a brace is a character, and a slash ends a part
    BRACES = auto()  # braces offer choices
    WHOLE_NAMES = auto()  # a slash may also be one inside a name, as in TensorFlow's fc/kernel
    SCOPES = auto()  # and such a name lies beneath its start, as fc/kernel/Adam does beneath fc


class Pattern:
    """Selects paths: `*` stays inside one part, `**` spans parts, and naming a node selects all beneath it.

    `{q,k}` is either name, and `{0..5}` any of those numbers.

    >>> Pattern("**/bias").matches(("params", "Dense_0", "bias"))
    True
    >>> Pattern("layers.{0..11}.*").matches(("layers.12.bias",))
    False
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._match = _compile(text, _Reading.BRACES).match

    def matches(self, path: Path) -> bool:
        return self._match(_JOINT.join(untyped(path))) is not None

    def among(self, paths: Collection[Path]) -> Pattern:
        """The pattern as a checkpoint of these paths reads it: as literally as still selects one of them.

        >>> Pattern("**/Adam").among([("fc/kernel/Adam",)]).matches(("fc/kernel/Adam",))
        True
        """
        read = copy.copy(self)
        for regex in dict.fromkeys(_compile(self.text, reading) for reading in _Reading):
            vars(read).update(_match=regex.match)
            if any(map(read.matches, paths)):
                return read
        return self

    def __repr__(self) -> str:
        return f"Pattern({self.text!r})"


def _compile(text: str, reading: _Reading) -> re.Pattern[str]:
    text = re.sub(r"(?<!\\)\*{3,}", "**", text)  # a run of stars would only add backtracking
    tokens = _TOKENS.findall(text)
    # fc/kernel names one variable and not its slots too, but fc/ and fc/* name all that is there.
    is_scope = reading is _Reading.SCOPES or (reading is _Reading.WHOLE_NAMES and text.endswith(("*", "/")))
    if tokens[-1:] == ["/"]:
        tokens.pop()
    body, end = _translated(tokens, reading), f"[{_JOINT}/]" if is_scope else _JOINT
    return re.compile(f"{body}(?:{end}|\\Z)" if body else "", re.DOTALL)


def _translated(tokens: Sequence[str], reading: _Reading) -> str:
    joints = _JOINT if reading in (_Reading.LITERAL, _Reading.BRACES) else f"{_JOINT}/"
    wildcards = {"/": f"[{joints}]", "*": f"[^{joints}]*", "**": ".*", "**/": f"(?:.*[{joints}])?", "/**": ""}
    regex, at = "", 0
    while at < len(tokens):
        choices = [] if reading is _Reading.LITERAL else _choices(tokens, at)
        if not choices:
            regex += wildcards.get(tokens[at], re.escape(tokens[at][-1]))
            at += 1
            continue
        end = at + sum(len(choice) + 1 for choice in choices) + 1
        # Beside a star, {1,3} must not find the 1 of 12.
        before = "(?<![0-9])" if "*" in "".join(tokens[:at][-1:]) else ""
        after = "(?![0-9])" if "*" in "".join(tokens[end:][:1]) else ""
        options = [re.escape("".join(tokens[at:end]))]
        for choice in choices:
            if numbers := _NUMBERS.fullmatch("".join(choice)):
                options.append(f"{before}(?:{_range(numbers[1], numbers[2] or numbers[1])}){after}")
            else:
                options.append(_translated(choice, reading))
        regex += f"(?:{'|'.join(options)})"
        at = end
    return regex


def _choices(tokens: Sequence[str], start: int) -> list[list[str]]:
    """The tokens of each choice in the braces that open at `start`. As in a shell, {} and {a} offer none."""
    choices: list[list[str]] = [[]]
    depth = 0
    for token in tokens[start + 1 :] if tokens[start] == "{" else ():
        if not depth and token == "}":
            numbers = _NUMBERS.fullmatch("".join(choices[0]))
            return choices if len(choices) > 1 or (numbers and numbers[2]) else []
        if not depth and token == ",":
            choices.append([])
        else:
            choices[-1].append(token)
            depth += {"{": 1, "}": -1}.get(token, 0)
    return []


def _range(first: str, last: str) -> str:
    """A regular expression for the numbers from one to the other. As in a shell, {00..11} is padded with zeros."""
    low, high = sorted((int(first), int(last)))
    if any(len(end) > 1 and end.startswith("0") for end in (first, last)):
        width = max(len(first), len(last))
        return _between(f"{low:0{width}}", f"{high:0{width}}")
    widths = range(len(str(low)), len(str(high)) + 1)
    least = {width: 10 ** (width - 1) if width > 1 else 0 for width in widths}
    return "|".join(_between(str(max(low, least[width])), str(min(high, 10**width - 1))) for width in widths)


def _between(low: str, high: str) -> str:
    """Likewise for two numbers of equally many digits, without listing them."""
    if low == high:
        return low
    rest = len(low) - 1
    if low[0] == high[0]:
        return f"{low[0]}(?:{_between(low[1:], high[1:])})"
    if low[1:] != "0" * rest:
        return f"{_between(low, low[0] + '9' * rest)}|{_between(str(int(low[0]) + 1) + '0' * rest, high)}"
    if high[1:] != "9" * rest:
        return f"{_between(low, str(int(high[0]) - 1) + '9' * rest)}|{_between(high[0] + '0' * rest, high)}"
    return f"[{low[0]}-{high[0]}][0-9]{{{rest}}}"
