"""Telling a checkpoint's format from its content."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from ..._contract.bound import BoundFormat
from ..._contract.entries import FormatEntry, without_yielding
from ..._io.archives import entered
from ..._io.compression import MOST_LAYERS, method_of
from ..._io.location import Location, preview
from ..._ir.checkpoint import Checkpoint
from ..._ir.errors import Bug, Damaged, Error
from ..._ir.notes import argument, note
from ..operation import Operation

T = TypeVar("T")


def loadable(entries: Iterable[FormatEntry], operation: Operation) -> Iterator[BoundFormat]:
    """A format that does not load is passed over, so that the rest still work."""
    for entry in entries:
        try:
            _ = entry.checked
        except Exception as error:
            if entry.missing() is None:
                note(f"The format {error}" if isinstance(error, Error) else f"The format {entry} failed: {error!r}")
        else:
            yield operation.bind(entry)


def try_format(
    format: BoundFormat, place: Location, method: Callable[[Location], T], bugs: list[Bug] | None = None
) -> T | None:
    """A format's answer about something that may not be its own. A bug in it must not hide the others' answers."""
    try:
        return method(place)
    except Error:
        raise
    except Exception as error:
        note(f"While looking at {place}, {format} met {type(error).__name__}: {error}.")
        if bugs is not None:
            bugs.append(Bug(str(format), error))
        return None


def whole_of(place: Location, entries: Iterable[FormatEntry], operation: Operation) -> Location:
    """The checkpoint that a side file, a shard or a bare prefix belongs to; otherwise `place` itself.

    A path that runs through an archive leads into it.
    """
    place = entered(place, operation.registry)
    absent = not place.exists()
    if not absent and place.store.lists_all and place.is_dir():
        place.names()  # which answers for all the files that formats will look for in it
    entries = [e for e in entries if e.parts and (absent or e.has_part(place.name))]
    for candidate in loadable(entries, operation):
        if isinstance(found := try_format(candidate, place, candidate.locate), Location):
            return found
    return place


def claims(entry: FormatEntry, place: Location, operation: Operation, bugs: list[Bug] | None = None) -> bool:
    if entry.magic and not place.head.startswith(entry.magic):
        return False
    for candidate in loadable([entry], operation):
        if candidate.can_sniff:
            return bool(try_format(candidate, place, candidate.sniff, bugs))
    return bool(entry.magic) or entry.has_suffix(place.name)


def identify(place: Location, operation: Operation) -> tuple[FormatEntry, Location] | None:
    """The format that parses `place`, and `place` with any compression taken off that the format does not want."""
    view = place
    for _ in range(MOST_LAYERS):
        if claimants := _claimants(view, operation):
            return one_of(_of_the_whole(claimants, view, operation), place), view
        start = preview(view)
        if start is view or not (method_of(start.head) or _may_be_claimed(start, operation)):
            break
        view = view.decompressed
    return None


def _claimants(place: Location, operation: Operation) -> list[FormatEntry]:
    """A format that finds damage where another finds its own file is overruled."""
    entries = [each for each in operation.registry.formats.values() if each.refines is None and not each.last_resort]
    unlikely = [each for each in entries if _loses_a_tie(each, place.name)]
    likely = [each for each in entries if each not in unlikely]
    found: list[FormatEntry] = []
    damage = None
    for group in (likely, unlikely):
        for entry in group:
            try:
                found += [entry] if claims(entry, place, operation) else []
            except Damaged as error:
                damage = error
        if any(each.is_built_in and each.has_suffix(place.name) for each in found):
            break  # importing the unlikely ones would be most of a short command's time
    if damage is not None and not found:
        raise damage
    return without_yielding([each for each in entries if each in found])


def _loses_a_tie(entry: FormatEntry, name: str) -> bool:
    """Whether a built-in format has said what its files are called, and this name is none of them."""
    has_names = bool(entry.suffixes or entry.parts)
    return entry.is_built_in and has_names and not entry.has_suffix(name) and not entry.has_part(name.lower())


def _of_the_whole(claimants: list[FormatEntry], place: Location, operation: Operation) -> list[FormatEntry]:
    """A format that knows a file as one of a set goes before one that would read it alone."""
    if len(claimants) == 1:
        return claimants
    locating = [each.entry for each in loadable(claimants, operation) if try_format(each, place, each.locate)]
    return locating or claimants


def _may_be_claimed(start: Location, operation: Operation) -> bool:
    try:
        return bool(_claimants(start, operation))
    except Damaged:  # as the mere start of a file would be
        return True


def last_resort(place: Location, operation: Operation) -> FormatEntry | None:
    """The first format that takes what no other format does, and what is no run either."""
    entries = (entry for entry in operation.registry.formats.values() if entry.last_resort)
    found = next((entry for entry in entries if claims(entry, place, operation)), None)
    return found if found is not None and identify(place, operation) is None else None


def is_checkpoint(place: Location, operation: Operation) -> bool:
    try:
        return identify(place, operation) is not None
    except Error:
        return False


def refinement(base: FormatEntry, place: Location, tree: Checkpoint, operation: Operation) -> FormatEntry | None:
    """The format that recognises what `base` has parsed as its own."""
    entries = [entry for entry in operation.registry.formats.values() if entry.refines == base.name]
    candidates = [each for each in loadable(entries, operation) if each.can_sniff]
    claimants = [each.entry for each in candidates if try_format(each, place, partial(each.sniff, base=tree))]
    return one_of(without_yielding(claimants), place) if claimants else None


def one_of(claimants: list[FormatEntry], place: Location) -> FormatEntry:
    if len(claimants) > 1:
        claimants = [entry for entry in claimants if entry.has_suffix(place.name)] or claimants
    if len(claimants) > 1:
        raise Error(
            f"it could be {' or '.join(map(str, claimants))}", remedy=f"Choose one with {argument('src_format')}."
        )
    return claimants[0]
