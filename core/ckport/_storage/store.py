"""What the rest of ckport needs from a place that keeps files. Paths are absolute and use `/`."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from .._ir.data import File

#: Staging directories start with this, and listings leave them out.
STAGING = ".ckport-"


class Stat(NamedTuple):
    is_dir: bool
    size: int
    version: str  # changes when the content does: the inode and time, or an ETag


class OpenFile(File, Protocol):
    def close(self) -> None:
        """Release what is held. A later read opens the file again."""


class Sink(Protocol):
    """A new file. If it is `seekable`, threads write to it side by side; otherwise offsets come in order."""

    seekable: bool

    def reserve(self, offset: int, size: int) -> None: ...

    def pwrite(self, offset: int, chunk: bytes | bytearray) -> None: ...

    def close(self) -> None: ...

    def abort(self) -> None: ...


class Store(Protocol):
    is_local: bool

    def url(self, path: str) -> str:
        """The path as messages and reports show it, without credentials."""

    def stat(self, path: str) -> Stat | None:
        """Follows links. None if there is neither a file nor a directory."""

    def list(self, path: str) -> dict[str, bool]:
        """Each name in a directory, and whether it is a directory."""

    def open(self, path: str, stat: Stat) -> OpenFile: ...

    def create(self, path: str) -> Sink:
        """Makes missing parents."""

    def move(self, source: str, target: str) -> None:
        """Move a file, over any file at `target`, or a directory to a free name. Makes missing parents."""

    def remove(self, path: str) -> None:
        """Remove a file or a whole directory, if it is there."""

    def remove_if_empty(self, path: str) -> bool: ...

    def sync(self, path: str) -> None:
        """Make a file, or a directory's names, survive a power cut."""

    def lock(self, directory: str) -> AbstractContextManager[object]:
        """Keep other writers from publishing in a directory."""

    def claim(self, directory: str) -> AbstractContextManager[object]:
        """Make a staging directory, and mark it as in use."""

    def is_abandoned(self, directory: str) -> bool:
        """Whether the run that claimed a staging directory is gone."""
