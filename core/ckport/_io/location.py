"""A file or directory on any store. Plugins do all their I/O through it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from .._contract.registry import Registry, default_registry
from .._contract.stores import Store
from .._ir.data import Data
from .._ir.errors import Error
from .._ir.limits import check_limit
from . import compression
from .local import real_name
from .output import Output
from .storage import DISK, Connection, Storage, connect, is_url
from .view import View

_LITTER = (Store.HIDDEN, "._", ".DS_Store", "Thumbs.db", "__MACOSX")


class Address(NamedTuple):
    path: str  # in its store
    shown: str  # as the user wrote it
    has_slash: bool = False  # it ended in one, and so means a directory
    layers: int = 0  # of compression, which are taken off
    is_preview: bool = False  # the start of the decompressed bytes will do


class Location:
    """A local path or a URL, as an immutable value. `options` go to the URL's store.

    A relative path starts from `directory`. Given a `Location`, it is the same place with nothing known of it yet.
    `/` gives what lies inside, and refuses a name that leads outside, so a name from a file is safe to use.
    """

    __slots__ = ("__weakref__", "address", "view")
    address: Address  # for the core: where it is
    view: View  # for the core: through which its operation reads

    def __init__(
        self,
        path: Place,
        options: Mapping[str, Any] | None = None,
        *,
        registry: Registry | None = None,
        directory: str | None = None,
    ) -> None:
        if isinstance(path, Location):
            _bind(self, path.view.fresh(), path.address)
            return
        text = os.fspath(path)
        if not text or "\0" in text:
            raise Error(f"{text!r} is not a path.")
        if is_url(text):
            connection, inner = connect(text, options or {}, registry or default_registry())
            shown = connection.store.url(inner)
        else:
            connection, shown = DISK, text.removeprefix("file://").rstrip("/" + os.sep) or "/"
            inner = _absolute(os.path.join(directory or "", os.path.expanduser(shown))).replace(os.sep, "/")
        _bind(self, View(Storage(), connection), Address(inner, shown, text.endswith(("/", os.sep))))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def store(self) -> Store:
        return self.view.store

    @property
    def path(self) -> str:
        """Its absolute path in its `store`."""
        return self.address.path

    @property
    def parent(self) -> Location:
        path = self.path.rpartition("/")[0] or ("/" if self.path.startswith("/") else "")
        above, slash, name = self.address.shown.rpartition("/")
        if name != self.name or is_url(self.address.shown):
            published = self.view.published(path)
            return located(self.view, Address(path, self.store.url(published[1] if published else path)))
        return located(self.view, Address(path, above or slash or "."))

    def __truediv__(self, name: str) -> Location:
        if leads_outside(name):
            raise Error(f"the name {name!r} leads outside {self}, and ckport does not follow such names.")
        shown = name if self.address.shown == "." else _join(self.address.shown, name)
        return located(self.view, Address(_join(self.path, name), shown))

    def exists(self) -> bool:
        return self.view.stat(self.path) is not None

    def is_dir(self) -> bool:
        stat = self.view.stat(self.path)
        return stat is not None and stat.is_dir

    def is_file(self) -> bool:
        stat = self.view.stat(self.path)
        return stat is not None and not stat.is_dir

    def entries(self) -> dict[str, bool]:
        """The `names`, each with whether it is a directory."""
        found = self.view.storage.list(self.store, self.path)
        return {name: found[name] for name in sorted(found) if not is_litter(name)}

    def names(self) -> list[str]:
        """The names in this directory, sorted, without desktop litter; none if it is no directory."""
        return list(self.entries())

    def walk(self) -> Iterator[str]:
        """The relative name of every file beneath this directory, sorted."""

        def below(directory: Location, prefix: str) -> Iterator[str]:
            check_limit("depth", prefix.count("/"), "levels of directories")
            for name, is_dir in directory.entries().items():
                yield from below(directory / name, f"{prefix}{name}/") if is_dir else [prefix + name]

        return below(self, "")

    def data(self) -> Data:
        """The file's bytes, lazily. A missing file raises `Damaged`."""
        path, shown, _, layers, is_preview = self.address
        return self.view.data(path, shown, layers, is_preview)

    def open(self) -> BinaryIO:
        """The file, buffered and seekable, for parsing a header."""
        return self.data().open()

    def read(self) -> bytes:
        """A whole small file, such as an index. One over the header limit is refused."""
        data = self.data()
        check_limit("header", data.size, f"bytes in {self.name}")
        return data.read()

    @property
    def head(self) -> bytes:
        """The first 512 bytes, for sniffing; none for a directory or a missing file."""
        path, shown, _, layers, is_preview = self.address
        return self.view.head(path, shown, layers, is_preview)

    @property
    def decompressed(self) -> Location:
        """This location with one layer of compression taken off, into a temporary file; or else itself."""
        return _without_layer(self, is_preview=False)

    def create(
        self, *, compress: str | None = None, replace: bool = False, instead_of: Location | None = None
    ) -> Output:
        """Start a file under a writer's `target`. `compress` is "gz", "bz2", "xz" or "zst".

        `replace` marks a file that each save renews, such as a run's index, so that it needs no `overwrite`.
        `instead_of` is another name under which the same checkpoint may lie, as one file is for an index of shards.
        """
        return self.view.create(self.path, compress, replace, None if instead_of is None else instead_of.path)

    @property
    def destination(self) -> Location:
        """Where a staged location will be published, so that a writer can look at what is there now."""
        published = self.view.published(self.path)
        return self if published is None else located(published[0], self.address._replace(path=published[1]))

    @property
    def wants_directory(self) -> bool:
        """Whether the user named a directory: one that exists, or with a trailing slash."""
        return self.address.has_slash or self.destination.is_dir()

    def __setattr__(self, name: str, value: object) -> None:
        if name in Location.__slots__:
            raise AttributeError("a Location cannot be changed")
        super().__setattr__(name, value)  # a subclass may have attributes of its own

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.view.connection, self.address)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self.store.url(self.path) == other.store.url(other.path)

    def __hash__(self) -> int:
        return hash(self.path)

    def __str__(self) -> str:
        return self.address.shown

    def __repr__(self) -> str:
        return f"Location({self.address.shown!r})"


