"""Talking to the user of the current operation, which one context variable leads to."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from .text import printable

#: Writes an argument of `convert`, with a value or without, as the user would type it.
Spelling = Callable[[str, object], str]


def as_keyword(name: str, value: object) -> str:
    return name if value is None else f"{name}={value!r}"


@dataclass
class Notes:
    """What a user should know about an operation that went through."""

    spelling: Spelling = as_keyword
    is_collected: bool = True  # otherwise each note is a warning at once
    is_loss: dict[str, bool] = field(default_factory=dict)  # by each note's text
    topics: dict[Hashable, str] = field(default_factory=dict)  # the latest text of each

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(self.is_loss)

    @property
    def losses(self) -> tuple[str, ...]:
        return tuple(text for text, is_loss in self.is_loss.items() if is_loss)


_current: ContextVar[Notes] = ContextVar("notes", default=Notes(is_collected=False))  # noqa: B039


class Note(UserWarning):
    """A note from a function that returns no `Report`."""


def note(text: str, *, loss: bool = False, topic: Hashable = None) -> None:
    """Tell the user something, also from a tensor that is streaming. `strict` refuses a conversion with a `loss`.

    A note replaces the earlier one on its `topic`, such as the object that keeps a running count. As warnings, only
    the first is shown.
    """
    notes, earlier = _current.get(), None
    if topic is not None:
        earlier, notes.topics[topic] = notes.topics.get(topic), text
    if notes.is_collected:
        if earlier is not None:
            notes.is_loss.pop(earlier, None)
        notes.is_loss[text] = loss
    elif earlier is None:
        warnings.warn(printable(text), Note, stacklevel=2)


def argument(name: str, value: object = None) -> str:
    """An argument of `convert` as the user would type it, for a message: a keyword in Python, a flag in a shell.

    >>> argument("src_format", "npz void=bfloat16")
    "src_format='npz void=bfloat16'"
    """
    return _current.get().spelling(name, value)


def current_notes() -> Notes:
    return _current.get()


@contextmanager
def noting(notes: Notes) -> Iterator[Notes]:
    """Send the notes that are made inside, here and on worker threads, to `notes`."""
    token = _current.set(notes)
    try:
        yield notes
    finally:
        _current.reset(token)


@contextmanager
def collecting() -> Iterator[Notes]:
    """Gather the notes that are made inside, apart from the operation's own."""
    with noting(Notes(_current.get().spelling)) as notes:
        yield notes
