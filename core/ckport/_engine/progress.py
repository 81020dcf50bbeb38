"""Showing how far a long call has come."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._io.output import Advance, ignore_progress

#: Called with the name of a phase and its total of bytes; returns a function to call with each count done.
Progress = Callable[[str, int], Advance]

_PATIENCE = 0.5  # seconds before a bar appears unasked; a shorter job does not even import it


def show_no_progress(phase: str, total: int) -> Advance:
    return ignore_progress


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """For a command: a bar while a long job runs on a terminal, and nothing in a pipe."""
    with ExitStack() as stack:
        yield _Bar(stack, is_asked_for=False).begin if sys.stderr.isatty() else show_no_progress


@contextmanager
def progress_from(progress: bool | Progress) -> Iterator[Progress]:
    """For a program's `progress=`: its own function, a bar that stays, or nothing."""
    with ExitStack() as stack:
        if callable(progress):
            yield progress
        else:
            yield _Bar(stack, is_asked_for=True).begin if progress else show_no_progress


class _Bar:
    def __init__(self, stack: ExitStack, *, is_asked_for: bool) -> None:
        self._stack, self._is_asked_for, self._lock = stack, is_asked_for, threading.Lock()
        self._due = time.monotonic() + _PATIENCE
        self._bar: Any = None
        self._phase, self._total, self._done = "", 0, 0

    def begin(self, phase: str, total: int) -> Advance:
        self._phase, self._total, self._done = phase, total, 0
        self._advance(0)  # a notebook shows the bar in the cell of the thread that starts it
        return self._advance

    def _advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if self._bar is None and (self._is_asked_for or time.monotonic() > self._due):
                self._bar = self._stack.enter_context(_rich_bar(stays=self._is_asked_for))
                self._bar.add_task(self._phase)
            if self._bar is not None:
                self._bar.update(
                    self._bar.task_ids[0], description=self._phase, total=self._total, completed=self._done
                )


def _rich_bar(*, stays: bool) -> Any:
    from rich import console, progress

    parts = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    return progress.Progress(
        "{task.description}", *parts, console=console.Console(stderr=True), transient=not stays, redirect_stdout=False
    )
