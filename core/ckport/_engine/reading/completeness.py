"""Whether a result is the whole of its source. These checks hold for every reader, a stranger's too."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from posixpath import basename, dirname

from ..._io.archives import ArchiveStore, outermost
from ..._io.in_memory import as_file
from ..._io.location import Location
from ..._ir.checkpoint import Checkpoint
from ..._ir.data import Data, Range, Slice
from ..._ir.errors import Error
from ..._ir.notes import argument, collecting, note
from ..._ir.paths import Path, quote_path
from ..._ir.text import some
from .. import names
from ..inputs import Opened
from ..operation import Operation
from . import nesting, runs, sniffing

UNFINISHED = "Its save did not finish, unlike an earlier step's."

_ONE_OF = re.compile(r"(?<!\d)\d{3,}-of-(?P<count>\d{3,})|world_size_(?P<ranks>\d+)_rank_\d")
_PADDING = 1 << 12  # a file may end in this many bytes that mean nothing
_SMALLEST_ARRAY = 128  # an .npy header alone is as long
_LARGE_VALUE = 1 << 10  # keys, hashes and seeds are shorter
_TEXT = bytes(range(32, 127)) + b"\t\n\r"


def missing_part(opened: Opened) -> str | None:
    """A sentence on what a checkpoint lacks, if its reader, its name or its neighbours show that it is a piece."""
    place = opened.location
    if (said := opened.checkpoint.metadata.partial) is not None:
        return said
    read = set(map(basename, place.view.files))
    if others := [name for name in names.other_pieces(place) if name not in read]:
        return f"The rest is in {some(others)}."
    if (archive := outermost(place)) is not place and (others := names.other_pieces(archive)):
        return f"The rest is in {some(others)}."
    # The rank may be in the directory's name, as in mp_rank_00/model.pt.
    entered = {basename(dirname(path)) for path in place.view.files}
    if others := [name for name in names.other_pieces(place.parent) if name not in entered]:
        return f"The rest is in the directories {some(others)}."
    if (match := _ONE_OF.search(place.name)) is not None:
        count = int(match["count"] or match["ranks"])
        if sum(_ONE_OF.search(name) is not None for name in read) < count:
            return f"Its name says that it is one of {count} files."
    return None


def is_unfinished(opened: Opened, operation: Operation) -> bool:
    """Whether a step that was named by itself is one that its run would pass over."""
    place, own = opened.location, names.parse_name(opened.location.name, operation.registry)
    if own is None:
        return False

    def earlier() -> Iterator[Location]:
        parsed = {name: names.parse_name(name, operation.registry) for name in place.parent.names()}
        alike = [
            (it.number, name)
            for name, it in parsed.items()
            if it and (it.prefix, it.suffix) == (own.prefix, own.suffix)
        ]
        yield from (
            Location(place.parent) / name for number, name in sorted(alike, reverse=True) if number < own.number
        )

    return not runs.is_finished(place, earlier(), opened.format.entry, operation)


def refuse_piece(source: Opened, others: list[Opened]) -> None:
    """`others` were opened by transforms. If they are pieces too, the user is joining them."""
    lack = source.checkpoint.metadata.partial
    if lack is not None and not any(each.checkpoint.metadata.partial for each in others):
        remedy = f"To convert this part alone, pass {argument('src_format', 'partial=true')}."
        raise Error(f"it is only a part of a checkpoint. {lack}", remedy=remedy).at(source.location, "convert")


def note_unread_ends(place: Location, ckpt: Checkpoint) -> None:
    """Report the end of each file of tensors that its reader neither read nor put in a tensor."""
    recipes = [tensor.data for tensor in ckpt.tensors.values()]
    # A member of an archive may have a checksum, and its ranges are then slices.
    plain = (Range, Slice) if isinstance(place.store, ArchiveStore) else (Range,)
    if any(type(each) not in plain for each in recipes) or ckpt.metadata.partial or place.address.layers:
        return  # any other kind of tensor may yet read what it has not asked for
    used = {each.file for each in recipes if type(each) is Range}
    for path, file in place.view.files.items():
        if (file in used or path == place.path) and (unread := file.unread) > _PADDING:
            note(f"The last {unread:,} bytes of {place.store.url(path)} were not read.", loss=True)


def check_bytes(
    result: Checkpoint,
    written: Checkpoint,
    format: str,
    formats_of: Callable[[dict[Path, bytes]], dict[Path, str]],
    operation: Operation,
) -> None:
    """Weights may hide in a bytes value. Unless it is `written` as it is, no other program will find them."""
    if bytes not in map(type, result.values()):
        return
    held = {leaf for leaf in written.values() if type(leaf) is bytes}
    values = {path: leaf for path, leaf in result.items() if type(leaf) is bytes and leaf not in held}
    size = sum(map(len, values.values()))
    if size < _SMALLEST_ARRAY:
        return
    nested = formats_of(values)
    advice = nesting.advice(nested) if nested else ""
    if not advice and result.metadata.details.get("arrays_as_bytes"):
        advice = f"The source holds arrays as bytes, and {argument('src_format', 'nested=true')} opens them."
    is_most = size > sum(tensor.nbytes for tensor in result.tensors.values()) + _size_of_text(result)
    if is_most and not result.tensors:
        raise Error(
            f"the result would have no tensors. The source is mostly {size:,} bytes at {_listed(values)}, which "
            f"{format} does not hold",
            remedy=advice or "Choose a format that holds bytes, or drop them with a transform.",
        )
    add_up = is_most and size >= _LARGE_VALUE

    def may_hold_weights(value: bytes) -> bool:
        is_large = add_up or len(value) >= _LARGE_VALUE
        return (is_large and not _is_text(value)) or _is_checkpoint(value, operation)

    if suspects := {path: value for path, value in values.items() if path in nested or may_hold_weights(value)}:
        size = sum(map(len, suspects.values()))
        note(
            f"The {size:,} bytes at {_listed(suspects)} may hold weights. They did not become tensors, "
            f"and {format}'s own loader does not give them back. {advice}".rstrip(),
            loss=True,
        )


def _listed(values: dict[Path, bytes]) -> str:
    return some(map(quote_path, sorted(values, key=lambda path: -len(values[path]))))


def _size_of_text(ckpt: Checkpoint) -> int:
    return sum(len(leaf) for leaf in ckpt.values() if type(leaf) is str)


def _is_text(value: bytes) -> bool:
    """Names, a graph or a vocabulary. Under two fifths of the bytes of weights are printable."""
    sample = value[: 1 << 16]
    return len(sample.translate(None, _TEXT)) < 0.4 * len(sample)


def _is_checkpoint(value: bytes, operation: Operation) -> bool:
    with collecting():
        return len(value) >= _SMALLEST_ARRAY and sniffing.is_checkpoint(as_file(Data.of(value)), operation)
