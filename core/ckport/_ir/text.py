"""Text that is short and safe to show."""

import re
from collections.abc import Iterable

_LOGIN = re.compile(r"(?<=://)[^/\s:@'\"]+:(?!\d+/)[^\s@'\"]*@|(?:(?<=http://)|(?<=https://))[^/\s@'\"]+@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*", re.IGNORECASE)


def without_credentials(text: str) -> str:
    """`text` without the logins and query strings of any URLs in it.

    >>> without_credentials("merge https://me:pw@host:8/a.npz?token=abc at=x")
    'merge https://host:8/a.npz at=x'
    """
    return _QUERY.sub(r"\1", _LOGIN.sub("", text)) if "://" in text else text


def some(names: Iterable[object], most: int = 3) -> str:
    """The first few names, and a count of the rest."""
    names = list(names)
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def printable(text: str) -> str:
    """`text` with control characters written as escapes, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
