"""Sniffing and placing ask about the same few paths again and again, and on a remote store each time is a request."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .store import Stat

_seen: ContextVar[dict[Hashable, Stat | None] | None] = ContextVar("seen", default=None)


@contextmanager
def one_look() -> Iterator[None]:
    """Inside, each remote path is asked about once, until something is written. Not for a check of what has changed."""
    token = _seen.set({})
    try:
        yield
    finally:
        _seen.reset(token)


def recall(key: Hashable, ask: Callable[[], Stat | None]) -> Stat | None:
    seen = _seen.get()
    if seen is None:
        return ask()
    if key not in seen:
        seen[key] = ask()
    return seen[key]


def forget() -> None:
    if seen := _seen.get():
        seen.clear()
