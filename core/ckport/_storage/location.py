"""A file or directory on any storage. Plugins do all their I/O through it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO

from .._errors import Damaged, Error
from .._ir.data import CHUNK, Data, Range
from .._limits import check_limit
from . import compression
from .local import LOCAL, changed
from .store import STAGING, OpenFile, Stat, Store

if TYPE_CHECKING:
    from .._plugins.registry import Registry
    from .draft import Draft
    from .output import Output

_URL = re.compile(r"[A-Za-z][\w+.:-]+://")
_LITTER = (STAGING, "._", ".DS_Store", "Thumbs.db", "__MACOSX")
_HEAD = 512
_GLIMPSE = 1 << 22


class Visit:
    """The files that have been opened from one starting point, as they were then."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.files: dict[str, tuple[Stat, OpenFile]] = {}
        self.opened_at: float | None = None  # when its reader had finished

    def check_old_enough(self, path: str) -> None:
        """A file that a reader left for later must be from the same save as those that it has read."""
        if (
            self.opened_at is not None
            and self.store.is_local
            and self.opened_at < os.path.getmtime(path) <= time.time()
        ):
            raise changed(path)

    def check_unchanged(self) -> None:
        for path, (stat, _) in self.files.items():
            if self.store.stat(path) != stat:
                raise changed(self.store.url(path))

    def close(self) -> None:
        for _, file in self.files.values():
            file.close()


