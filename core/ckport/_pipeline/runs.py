"""Run directories: finding their steps, and choosing one."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._errors import Error, some
from .._plugins.calling import Bound
from .._plugins.contract import Step
from .._plugins.registry import FormatEntry
from .._storage.location import Location
from . import sniffing
from .series import Number, Series, all_series, one_series, several

if TYPE_CHECKING:
    from .context import Context

#: A number, "latest", or a label such as "best".
Choice = Number | str | None

_BEST = re.compile(r"(^|[._-])best($|[._-])")


@dataclass
class Run:
    steps: list[Step]  # the finished ones, the preferred one first
    format: FormatEntry | None  # the format whose own layout it is; otherwise each step is sniffed
    series: Series | None = None  # the numbered names that it consists of, if it has no such layout
    unfinished: list[Step] = field(default_factory=list)

    @classmethod
    def of_series(cls, series: Series, context: Context) -> Run:
        finished, unfinished = by_completion(series.steps, series.format, context)
        return cls(finished, None, series, unfinished)

    def candidates(self, choice: Choice) -> list[Step]:
        """The steps that may serve, in the order to try them."""
        if choice in (None, "all"):
            return [step for step in self.steps if step.label == self.steps[0].label]
        if not isinstance(choice, str):
            numbered = [step for step in (*self.steps, *self.unfinished) if step.number == choice]
            return numbered[:1] or [step for step in self.steps if step.number is None and step.label is None]
        labelled = [step for step in self.steps if step.label == choice]
        return labelled or [step for step in self.steps if step.label is None and choice == "latest"]

    def lacks(self, choice: Choice) -> Error:
        names = dict.fromkeys(each for step in self.steps for each in (step.number, step.label) if each is not None)
        return Error(
            f"it has no step {choice}. " + (f"Choose from {some(names, 12)}." if names else "Leave out --step.")
        )


def find_run(directory: Location, wanted: Bound | None, prefix: str | None, context: Context) -> Run | None:
    """The steps of a directory: in a format's own layout if one knows it, or else by their numbered names."""
    if wanted is not None and wanted.has("steps"):
        listings = [(wanted.entry, list(wanted.call("steps", directory)))]
    elif wanted is None:
        asked = sniffing.offering("steps", context)
        listings = [(each.entry, list(sniffing.ask(each, "steps", directory) or ())) for each in asked]  # type: ignore[call-overload]
    else:
        listings = []
    if known := {entry: in_series(steps, prefix) for entry, steps in listings if in_series(steps, prefix)}:
        entry = sniffing.one_of(list(known), directory)
        finished, unfinished = by_completion(known[entry], entry, context)
        return Run(finished, entry, unfinished=unfinished)
    series = all_series(directory, context)
    if wanted is not None:
        series = [each for each in series if each.format.name in (wanted.entry.name, wanted.entry.refines)] or series
    chosen = one_series(series, prefix)
    if chosen is None:
        if series:
            raise Error(f"no steps start with '{prefix}'. It holds {some(series)}.")
        return None
    run = Run.of_series(chosen, context)
    best = [name for name in directory.names() if _BEST.search(name) and name.endswith(chosen.suffix)]
    best = [name for name in best if sniffing.is_checkpoint(directory / name, context)]
    if len(best) == 1:
        run.steps.append(Step(None, directory / best[0], label="best"))
    return run


def in_series(steps: list[Step], prefix: str | None) -> list[Step]:
    if prefix is not None:
        steps = [step for step in steps if prefix in (step.series, step.series.rstrip("._-"))]
    if len(prefixes := list(dict.fromkeys(step.series for step in steps))) > 1:
        raise several([f"{each}*" for each in prefixes], prefixes)
    return steps


def by_completion(steps: list[Step], format: FormatEntry, context: Context) -> tuple[list[Step], list[Step]]:
    """The steps whose save finished, and the others. Both are newest first, as `steps` is."""
    judge = completion_judge(format, context)
    if judge is None:
        return list(steps), []
    finished, unfinished = [], []
    for index, step in enumerate(steps):
        earlier = (each.location for each in steps[index + 1 :] if each.label == step.label)
        if judge.call("is_finished", step.location, earlier):
            finished.append(step)
        else:
            unfinished.append(step)
    return (finished, unfinished) if finished else (unfinished, [])


def completion_judge(format: FormatEntry, context: Context) -> Bound | None:
    """The format, or the one that it refines, if it can tell whether a save finished."""
    entries = [format] if format.refines is None else [format, context.registry.formats[format.refines]]
    return next(sniffing.offering("is_finished", context, entries), None)
