"""Output for people. Whatever came from a file is escaped on its way here."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from .._errors import printable
from .._pipeline.writing import Progress

_LISTED = 200  # removed files
_PATIENCE = 0.5  # seconds before a bar appears; a shorter job does not even import it


def _write(stream: TextIO, lines: Iterable[str]) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(
        "".join(f"{printable(line)}\n" for line in lines).encode(encoding, "backslashreplace").decode(encoding)
    )


def show(lines: Iterable[str]) -> None:
    _write(sys.stdout, lines)


def show_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def tell(message: str, *details: str) -> None:
    _write(sys.stderr, [f"ckport: {message}", *(f"  {line}" for line in details)])


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def removals(replaced: Sequence[str], pruned: Sequence[str], dry_run: bool) -> Iterator[str]:
    """A line for each file that went, or would."""
    verbs = ("Would replace", "Would prune") if dry_run else ("Replaced", "Pruned")
    for verb, names in zip(verbs, (replaced, pruned), strict=True):
        yield from (f"{verb} {name}" for name in names[:_LISTED])
        if rest := names[_LISTED:]:
            yield f"{verb} {len(rest):,} more, from {rest[0]} to {rest[-1]}, which --json lists"


def columns(rows: list[tuple[str, ...]]) -> list[str]:
    """Rows with their cells aligned. A very wide cell does not widen its column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [
        max((len(row[at]) for row in cells if len(row) > at + 1 and len(row[at]) <= 72), default=0)
        for at in range(max(map(len, cells), default=0))
    ]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip() for row in cells]


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on a terminal, and nothing in a pipe."""
    if not sys.stderr.isatty():
        yield lambda phase, total: int
        return
    import threading

    started, lock, bar = time.monotonic(), threading.Lock(), list[Any]()

    def begin(phase: str, total: int) -> Callable[[int], None]:
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            with lock:
                done += count
                if not bar and time.monotonic() - started > _PATIENCE:
                    bar.append(stack.enter_context(_rich_bar()))
                    bar.append(bar[0].add_task(phase))
                if bar:
                    bar[0].update(bar[1], description=phase, total=total, completed=done)

        return advance

    with ExitStack() as stack:
        yield begin


def _rich_bar() -> Any:
    from rich import console, progress

    parts = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    return progress.Progress("{task.description}", *parts, console=console.Console(stderr=True), transient=True)
