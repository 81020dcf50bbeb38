"""The staged, verified write."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from .._errors import Bug, Damaged, Error, explaining, some
from .._ir.checkpoint import Checkpoint, naming_tensors
from .._notes import Notes, collecting, note
from .._plugins.calling import holds_of
from .._plugins.contract import Step
from .._storage.draft import Created, Draft, Rehearsal
from .._storage.location import Location
from .._storage.looking import one_look
from .._storage.staging import Staging
from . import opening, removal
from .context import Context
from .lowering import lower
from .placing import Placement, choose_format, place, written_at
from .removal import Replacement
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
            removal.refuse_part(placement, ckpt.metadata.source)
            if placement.step is not None:
                ckpt = ckpt.with_metadata(step=placement.step)
            if writer.has("prepare"):
                ckpt = writer.call("prepare", ckpt, placement.target._fresh(), step=placement.step)
            return cls(placement, ckpt, lower(ckpt, holds_of(writer.entry), writer.entry.name, writer.values))

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.native.tensors.values())

    @cached_property
    def rehearsed(self) -> Created:
        """The files that the writer will create; none if it cannot work without reading them back."""
        rehearsal = Rehearsal(self.placement.target)
        try:
            with self._explaining():
                self._run_writer(rehearsal)
        except (Damaged, Bug):
            return Created()
        return rehearsal.created

    @cached_property
    def surplus(self) -> list[Step]:
        """The steps that keep= prunes."""
        step = self.placement.step
        with explaining("write", self.placement.target):
            return [] if step is None else removal.surplus(self.placement, [step])

    def replacement(self) -> Replacement:
        """What the result would displace now."""
        placement, target = self.placement, self.placement.target._fresh()
        with self._explaining(), one_look():
            stem = target.name.partition(".")[0]  # which side files and shards share
            if target.exists() or any(name.startswith(stem) for name in target._store.list(target.parent._path)):
                return removal.replacement(placement, self.rehearsed)
            return removal.replacement(placement, Created({target.name: None}))

    def check(self, policy: Policy, notes: Notes) -> None:
        """Refuse now what would be refused after the copy."""
        placement = self.placement
        with explaining("write", placement.target), one_look():
            _check_losses(policy, notes)
            if (
                not policy.overwrite
                and written_at(placement.target._fresh(), placement.writer, placement.context).exists()
            ):
                self.replacement().refuse_unless(policy.overwrite)

    def write(self, policy: Policy, notes: Notes, prune: list[Step]) -> Written:
        with self.staged(policy, notes) as staging:
            return publish(staging, [(self.placement, staging.created)], policy, prune)[0]

    @contextmanager
    def staged(self, policy: Policy, notes: Notes) -> Iterator[Staging]:
        """The result, written and verified where no reader sees it yet."""
        placement, native, writer = self.placement, self.native, self.placement.writer
        with self._explaining(), Staging(placement.target, policy.progress("Writing", self.nbytes)) as staging:
            with naming_tensors(self.prepared):
                self._run_writer(staging)
                staging.workers.wait()
            if not staging.created.names:
                raise Error(f"{writer} created no file.")
            if left := [name for name in native.metadata.companions if not _carried(name, staging)]:
                note(f"The files beside the source were not copied: {some(left)}.")
            if policy.verify:
                staging.checksums.advance = policy.progress("Verifying", self.nbytes)
                for found in self._read_back(staging.target):
                    verify(native, found, holds_of(writer.entry), staging.checksums)
            _check_losses(policy, notes)  # a tensor may have told of one as it streamed
            placement.context._check_unchanged()
            yield staging

    def _explaining(self) -> AbstractContextManager[None]:
        return explaining("write", self.placement.target, plugin=str(self.placement.writer))

    def _run_writer(self, draft: Draft) -> None:
        draft.commit_with(self.placement.writer.call("write", self.native, draft.target, step=self.placement.step))

    def _read_back(self, staged: Location) -> list[Checkpoint]:
        placement, writer = self.placement, self.placement.writer
        with collecting():
            if writer.has("read_back"):
                return [writer.call("read_back", self.native, staged, step=placement.step)]
            places = [step.location for step in placement.own_steps(staged)]
            if staged not in places and not (places and placement.is_run):
                places.append(written_at(staged, writer, placement.context))
            return [opening.read(each, opening.as_stored(writer), placement.context).checkpoint for each in places]


@dataclass
class Written:
    """What one result changed, or would. Names start at the directory that holds its destination."""

    files: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    pruned: list[Location] = field(default_factory=list)


def publish(
    staging: Staging, results: list[tuple[Placement, Created]], policy: Policy, prune: list[Step]
) -> list[Written]:
    """Publish the staged results in one swap, and then prune. Under the lock, what they displace is asked anew."""
    with staging.locked():
        displaced = [removal.replacement(placement, created) for placement, created in results]
        for each in displaced:
            each.refuse_unless(policy.overwrite)
        outgoing = list(dict.fromkeys(name for each in displaced for name in each.entries))
        staging.publish(outgoing, sync=policy.sync or bool(outgoing or prune))
        written = [
            Written(list(created.names), old.files) for (_, created), old in zip(results, displaced, strict=True)
        ]
        written[-1].pruned = removal.prune(prune, staging)
    return written


def _carried(companion: str, staging: Staging) -> bool:
    name = f"{staging.target.name}/{companion}"
    return name in staging.created.names or (staging.target.destination.parent / name).exists()


def _check_losses(policy: Policy, notes: Notes) -> None:
    if policy.strict and (losses := [text for text, loss in notes.items() if loss]):
        raise Error(f"--strict allows no loss. {' '.join(losses)}")
