"""Where a tree's arrays lie, by key: in plain files, in OCDBT, or in the OCDBT of each process that saved."""

import re
from collections.abc import Callable, Iterable

from ckport import Damaged, Data, Location

from . import fallback, ocdbt

PROCESS = re.compile(r"ocdbt\.process_\w+")


class Store:
    """Plain files."""

    #: Whether a checksummed index proves that a key which is absent was never written.
    is_complete = False
    #: Whether every save gives its files the same names, so that one which is found later might belong to another.
    reuses_names = True

    def __init__(self, directory: Location) -> None:
        self.directory = directory

    def name(self, key: str) -> str:
        return f"{self.directory}/{key}"

    def get(self, key: str) -> Data | None:
        try:
            return (self.directory / key).data()
        except Damaged:
            return None

    def get_adjacent(self, keys: Iterable[str], size: int) -> Data | None:
        """Values of `size` bytes each as one range of a file, if they are one."""
        return None


class _Indexed(Store):
    """One OCDBT store, or those of several processes together."""

    def __init__(self, directory: Location, databases: list[Location]) -> None:
        super().__init__(directory)
        self.is_complete = databases == [directory]
        self.reuses_names = ocdbt.OWN_ID in (databases[0] / ocdbt.MANIFEST).head
        self._fallback: Callable[[str], Data | None] | None = None
        try:
            self._index = ocdbt.read_index(databases[0])
            for other in databases[1:]:
                self._index.update(ocdbt.read_index(other))
        except ocdbt.UnknownVersion:
            self._index, self._fallback = {}, fallback.ocdbt_lookup(databases)

    def get(self, key: str) -> Data | None:
        if self._fallback is not None:
            return self._fallback(key)
        value = self._index.get(key.encode())
        return None if value is None else ocdbt.value_data(value)

    def get_adjacent(self, keys: Iterable[str], size: int) -> Data | None:
        return ocdbt.adjacent_data([self._index.get(key.encode()) for key in keys], size)


def open_store(directory: Location, *, is_ocdbt: bool) -> Store:
    """`is_ocdbt` is what the tree says of itself, which older ones do not."""
    if (directory / ocdbt.MANIFEST).is_file():
        return _Indexed(directory, [directory])
    # The root's manifest is written last, and only merges those of the processes.
    names = directory.names()
    if processes := [directory / name for name in names if PROCESS.fullmatch(name)]:
        return _Indexed(directory, processes)
    if is_ocdbt and ocdbt.DATA in names:
        raise Damaged(f"the file {directory / ocdbt.MANIFEST} is missing")
    return Store(directory)
