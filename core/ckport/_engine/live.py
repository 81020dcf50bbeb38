"""Between checkpoints and live trees of arrays. Whatever belongs to a framework is left to its bridge."""

from __future__ import annotations

import io
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from .._contract.frameworks import Framework
from .._contract.registry import Registry
from .._io.location import Location
from .._io.scheduler import SMALL, Scheduler
from .._ir import dtypes
from .._ir.checkpoint import Checkpoint, naming_tensors
from .._ir.errors import Error
from .._ir.matching import suggest
from .._ir.paths import Path, quote_path
from .._ir.tensor import Tensor, allocate, blaming
from .progress import Progress, show_no_progress


@dataclass(frozen=True)
class Bridge:
    """A `Framework`, with the default for the method that a plugin may lack."""

    expand: Callable[[Any], Any]
    rebuild: Callable[[Any, Any], Any]
    from_numpy: Callable[[Any], Any]
    unfilled: Callable[[Checkpoint], Iterable[Path]]

    @classmethod
    def of(cls, plugin: Any) -> Bridge:
        names = [field.name for field in fields(cls)]
        return cls(*(getattr(plugin, name, partial(getattr(Framework, name), plugin)) for name in names))


class Bridges:
    """The bridges that one operation has needed so far."""

    def __init__(self, registry: Registry) -> None:
        self._table = registry.frameworks
        self._imported = [name for name, entry in self._table.items() if any(map(sys.modules.get, entry.modules))]
        self._made: dict[str, Bridge] = {}

    def __getitem__(self, name: str) -> Bridge:
        if name not in self._made:
            if not any(name in (key, entry.name) for key, entry in self._table.items()):
                raise Error(f"into={name!r} names no framework", remedy=suggest(str(name), ["numpy", *self._table]))
            self._table[name].require()
            self._made[name] = Bridge.of(self._table[name].load()())
        return self._made[name]

    def __iter__(self) -> Iterator[Bridge]:
        """Those whose framework has been imported, since no other can have made an object."""
        return map(self.__getitem__, self._imported)

    def expand(self, value: Any) -> tuple[Bridge | None, Any]:
        """The bridge that knows an object, and what stands for it."""
        for bridge in self if type(value).__module__ not in ("builtins", "collections", "numpy") else ():
            if (stand_in := bridge.expand(value)) is not NotImplemented:
                return bridge, stand_in
        return None, NotImplemented

    def flatten(self, tree: Any) -> Checkpoint:
        if isinstance(tree, Checkpoint):
            return tree
        return Checkpoint.from_tree(tree, expand=lambda value: self.expand(value)[1])


def is_place(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Location)


def is_tree(source: object) -> bool:
    """Whether a source is data. What is surely a mistake for a path is not: None, a file, or a list of paths."""
    if isinstance(source, list | tuple) and source and all(map(is_place, source)):
        return False
    return not (source is None or is_place(source) or isinstance(source, bytes | int | float | io.IOBase))


def flatten(tree: Any, registry: Registry) -> Checkpoint:
    return Bridges(registry).flatten(tree)


def arrays(ckpt: Checkpoint, tensors: Iterable[Tensor], memory: int, progress: Progress) -> dict[Tensor, Any]:
    """Tensors as NumPy arrays. A tie is read once."""
    import numpy as np

    def fill(tensor: Tensor, start: int, stop: int, raw: Any) -> None:
        with blaming(tensor):
            scheduler.data(tensor).fill(start, stop, raw[start:stop])
        advance(stop - start)

    found = dict.fromkeys(tensors)
    advance = progress("Loading", sum(tensor.nbytes for tensor in found))
    with naming_tensors(ckpt), Scheduler(found, memory) as scheduler:
        for tensor in found:
            if 0 < tensor.data.size < SMALL:
                found[tensor] = np.ndarray(tensor.shape, dtypes.to_numpy(tensor.dtype), scheduler.read(tensor)).copy()
                advance(tensor.nbytes)
                continue
            with blaming(tensor):
                _check_shape(tensor)
                found[tensor], raw = allocate(tensor)
            for start, stop in scheduler.ranges(tensor):
                scheduler.run([tensor], fill, tensor, start, stop, raw)
    return found


def _check_shape(tensor: Tensor) -> None:
    """The size of its file bounds the axes of any tensor but one without bytes."""
    if math.prod(filter(None, tensor.shape)) * max(dtypes.itemsize(tensor.dtype), 1) > sys.maxsize:
        raise Error(f"NumPy cannot make an array of {tensor}", remedy="Drop it with a transform.")


def check_dtypes(tensors: Iterable[tuple[Path, Tensor]], bridge: Bridge) -> None:
    """Have a bridge refuse a dtype now, and not after gigabytes have been read."""
    import numpy as np

    places: dict[str, list[Path]] = {}
    for path, tensor in tensors:
        places.setdefault(tensor.dtype, []).append(path)
    for dtype, paths in places.items():
        try:
            bridge.from_numpy(np.zeros(2, dtypes.to_numpy(dtype)))  # some dtypes come only in pairs
        except Error as error:
            more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            error.within(f"at {quote_path(paths[0])}{more}")
            raise


def materialise(ckpt: Checkpoint, bridge: Bridge | None, memory: int, progress: Progress = show_no_progress) -> Any:
    """Plain containers of a framework's arrays, or of NumPy's."""
    if bridge is not None:
        check_dtypes(ckpt.tensors.items(), bridge)
    found = arrays(ckpt, ckpt.tensors.values(), memory, progress)
    if bridge is not None:
        for tensor in found:  # one at a time, so that a framework that copies does not double the memory
            found[tensor] = bridge.from_numpy(found[tensor])
    return ckpt.to_tree(found.__getitem__)
