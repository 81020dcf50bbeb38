"""What a worker does. A job can be repeated, even while an earlier attempt is still running."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._ir.data import Data
from ..._ir.errors import Error
from ..._ir.notes import Notes, noting
from ..._ir.tensor import Tensor
from ..location import Location
from ..output import Checksums, Output
from ..scheduler import Scheduler


class Span(NamedTuple):
    """A range of one of a job's parts."""

    part: int
    start: int
    stop: int


@dataclass
class Job:
    """Gives the CRC-32 of each part. With a `file`, it writes the `content` there as it does."""

    parts: list[Data] = field(default_factory=list)
    content: list[bytes | Data | Span] = field(default_factory=list)
    file: Location | None = None
    compress: str | None = None
    stage: str = ""  # the staging directory's path


@dataclass
class Outcome:
    checksums: list[int] = field(default_factory=list)
    notes: dict[str, bool] = field(default_factory=dict)  # with whether each is a loss
    error: Error | OSError | None = None
    failed_part: int | None = None


def perform(job: Job, memory: int) -> Outcome:
    tensors = [Tensor("uint8", [part.size], part) for part in job.parts]
    try:
        with noting(Notes()) as notes, Scheduler(tensors, memory) as scheduler:
            checksums = Checksums(scheduler)
            if job.file is None:
                checksums.measure(tensors)
            else:
                _write(job, job.file, tensors, checksums)
            return Outcome([checksums[tensor] for tensor in tensors], notes.is_loss)
    except Error as error:
        failed = next((number for number, tensor in enumerate(tensors) if tensor is error.tensor), None)
        return Outcome(error=error, failed_part=failed)
    except OSError as error:
        return Outcome(error=error)


def _write(job: Job, file: Location, tensors: list[Tensor], checksums: Checksums) -> None:
    with _attempt(file, job.stage) as path:
        sink = file.store.upload(path, checksums.scheduler.in_background)
        try:
            with Output(sink, checksums, job.compress) as out:
                for item in job.content:
                    if isinstance(item, Span):
                        out.write_tensor(tensors[item.part], item.start, item.stop)
                    else:
                        out.write(item)
            checksums.scheduler.finish()
        except BaseException:
            checksums.scheduler.stop()
            sink.abort()
            raise


@contextmanager
def _attempt(file: Location, stage: str) -> Iterator[str]:
    """Where to write so that the file appears whole or not at all. An upload does that by itself."""
    store = file.store
    if not store.is_local:
        yield file.path
        return

    def require_stage() -> None:
        if not os.path.isdir(stage):
            remedy = "Share that directory with the workers under the same name, or use a URL."
            raise Error(f"a worker cannot see {os.path.dirname(stage)}", remedy=remedy)

    require_stage()
    path = f"{stage}/attempt-{os.urandom(6).hex()}"
    yield path
    require_stage()  # the client may have given up meanwhile
    store.sync(path)  # the client's own sync does not reach this machine's cache
    store.move(path, file.path)
