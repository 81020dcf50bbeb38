"""The bytes of a file that lies inside another."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .._ir.data import CHUNK, Access, Bytes, Data, Later

_HEADER_SHARE = 8  # a read that ends in this first fraction of a stream is taken for that of a header
_GROWTH = 4


class MemberReader(Later):
    """A `StoreReader` that is `Data` too, so that recipes are made of the outer file's own ranges and checksums.

    Any part of a compressed member costs a pass over all of it. A header alone costs only its own length here.
    """

    __slots__ = ("_start", "reach")
    stride = CHUNK

    def __init__(self, size: int, find: Callable[[], Data]) -> None:
        super().__init__(size, find)
        self.reach = 0  # as a `File`'s
        self._start = Data.of(b"")  # of a stream

    def pread(self, offset: int, size: int) -> bytes:
        return self.read(offset, offset + size)

    def close(self) -> None:
        self._start = Data.of(b"")

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        stop = self.checked_stop(start, stop)
        return self._reaching(stop).read(start, stop)

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        return self._reaching(stop).buffers(start, stop)

    def slice(self, start: int, stop: int | None = None) -> Data:
        stop = self.checked_stop(start, stop)
        self.reach = max(self.reach, stop)
        return self.found().slice(start, stop)

    def _reaching(self, stop: int) -> Data:
        """The cheapest bytes that are the member's as far as `stop`."""
        self.reach = max(self.reach, stop)
        content, start = self.found(), self._start
        if content.access() is not Access.STREAM or stop > self.size // _HEADER_SHARE or self.size <= CHUNK:
            return content
        if stop > start.size:
            # A stream that was left halfway would hold its buffers, for each of any number of members.
            start = self._start = Data.spool(_first(content, _GROWTH * stop))
        return start


def _first(content: Data, count: int) -> Iterator[bytes]:
    for chunk in content.chunks():
        yield chunk[:count]
        if (count := count - len(chunk)) <= 0:
            return
