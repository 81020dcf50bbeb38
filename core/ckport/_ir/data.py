"""Lazy bytes: a known size, read in bounded chunks when asked."""

from __future__ import annotations

import io
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from zlib_ng.zlib_ng import crc32, crc32_combine

from .._errors import Bug, Damaged, Error
from . import spool

if TYPE_CHECKING:
    from numpy.typing import NDArray

CHUNK = 1 << 19  # stays in the CPU's cache from the read to the checksum to the write
PIECE = 1 << 24  # what one thread takes at a time
_KEPT_IN_MEMORY = 1 << 11  # too little to be worth a temporary file


class Access(IntEnum):
    """What reading costs, which decides how the work is spread over threads."""

    RANDOM = 0  # any range is cheap
    STREAM = 1  # from start to end, in constant memory
    WHOLE = 2  # all of it is in memory at once


class File(Protocol):
    stride: int  # the best size for one read
    reach: int  # the end of the furthest range that has been read, or cut out for later

    def pread(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes, from any thread."""


class Data:
    """Bytes that are not read until asked for. `Location.data()` gives a file's; the static methods make others."""

    __slots__ = ("size",)
    size: int

    @staticmethod
    def of(buffer: Any) -> Data:
        """Bytes that are in memory already."""
        return _Buffer(buffer)

    @staticmethod
    def join(parts: Iterable[Data]) -> Data:
        """One after another."""
        kept = [part for part in parts if part.size]
        return kept[0] if len(kept) == 1 else _Joined(kept)

    @staticmethod
    def stream(size: int, chunks: Callable[[], Iterable[bytes]]) -> Data:
        """What `chunks()` yields, each time that it is read. Any total other than `size` is an error."""
        return Stream(size, chunks)

    @staticmethod
    def later(size: int, find: Callable[[], Data]) -> Data:
        """What `find()` returns when it is first read, such as a file that listing need not open."""
        return _Later(size, find)

    @staticmethod
    def spool(chunks: Iterable[bytes]) -> Data:
        """Consume `chunks` now, into a temporary file, for when the size is unknown or they come only once."""
        rest, start, size = iter(chunks), [], 0
        while size <= _KEPT_IN_MEMORY and (chunk := next(rest, None)) is not None:
            start.append(chunk)
            size += len(chunk)
        if size <= _KEPT_IN_MEMORY:
            return _Buffer(b"".join(start))
        return Data.join(Range(*extent) for extent in spool.store(chain(start, rest)))

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The bytes from `start` to `stop`, in chunks of bounded size."""
        stop = self._bound(start, stop)
        return self._chunks(start, stop) if stop > start else iter(())

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes from `start` to `stop`, all at once. Reaching past the end raises `Damaged`."""
        return b"".join(self.chunks(start, stop))

    def slice(self, start: int, stop: int | None = None) -> Data:
        """A part, as lazy as the whole. Reaching past the end raises `Damaged`."""
        stop = self._bound(start, stop)
        return self if stop - start == self.size else self._slice(start, stop)

    def checked(self, expected: int, what: str, *, seed: int = 0) -> Data:
        """The same bytes, held against a CRC-32 as they stream by. `seed` is the CRC-32 of what came before them."""
        return _Checked(self, expected, what, seed)

    def open(self) -> BinaryIO:
        """A buffered, seekable file over the bytes, for parsing."""
        return io.BufferedReader(_Raw(self), 1 << 14)

    def _bound(self, start: int, stop: int | None) -> int:
        stop = self.size if stop is None else stop
        if not 0 <= start <= stop <= self.size:
            raise Damaged(f"it is cut short: bytes {start:,} to {stop:,} are needed, of {self.size:,}")
        return stop

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        raise NotImplementedError

    def _slice(self, start: int, stop: int) -> Data:
        return _Slice(self, start, stop - start)

    def _inputs(self) -> Iterable[Data]:
        return ()

    def _access(self) -> Access:
        return max((each._access() for each in self._inputs()), default=Access.RANDOM)

    def _verify(self) -> None:
        """Check the checksums now, because only a part will stream by."""
        for each in self._inputs():
            each._verify()

    def _fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        """Read a range into an array of bytes."""
        import numpy as np

        for chunk in self.chunks(start, stop):
            out[: len(chunk)], out = np.frombuffer(chunk, "u1"), out[len(chunk) :]  # NumPy releases the GIL

    def _pour(self, start: int, stop: int, sink: Callable[[bytes], object]) -> int:
        """Pass a range to `sink`, and return its CRC-32."""
        crc = 0
        for chunk in self.chunks(start, stop):
            crc = crc32(chunk, crc)
            sink(chunk)
        return crc


def pieces(data: Data, start: int, stop: int) -> list[tuple[int, int]]:
    """A range, cut into the ranges that threads can read side by side."""
    if stop - start <= PIECE or data._access() is not Access.RANDOM:
        return [(start, stop)]
    return [(at, min(at + PIECE, stop)) for at in range(start, stop, PIECE)]


def combined(parts: dict[int, tuple[int, int]], size: int, crc: int = 0) -> int | None:
    """The CRC-32 of `size` bytes from those of its parts, given as start: (stop, crc); None if there is a gap."""
    at = 0
    while at < size:
        if at not in parts:
            return None
        stop, part = parts[at]
        crc, at = crc32_combine(crc, part, stop - at) if crc else part, stop
    return crc


class Cursor:
    """Takes exact counts of bytes from chunks of any size."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._held, self._at = chunks, b"", 0

    def take(self, count: int) -> bytes:
        taken = []
        while count:
            if self._at == len(self._held):
                self._held, self._at = next(self._chunks), 0
            taken.append(self._held[self._at : self._at + count])
            self._at += len(taken[-1])
            count -= len(taken[-1])
        return b"".join(taken)


class Range(Data):
    """A range of a file."""

    __slots__ = ("_file", "_offset")

    def __init__(self, file: File, offset: int, size: int) -> None:
        self._file, self._offset, self.size = file, offset, size

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        size = self.size if stop is None and not start else self._bound(start, stop) - start
        self._reach(start + size)
        return self._file.pread(self._offset + start, size) if size else b""

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        self._reach(stop)
        for at in range(start, stop, self._file.stride):
            yield self._file.pread(self._offset + at, min(self._file.stride, stop - at))

    def _fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        direct = getattr(self._file, "pread_into", None)  # saves a copy, where the file offers it
        if direct is None or not direct(self._offset + start, out):
            super()._fill(start, stop, out)

    def slice(self, start: int, stop: int | None = None) -> Data:
        stop = self._bound(start, stop)
        self._reach(stop)
        return self if stop - start == self.size else Range(self._file, self._offset + start, stop - start)

    def _reach(self, stop: int) -> None:
        if self._offset + stop > self._file.reach:
            self._file.reach = self._offset + stop

    def _access(self) -> Access:
        return Access.RANDOM


class _Buffer(Data):
    __slots__ = ("_buffer",)

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer if isinstance(buffer, bytes) else memoryview(buffer).cast("B")
        self.size = len(self._buffer)

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        for at in range(start, stop, CHUNK):
            yield bytes(self._buffer[at : min(at + CHUNK, stop)])


class _Slice(Data):
    __slots__ = ("_offset", "_whole")

    def __init__(self, whole: Data, offset: int, size: int) -> None:
        self._whole, self._offset, self.size = whole, offset, size

    def _inputs(self) -> Iterable[Data]:
        return (self._whole,)

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        self._whole._verify()
        yield from self._whole.chunks(self._offset + start, self._offset + stop)


class _Joined(Data):
    __slots__ = ("_parts", "_starts")

    def __init__(self, parts: list[Data]) -> None:
        self._parts = parts
        *self._starts, self.size = accumulate((part.size for part in parts), initial=0)

    def _inputs(self) -> Iterable[Data]:
        return self._parts

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Data, int, int]]:
        for index in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1)):
            part, at = self._parts[index], self._starts[index]
            yield part, max(start - at, 0), min(stop - at, part.size)

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        for part, low, high in self._overlaps(start, stop):
            yield from part.chunks(low, high)

    def _slice(self, start: int, stop: int) -> Data:
        return Data.join(part.slice(low, high) for part, low, high in self._overlaps(start, stop))


class _Later(Data):
    __slots__ = ("_find", "_found", "_lock")

    def __init__(self, size: int, find: Callable[[], Data]) -> None:
        self.size, self._find, self._lock = size, find, threading.Lock()
        self._found: Data | None = None

    def _get(self) -> Data:
        with self._lock:
            if self._found is None:
                found = self._find()
                if found.size != self.size:
                    raise Damaged(f"it has {found.size:,} bytes where {self.size:,} are expected")
                self._found = found
        return self._found

    def _inputs(self) -> Iterable[Data]:
        return (self._get(),)

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        yield from self._get().chunks(start, stop)


class Stream(Data):
    """Bytes that come only from start to end. Asking for a part spools them, so that parts cost one pass in all."""

    __slots__ = ("_cost", "_make", "_sources", "_spooled")
    _SPOOLING = threading.Lock()

    def __init__(
        self,
        size: int,
        make: Callable[[], Iterable[bytes]],
        sources: Iterable[Data] = (),
        cost: Access = Access.STREAM,
    ) -> None:
        self.size, self._make, self._sources, self._cost = size, make, tuple(sources), cost
        self._spooled: Data | None = None

    def _access(self) -> Access:
        return max([self._cost, *(source._access() for source in self._sources)])

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        if self._spooled is None and stop - start == self.size:
            return self._counted()
        if self.size <= CHUNK:
            return iter([b"".join(self._counted())[start:stop]])
        with self._SPOOLING:
            self._spooled = self._spooled or _Later(self.size, lambda: Data.spool(self._counted()))
        return self._spooled.chunks(start, stop)

    def _counted(self) -> Iterator[bytes]:
        left, last = self.size, b""
        try:
            for chunk in self._make():
                left -= len(chunk)
                if left < 0:
                    raise Damaged(f"it has more than the {self.size:,} bytes that are expected")
                if left and chunk:
                    yield chunk
                elif chunk:
                    last = chunk  # held back, so that a reader who stops at `size` still meets the final checks
        except Error:
            raise
        except Exception as error:
            maker = getattr(self._make, "func", self._make)
            raise Bug(maker.__module__, error) from error
        if left:
            raise Damaged(f"it is cut short: {self.size - left:,} bytes are there, of {self.size:,}")
        yield last


class _Checked(Data):
    """Notes the CRC-32 of each range that is read, in any order, and judges once they cover the whole."""

    __slots__ = ("_expected", "_inner", "_seed", "_seen", "_sound", "_what")

    def __init__(self, inner: Data, expected: int, what: str, seed: int) -> None:
        self._inner, self._expected, self._what, self._seed, self.size = inner, expected, what, seed, inner.size
        self._seen: dict[int, tuple[int, int]] | None = None if inner.size <= CHUNK else {}
        self._sound = False

    def _inputs(self) -> Iterable[Data]:
        return (self._inner,)

    def _judge(self, crc: int | None) -> None:
        if crc is not None and crc != self._expected:
            raise Damaged(f"{self._what} does not match its checksum")
        self._sound |= crc is not None

    def _saw(self, start: int, stop: int, crc: int) -> None:
        seen = {} if self._seen is None else self._seen
        seen[start] = stop, crc
        self._judge(combined(seen, self.size, self._seed))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        if self._seen is not None:
            return super().read(start, stop)
        whole = self._inner.read()
        if (crc := crc32(whole, self._seed)) != self._expected:
            self._judge(crc)
        return whole if stop is None and not start else whole[start : self._bound(start, stop)]

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        if self._seen is None:
            yield self.read(start, stop)
            return
        crc, at = 0, start
        for chunk in self._inner.chunks(start, stop):
            crc, at = crc32(chunk, crc), at + len(chunk)
            if at == stop and not self._sound:
                self._saw(start, stop, crc)
            yield chunk

    def _pour(self, start: int, stop: int, sink: Callable[[bytes], object]) -> int:
        crc = self._inner._pour(start, stop, sink)  # one pass serves the source's checksum and the copy's
        self._saw(start, stop, crc)
        return crc

    def _fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        self._inner._fill(start, stop, out)
        self._saw(start, stop, crc32(out.data))

    def _verify(self) -> None:
        if not self._sound:
            self._pour(0, self.size, len)

    def _slice(self, start: int, stop: int) -> Data:
        def verified() -> Data:
            self._verify()
            return self._inner.slice(start, stop)

        return _Later(stop - start, verified)


class _Raw(io.RawIOBase):
    def __init__(self, data: Data) -> None:
        self._data, self._at = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._data.size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._data.size - self._at)
        if count <= 0:
            return 0
        buffer[:count] = self._data.read(self._at, self._at + count)
        self._at += count
        return count
