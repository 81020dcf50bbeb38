"""Where a tree's arrays lie, by key: in plain files, in OCDBT, or in the OCDBT of each process that saved."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ckport import Damaged, Data, Location

from . import fallback, ocdbt

PROCESS = re.compile(r"ocdbt\.process_\w+")


@dataclass(frozen=True)
class Store:
    directory: Location
    get: Callable[[str], Data | None]
    #: Whether a checksummed index proves that a key which is absent was never written.
    is_complete: bool = False
    has_plain_files: bool = False

    def name(self, key: str) -> str:
        return f"{self.directory}/{key}"


def open_store(directory: Location) -> Store:
    if (directory / ocdbt.MANIFEST).is_file():
        return Store(directory, _lookup([directory]), is_complete=True)
    # The root's manifest is written last, and only merges those of the processes.
    if processes := [directory / name for name in directory.names() if PROCESS.fullmatch(name)]:
        return Store(directory, _lookup(processes))

    def file(key: str) -> Data | None:
        try:
            return (directory / key).data()
        except Damaged:
            return None

    return Store(directory, file, has_plain_files=True)


def _lookup(databases: list[Location]) -> Callable[[str], Data | None]:
    try:
        index = ocdbt.read_index(databases[0])
        for other in databases[1:]:
            index.update(ocdbt.read_index(other))
    except ocdbt.UnknownVersion:
        return fallback.ocdbt_lookup(databases)

    def get(key: str) -> Data | None:
        value = index.get(key.encode())
        return None if value is None else ocdbt.value_data(value)

    return get
