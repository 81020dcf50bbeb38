"""Converting every step of a run."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from contextlib import ExitStack

from .._errors import Error, explaining, some
from .._notes import Notes, collecting, note
from .._plugins.contract import Step
from .._plugins.specs import split_spec
from .._storage.draft import Created
from .._storage.location import Location
from .._storage.staging import Staging
from . import removal
from .converting import Conversion, describe, foresee, with_changes
from .placing import Placement
from .report import Report
from .writing import Written, publish


def convert_every_step(whole: Conversion) -> Report:
    """A run is refused as a whole before its first step is written. If anything goes, all is published at once."""
    if any(word.key == "step" for word in split_spec(whole.format or "")[1]):
        raise Error(f"cannot write {whole.dst}: with --step all, each step keeps its number. Leave out step=.")
    transforms = whole.reading.transforms
    reading = dataclasses.replace(
        whole.reading, transforms=list(transforms) if isinstance(transforms, Iterator) else transforms
    )
    steps = [
        dataclasses.replace(whole, reading=dataclasses.replace(reading, step=step), as_step=True)
        for step in reading.step_numbers() or [None]
    ]
    with reading.context() as context:
        source, destination = context._locate(reading.src), context._locate(whole.dst)
    with collecting() as notes:
        with steps[-1].planned() as (_, plan, _):
            last = plan.placement
        steps, prune = _apply_keep(steps, last)
        reports = [_foresee(step, prune if step is steps[-1] else []) for step in steps]
        if whole.dry_run:
            return _summary(reports, source, destination, notes)
        if prune or any(report.replaced for report in reports) or _overlap(source, destination):
            return _summary(_write_together(steps, last.target, prune), source, destination, notes)
        return _summary([_write_alone(step) for step in steps], source, destination, notes)


def _apply_keep(steps: list[Conversion], placement: Placement) -> tuple[list[Conversion], list[Step]]:
    """The conversions whose results keep= would leave, and the old steps that it prunes."""
    if placement.keep is None or placement.step is None:
        return steps, []
    numbers = [number if isinstance(number := step.reading.step, int | float) else placement.step for step in steps]
    kept = removal.kept_numbers(placement, numbers)
    if skipped := [number for number in numbers if number not in kept]:
        note(f"The steps {some(skipped)} were not written, since keep={placement.keep} would prune them.")
    with explaining("write", placement.target):
        prune = removal.surplus(placement, numbers)
    return [step for step, number in zip(steps, numbers, strict=True) if number in kept], prune


def _foresee(step: Conversion, prune: list[Step]) -> Report:
    with step.planned() as (opened, plan, notes):
        plan.check(dataclasses.replace(step.policy, overwrite=True), notes)  # `foresee` looks at what is there
        written = foresee(plan, step.policy, prune)
        report = describe(plan, opened.checkpoint, step.policy, notes, step.dry_run)
        return with_changes(report, plan.placement.target, written)


def _write_alone(step: Conversion) -> Report:
    with step.planned() as (opened, plan, notes):
        written = plan.write(step.policy, notes, [])
        report = describe(plan, opened.checkpoint, step.policy, notes, dry_run=False)
        # What it renewed was written by an earlier step of this same conversion.
        return with_changes(report, plan.placement.target, Written(written.files))


def _write_together(steps: list[Conversion], target: Location, prune: list[Step]) -> list[Report]:
    """Stage every step before the first is published, so that each reads the run as it was."""
    reports, results = list[Report](), list[tuple[Placement, Created]]()
    with ExitStack() as stack:
        with explaining("write", steps[0].dst):
            together = stack.enter_context(Staging(target))
        for step in steps:
            with step.planned() as (opened, plan, notes), plan.staged(step.policy, notes) as staging:
                together.take_over(staging)
                results.append((plan.placement, staging.created))
                reports.append(describe(plan, opened.checkpoint, step.policy, notes, dry_run=False))
        with explaining("write", steps[0].dst):
            changes = publish(together, results, steps[0].policy, prune)
    return list(map(with_changes, reports, [placement.target for placement, _ in results], changes))


def _overlap(source: Location, destination: Location) -> bool:
    """Whether one lies in the other."""
    first, second = (
        (os.path.realpath(each._path) if each._store.is_local else each._store.url(each._path)).rstrip("/") + "/"
        for each in (source, destination)
    )
    return first.startswith(second) or second.startswith(first)


def _summary(reports: list[Report], source: Location, destination: Location, notes: Notes) -> Report:
    def gathered(name: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(text for report in reports for text in getattr(report, name)))

    return dataclasses.replace(
        reports[-1],
        source=str(source),
        destination=str(destination),
        tensors=sum(report.tensors for report in reports),
        bytes=sum(report.bytes for report in reports),
        files=(),
        replaced=gathered("replaced"),
        pruned=gathered("pruned"),
        notes=tuple(dict.fromkeys([*gathered("notes"), *notes])),
        losses=gathered("losses"),
        steps=tuple(reports),
    )
