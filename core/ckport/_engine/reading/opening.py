"""From a path and options to a lazy checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..._contract.bound import BoundFormat, parse_options, read_options
from ..._contract.entries import FormatEntry
from ..._contract.formats import Step
from ..._contract.specs import split_spec
from ..._io import archives
from ..._io.location import Location
from ..._ir.checkpoint import Checkpoint, naming_tensors
from ..._ir.errors import Damaged, Error, explaining
from ..._ir.notes import argument, collecting, note
from ..._ir.paths import Path
from ..._ir.tensor import blaming
from ..._ir.text import some
from ..._ir.tree import Leaf
from .. import names
from ..inputs import Choice, Opened, Run
from ..names import Series
from ..operation import Operation
from . import completeness, diagnosing, parsing, runs, series, sniffing
from .contents import Contents
from .nesting import Nesting, advice, grafted


class Source:
    """What the user named, before a step is chosen."""

    def __init__(
        self, place: Location, spec: str | None, operation: Operation, inherited: Mapping[str, Any] | None = None
    ) -> None:
        self.place, self._operation = place, operation
        name, words = split_spec(spec or "")
        entry = None if name is None else operation.registry.formats[name]
        own = parse_options(name or "a source's format", words, read_options(entry), {Location: operation.locate_file})
        self._options = {**(inherited or {}), **own}
        self._wanted = None if entry is None else self._bind(entry)
        self._opens_bytes = own.get("nested") is True  # not if inherited: the outermost source counts the depth

    def run(self) -> Run | None:
        with explaining("read", self.place):
            place = self.whole_of(self.place)
            if (contents := self._contents(place)) is None:
                return self.run_at(place)
            found = {each: run for each in contents.places if (run := self.run_at(each)) is not None}
            if found and len(contents.places) > 1:
                raise Error("it holds more than one run or checkpoint", remedy=f"Name a run in it: {some(found)}.")
            return next(iter(found.values()), None)

    def run_at(self, place: Location) -> Run | None:
        operation, prefix = self._operation, self._options.get("prefix")
        if not place.is_dir():
            return None
        if not self._is_whole(place):
            run = runs.find_run(place, self._wanted, prefix, operation)
            if run is not None and run.series is not None and prefix is None and are_pieces(run.series, operation):
                files = sorted(step.location.name for step in run.series.steps)
                raise Error(
                    f"it holds {some(files)}, which are shards of one checkpoint and not steps. ckport does not "
                    "join them",
                    remedy=f"To convert one shard, name it and pass {argument('src_format', 'partial=true')}.",
                )
            return run
        # A checkpoint's numbered parts are no steps, but it may hold earlier checkpoints of its own kind.
        found = sniffing.identify(place, operation)
        numbered = series.all_series(place, operation)
        chosen = series.one_series(
            [each for each in numbered if found and each.format is found[0] and each.prefix], prefix
        )
        return None if chosen is None else runs.run_of(chosen, operation)

    def open(self, choice: Choice = None) -> Opened:
        if isinstance(choice, str) and choice.lstrip("-")[:1].isdigit():
            with explaining("read", self.place):
                choice = names.parse_number(choice)
        with explaining("read", self.place), self._operation.storage.caching_stats():
            place = self.whole_of(self.place)
            if (contents := self._contents(place)) is not None:
                return contents.open(lambda inside: self._open_at(inside, choice))
            return self._open_at(place, choice)

    def _open_at(self, place: Location, choice: Choice) -> Opened:
        itself = choice is None and "prefix" not in self._options and self._is_whole(place)
        run = None if itself else self.run_at(place)
        if run is not None:
            return self._open_in(run, choice)
        wanted = self._wanted
        if wanted is None and not itself and (entry := sniffing.last_resort(place, self._operation)) is not None:
            wanted = self._bind(entry)
        opened = self._read(place, wanted)
        step = opened.checkpoint.metadata.step
        if step is None and (step := names.number_in(place.name, self._operation.registry)) is not None:
            opened.checkpoint = opened.checkpoint.with_metadata(step=step)
        if choice not in (None, "latest", "all", step):
            raise Error(
                f"it is one checkpoint, not a run with a step {choice}", remedy=f"Leave out {argument('step')}."
            )
        return self._completed(opened, is_unfinished=completeness.is_unfinished(opened, self._operation))

    def _contents(self, place: Location) -> Contents | None:
        """What is in an archive that no format claims."""
        operation = self._operation
        kind = archives.kind_of(place, operation.registry)
        if kind is None or self.is_known(place) or sniffing.identify(place, operation) is not None:
            return None
        contents = Contents(place, kind, self, operation)
        # The format that the user names may read a file that it would not have claimed.
        return contents if contents.places or self._wanted is None else None

    def is_known(self, place: Location) -> bool:
        """Whether the format that the user names claims it, or without one, any format."""
        entry = None if self._wanted is None else self._wanted.entry
        if entry is not None and entry.refines is None and sniffing.claims(entry, place, self._operation):
            return True
        found = sniffing.identify(place, self._operation)
        return found is not None and (entry is None or found[0].name in (entry.name, entry.refines))

    def in_bytes(self) -> Checkpoint | None:
        """The checkpoint in a file that is a bytes value; None if no format knows it."""
        if (contents := self._contents(self.place)) is not None:
            return contents.open(lambda inside: self._open_at(inside, None)).checkpoint if contents.places else None
        return self.exactly().checkpoint if self.is_known(self.place) else None

    def _completed(self, opened: Opened, *, is_unfinished: bool) -> Opened:
        """Open what it holds as bytes, if asked to, and mark it as a piece unless the user wants just that."""
        if self._opens_bytes:
            branches = _nesting(opened.checkpoint, self._options, self._operation).branches()
            opened.checkpoint = grafted(opened.checkpoint, branches)
        lack = completeness.UNFINISHED if is_unfinished else completeness.missing_part(opened)
        if lack is not None:
            is_wanted = self._options.get("partial", False)
            note(f"{opened.location} is only a part of a checkpoint. {lack}", loss=not is_wanted)
            opened.checkpoint = opened.checkpoint.with_metadata(partial=None if is_wanted else lack)
        return opened

    def whole_of(self, place: Location) -> Location:
        entries = self._operation.registry.formats.values() if self._wanted is None else [self._wanted.entry]
        return sniffing.whole_of(place, entries, self._operation)

    def exactly(self) -> Opened:
        """The checkpoint at this very place: neither a step in it, nor one that a file there is a part of."""
        return self._read(self.place, self._wanted)

    def open_step(self, run: Run, step: Step) -> Opened:
        wanted = self._wanted
        if not step.location.exists():
            raise Damaged("it is missing, though the run lists it.", remedy="").at(step.location, "read")
        if run.format is not None:
            wanted = self._bind(run.format)
        elif wanted is not None and not self._options.keys() - read_options(None).keys():
            # A library may have changed its files' format in the middle of a run.
            with explaining("read", step.location):
                found = sniffing.identify(step.location, self._operation)
            if found is not None and found[0].name not in (wanted.entry.name, wanted.entry.refines):
                wanted = None
        opened = self._read(step.location, wanted)
        if step.number is not None:
            opened.checkpoint = opened.checkpoint.with_metadata(step=step.number)
        return self._completed(dataclasses.replace(opened, run=run, step=step), is_unfinished=step in run.unfinished)

    def _open_in(self, run: Run, choice: Choice) -> Opened:
        by_number = choice is not None and not isinstance(choice, str)
        failures: list[Damaged] = []
        candidates, may_fall_back = run.candidates(choice), self._operation.fall_back and choice in (None, "latest")
        for step in candidates:
            try:
                opened = self.open_step(run, step)
                if may_fall_back and step is not candidates[-1]:
                    _find_data(opened)
            except Damaged as error:
                if not may_fall_back:
                    raise
                failures.append(error)
                continue
            if not by_number or opened.checkpoint.metadata.step == choice:
                for failure in failures:
                    note(f"Falling back to {step.location}, because ckport {failure}", loss=True)
                if choice is None:
                    self._note_guesses(run, step)
                return opened
        raise failures[0] if failures else run.lacks(choice)

    def _note_guesses(self, run: Run, chosen: Step) -> None:
        """Say what was assumed in taking `chosen` for the latest step."""
        for step in run.unfinished:
            if step.label == chosen.label and (step.number or 0) > (chosen.number or 0):
                asking = argument("step", step.number)
                note(f"{step.location} was skipped, since its save did not finish. {asking} opens it.")
        numbered = run.series
        if numbered is None or "prefix" in self._options:
            return
        if len(numbered.steps) > 1 and not numbered.is_named_as_steps:
            note(
                f"{chosen.location} was treated as the latest step of {numbered}, and the others were not read. "
                f"If they are steps, {argument('src_format', f'prefix={numbered.prefix}')} says so.",
                loss=numbered.may_be_pieces,
            )

    def _is_whole(self, place: Location) -> bool:
        if not place.is_dir():
            return True
        if self._wanted is None:
            return sniffing.identify(place, self._operation) is not None
        return self._wanted.entry.refines is None and sniffing.claims(self._wanted.entry, place, self._operation)

    def _bind(self, entry: FormatEntry) -> BoundFormat:
        return self._operation.bind(entry, self._options)

    def _read(self, place: Location, wanted: BoundFormat | None) -> Opened:
        with explaining("read", place):
            if not place.exists():
                raise diagnosing.unknown(place, self._operation)
            if wanted is None:
                return parsing.read_detected(place, self._options, self._operation)
            return parsing.read(place, wanted, self._operation)


def nested_formats(leaves: Mapping[Path, Leaf], operation: Operation) -> dict[Path, str]:
    """The format of each bytes value that `nested=true` would open."""
    return _nesting(leaves, {"nested": True}, operation).formats()


@contextmanager
def naming_nested(source: Checkpoint, operation: Operation) -> Iterator[None]:
    """What a transform or a template misses may lie in a checkpoint that the source holds as bytes."""
    try:
        yield
    except Error as error:
        if formats := nested_formats(source, operation):
            error.details = (*error.details, advice(formats))
        raise


def _nesting(leaves: Mapping[Path, Leaf], options: Mapping[str, Any], operation: Operation) -> Nesting:
    """A value may be in any format, which gets those of the source's options that it has too."""
    inherited = {name: value for name, value in options.items() if name != "prefix"}
    return Nesting(leaves, lambda file: Source(file, None, operation, inherited).in_bytes())


def are_pieces(numbered: Series, operation: Operation) -> bool:
    """Whether a series is one checkpoint: its names say so, or its members have no tensor's name in common."""
    if names.other_pieces(numbered.steps[0].location):
        return True
    if not numbered.may_be_pieces or numbered.steps[0].location.is_dir():
        return False
    paths = []
    for step in numbered.steps[:2]:
        try:
            with collecting():
                opened = Source(Location(step.location), None, operation).exactly()
        except Error:
            return False
        paths.append(opened.checkpoint.tensors.keys())
    return all(paths) and paths[0].isdisjoint(paths[1])


def _find_data(opened: Opened) -> None:
    """Look for the files that a reader left for later, while there is still an older step to fall back on."""
    with explaining("read", opened.location), naming_tensors(opened.checkpoint):
        for tensor in opened.checkpoint.tensors.values():
            with blaming(tensor):
                tensor.data.access()
