"""The staged, verified write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from .._errors import Error, explaining, some
from .._ir.checkpoint import Checkpoint, naming_tensors
from .._notes import Notes, collecting, note
from .._plugins.calling import holds_of
from .._storage.location import Location
from .._storage.looking import one_look
from .._storage.staging import Staging, exists_error
from . import opening
from .context import Context
from .lowering import lower
from .placing import Placement, choose_format, place, written_at
from .verifying import verify

#: Called with the name of a phase and its total of bytes; returns a function to call with each count done.
Progress = Callable[[str, int], Callable[[int], object]]


@dataclass(frozen=True, kw_only=True)
class Policy:
    overwrite: bool = False
    verify: bool = True
    strict: bool = False
    sync: bool = False  # even when nothing is replaced
    progress: Progress = lambda phase, total: int


@dataclass
class Plan:
    """A write that is settled in everything but its bytes."""

    placement: Placement
    prepared: Checkpoint
    native: Checkpoint  # what the writer is given

    @classmethod
    def make(cls, ckpt: Checkpoint, destination: Location, spec: str | None, context: Context, as_step: bool) -> Plan:
        with explaining("write", destination):
            writer = choose_format(ckpt, destination, spec, context)
        with explaining("write", destination, plugin=str(writer)), one_look():
            placement = place(ckpt, destination, writer, context, as_step=as_step)
            if placement.step is not None:
                ckpt = ckpt.with_metadata(step=placement.step)
            if writer.has("prepare"):
                ckpt = writer.call("prepare", ckpt, placement.target._fresh(), step=placement.step)
            return cls(placement, ckpt, lower(ckpt, holds_of(writer.entry), writer.entry.name, writer.values))

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.native.tensors.values())

    def check(self, policy: Policy, notes: Notes) -> None:
        """Refuse now what would be refused after the copy."""
        target = self.placement.target
        with explaining("write", target), one_look():
            _check_losses(policy, notes)
            if not policy.overwrite and (old := self.placement.old_files()):
                raise exists_error([f"step {self.placement.step}" if self.placement.step is not None else old[0]])

    def write(self, policy: Policy, notes: Notes) -> list[str]:
        """Returns the names of the files, relative to the target's directory."""
        placement, native, writer = self.placement, self.native, self.placement.writer
        advance = policy.progress("Writing", self.nbytes)
        with explaining("write", placement.target, plugin=str(writer)), Staging(placement.target, advance) as staging:
            with naming_tensors(self.prepared):
                commit = writer.call("write", native, staging.target, step=placement.step)
                staging.workers.wait()
            if not staging.names:
                raise Error(f"{writer} created no file.")
            if left := [name for name in native.metadata.companions if not _carried(name, staging)]:
                note(f"The files beside the source were not copied: {some(left)}.")
            if policy.verify:
                staging.checksums.advance = policy.progress("Verifying", self.nbytes)
                for found in self._read_back(staging.target):
                    verify(native, found, holds_of(writer.entry), staging.checksums)
            _check_losses(policy, notes)  # a tensor may have told of one as it streamed
            placement.context._check_unchanged()
            names = staging.names
            staging.publish(
                commit, placement.old_files, overwrite=policy.overwrite, sync=policy.sync, prune=placement.prune
            )
        return names

    def _read_back(self, staged: Location) -> list[Checkpoint]:
        placement, writer = self.placement, self.placement.writer
        with collecting():
            if writer.has("read_back"):
                return [writer.call("read_back", self.native, staged, step=placement.step)]
            places = [step.location for step in placement.own_steps(staged)]
            if staged not in places and not (places and placement.is_run):
                places.append(written_at(staged, writer, placement.context))
            return [opening.read(each, opening.as_stored(writer), placement.context).checkpoint for each in places]


def _carried(companion: str, staging: Staging) -> bool:
    name = f"{staging.target.name}/{companion}"
    return name in staging.names or (staging.target.destination.parent / name).exists()


def _check_losses(policy: Policy, notes: Notes) -> None:
    if policy.strict and (losses := [text for text, loss in notes.items() if loss]):
        raise Error(f"--strict allows no loss. {' '.join(losses)}")
