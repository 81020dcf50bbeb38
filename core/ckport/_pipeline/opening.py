"""From a path and options to a lazy checkpoint."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._errors import Damaged, Error, explaining, some
from .._ir.checkpoint import Checkpoint, naming_tensors
from .._ir.tensor import blaming
from .._notes import collecting, note
from .._plugins.calling import Bound, parse_options, read_options
from .._plugins.contract import Step
from .._plugins.registry import FormatEntry
from .._plugins.specs import split_spec
from .._storage.location import Location
from .._storage.looking import one_look
from . import completeness, record, runs, series, sniffing
from .runs import Choice, Run
from .series import Series

if TYPE_CHECKING:
    from .context import Context


@dataclass
class Opened:
    checkpoint: Checkpoint
    format: Bound
    location: Location
    run: Run | None = None
    step: Step | None = None

    def files(self) -> list[Location]:
        """The checkpoint's own files: those that its format lists, or else those that reading it opened."""
        place = self.location
        if self.format.has("files"):
            return list(self.format.call("files", place))
        home = place if place.is_dir() else place.parent
        companions = {(home / name)._path for name in self.checkpoint.metadata.companions}
        inside = home._path.rstrip("/") + "/"
        # Beside a file, what does not share its stem is a neighbour, even if the reader looked at it.
        own = inside if place.is_dir() else inside + place.name.partition(".")[0]
        paths = [path for path in place._visit.files if path.startswith(own) and path not in companions]
        return [home / path.removeprefix(inside) for path in paths]


class Source:
    """What the user named, before a step is chosen."""

    def __init__(self, place: Location, spec: str | None, context: Context) -> None:
        self.place, self._context = place, context
        name, words = split_spec(spec or "")
        entry = None if name is None else context.registry.formats[name]
        self._options = parse_options(name or "a source's format", words, read_options(entry), context._file)
        self._wanted = None if entry is None else self._bind(entry)

    def run(self) -> Run | None:
        with explaining("read", self.place):
            return self._run_at(self._whole())

    def _run_at(self, place: Location) -> Run | None:
        context, prefix = self._context, self._options.get("prefix")
        if not place.is_dir():
            return None
        if not self._is_whole(place):
            run = runs.find_run(place, self._wanted, prefix, context)
            if run is not None and run.series is not None and prefix is None and are_pieces(run.series, context):
                names = sorted(step.location.name for step in run.series.steps)
                raise Error(
                    f"it holds {some(names)}, which are the pieces of one checkpoint and not steps. ckport does not "
                    "join them. To convert one piece, name it and pass --from partial=true."
                )
            return run
        # A checkpoint's numbered parts are no steps, but it may hold earlier checkpoints of its own kind.
        found = sniffing.identify(place, context)
        numbered = series.all_series(place, context)
        chosen = series.one_series(
            [each for each in numbered if found and each.format is found[0] and each.prefix], prefix
        )
        return None if chosen is None else Run.of_series(chosen, context)

    def open(self, choice: Choice = None, *, fall_back: bool = True) -> Opened:
        if isinstance(choice, str) and choice.lstrip("-")[:1].isdigit():
            with explaining("read", self.place):
                choice = series.parse_number(choice)
        with explaining("read", self.place), one_look():
            place = self._whole()
            itself = choice is None and "prefix" not in self._options and self._is_whole(place)
            run = None if itself else self._run_at(place)
            if run is not None:
                return self._open_in(run, choice, fall_back)
            opened = self._read(place, self._wanted)
            step = opened.checkpoint.metadata.step
            if step is None and (step := series.number_in(place.name)) is not None:
                opened.checkpoint = opened.checkpoint.with_metadata(step=step)
            if choice not in (None, "latest", "all", step):
                raise Error(f"it is one checkpoint, not a run with a step {choice}. Leave out --step.")
            return self._judged(opened, is_unfinished=completeness.is_unfinished(opened, self._context))

    def _judged(self, opened: Opened, *, is_unfinished: bool) -> Opened:
        """Say if it is only a piece. It stays marked as one unless the user has asked for just that."""
        lack = completeness.UNFINISHED if is_unfinished else completeness.missing_part(opened)
        if lack is not None:
            is_wanted = self._options.get("partial", False)
            note(f"{opened.location} is only a part of a checkpoint. {lack}", loss=not is_wanted)
            opened.checkpoint = opened.checkpoint.with_metadata(partial=None if is_wanted else lack)
        return opened

    def _whole(self) -> Location:
        entries = self._context.registry.formats.values() if self._wanted is None else [self._wanted.entry]
        return sniffing.whole_of(self.place, entries, self._context)

    def exactly(self) -> Opened:
        """The checkpoint at this very place: neither a step in it, nor one that a file there is a part of."""
        return self._read(self.place, self._wanted)

    def open_step(self, run: Run, step: Step) -> Opened:
        wanted = self._wanted
        if not step.location.exists():
            raise Damaged(f"cannot read {step.location}: it is missing, though the run lists it.")
        if run.format is not None:
            wanted = self._bind(run.format)
        elif wanted is not None and not self._options.keys() - {"prefix", "record", "partial"}:
            # A library may have changed its files' format in the middle of a run.
            with explaining("read", step.location):
                found = sniffing.identify(step.location, self._context)
            if found is not None and found[0].name not in (wanted.entry.name, wanted.entry.refines):
                wanted = None
        opened = self._read(step.location, wanted)
        if step.number is not None:
            opened.checkpoint = opened.checkpoint.with_metadata(step=step.number)
        return self._judged(dataclasses.replace(opened, run=run, step=step), is_unfinished=step in run.unfinished)

    def _open_in(self, run: Run, choice: Choice, fall_back: bool) -> Opened:
        by_number = choice is not None and not isinstance(choice, str)
        failures: list[Damaged] = []
        candidates, may_fall_back = run.candidates(choice), fall_back and choice in (None, "latest")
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
                note(f"{step.location} was passed over, since its save did not finish. --step {step.number} opens it.")
        names = run.series
        if names is not None and len(names.steps) > 1 and not names.is_named_as_steps and "prefix" not in self._options:
            note(
                f"{chosen.location} was taken for the latest step of {names}, and the others were not read. "
                f"If they are steps, --from prefix={names.prefix} says so.",
                loss=names.may_be_pieces,
            )

    def _is_whole(self, place: Location) -> bool:
        if not place.is_dir():
            return True
        if self._wanted is None:
            return sniffing.identify(place, self._context) is not None
        return self._wanted.entry.refines is None and sniffing.claims(self._wanted.entry, place, self._context)

    def _bind(self, entry: FormatEntry) -> Bound:
        return Bound(entry, {**self._options, "context": self._context})

    def _read(self, place: Location, wanted: Bound | None) -> Opened:
        context = self._context
        with explaining("read", place):
            if not place.exists():
                raise sniffing.unknown(place, context)
            if wanted is not None:
                return read(place, wanted, context)
            found = sniffing.identify(place, context)
            if found is None:
                raise sniffing.unknown(place, context)
            opened = _parse(found[1]._fresh(), self._bind(found[0]), None)
            while better := sniffing.refinement(opened.format.entry, opened.location, opened.checkpoint, context):
                opened = _parse(opened.location, self._bind(better), opened.checkpoint)
            return opened


