"""Paths and their text."""

import re

Part = str | int
Path = tuple[Part, ...]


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
