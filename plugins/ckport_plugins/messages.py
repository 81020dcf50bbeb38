"""Saying in a message which tensors are meant, and where an error arose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from ckport import Error, Path, quote_path
from ckport.text import some


def listed(paths: Iterable[Path], most: int = 3) -> str:
    """`some` of the paths, as messages quote them."""
    return some(map(quote_path, paths), most)


@contextmanager
def within(part: str) -> Iterator[None]:
    """Add a part of the checkpoint, such as "in shard-2", to an error that passes by."""
    try:
        yield
    except Error as error:
        error.within(part)
        raise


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


def at_path(path: Path) -> AbstractContextManager[None]:
    """Add a path to an error, as `Checkpoint.map_tensors` does."""
    return within(f"at {quote_path(path)}")
