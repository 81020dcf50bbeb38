"""Where tasks run: in this process, in local processes, or on a Dask cluster. Each yields outcomes as they come."""

from __future__ import annotations

import signal
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from importlib import util
from typing import TYPE_CHECKING, Any

from ckport import Error
from ckport.text import without_credentials

from .jobs import Outcome
from .worker import Task, perform

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Outcomes = Generator[Outcome, None, None]


def here(tasks: list[Task]) -> Outcomes:
    yield from map(perform, tasks)


def in_processes(tasks: list[Task], count: int) -> Outcomes:
    """A process that dies fails only the task that it had, and that only the second time."""
    import multiprocessing
    from multiprocessing.connection import wait

    spawn = multiprocessing.get_context("spawn")  # a fork would copy the locks of this process's threads
    waiting = deque((task, False) for task in tasks)
    busy: dict[Any, tuple[Task, bool]] = {}
    processes: dict[Any, Any] = {}

    def give(pipe: Any) -> None:
        busy[pipe] = waiting.popleft()
        with suppress(OSError):  # it has died, which the next read tells
            pipe.send(busy[pipe][0])

    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                ours, theirs = spawn.Pipe()
                processes[ours] = spawn.Process(target=_serve, args=(theirs,))
                processes[ours].start()
                theirs.close()
                give(ours)
            ready: list[Any] = wait(list(busy))
            for pipe in ready:
                task, is_retry = busy.pop(pipe)
                try:
                    outcome = pipe.recv()
                except (EOFError, OSError):
                    processes[pipe].join()
                    if is_retry:
                        yield _died(task, f"with status {processes[pipe].exitcode}")
                    else:
                        waiting.appendleft((task, True))
                    continue
                if waiting:
                    give(pipe)
                yield outcome
    finally:
        for pipe in busy:
            processes[pipe].terminate()
        for pipe in processes:
            pipe.close()
        for process in processes.values():
            if process.pid is not None:
                process.join()


def _serve(pipe: Connection) -> None:
    # Ctrl-C reaches every process of the terminal; a worker is told once, by its parent, and then cleans up.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(EOFError, OSError, KeyboardInterrupt):
        while True:
            pipe.send(perform(pipe.recv()))


def on_dask(tasks: list[Task], address: str) -> Outcomes:
    """The scheduler gives the tasks of a worker that dies to another."""
    if util.find_spec("distributed") is None:
        raise Error("--scheduler needs distributed: pip install 'ckport[dask]'")
    import distributed

    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(without_credentials(f"cannot reach the scheduler {address}: {error}.")) from None
    with client:
        futures = client.map(_Sealed.perform, [_Sealed(task) for task in tasks], pure=False)
        owners = dict(zip(futures, tasks, strict=True))
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except distributed.KilledWorker:
                yield _died(owners[future], "each time")
            except Exception as error:
                reason = f"the cluster did not run it ({type(error).__name__}: {error}). Do its workers have ckport?"
                yield owners[future].job.outcome("failed", without_credentials(reason))


class _Sealed:
    """A task that Dask does not take apart, as it would a dataclass, or quote in its logs."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def perform(self) -> Outcome:
        import distributed

        return perform(self._task, distributed.get_worker().scheduler.address)


def _died(task: Task, how: str) -> Outcome:
    return task.job.outcome(
        "failed", f"the process that converted {task.job.source} died {how}. Did it run out of memory?"
    )
