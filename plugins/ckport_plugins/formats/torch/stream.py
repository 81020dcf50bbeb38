"""torch's first format, the default until 1.6.

Five pickles (a magic number, a version, facts of the system, the object, and the keys of its storages), then each
storage in the order of those keys, as an int64 count of elements and the bytes.
"""

import re
from typing import Any

from ckport import Damaged, Data, Error, dtypes

from ..pickle import Machine, Record, bytes_of, plain
from .tensors import Storage

MAGIC = re.compile(rb"\x80.(\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19|L119547037146038801333356L", re.DOTALL)


def load_stream(data: Data) -> Any:
    storages: dict[str, Storage] = {}
    windows: list[tuple[Storage, Storage, int]] = []

    def persistent(identifier: Any) -> Any:
        if plain(identifier[0]) == "module":  # ('module', class, file, source)
            return identifier[1]
        _, kind, key, _, count, window = identifier
        storage = storages.setdefault(_text(key), Storage.named(kind, count))
        if window is None:
            return storage
        windows.append((Storage(storage.dtype, int(window[2])), storage, int(window[1])))  # from before 1.0
        return windows[-1][0]

    machine = Machine(data, persistent)
    if not MAGIC.match(data.read(0, min(data.size, 32))):
        raise Damaged("it is not a torch file")
    _, version, _, root, keys = (machine.load() for _ in range(5))
    if version != 1001:
        raise Error("it is a torch stream of a version that ckport does not know.")
    at = machine.file.tell()
    for key in keys:
        storage = storages[_text(key)]
        if int.from_bytes(data.read(at, at + 8), "little") != storage.count:
            raise Damaged("a storage's size differs from what its tensors expect")
        storage.data = data.slice(at + 8, at + 8 + storage.nbytes)
        at += 8 + storage.nbytes
    for window, whole, offset in windows:
        window.data = whole.data and whole.data.slice(offset * dtypes.itemsize(whole.dtype))
    return root


def embedded(record: Record) -> Any:
    """Under a plain `pickle.dump`, each storage is a whole stream of its own, as bytes."""
    if record.made is None:
        record.made = load_stream(bytes_of(record.args[0]))
    return record.made


def _text(key: Any) -> str:
    if not isinstance(key := plain(key), str | int):
        raise TypeError("a storage's key must be text")
    return str(key)
