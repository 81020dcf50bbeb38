"""Nameless temporary files, for bytes that must be read more than once or in another order."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .errors import Error

# Streams share a file, so that thousands need few descriptors. It is freed when its last range is.
_FULL = 1 << 26


class Spool:
    stride, is_local, reach = 1 << 19, True, 0

    def __init__(self) -> None:
        import tempfile

        self.size, self.process = 0, os.getpid()
        self._file = tempfile.TemporaryFile(prefix="ckport-", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, chunk: bytes | memoryview) -> int:
        with self._lock:
            offset = self.size
            self.size += len(chunk)
        rest, at = memoryview(chunk), offset
        while rest:
            done = self._write(rest, at)
            rest, at = rest[done:], at + done
        return offset

    def pread(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread") and size <= self.stride:
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            parts = []
            while size and (part := self._file.read(size)):
                parts.append(part)
                size -= len(part)
            return b"".join(parts)

    def pread_into(self, offset: int, out: Any) -> bool:
        return hasattr(os, "preadv") and os.preadv(self._file.fileno(), [out], offset) == len(out)

    def _write(self, chunk: memoryview, offset: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self._file.fileno(), chunk, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.write(chunk)


# Descriptors belong to the process, so its operations share files. Threads that wrote to one would take turns.
_filling: weakref.WeakValueDictionary[int, Spool] = weakref.WeakValueDictionary()
_open: weakref.WeakSet[Spool] = weakref.WeakSet()


def append(chunk: bytes | memoryview) -> tuple[Spool, int]:
    """Write a chunk out, and return its file and its offset there."""
    with _explaining_failure():
        file = _filling.get(threading.get_ident())
        # Files grow with their number, so that a terabyte needs under two hundred.
        if file is None or file.size >= _FULL * max(len(_open), 1) or file.process != os.getpid():
            file = _filling[threading.get_ident()] = Spool()
            _open.add(file)
        return file, file.append(chunk)


def store(chunks: Iterable[bytes]) -> list[tuple[Spool, int, int]]:
    """Write the chunks out, and return the (file, offset, size) of each run of them."""
    extents: list[tuple[Spool, int, int]] = []
    for chunk in chunks:
        file, offset = append(chunk)
        if extents and extents[-1][0] is file and extents[-1][1] + extents[-1][2] == offset:
            extents[-1] = file, extents[-1][1], extents[-1][2] + len(chunk)
        else:
            extents.append((file, offset, len(chunk)))
    return extents


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"a temporary file failed: {error.strerror}", remedy="Point TMPDIR at a disk with free space."
        ) from error
