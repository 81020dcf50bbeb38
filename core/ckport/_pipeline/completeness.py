"""Whether a result is the whole of its source. These checks hold for every reader, a stranger's too."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from .._errors import Error, some
from .._ir.checkpoint import Checkpoint
from .._ir.data import Data, Range
from .._ir.paths import Path, quote_path
from .._notes import collecting, note
from .._storage.location import Location
from . import runs, series, sniffing

if TYPE_CHECKING:
    from .context import Context
    from .opening import Opened

UNFINISHED = "Its save did not finish, as an earlier step's did."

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
    read = {path.rpartition("/")[2] for path in place._visit.files}
    if others := [name for name in series.other_pieces(place) if name not in read]:
        return f"The rest is in {some(others)}."
    if others := series.other_pieces(place.parent):  # as in mp_rank_00/model.pt
        return f"The rest is in the directories {some(others)}."
    if (match := _ONE_OF.search(place.name)) is not None:
        count = int(match["count"] or match["ranks"])
        if sum(_ONE_OF.search(name) is not None for name in read) < count:
            return f"Its name says that it is one of {count} files."
    return None


def is_unfinished(opened: Opened, context: Context) -> bool:
    """Whether a step that was named by itself is one that its run would pass over."""
    place, own = opened.location, series.parse_name(opened.location.name)
    judge = None if own is None else runs.completion_judge(opened.format.entry, context)
    if own is None or judge is None:
        return False
    earlier = []
    for name in place.parent.names():
        other = series.parse_name(name)
        if other is not None and (other.prefix, other.suffix) == (own.prefix, own.suffix) and other.number < own.number:
            earlier.append((other.number, name))
    return not judge.call("is_finished", place, (place.parent._fresh() / name for _, name in sorted(earlier)[::-1]))


def refuse_piece(source: Opened, others: list[Opened]) -> None:
    """`others` were opened by transforms. If they are pieces too, the user is joining them."""
    lack = source.checkpoint.metadata.partial
    if lack is not None and not any(each.checkpoint.metadata.partial for each in others):
        raise Error(
            f"cannot convert {source.location}: it is only a part of a checkpoint. {lack} "
            "To convert this part alone, pass --from partial=true."
        )


def note_unread_ends(place: Location, ckpt: Checkpoint) -> None:
    """Report the end of each file of tensors that its reader neither read nor put in a tensor."""
    ranges = [tensor.data for tensor in ckpt.tensors.values() if type(tensor.data) is Range]
    if len(ranges) < len(ckpt.tensors) or ckpt.metadata.partial or place._content is not None:
        return  # any other kind of tensor may yet read what it has not asked for
    used = {each._file for each in ranges}
    for path, (stat, file) in place._visit.files.items():
        if (file in used or path == place._path) and (unread := stat.size - file.reach) > _PADDING:
            note(f"The last {unread:,} bytes of {place._store.url(path)} were not read.", loss=True)


def check_bytes(result: Checkpoint, written: Checkpoint, format: str, context: Context) -> None:
    """Weights may hide in a bytes value. Unless it is `written` as it is, no other program will find them."""
    values = {path: leaf for path, leaf in result.items() if type(leaf) is bytes}
    if values:
        held = {leaf for leaf in written.values() if type(leaf) is bytes}
        values = {path: value for path, value in values.items() if value not in held}
    size = sum(map(len, values.values()))
    if size < _SMALLEST_ARRAY:
        return
    is_most = size > sum(tensor.nbytes for tensor in result.tensors.values()) + _size_of_text(result)
    if is_most and not result.tensors:
        raise Error(
            f"the result would have no tensors. The source is mostly {size:,} bytes at {_listed(values)}, which ckport "
            f"does not look into and {format} does not hold. Choose a format that holds bytes, or drop them with -t."
        )
    add_up = is_most and size >= _LARGE_VALUE
    suspects = {
        path: value
        for path, value in values.items()
        if ((add_up or len(value) >= _LARGE_VALUE) and not _is_text(value)) or _is_checkpoint(value, context)
    }
    if suspects:
        size = sum(map(len, suspects.values()))
        note(
            f"The {size:,} bytes at {_listed(suspects)} may hold weights. They did not become tensors, "
            f"and {format}'s own loader does not give them back.",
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


def _is_checkpoint(value: bytes, context: Context) -> bool:
    with collecting():
        return len(value) >= _SMALLEST_ARRAY and sniffing.is_checkpoint(Location._of(Data.of(value)), context)
