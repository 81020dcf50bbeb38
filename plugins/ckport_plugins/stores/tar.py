"""The members of a tar archive. `tarfile` reads the headers, and each file stays a range of the archive."""

import io
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from ckport import Damaged, Data, Member, check_limit, note

T = TypeVar("T")

_BROKEN = "a header in its tar archive is broken"
_BLOCK = tarfile.BLOCKSIZE
_READ = 1 << 14  # on a server, one request then has the headers of many small members
_LOOKED_AT = 1 << 16  # bytes after the end, which are zeros unless another archive follows
_ZEROS = Data.of(bytes(1 << 19))


class _Headers(io.BufferedReader):
    """`tarfile` reads a long name or an extended header whole, whatever size it claims."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            raise Damaged(_BROKEN)
        check_limit("header", size, "bytes of header")
        return super().read(size)


def members(data: Data) -> Iterator[Member]:
    earlier: dict[str, Member] = {}
    for header in _headers(data):
        if header.islnk():
            if header.linkname not in earlier:
                raise Damaged(f"its member '{header.name}' is a hard link to '{header.linkname}', which it lacks")
            member = earlier[header.linkname]._replace(name=header.name)
        elif header.issym():
            member = Member(header.name, link=header.linkname)
        elif header.isdir():
            member = Member(header.name)
        elif header.isreg():
            member = Member(header.name, header.size, partial(_content, data, header.offset_data, *_runs(header)))
        else:  # a device, a pipe, or a label
            continue
        earlier[header.name] = member
        yield member


def _headers(data: Data) -> Iterator[tarfile.TarInfo]:
    file: Any = data.open()
    archive: Any = _parsed(partial(tarfile.TarFile, fileobj=_Headers(file.detach(), _READ), encoding="utf-8"))
    while (header := _parsed(archive.next)) is not None:
        if header.size < 0 or archive.offset < header.offset_data:  # `tarfile` would go round for ever
            raise Damaged(_BROKEN)
        if archive.offset > data.size:
            raise Damaged(f"it is a tar archive that is cut short, in its member '{header.name}'")
        archive.members.clear()
        yield header
    _check_end(data.slice(archive.offset))


def _parsed(parse: Callable[[], T]) -> T:
    try:
        return parse()
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise Damaged(f"{_BROKEN} ({error})") from error


def _check_end(rest: Data) -> None:
    """`tarfile` takes a cut or a broken header for the end, which is really marked by a block of zeros."""
    if rest.size < _BLOCK:
        raise Damaged("it is a tar archive that is cut short: its end marker is missing")
    start = rest.read(0, min(rest.size, _LOOKED_AT))
    if any(start[:_BLOCK]):
        raise Damaged(_BROKEN)
    if start.strip(b"\0"):
        note(f"{rest.size:,} bytes after the end of the first tar archive were not read.", loss=True)


def _runs(header: Any) -> tuple[int, list[tuple[int, int]]]:
    """A file's size, and the offset and length of each run that is stored. A sparse file has zeros between them."""
    return header.size, [(0, header.size)] if header.sparse is None else header.sparse


def _content(data: Data, offset: int, size: int, runs: list[tuple[int, int]]) -> Data:
    parts, end = [], 0
    for start, length in (run for run in runs if run[1]):
        if start < end or length < 0 or start + length > size:
            raise Damaged("the map of a sparse file in its tar archive is broken")
        parts += [*_hole(start - end), data.slice(offset, offset + length)]
        offset, end = offset + length, start + length
    return Data.join([*parts, *_hole(size - end)])


def _hole(size: int) -> list[Data]:
    count, rest = divmod(size, _ZEROS.size)
    return [_ZEROS] * count + [_ZEROS.slice(0, rest)]
