"""All that one operation has reached on any store: its connections, its open files and what it has learnt of them."""

from __future__ import annotations

import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .._contract.entries import StoreEntry
from .._contract.registry import Registry, default_registry
from .._contract.specs import parameters
from .._contract.stores import Stat, Store
from .._ir.data import Data, Range
from .._ir.errors import Error
from .compression import Inflation
from .local import LocalReader, LocalStore
from .members import MemberReader

_URL = re.compile(r"[A-Za-z][\w+.:-]+://")
_UNPACKED = 4  # decompressed files that are kept for whoever opens them next


def is_url(text: str) -> bool:
    return _URL.match(text) is not None and not text.startswith("file://")


@dataclass(frozen=True, eq=False)
class Connection:
    """A store, and how another process reaches it again."""

    store: Store
    url: str = ""
    options: Mapping[str, Any] | None = None
    has_hosts: bool = True
    inflation: Inflation | None = None  # of the outermost archive, if the store is one

    def lends_options_to(self, url: str) -> bool:
        """Whether these storage options, and so the credentials in them, may be used for another URL."""
        (scheme, _, rest), (other_scheme, _, other_rest) = self.url.partition("://"), url.partition("://")
        if not self.options or not is_url(url) or scheme.lower() != other_scheme.lower():
            return False
        return not self.has_hosts or _host(rest) == _host(other_rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Connection:
        return self  # connecting anew would find only the installed stores

    def __reduce__(self) -> tuple[Any, ...]:
        return (_reconnect, (self.url, self.options)) if self.url else (Connection, (self.store,))


DISK = Connection(LocalStore())


def connect(url: str, options: Mapping[str, Any], registry: Registry) -> tuple[Connection, str]:
    """The connection for a URL, and the path there."""
    scheme = url.partition("://")[0].lower()
    stores = registry.stores or default_registry().stores  # a registry without the installed plugins still has URLs
    entry: StoreEntry = stores[scheme] if scheme in stores or "*" not in stores else stores["*"]
    entry.require()
    factory = entry.load().connect
    store, path = factory(url, options, **({"registry": registry} if "registry" in parameters(factory, 2) else {}))
    innermost = stores.get(re.split(r"::|\+", scheme)[-1], entry)  # as in simplecache::s3://
    return Connection(store, url, dict(options), innermost.has_hosts), path


def _reconnect(url: str, options: Mapping[str, Any]) -> Connection:
    return connect(url, options, default_registry())[0]


def _host(rest: str) -> str:
    return re.split(r"[/?#]", rest)[0].rpartition("@")[2].lower()


def changed(name: str) -> Error:
    return Error(f"{name} changed while it was being read", remedy="Try again when nothing writes to it.")


class OpenFile:
    """A file as it was when it was first seen. A copy, in any process, opens it for itself."""

    __slots__ = ("__weakref__", "_connection", "is_local", "path", "pread", "reach", "reader", "stat", "stride")
    pread: Callable[[int, int], bytes]  # the reader's, or that of whoever reads ahead in this file

    def __init__(self, connection: Connection, path: str, stat: Stat) -> None:
        self._connection, self.path, self.stat, self.reach = connection, path, stat, 0
        self.reader = connection.store.open(path, stat)
        self.pread, self.stride, self.is_local = self.reader.pread, self.reader.stride, connection.store.is_local

    @property
    def store(self) -> Store:
        return self._connection.store

    @property
    def unread(self) -> int:
        """How many bytes at its end were neither read nor cut out for later."""
        return self.stat.size - (self.reader.reach if isinstance(self.reader, MemberReader) else self.reach)

    def data(self) -> Data:
        return self.reader if isinstance(self.reader, MemberReader) else Range(self, 0, self.stat.size)

    def pread_into(self, offset: int, out: Any) -> bool:
        return type(self.reader) is LocalReader and self.reader.pread_into(offset, out)

    def close(self) -> None:
        self.reader.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFile, (self._connection, self.path, self.stat)


class Storage:
    def __init__(self) -> None:
        self._files: weakref.WeakSet[OpenFile] = weakref.WeakSet()
        self._stats: dict[tuple[Store, str], Stat | None] | None = None
        self._listings: dict[tuple[Store, str], dict[str, bool]] = {}
        self._unpacked: OrderedDict[Hashable, Data] = OrderedDict()

    def open(self, connection: Connection, path: str, stat: Stat) -> OpenFile:
        self._files.add(file := OpenFile(connection, path, stat))
        return file

    def stat(self, store: Store, path: str) -> Stat | None:
        if self._stats is None or store.is_local:
            return store.stat(path)
        if (store, path) not in self._stats:
            self._stats[store, path] = self._stat_by_listings(store, path)
        return self._stats[store, path]

    def list(self, store: Store, path: str) -> dict[str, bool]:
        if self._stats is None or store.is_local:
            return store.list(path)
        if (store, path) not in self._listings:
            self._listings[store, path] = store.list(path)
        return self._listings[store, path]

    def _stat_by_listings(self, store: Store, path: str) -> Stat | None:
        """Sniffing a directory asks for dozens of names that it lacks, and its listing answers for them all."""
        unlisted = self._listings_without(store, path)
        if unlisted and store.lists_all:
            return None
        stat = store.stat(path)
        if stat is not None:  # such a store may list a name once it has been found
            for directory in unlisted:
                del self._listings[store, directory]
        return stat

    def _listings_without(self, store: Store, path: str) -> Sequence[str]:
        """The directories above a path that have been listed and do not lead to it."""
        found = []
        while "/" in path:
            path, _, name = path.rpartition("/")
            if (names := self._listings.get((store, path))) is None:
                continue
            if name in names:
                break
            found.append(path)
        return found

    @contextmanager
    def caching_stats(self) -> Iterator[None]:
        """Sniffing and placing ask about a few paths again and again, and on a remote store each time is a request.

        Nothing may be written inside.
        """
        outer, self._stats = self._stats, {} if self._stats is None else self._stats
        try:
            yield
        finally:
            self._stats = outer
            if outer is None:
                self._listings.clear()

    def unpacked(self, key: Hashable, unpack: Callable[[], Data]) -> Data:
        """A decompressed file. One is often opened twice in a row: to recognise its run, and to read it."""
        if key not in self._unpacked:
            self._unpacked[key] = unpack()
            if len(self._unpacked) > _UNPACKED:
                self._unpacked.popitem(last=False)
        return self._unpacked[key]

    def close(self) -> None:
        """Release the descriptors and the temporary files. What is read later opens its file again."""
        for file in tuple(self._files):
            file.close()
        self._unpacked.clear()
