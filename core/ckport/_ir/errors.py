"""The errors that ckport raises. Each layer that an error passes fills in the fields that it knows."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from .text import without_credentials


class Error(Exception):
    """Any failure. Its `message` is made of the `place`, the `cause` and the `remedy`; `details` list more.

    >>> error = Error("it has no step 5", remedy="Choose from 1, 2.").at("run/", "read")
    >>> error.message
    'cannot read run/: it has no step 5. Choose from 1, 2.'
    >>> error.place
    'run/'
    """

    #: The remedy of an error that has reached its place without one.
    default_remedy: str | None = None

    def __init__(self, message: str, details: Iterable[str] = (), *, remedy: str | None = None) -> None:
        self.cause = without_credentials(str(message))
        self.details = tuple(map(without_credentials, details))
        self.remedy = remedy and without_credentials(remedy)
        super().__init__(self.cause)
        self.place: str | None = None  # the innermost file or directory
        self.tensor: object = None  # the one that was streaming, until whoever knows its path has named it
        self._places: tuple[str, ...] = ()
        self._context: tuple[str, ...] = ()  # what stands before the cause, outermost first

    def at(self, place: object, action: str) -> Self:
        """Say what could not be done to which file, unless that file or one inside it is named already."""
        name = str(place)
        if not any(named.startswith(name) for named in self._places):
            self._places = (*self._places, name)
            self._context = (f"cannot {action} {name}: ", *self._context)
        self.place = self.place or without_credentials(name)
        if self.remedy is None:
            self.remedy = self.default_remedy
        return self

    def within(self, part: str) -> Self:
        """Say where inside the file it happened, as in "at 'layers/0'"."""
        self._context = (f"{part}, ", *self._context)
        return self

    @property
    def message(self) -> str:
        cause = f"{self.cause.removesuffix('.')}. {self.remedy}" if self.remedy else self.cause
        return without_credentials("".join([*self._context, cause]))

    @message.setter
    def message(self, text: str) -> None:
        self.cause, self.remedy, self._context = text, "", ()

    def __str__(self) -> str:
        return "\n  ".join([self.message, *self.details])

    def __reduce__(self) -> tuple[object, ...]:
        # A subclass may take other arguments, and the tensor that was streaming stays in its own process.
        return type(self).__new__, (type(self), self.cause), vars(self) | {"tensor": None}


class Damaged(Error):
    """A checkpoint is cut short, corrupt or lacks a part. Only this lets a run fall back to an older step."""

    default_remedy = "The checkpoint is damaged or incomplete; copy or download it again."


class Bug(Error):
    """An exception that its code did not mean to raise. It says nothing about the file."""

    def __init__(self, culprit: str, error: Exception) -> None:
        remedy = "That is a bug in its code, and the traceback shows where."
        super().__init__(f"{culprit} met {type(error).__name__}: {error}", remedy=remedy)
        self.__cause__ = error


@contextmanager
def explaining(action: str, place: object, *, plugin: str = "ckport") -> Iterator[None]:
    """Make whatever is raised inside an `Error` at `place`, keeping the cause."""
    try:
        yield
    except Error as error:
        error.at(place, action)
        raise
    except OSError as error:
        raise Error(error.strerror or str(error)).at(place, action) from error
    except Exception as error:
        raise Bug(plugin, error).at(place, action) from error
