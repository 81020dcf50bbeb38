"""Carrying out a plan: stage, verify, publish and prune."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..._contract.formats import Step
from ..._io.draft import Created
from ..._io.location import Location
from ..._io.scheduler import Scheduler
from ..._io.staging import Staging
from ..._ir.checkpoint import naming_tensors
from ..._ir.display import abridged
from ..._ir.errors import Error
from ..._ir.notes import argument, note
from ..._ir.text import some
from ..progress import Progress, show_no_progress
from ..report import Report, trace
from . import removal, verifying
from .placing import Placement
from .plan import Plan


@dataclass(frozen=True, kw_only=True)
class Policy:
    overwrite: bool = False
    verify: bool = True
    strict: bool = False
    dry_run: bool = False
    sync: bool = False  # even when nothing is replaced
    cluster: str | None = None  # the address of a Dask scheduler
    progress: Progress = show_no_progress


@dataclass
class Changes:
    """What one result changed, or would. Names start at the directory that holds its destination."""

    written: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    pruned: list[Location] = field(default_factory=list)


def carry_out(plan: Plan, policy: Policy) -> Report:
    prune = plan.surplus
    if policy.dry_run:
        changes = foresee(plan, policy, prune)
    else:
        _refuse_early(plan, policy)
        changes = write(plan, policy, prune)
    return with_changes(describe(plan, policy), plan.placement.target, changes)


def foresee(plan: Plan, policy: Policy, prune: list[Step]) -> Changes:
    """What a write would remove. Raises what it would raise before its first byte."""
    with plan.explaining():
        displaced = plan.replacement()
        _refuse_losses(plan, policy)
        displaced.refuse_unless(policy.overwrite)
    return Changes([], displaced.files, [part for step in prune for part in step.files or (step.location,)])


def _refuse_early(plan: Plan, policy: Policy) -> None:
    """Refuse now what would be refused after the copy."""
    placement = plan.placement
    with plan.explaining(), plan.operation.storage.caching_stats():
        _refuse_losses(plan, policy)
        if not policy.overwrite and placement.written_at(Location(placement.target)).exists():
            plan.replacement().refuse_unless(policy.overwrite)


def _refuse_losses(plan: Plan, policy: Policy) -> None:
    if policy.strict and (losses := plan.operation.notes.losses):
        raise Error(f"{argument('strict', True)} allows no loss. {' '.join(abridged(losses))}")


def write(plan: Plan, policy: Policy, prune: list[Step]) -> Changes:
    with staged(plan, policy) as staging:
        return publish(staging, [(plan.placement, staging.created)], policy, prune)[0]


@contextmanager
def staged(plan: Plan, policy: Policy) -> Iterator[Staging]:
    """The result, written and verified where no reader sees it yet."""
    native, writer = plan.native, plan.placement.writer
    with plan.explaining(), _staging(plan, policy) as staging:
        with naming_tensors(plan.prepared):
            staging.fill(native.tensors.values(), plan.run_writer)
        if not staging.created.names:
            raise Error(f"{writer} created no file.")
        if left := [name for name in native.metadata.companions if not _is_carried(name, staging)]:
            note(f"The files beside the source were not copied: {some(left)}.")
        if policy.verify:
            staging.checksums.advance = policy.progress("Verifying", plan.nbytes)
            for found in plan.read_back(staging.target):
                verifying.verify(native, found, writer.holds, staging.checksums)
        _refuse_losses(plan, policy)  # a tensor may have told of one as it streamed
        plan.operation.check_unchanged()
        yield staging


def _staging(plan: Plan, policy: Policy) -> Staging:
    scheduler, advance = Scheduler(memory=plan.operation.memory), policy.progress("Writing", plan.nbytes)
    if policy.cluster is None:
        return Staging(plan.placement.target, scheduler, advance)
    from ..._io.cluster.staging import ClusterStaging

    return ClusterStaging(plan.placement.target, scheduler, advance, policy.cluster)


def _is_carried(companion: str, staging: Staging) -> bool:
    name = f"{staging.target.name}/{companion}"
    return name in staging.created.names or (staging.target.destination.parent / name).exists()


def publish(
    staging: Staging, results: list[tuple[Placement, Created]], policy: Policy, prune: list[Step]
) -> list[Changes]:
    """Publish the staged results in one swap, and then prune. Under the lock, what they displace is asked anew."""
    changes, outgoing = list[Changes](), dict[str, None]()
    with staging.locked():
        for placement, created in results:
            with placement.operation.storage.caching_stats():
                displaced = removal.replacement(placement, created)
            displaced.refuse_unless(policy.overwrite)
            outgoing |= dict.fromkeys(displaced.entries)
            changes.append(Changes(list(created.names), displaced.files))
        staging.publish(list(outgoing), sync=policy.sync or bool(outgoing or prune))
        changes[-1].pruned = removal.prune(prune, staging)
    return changes


def describe(plan: Plan, policy: Policy) -> Report:
    read = plan.source.metadata
    return Report(
        source=None if read.source is None else str(read.source),
        destination=str(plan.placement.target),
        source_format=read.format,
        format=plan.placement.writer.name,
        step=plan.native.metadata.step,
        tensors=len(plan.native.tensors),
        bytes=plan.nbytes,
        verified=policy.verify and not policy.dry_run,
        dry_run=policy.dry_run,
        notes=plan.operation.notes.texts,
        losses=plan.operation.notes.losses,
        paths=trace(plan.source, plan.native) if policy.dry_run else (),
    )


def with_changes(report: Report, target: Location, changes: Changes) -> Report:
    replaced = tuple(str(target.parent / name) for name in changes.replaced)
    pruned = tuple(map(str, changes.pruned))
    return dataclasses.replace(report, files=tuple(changes.written), replaced=replaced, pruned=pruned)
