"""Encoding the blocks of a stream on every core, in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from .._ir.data import Bytes
from .scheduler import SMALL, THREADS, Scheduler

if TYPE_CHECKING:
    from concurrent.futures import Future


class Encoder:
    """Cuts the bytes that it is given at the edges, and writes what `encode` makes of each block, in order."""

    def __init__(
        self,
        edges: Sequence[int],
        encode: Callable[[bytes], bytes],
        write: Callable[[bytes], None],
        scheduler: Scheduler,
    ) -> None:
        self._lengths = deque(stop - start for start, stop in pairwise(edges))
        self._encode, self._write, self._scheduler = encode, write, scheduler
        # A block waits beside its result, and they get a quarter of the memory.
        self._most_waiting = min(scheduler.memory // (8 * max([1, *self._lengths])), 2 * THREADS)
        self._waiting: deque[bytes | Future[bytes]] = deque()
        self._parts: list[Bytes] = []
        self._held = 0
        self._sizes: list[int] = []

    def take(self, chunk: Bytes) -> None:
        rest = memoryview(chunk)
        while self._lengths and self._held + len(rest) >= self._lengths[0]:
            missing = self._lengths.popleft() - self._held
            block, rest = b"".join([*self._parts, rest[:missing]]), rest[missing:]
            self._parts, self._held = [], 0
            is_small = len(block) < SMALL
            self._waiting.append(self._encode(block) if is_small else self._scheduler.start(self._encode, block))
            while len(self._waiting) > self._most_waiting:
                self._write_oldest()
        self._parts.append(rest)
        self._held += len(rest)

    def finish(self) -> list[int]:
        self.take(b"")  # the last blocks may be empty
        while self._waiting:
            self._write_oldest()
        return self._sizes

    def _write_oldest(self) -> None:
        oldest = self._waiting.popleft()
        encoded = oldest if isinstance(oldest, bytes) else oldest.result()
        self._write(encoded)
        self._sizes.append(len(encoded))
