"""HDF5 files as trees of their datasets.

h5py finds where each dataset lies; one that is stored in one piece, as Keras stores all, is then a range of the file.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any

from ckport import Damaged, Data, Error, Tensor, check_limit, dtypes, limit, note
from ckport.text import some

MAGIC = b"\x89HDF\r\n\x1a\n"
_BLOCK = 1 << 22


@dataclass(frozen=True)
class Hdf5:
    """What a file holds."""

    tree: dict[str, Any]  # without the groups that have no datasets
    top_names: list[str]  # of the root's members, empty groups too
    keras_version: str
    tail: Data  # what follows the end that the file gives for itself


def read_hdf5(data: Data) -> Hdf5:
    with _open(data) as file:
        walk = _Walk(data)
        tree = walk.group(file, "", ("", []))
        if walk.array_attributes:
            note(f"Arrays in HDF5 attributes were left out: {some(walk.array_attributes, 5)}.", loss=True)
        version = _text(_attribute(file, "keras_version", ""))
        return Hdf5(tree, _ask(list, file), version, data.slice(_end_of_file(data)))


def _ask(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """One call of h5py. It reads the file at each, and has no exception of its own for one that makes no sense."""
    try:
        return function(*args, **keywords)
    except (OSError, LookupError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise Damaged(f"its HDF5 structure is broken ({error})") from error


def _open(data: Data) -> Any:
    import h5py

    return _ask(h5py.File, data.open(), "r")


def _attribute(item: Any, name: str, default: Any) -> Any:
    return _ask(_ask(getattr, item, "attrs").get, name, default)


def _end_of_file(data: Data) -> int:
    """The superblock's third address. Where that and the width of an address lie depends on its version."""
    head = data.read(0, min(data.size, 128))
    if not head.startswith(MAGIC):  # a user block comes first, as in MATLAB's files
        return data.size
    width, first = {0: (head[13], 24), 1: (head[13], 28)}.get(head[8], (head[9], 12))
    return min(int.from_bytes(head[first + 2 * width : first + 3 * width], "little"), data.size)


#: In an old Keras file, the path of the layer's group that an item is in, and the weights that it lists.
_Layer = tuple[str, list[str]]


class _Walk:
    """One pass over a file. It follows only links within the file, and visits nothing twice."""

    def __init__(self, data: Data) -> None:
        self._data, self._deepest = data, limit("depth")
        self._seen: dict[int, Any] = {}
        self.array_attributes: list[str] = []

    def group(self, group: Any, place: str, layer: _Layer) -> dict[str, Any]:
        import h5py

        if place.count("/") > self._deepest:
            check_limit("depth", place.count("/"), "levels of nesting")
        self._look_at_attributes(group, place)
        if (weights := _names(group, "weight_names")) is not None:
            layer = place, weights
        children: dict[str, Any] = {}
        for name in _in_order(group, place, layer):
            path, link = f"{place}/{name}", _ask(group.get, name, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                raise Error(f"'{path}' is a link to another file, which ckport does not follow.")
            if isinstance(link, h5py.SoftLink):
                note(f"'{path}' was left out, because it is only a link to '{link.path}'.", loss=True)
                continue
            item = _ask(getitem, group, name)
            address = _ask(h5py.h5o.get_info, item.id).addr
            if address not in self._seen:
                self._seen[address] = {}  # what a link back up a cycle finds
                if isinstance(item, h5py.Group):
                    self._seen[address] = self.group(item, path, layer)
                elif isinstance(item, h5py.Dataset):
                    self._look_at_attributes(item, path)
                    self._seen[address] = self._dataset(item, path, is_listed=bool(layer[1]))
            if self._seen[address] != {}:  # Keras makes a group for each layer without weights too
                children[name] = self._seen[address]
        return children

    def _look_at_attributes(self, item: Any, place: str) -> None:
        attributes = _ask(getattr, item, "attrs")
        for name in _ask(list, attributes):
            described = _ask(attributes.get_id, name)
            shape, dtype = _ask(getattr, described, "shape"), _ask(getattr, described, "dtype")
            if math.prod(shape or ()) > 1 and dtype.kind in "biufc":
                self.array_attributes.append(f"'{place}/{_text(name)}'")

    def _dataset(self, dataset: Any, path: str, *, is_listed: bool) -> Any:
        import h5py

        if _ask(getattr, dataset, "external") or _ask(getattr, dataset, "is_virtual"):
            raise Error(f"the data of '{path}' lies in another file, which ckport does not follow.")
        shape, element = _ask(getattr, dataset, "shape"), _ask(getattr, dataset, "dtype")
        if shape is None:
            return None
        size, stored = math.prod(shape) * element.itemsize, _ask(dataset.id.get_storage_size)
        if size > min(stored, self._data.size) * limit("inflation"):
            check_limit("broadcast", size - stored, "bytes in one dataset beyond those that are stored for it")
        if element.hasobject and h5py.check_string_dtype(element):
            check_limit("leaves", math.prod(shape), "strings")
            strings = _ask(getitem, dataset, ())
            return strings.tolist() if shape else strings
        if element.hasobject or element.names:
            raise Error(f"'{path}' holds records or objects, which are no tensor.")
        dtype, big_endian = dtypes.from_descr(element.str)
        if dtype.startswith("void") and (named := _text(_attribute(dataset, "dtype", ""))) in dtypes.EXTENDED:
            dtype = named
        elif dtype == "void16" and is_listed:
            note("Weights of two opaque bytes were read as bfloat16, the one type that Keras stores so.")
            dtype = "bfloat16"
        offset = _ask(dataset.id.get_offset)
        # HDF5 allows numbers of other layouts than NumPy's.
        is_plain = _ask(dataset.id.get_type) == _ask(h5py.h5t.py_create, element, logical=True)
        if offset is not None and size and stored == size and is_plain:
            return Tensor.from_range(self._data, offset, dtype, shape, big_endian=big_endian)
        return Tensor(dtype, shape, Data.stream(size, partial(_decoded, self._data, path)))


def _decoded(data: Data, path: str) -> Iterator[bytes]:
    """A dataset that is chunked, compressed or never written, through h5py, some rows at a time."""
    with _open(data) as file:
        dataset = _ask(getitem, file, path)
        shape = dataset.shape or (1,)
        rows = max(_BLOCK // max(math.prod(shape[1:]) * dataset.dtype.itemsize, 1), 1)
        for start in range(0, shape[0], rows):
            block = _ask(getitem, dataset, slice(start, start + rows) if dataset.shape else ...)
            yield from Tensor.from_array(block).data.chunks()


def _in_order(group: Any, place: str, layer: _Layer) -> list[str]:
    """A group's names in the model's order, which old files give in attributes. HDF5 itself lists 10 before 2."""
    layer_path, weights = layer
    inside = f"{place}/".removeprefix(f"{layer_path}/")
    listed = [name.partition("/")[0] for name in _names(group, "layer_names") or ()]
    listed += [name.removeprefix(inside).partition("/")[0] for name in weights if name.startswith(inside)]
    present = set(_ask(list, group))
    if not all(isinstance(name, str) for name in present):
        raise Damaged(f"a name in '{place}/' is not UTF-8")
    names = sorted(present, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(9), name), name))
    return [name for name in dict.fromkeys(listed + names) if name in present]


def _names(group: Any, attribute: str) -> list[str] | None:
    """The texts in an attribute; None if it is no array."""
    found = _attribute(group, attribute, None)
    return list(map(_text, found)) if getattr(found, "shape", None) else None


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
