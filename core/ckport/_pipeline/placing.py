"""Where a result goes: its format, its name in a run directory, what it replaces and what it prunes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from .._errors import Error
from .._ir.checkpoint import Checkpoint
from .._notes import collecting, note
from .._plugins.calling import Bound, declared, holds_of, parse_options, write_options
from .._plugins.contract import Step
from .._plugins.registry import FormatEntry
from .._plugins.specs import split_spec
from .._storage.location import Location
from . import runs, sniffing
from .context import Context
from .opening import Source
from .runs import Number


def choose_format(ckpt: Checkpoint, destination: Location, spec: str | None, context: Context) -> Bound:
    name, words = split_spec(spec or "")
    entry = _by_suffix(ckpt, destination, context) if name is None else context.registry.formats[name]
    if not entry.writes:
        raise Error(f"the format {entry} can only be read. `ckport plugins` lists those that can be written.")
    entry.require()
    return Bound(entry, {**parse_options(entry.name, words, write_options(entry), context._file), "context": context})


def _by_suffix(ckpt: Checkpoint, destination: Location, context: Context) -> FormatEntry:
    writers = [entry for entry in context.registry.formats.values() if entry.writes]
    fitting = {e: len(suffix) for e in writers for suffix in e.suffixes if destination.name.lower().endswith(suffix)}
    for entry in fitting:  # a refinement stays one for as long as the tree is still its kind
        was_read = entry.refines is not None and entry.name == ckpt.metadata.format
        if was_read and Bound(entry, {"context": context}).call("sniff", destination, base=ckpt):
            return entry
    fitting = {entry: length for entry, length in fitting.items() if entry.refines is None}
    best = [entry for entry, length in fitting.items() if length == max(fitting.values())]
    if len(best) == 1:
        return best[0]
    if best:
        raise Error(f"its suffix could mean {' or '.join(map(str, best))}. Choose one with --to.")
    suffixes = dict.fromkeys(entry.suffixes[0] for entry in writers if entry.suffixes)
    example = ckpt.metadata.format if ckpt.metadata.format in {entry.name for entry in writers} else "FORMAT"
    raise Error(f"its name does not tell the format. Pass --to {example}, or end the name in {' '.join(suffixes)}.")


@dataclass
class Placement:
    target: Location
    writer: Bound
    context: Context
    step: Number | None = None
    prune: list[Location] = field(default_factory=list)

    @property
    def is_run(self) -> bool:
        """Whether the writer lays out a run directory at the target itself."""
        return self.writer.has("steps") and _is_directory(self.target, self.writer.entry, self.step)

    def own_steps(self, target: Location) -> list[Step]:
        """The steps in the format's own layout at a target, real or staged."""
        if not self.is_run and (self.step is None or not self.writer.has("steps")):
            return []
        directory = target if self.is_run else target.parent
        steps = list(self.writer.call("steps", directory._fresh())) if directory.is_dir() else []
        label = next((step.label for step in steps if step.number is not None), None)
        return [step for step in steps if step.label == label]

    def old_files(self) -> list[Location]:
        """The files of the checkpoint that this one would replace."""
        if self.is_run or (self.step is not None and self.writer.has("steps")):
            same = [step for step in self.own_steps(self.target) if step.number == self.step]
            if self.writer.has("files"):
                return [file for step in same for file in self.writer.call("files", step.location)]
            places = [part for step in same for part in _parts(step)]
            return [file for p in places for file in ([p / name for name in p.walk()] if p.is_dir() else [p])]
        files = _files_at(self.target, self.writer, self.context)
        return files or ([self.target] if self.target._fresh().is_file() else [])


def place(ckpt: Checkpoint, destination: Location, writer: Bound, context: Context, *, as_step: bool) -> Placement:
    entry, options = writer.entry, writer.values
    keep = options.get("keep")
    if keep is not None and keep < 1:
        raise Error("keep= must be at least 1.")
    required = "step" in declared(entry, "write") and declared(entry, "write")["step"].required
    asked = as_step or required or bool(options.keys() & {"step", "keep", "prefix"})
    series = [] if writer.has("steps") or not destination.is_dir() else runs.all_series(destination, context)
    if not asked and destination.wants_directory and not writer.has("steps"):
        asked = (bool(series) or not holds_of(entry).directory) and not _files_at(destination, writer, context)
    if not asked:
        return Placement(destination, writer, context)

    step = options.get("step", ckpt.metadata.step)
    if step is None:
        if not required or destination.names():
            raise Error(f"it is a run directory, and the source has no step. Pass --to '{entry.name} step=N'.")
        step = 0
        note(f"The source has no step, so this is step 0. Pass --to '{entry.name} step=N' for another.")
    if not math.isfinite(step):
        raise Error(f"{step} cannot be the number of a step.")
    placement = Placement(destination, writer, context, step)
    if writer.has("steps"):
        steps = placement.own_steps(destination)
    else:
        placement.target, steps = _next_in_series(destination, series, step, writer)
        opened = [(each, _files_at(each.location, writer, context)) for each in steps] if keep is not None else []
        steps = [
            Step(s.number, s.location, () if s.location.is_dir() else tuple(files)) for s, files in opened if files
        ]
    if keep is not None:
        placement.prune = [part for old in runs.surplus(steps, step, keep) for part in _parts(old)]
    return placement


def _next_in_series(
    directory: Location, found: list[runs.Series], step: Number, writer: Bound
) -> tuple[Location, list[Step]]:
    """Go on with the directory's own names where the format can have them, or else start its usual ones."""
    if directory.is_file():
        raise Error("it is a file, and a step needs a run directory.")
    entry, prefix = writer.entry, writer.values.get("prefix")
    usual, _, suffix = entry.step_name.partition("{}")
    fitting = [each for each in found if each.suffix in (suffix, *entry.suffixes) or each.format is entry]
    series = runs.one_series([each for each in fitting if "#" not in each.prefix], prefix)
    if series is None:
        return directory / f"{usual if prefix is None else prefix}{step}{suffix}", []
    same = [each.location.name for each in series.steps if each.number == step]
    target = directory / (same[0] if same else series.name(step))
    target._as_directory = series.format is entry and series.steps[0].location.is_dir()
    return target, series.steps


def _is_directory(target: Location, entry: FormatEntry, step: Number | None) -> bool:
    named_as_file = target.name.lower().endswith(tuple(entry.suffixes)) or target.is_file()
    return target.wants_directory or (step is not None and not named_as_file)


def _parts(step: Step) -> tuple[Location, ...]:
    return step.files or (step.location,)


def _files_at(place: Location, writer: Bound, context: Context) -> list[Location]:
    """The own files of the one checkpoint at exactly this place; none if nothing there opens."""
    try:
        with collecting():
            place = written_at(place._fresh(), writer, context)
            if not place.exists():
                return []
            old = Source(place, None, context).exactly()
            if old.format.entry.refines == writer.entry.name:  # the new file may still need the old one's side files
                old = Source(place, writer.entry.name, context).exactly()
            return old.files()
    except Error:
        return []


def written_at(target: Location, writer: Bound, context: Context) -> Location:
    """Where a writer's result lies. With shards, no file has the target's own name."""
    return target if target.exists() else sniffing.whole_of(target, [writer.entry], context)
