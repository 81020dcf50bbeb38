"""Telling a checkpoint's format from its content."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from .._errors import Bug, Damaged, Error, some
from .._ir.checkpoint import Checkpoint
from .._notes import note
from .._plugins.calling import Bound
from .._plugins.registry import FormatEntry
from .._storage.compression import method_of
from .._storage.location import Location

if TYPE_CHECKING:
    from .context import Context


def offering(method: str, context: Context, entries: list[FormatEntry] | None = None) -> Iterator[Bound]:
    """The formats that have a method. One that does not load is passed over, so that the rest still work."""
    for entry in context.registry.formats.values() if entries is None else entries:
        try:
            if hasattr(entry.plugin, method):
                yield Bound(entry, {"context": context})
        except Exception as error:
            if entry.missing() is None:
                note(f"The format {error}" if isinstance(error, Error) else f"The format {entry} failed: {error!r}")


def ask(candidate: Bound, method: str, place: Location, bugs: list[Bug] | None = None, **supplied: object) -> object:
    """A format's answer about something that may not be its own. A fault in it must not hide the others' answers."""
    try:
        return candidate.call(method, place, **supplied)
    except Error:
        raise
    except Exception as error:
        note(f"While looking at {place}, {candidate} met {type(error).__name__}: {error}.")
        if bugs is not None:
            bugs.append(Bug(str(candidate), error))
            bugs[-1].__cause__ = error
        return None


def whole_of(place: Location, entries: Iterable[FormatEntry], context: Context) -> Location:
    """The checkpoint that a side file, a shard or a bare prefix belongs to; otherwise `place` itself."""
    absent = not place.exists()
    entries = [e for e in entries if e.parts and (absent or any(fnmatchcase(place.name, glob) for glob in e.parts))]
    for candidate in offering("locate", context, entries):
        if isinstance(found := ask(candidate, "locate", place), Location):
            return found
    return place


def claims(entry: FormatEntry, place: Location, context: Context, bugs: list[Bug] | None = None) -> bool:
    if entry.magic and not place.head.startswith(entry.magic):
        return False
    for candidate in offering("sniff", context, [entry]):
        return bool(ask(candidate, "sniff", place, bugs))
    return bool(entry.magic) or _has_suffix(entry, place)


def identify(place: Location, context: Context) -> tuple[FormatEntry, Location] | None:
    """The format that parses `place`, and `place` with any compression taken off that the format does not want."""
    view = place
    for _ in range(3):  # a gzipped copy of a gzipped file is two layers
        if claimants := _claimants(view, context):
            return one_of(claimants, place), view
        start = view._glimpse
        if start is view or not (method_of(start.head) or _may_be_claimed(start, context)):
            break
        view = view.decompressed
    return None


def _claimants(place: Location, context: Context) -> list[FormatEntry]:
    """A format that finds damage where another finds its own file is overruled."""
    found, damage = [], None
    for entry in context.registry.formats.values():
        try:
            found += [entry] if entry.refines is None and claims(entry, place, context) else []
        except Damaged as error:
            damage = error
    if damage is not None and not found:
        raise damage
    return found


def _may_be_claimed(start: Location, context: Context) -> bool:
    try:
        return bool(_claimants(start, context))
    except Damaged:  # as the mere start of a file would be
        return True


def is_checkpoint(place: Location, context: Context) -> bool:
    try:
        return identify(place, context) is not None
    except Error:
        return False


def refinement(base: FormatEntry, place: Location, tree: Checkpoint, context: Context) -> FormatEntry | None:
    """The format that recognises what `base` has parsed as its own."""
    entries = [entry for entry in context.registry.formats.values() if entry.refines == base.name]
    claimants = [each.entry for each in offering("sniff", context, entries) if ask(each, "sniff", place, base=tree)]
    return one_of(claimants, place) if claimants else None


def one_of(claimants: list[FormatEntry], place: Location) -> FormatEntry:
    if len(claimants) > 1:
        claimants = [entry for entry in claimants if _has_suffix(entry, place)] or claimants
    if len(claimants) > 1:
        raise Error(f"it could be {' or '.join(map(str, claimants))}. Choose one with --from.")
    return claimants[0]


def _has_suffix(entry: FormatEntry, place: Location) -> bool:
    return place.name.lower().endswith(tuple(entry.suffixes))


def unknown(place: Location, context: Context) -> Error:
    """Why no format takes `place`, as exactly as can be told."""
    if not place.exists():
        return Error("there is no such file or directory.")
    bugs: list[Bug] = []
    for entry in context.registry.formats.values():
        with suppress(Error):
            if entry.refines is None:
                claims(entry, place, context, bugs)
    if bugs:  # the file may well be sound
        return bugs[0]
    if place.is_dir():
        names = place.names()
        inside = [name for name in names[:_LOOKED_AT] if is_checkpoint(place / name, context)]
        unseen = f", or of the {len(names) - _LOOKED_AT:,} other entries" if len(names) > _LOOKED_AT else ""
        return Damaged(
            "the directory is not a checkpoint, and holds no finished steps such as checkpoint_10, 10/ or step-10.* "
            "and no run that a format knows. "
            + (f"Name one of {some(inside)}{unseen}." if inside else f"It holds {some(names, 5) or 'nothing'}.")
        )
    head = place._glimpse.head
    if what := _recognise(head, _STAND_INS + _OTHERS):
        return Damaged(what)
    named = [e for e in context.registry.formats.values() if _has_suffix(e, place) and e.refines is None]
    if named:
        return Damaged(f"it is named like {named[0]} but starts with {head[:8]!r}, and no other format knows it")
    return Damaged(f"no format knows a file that starts with {head[:8]!r}. `ckport plugins` lists the formats.")


def stand_in_among(place: Location) -> Damaged | None:
    """The error for a file opened from `place` that only stands for the data, which explains any damage."""
    for path in list(place._visit.files)[-_LATEST:]:
        file = place._at(path, place._store.url(path))
        if what := _recognise(file.head, _STAND_INS):
            return Damaged(what if file == place else f"in {file}, {what}")
    return None


def _recognise(head: bytes, kinds: list[tuple[bytes, str]]) -> str | None:
    return next((what for pattern, what in kinds if re.match(pattern, head, re.DOTALL | re.IGNORECASE)), None)


_LOOKED_AT = 50  # entries of a directory that is no checkpoint
_LATEST = 8  # the file that failed is among the last to be opened
_STAND_INS = [
    (rb"version https://git-lfs", "it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`."),
    (rb"(\.\./)*(\.git)?/annex/objects/", "it is a git-annex pointer, not the data. Fetch that with `git annex get`."),
    (
        rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)",
        "it is an HTML or XML page, such as a server's error or login page. Download the checkpoint again.",
    ),
]
_OTHERS = [
    (rb"\Z", "the file is empty"),
    (rb".{257}ustar", "it is a tar archive. Unpack it, and name the checkpoint inside."),
    (rb"PK(\x03\x04|\x05\x06)", "it is a zip archive of other files. Unpack it, and name the checkpoint inside."),
]