class OneFile:
    """As much of a store as sniffing needs, for bytes that are in no file."""

    is_local, stride, reach = False, CHUNK, 0

    def __init__(self, path: str, content: Data) -> None:
        self._path, self._content = path, content

    def url(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Stat | None:
        return Stat(False, self._content.size, "") if path == self._path else None

    def list(self, path: str) -> dict[str, bool]:
        return {}

    def open(self, path: str, stat: Stat) -> OneFile:
        return self

    def pread(self, offset: int, size: int) -> bytes:
        return self._content.read(offset, offset + size)


class Location:
    """A local path or a URL. `options` go to the URL's fsspec file system.

    `/` gives what lies inside, and refuses a name that leads outside, so a name from a file is safe to use.
    """

    _staging: Draft | None = None
    _content: Data | None = None  # stands in for the file's own bytes
    _as_directory = False  # it was written with a trailing slash

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: Mapping[str, Any] | None = None,
        *,
        registry: Registry | None = None,
    ) -> None:
        text = os.fspath(path)
        if not text or "\0" in text:
            raise Error(f"{text!r} is not a path.")
        self._as_directory = text.endswith(("/", os.sep))
        self._options = dict(options or {})
        store: Store = LOCAL
        if _URL.match(text) and not text.startswith("file://"):
            from .._plugins.registry import default_registry
            from .remote import connect

            store, self._path = connect(text, self._options, registry or default_registry())
            self._shown = store.url(self._path)
        else:
            self._shown = text.removeprefix("file://").rstrip("/" + os.sep) or "/"
            self._path = _absolute(os.path.expanduser(self._shown)).replace(os.sep, "/")
        self._visit = Visit(store)

    @classmethod
    def _of(cls, content: Data) -> Location:
        """Bytes as a file that has no name and no neighbours."""
        place = cls("/value")
        place._visit = Visit(OneFile(place._path, content))  # type: ignore[arg-type]
        return place

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        path = self._path.rpartition("/")[0] or ("/" if self._path.startswith("/") else "")
        above, slash, name = self._shown.rpartition("/")
        if self._staging is not None and self._staging.target == self:
            return self._at(path, str(self.destination.parent))
        if name != self.name or not self._store.is_local:
            return self._at(path, self._store.url(path))
        return self._at(path, above or slash or ".")

    def __truediv__(self, name: str) -> Location:
        if leads_outside(name):
            raise Error(f"the name {name!r} leads outside {self}, and ckport does not follow such names.")
        return self._at(_join(self._path, name), name if self._shown == "." else _join(self._shown, name))

    def exists(self) -> bool:
        return self._stat() is not None

    def is_dir(self) -> bool:
        stat = self._stat()
        return stat is not None and stat.is_dir

    def is_file(self) -> bool:
        stat = self._stat()
        return stat is not None and not stat.is_dir

    def names(self) -> list[str]:
        """The names in this directory, sorted, without desktop litter; none if it is no directory."""
        return list(self._listing())

    def walk(self) -> Iterator[str]:
        """The relative name of every file beneath this directory, sorted."""

        def below(directory: Location, prefix: str) -> Iterator[str]:
            check_limit("depth", prefix.count("/"), "levels of directories")
            for name, is_dir in directory._listing().items():
                yield from below(directory / name, f"{prefix}{name}/") if is_dir else [prefix + name]

        return below(self, "")

    def data(self) -> Data:
        """The file's bytes, lazily. A missing file raises `Damaged`."""
        known = self._visit.files.get(self._path)
        if known is None:
            stat = self._stat()
            if stat is None or stat.is_dir:
                raise Damaged(f"the file {self} is missing")
            self._visit.check_old_enough(self._path)
            known = self._visit.files.setdefault(self._path, (stat, self._store.open(self._path, stat)))
        return self._content or Range(known[1], 0, known[0].size)

    def open(self) -> BinaryIO:
        """The file, buffered and seekable, for parsing a header."""
        return self.data().open()

    def read(self) -> bytes:
        """A whole small file, such as an index. One over the header limit is refused."""
        data = self.data()
        check_limit("header", data.size, f"bytes in {self.name}")
        return data.read()

    @cached_property
    def head(self) -> bytes:
        """The first 512 bytes, for sniffing; none for a directory or a missing file."""
        data = self.data() if self.is_file() else Data.of(b"")
        return data.read(0, min(data.size, _HEAD))

    @cached_property
    def decompressed(self) -> Location:
        """This location with its gzip, bzip2, xz or zstd layer taken off, into a temporary file; or else itself."""
        return self._decompress(None)

    @cached_property
    def _glimpse(self) -> Location:
        """Only the start of `decompressed`, by which a huge archive of something else can be ruled out."""
        return self._decompress(_GLIMPSE if self.head and self.data().size > _GLIMPSE // 64 else None)

    def _decompress(self, most: int | None) -> Location:
        method = compression.method_of(self.head)
        if method is None:
            return self
        view = self._at(self._path, self._shown)
        try:
            view._content = Data.spool(compression.decompress(self.data(), method, most))
        except Damaged as error:
            raise Damaged(f"in {self}, {error}") from error
        if most is None or view._content.size < most:
            self.decompressed = view
        return view

    def create(
        self, *, compress: str | None = None, replace: bool = False, instead_of: Location | None = None
    ) -> Output:
        """Start a file under a writer's `target`. `compress` is "gz", "bz2", "xz" or "zst".

        `replace` marks a file that each save renews, such as a run's index, so that it needs no `--force`.
        `instead_of` is another name under which the same checkpoint may lie, as one file is for an index of shards.
        """
        if self._staging is None:
            raise Error(f"{self} is not in a staging place. A plugin creates files only beside or under its target.")
        return self._staging.create(self._path, compress, replace, instead_of)

    @property
    def destination(self) -> Location:
        """Where a staged location will be published, so that a writer can look at what is there now."""
        return self if self._staging is None else self._staging.destination(self._path)

    @property
    def wants_directory(self) -> bool:
        """Whether the user named a directory: one that exists, or with a trailing slash."""
        place = self.destination
        return place._as_directory or place.is_dir()

    @property
    def _store(self) -> Store:
        return self._visit.store

    def _stat(self) -> Stat | None:
        known = self._visit.files.get(self._path)
        return self._store.stat(self._path) if known is None else known[0]

    def _listing(self) -> dict[str, bool]:
        found = self._store.list(self._path)
        return {name: found[name] for name in sorted(found) if not name.startswith(_LITTER)}

    def _at(self, path: str, shown: str) -> Location:
        other = object.__new__(Location)
        other._path, other._shown, other._visit, other._options = path, shown, self._visit, self._options
        other._staging = self._staging
        return other

    def _fresh(self) -> Location:
        """The same place, with no file opened yet."""
        other = self._at(self._path, self._shown)
        other._visit, other._content, other._as_directory = Visit(self._store), self._content, self._as_directory
        return other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self._store.url(self._path) == other._store.url(other._path)

    def __hash__(self) -> int:
        return hash(self._path)

    def __str__(self) -> str:
        return self._shown

    def __repr__(self) -> str:
        return f"Location({self._shown!r})"


#: Whatever names a file or directory.
Place = str | os.PathLike[str] | Location


def same_server(url: str, other: str) -> bool:
    """Whether one URL's storage options, and so its credentials, may be used for the other."""
    (scheme, _, rest), (other_scheme, is_url, other_rest) = url.partition("://"), other.partition("://")
    if not is_url or scheme.lower() != other_scheme.lower():
        return False
    # Only these have a bucket or an owner where others have a host.
    names_no_host = re.split(r"::|\+", scheme.lower())[-1] in ("s3", "s3a", "gs", "gcs", "hf", "memory")
    return names_no_host or _host(rest) == _host(other_rest)


def _host(rest: str) -> str:
    return re.split(r"[/?#]", rest)[0].rpartition("@")[2].lower()


def leads_outside(name: str) -> bool:
    """Whether a relative name could mean anything but a place beneath its directory, on any system."""
    if "\0" in name or (os.name == "nt" and (":" in name or name.startswith("\\"))):
        return True
    return not {"", ".", ".."}.isdisjoint(name.split("/")) or ("\\" in name and ".." in re.split(r"[/\\]", name))


def _join(directory: str, name: str) -> str:
    return f"{directory}{name}" if directory.endswith("/") or not directory else f"{directory}/{name}"


def _absolute(path: str) -> str:
    # After a link, ".." is not the textual parent. A last link stays, since side files lie beside the link.
    if ".." not in path.split(os.sep):
        return os.path.abspath(path)
    directory, name = os.path.split(path)
    return os.path.abspath(os.path.join(os.path.realpath(directory), name))
