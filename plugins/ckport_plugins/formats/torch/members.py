"""The members of one of torch's zip archives, in the archive or in the directory that it was unzipped to."""

import re
from collections.abc import Callable
from typing import Any, Protocol

from ckport import Damaged, Data, Location, check_limit, note
from ckport.text import some

from ..common.json_file import decode_text
from ..pickle import Machine, Unpickled, is_count, plain
from .storages import Storage

#: What every kind of archive says about itself.
_FACTS = re.compile(r"version|\.format_version|\.storage_alignment|\.data/(version|serialization_id)")


class Files(Protocol):
    """A zip archive, or what stands for one."""

    def files(self) -> list[str]: ...

    def open(self, name: str) -> Data: ...


class Unzipped:
    def __init__(self, directory: Location) -> None:
        self._directory = directory

    def files(self) -> list[str]:
        return list(self._directory.walk())

    def open(self, name: str) -> Data:
        return (self._directory / name).data()


class Members:
    """By their names under the `root` directory. It remembers which were asked for."""

    def __init__(self, archive: Files, root: str, file: Location | None) -> None:
        self._archive, self._root, self.file = archive, root, file
        self._unread = dict.fromkeys(archive.files())
        self.names = dict.fromkeys(name.removeprefix(root) for name in self._unread if name.startswith(root))
        self._texts: dict[str, str] = {}
        self._storages: dict[str, Storage] = {}
        self.big_endian = self.text("byteorder") == "big"

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def open(self, name: str) -> Data:
        self._unread.pop(self._root + name, None)
        return self.peek(name)

    def peek(self, name: str) -> Data:
        """A member, which does not yet count as read."""
        return self._archive.open(self._root + name)

    def read(self, name: str) -> bytes:
        member = self.open(name)
        check_limit("header", member.size, f"bytes in {name}")
        return member.read()

    def text(self, name: str) -> str | None:
        if name not in self._texts and name in self:
            self._texts[name] = decode_text(self.read(name), f"its member '{name}'")
        return self._texts.get(name)

    def load(self, name: str, persistent: Callable[[Any], Any]) -> Unpickled:
        return Machine(Data.spool(self.open(name).chunks()), persistent, file=self.file).load()

    def storage(self, identifier: Any, member_for: Callable[[str], str]) -> Storage:
        """The storage that a persistent id refers to. `member_for` gives the member's name for its key."""
        match identifier:
            case (_, kind, key, _, count, *_) if type(key := plain(key)) is str or is_count(key):
                if (name := member_for(str(key))) not in self._storages:
                    storage = self._storages[name] = Storage.named(kind, count)
                    storage.data, storage.big_endian = self.open(name), self.big_endian
                return self._storages[name]
        raise Damaged("its pickle has a malformed reference to a storage")

    def note_unread(self, not_data: re.Pattern[str]) -> None:
        """Report the members that hold data of some kind, and that nothing has asked for."""
        unread = []
        for name in self._unread:
            own = name.removeprefix(self._root)
            is_data = not _FACTS.fullmatch(own) and not not_data.fullmatch(own)
            if is_data and self._archive.open(name).size:  # opening shows up a damaged name
                unread.append(name)
        if unread:
            names = some(unread, 5)
            note(f"Members of the archive that its pickle does not refer to were left out: {names}.", loss=True)
