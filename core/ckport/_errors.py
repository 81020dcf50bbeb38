"""The errors that ckport raises, and helpers for wording them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Error(Exception):
    """Any failure. The message names the file, the cause and the remedy; `details` are lines that list more."""

    #: The tensor that was streaming, so that whoever knows its path can name it.
    _tensor: object = None

    def __init__(self, message: str, details: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.message, self.details = message, tuple(details)

    def __str__(self) -> str:
        return "\n  ".join([self.message, *self.details])

    def __reduce__(self) -> tuple[object, ...]:
        # A subclass may take other arguments, and the tensor that was streaming stays in its own process.
        return type(self).__new__, (type(self), self.message), vars(self) | {"_tensor": None}


class Damaged(Error):
    """A checkpoint is cut short, corrupt or lacks a part. Only this lets a run fall back to an older step."""


class Bug(Error):
    """An exception that its code did not mean to raise. It says nothing about the file."""

    def __init__(self, culprit: str, error: Exception) -> None:
        what = f"{type(error).__name__}: {str(error).rstrip('.')}"
        super().__init__(f"{culprit} met {what}. That is a bug in its code; --debug shows where.")


@contextmanager
def explaining(doing: str, subject: object, *, plugin: str = "ckport") -> Iterator[None]:
    """Make whatever is raised inside an `Error` that starts "cannot DOING SUBJECT", keeping the cause."""
    try:
        yield
    except Error as error:
        error.message = _sentence(doing, subject, error.message, type(error))
        raise
    except OSError as error:
        raise Error(_sentence(doing, subject, error.strerror or str(error), Error)) from error
    except Exception as error:
        bug = Bug(plugin, error)
        bug.message = _sentence(doing, subject, bug.message, Bug)
        raise bug from error


_REMEDY = "The checkpoint is damaged or incomplete; copy or download it again."


def _sentence(doing: str, subject: object, cause: str, kind: type[Error]) -> str:
    if not cause.startswith("cannot ") or str(subject) not in cause:
        cause = f"cannot {doing} {subject}: {cause}"
    if issubclass(kind, Damaged) and not cause.endswith("."):
        cause = f"{cause}. {_REMEDY}"  # a message that ends in a full stop brings its own remedy
    return without_credentials(cause)


_LOGIN = re.compile(r"(?<=://)[^/\s:@'\"]+:(?!\d+/)[^\s@'\"]*@|(?:(?<=http://)|(?<=https://))[^/\s@'\"]+@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*", re.IGNORECASE)


def without_credentials(text: str) -> str:
    """`text` without the logins and query strings of any URLs in it.

    >>> without_credentials("merge https://me:pw@host:8/a.npz?token=abc at=x")
    'merge https://host:8/a.npz at=x'
    """
    return _QUERY.sub(r"\1", _LOGIN.sub("", text)) if "://" in text else text


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` was most likely meant to be, if any is close."""
    import difflib

    return next(iter(difflib.get_close_matches(word, list(known), n=1)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that proposes the nearest known word, or else lists some."""
    known = list(known)
    if close := nearest(word, known):
        return f"Did you mean '{close}'?"
    return f"Choose from {some(known, 24)}." if known else "There are none."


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
