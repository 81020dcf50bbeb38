"""Finding the staging directories in a directory, at a cost that does not grow with its other files.

Every write looks for those that killed writes have left. A small directory is listed. In a large one on a disk, each
staging directory is also an empty file in an index, which is there only while one is.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from .._contract.stores import Store

_INDEX = f"{Store.HIDDEN}index-v1"
_LISTED = 200


def find_stages(store: Store, directory: str) -> list[str]:
    """The names of its staging directories. Call it under the directory's lock."""
    if not store.is_local:
        return [name for name in store.list(directory) if name.startswith(Store.HIDDEN)]
    names = {name for name in _first_names(directory) if name.startswith(Store.HIDDEN) and name != _INDEX}
    return sorted({*names, *_read_index(directory)})


@contextmanager
def indexed(store: Store, stage: str) -> Iterator[None]:
    """Keep a staging directory where `find_stages` finds it, for as long as it is there."""
    directory, _, name = stage.rpartition("/")
    if not store.is_local or len(_first_names(directory or "/")) < _LISTED:
        yield
        return
    # Without its entry a staging directory is only found later, which is no reason to fail.
    with suppress(OSError):
        store.create(f"{directory}/{_INDEX}/{name}").close()
    try:
        yield
    finally:
        if not os.path.lexists(stage):
            _unlist(directory, name)


def _read_index(directory: str) -> Iterator[str]:
    with suppress(OSError):
        for name in os.listdir(f"{directory}/{_INDEX}"):
            if name.startswith(Store.HIDDEN) and os.path.lexists(f"{directory}/{name}"):
                yield name
            else:
                _unlist(directory, name)


def _first_names(directory: str) -> list[str]:
    with os.scandir(directory) as entries:
        return [entry.name for entry in islice(entries, _LISTED)]


def _unlist(directory: str, name: str) -> None:
    with suppress(OSError):
        os.unlink(f"{directory}/{_INDEX}/{name}")
        os.rmdir(f"{directory}/{_INDEX}")
