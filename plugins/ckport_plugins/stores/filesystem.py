"""Any fsspec file system as a store. It calls only methods that take a path literally, never as a glob."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any, TypeVar

from ckport import Error, Registry, Stat, Store, StoreReader, StoreWriter

from .client import Client
from .connecting import reach
from .lease import Holder, holding
from .parts import PART
from .reading import BlockCache, Reader

T = TypeVar("T")

DIRECTORY = Stat(True, 0, "")
COPY_PATIENCE = 3600.0  # seconds that a store may take to finish a copy which it has accepted

_TAGS = ("md5Hash", "crc32c", "ETag", "etag", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "modify", "created")
_STAGE = re.compile(rf"{re.escape(Store.HIDDEN)}\d+-[0-9a-f]+")
_CREATING = threading.Lock()


class RemoteStore(Store):
    """A file system with directories of its own, and perhaps with a rename. `origin` is the URL of the path `root`."""

    def __init__(self, fs: Any, client: Client, origin: str, root: str = "", *, read_only: bool = False) -> None:
        self.fs, self.client, self._origin, self._root, self._read_only = fs, client, origin, root, read_only
        self._lapsed: set[tuple[str, int]] = set()  # processes that died while they held a lock
        self._blocks = BlockCache()

    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any], registry: Registry) -> tuple[Store, str]:
        scheme, _, rest = url.partition("://")
        client = Client(url, options)
        return client.once(
            "reach", f"{scheme}://", partial(cls._reach, scheme.lower(), rest, dict(options), client, registry)
        )

    @classmethod
    def _reach(
        cls, scheme: str, rest: str, options: dict[str, Any], client: Client, registry: Registry
    ) -> tuple[RemoteStore, str]:
        found = reach(scheme, rest.rstrip("/"), options, registry)
        return cls(found.fs, client, found.origin, found.root), found.path

    def url(self, path: str) -> str:
        return self._origin + (path[len(self._root) :] if path.startswith(self._root) else "")

    def call(self, doing: str, path: str, action: Callable[[], T], *expected: type[OSError]) -> T:
        return self.client.call(doing, self.url(path), action, *expected)

    # Reading

    def stat(self, path: str) -> Stat | None:
        self._forget_listings()
        try:
            info = self.call("read", path, lambda: self._info(path), FileNotFoundError, NotADirectoryError)
        except OSError:
            return None
        if info["type"] == "directory":
            return DIRECTORY
        tags = [str(info[key]).strip('"') for key in _TAGS if info.get(key)]
        times = [str(info[key]) for key in _TIMES if info.get(key)]
        return Stat(False, info.get("size") or 0, [*tags, *times, ""][0], is_etag=bool(tags))

    def list(self, path: str) -> dict[str, bool]:
        self._forget_listings()
        try:
            found = self.call("list", path, lambda: self._ls(path), FileNotFoundError, NotADirectoryError)
        except OSError:
            return {}
        names: dict[str, bool] = {}
        for entry in found:
            if (name := entry["name"].strip("/")) != path.strip("/"):  # a file lists as itself
                name = name.rpartition("/")[2]
                names[name] = names.get(name, False) or entry["type"] == "directory" or entry["name"].endswith("/")
        return names

    def open(self, path: str, stat: Stat) -> StoreReader:
        def fetch(start: int, stop: int) -> bytes:
            chunk, version = self._fetch(path, start, stop)
            is_whole = len(chunk) == stop - start
            # Asked after the read, so that a range of a newer file cannot pass.
            if not (is_whole and version == stat.version) and self.stat(path) != stat:
                raise Error(
                    f"{self.url(path)} changed while it was being read", remedy="Try again when nothing writes to it."
                )
            if is_whole:
                return chunk
            raise ConnectionError(f"the store gave {len(chunk):,} bytes for a range of {stop - start:,}")

        identity = (path, stat) if stat.is_etag else object()
        return Reader(
            lambda start, stop: self.call("read", path, partial(fetch, start, stop)), stat.size, identity, self._blocks
        )

    def get(self, path: str) -> bytes | None:
        """A small file, or None if it is not there."""
        self._forget_listings()
        try:
            return self.call("read", path, lambda: self._fetch_whole(path), FileNotFoundError)
        except FileNotFoundError:
            return None

    def _info(self, path: str) -> Any:
        return self.fs.info(path)

    def _ls(self, path: str) -> Any:
        return self.fs.ls(path, detail=True)

    def _fetch(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        """A range, and the file's `Stat.version` if the answer tells it."""
        from fsspec import AbstractFileSystem

        # The default goes through a buffered file, which would read megabytes ahead.
        buffered = type(self.fs).cat_file is AbstractFileSystem.cat_file and not self.fs.async_impl
        options = {"cache_type": "none"} if buffered else {}
        return bytes(self.fs.cat_file(path, start=start, end=stop, **options)), None

    def _fetch_whole(self, path: str) -> bytes:
        return bytes(self.fs.cat_file(path))

    def _forget_listings(self) -> None:
        self.fs.invalidate_cache()

    # Writing

    def create(self, path: str) -> StoreWriter:
        self._prepare(path)
        return Upload(self, path)

    def put(self, path: str, content: bytes) -> None:
        self.call("write", path, lambda: self.fs.pipe_file(path, content))

    def put_if_absent(self, path: str, content: bytes) -> bool:
        self._prepare(path)
        try:
            with _CREATING:  # where the store only looks and then writes, this process at least takes turns
                self._forget_listings()
                self.call("write", path, lambda: self.fs.pipe_file(path, content, mode="create"), FileExistsError)
        except FileExistsError:
            return False
        return True

    def move(self, source: str, target: str) -> None:
        if (stat := self.stat(source)) is None:
            raise Error("another process has removed it.").at(self.url(source), "move")
        if stat.is_dir:
            for name in self.list(source):
                self.move(f"{source}/{name}", f"{target}/{name}")
            self.remove_if_empty(source)
        else:
            self._prepare(target)
            self._move_file(source, target, stat)

    def remove(self, path: str) -> None:
        if (stat := self.stat(path)) is not None:
            self._remove(path, stat.is_dir)

    def remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.call("remove", path, lambda: self.fs.rm_file(path), FileNotFoundError)

    def release(self, path: str, is_mine: Callable[[], bool]) -> None:
        """Remove a lease. If the answer is lost, the file that a second attempt finds may be the next holder's."""
        attempts = count()

        def attempt() -> None:
            is_first = next(attempts) == 0
            if is_first or is_mine():
                self.fs.rm_file(path)

        with suppress(FileNotFoundError):
            self.call("remove", path, attempt, FileNotFoundError)

    def remove_if_empty(self, path: str) -> bool:
        if self.list(path):
            return False
        self._remove_directory(path)
        return True

    def sync(self, path: str) -> None:
        """What a remote store has acknowledged is its to keep."""

    def _prepare(self, path: str) -> None:
        if directory := path.rpartition("/")[0]:
            self.call("write", directory, lambda: self.fs.makedirs(directory, exist_ok=True))

    def _move_file(self, source: str, target: str, stat: Stat) -> None:
        from fsspec import AbstractFileSystem

        if type(self.fs).mv is AbstractFileSystem.mv:  # it has no rename, and the default expands globs
            self._copy(source, target, stat)
            self._await_copy(target, stat.size)
            self.remove_file(source)
        else:
            self._rename(source, target, stat, self.fs.mv)

    def _rename(self, source: str, target: str, stat: Stat, rename: Callable[[str, str], object]) -> None:
        try:
            self.call("write", target, lambda: rename(source, target), FileNotFoundError)
        except FileNotFoundError:  # an attempt whose answer was lost may have done it
            if (moved := self.stat(target)) is None or moved.size != stat.size:
                raise Error("another process has removed it.").at(self.url(source), "move") from None

    def _copy(self, source: str, target: str, stat: Stat) -> None:
        self.call("write", target, lambda: self.fs.cp_file(source, target))

    def _await_copy(self, target: str, size: int) -> None:
        """Azure only starts a copy, and its target is empty until that is done. Removing the source would end it."""
        deadline, pause = time.monotonic() + COPY_PATIENCE, 0.02
        while (copy := self.stat(target)) is None or copy.size != size:
            if time.monotonic() > deadline:
                unfinished = Error("the store did not finish copying it", remedy="Try again later.")
                raise unfinished.at(self.url(target), "write")
            time.sleep(pause)
            pause = min(2 * pause, 5)

    def _remove_directory(self, path: str) -> None:
        """One that is empty."""
        with suppress(Error, OSError):  # it is gone already, or no longer empty
            self.call("remove", path, lambda: self.fs.rmdir(path), OSError)

    def _remove(self, path: str, is_dir: bool) -> None:
        if is_dir:
            for name, holds_more in self.list(path).items():
                self._remove(f"{path}/{name}", holds_more)
            self.remove_if_empty(path)
        else:
            self.remove_file(path)

    # Taking turns

    @contextmanager
    def lock(self, directory: str) -> Iterator[None]:
        if self._read_only:
            raise Error(f"{self._origin} can only be read", remedy="Write somewhere else, and upload from there.")
        with holding(self, f"{directory}/{Store.HIDDEN}lock") as lapsed:
            if lapsed is not None and lapsed.process != Holder.new().process:
                self._lapsed.add(lapsed.process)
            yield

    @contextmanager
    def claim(self, directory: str) -> Iterator[None]:
        with holding(self, f"{directory}/owner"):
            yield

    def is_abandoned(self, directory: str) -> bool:
        if not is_stage(directory):
            return False
        # Claims are made under the lock, as is this call, so a directory without an owner is not about to get one.
        owner = Holder.of(self, f"{directory}/owner")
        return owner is None or owner.process in self._lapsed or owner.is_gone()


