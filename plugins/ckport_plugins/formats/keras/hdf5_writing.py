"""Writing HDF5 as a stream.

h5py lays out the file in memory, with room for each tensor that it never touches. Its bytes then go out in order, with
the tensors in their places. So the destination need not seek, and no tensor passes through h5py.
"""

import io
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ckport import Error, Output, Tensor, dtypes

from ..common.string_arrays import Strings
from .hdf5 import Attributes, parent_groups

_PAGE = 1 << 10


def write_hdf5(datasets: Mapping[str, Tensor | Strings], groups: Mapping[str, Attributes], out: Output) -> None:
    """Names are paths, joined by `/`. The root group's is empty."""
    import h5py

    _check_names(datasets, groups)
    layout, tensors = _SparseFile(), dict[int, Tensor]()
    with h5py.File(layout, "w") as file:
        for name, attributes in groups.items():
            group = file.require_group(f"/{name}")
            for key, text in attributes.items():
                group.attrs[key] = _strings([each.encode() for each in text]) if isinstance(text, list) else text
        for name, value in datasets.items():
            if isinstance(value, Strings):
                file.create_dataset(name, data=_strings(value.values).reshape(value.shape), track_times=False)
                continue
            offset = _reserve(file, name, value)
            if value.nbytes:
                tensors[offset] = value
    for offset in sorted(tensors):
        layout.copy_to(out, offset)
        out.write_tensor(tensors[offset])
    layout.copy_to(out, layout.size)


def can_store(text: bytes) -> bool:
    return b"\0" not in text  # it would end the string


def _check_names(datasets: Mapping[str, object], groups: Mapping[str, object]) -> None:
    for name in datasets:
        if not {"", "."}.isdisjoint(name.split("/")) or "\0" in name or name.encode(errors="replace").decode() != name:
            raise Error(f"{name!r} cannot be a path in HDF5", remedy="Rename it with a transform.")
    parents = parent_groups([*datasets, *groups])
    for name in datasets:
        if name in parents or name in groups:
            raise Error(f"'{name}' would be both a dataset and a group", remedy="Rename it with a transform.")


def _strings(values: list[bytes]) -> Any:
    import h5py
    import numpy as np

    return np.array(values, h5py.string_dtype("ascii"))


def _reserve(file: Any, name: str, tensor: Tensor) -> int:
    """Make a dataset without writing its elements, and return their offset. `create_dataset` cannot, for a scalar."""
    import h5py
    import numpy as np

    is_named = tensor.dtype not in dtypes.STANDARD  # as Keras stores bfloat16: opaque, with an attribute
    element = np.dtype(f"V{dtypes.itemsize(tensor.dtype)}" if is_named else dtypes.to_descr(tensor.dtype))
    plan = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plan.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    plan.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    plan.set_obj_track_times(False)
    space, kind = h5py.h5s.create_simple(tensor.shape), h5py.h5t.py_create(element, logical=True)
    dataset = file[name] = h5py.Dataset(h5py.h5d.create(file.id, None, kind, space, dcpl=plan))
    if is_named:
        dataset.attrs["dtype"] = tensor.dtype
    return int(dataset.id.get_offset() or 0)


class _SparseFile(io.RawIOBase):
    """A file in memory that keeps only the pages which were written."""

    def __init__(self) -> None:
        self._pages: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))
        self._position = self.size = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, content: Any) -> int:
        rest = whole = memoryview(content).cast("B")
        while rest:
            page, start = divmod(self._position, _PAGE)
            part, rest = rest[: _PAGE - start], rest[_PAGE - start :]
            self._pages[page][start : start + len(part)] = part
            self._position += len(part)
        self.size = max(self.size, self._position)
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        view[:] = self._content(self._position, self._position + len(view))
        self._position += len(view)
        return len(view)

    def copy_to(self, out: Output, stop: int) -> None:
        """Append what lies between the end of `out` and `stop`."""
        out.write(self._content(out.tell(), stop))

    def _content(self, start: int, stop: int) -> bytes:
        first, skipped = divmod(start, _PAGE)
        pages = b"".join(self._pages.get(page, bytes(_PAGE)) for page in range(first, stop // _PAGE + 1))
        return pages[skipped : skipped + stop - start]
