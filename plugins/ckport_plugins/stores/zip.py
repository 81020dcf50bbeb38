"""The members of a zip archive."""

import stat
from collections.abc import Iterator
from functools import partial

from ckport import Damaged, Data, Member, note

from ..zip_reader import Archive

_LONGEST_LINK = 4096


def members(data: Data) -> Iterator[Member]:
    archive = Archive(data)
    for name, entry in archive.members.items():
        if entry.mode is None:  # some of Windows' own tools separate with backslashes
            path = name.replace("\\", "/")
        else:  # Unix tools store the bytes of a name, and macOS does not say that they are UTF-8
            path = name.encode(entry.encoding).decode(errors="surrogateescape")
        if path.endswith("/") and not entry.size:
            yield Member(path)
        elif stat.S_ISLNK(entry.mode or 0):
            if entry.size > _LONGEST_LINK:
                raise Damaged(f"its link '{name}' is longer than any path")
            yield Member(path, link=archive.open(name).read().decode(errors="surrogateescape"))
        else:
            yield Member(path, entry.size, partial(_content, archive, name))
    if archive.tail.size:
        note(f"{archive.tail.size:,} bytes after the end of the first zip archive were not read.", loss=True)


def _content(archive: Archive, name: str) -> Data:
    # An archive has checksums of its own. Under a second one, to read its index would be to read all of it.
    is_archive = archive.members[name].is_stored and archive.peek(name, 4) == b"PK\x03\x04"
    return archive.unchecked(name) if is_archive else archive.open(name)
