"""Lazy bytes: a known size, read in bounded chunks when asked."""

from __future__ import annotations

import copy
import io
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from zlib_ng.zlib_ng import crc32

from . import spool
from .checksums import RangeChecksums
from .errors import Bug, Damaged, Error

if TYPE_CHECKING:
    from numpy.typing import NDArray

CHUNK = 1 << 19  # stays in the CPU's cache from the read to the checksum to the write
PIECE = 1 << 24  # what one thread takes at a time
TINY = 1 << 14  # so little may be read whole for each part of it
_KEPT_IN_MEMORY = 1 << 11  # too little to be worth a temporary file

Bytes = bytes | memoryview


class Access(IntEnum):
    """What reading costs, cheapest first."""

    LOCAL = 0  # any range is cheap
    COSTLY = 1  # any range can be had, but each has a price, as a request does
    CHECKED = 2  # likewise, and all of it must be read for its checksum
    STREAM = 3  # from start to end, in constant memory
    WHOLE = 4  # all of it is in memory at once


class File(Protocol):
    stride: int  # the best size for one read
    is_local: bool
    reach: int  # the end of the furthest range that has been read, or cut out for later

    def pread(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes, from any thread."""

    def pread_into(self, offset: int, out: NDArray[Any]) -> bool:
        """Save a copy, where that is possible. False leaves the range to `pread`."""


class Planner(Protocol):
    """Sees all that an operation will read, before it reads any."""

    def planned(self, data: Data, tile: int) -> Data:
        """The same bytes, to be read in ranges of about `tile` bytes."""

    def sliced(self, whole: Data, offset: int, size: int, tile: int) -> Data:
        """Likewise for a part."""


class Data:
    """Bytes that are not read until asked for. `Location.data()` gives a file's; the static methods make others."""

    __slots__ = ("size",)
    size: int

    @staticmethod
    def of(buffer: Any) -> Data:
        """Bytes that are in memory already."""
        return Buffer(buffer)

    @staticmethod
    def join(parts: Iterable[Data]) -> Data:
        """One after another."""
        kept = [part for part in parts if part.size]
        return kept[0] if len(kept) == 1 else Joined(kept)

    @staticmethod
    def stream(size: int, chunks: Callable[[], Iterable[bytes]]) -> Data:
        """What `chunks()` yields, each time that it is read. Any total other than `size` is an error."""
        return Stream(size, chunks)

    @staticmethod
    def later(size: int, find: Callable[[], Data]) -> Data:
        """What `find()` returns when it is first read, such as a file that listing need not open."""
        return Later(size, find)

    @staticmethod
    def spool(chunks: Iterable[bytes]) -> Data:
        """Consume `chunks` now, into a temporary file, for when the size is unknown or they come only once."""
        rest, start, size = iter(chunks), [], 0
        while size <= _KEPT_IN_MEMORY and (chunk := next(rest, None)) is not None:
            start.append(chunk)
            size += len(chunk)
        if size <= _KEPT_IN_MEMORY:
            return Buffer(b"".join(start))
        return Data.join(Range(*extent) for extent in spool.store(chain(start, rest)))

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The bytes from `start` to `stop`, in chunks of bounded size."""
        stop = self.checked_stop(start, stop)
        return map(bytes, self.buffers(start, stop)) if stop > start else iter(())

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes from `start` to `stop`, all at once. Reaching past the end raises `Damaged`."""
        stop = self.checked_stop(start, stop)
        return b"".join(self.buffers(start, stop)) if stop > start else b""

    def slice(self, start: int, stop: int | None = None) -> Data:
        """A part, as lazy as the whole. Reaching past the end raises `Damaged`."""
        stop = self.checked_stop(start, stop)
        return self if stop - start == self.size else self._part(start, stop)

    def checked(self, expected: int, what: str, *, seed: int = 0) -> Data:
        """The same bytes, held against a CRC-32 as they stream by. `seed` is the CRC-32 of what came before them."""
        return Checked(self, expected, what, seed)

    def open(self) -> BinaryIO:
        """A buffered, seekable file over the bytes, for parsing."""
        return io.BufferedReader(_RawFile(self), 1 << 14)

    # The rest is for the core, and is no part of the public API.

    def checked_stop(self, start: int, stop: int | None) -> int:
        stop = self.size if stop is None else stop
        if not 0 <= start <= stop <= self.size:
            raise Damaged(f"it is cut short: bytes {start:,} to {stop:,} are needed, of {self.size:,}")
        return stop

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        """Like `chunks` for a range that is valid and not empty, but without a copy."""
        raise NotImplementedError

    def inputs(self) -> Sequence[Data]:
        return ()

    def with_inputs(self, inputs: Sequence[Data]) -> Data:
        return self

    def planned(self, planner: Planner, tile: int) -> Data:
        inputs = self.inputs()
        planned = [planner.planned(each, tile) for each in inputs]
        return self if planned == list(inputs) else self.with_inputs(planned)

    def access(self) -> Access:
        return max((each.access() for each in self.inputs()), default=Access.LOCAL)

    def is_plain_and_local(self) -> bool:
        """Whether it is one range of a local file, or a stream of such, with or without a checksum."""
        return False

    def found(self) -> Data:
        """Itself, unless it stands for bytes that are found later."""
        return self

    def cuts(self) -> Sequence[int] | None:
        """The offsets from which threads can read side by side at no extra cost; None if any will do."""
        return None if self.access() < Access.STREAM else ()

    def verify(self) -> None:
        """Check the checksums now, because only a part will stream by."""
        for each in self.inputs():
            each.verify()

    def fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        """Read a range into an array of bytes."""
        import numpy as np

        for chunk in self.buffers(start, stop) if stop > start else ():
            out[: len(chunk)], out = np.frombuffer(chunk, "u1"), out[len(chunk) :]  # NumPy releases the GIL

    def pour(self, start: int, stop: int, sink: Callable[[Bytes], object]) -> int:
        """Pass a range to `sink`, and return its CRC-32."""
        crc = 0
        for chunk in self.buffers(start, stop) if stop > start else ():
            crc = crc32(chunk, crc)
            sink(chunk)
        return crc

    def _part(self, start: int, stop: int) -> Data:
        return Slice(self, start, stop - start)

    def __deepcopy__(self, memo: dict[int, Any]) -> Data:
        return self.with_inputs([copy.deepcopy(each, memo) for each in self.inputs()])

    def recipe(self) -> tuple[Any, ...] | None:
        """A function and its arguments that make the same in another process; None if only the bytes themselves do."""
        return None

    def function(self) -> object:
        """The plugin's or the user's code in its `recipe`, if there is any."""
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        recipe, function = self.recipe(), self.function()
        if recipe is None or (function is not None and not _can_pickle(function)):
            return Buffer, (self.read(),)
        return recipe


def discard(chunk: Bytes) -> None:
    """A sink for bytes that are read only for their checksum."""


def _can_pickle(function: object) -> bool:
    import pickle

    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def in_chunks(view: memoryview) -> Iterator[Bytes]:
    return (view[at : at + CHUNK] for at in range(0, len(view), CHUNK))


class Cursor:
    """Takes exact counts of bytes from chunks of any size."""

    def __init__(self, chunks: Iterator[Bytes]) -> None:
        self._chunks, self._held = chunks, memoryview(b"")

    def take(self, count: int) -> Bytes:
        parts = list(self.parts(count))
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def parts(self, count: int) -> Iterator[memoryview]:
        while count:
            if not self._held:
                self._held = memoryview(next(self._chunks))
            part, self._held = self._held[:count], self._held[count:]
            count -= len(part)
            yield part


class Range(Data):
    """A range of a file."""

    __slots__ = ("file", "offset")

    def __init__(self, file: File, offset: int, size: int) -> None:
        self.file, self.offset, self.size = file, offset, size

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        stop = self.size if stop is None and not start else self.checked_stop(start, stop)
        self._reach(stop)
        return self.file.pread(self.offset + start, stop - start) if stop > start else b""

    def slice(self, start: int, stop: int | None = None) -> Data:
        stop = self.checked_stop(start, stop)
        self._reach(stop)
        return self if stop - start == self.size else Range(self.file, self.offset + start, stop - start)

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        self._reach(stop)
        for at in range(start, stop, self.file.stride):
            yield self.file.pread(self.offset + at, min(self.file.stride, stop - at))

    def fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        if not self.file.pread_into(self.offset + start, out):
            super().fill(start, stop, out)

    def access(self) -> Access:
        return Access.LOCAL if self.file.is_local else Access.COSTLY

    def is_plain_and_local(self) -> bool:
        return self.file.is_local

    def _reach(self, stop: int) -> None:
        if self.offset + stop > self.file.reach:
            self.file.reach = self.offset + stop

    def recipe(self) -> tuple[Any, ...] | None:
        if isinstance(self.file, spool.Spool):  # it has no name by which another process could open it
            return None
        return Range, (self.file, self.offset, self.size)


class Buffer(Data):
    __slots__ = ("_view",)

    def __init__(self, buffer: Any) -> None:
        self._view = memoryview(buffer).cast("B")
        self.size = len(self._view)

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        return in_chunks(self._view[start:stop])

    def __deepcopy__(self, memo: dict[int, Any]) -> Data:
        return Buffer(self.read())  # the memory may be a live array's


class Slice(Data):
    """A part of bytes that have no cheaper way to give one."""

    __slots__ = ("_verifies", "offset", "whole")

    def __init__(self, whole: Data, offset: int, size: int, verifies: bool = True) -> None:
        self.whole, self.offset, self.size, self._verifies = whole, offset, size, verifies

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        if self._verifies:
            self.whole.verify()
        return self.whole.buffers(self.offset + start, self.offset + stop)

    def inputs(self) -> Sequence[Data]:
        return (self.whole,)

    def with_inputs(self, inputs: Sequence[Data]) -> Data:
        return Slice(inputs[0], self.offset, self.size)

    def planned(self, planner: Planner, tile: int) -> Data:
        return planner.sliced(self.whole, self.offset, self.size, tile)

    def _part(self, start: int, stop: int) -> Data:
        return Slice(self.whole, self.offset + start, stop - start)

    def recipe(self) -> tuple[Any, ...]:
        return Slice, (self.whole, self.offset, self.size)


class Joined(Data):
    __slots__ = ("parts", "starts")

    def __init__(self, parts: Sequence[Data]) -> None:
        self.parts = parts
        *self.starts, self.size = accumulate((part.size for part in parts), initial=0)

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        for part, low, high in self._overlaps(start, stop):
            yield from part.buffers(low, high)

    def inputs(self) -> Sequence[Data]:
        return self.parts

    def with_inputs(self, inputs: Sequence[Data]) -> Data:
        return Joined(inputs)

    def cuts(self) -> Sequence[int] | None:
        inner = [part.cuts() for part in self.parts]
        if all(each is None for each in inner):
            return None
        found: list[int] = []
        for start, part, cuts in zip(self.starts, self.parts, inner, strict=True):
            found += [start, *(start + at for at in (range(PIECE, part.size, PIECE) if cuts is None else cuts))]
        return found[1:]

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Data, int, int]]:
        for index in range(max(bisect_right(self.starts, start) - 1, 0), bisect_right(self.starts, stop - 1)):
            part, at = self.parts[index], self.starts[index]
            yield part, max(start - at, 0), min(stop - at, part.size)

    def _part(self, start: int, stop: int) -> Data:
        return Data.join(part.slice(low, high) for part, low, high in self._overlaps(start, stop))

    def recipe(self) -> tuple[Any, ...]:
        return Joined, (self.parts,)


