"""torch's very first format, in which torchvision's original weights were published: a tar archive of four members.

`storages` is a pickled count, that many storages, each as a pickled (key, device, class), an int64 count of elements
and the bytes, and then a pickled list of views of them. `tensors` is a pickled count, and for each tensor a pickled
(key, storage's key, class), then as int64 the number of axes, the shape, the strides and the offset. `pickle` is the
object, with those keys for persistent ids.
"""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ckport import Damaged, Data, Location, check_limit, dtypes

from ..pickle import Machine, Record, Unpickled, is_count, plain
from .storages import Storage

_MEMBERS = frozenset({"sys_info", "pickle", "tensors", "storages"})
_PAX_HEADER = b"././@PaxHeader"  # Python's tarfile puts one before each member, for its time


def may_be_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def is_torch_tar(source: Location) -> bool:
    first = source.head.partition(b"\0")[0]
    if not may_be_tar(source.head) or (first != _PAX_HEADER and first.decode("latin-1") not in _MEMBERS):
        return False
    names: list[str] = []
    try:
        for name, _, _ in islice(_listing(source.data()), 2):
            names.append(name)
    except Damaged:  # which `read` will say, if what came before is torch's
        pass
    return bool(names) and _MEMBERS.issuperset(names)


def load_tar(data: Data, file: Location | None) -> Unpickled:
    members = {}
    for name, start, size in islice(_listing(data), len(_MEMBERS) + 1):
        if name not in _MEMBERS or name in members:
            raise Damaged(f"its member {name!r} is none of the four that torch writes")
        members[name] = data.slice(start, start + size)
    if missing := sorted(_MEMBERS - members.keys() - {"sys_info"}):
        raise Damaged(f"it lacks the member '{missing[0]}'")
    storages = _storages(members["storages"])
    tensors = _tensors(members["tensors"], storages)
    saved: dict[int, Any] = {**storages, **tensors}

    def persistent(identifier: Any) -> Any:
        if type(identifier) is tuple and identifier:  # a module's class, with its file and its source
            return identifier[0]
        return _lookup(saved, identifier)

    found = Machine(members["pickle"], persistent, file=file).load()
    found.records += tensors.values()
    return found


def _listing(data: Data) -> Iterator[tuple[str, int, int]]:
    """Each member's name, offset and size."""
    import tarfile

    archive = None
    while True:
        try:
            member = (archive := archive or tarfile.TarFile(fileobj=data.open())).next()
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            raise Damaged(f"its tar archive is broken or cut short ({error})") from error
        if member is None:
            return
        yield member.name, member.offset_data, member.size


def _storages(data: Data) -> dict[int, Storage]:
    machine, storages = Machine(data), {}
    for key, _, kind in _headers(machine, "storage"):
        (count,) = _numbers(machine, 1)
        storage = storages[_key(key)] = Storage.named(kind, count)
        start = machine.file.tell()
        storage.data = data.slice(start, start + storage.nbytes)
        machine.file.seek(start + storage.nbytes)
    if type(views := machine.load().root) is not list:
        raise Damaged("it lacks the list of its storages' views")
    for view in views:
        match view:
            case (key, parent, offset, count) if is_count(offset) and is_count(count):
                whole = _lookup(storages, parent)
                start = offset * dtypes.itemsize(whole.dtype)
                storages[_key(key)] = Storage(whole.dtype, count, whole.data.slice(start))
            case _:
                raise Damaged("one of its storages' views is malformed")
    return storages


def _tensors(data: Data, storages: dict[int, Storage]) -> dict[int, Record]:
    """Each as the record that later versions of torch leave."""
    machine, tensors = Machine(data), {}
    for key, storage_key, _ in _headers(machine, "tensor"):
        axes = _numbers(machine, 1)[0] & 0xFFFFFFFF  # the upper half is whatever was in memory
        shape, strides, (offset,) = _numbers(machine, axes), _numbers(machine, axes), _numbers(machine, 1)
        storage = _lookup(storages, storage_key)
        if not axes and not storage.count:  # there were no scalars yet, and an empty tensor had no axes
            shape, strides = (0,), (1,)
        tensors[_key(key)] = Record("torch._utils._rebuild_tensor", (storage, offset, shape, strides))
    return tensors


def _headers(machine: Machine, what: str) -> Iterator[tuple[Any, ...]]:
    if not is_count(count := machine.load().root):
        raise Damaged(f"it does not say how many {what}s it has")
    check_limit("leaves", count, f"{what}s")
    for _ in range(count):
        if type(header := machine.load().root) is not tuple or len(header) != 3:
            raise Damaged(f"the header of one of its {what}s is malformed")
        yield header


def _numbers(machine: Machine, count: int) -> tuple[int, ...]:
    if count > 64 or len(content := machine.file.read(8 * count)) < 8 * count:
        raise Damaged("the sizes of one of its tensors are malformed or cut short")
    return struct.unpack(f"<{count}q", content)


def _key(key: Any) -> int:
    """An address in the memory of the process that saved it, as a number or as its text."""
    if type(key := plain(key)) is str and key.isascii() and key.isdigit() and len(key) < 20:
        return int(key)
    if not is_count(key):
        raise Damaged("the key of one of its tensors is malformed")
    return int(key)


def _lookup(table: dict[int, Any], key: Any) -> Any:
    if _key(key) not in table:
        raise Damaged("it refers to a tensor or a storage that it lacks")
    return table[_key(key)]
