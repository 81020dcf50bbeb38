"""The one place that decides how tensors are read: in which ranges, on which threads and with how much memory.

Writing, verifying, loading, comparing and measuring each hand it their tensors first, and then a job for each.
"""

from __future__ import annotations

import contextvars
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

from .._ir import dtypes
from .._ir.data import CHUNK, PIECE, Access, Bytes, Data, Stream
from .._ir.errors import Error
from .._ir.recipes.computing import shared_cuts
from .._ir.recipes.planning import Plan
from .._ir.tensor import Tensor, blaming
from .extents import Extents
from .read_ahead import ReadAhead
from .uploads import Uploads

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

SMALL = CHUNK // 2  # below this, handing over to a thread costs more than the work
MEMORY = 256_000_000
THREADS = min(max(os.cpu_count() or 2, 2), 8)  # reading, checksums, decompression and NumPy all release the GIL
_QUEUED = 64  # a queued job may hold a file open
_TILES_PER_THREAD = 3  # its tile, and the buffers of a pass over a block
_GOOD_TILE = 16_000_000  # more threads with smaller tiles would be slower
_PYTHON = 56_000_000  # what Python, NumPy and a checkpoint's index take before any byte moves
_CLIENT = 96_000_000  # the same with a store's client
_REMOTE_TILE_SHARE = 4  # beside them and the transfers, tiles must be this much smaller


class Scheduler:
    """Leaving its `with` block waits for the jobs and checks the checksums, or else cancels them after an error."""

    def __init__(self, tensors: Iterable[Tensor] = (), memory: int = MEMORY) -> None:
        self.memory = memory
        for_tiles = (memory - _PYTHON) // _TILES_PER_THREAD
        self._tile_threads = min(max(for_tiles // _GOOD_TILE, 2), THREADS)
        self._plan = Plan(for_tiles // self._tile_threads)
        self._remote_tile = max(self._plan.tile // _REMOTE_TILE_SHARE, CHUNK)
        self._extents, self._ahead = Extents(), read_ahead(memory)
        self._uploads = Uploads(_transfer_share(memory))
        self._reads_remote = False
        self._pool: ThreadPoolExecutor | None = None
        self._jobs: deque[Future[Any]] = deque()
        self._is_stopping = False
        self.add(tensors)

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Tell it of tensors that will be read, so that those with a block in common read it once.

        Their remote bytes are fetched ahead in this order.
        """
        for tensor in tensors:
            try:
                data = tensor.data.found()
                if not data.is_plain_and_local():  # of those there may be very many, and they need no plan
                    self.expect(data)
                    self.data(tensor)
            except Error as error:
                error.tensor = tensor
                raise

    def expect(self, data: Data) -> None:
        """Tell it of bytes that will be read."""
        for file, start, stop in self._extents.of(data):
            self._ahead.expect(file, start, stop)
            self._plan.tile, self._reads_remote = self._remote_tile, True

    def data(self, tensor: Tensor) -> Data:
        try:
            data, self._plan.tensor = tensor.data.found(), tensor
            needs_no_plan = type(data) is Stream or data.is_plain_and_local()
            return data if needs_no_plan else self._plan.planned(data, self._plan.tile)
        except Error as error:
            error.tensor = tensor
            raise

    def read(self, tensor: Tensor) -> bytes:
        """A small tensor's bytes. There may be very many, so each takes as few calls as it can."""
        try:
            return self.data(tensor).read()
        except Error as error:
            error.tensor = tensor
            raise

    def buffers(self, tensor: Tensor, start: int = 0, stop: int | None = None) -> Iterator[Bytes]:
        """A range of a tensor's bytes, for a job."""
        stop = tensor.nbytes if stop is None else stop
        with blaming(tensor):
            for chunk in self.data(tensor).buffers(start, stop) if stop > start else ():
                self.check_running()
                yield chunk

    def ranges(self, tensor: Tensor, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        """A range of a tensor's bytes, cut into those that threads can read side by side."""
        return _grouped(self.data(tensor).cuts(), start, tensor.nbytes if stop is None else stop, PIECE)

    def element_ranges(self, tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
        """Likewise for the elements of tensors of one shape that are read together."""
        widths = [dtypes.itemsize(tensor.dtype) for tensor in tensors]
        cuts = shared_cuts([self.data(tensor) for tensor in tensors], widths)
        return _grouped(cuts, 0, tensors[0].nbytes // widths[0], max(PIECE // max(widths), 1))

    def run(self, tensors: Sequence[Tensor], job: Callable[..., object], *arguments: object) -> None:
        """Do a job that reads these tensors: on a thread, unless they are small or are held in memory whole."""
        is_small = all(tensor.nbytes < SMALL for tensor in tensors)
        if is_small or any(self.data(tensor).access() is Access.WHOLE for tensor in tensors):
            job(*arguments)
        else:
            self.submit(job, *arguments)

    def submit(self, job: Callable[..., object], *arguments: object) -> None:
        while len(self._jobs) >= _QUEUED:
            self._jobs.popleft().result()
        self._jobs.append(self.start(job, *arguments))

    def start(self, job: Callable[..., Any], *arguments: object) -> Future[Any]:
        """Like `submit`, for a caller that waits for the result by itself."""
        if self._pool is None:
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(self._tile_threads if self._plan.has_tiles else THREADS, "ckport")
        return self._pool.submit(contextvars.copy_context().run, job, *arguments)

    def in_background(self, size: int, send: Callable[[], Any]) -> Future[Any]:
        """Start a request that holds `size` bytes, once there is room for them."""
        if self._reads_remote:
            self._ahead.memory = self._uploads.memory = _transfer_share(self.memory, is_both_ways=True)
        return self._uploads.start(size, send)

    def check_running(self) -> None:
        """A long job calls this between chunks."""
        if self._is_stopping:
            raise InterruptedError

    def wait(self) -> None:
        """Finish every job, and raise the first one's error."""
        self.wait_for_reads()
        self._uploads.wait()

    def wait_for_reads(self) -> None:
        """Likewise, but leave the requests in the background running."""
        while self._jobs:
            self._jobs.popleft().result()

    def finish(self) -> None:
        """Wait, and then check the checksums of the blocks of which only parts were read."""
        self.wait()
        self._plan.finish()

    def stop(self) -> None:
        self._is_stopping = True
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._ahead.close()
        self._uploads.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.finish()
        finally:
            self.stop()


def read_ahead(memory: int) -> ReadAhead:
    return ReadAhead(_transfer_share(memory))


def _transfer_share(memory: int, *, is_both_ways: bool = False) -> int:
    """The bytes that may be on their way in one direction. The client's copies of them take half as much again."""
    spare = max(memory - _CLIENT, memory // 4)
    return int(spare * (0.22 if is_both_ways else 0.37))


def _grouped(cuts: Sequence[int] | None, start: int, stop: int, size: int) -> list[tuple[int, int]]:
    """Ranges of at least half of `size`, where the cuts allow that."""
    if cuts is None:
        return list(pairwise([*range(start, stop, size), stop]))
    edges = [start]
    for cut in cuts:
        if edges[-1] + size // 2 <= cut < stop:
            edges.append(cut)
    return list(pairwise([*edges, stop])) if stop > start else []
