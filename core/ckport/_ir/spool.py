"""Nameless temporary files for streams that must be read more than once."""

import os
import threading
import weakref
from collections.abc import Iterable

from .._errors import Error

# Streams share a file, so that thousands need few descriptors. It is freed when its last range is.
_FULL = 1 << 28


class Spool:
    stride, reach = 1 << 19, 0

    def __init__(self) -> None:
        import tempfile

        self.size, self.process = 0, os.getpid()
        self._file = tempfile.TemporaryFile(prefix="ckport-")  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, chunk: bytes) -> int:
        with self._lock:
            offset = self._file.seek(self.size)
            self._file.write(chunk)
            self._file.flush()
            self.size += len(chunk)
            return offset

    def pread(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread") and size <= self.stride:
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


_live: weakref.WeakValueDictionary[str, Spool] = weakref.WeakValueDictionary()


def store(chunks: Iterable[bytes]) -> list[tuple[Spool, int, int]]:
    """Write the chunks out, and return the (file, offset, size) of each run of them."""
    extents: list[tuple[Spool, int, int]] = []
    file = _live.get("current")
    for chunk in chunks:
        try:
            if file is None or file.size >= _FULL or file.process != os.getpid():
                file = _live["current"] = Spool()
            offset = file.append(chunk)
        except OSError as error:
            raise Error(f"a temporary file failed: {error.strerror}. Point TMPDIR at a disk with room.") from error
        if extents and extents[-1][0] is file and extents[-1][1] + extents[-1][2] == offset:
            extents[-1] = file, extents[-1][1], extents[-1][2] + len(chunk)
        else:
            extents.append((file, offset, len(chunk)))
    return extents
