"""Sending jobs to the workers of a Dask cluster. Its scheduler gives those of a worker that dies to another."""

from __future__ import annotations

import io
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, closing
from importlib import util
from typing import Any

from ..._ir.data import Data
from ..._ir.errors import Error
from ..._ir.notes import argument
from .jobs import Job, Outcome, perform
from .recording import MOST_SENT, CannotSpread


class Packed:
    """A job as bytes, which Dask neither takes apart nor quotes in its logs. They may hold credentials."""

    def __init__(self, content: bytes, memory: int) -> None:
        self._content, self._memory = content, memory

    def perform(self) -> Outcome | None:
        """None on a worker that lacks a plugin which the job needs."""
        import cloudpickle

        try:
            job = cloudpickle.loads(self._content)
        except (ImportError, AttributeError, Error):
            return None
        return perform(job, self._memory)


def pack(jobs: Sequence[Job], memory: int) -> list[Packed]:
    import cloudpickle

    sent = 0

    def count(size: int) -> None:
        nonlocal sent
        sent += size
        if sent > MOST_SENT:
            raise CannotSpread("its source is in this process's memory or temporary files")

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, Data):
                return super().reducer_override(value)
            if (recipe := value.recipe()) is None:  # unlike pickle, cloudpickle can send any function in one
                count(value.size)
                return NotImplemented
            return recipe

    packed = []
    for job in jobs:
        try:
            Pickler(buffer := io.BytesIO()).dump(job)
        except (TypeError, cloudpickle.pickle.PicklingError) as error:
            raise CannotSpread(f"a function of its tensors cannot be sent to another process ({error})") from error
        packed.append(Packed(buffer.getvalue(), memory))
    return packed


class Cluster:
    def __init__(self, address: str) -> None:
        if util.find_spec("distributed") is None:
            raise Error(f"{argument('scheduler')} needs distributed: pip install 'ckport[dask]'")
        import distributed

        self._address = address
        try:
            self.has_this_process = distributed.get_worker().scheduler.address == address
        except ValueError:
            self.has_this_process = False

    def run(self, jobs: Sequence[Packed]) -> Generator[tuple[int, Outcome | None], None, None]:
        """Yields each job's number with its outcome, as they come. Closing it cancels the rest."""
        import distributed

        with self._connect() as client:
            if not client.nthreads():
                import logging

                logging.getLogger("ckport").warning("ckport: waiting for the cluster to get a worker")
            futures = client.map(Packed.perform, jobs, key="ckport", pure=False)
            numbers = {future: number for number, future in enumerate(futures)}
            try:
                for future in distributed.as_completed(futures, loop=client.loop):
                    yield numbers[future], _result(future)
            finally:
                client.cancel([future for future in futures if not future.done()])

    def _connect(self) -> AbstractContextManager[Any]:
        import distributed

        if self.has_this_process:
            worker_client: AbstractContextManager[Any] = distributed.worker_client()  # frees this task's thread
            return worker_client
        try:
            return closing(distributed.Client(self._address, set_as_default=False))
        except (OSError, ValueError) as error:
            cause = f"the scheduler {self._address} cannot be reached ({error})"
            raise Error(cause, remedy="Check its address, and that it is running.") from None


def _result(future: Any) -> Outcome | None:
    import distributed

    try:
        outcome: Outcome | None = future.result()
    except distributed.KilledWorker:
        raise Error("each worker that was given one of its files died", remedy="Give them more memory.") from None
    except Exception as error:
        cause = f"the cluster did not write it ({type(error).__name__}: {error})"
        raise Error(cause, remedy="Install this version of ckport on the workers.") from error
    return outcome
