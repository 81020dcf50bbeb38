"""Any fsspec file system as a store."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from .._errors import Error
from .store import Stat

if TYPE_CHECKING:
    from .._plugins.registry import Registry

_IDLE = 24 * 3600


def connect(url: str, options: Mapping[str, Any], registry: Registry) -> tuple[RemoteStore, str]:
    """The store and the path of a URL. `NAME+SCHEME://` goes through the plugin file system NAME."""
    import fsspec

    scheme, _, rest = url.partition("://")
    name, plus, inner = scheme.partition("+")
    if plus and name in registry.filesystems:
        return RemoteStore(registry.filesystems[name].load()(scheme=inner, **options), scheme), rest.rstrip("/")
    if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry and "::" not in scheme:
        for entry in registry.filesystems.values():
            return RemoteStore(entry.load()(scheme=scheme, **options), scheme), rest.rstrip("/")
    fs, path = fsspec.core.url_to_fs(url, **options)
    return RemoteStore(fs, scheme), path.rstrip("/")


class _Reader:
    stride = 1 << 22

    def __init__(self, fs: Any, path: str) -> None:
        self._fs, self._path = fs, path

    def pread(self, offset: int, size: int) -> bytes:
        chunk: bytes = self._fs.cat_file(self._path, start=offset, end=offset + size)
        if len(chunk) != size:
            raise Error(f"cannot read {self._path}: the store gave {len(chunk)} bytes of {size}.")
        return chunk

    def close(self) -> None:
        pass


class _Writer:
    seekable = False

    def __init__(self, file: Any) -> None:
        self._file = file

    def reserve(self, offset: int, size: int) -> None:
        pass

    def pwrite(self, offset: int, chunk: bytes | bytearray) -> None:
        self._file.write(bytes(chunk))

    def close(self) -> None:
        self._file.close()

    def abort(self) -> None:
        with suppress(Exception):
            self._file.close()


class RemoteStore:
    is_local = False

    def __init__(self, fs: Any, scheme: str) -> None:
        self._fs, self._scheme = fs, scheme

    def url(self, path: str) -> str:
        return path if "://" in path else f"{self._scheme}://{path.lstrip('/')}"

    def stat(self, path: str) -> Stat | None:
        try:
            info = self._fs.info(path)
        except FileNotFoundError:
            return None
        version = info.get("ETag") or info.get("etag") or info.get("mtime") or info.get("created") or ""
        return Stat(info["type"] == "directory", info.get("size") or 0, str(version))

    def list(self, path: str) -> dict[str, bool]:
        try:
            entries = self._fs.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        found = {entry["name"].rstrip("/"): entry["type"] == "directory" for entry in entries}
        return {name.rpartition("/")[2]: is_dir for name, is_dir in found.items() if name != path}

    def open(self, path: str, stat: Stat) -> _Reader:
        return _Reader(self._fs, path)

    def create(self, path: str) -> _Writer:
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return _Writer(self._fs.open(path, "wb"))

    def move(self, source: str, target: str) -> None:
        self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        self._fs.cp_file(source, target)
        self._fs.rm_file(source)

    def remove(self, path: str) -> None:
        if (stat := self.stat(path)) is not None and stat.is_dir:
            for name in self.list(path):
                self.remove(f"{path}/{name}")
            self.remove_if_empty(path)
        elif stat is not None:
            self._fs.rm_file(path)

    def remove_if_empty(self, path: str) -> bool:
        if self.list(path):
            return False
        with suppress(OSError):
            self._fs.rmdir(path)
        return True

    def sync(self, path: str) -> None:
        pass

    @contextmanager
    def lock(self, directory: str) -> Iterator[None]:
        yield

    @contextmanager
    def claim(self, directory: str) -> Iterator[None]:
        yield

    def is_abandoned(self, directory: str) -> bool:
        started = directory.rpartition("/")[2].split("-")[1]
        return started.isdigit() and time.time() - int(started) > _IDLE
