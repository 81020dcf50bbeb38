"""A whole conversion, as the API, the command line and `migrate` run it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .._errors import Error, explaining
from .._ir.checkpoint import Checkpoint
from .._notes import Notes, collecting
from .._plugins.contract import Step
from .._plugins.registry import Registry
from .._storage.location import Location, Place
from . import completeness, like, transforming
from .context import Context
from .opening import Opened, Source
from .report import Report, trace
from .runs import Choice
from .transforming import Transform
from .writing import Plan, Policy, Written


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A source, and what is done to it before it is written, loaded or shown."""

    src: Place
    format: str | None = None
    step: Choice = None
    transforms: Iterable[str | Transform] = ()
    like: Any = None
    registry: Registry | None = None
    directory: str | None = None  # what relative paths start from
    fall_back: bool = True

    def context(self) -> Context:
        context = Context(self.registry, self.directory)
        context._fall_back = self.fall_back
        return context

    def open(self, context: Context) -> tuple[Opened, Checkpoint]:
        """The source as it is, and the result of the transforms, held against `like`."""
        source = Source(context._locate(self.src), self.format, context)
        if self.step == "all":
            raise Error(f"cannot read {source.place}: only a conversion can take every step. Choose one.")
        opened = context._adopt(source.open(self.step, fall_back=self.fall_back))
        context._source = source, opened
        context.like = like.template(self.like, context)
        result = transforming.apply(opened.checkpoint, self.transforms, source.place, context)
        if context.like is not None:
            with explaining("use", source.place):
                like.check(result, context.like)
        return opened, result

    def step_numbers(self) -> list[Choice] | None:
        """Every step of the run, oldest first; None if the source is one checkpoint."""
        with self.context() as context, collecting():
            source = Source(context._locate(self.src), self.format, context)
            run = source.run()
            if run is None:
                return None
            numbers = {
                source.open_step(run, step).checkpoint.metadata.step if step.number is None else step.number
                for step in run.candidates("all")
            }
        return [*sorted(number for number in numbers if number is not None)] or [None]


@dataclass(frozen=True, kw_only=True)
class Conversion:
    reading: Reading
    dst: Place
    format: str | None = None
    policy: Policy = field(default_factory=Policy)
    dry_run: bool = False
    as_step: bool = False  # `dst` is a run directory, to which the result is added

    def run(self) -> Report:
        if self.reading.step == "all":
            from .every_step import convert_every_step

            return convert_every_step(self)
        with self.planned() as (opened, plan, notes):
            return finish(plan, opened.checkpoint, self.policy, notes, self.dry_run)

    @contextmanager
    def planned(self) -> Iterator[tuple[Opened, Plan, Notes]]:
        with self.reading.context() as context, collecting() as notes:
            destination = context._locate(self.dst)
            opened, result = self.reading.open(context)
            completeness.refuse_piece(
                opened, [each for each in context._opened[1:] if each.checkpoint is not context.like]
            )
            if context.like is not None:
                result = like.conform(result, context.like)
            plan = Plan.make(result, destination, self.format, context, self.as_step)
            with explaining("write", destination):
                completeness.check_bytes(result, plan.native, plan.placement.writer.entry.name, context)
            yield opened, plan, notes


def finish(plan: Plan, source: Checkpoint, policy: Policy, notes: Notes, dry_run: bool) -> Report:
    """Carry out a plan, or only check it."""
    prune = plan.surplus
    plan.check(policy, notes)
    written = foresee(plan, policy, prune) if dry_run else plan.write(policy, notes, prune)
    return with_changes(describe(plan, source, policy, notes, dry_run), plan.placement.target, written)


def foresee(plan: Plan, policy: Policy, prune: list[Step]) -> Written:
    """What a write would remove."""
    displaced = plan.replacement()
    with explaining("write", plan.placement.target):
        displaced.refuse_unless(policy.overwrite)
    return Written([], displaced.files, [part for step in prune for part in step.files or (step.location,)])


def describe(plan: Plan, source: Checkpoint, policy: Policy, notes: Notes, dry_run: bool) -> Report:
    return Report(
        source=None if source.metadata.source is None else str(source.metadata.source),
        destination=str(plan.placement.target),
        source_format=source.metadata.format,
        format=plan.placement.writer.entry.name,
        step=plan.native.metadata.step,
        tensors=len(plan.native.tensors),
        bytes=plan.nbytes,
        verified=policy.verify and not dry_run,
        dry_run=dry_run,
        notes=tuple(notes),
        losses=tuple(text for text, loss in notes.items() if loss),
        paths=trace(source, plan.native) if dry_run else (),
    )


def with_changes(report: Report, target: Location, written: Written) -> Report:
    replaced = tuple(str(target.parent / name) for name in written.replaced)
    pruned = tuple(map(str, written.pruned))
    return dataclasses.replace(report, files=tuple(written.files), replaced=replaced, pruned=pruned)