def is_stage(path: str) -> bool:
    return _STAGE.fullmatch(path.rpartition("/")[2]) is not None


class Upload:
    """A new file. A small one is sent with one request; a large one streams through the file system's own file."""

    seekable = False

    def __init__(self, store: RemoteStore, path: str) -> None:
        self._store, self._path = store, path
        self._buffer = bytearray()
        self._file: Any = None

    def reserve(self, offset: int, size: int) -> None:
        pass

    def pwrite(self, offset: int, chunk: bytes | bytearray | memoryview) -> None:
        self._buffer += chunk
        if len(self._buffer) > PART:
            self._store.client.once("write", self._store.url(self._path), self._stream)

    def close(self) -> None:
        if self._file is None:
            self._store.put(self._path, bytes(self._buffer))
        else:
            for step in (self._stream, self._file.close):
                self._store.client.once("write", self._store.url(self._path), step)
        self._file, self._buffer = None, bytearray()

    def abort(self) -> None:
        if self._file is not None:
            with suppress(Exception):  # what it leaves goes with the staging directory
                self._file.close()

    def _stream(self) -> None:
        if self._file is None:
            self._file = self._store.fs.open(self._path, "wb", block_size=PART)
        self._file.write(bytes(self._buffer))
        self._buffer.clear()
