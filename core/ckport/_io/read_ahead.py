"""Fetching remote bytes over many connections, before they are asked for.

It is told which ranges will be read, and cuts or joins them into *segments* of one request each. A read in one segment
starts the requests for those that follow, as far as the memory goes, and a segment is dropped once it has been read.
So only what is wanted is fetched, and a reader that is one thread, such as a decoder, still has many connections.

Reads may come in another order than was told. Then segments lie unread, are given up, and count as waste. While there
is much of that, it reads ahead only to the end of a range; with far more, each read is a request of its own.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

from .storage import OpenFile
from .uploads import MOST_CONNECTIONS

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

_GAP = 1 << 14  # ranges this close share a request
_SMALL = 1 << 18  # a writer may take small tensors out of turn, so reading this little says nothing of what follows
_WASTE = 32  # bytes that are read for each that may be wasted


@dataclass(eq=False, slots=True)
class _Segment:
    file: OpenFile
    start: int
    stop: int
    number: int  # in the order of reading
    wanted: int = 0  # bytes; fewer than its size if it has gaps
    taken: int = 0
    continues: bool = False  # a range goes on in the next segment
    content: Future[bytes] | None = None
    wanted_at: int = 0  # the count of all bytes read when a reader was last on the way to it

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_read(self) -> bool:
        return self.taken >= self.wanted


class ReadAhead:
    """Until it is closed, the reads of the files that it was told of go through it, from any thread."""

    def __init__(self, memory: int) -> None:
        self.memory = memory
        self._segments: list[_Segment] = []
        # Each file's segments, by the multiple of its stride that they lie in.
        self._cells: dict[OpenFile, defaultdict[int, list[_Segment]]] = {}
        self._held: set[_Segment] = set()
        self._read = self._wasted = 0
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None

    def expect(self, file: OpenFile, start: int, stop: int) -> None:
        with self._lock:
            if file not in self._cells:
                self._cells[file] = defaultdict(list)
                file.pread = partial(self._pread, file)
            while start < stop:
                end = min(stop, (start // file.stride + 1) * file.stride)
                segment = self._segment_near(file, start, end)
                segment.start, segment.stop = min(segment.start, start), max(segment.stop, end)
                segment.wanted = min(segment.wanted + end - start, segment.size)
                segment.continues |= end < stop
                start = end

    def close(self) -> None:
        with self._lock:
            for file in self._cells:
                file.pread = file.reader.pread
            self._cells, self._segments, self._held = {}, [], set()
        if self._pool is not None:
            self._pool.shutdown()  # none is cancelled, since another operation may be reading the same file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _segment_near(self, file: OpenFile, start: int, stop: int) -> _Segment:
        cell = self._cells[file][start // file.stride]
        for segment in reversed(cell):
            if (
                segment.content is None
                and not segment.taken
                and segment.start - _GAP <= stop
                and start <= segment.stop + _GAP
            ):
                return segment
        cell.append(segment := _Segment(file, start, stop, len(self._segments)))
        self._segments.append(segment)
        return segment

    def _pread(self, file: OpenFile, offset: int, size: int) -> bytes:
        with self._lock:
            parts = list(self._take(file, offset, offset + size))
        if not any(content for content, _, _ in parts):
            return file.reader.pread(offset, size)
        return b"".join(
            file.reader.pread(start, stop - start) if content is None else memoryview(content.result())[start:stop]
            for content, start, stop in parts
        )

    def _take(self, file: OpenFile, start: int, stop: int) -> Iterator[tuple[Future[bytes] | None, int, int]]:
        """Where the parts of a range are: in a segment's content, or else only in the file."""
        while start < stop:
            cell = self._cells[file][start // file.stride] if file in self._cells else []
            around = [segment for segment in cell if segment.start <= start < segment.stop]
            if not around:
                end = min(stop, (start // file.stride + 1) * file.stride, *(s.start for s in cell if s.start > start))
                yield None, start, end
            else:
                segment = min(around, key=lambda each: each.is_read)
                end = min(stop, segment.stop)
                content = self._use(segment, start, end)
                yield (None, start, end) if content is None else (content, start - segment.start, end - segment.start)
            start = end

    def _use(self, segment: _Segment, start: int, stop: int) -> Future[bytes] | None:
        if segment.is_read and segment.continues and stop - start >= _SMALL:  # as a tie is, when it is written again
            self._renew(segment, start)
        if segment.taken < min(segment.wanted, _SMALL) <= segment.taken + stop - start:
            self._fetch_from(segment)
        content = segment.content
        segment.taken += stop - start
        self._read += stop - start
        segment.wanted_at = self._read
        if segment.is_read:
            self._drop(segment)
        return content

    def _renew(self, first: _Segment, start: int) -> None:
        """Expect the rest of a range once more."""
        for number in range(first.number, len(self._segments)):
            segment = self._segments[number]
            if not segment.is_read:
                return
            segment.taken, segment.wanted = (
                0,
                min(segment.wanted, segment.stop - start if segment is first else segment.size),
            )
            if not segment.continues:
                return

    def _fetch_from(self, first: _Segment) -> None:
        from concurrent.futures import ThreadPoolExecutor

        for stale in [each for each in self._held if self._read - each.wanted_at > 2 * self.memory]:
            self._wasted += stale.size
            self._drop(stale)
        bearable = self.memory // 2 + self._read // _WASTE
        if self._wasted > self.memory + 2 * bearable:
            return
        self._pool = self._pool or ThreadPoolExecutor(MOST_CONNECTIONS, "ckport-fetch")
        held, ahead = sum(map(_cost, self._held)), 0
        for segment in self._segments[first.number : first.number + 2 * MOST_CONNECTIONS]:
            if segment.is_read or (first.size < _SMALL <= segment.size and not first.continues):
                continue
            if segment.content is None:
                # The further ahead one reader is, the more it leaves for the others.
                if held + _cost(segment) + ahead // 4 > self.memory:
                    return
                segment.content = self._pool.submit(segment.file.reader.pread, segment.start, segment.size)
                self._held.add(segment)
                held += _cost(segment)
            segment.wanted_at = self._read
            ahead += _cost(segment)
            if self._wasted > bearable and not segment.continues:
                return

    def _drop(self, segment: _Segment) -> None:
        segment.content = None
        self._held.discard(segment)


def _cost(segment: _Segment) -> int:
    """A connection takes memory too, however little it fetches."""
    return max(segment.size, segment.file.stride // 4)
