"""Threads for moving bytes. Reading, checksums, decompression and writing all release the GIL."""

from __future__ import annotations

import contextvars
import os
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

_THREADS = min(max(os.cpu_count() or 2, 2), 8)
_QUEUED = 64  # a queued job may hold a file open


class Workers:
    """A bounded queue of jobs. Leaving the `with` block waits for them, or cancels them after an error."""

    def __init__(self) -> None:
        self.stopping = False  # long jobs look at this between chunks
        self._pool: ThreadPoolExecutor | None = None
        self._jobs: deque[Future[Any]] = deque()

    def submit(self, job: Callable[..., object], *arguments: object) -> Future[Any]:
        if self._pool is None:
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(_THREADS, "ckport")
        while len(self._jobs) >= _QUEUED:
            self._jobs.popleft().result()
        self._jobs.append(self._pool.submit(contextvars.copy_context().run, job, *arguments))
        return self._jobs[-1]

    def wait(self) -> None:
        """Finish every job, and raise the first one's error."""
        while self._jobs:
            self._jobs.popleft().result()

    def stop(self) -> None:
        self.stopping = True
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.wait()
        finally:
            self.stop()
