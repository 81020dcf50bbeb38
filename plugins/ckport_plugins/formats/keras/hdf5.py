"""The datasets of an HDF5 file.

h5py finds where each dataset lies; one that is stored in one piece, as Keras stores all, is then a range of the file.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import getitem
from typing import Any

from ckport import Checkpoint, Damaged, Data, Error, Opaque, Tensor, check_limit, dtypes, limit, note
from ckport.text import some

MAGIC = b"\x89HDF\r\n\x1a\n"
_BLOCK = 1 << 22

#: Those of a group's attributes that are a text, or a list of strings.
Attributes = dict[str, str | list[str]]


@dataclass(frozen=True)
class Hdf5:
    """What a file holds. Names are paths, joined by `/`, and the root's is empty."""

    datasets: dict[str, Any]  # tensors, and strings or lists of them
    groups: dict[str, Attributes]  # empty ones too
    tail: Data  # what follows the end that the file gives for itself


def read_hdf5(data: Data) -> Hdf5:
    with _open(data) as file:
        walk = _Walk(data)
        tree = walk.group(file, "", ("", []))
        if walk.array_attributes:
            note(f"Arrays in HDF5 attributes were left out: {some(walk.array_attributes, 5)}.", loss=True)
        return Hdf5(_flattened(tree), walk.groups, data.slice(_end_of_file(data)))


def parent_groups(names: Iterable[str]) -> set[str]:
    """Every group that one of these paths lies in, but for the root."""
    return {name[:end] for name in names for end, letter in enumerate(name) if letter == "/"}


def _flattened(tree: dict[str, Any]) -> dict[str, Any]:
    """The IR does this within its limits, which matter where one group is linked from many places."""
    datasets = {}
    for path in Checkpoint.from_tree(tree) if tree else ():
        names = [part for part in path if isinstance(part, str)]  # the others are positions among strings
        datasets["/".join(names)] = reduce(getitem, names, tree)
    return datasets


