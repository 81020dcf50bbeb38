"""Notes: what a user should know about an operation that went through."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ._errors import printable

#: Each note's text, and whether it tells of a loss.
Notes = dict[str, bool]

_current: ContextVar[Notes | None] = ContextVar("notes", default=None)


class Note(UserWarning):
    """A note from a function that returns no `Report`."""


def note(text: str, *, loss: bool = False) -> None:
    """Tell the user something, also from a tensor that is streaming. `strict` refuses a conversion with a `loss`."""
    notes = _current.get()
    if notes is None:
        warnings.warn(printable(text), Note, stacklevel=2)
    else:
        notes[text] = loss


@contextmanager
def collecting() -> Iterator[Notes]:
    """Gather the notes that are made inside, here and on worker threads."""
    notes: Notes = {}
    token = _current.set(notes)
    try:
        yield notes
    finally:
        _current.reset(token)