def are_pieces(numbered: Series, context: Context) -> bool:
    """Whether a series is one checkpoint: its names say so, or its members have no tensor's name in common."""
    if series.other_pieces(numbered.steps[0].location):
        return True
    if not numbered.may_be_pieces or numbered.steps[0].location.is_dir():
        return False
    names = []
    for step in numbered.steps[:2]:
        try:
            with collecting():
                opened = Source(step.location._fresh(), None, context).exactly()
        except Error:
            return False
        opened.location._visit.close()
        names.append(opened.checkpoint.tensors.keys())
    return all(names) and names[0].isdisjoint(names[1])


def _find_data(opened: Opened) -> None:
    """Look for the files that a reader left for later, while there is still an older step to fall back on."""
    with explaining("read", opened.location), naming_tensors(opened.checkpoint):
        for tensor in opened.checkpoint.tensors.values():
            with blaming(tensor):
                tensor.data._access()


def read(place: Location, wanted: Bound, context: Context) -> Opened:
    """Read one checkpoint in a given format, on top of the formats that it refines."""
    entry = wanted.entry
    if entry.refines is not None:
        shared = {name: value for name, value in wanted.values.items() if name in ("context", "record")}
        base = read(place, Bound(context.registry.formats[entry.refines], shared), context)
        return _parse(base.location, wanted, base.checkpoint)
    while not sniffing.claims(entry, place, context) and place.decompressed is not place:
        place = place.decompressed
    if place.is_file() and not place.head:
        raise sniffing.unknown(place, context)
    try:
        return _parse(place._fresh(), wanted, None)
    except Damaged as error:
        if sniffing.claims(entry, place, context):
            raise
        if other := sniffing.identify(place, context):
            raise Error(f"it is {other[0]}, not {entry}. Leave out --from.") from error
        raise sniffing.unknown(place, context) from error


def as_stored(format: Bound) -> Bound:
    """A reader that neither applies the structure record nor drops it, for verification."""
    return Bound(format.entry, {**format.values, "record": None})


def _parse(place: Location, reader: Bound, base: Checkpoint | None) -> Opened:
    with explaining("read", place, plugin=str(reader)):
        reader.entry.require()
        try:
            ckpt = reader.call("read", place, base=base)
        except Exception as error:
            if stand_in := sniffing.stand_in_among(place):
                raise stand_in from error
            raise
        if not isinstance(ckpt, Checkpoint):
            raise Error(f"{reader} returned a {type(ckpt).__name__}, not a Checkpoint.")
        place._visit.opened_at = time.time()
        if base is None:
            completeness.note_unread_ends(place, ckpt)
        elif ckpt.metadata.partial is None:
            ckpt = ckpt.with_metadata(partial=base.metadata.partial)
        if ckpt.metadata.record is not None and (use := reader.values.get("record", True)) is not None:
            ckpt = record.restore(ckpt, str(place)) if use else ckpt.with_metadata(record=None)
        return Opened(ckpt.with_metadata(source=place, format=reader.entry.name), reader, place)
