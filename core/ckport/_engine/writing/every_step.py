"""Converting every step of a run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..._contract.formats import Step
from ..._contract.specs import split_spec
from ..._io.draft import Created
from ..._io.location import Location, identity
from ..._io.scheduler import Scheduler
from ..._io.staging import Staging
from ..._ir.errors import Error, explaining
from ..._ir.notes import Notes, argument, note
from ..._ir.text import some
from ..report import Report
from ..request import Request
from . import removal, writing
from .placing import Placement
from .plan import Destination, Plan
from .writing import Changes, Policy


def convert_every_step(request: Request, destination: Destination, policy: Policy) -> Report:
    """A run is refused as a whole before its first step is written. If anything goes, all is published at once."""
    with request.start(collects_notes=True).running() as operation:
        source, target = operation.locate(request.src), operation.locate(destination.place)
        if any(word.key == "step" for word in split_spec(destination.format or "")[1]):
            cause = f"with {argument('step', 'all')}, each step keeps its number"
            raise Error(cause, remedy="Leave out step=.").at(target, "write")
        run = _Run(request, dataclasses.replace(destination, as_step=True), policy)
        reports = run.foresee()
        if not policy.dry_run:
            removes = any(report.replaced or report.pruned for report in reports)
            reports = run.write_together() if removes or _overlap(source, target) else run.write_one_by_one()
        return _summary(reports, source, target, operation.notes)


class _Run:
    def __init__(self, request: Request, destination: Destination, policy: Policy) -> None:
        self._destination, self._policy = destination, policy
        self._steps = request.every_step() or [dataclasses.replace(request, step=None)]
        with self._planned(self._steps[-1]) as plan:
            self._last = plan.placement
        # Every step joins the series that is there now, so the directory is searched once.
        self._destination = dataclasses.replace(destination, beside=self._last)
        self._prune = self._apply_keep(self._last)

    def foresee(self) -> list[Report]:
        reports = []
        for step in self._steps:
            with self._planned(step) as plan:
                changes = writing.foresee(plan, self._policy, self._prune if step is self._steps[-1] else [])
                reports.append(self._report(plan, changes))
        return reports

    def write_one_by_one(self) -> list[Report]:
        reports = []
        for step in self._steps:
            with self._planned(step) as plan:
                # Whatever a step renews here was written by an earlier one, so nothing of the user's is replaced.
                reports.append(self._report(plan, Changes(writing.write(plan, self._policy, []).written)))
        return reports

    def write_together(self) -> list[Report]:
        """Stage every step before the first is published, so that each reads the run as it was."""
        reports, results = list[Report](), list[tuple[Placement, Created]]()
        with ExitStack() as stack:
            with explaining("write", self._destination.place):
                together = stack.enter_context(Staging(self._last.target, Scheduler()))
            for step in self._steps:
                with self._planned(step) as plan, writing.staged(plan, self._policy) as staging:
                    together.take_over(staging)
                    results.append((plan.placement, staging.created))
                    reports.append(writing.describe(plan, self._policy))
            with explaining("write", self._destination.place):
                changes = writing.publish(together, results, self._policy, self._prune)
        return list(map(writing.with_changes, reports, [placement.target for placement, _ in results], changes))

    @contextmanager
    def _planned(self, step: Request) -> Iterator[Plan]:
        with step.start(collects_notes=True).running() as operation:
            yield Plan.to_convert(*step.open(operation), self._destination, operation)

    def _report(self, plan: Plan, changes: Changes) -> Report:
        return writing.with_changes(writing.describe(plan, self._policy), plan.placement.target, changes)

    def _apply_keep(self, last: Placement) -> list[Step]:
        """Leave out the steps that keep= would prune at once. Returns the old steps that it prunes."""
        if last.keep is None or last.step is None:
            return []
        numbers = [step.step if isinstance(step.step, int | float) else last.step for step in self._steps]
        kept = removal.kept_numbers(last, numbers)
        if skipped := [number for number in numbers if number not in kept]:
            note(f"The steps {some(skipped)} were not written, since keep={last.keep} would prune them.")
        self._steps = [step for step, number in zip(self._steps, numbers, strict=True) if number in kept]
        with explaining("write", last.target):
            return removal.surplus(last, numbers)


def _overlap(source: Location, destination: Location) -> bool:
    """Whether one lies in the other."""
    first, second = (identity(each).replace("\\", "/").rstrip("/") + "/" for each in (source, destination))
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
        notes=tuple(dict.fromkeys([*gathered("notes"), *notes.texts])),
        losses=gathered("losses"),
        steps=tuple(reports),
    )
