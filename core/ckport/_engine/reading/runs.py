"""Run directories: finding their steps, and choosing one."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..._contract.bound import BoundFormat
from ..._contract.entries import FormatEntry
from ..._contract.formats import Step
from ..._io.location import Location
from ..._ir.errors import Error
from ..._ir.text import some
from ..inputs import Run
from ..names import Series
from ..operation import Operation
from . import sniffing
from .series import all_series, one_series, several

_BEST = re.compile(r"(^|[._-])best($|[._-])")


class NumberedFiles:
    """The `RunLayout` of any format that has none: checkpoints whose names differ in a number, and one "best"."""

    def __init__(self, wanted: BoundFormat | None, prefix: str | None, operation: Operation) -> None:
        self._wanted, self._prefix, self._operation = wanted, prefix, operation
        self.series: Series | None = None  # the one that `steps` has found

    def steps(self, directory: Location) -> list[Step]:
        found = all_series(directory, self._operation)
        if self._wanted is not None:
            names = self._wanted.name, self._wanted.entry.refines
            found = [each for each in found if each.format.name in names] or found
        self.series = one_series(found, self._prefix)
        if self.series is None:
            if found:
                raise Error(f"no steps start with '{self._prefix}'", remedy=f"It holds {some(found)}.")
            return []
        best = [name for name in directory.names() if _BEST.search(name) and name.endswith(self.series.suffix)]
        best = [name for name in best if sniffing.is_checkpoint(directory / name, self._operation)]
        return self.series.steps + ([Step(None, directory / best[0], label="best")] if len(best) == 1 else [])


def find_run(directory: Location, wanted: BoundFormat | None, prefix: str | None, operation: Operation) -> Run | None:
    """The steps of a directory: in a format's own layout if one knows it, or else by their numbered names."""
    if wanted is not None:
        listings = {wanted.entry: wanted.steps(directory)}
    else:
        formats = [
            each for each in sniffing.loadable(operation.registry.formats.values(), operation) if each.has_layout
        ]
        listings = {each.entry: sniffing.try_format(each, directory, each.steps) or [] for each in formats}
    if known := {entry: chosen for entry, steps in listings.items() if (chosen := _in_series(steps, prefix))}:
        entry = sniffing.one_of(list(known), directory)
        finished, unfinished = by_completion(known[entry], entry, operation)
        return Run(finished, entry, unfinished=unfinished)
    numbered = NumberedFiles(wanted, prefix, operation)
    steps = numbered.steps(directory)
    return None if numbered.series is None else run_of(numbered.series, operation, steps)


def run_of(series: Series, operation: Operation, steps: list[Step] | None = None) -> Run:
    finished, unfinished = by_completion(steps or series.steps, series.format, operation)
    return Run(finished, None, series, unfinished)


def _in_series(steps: list[Step], prefix: str | None) -> list[Step]:
    if prefix is not None:
        steps = [step for step in steps if prefix in (step.series, step.series.rstrip("._-"))]
    if len(prefixes := list(dict.fromkeys(step.series for step in steps))) > 1:
        raise several([f"{each}*" for each in prefixes], prefixes)
    return steps


def by_completion(steps: list[Step], format: FormatEntry, operation: Operation) -> tuple[list[Step], list[Step]]:
    """The steps whose save finished, and the others. Both are newest first, as `steps` is."""
    finished, unfinished = [], []
    for index, step in enumerate(steps):
        earlier = (steps[at].location for at in range(index + 1, len(steps)) if steps[at].label == step.label)
        if is_finished(step.location, earlier, format, operation):
            finished.append(step)
        else:
            unfinished.append(step)
    return (finished, unfinished) if finished else (unfinished, [])


def is_finished(step: Location, earlier: Iterable[Location], format: FormatEntry, operation: Operation) -> bool:
    """In the judgement of its format, and of the one that that refines."""
    entries = [format] if format.refines is None else [format, operation.registry.formats[format.refines]]
    return all(each.is_finished(step, earlier) for each in sniffing.loadable(entries, operation))
