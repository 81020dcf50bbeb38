"""An archive as a read-only store. A plugin lists the members; their names, links and limits are handled here.

An archive is mounted at its own path, so `run.tar/100` is its directory `100`. Outside that path there is nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from .._contract.entries import ArchiveEntry
from .._contract.registry import Registry
from .._contract.stores import Member, Stat, Store
from .._ir.errors import Damaged, Error, explaining
from .._ir.limits import check_limit
from .._ir.notes import note
from .._ir.text import some
from .compression import MOST_LAYERS, Inflation
from .location import Address, Location, is_litter, leads_outside, located, preview
from .members import MemberReader
from .storage import Connection
from .view import View

_MOST_LINKS = 40  # in one path, as for the kernel
_LEAST_SIZE = 512  # what any member counts for against the limit on inflation


class Listing:
    """An archive's members by their plain names, such as "run/100/a". The top directory is ""."""

    def __init__(self) -> None:
        self.members: dict[str, Member] = {}  # the files and the links
        self.directories: dict[str, list[str]] = {"": []}
        self.repeated: list[str] = []
        self._count = self._length = 0

    def add(self, member: Member) -> None:
        # A leading slash is dropped, as tar and unzip drop it.
        name = "/".join(part for part in member.name.split("/") if part not in ("", "."))
        is_directory = member.open is None and member.link is None
        self._count_in(member.name + (member.link or ""))
        if (name or not is_directory) and leads_outside(name):
            raise Error(
                f"the name of its member {member.name!r} leads outside it",
                remedy="ckport does not follow such names. Pack it again from the directory that holds it all.",
            )
        check_limit("depth", name.count("/"), "levels of directories")
        if is_directory:
            self._add_directory(name)
            return
        if name in self.directories:
            raise _file_and_directory(name)
        if name in self.members:
            self.repeated.append(name)
        else:
            self._enter(name)
        self.members[name] = member

    def resolve(self, name: str) -> str | None:
        """The file or directory that a name leads to through any links; None if the archive does not have it."""
        real, pending, links = "", name.split("/")[::-1], 0
        while pending:
            part = pending.pop()
            if real not in self.directories or (part == ".." and not real):
                return None
            if part == "..":
                real = real.rpartition("/")[0]
            elif part not in ("", "."):
                member = self.members.get(inner := _join(real, part))
                if member is None or member.link is None:
                    real = inner
                elif (links := links + 1) > _MOST_LINKS or member.link.startswith("/"):
                    return None
                else:
                    pending += member.link.split("/")[::-1]
        return real if real in self.members or real in self.directories else None

    @cached_property
    def links(self) -> dict[str, str | None]:
        """Where each link leads."""
        return {name: self.resolve(name) for name, member in self.members.items() if member.link is not None}

    @cached_property
    def linked(self) -> set[str | None]:
        """All that links lead to."""
        return set(self.links.values())

    def unpacked_size(self) -> int:
        """With a link counted as a copy."""
        files = (self.members.get(self.links.get(name) or name) for name in self.members)
        return sum(file.size for file in files if file is not None) + _LEAST_SIZE * len(self.members)

    def _add_directory(self, name: str) -> None:
        if name in self.members:
            raise _file_and_directory(name)
        if name not in self.directories:
            self._count_in(name)
            self._enter(name)
            self.directories[name] = []

    def _enter(self, name: str) -> None:
        parent, _, last = name.rpartition("/")
        self._add_directory(parent)
        self.directories[parent].append(last)

    def _count_in(self, text: str) -> None:
        self._count, self._length = self._count + 1, self._length + len(text)
        check_limit("leaves", self._count, "members")
        check_limit("header", self._length, "bytes of names")


