"""The local disk. Each call that only Linux or POSIX has comes with a fallback."""

import errno
import os
import stat as modes
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from .._contract.stores import Stat, Store
from .._ir.data import CHUNK
from .._ir.errors import Error
from .._ir.text import printable

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

_BINARY = getattr(os, "O_BINARY", 0)
# On macOS, ENOTSUP and EOPNOTSUPP differ.
UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.ENOLCK, errno.EBADF)
_PATIENCE = 1.0  # seconds of waiting for a lock before saying so
_IDLE = 24 * 3600  # without file locks, a staging directory this old counts as abandoned
# A new descriptor is the lowest that is free. Windows can neither rename nor remove a file that is open.
_HIGHEST_KEPT = 0 if os.name == "nt" else 128
_SMALL_READ, _READ_AHEAD = 1 << 13, 1 << 16
_SEEKING = threading.Lock()


def _seek_and_read(fd: int, size: int, offset: int) -> bytes:
    with _SEEKING:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, size)


def _seek_and_write(fd: int, chunk: bytes | bytearray | memoryview, offset: int) -> int:
    with _SEEKING:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, chunk)


_pread = getattr(os, "pread", _seek_and_read)
_pwrite = getattr(os, "pwrite", _seek_and_write)


def _stat(found: os.stat_result) -> Stat:
    return Stat(modes.S_ISDIR(found.st_mode), found.st_size, f"{found.st_ino}:{found.st_mtime_ns}")


class LocalReader:
    """Keeps its descriptor from the second read on, while the process has few; a checkpoint may have 100,000 files."""

    __slots__ = ("_ahead", "_end", "_fd", "_path", "_reads", "_stat")
    stride = CHUNK

    def __init__(self, path: str, stat: Stat) -> None:
        self._path, self._stat, self._reads = path, stat, 0
        self._fd: int | None = None
        self._ahead = 0, b""  # an offset, and the bytes there
        self._end = 0  # of the last read

    def pread(self, offset: int, size: int) -> bytes:
        start, ahead = self._ahead
        follows, self._end = 0 <= offset - self._end <= _SMALL_READ, offset + size
        if start <= offset and offset + size <= start + len(ahead):
            return ahead[offset - start : offset - start + size]
        try:
            if (fd := self._fd) is not None and follows and size <= _SMALL_READ:
                # Thousands of small tensors in a row would cost two system calls each.
                ahead = self._read(fd, offset, max(min(_READ_AHEAD, self._stat.size - offset), size))
                self._ahead = offset, ahead
                return ahead[:size]
            if fd is not None:
                return self._read(fd, offset, size)
            fd = os.open(self._path, os.O_RDONLY | _BINARY)
            try:
                return self._read(fd, offset, size)
            finally:
                self._keep_or_close(fd)
        except OSError as error:
            raise Error(f"{error.strerror}.").at(self._path, "read") from error

    def pread_into(self, offset: int, out: Any) -> bool:
        """False leaves the range to `pread`, which knows what to make of a failure."""
        with suppress(OSError, AttributeError):
            fd = self._fd
            return fd is not None and os.preadv(fd, [out], offset) == len(out) and self._is_same(fd)
        return False

    def _read(self, fd: int, offset: int, size: int) -> bytes:
        chunk: bytes = _pread(fd, size, offset)
        while len(chunk) < size and (more := _pread(fd, size - len(chunk), offset + len(chunk))):
            chunk += more
        if len(chunk) < size or not self._is_same(fd):
            raise Error(f"{self._path} changed while it was being read", remedy="Try again when nothing writes to it.")
        return chunk

    def _is_same(self, fd: int) -> bool:
        """Asked after each read, so that neither a write nor a descriptor that was closed meanwhile goes unseen."""
        return _stat(os.fstat(fd)) == self._stat

    def _keep_or_close(self, fd: int) -> None:
        with _SEEKING:
            self._reads += 1
            if self._fd is None and self._reads > 1 and fd < _HIGHEST_KEPT:
                self._fd = fd
                return
        os.close(fd)

    def close(self) -> None:
        fd, self._fd, self._reads, self._ahead = self._fd, None, 0, (0, b"")
        if fd is not None:
            os.close(fd)

    __del__ = close


class _Writer:
    seekable = True

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def reserve(self, offset: int, size: int) -> None:
        # Threads that extend a file wait for each other; threads that fill reserved space do not.
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._fd, offset, size)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise

    def pwrite(self, offset: int, chunk: bytes | bytearray | memoryview) -> None:
        while (done := _pwrite(self._fd, chunk, offset)) < len(chunk):
            chunk, offset = chunk[done:], offset + done

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def abort(self) -> None:
        with suppress(OSError):
            self.close()


