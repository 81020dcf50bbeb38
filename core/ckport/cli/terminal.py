"""Output for people."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from .._io.output import Advance, ignore_progress
from .._ir.text import printable

_PATIENCE = 0.5  # seconds before a bar appears; a shorter job does not even import it


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def columns(rows: Sequence[tuple[str, ...]]) -> list[str]:
    """Rows with their cells aligned. A very wide cell does not widen its column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [
        max((len(row[at]) for row in cells if len(row) > at + 1 and len(row[at]) <= 72), default=0)
        for at in range(max(map(len, cells), default=0))
    ]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip() for row in cells]


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int], Advance]]:
    """A bar on a terminal, and nothing in a pipe."""
    with ExitStack() as stack:
        yield _Bar(stack).begin


class _Bar:
    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._lock = stack, threading.Lock()
        self._due = time.monotonic() + _PATIENCE
        self._bar: Any = None
        self._phase, self._total, self._done = "", 0, 0

    def begin(self, phase: str, total: int) -> Advance:
        self._phase, self._total, self._done = phase, total, 0
        return self._advance if sys.stderr.isatty() else ignore_progress

    def _advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if self._bar is None and time.monotonic() > self._due:
                self._bar = self._stack.enter_context(_rich_bar())
                self._bar.add_task(self._phase)
            if self._bar is not None:
                self._bar.update(
                    self._bar.task_ids[0], description=self._phase, total=self._total, completed=self._done
                )


def _rich_bar() -> Any:
    from rich import console, progress

    parts = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    return progress.Progress("{task.description}", *parts, console=console.Console(stderr=True), transient=True)
