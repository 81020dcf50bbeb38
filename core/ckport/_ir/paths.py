"""Paths, their text, and patterns over them."""

import re

Part = str | int
Path = tuple[Part, ...]

_JOINT = "\udfff"  # a lone surrogate that no decoder makes, so a part cannot contain it
_TOKENS = re.compile(r"\\[\\/*]|(?:^|(?<=/))\*\*/|/\*\*$|\*\*|.", re.DOTALL)
_WILDCARDS = {"/": _JOINT, "*": f"[^{_JOINT}]*", "**": ".*", "**/": f"(?:.*{_JOINT})?", "/**": ""}


def untyped(path: Path) -> tuple[str, ...]:
    """What paths have in common that differ only as 0 and "0" do. Many formats make the one of the other."""
    return tuple(map(str, path))


def path_text(path: Path) -> str:
    r"""The parts joined by `/`, with `\` as the escape. The root is the empty string.

    >>> print(path_text(("layers", 0, "a/b")))
    layers/0/a\/b
    """
    return "/".join([str(part).replace("\\", "\\\\").replace("/", "\\/") for part in path])


def parse_path(text: str) -> Path:
    """The inverse of `path_text`. Every part is a string; `Checkpoint.find` matches "0" with 0."""
    parts = [""]
    for token in re.findall(r"\\[\\/*]|.", text, re.DOTALL):
        if token == "/":
            parts.append("")
        else:
            parts[-1] += token[-1]
    return tuple(parts) if text not in ("", "/") else ()


def quote_path(path: Path) -> str:
    """A path as messages show it."""
    return f"'{path_text(path)}'" if path else "the root"


class Pattern:
    """Selects paths: `*` stays inside one part, `**` spans parts, and naming a node selects all beneath it.

    >>> Pattern("**/bias").matches(("params", "Dense_0", "bias"))
    True
    """

    def __init__(self, text: str) -> None:
        self.text = text
        tokens = _TOKENS.findall(re.sub(r"(?<!\\)\*{3,}", "**", text))  # a run of stars would only add backtracking
        if tokens[-1:] == ["/"]:
            tokens.pop()
        body = "".join(_WILDCARDS.get(token, re.escape(token[-1])) for token in tokens)
        self._match = re.compile(f"{body}(?:{_JOINT}|\\Z)" if body else "", re.DOTALL).match

    def matches(self, path: Path) -> bool:
        return self._match(_JOINT.join(untyped(path))) is not None

    def __repr__(self) -> str:
        return f"Pattern({self.text!r})"