def _checked(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """One call of h5py. It reads the file at each, and has no exception of its own for one that makes no sense."""
    try:
        return function(*args, **keywords)
    except (OSError, LookupError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise Damaged(f"its HDF5 structure is broken ({error})") from error


def _open(data: Data) -> Any:
    import h5py

    return _checked(h5py.File, data.open(), "r")


def _attribute(item: Any, name: str, default: Any) -> Any:
    return _checked(_checked(getattr, item, "attrs").get, name, default)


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
        self.groups: dict[str, Attributes] = {}

    def group(self, group: Any, place: str, layer: _Layer) -> dict[str, Any]:
        import h5py

        if place.count("/") > self._deepest:
            check_limit("depth", place.count("/"), "levels of nesting")
        attributes = self.groups[place[1:]] = _with_lists_joined(self._text_attributes(group, place))
        if isinstance(weights := attributes.get("weight_names"), list):
            layer = place, weights
        children: dict[str, Any] = {}
        for name in _in_order(group, place, attributes.get("layer_names", ()), layer):
            path, link = f"{place}/{name}", _checked(group.get, name, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                raise Error(f"'{path}' is a link to another file, which ckport does not follow.")
            if isinstance(link, h5py.SoftLink):
                note(f"'{path}' was left out, because it is only a link to '{link.path}'.", loss=True)
                continue
            item = _checked(getitem, group, name)
            address = _checked(h5py.h5o.get_info, item.id).addr
            if address not in self._seen:
                self._seen[address] = {}  # what a link back up a cycle finds
                if isinstance(item, h5py.Group):
                    self._seen[address] = self.group(item, path, layer)
                elif isinstance(item, h5py.Dataset):
                    self._text_attributes(item, path)
                    self._seen[address] = self._dataset(item, path, is_listed=bool(layer[1]))
            if self._seen[address] != {}:  # Keras makes a group for each layer without weights too
                children[name] = self._seen[address]
        return children

    def _text_attributes(self, item: Any, place: str) -> Attributes:
        """Arrays of numbers among the others are remembered as left out."""
        import h5py

        attributes = _checked(getattr, item, "attrs")
        texts: Attributes = {}
        for name in _checked(list, attributes):
            described = _checked(attributes.get_id, name)
            shape, dtype = _checked(getattr, described, "shape"), _checked(getattr, described, "dtype")
            if math.prod(shape or ()) > 1 and dtype.kind in "biufc":
                self.array_attributes.append(f"'{place}/{_text(name)}'")
            elif shape == (0,):  # h5py stores an empty list as floats
                texts[_text(name)] = []
            elif shape is not None and len(shape) <= 1 and h5py.check_string_dtype(dtype):
                found = _checked(getitem, attributes, name)
                texts[_text(name)] = list(map(_text, found)) if shape else _text(found)
        return texts

    def _dataset(self, dataset: Any, path: str, *, is_listed: bool) -> Any:
        import h5py

        if _checked(getattr, dataset, "external") or _checked(getattr, dataset, "is_virtual"):
            raise Error(f"the data of '{path}' is in another file, which ckport does not follow.")
        shape, element = _checked(getattr, dataset, "shape"), _checked(getattr, dataset, "dtype")
        if shape is None:
            return None
        size, stored = math.prod(shape) * element.itemsize, _checked(dataset.id.get_storage_size)
        if size > min(stored, self._data.size) * limit("inflation"):
            check_limit("broadcast", size - stored, "bytes in one dataset beyond those that are stored for it")
        if element.hasobject and h5py.check_string_dtype(element):
            check_limit("leaves", math.prod(shape), "strings")
            strings = _checked(getitem, dataset, ())
            return strings.tolist() if shape else strings
        if element.hasobject or element.names:
            return Opaque("an HDF5 dataset of records or objects")
        dtype, big_endian = dtypes.from_descr(element.str)
        if dtype.startswith("void") and (named := _text(_attribute(dataset, "dtype", ""))) in dtypes.EXTENDED:
            dtype = named
        elif dtype == "void16" and is_listed:
            note("Weights of two opaque bytes were read as bfloat16, the one type that Keras stores so.")
            dtype = "bfloat16"
        offset = _checked(dataset.id.get_offset)
        # HDF5 allows numbers of other layouts than NumPy's.
        is_plain = _checked(dataset.id.get_type) == _checked(h5py.h5t.py_create, element, logical=True)
        if offset is not None and size and stored == size and is_plain:
            return Tensor.from_range(self._data, offset, dtype, shape, big_endian=big_endian)
        return Tensor(dtype, shape, Data.stream(size, partial(_decoded, self._data, path)))


def _decoded(data: Data, path: str) -> Iterator[bytes]:
    """A dataset that is chunked, compressed or never written, through h5py, some rows at a time."""
    with _open(data) as file:
        dataset = _checked(getitem, file, path)
        shape = dataset.shape or (1,)
        rows = max(_BLOCK // max(math.prod(shape[1:]) * dataset.dtype.itemsize, 1), 1)
        for start in range(0, shape[0], rows):
            block = _checked(getitem, dataset, slice(start, start + rows) if dataset.shape else ...)
            yield from Tensor.from_array(block).data.chunks()


def _in_order(group: Any, place: str, layers: Iterable[str], layer: _Layer) -> list[str]:
    """A group's names in the model's order, which old files give in attributes. HDF5 itself lists 10 before 2."""
    layer_path, weights = layer
    inside = f"{place}/".removeprefix(f"{layer_path}/")
    listed = [name.partition("/")[0] for name in layers]
    listed += [name.removeprefix(inside).partition("/")[0] for name in weights if name.startswith(inside)]
    present = set(_checked(list, group))
    if not all(isinstance(name, str) for name in present):
        raise Damaged(f"a name in '{place}/' is not UTF-8")
    names = sorted(present, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(9), name), name))
    return [name for name in dict.fromkeys(listed + names) if name in present]


def _with_lists_joined(attributes: Attributes) -> Attributes:
    """Keras cuts a list that is too long for one attribute into `weight_names0`, `weight_names1` and so on."""
    for key in ("layer_names", "weight_names"):
        parts: list[Iterable[str]] = []
        while f"{key}{len(parts)}" in attributes:
            parts.append(attributes.pop(f"{key}{len(parts)}"))
        if parts:
            attributes[key] = [name for part in parts for name in part]
    return attributes


def _text(value: object) -> str:
    """h5py gives text that is not UTF-8 with surrogates."""
    content = value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
    return content.decode(errors="replace")
