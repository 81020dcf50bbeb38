"""A map's text as a tree of lines, and a line as words."""

import re
from dataclasses import dataclass, field

from ckport import Error

from ...text_files import decode_text_file
from .statements import Line

_QUOTED = r'"(?:\\.|[^"\\])*"'
_BEFORE_COMMENT = re.compile(rf"""(?:{_QUOTED}|'[^']*'|\\.|(?<=\S)#|[^#])*""")
_NAME = re.compile(rf'\s*({_QUOTED}|(?:\\.|\{{[^{{}}]*\}}|[^\s\[=\\"])+)')
_AXES = re.compile(r"\s*\[([^\]]*)\]")
_HEADER = re.compile(r"(in|if|unless)\s+(?![=\[\s])")
_DEEPEST = 16


@dataclass
class Block:
    """A line, and those that are indented beneath it."""

    line: Line
    code: str  # without its comment
    indent: int
    body: list["Block"] = field(default_factory=list)

    @property
    def is_header(self) -> bool:
        return _HEADER.match(self.code) is not None


def blocks_of(content: bytes, file: str) -> list[Block]:
    text = decode_text_file(content, errors="replace")  # a comment may be in any encoding
    top = Block(Line(file, 0, ""), "", -1)
    open_blocks = [top]
    for number, raw in enumerate(text.splitlines(), 1):
        code = _BEFORE_COMMENT.match(raw)[0].rstrip()  # type: ignore[index]  # it matches nothing too
        if not code:
            continue
        indent = len(code.expandtabs()) - len(code.expandtabs().lstrip())
        # Only a header has a block, so a stray space before any other line does no harm.
        while indent <= open_blocks[-1].indent or not (open_blocks[-1] is top or open_blocks[-1].is_header):
            open_blocks.pop()
        block = Block(Line(file, number, " ".join(code.split())[:200]), code.strip(), indent)
        if "\N{REPLACEMENT CHARACTER}" in code:
            raise Error("the text is not UTF-8", remedy="Save the file as UTF-8.").within(f"in {block.line}")
        if len(open_blocks) > _DEEPEST:
            raise Error("it is indented too deeply.").within(f"in {block.line}")
        open_blocks[-1].body.append(block)
        open_blocks.append(block)
    return top.body


class Scanner:
    """Takes the words of a line from the left."""

    def __init__(self, text: str) -> None:
        self.rest = text

    def take(self, pattern: str | re.Pattern[str]) -> str | None:
        """The first group of the pattern, if the line goes on with it."""
        found = re.match(pattern, self.rest)
        if found is None:
            return None
        self.rest = self.rest[found.end() :]
        return found[1]

    def need(self, pattern: str | re.Pattern[str], what: str) -> str:
        if (found := self.take(pattern)) is None:
            raise self.lacks(what)
        return found

    def lacks(self, what: str) -> Error:
        rest = self.rest.strip()
        return Error(f"{what} must come before '{rest[:40]}'." if rest else f"{what} is missing at the end.")

    def name(self) -> str:
        text = self.need(_NAME, "a name")
        return text[1:-1] if text.startswith('"') else text

    def axes(self) -> str | None:
        if (text := self.take(_AXES)) is None and self.rest.lstrip().startswith("["):
            raise Error("a square bracket is not closed.")
        return text

    def equals(self) -> None:
        self.need(r"\s*(=)", "`=`")