class Later(Data):
    __slots__ = ("_find", "_found", "_lock")

    def __init__(self, size: int, find: Callable[[], Data]) -> None:
        self.size, self._find, self._lock = size, find, threading.Lock()
        self._found: Data | None = None

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        return self.found().buffers(start, stop)

    def fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        self.found().fill(start, stop, out)

    def inputs(self) -> Sequence[Data]:
        return (self.found(),)

    def planned(self, planner: Planner, tile: int) -> Data:
        return planner.planned(self.found(), tile)

    def found(self) -> Data:
        if self._found is not None:
            return self._found
        with self._lock:
            if self._found is None:
                found = self._find()
                if found.size != self.size:
                    raise Damaged(f"it has {found.size:,} bytes where {self.size:,} are expected")
                self._found = found.found()
        return self._found

    def _part(self, start: int, stop: int) -> Data:
        return Later(stop - start, lambda: self.found().slice(start, stop))

    def __deepcopy__(self, memo: dict[int, Any]) -> Data:
        return self

    def recipe(self) -> tuple[Any, ...]:
        return Data.join, ([self.found()],)


class Stream(Data):
    """Bytes that come only from start to end. Asking for a part spools them, so that parts cost one pass in all."""

    __slots__ = ("_make", "_spooled")

    def __init__(self, size: int, make: Callable[[], Iterable[Bytes]]) -> None:
        self.size, self._make = size, make
        self._spooled: list[Data] = []

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        if not self._spooled and stop - start == self.size:
            return self._counted()
        if self.size <= TINY:
            return iter([b"".join(self._counted())[start:stop]])
        if not self._spooled:  # of threads that get here together, all use the first one's
            self._spooled.append(Later(self.size, lambda: Data.spool(map(bytes, self._counted()))))
        return self._spooled[0].buffers(start, stop)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        is_whole = not start and stop is None and not self._spooled
        return b"".join(self._counted()) if is_whole and self.size else super().read(start, stop)

    def access(self) -> Access:
        return Access.STREAM

    def sources(self) -> list[Data]:
        """The bytes that it decodes, as far as they are known: the arguments of a function that is a `partial`."""
        return [each for each in getattr(self._make, "args", ()) if isinstance(each, Data)]

    def is_plain_and_local(self) -> bool:
        return all(each.is_plain_and_local() for each in self.sources())

    def _counted(self) -> Iterator[Bytes]:
        left = self.size
        last: Bytes = b""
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

    def recipe(self) -> tuple[Any, ...]:
        return Stream, (self.size, self._make)

    def function(self) -> object:
        return self._make


