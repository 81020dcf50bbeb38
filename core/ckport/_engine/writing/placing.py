"""Where a result goes: at the destination itself, or under the name of a step in that run directory."""

from __future__ import annotations

import dataclasses
import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from ..._contract.bound import BoundFormat, Number
from ..._contract.entries import FormatEntry
from ..._contract.formats import Step
from ..._io.draft import Rehearsal
from ..._io.location import Location, located
from ..._ir.checkpoint import Checkpoint
from ..._ir.data import Data
from ..._ir.errors import Damaged, Error
from ..._ir.notes import argument, collecting, note
from ..._ir.tensor import Tensor
from ..._ir.text import some
from ..names import Series
from ..operation import Operation
from ..reading import runs, sniffing
from ..reading.opening import Source, are_pieces
from ..reading.series import all_series, one_series
from .lowering import lower

RUN_OPTIONS = ("step", "keep", "prefix")


@dataclass
class Placement:
    target: Location
    writer: BoundFormat
    operation: Operation
    step: Number | None = None
    series: list[Series] = field(default_factory=list)  # those that its run directory holds
    joined: Series | None = None
    is_bare: bool = False  # it starts a series of directories, whose names have no file's suffix

    @cached_property
    def steps(self) -> list[Step]:
        """The finished steps of the run that it joins."""
        if self.writer.has_layout:
            return runs.by_completion(self.own_steps(self.target), self.writer.entry, self.operation)[0]
        return [] if self.joined is None else _with_files(runs.run_of(self.joined, self.operation).steps, self)

    @property
    def keep(self) -> int | None:
        return self.writer.options.get("keep")

    @property
    def is_run(self) -> bool:
        """Whether the writer lays out a run directory at the target itself."""
        return self.writer.has_layout and _is_directory(self.target, self.writer.entry, self.step)

    @property
    def has_own_layout(self) -> bool:
        """Whether the result is a step that its format names and finds by itself."""
        return self.is_run or (self.step is not None and self.writer.has_layout)

    def own_steps(self, target: Location) -> list[Step]:
        """The steps in the format's own layout at a target, real or staged, that have the preferred label."""
        steps = self._listed(target)
        label = _main_label(steps)
        return [step for step in steps if step.label == label]

    def same_steps(self) -> list[Step]:
        """Those that are there with the result's number, under any label."""
        return [step for step in self._listed(self.target) if step.number == self.step]

    def written_at(self, target: Location) -> Location:
        """Where the writer's result lies. With shards, no file has the target's own name."""
        return target if target.exists() else sniffing.whole_of(target, [self.writer.entry], self.operation)

    def main_label(self) -> str | None:
        return _main_label(self._listed(self.target))

    def _listed(self, target: Location) -> list[Step]:
        directory = target if self.is_run else target.parent
        return self.writer.steps(Location(directory)) if self.has_own_layout and directory.is_dir() else []


def _main_label(steps: list[Step]) -> str | None:
    return next((step.label for step in steps if step.number is not None), None)


def place(
    ckpt: Checkpoint,
    destination: Location,
    writer: BoundFormat,
    operation: Operation,
    *,
    as_step: bool,
    beside: Placement | None,
) -> Placement:
    entry, options = writer.entry, writer.options
    placement = Placement(destination, writer, operation)
    if placement.keep is not None and placement.keep < 1:
        raise Error("keep= must be at least 1.")
    required = writer.needs_step
    asked = as_step or required or bool(options.keys() & RUN_OPTIONS)
    if beside is not None:
        series = beside.series
    else:
        series = [] if writer.has_layout or not destination.is_dir() else all_series(destination, operation)
    if not asked and destination.wants_directory and not writer.has_layout:
        asked = _is_meant_as_run(placement, series)
    if not asked:
        return placement

    step = options.get("step", ckpt.metadata.step)
    if step is None:
        with_step = argument("dst_format", f"{entry.name} step=N")
        if not required or destination.names():
            otherwise = "" if required or options.keys() & RUN_OPTIONS else ", or name a file in it"
            raise Error("it is a run directory, and the source has no step", remedy=f"Pass {with_step}{otherwise}.")
        step = 0
        note(f"The source has no step, so this is step 0. Pass {with_step} for another.")
    if not math.isfinite(step):
        raise Error(f"{step} cannot be the number of a step.")
    placement.step, placement.series = step, series
    if not writer.has_layout:
        placement.joined = _series_to_join(placement, series)
        placement.target = _next_name(destination, placement.joined, step, writer)
        if placement.joined is None:
            placement.is_bare = _loses_suffix(ckpt, placement) if beside is None else beside.is_bare
        if placement.is_bare:
            placement.target = _without_suffix(placement.target, entry)
    return placement


