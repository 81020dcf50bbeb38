"""Sending one file as parts, side by side."""

from __future__ import annotations

import io
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import IO, Any, TypeVar

from zlib_ng.zlib_ng import crc32

from ckport import Error

T = TypeVar("T")

#: Starts a request that holds so many bytes; see `ckport.Store.upload`.
Background = Callable[[int, Callable[[], Any]], Future[Any]]

PART = 1 << 23  # a file up to this size is written with one request, and a larger part waits in a temporary file
_MOST_SPOOLED = 1 << 32  # bytes of parts that wait in temporary files
_ELSEWHERE = "Point TMPDIR at a working disk with free space."
_BODILESS = 16  # requests at once, of those that carry no bytes


def at_once(size: int, send: Callable[[], T]) -> Future[T]:
    """The `Background` of a file that is written outside a conversion."""
    done: Future[T] = Future()
    done.set_result(send())
    return done


def side_by_side(request: Callable[[Any], T], subjects: Iterable[Any]) -> list[T]:
    """For requests that the server does the work of, such as copies and removals."""
    pool = ThreadPoolExecutor(_BODILESS, "ckport-request")
    try:
        return list(pool.map(request, subjects))
    finally:
        pool.shutdown(cancel_futures=True)


def chunks_of(body: IO[bytes]) -> Iterator[bytes]:
    body.seek(0)
    return iter(partial(body.read, 1 << 20), b"")


def _crc_of(body: IO[bytes]) -> int:
    crc = 0
    for chunk in chunks_of(body):
        crc = crc32(chunk, crc)
    return crc


class PartWriter(ABC):
    """A new object, which appears whole when it is closed."""

    seekable = False

    def __init__(self, background: Background) -> None:
        self.size = 0  # of the parts that have been started
        self._background = background
        self._parts: list[Future[Any]] = []
        self._body: IO[bytes] = io.BytesIO()
        self._room = PART
        self._crc = 0  # of what has gone into a temporary file

    @abstractmethod
    def send_whole(self, content: bytes) -> None: ...

    @abstractmethod
    def send_part(self, number: int, body: IO[bytes]) -> Any:
        """On any thread. Numbers start at 1. Returns what `join` needs to know of the part."""

    @abstractmethod
    def join(self, parts: list[Any]) -> None: ...

    def begin(self) -> None:  # noqa: B027
        """Called before the first part is sent."""

    def part_size(self, count: int, sent: int) -> int:
        """The size of the part that follows `count` parts of `sent` bytes in all."""
        return PART

    def reserve(self, offset: int, size: int) -> None:  # noqa: B027
        pass

    def pwrite(self, offset: int, chunk: bytes | bytearray | memoryview) -> None:
        rest = memoryview(chunk)
        while rest:
            if not self._room:
                self._start_part()
            taken, rest = rest[: self._room], rest[self._room :]
            try:
                self._body.write(taken)
            except OSError as error:
                raise Error(f"a temporary file failed: {error.strerror}", remedy=_ELSEWHERE) from error
            if not isinstance(self._body, io.BytesIO):
                self._crc = crc32(taken, self._crc)
            self._room -= len(taken)

    def close(self) -> None:
        if isinstance(self._body, io.BytesIO) and not self._parts:
            with self._body:
                self.send_whole(self._body.getvalue())
            return
        self.size += self._body.tell()
        last = self._send(len(self._parts) + 1, self._body, self._crc)
        self.join([*(part.result() for part in self._parts), last])

    def abort(self) -> None:
        self._body.close()

    def _start_part(self) -> None:
        if not self._parts:
            self.begin()
        size = self._body.tell()
        self._parts.append(self._background(PART, partial(self._send, len(self._parts) + 1, self._body, self._crc)))
        self.size, self._crc = self.size + size, 0
        self._room = self.part_size(len(self._parts), self.size)
        if self._room <= PART:
            self._body = io.BytesIO()
            return
        waiting = max(_MOST_SPOOLED // self._room, 2)
        if len(self._parts) >= waiting:
            self._parts[-waiting].result()
        self._body = tempfile.TemporaryFile(prefix="ckport-")  # noqa: SIM115

    def _send(self, number: int, body: IO[bytes], crc: int) -> Any:
        with body:
            # A store would vouch for whatever the temporary file gave it.
            if not isinstance(body, io.BytesIO) and _crc_of(body) != crc:
                raise Error("a temporary file gave back different bytes", remedy=_ELSEWHERE)
            return self.send_part(number, body)
