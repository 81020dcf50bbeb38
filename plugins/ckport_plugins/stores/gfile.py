"""`tf.io.gfile` as an fsspec file system, for schemes that only TensorFlow knows and for `gfile+SCHEME://`."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from fsspec import AbstractFileSystem

from ckport import Data, Error

# On these schemes each GFile fetches 64 MiB, however little it is asked for. So a file is read in windows that fit in
# that, with room for GFile's own looking ahead, and the latest windows are kept in temporary files.
_BUFFERED, _WINDOW, _KEPT = ("gs",), 60 << 20, 8
_CHUNK = 1 << 20


class GFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """One scheme of TensorFlow's file systems. Paths have no scheme, and are never globs.

    Example: ckport convert gfile+gs://bucket/model.pkl.gz model.safetensors
    """

    protocol = "gfile"
    cachable = False  # its windows go with its operation

    def __init__(self, scheme: str, **options: Any) -> None:
        import tensorflow as tf

        super().__init__(**options)
        self._gfile, self._errors, self._scheme = tf.io.gfile, tf.errors, scheme
        self._windows: OrderedDict[tuple[object, ...], Data] = OrderedDict()  # least recently used first
        self._reading = threading.Lock()
        if scheme not in (known := sorted(filter(None, self._gfile.get_registered_schemes()))):
            raise Error(
                f"tf.io.gfile has no {scheme}://, only {', '.join(known)}", remedy="Import the module that adds it."
            )

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.rstrip("/")

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        with self._at(path) as url:
            stat = self._gfile.stat(url)
            # ram:// calls any beginning of a name a directory.
            if stat.is_directory and self._scheme == "ram" and path and not self._is_ram_directory(path):
                raise FileNotFoundError(path)
        kind = "directory" if stat.is_directory else "file"
        return {"name": path, "type": kind, "size": stat.length, "mtime": stat.mtime_nsec}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        if (own := self.info(path))["type"] == "file":
            return [own if detail else path]
        entries = []
        for name in self._names(path):
            try:
                entries.append(self.info(f"{path}/{name}" if path else name))
            except FileNotFoundError:
                continue  # removed since it was listed
        return entries if detail else [entry["name"] for entry in entries]

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        if self._scheme in _BUFFERED and end is not None:
            info, first = self.info(path), start or 0
            edges = [first, *range(first - first % _WINDOW + _WINDOW, end, _WINDOW), end]
            return b"".join(self._from_window(info, low, high) for low, high in pairwise(edges))
        with self._at(path) as url, self._gfile.GFile(url, "rb") as file:
            file.seek(start or 0)
            return bytes(file.read(-1 if end is None else end - (start or 0)))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        with self._at(path) as url:
            self._gfile.makedirs(url)

    def mv(self, path1: str, path2: str, **_: Any) -> None:
        with self._at(path1) as source, self._at(path2) as target:
            self._gfile.rename(source, target, overwrite=True)

    def rm_file(self, path: str) -> None:
        with self._at(path) as url:
            self._gfile.remove(url)

    def rmdir(self, path: str) -> None:
        if self._names(path):
            raise OSError(f"{path} is not empty")
        with self._at(path) as url:
            self._gfile.rmtree(url)  # gfile has no call for an empty directory alone

    def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        with self._at(path) as url:
            return self._gfile.GFile(url, mode)

    def _from_window(self, info: dict[str, Any], start: int, stop: int) -> bytes:
        origin = start - start % _WINDOW
        key = (*info.values(), origin)  # with the size and the time, so that a newer file is read anew
        with self._reading:
            if key not in self._windows:
                self._windows[key] = Data.spool(self._chunks(info["name"], origin, min(origin + _WINDOW, info["size"])))
            self._windows.move_to_end(key)
            window = self._windows[key]
            if len(self._windows) > _KEPT:
                self._windows.popitem(last=False)
        return window.read(min(start - origin, window.size), min(stop - origin, window.size))

    def _chunks(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        with self._at(path) as url, self._gfile.GFile(url, "rb") as file:
            file.seek(start)
            for at in range(start, stop, _CHUNK):
                yield file.read(min(_CHUNK, stop - at))

    def _names(self, path: str) -> list[str]:
        with self._at(path) as url:
            return sorted({name.strip("/") for name in self._gfile.listdir(url)} - {""})

    def _is_ram_directory(self, path: str) -> bool:
        directory, _, name = path.rpartition("/")
        return name in self._names(directory) or any(self._gfile.exists(f"ram://{path}/{n}") for n in self._names(path))

    @contextmanager
    def _at(self, path: str) -> Iterator[str]:
        """The URL of a path. TensorFlow's errors become Python's, so that callers know which to retry."""
        errors = self._errors
        try:
            yield f"{self._scheme}://{path}"
        except errors.OpError as error:
            kinds = {
                errors.NotFoundError: FileNotFoundError,
                errors.AlreadyExistsError: FileExistsError,
                errors.PermissionDeniedError: PermissionError,
                errors.UnavailableError: ConnectionError,
                errors.AbortedError: ConnectionError,
                errors.DeadlineExceededError: TimeoutError,
            }
            raise kinds.get(type(error), OSError)(error.message or path) from error
