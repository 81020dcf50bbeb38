"""Requests that send bytes in the background, as many at once as their share of the memory holds."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

MOST_CONNECTIONS = 64
_LEAST = 1 << 22  # what a request counts for at least, so that small ones too are fewer in less memory


class Uploads:
    """For the one thread that runs a writer."""

    def __init__(self, memory: int) -> None:
        self.memory = memory
        self._pool: ThreadPoolExecutor | None = None
        self._running: dict[Future[Any], int] = {}  # with the bytes that each holds

    def start(self, size: int, send: Callable[[], Any]) -> Future[Any]:
        """Raises the error of an earlier request, so that a writer does not go on in vain."""
        from concurrent.futures import ThreadPoolExecutor

        self._pool = self._pool or ThreadPoolExecutor(MOST_CONNECTIONS, "ckport-send")
        size = max(size, _LEAST)
        while len(self._running) >= MOST_CONNECTIONS or (self._running and self._held() + size > self.memory):
            self._finish_one()
        future = self._pool.submit(contextvars.copy_context().run, send)
        self._running[future] = size
        return future

    def wait(self) -> None:
        while self._running:
            self._finish_one()

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def _held(self) -> int:
        return sum(self._running.values())

    def _finish_one(self) -> None:
        from concurrent.futures import FIRST_COMPLETED, wait

        for future in wait(self._running, return_when=FIRST_COMPLETED).done:
            del self._running[future]
            future.result()
