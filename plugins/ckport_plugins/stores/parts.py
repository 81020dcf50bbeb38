"""Sending one file as parts, side by side."""

from __future__ import annotations

import io
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import IO, Any, TypeVar

from ckport import Error

T = TypeVar("T")

#: Starts a request that holds so many bytes; see `ckport.Store.upload`.
Background = Callable[[int, Callable[[], Any]], Future[Any]]

PART = 1 << 23  # a file up to this size is written with one request, and a larger part waits in a temporary file
_MOST_SPOOLED = 1 << 32  # bytes of parts that wait in temporary files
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


class PartWriter(ABC):
    """A new object, which appears whole when it is closed."""

    seekable = False

    def __init__(self, background: Background) -> None:
        self.size = 0  # of the parts that have been started
        self._background = background
        self._parts: list[Future[Any]] = []
        self._body: IO[bytes] = io.BytesIO()
        self._room = PART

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
            try:
                taken = self._body.write(rest[: self._room])
            except OSError as error:
                remedy = "Point TMPDIR at a disk with room."
                raise Error(f"a temporary file failed: {error.strerror}", remedy=remedy) from error
            rest, self._room = rest[taken:], self._room - taken

    def close(self) -> None:
        if isinstance(self._body, io.BytesIO) and not self._parts:
            with self._body:
                self.send_whole(self._body.getvalue())
            return
        self.size += self._body.tell()
        last = self._send(len(self._parts) + 1, self._body)
        self.join([*(part.result() for part in self._parts), last])

    def abort(self) -> None:
        self._body.close()

    def _start_part(self) -> None:
        if not self._parts:
            self.begin()
        size = self._body.tell()
        self._parts.append(self._background(PART, partial(self._send, len(self._parts) + 1, self._body)))
        self.size += size
        self._room = self.part_size(len(self._parts), self.size)
        if self._room <= PART:
            self._body = io.BytesIO()
            return
        waiting = max(_MOST_SPOOLED // self._room, 2)
        if len(self._parts) >= waiting:
            self._parts[-waiting].result()
        self._body = tempfile.TemporaryFile(prefix="ckport-")  # noqa: SIM115

    def _send(self, number: int, body: IO[bytes]) -> Any:
        with body:
            return self.send_part(number, body)
