"""`tf.io.gfile` as an fsspec file system, for schemes that only TensorFlow knows and for `gfile+SCHEME://`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fsspec import AbstractFileSystem

from ckport import Error


class GFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """One scheme of TensorFlow's file systems. Paths have no scheme, and are never globs.

    Example: ckport convert gfile+gs://bucket/model.pkl.gz model.safetensors
    """

    protocol = "gfile"

    def __init__(self, scheme: str, **options: Any) -> None:
        import tensorflow as tf

        super().__init__(**options)
        self._gfile, self._errors, self._scheme = tf.io.gfile, tf.errors, scheme
        if scheme not in (known := sorted(filter(None, self._gfile.get_registered_schemes()))):
            raise Error(f"tf.io.gfile has no {scheme}://, only {', '.join(known)}. Import the module that adds it.")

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
        entries = [self.info(path)]
        if entries.pop()["type"] == "file":
            return [self.info(path) if detail else path]
        for name in self._names(path):
            try:
                entries.append(self.info(f"{path}/{name}" if path else name))
            except FileNotFoundError:
                continue  # removed since it was listed
        return entries if detail else [entry["name"] for entry in entries]

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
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