class ArchiveStore(Store):
    def __init__(self, file: Location, kind: ArchiveEntry) -> None:
        self.file, self.kind = file, kind  # `file` has its compression taken off

    @cached_property
    def listing(self) -> Listing:
        listing = Listing()
        with explaining("read", self.file, plugin=f"the archive type {self.kind}"):
            for member in self.kind.load()(self.file.data()):
                listing.add(member)
        return listing

    @cached_property
    def _version(self) -> str:
        stat = self.file.view.stat(self.file.path)
        return "" if stat is None else stat.version

    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any]) -> tuple[Store, str]:
        raise NotImplementedError("it is reached through its file")

    def url(self, path: str) -> str:
        return self.file.store.url(path)

    def stat(self, path: str) -> Stat | None:
        if (name := self.real_name(path)) is None:
            return None
        member = self.listing.members.get(name)
        return Stat(member is None, 0 if member is None else member.size, self._version)

    def list(self, path: str) -> dict[str, bool]:
        listing, directory = self.listing, self.real_name(path)
        if directory not in listing.directories:
            return {}
        is_linked = directory != self.name_of(path)
        found = {}
        for last in listing.directories[directory]:
            name = _join(directory, last)
            real = listing.links.get(name, name)
            # Links to directories that are full of such links would make a walk endless.
            if real is not None and not (is_linked and real != name and real in listing.directories):
                found[last] = real in listing.directories
        return found

    def open(self, path: str, stat: Stat) -> MemberReader:
        member = self.listing.members[self.real_name(path) or ""]
        assert member.open is not None, "a link leads to a file"
        return MemberReader(member.size, member.open)

    def name_of(self, path: str) -> str | None:
        """A path's name in the archive; None if it lies outside."""
        return path[len(self.file.path) + 1 :] if f"{path}/".startswith(f"{self.file.path}/") else None

    def real_name(self, path: str) -> str | None:
        name = self.name_of(path)
        return None if name is None else self.listing.resolve(name)

    def files(self) -> dict[str, str | None]:
        """The name of each file and link but for desktop litter, and the name that it leads to."""
        names = (name for name in self.listing.members if not any(map(is_litter, name.split("/"))))
        return {name: self.listing.links.get(name, name) for name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        return ArchiveStore, (self.file, self.kind)  # only a process that looks inside lists it again


def kind_of(file: Location, registry: Registry) -> ArchiveEntry | None:
    """The type of archive that a file is, perhaps under compression. Only its start is read."""
    for _ in range(MOST_LAYERS):
        for kind in registry.archives.values():
            if kind.fits(file.head):
                return kind
        try:
            file = preview(file)
        except Error:  # a format's own file may start as a compressed one does; if none claims it, sniffing says why
            return None
    return None


def mount(file: Location, kind: ArchiveEntry) -> Location:
    """The top directory of an archive."""
    inflation = file.view.connection.inflation or Inflation(file.data().size)
    plain = file
    while not kind.fits(plain.head) and plain.decompressed is not plain:
        plain = plain.decompressed
    store = ArchiveStore(plain, kind)
    listing = store.listing
    inflation.add((outermost(file).store, file.path), listing.unpacked_size())
    if listing.repeated:
        note(f"{file} has {some(dict.fromkeys(listing.repeated))} more than once. The last counts, as in unpacking it.")
    if dangling := [name for name, real in store.files().items() if real is None]:
        note(f"{file} has links to what it does not hold, which were not followed: {some(dangling)}.")
    view = View(file.view.storage, Connection(store, inflation=inflation))
    return located(view, Address(file.path, file.address.shown))


def enclosing(place: Location, registry: Registry) -> tuple[Location, ArchiveEntry] | None:
    """The archive that a path runs through. Where asking costs a request, it must be named as one."""
    is_cheap = place.store.is_local or isinstance(place.store, ArchiveStore)
    suffixes = tuple(suffix for kind in registry.archives.values() for suffix in kind.suffixes)
    while (parent := place.parent).path != place.path:
        place = parent
        if (is_cheap or place.name.lower().endswith(suffixes)) and place.exists():
            kind = kind_of(place, registry)
            return None if kind is None else (place, kind)
    return None


def entered(place: Location, registry: Registry) -> Location:
    """`place`, in the store of the innermost archive that its path runs through."""
    while not place.exists() and (found := enclosing(Location(place), registry)) is not None:
        place = located(mount(*found).view, place.address)
    return place


def types_around(place: Location) -> Iterator[ArchiveEntry]:
    """The type of each archive that a place lies in, innermost first."""
    while isinstance(store := place.store, ArchiveStore):
        yield store.kind
        place = store.file


def outermost(place: Location) -> Location:
    """The real file that holds what lies in an archive; otherwise `place` itself."""
    while isinstance(store := place.store, ArchiveStore):
        place = located(store.file.view, store.file.address._replace(layers=0))
    return place


def _join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def _file_and_directory(name: str) -> Damaged:
    return Damaged(f"its member '{name}' is both a file and a directory")
