"""A staging directory whose files a cluster writes and reads back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing

from ..._ir.errors import Damaged
from ..._ir.notes import note
from ..._ir.tensor import Tensor, blaming
from ..draft import Draft
from ..location import Location
from ..output import Advance, Checksums
from ..scheduler import Scheduler
from ..staging import Staging
from .client import Cluster, Packed, pack
from .jobs import Job, Outcome, perform
from .recording import CannotSpread, Part, Recording


class ClusterStaging(Staging):
    def __init__(self, destination: Location, scheduler: Scheduler, advance: Advance, address: str) -> None:
        super().__init__(destination, scheduler, advance)
        self._cluster = Cluster(address)

    def fill(self, tensors: Iterable[Tensor], write: Callable[[Draft], None]) -> None:
        recording = Recording(self._destination, self._root)
        try:
            parts, jobs, local = self._record(recording, write)
            packed = pack(jobs, self._scheduler.memory)
        except CannotSpread as why:
            if not self._cluster.has_this_process:
                note(f"The result was written here and not by the cluster, since {why}.")
            super().fill(tensors, write)
            return
        if len(jobs) == 1:
            note("The tensors go into one file, so one worker wrote them. Several files, such as shards, use more.")
        self.created = recording.created
        self.checksums = checksums = _ClusterChecksums(
            self._scheduler, self.checksums.advance, self._cluster, len(jobs)
        )
        checksums.run(parts, jobs, packed)
        for job in local:
            _accept(perform(job, self._scheduler.memory), [])

    def _record(
        self, recording: Recording, write: Callable[[Draft], None]
    ) -> tuple[list[list[Part]], list[Job], list[Job]]:
        """The parts in each file that has any, the jobs for those files, and the jobs for the others."""
        try:
            write(recording)
        except Damaged as error:  # if it is the source that is damaged, writing it here says so
            raise CannotSpread("its format reads the files that it has written") from error
        parts, jobs, local = [], [], []
        for name, output in recording.outputs.items():
            job = output.job(self.target.parent / name, self._stage)
            if output.parts:
                parts.append(output.parts)
                jobs.append(job)
            else:
                local.append(job)
        if len(jobs) < 2 and self._cluster.has_this_process:
            raise CannotSpread("this process is a worker already")
        return parts, jobs, local


class _ClusterChecksums(Checksums):
    def __init__(self, scheduler: Scheduler, advance: Advance, cluster: Cluster, shares: int) -> None:
        super().__init__(scheduler, advance)
        self._cluster, self._shares = cluster, max(shares, 1)

    def measure(self, tensors: Collection[Tensor]) -> None:
        parts = _shared_out(list(tensors), self._shares)
        jobs = [Job([part.data for part in share]) for share in parts]
        self.run(parts, jobs, pack(jobs, self.scheduler.memory))

    def run(self, parts: list[list[Part]], jobs: list[Job], packed: list[Packed]) -> None:
        """Have the jobs done, and take note of their parts' checksums."""
        with closing(self._cluster.run(packed)) as outcomes:
            for number, outcome in outcomes:
                if outcome is None:
                    note("Some files were handled here, since workers lack a plugin that they need.")
                    outcome = perform(jobs[number], self.scheduler.memory)
                for part, crc in zip(parts[number], _accept(outcome, parts[number]), strict=True):
                    self.add(part.tensor, part.start, part.stop, crc)
                    self.advance(part.stop - part.start)


def _accept(outcome: Outcome, parts: Sequence[Part]) -> list[int]:
    """Go on as if the job had run here."""
    if outcome.error is not None and outcome.failed_part is not None:
        with blaming(parts[outcome.failed_part].tensor):
            raise outcome.error
    if outcome.error is not None:
        raise outcome.error
    for text, is_loss in outcome.notes.items():
        note(text, loss=is_loss)
    return outcome.checksums


def _shared_out(tensors: Sequence[Tensor], count: int) -> list[list[Part]]:
    """The tensors' bytes, in about `count` equal shares."""
    size = -(-sum(tensor.nbytes for tensor in tensors) // count)
    shares: list[list[Part]] = []
    room = 0
    for tensor in tensors:
        # A stream can only be read whole.
        step = size if tensor.data.cuts() is None else tensor.nbytes
        for start in range(0, tensor.nbytes, max(step, 1)):
            if room <= 0:
                shares.append([])
                room = size
            shares[-1].append(part := Part(tensor, start, min(start + step, tensor.nbytes)))
            room -= part.stop - part.start
    return shares
