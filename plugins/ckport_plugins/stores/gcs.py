"""Google Cloud Storage. A large file is sent as several objects, which the server then joins."""

from __future__ import annotations

import base64
from contextlib import suppress
from functools import cache
from typing import IO, Any

from ckport import Error, Registry, Stat, Store, StoreWriter

from .buckets import BucketStore
from .client import Client
from .filesystem import RemoteStore
from .objects import split_login
from .parts import Background, PartWriter, side_by_side

_MOST_JOINED = 32  # objects, with one request


class GcsStore(BucketStore):
    PERMISSION = "storage.objects.list"
    CHECKSUM = "crc32c"

    @classmethod
    def _reach(
        cls, scheme: str, rest: str, options: dict[str, Any], client: Client, registry: Registry
    ) -> tuple[RemoteStore, str]:
        import fsspec

        fs = _without_retries(fsspec.get_filesystem_class(scheme))(**{**options, "use_listings_cache": False})
        path = split_login(rest.rstrip("/"))[1]
        return cls(fs, client, f"{scheme}://", path), path

    def upload(self, path: str, background: Background) -> StoreWriter:
        return self.create(path) if self._is_zonal(path) else _Composed(self, path, background)

    def _info(self, path: str) -> Any:
        # `info` lists as well, even for a file, and each range that is read is followed by this call.
        with suppress(FileNotFoundError):
            return self._await("_get_object", path)
        return self.fs.info(path)

    def _move_file(self, source: str, target: str, stat: Stat) -> None:
        if self._is_zonal(source):  # such a bucket can rename an object, but neither copy nor join any
            self._rename(source, target, stat, self.fs.mv_file)
        else:
            super()._move_file(source, target, stat)

    def _remove_directory(self, path: str) -> None:
        super()._remove_directory(path)
        if "/" in path:  # for a bucket, `rmdir` would remove that
            with suppress(Error, OSError):  # only a hierarchical bucket has folders, and this one may be in use again
                self.call("remove", path, lambda: self.fs.rmdir(path), OSError)

    def _is_zonal(self, path: str) -> bool:
        if not hasattr(self.fs, "_is_zonal_bucket"):
            return False
        return bool(self.call("write", path, lambda: self._await("_is_zonal_bucket", path.partition("/")[0])))

    def _await(self, coroutine: str, *arguments: object) -> Any:
        from fsspec.asyn import sync

        return sync(self.fs.loop, getattr(self.fs, coroutine), *arguments)


@cache
def _without_retries(filesystem: Any) -> Any:
    """gcsfs's own would multiply with the client's attempts, and log each failure with its credentials."""
    request = getattr(getattr(filesystem, "_request", None), "__wrapped__", None)
    return filesystem if request is None else type(filesystem.__name__, (filesystem,), {"_request": request})


class _Composed(PartWriter):
    """What a failure leaves of its parts goes with the staging directory."""

    def __init__(self, store: GcsStore, path: str, background: Background) -> None:
        import google_crc32c

        super().__init__(background)
        self._store, self._path, self._crc32c = store, path, google_crc32c.Checksum()

    def pwrite(self, offset: int, chunk: bytes | bytearray | memoryview) -> None:
        self._crc32c.update(bytes(chunk))
        super().pwrite(offset, chunk)

    def close(self) -> None:
        super().close()
        self._store.checksums[self._path] = base64.b64encode(self._crc32c.digest()).decode()

    def send_whole(self, content: bytes) -> None:
        self._store.put(self._path, content)

    def send_part(self, number: int, body: IO[bytes]) -> str:
        body.seek(0)
        self._store.put(path := self._part(0, number), body.read())
        return path

    def join(self, parts: list[Any]) -> None:
        made, level = list(parts), 0
        while len(parts) > _MOST_JOINED:
            level += 1
            groups = {self._part(level, at): parts[at : at + _MOST_JOINED] for at in range(0, len(parts), _MOST_JOINED)}
            side_by_side(lambda group: self._compose(*group), groups.items())
            made += (parts := list(groups))
        self._compose(self._path, parts)
        side_by_side(self._store.remove_file, made)

    def _compose(self, path: str, parts: list[str]) -> None:
        self._store.call("write", self._path, lambda: self._store.fs.merge(path, parts))

    def _part(self, level: int, number: int) -> str:
        directory, _, name = self._path.rpartition("/")
        return f"{directory}/{Store.HIDDEN}part-{level}-{number}-{name}"