#: Whatever names a file or directory.
Place = str | os.PathLike[str] | Location


def located(view: View, address: Address) -> Location:
    return _bind(object.__new__(Location), view, address)


def _bind(place: Location, view: View, address: Address) -> Location:
    object.__setattr__(place, "view", view)
    object.__setattr__(place, "address", address)
    return place


def preview(place: Location) -> Location:
    """Like `decompressed`, but of a large file only the start is there."""
    return _without_layer(place, is_preview=True)


def _without_layer(place: Location, *, is_preview: bool) -> Location:
    if compression.method_of(place.head) is None:
        return place
    inner = located(place.view, place.address._replace(layers=place.address.layers + 1, is_preview=is_preview))
    inner.data()  # so that a broken stream is an error here
    return inner


def _arrived(connection: Connection, address: Address) -> Location:
    return located(View(Storage(), connection), address)


def identity(place: Location) -> str:
    """Equal for two names of one place."""
    return os.path.normcase(os.path.realpath(place.path)) if place.store.is_local else place.store.url(place.path)


def is_litter(name: str) -> bool:
    return name.startswith(_LITTER)


def leads_outside(name: str) -> bool:
    """Whether a relative name could mean anything but a place beneath its directory, on any system."""
    if "\0" in name or (os.name == "nt" and (":" in name or name.startswith("\\"))):
        return True
    return not {"", ".", ".."}.isdisjoint(name.split("/")) or ("\\" in name and ".." in re.split(r"[/\\]", name))


def _join(directory: str, name: str) -> str:
    return f"{directory}{name}" if directory.endswith("/") or not directory else f"{directory}/{name}"


def _absolute(path: str) -> str:
    # After a link, ".." is not the textual parent. A last link stays, since side files lie beside the link.
    return os.path.abspath(real_name(path) if ".." in path.split(os.sep) else path)
