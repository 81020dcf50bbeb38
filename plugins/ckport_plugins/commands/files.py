"""Errors for the plain files that commands read and write."""

from collections.abc import Iterator
from contextlib import contextmanager

from ckport import Error


@contextmanager
def failing_at(place: object, action: str) -> Iterator[None]:
    """Say which file an error or a failed system call was about."""
    try:
        yield
    except Error as error:
        error.at(place, action)
        raise
    except OSError as error:
        raise Error(error.strerror or str(error)).at(place, action) from error
