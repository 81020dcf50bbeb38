"""What a place that keeps files implements. Its paths are absolute and use `/`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from .._ir.data import Data
from .._ir.errors import Error

if TYPE_CHECKING:
    from concurrent.futures import Future


class Stat(NamedTuple):
    is_dir: bool
    size: int
    version: str  # changes when the content does: the inode and time, or an ETag
    is_etag: bool = False  # the store derives `version` from the content, so it is the same for every client


class Member(NamedTuple):
    """An entry of an archive: a file if it has `open`, a symbolic link if it has `link`, and otherwise a directory."""

    name: str  # as the archive has it, with `/` between the parts
    size: int = 0
    open: Callable[[], Data] | None = None  # called from any thread
    link: str | None = None


class StoreReader(Protocol):
    stride: int  # the best size for one read

    def pread(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes, from any thread. Raises `Error` if the file is no longer the one that was opened."""

    def close(self) -> None:
        """Release what is held. A later read opens the file again."""


class StoreWriter(Protocol):
    """A new file. If it is `seekable`, threads write to it side by side; otherwise offsets come in order."""

    seekable: bool

    def reserve(self, offset: int, size: int) -> None: ...

    def pwrite(self, offset: int, chunk: bytes | bytearray | memoryview) -> None: ...

    def close(self) -> None: ...

    def abort(self) -> None: ...


class Store(ABC):
    """The abstract methods make a store that can be read. `create`, `move` and `remove` make one that is written."""

    #: ckport's own files, such as staging directories and locks, start with this. Listings leave them out.
    HIDDEN: ClassVar[str] = ".ckport-"
    is_local = False  # its paths are the operating system's
    lists_all = False  # `list` leaves nothing out, so a name that it lacks needs no `stat`

    @classmethod
    @abstractmethod
    def connect(cls, url: str, options: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[Store, str]:
        """The store of a URL, and the path in it. A parameter named `registry` is given the operation's."""

    @abstractmethod
    def url(self, path: str) -> str:
        """The path as messages and reports show it, without credentials."""

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """Follows links. None if there is neither a file nor a directory."""

    @abstractmethod
    def list(self, path: str) -> dict[str, bool]:
        """Each name in a directory, and whether it is a directory; none for anything else."""

    @abstractmethod
    def open(self, path: str, stat: Stat) -> StoreReader: ...

    def create(self, path: str) -> StoreWriter:
        """Makes missing parents."""
        raise _read_only(self, path)

    def upload(self, path: str, background: Callable[[int, Callable[[], Any]], Future[Any]]) -> StoreWriter:
        """`create`, for a store that can send the parts of a file side by side.

        `pwrite` may call `background(size, send)`, which runs `send` on a thread once the operation's memory has room
        for the `size` bytes that it holds.
        """
        return self.create(path)

    def vouches_for(self, path: str) -> bool:
        """Whether the store's own checksum of a file from `upload` is that of the bytes that were written to it."""
        return False

    def move(self, source: str, target: str) -> None:
        """Move a file, over any file at `target`, or a directory to a free name. Makes missing parents."""
        raise _read_only(self, target)

    def remove(self, path: str) -> None:
        """Remove a file or a whole directory, if it is there."""
        raise _read_only(self, path)

    def remove_if_empty(self, path: str) -> bool:
        return False

    def sync(self, path: str) -> None:  # noqa: B027
        """Make a file, or a directory's names, survive a power cut."""

    def lock(self, directory: str) -> AbstractContextManager[object]:
        """Keep other writers from publishing in a directory."""
        return nullcontext()

    def claim(self, directory: str) -> AbstractContextManager[object]:
        """Make a staging directory, and mark it as in use."""
        return nullcontext()

    def is_abandoned(self, directory: str) -> bool:
        """Whether the run that claimed a staging directory is gone."""
        return False


def _read_only(store: Store, path: str) -> Error:
    return Error(f"{store.url(path)} is on a store that can only be read", remedy="Write somewhere else.")
