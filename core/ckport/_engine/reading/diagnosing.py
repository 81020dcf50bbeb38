"""Saying what a file or directory is when no format reads it."""

from __future__ import annotations

import re
from contextlib import suppress

from ..._io.location import Address, Location, located, preview
from ..._ir.errors import Bug, Damaged, Error
from ..._ir.text import some
from ..operation import Operation
from .sniffing import claims, is_checkpoint

_LOOKED_AT = 50  # entries of a directory that is no checkpoint
_LATEST = 8  # the file that failed is among the last to be opened
_FORMATS = "`ckport plugins` lists the formats."
#: How the files start that are fetched in place of the data, each with the cause and the remedy.
_STAND_INS = [
    (rb"version https://git-lfs", "it is a Git LFS pointer, not the data", "Fetch that with `git lfs pull`."),
    (
        rb"(\.\./)*(\.git)?/annex/objects/",
        "it is a git-annex pointer, not the data",
        "Fetch that with `git annex get`.",
    ),
    (
        rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)",
        "it is an HTML or XML page, such as a server's error or login page",
        "Download the checkpoint again.",
    ),
]


def unknown(place: Location, operation: Operation) -> Error:
    """Why no format takes `place`, as exactly as can be told."""
    if not place.exists():
        place.names()  # a store that may not be listed cannot tell, and says so
        return Error("there is no such file or directory.")
    bugs: list[Bug] = []
    for entry in operation.registry.formats.values():
        with suppress(Error):
            if entry.refines is None:
                claims(entry, place, operation, bugs)
    if bugs:  # the file may well be sound
        return bugs[0]
    return _unknown_directory(place, operation) if place.is_dir() else _unknown_file(place, operation)


def _unknown_directory(place: Location, operation: Operation) -> Error:
    names = place.names()
    inside = [name for name in names[:_LOOKED_AT] if is_checkpoint(place / name, operation)]
    if not inside and (known := _ask_plugins(place, operation)) is not None:
        return known
    unseen = f", or of the {len(names) - _LOOKED_AT:,} other entries" if len(names) > _LOOKED_AT else ""
    return Damaged(
        "the directory is not a checkpoint, and holds no finished steps such as checkpoint_10, 10/ or step-10.* "
        "and no run that a format knows",
        remedy=f"Name one of {some(inside)}{unseen}." if inside else f"It holds {some(names, 5) or 'nothing'}.",
    )


def _unknown_file(place: Location, operation: Operation) -> Error:
    start = preview(place)
    head = start.head
    if (known := _ask_plugins(start, operation) or _as_stand_in(head)) is not None:
        return known
    if not head:
        return Damaged("the file is empty")
    named = [e for e in operation.registry.formats.values() if e.has_suffix(place.name) and e.refines is None]
    if named:
        # Many programs use a suffix such as .bin for files of their own, so the name is no proof of damage.
        return Damaged(
            f"it is named like {named[0]} but starts with {head[:8]!r}, and no other format knows it",
            remedy=f"If it was saved in that format, copy or download it again. {_FORMATS}",
        )
    is_side_file = is_checkpoint(place.parent, operation)
    remedy = f"Name the checkpoint that contains it, {place.parent}." if is_side_file else _FORMATS
    return Damaged(f"no format knows a file that starts with {head[:8]!r}", remedy=remedy)


def _ask_plugins(place: Location, operation: Operation) -> Error | None:
    answers = (entry.load()(place) for entry in operation.registry.diagnoses.values())
    return next((answer for answer in answers if isinstance(answer, Error)), None)


def stand_in_among(place: Location) -> Error | None:
    """The error for a file opened from `place` that only stands for the data, which explains any damage."""
    for path in list(place.view.files)[-_LATEST:]:
        file = located(place.view, Address(path, place.store.url(path)))
        if (error := _as_stand_in(file.head)) is not None:
            return error if file == place else error.within(f"in {file}")
    return None


def _as_stand_in(head: bytes) -> Damaged | None:
    for pattern, cause, remedy in _STAND_INS:
        if re.match(pattern, head, re.DOTALL | re.IGNORECASE):
            return Damaged(cause, remedy=remedy)
    return None
