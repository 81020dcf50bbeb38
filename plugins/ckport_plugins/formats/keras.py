"""Keras's files: HDF5, alone or as the member `model.weights.h5` of a `.keras` archive.

A path is a dataset's path in the file. h5py finds where each lies; one that is stored in one piece, as Keras stores
all, is then a range of the file.
"""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from ckport import Checkpoint, Damaged, Data, Error, Location, Metadata, Tensor, check_limit, dtypes, limit, note

from .zip import Archive, first_name

_MAGIC, _WEIGHTS = b"\x89HDF\r\n\x1a\n", "model.weights.h5"
_BLOCK = 1 << 22
#: What h5py raises for a file that it cannot make sense of.
_BROKEN = (OSError, KeyError, RuntimeError)


class Keras:
    """Keras weights, from .h5, .weights.h5, a .keras archive or its unpacked directory, by their paths in HDF5.

    The model's architecture is not read.

    Example: ckport convert model.keras weights.safetensors -t 'drop optimizer'
    """

    def sniff(self, source: Location) -> bool:
        if source.is_dir():
            return all((source / name).is_file() for name in (_WEIGHTS, "metadata.json"))
        if source.head.startswith(_MAGIC):
            return True
        first = first_name(source.head)
        is_likely = first in ("metadata.json", "config.json", _WEIGHTS) or first.startswith("assets/")
        return is_likely and _WEIGHTS in Archive(source.data()).members

    def read(self, source: Location) -> Checkpoint:
        import h5py

        data = (source / _WEIGHTS if source.is_dir() else source).data()
        if first_name(source.head):
            data = Archive(data).open(_WEIGHTS)
        try:
            with h5py.File(data.open(), "r") as file:
                version = _text(file.attrs.get("keras_version", ""))
                tree = _Walk(data).group(file, "")
        except _BROKEN as error:
            raise Damaged(f"its HDF5 structure is broken ({error})") from error
        return Checkpoint.from_tree(tree, metadata=Metadata(details={"keras_version": version} if version else {}))


class _Walk:
    """One pass over a file. It follows only links within the file, and visits nothing twice."""

    def __init__(self, data: Data) -> None:
        self._data, self._deepest = data, limit("depth")
        self._seen: dict[int, Any] = {}

    def group(self, group: Any, place: str) -> dict[str, Any]:
        import h5py

        if place.count("/") > self._deepest:
            check_limit("depth", place.count("/"), "levels of nesting")
        children: dict[str, Any] = {}
        for name in _in_order(group):
            path, link = f"{place}/{name}", group.get(name, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                raise Error(f"'{path}' is a link to another file, which ckport does not follow.")
            if isinstance(link, h5py.SoftLink):
                note(f"'{path}' was left out, because it is only a link to '{link.path}'.", loss=True)
                continue
            item = group[name]
            address = h5py.h5o.get_info(item.id).addr
            if address not in self._seen:
                self._seen[address] = {}  # what a link back up a cycle finds
                if isinstance(item, h5py.Group):
                    self._seen[address] = self.group(item, path)
                elif isinstance(item, h5py.Dataset):
                    self._seen[address] = self._dataset(item, path)
            if self._seen[address] != {}:  # Keras makes a group for each layer without weights too
                children[name] = self._seen[address]
        return children

    def _dataset(self, dataset: Any, path: str) -> Any:
        import h5py

        if dataset.external or dataset.is_virtual:
            raise Error(f"the data of '{path}' lies in another file, which ckport does not follow.")
        if dataset.shape is None:
            return None
        size, stored = dataset.size * dataset.dtype.itemsize, dataset.id.get_storage_size()
        if size > min(stored, self._data.size) * limit("inflation"):
            check_limit("broadcast", size - stored, "bytes in one dataset beyond those that are stored for it")
        if dataset.dtype.hasobject and h5py.check_string_dtype(dataset.dtype):
            check_limit("leaves", dataset.size, "strings")
            strings = dataset[()]
            return strings.tolist() if dataset.shape else strings
        if dataset.dtype.hasobject or dataset.dtype.names:
            raise Error(f"'{path}' holds records or objects, which are no tensor.")
        dtype, big_endian = dtypes.from_descr(dataset.dtype.str)
        if dtype.startswith("void") and (named := _text(dataset.attrs.get("dtype", ""))) in dtypes.EXTENDED:
            dtype = named
        elif dtype == "void16" and "weight_names" in _owner(dataset)[0].attrs:
            note("Weights of two opaque bytes were read as bfloat16, the one type that Keras stores so.")
            dtype = "bfloat16"
        offset = dataset.id.get_offset()
        if offset is not None and size and stored == size and _is_plain(dataset):
            return Tensor.from_range(self._data, offset, dtype, dataset.shape, big_endian=big_endian)
        return Tensor(dtype, dataset.shape, Data.stream(size, partial(_decoded, self._data, path)))


def _is_plain(dataset: Any) -> bool:
    """Whether the file holds the very bytes of the NumPy type. HDF5 allows numbers of other layouts."""
    import h5py

    return bool(dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True))


def _decoded(data: Data, path: str) -> Iterator[bytes]:
    """A dataset that is chunked, compressed or never written, through h5py, some rows at a time."""
    import h5py

    try:
        with h5py.File(data.open(), "r") as file:
            dataset = file[path]
            shape = dataset.shape or (1,)
            rows = max(_BLOCK // max(math.prod(shape[1:]) * dataset.dtype.itemsize, 1), 1)
            for start in range(0, shape[0], rows):
                block = dataset[start : start + rows] if dataset.shape else dataset[...]
                yield from Tensor.from_array(block).data.chunks()
    except _BROKEN as error:
        raise Damaged(f"HDF5 cannot decode '{path}' ({error})") from error


def _in_order(group: Any) -> list[str]:
    """A group's names in the model's order, which old files give in attributes. HDF5 itself lists 10 before 2."""
    listed = [_text(name).partition("/")[0] for name in group.attrs.get("layer_names", ())]
    layer, inside = _owner(group)
    weights = map(_text, layer.attrs.get("weight_names", ()))
    listed += [name.removeprefix(inside).partition("/")[0] for name in weights if name.startswith(inside)]
    names = sorted(group, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
    present = set(names)
    return [name for name in dict.fromkeys(listed + names) if name in present]


def _owner(item: Any) -> tuple[Any, str]:
    """The group of an old file that lists the weights in `item`, or else the root; and the path from there."""
    inside = ""
    while "weight_names" not in item.attrs and item.name != "/":
        item, inside = item.parent, f"{item.name.rpartition('/')[2]}/{inside}"
    return item, inside


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
