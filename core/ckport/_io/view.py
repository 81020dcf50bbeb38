"""The files that have been opened from one starting point, such as those of one checkpoint, as they were then."""

from __future__ import annotations

import os
import time

from .._contract.stores import Stat
from .._ir.data import Data
from .._ir.errors import Damaged, Error
from . import compression
from .output import Output
from .scheduler import MEMORY, read_ahead
from .storage import Connection, OpenFile, Storage, changed

HEAD = 512
_PREVIEW = 1 << 22  # of a decompressed file, by which a huge archive of something else can be ruled out


class View:
    def __init__(self, storage: Storage, connection: Connection) -> None:
        self.storage, self.connection, self.store = storage, connection, connection.store
        self.files: dict[str, OpenFile] = {}
        self._heads: dict[tuple[str, int, bool], bytes] = {}
        self._unpacked: dict[tuple[str, int, bool], Data] = {}
        self._sealed_at: float | None = None

    def fresh(self) -> View:
        """The same store, with no file opened yet."""
        return View(self.storage, self.connection)

    def stat(self, path: str) -> Stat | None:
        return self.files[path].stat if path in self.files else self.storage.stat(self.store, path)

    def data(self, path: str, shown: str, layers: int = 0, is_preview: bool = False) -> Data:
        """A file's bytes, with some layers of compression taken off; for a preview, perhaps only their start."""
        if layers:
            return self._decompressed(path, shown, layers, is_preview)
        if (file := self.files.get(path)) is None:
            stat = self.stat(path)
            if stat is None or stat.is_dir:
                raise Damaged(f"the file {shown} is missing")
            self._check_age(path)
            file = self.files.setdefault(path, self.storage.open(self.connection, path, stat))
        return file.data()

    def head(self, path: str, shown: str, layers: int, is_preview: bool) -> bytes:
        if (key := (path, layers, is_preview)) not in self._heads:
            stat = self.stat(path)
            if stat is None or stat.is_dir:
                return b""
            data = self.data(path, shown, layers, is_preview)
            self._heads[key] = data.read(0, min(data.size, HEAD))
        return self._heads[key]

    def seal(self) -> None:
        """The reader has finished. A file that it left for later must be from the same save as those that it read."""
        self._sealed_at = time.time()

    def check_unchanged(self) -> None:
        for path, file in self.files.items():
            if self.store.stat(path) != file.stat:
                raise changed(self.store.url(path))

    def create(self, path: str, compress: str | None, replace: bool, instead_of: str | None) -> Output:
        raise Error(
            f"{self.store.url(path)} is not in a staging place",
            remedy="A plugin creates files only beside or under its target.",
        )

    def published(self, path: str) -> tuple[View, str] | None:
        """For a staged path, the view and the path that it will have."""
        return None

    def _decompressed(self, path: str, shown: str, layers: int, is_preview: bool) -> Data:
        packed = self.data(path, shown, layers - 1)
        is_preview = is_preview and packed.size > _PREVIEW // 64
        if (key := (path, layers, is_preview)) not in self._unpacked:
            method = compression.method_of(self.head(path, shown, layers - 1, False)) or ""

            def unpack() -> Data:
                with read_ahead(MEMORY) as ahead:
                    if layers == 1 and not is_preview and not self.store.is_local:
                        ahead.expect(self.files[path], 0, packed.size)
                    return Data.spool(compression.decompress(packed, method, _PREVIEW if is_preview else None))

            try:
                self._unpacked[key] = self.storage.unpacked((self.store, self.files[path].stat, key), unpack)
            except Damaged as error:
                error.within(f"in {shown}")
                raise
        if self.connection.inflation is not None:  # each time, since whoever asked first may have let an error pass
            self.connection.inflation.add((self.store, key), self._unpacked[key].size)
        return self._unpacked[key]

    def _check_age(self, path: str) -> None:
        is_late = self._sealed_at is not None and self.store.is_local
        if is_late and (self._sealed_at or 0) < os.path.getmtime(path) <= time.time():
            raise changed(path)
