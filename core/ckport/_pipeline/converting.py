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
from .._plugins.registry import Registry
from .._plugins.specs import split_spec
from .._storage.location import Place
from . import like, transforming
from .context import Context
from .opening import Opened, Source
from .report import Report, trace
from .runs import Choice
from .transforming import Transform
from .writing import Plan, Policy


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
            return self._run_all()
        with self.planned() as (opened, plan, notes):
            return finish(plan, opened.checkpoint, self.policy, notes, self.dry_run)

    @contextmanager
    def planned(self) -> Iterator[tuple[Opened, Plan, Notes]]:
        with self.reading.context() as context, collecting() as notes:
            destination = context._locate(self.dst)
            opened, result = self.reading.open(context)
            yield opened, Plan.make(result, destination, self.format, context, self.as_step), notes

    def _run_all(self) -> Report:
        if any(word.key == "step" for word in split_spec(self.format or "")[1]):
            raise Error(f"cannot write {self.dst}: with --step all, each step keeps its number. Leave out step=.")
        transforms = self.reading.transforms
        reading = dataclasses.replace(
            self.reading, transforms=list(transforms) if isinstance(transforms, Iterator) else transforms
        )
        each = [
            dataclasses.replace(self, reading=dataclasses.replace(reading, step=step), as_step=True)
            for step in reading.step_numbers() or [None]
        ]
        if not self.dry_run:  # a run is refused as a whole, before its first step is written
            for conversion in each:
                with conversion.planned() as (_, plan, notes):
                    plan.check(self.policy, notes)
        reports = [conversion.run() for conversion in each]

        def gathered(name: str) -> tuple[str, ...]:
            return tuple(dict.fromkeys(text for report in reports for text in getattr(report, name)))

        with reading.context() as context:
            ends = str(context._locate(reading.src)), str(context._locate(self.dst))
        return dataclasses.replace(
            reports[-1],
            source=ends[0],
            destination=ends[1],
            tensors=sum(report.tensors for report in reports),
            bytes=sum(report.bytes for report in reports),
            files=(),
            pruned=gathered("pruned"),
            notes=gathered("notes"),
            losses=gathered("losses"),
            steps=tuple(reports),
        )


def finish(plan: Plan, source: Checkpoint, policy: Policy, notes: Notes, dry_run: bool) -> Report:
    """Carry out a plan, or only check it."""
    plan.check(policy, notes)
    files = [] if dry_run else plan.write(policy, notes)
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
        files=tuple(files),
        pruned=tuple(map(str, plan.placement.prune)),
        notes=tuple(notes),
        losses=tuple(text for text, loss in notes.items() if loss),
        paths=trace(source, plan.native) if dry_run else (),
    )