class Checked(Data):
    """Notes the CRC-32 of each range that is read, in any order, and judges once they cover the whole."""

    __slots__ = ("_expected", "_inner", "_is_sound", "_seed", "_seen", "_what")

    def __init__(self, inner: Data, expected: int, what: str, seed: int) -> None:
        self._inner, self._expected, self._what, self._seed, self.size = inner, expected, what, seed, inner.size
        self._seen = None if inner.size <= TINY else RangeChecksums(inner.size)
        self._is_sound = False

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        if self._seen is not None:
            return super().read(start, stop)
        whole = self._inner.read()
        self._judge(crc32(whole, self._seed))
        return whole if stop is None and not start else whole[start : self.checked_stop(start, stop)]

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        if self._is_sound and stop - start < self.size:
            yield from self._inner.buffers(start, stop)
        elif self._seen is None:
            yield self.read(start, stop)
        else:
            crc, at = 0, start
            for chunk in self._inner.buffers(start, stop):
                crc, at = crc32(chunk, crc), at + len(chunk)
                if at == stop:
                    self._saw(start, stop, crc)
                yield chunk

    def pour(self, start: int, stop: int, sink: Callable[[Bytes], object]) -> int:
        if self._seen is None:
            return super().pour(start, stop, sink)
        crc = self._inner.pour(start, stop, sink)  # one pass serves the source's checksum and the copy's
        self._saw(start, stop, crc)
        return crc

    def fill(self, start: int, stop: int, out: NDArray[Any]) -> None:
        if self._seen is None:
            super().fill(start, stop, out)
        else:
            self._inner.fill(start, stop, out)
            self._saw(start, stop, crc32(out.data))

    def verify(self) -> None:
        if self._is_sound:
            return
        if self._seen is None:
            self.read()
            return
        for start, stop in self._seen.gaps():
            self.pour(start, stop, discard)
        self._judge(self._seen.whole(self._seed))

    def inputs(self) -> Sequence[Data]:
        return (self._inner,)

    def with_inputs(self, inputs: Sequence[Data]) -> Data:
        return Checked(inputs[0], self._expected, self._what, self._seed)

    def access(self) -> Access:
        return max(Access.CHECKED, self._inner.access())

    def is_plain_and_local(self) -> bool:
        return self._inner.is_plain_and_local()

    def _saw(self, start: int, stop: int, crc: int) -> None:
        if self._seen is not None and self._seen.add(start, stop, crc):
            self._judge(self._seen.whole(self._seed))

    def _judge(self, crc: int | None) -> None:
        if crc is not None and crc != self._expected:
            raise Damaged(f"{self._what} does not match its checksum")
        self._is_sound = self._is_sound or crc is not None

    def recipe(self) -> tuple[Any, ...]:
        return Checked, (self._inner, self._expected, self._what, self._seed)


class _RawFile(io.RawIOBase):
    def __init__(self, data: Data) -> None:
        self._data, self._at = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._data.size}[whence]
        self._at = max(origin + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._data.size - self._at)
        if count <= 0:
            return 0
        buffer[:count] = self._data.read(self._at, self._at + count)
        self._at += count
        return count