@contextmanager
def _flock(directory: str, *, wait: bool = True) -> Iterator[bool]:
    """Lock a directory itself, so that no lock file is left behind. Yields False where there are no locks."""
    if fcntl is None:
        yield False
        return
    fd = os.open(directory, os.O_RDONLY)
    try:
        try:
            _take_lock(fd, directory, wait)
            locked = True
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            locked = False
        yield locked
    finally:
        os.close(fd)


def _take_lock(fd: int, directory: str, wait: bool) -> None:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if not wait:
                raise
        if time.monotonic() > deadline:
            break
        time.sleep(0.005)
    import logging

    logging.getLogger("ckport").warning("ckport: waiting for another process that writes to %s", printable(directory))
    fcntl.flock(fd, fcntl.LOCK_EX)


class LocalStore(Store):
    is_local = True

    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any]) -> tuple[Store, str]:
        return cls(), url.removeprefix("file://")

    def url(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Stat | None:
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not modes.S_ISREG(found.st_mode) and not modes.S_ISDIR(found.st_mode):
            raise Error(f"{path} is a pipe, socket or device", remedy="ckport needs a file that it can seek in.")
        return _stat(found)

    def list(self, path: str) -> dict[str, bool]:
        try:
            with os.scandir(path) as entries:
                # A dangling link counts as absent, as it does for `stat`.
                return {e.name: e.is_dir() for e in entries if not e.is_symlink() or os.path.exists(e.path)}
        except OSError:
            if os.path.isdir(path):  # each system has its own error for what is no directory
                raise
            return {}

    def open(self, path: str, stat: Stat) -> LocalReader:
        return LocalReader(path, stat)

    def create(self, path: str) -> _Writer:
        flags, directory = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, path.rpartition("/")[0]
        with suppress(FileNotFoundError):
            return _Writer(os.open(path, flags, 0o666))
        try:
            os.mkdir(directory)
        except (FileNotFoundError, FileExistsError):
            os.makedirs(directory, exist_ok=True)
        return _Writer(os.open(path, flags, 0o666))

    def move(self, source: str, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)

    def remove(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            for name in os.listdir(path):
                self.remove(f"{path}/{name}")
            os.rmdir(path)
        else:
            with suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(path)

    def remove_if_empty(self, path: str) -> bool:
        with suppress(OSError):
            os.rmdir(path)
            return True
        return False

    def sync(self, path: str) -> None:
        if os.name == "nt" and os.path.isdir(path):
            return
        fd = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
        finally:
            os.close(fd)

    @contextmanager
    def lock(self, directory: str) -> Iterator[None]:
        while True:
            os.makedirs(directory, exist_ok=True)
            with _flock(directory):
                if os.path.isdir(directory):  # a writer that failed may have removed it meanwhile
                    yield
                    return

    @contextmanager
    def claim(self, directory: str) -> Iterator[None]:
        os.mkdir(directory)
        with _flock(directory):  # the kernel lets go when the process dies, however it dies
            yield

    def is_abandoned(self, directory: str) -> bool:
        try:
            found = os.lstat(directory)
            if not modes.S_ISDIR(found.st_mode) or (hasattr(os, "geteuid") and found.st_uid != os.geteuid()):
                return False
            with _flock(directory, wait=False) as locked:
                return locked or time.time() - found.st_mtime > _IDLE
        except (BlockingIOError, FileNotFoundError):
            return False


def real_name(path: str) -> str:
    """A path whose directories are no links. Its last name may be one."""
    directory, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(directory), name))


def links_under(directory: str, depth: int) -> Iterator[str]:
    """The links in a directory, and in `depth` levels of directories beneath it."""
    with suppress(OSError):
        for entry in list(os.scandir(directory)):
            if entry.is_symlink():
                yield entry.path
            elif depth and entry.is_dir() and not entry.name.startswith(Store.HIDDEN):
                yield from links_under(entry.path, depth - 1)


def exchange(first: str, second: str) -> bool:
    """Swap two names in one step. False where the system cannot."""
    import ctypes

    if os.name != "posix":
        return False
    libc, names = ctypes.CDLL(None, use_errno=True), (os.fsencode(first), os.fsencode(second))
    here, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(here, names[0], here, names[1], swap)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(*names, swap)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in UNSUPPORTED:
        raise OSError(code, os.strerror(code), second)
    return not failed