def _is_meant_as_run(placement: Placement, series: list[Series]) -> bool:
    """Whether a directory, named without any step, is to get a step and not to be the checkpoint itself."""
    holds_directory = placement.writer.holds.directory
    if not holds_directory and placement.target.address.has_slash:
        return True  # with its slash, it cannot be meant as a file
    has_steps = any(each.is_named_as_steps for each in series)
    return (has_steps or not holds_directory) and not own_files(placement.target, placement)


def _series_to_join(placement: Placement, found: list[Series]) -> Series | None:
    """The directory's own series, if the format can have its names and they are surely steps."""
    entry, prefix = placement.writer.entry, placement.writer.options.get("prefix")
    suffixes = (entry.step_name.partition("{}")[2], *entry.suffixes)
    fitting = [each for each in found if "#" not in each.prefix and (each.suffix in suffixes or each.format is entry)]
    if prefix is not None:
        return one_series(fitting, prefix)
    sure = [each for each in fitting if each.is_named_as_steps and not are_pieces(each, placement.operation)]
    if not sure and fitting:
        left = "were not pruned, and are" if placement.keep is not None else "are"
        note(
            f"The files {some(fitting)} {left} not continued, since they may not be steps. "
            f"If they are, pass {argument('dst_format', f'{entry.name} prefix={fitting[0].prefix}')}."
        )
    return one_series(sure, None)


def _next_name(directory: Location, series: Series | None, step: Number, writer: BoundFormat) -> Location:
    """Go on with the directory's own names, or else start the format's usual ones."""
    if directory.is_file():
        raise Error("it is a file, and a step needs a run directory.")
    if series is None:
        usual, _, suffix = writer.entry.step_name.partition("{}")
        return directory / f"{writer.options.get('prefix', usual)}{step}{suffix}"
    target = directory / series.name(step)
    is_directory = series.format is writer.entry and series.steps[0].location.is_dir()
    return located(target.view, target.address._replace(has_slash=is_directory))


def _loses_suffix(ckpt: Checkpoint, placement: Placement) -> bool:
    """Whether the step is a directory, in a format that usually makes a file. Any other may be known by its suffix."""
    writer = placement.writer
    if not writer.holds.directory or writer.entry.step_name.endswith("{}") or not _is_directory_step(ckpt, placement):
        return False
    one_tensor = Checkpoint({"w": Tensor("float32", (1,), Data.of(bytes(4)))})
    without_options = dataclasses.replace(placement, writer=dataclasses.replace(writer, options={}))
    return _is_directory_step(one_tensor, without_options) is False


def _is_directory_step(ckpt: Checkpoint, placement: Placement) -> bool | None:
    """By a rehearsal of the write. None if that fails, which the real one will report."""
    writer, target, step = placement.writer, Location(placement.target), placement.step
    with collecting(), suppress(Error):
        rehearsal = Rehearsal(target)
        prepared = writer.prepare(ckpt, target, step)
        writer.write(lower(prepared, writer.holds, writer.name, writer.options), rehearsal.target, step)
        return any(name.startswith(f"{target.name}/") for name in rehearsal.created.names)
    return None


def _without_suffix(step: Location, entry: FormatEntry) -> Location:
    bare = step.parent / step.name.removesuffix(entry.step_name.partition("{}")[2])
    return located(bare.view, bare.address._replace(has_slash=True))


def _with_files(steps: list[Step], placement: Placement) -> list[Step]:
    """The members of a series that open as checkpoints. One that is a directory goes whole."""
    opened = [(step, own_files(step.location, placement)) for step in steps]
    return [
        step if step.location.is_dir() else dataclasses.replace(step, files=tuple(files))
        for step, files in opened
        if files
    ]


def _is_directory(target: Location, entry: FormatEntry, step: Number | None) -> bool:
    named_as_file = entry.has_suffix(target.name) or target.is_file()
    return target.wants_directory or (step is not None and not named_as_file)


def own_files(place: Location, placement: Placement, *, damaged: bool = False) -> list[Location]:
    """The files of the one checkpoint at exactly this place. Unless `damaged` ones count, none if it does not open."""
    writer, operation = placement.writer, placement.operation
    with collecting(), suppress(Error):
        place = placement.written_at(Location(place))
        if not place.exists():
            return []
        try:
            old = Source(place, None, operation).exactly()
            if old.format.entry.refines == writer.entry.name:  # the new file may still need the old one's side files
                old = Source(place, writer.entry.name, operation).exactly()
        except Damaged:
            found = sniffing.identify(place, operation) if damaged else None
            return (found and operation.bind(found[0]).files(place)) or []
        return old.files()
    return []
