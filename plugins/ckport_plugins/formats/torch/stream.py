"""torch's stream format, the default until 1.6.

Five pickles (a magic number, a version, facts of the system, the object, and the keys of its storages), then each
storage in the order of those keys, as an int64 count of elements and the bytes.
"""

import dataclasses
import re
from typing import Any

from ckport import Damaged, Data, Error, Location, dtypes

from ..pickle import Machine, Record, Unpickled, bytes_of, is_count, malformed, plain
from .storages import Storage

MAGIC = re.compile(rb"\x80.(\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19|L119547037146038801333356L", re.DOTALL)


def load_stream(data: Data, file: Location | None = None) -> Unpickled:
    """The first save in `data`."""
    storages: dict[str, Storage] = {}
    windows: list[tuple[Storage, Storage, int]] = []

    def persistent(identifier: Any) -> Any:
        match identifier:
            case (tag, module_class, _, _) if plain(tag) == "module":  # with its file and its source
                return module_class
            case (_, kind, key, _, count, None):
                return storages.setdefault(_text(key), Storage.named(kind, count))
            case (_, kind, key, _, count, (_, offset, length)) if is_count(offset) and is_count(length):
                whole = storages.setdefault(_text(key), Storage.named(kind, count))
                windows.append((Storage(whole.dtype, length), whole, offset))  # from before 1.0
                return windows[-1][0]
        raise Damaged("its pickle has a malformed reference to a storage")

    machine = Machine(data, persistent, file=file)
    if not MAGIC.match(data.read(0, min(data.size, 32))):
        raise Damaged("it is not a torch file")
    _, version, _, saved, keys = (machine.load() for _ in range(5))
    if version.root != 1001:
        raise Error("it is a torch stream of a version that ckport does not know.")
    if type(keys.root) is not list:
        raise Damaged("it lacks the list of its storages")
    at = keys.end
    for key in keys.root:
        if (storage := storages.get(_text(key))) is None:
            raise Damaged("it lists a storage that none of its tensors has")
        if int.from_bytes(data.read(at, at + 8), "little") != storage.count:
            raise Damaged("a storage's size differs from what its tensors expect")
        storage.data = data.slice(at + 8, at + 8 + storage.nbytes)
        at += 8 + storage.nbytes
    for window, whole, offset in windows:
        window.data = whole.data and whole.data.slice(offset * dtypes.itemsize(whole.dtype))
    return dataclasses.replace(saved, end=at, what="the first torch.save")


def embedded(record: Record) -> Storage:
    """Under a plain `pickle.dump`, each storage is a whole stream of its own, as bytes."""
    if record.made is None and record.args:
        saved = load_stream(bytes_of(record.args[0]))
        record.made = None if saved.tail.size else saved.root
    if not isinstance(record.made, Storage):
        raise malformed(record)
    return record.made


def _text(key: Any) -> str:
    if type(key := plain(key)) is not str and not is_count(key):
        raise Damaged("the key of one of its storages is not text")
    return str(key)
