"""Between checkpoints and live trees of arrays. Whatever belongs to a framework is left to its bridge."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Protocol

from .. import dtypes
from .._errors import Error, suggest
from .._ir.checkpoint import Checkpoint, naming_tensors
from .._ir.data import Access, pieces
from .._ir.paths import Path, quote_path
from .._ir.tensor import Tensor
from .._plugins.registry import Registry
from .._storage.location import Location
from .._storage.output import SMALL
from .._workers import Workers


class Bridge(Protocol):
    """What `Registry.add_framework` is given. Each operation makes its own instance.

    A bridge may also have `unfilled(template)`, which yields the paths of a template's empty containers that its
    framework fills only in use, such as an optimizer's state. `like` accepts whatever a checkpoint has there.
    """

    def expand(self, value: Any) -> Any:
        """A lazy `Tensor`, a `Node` or any other stand-in for an object of the framework; else `NotImplemented`."""

    def rebuild(self, like: Any, content: Any) -> Any:
        """The inverse: an object such as `like`, from a NumPy array for a `Tensor` or from a dict for a `Node`."""

    def from_numpy(self, array: Any) -> Any:
        """The framework's array with the same bits, or else an `Error`. It may keep the memory of `array`."""


class Bridges:
    """The bridges that one operation has needed so far."""

    def __init__(self, registry: Registry) -> None:
        self._table = registry.frameworks
        self._imported = [name for name, entry in self._table.items() if any(map(sys.modules.get, entry.modules))]
        self._made: dict[str, Bridge] = {}

    def __getitem__(self, name: str) -> Bridge:
        if name not in self._made:
            if not any(name in (key, entry.name) for key, entry in self._table.items()):
                raise Error(f"into={name!r} names no framework. {suggest(str(name), ['numpy', *self._table])}")
            self._table[name].require()
            self._made[name] = self._table[name].load()()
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


def flatten(tree: Any, registry: Registry) -> Checkpoint:
    return Bridges(registry).flatten(tree)


def arrays(ckpt: Checkpoint, tensors: Iterable[Tensor]) -> dict[Tensor, Any]:
    """Tensors as NumPy arrays, read on all cores. A tie is read once."""
    import numpy as np

    found, to_numpy = dict[Tensor, Any](), cache(dtypes.to_numpy)
    with naming_tensors(ckpt), Workers() as workers:
        for tensor in dict.fromkeys(tensors):
            if 0 < tensor.data.size < SMALL:  # there may be very many, so each takes as few calls as it can
                try:
                    found[tensor] = np.ndarray(tensor.shape, to_numpy(tensor.dtype), tensor.data.read()).copy()
                except Error as error:
                    error._tensor = tensor
                    raise
            elif tensor.data._access() is Access.WHOLE:
                found[tensor] = tensor.numpy()
            else:
                found[tensor], fill = tensor._allocate()
                for start, stop in pieces(tensor.data, 0, tensor.nbytes):
                    workers.submit(fill, start, stop)
    return found


def check_dtypes(tensors: Iterable[tuple[Path, Tensor]], bridge: Bridge) -> None:
    """Have a bridge refuse a dtype now, and not after gigabytes have been read."""
    import numpy as np

    places: dict[str, list[Path]] = {}
    for path, tensor in tensors:
        places.setdefault(tensor.dtype, []).append(path)
    for dtype, paths in places.items():
        try:
            bridge.from_numpy(np.zeros(1, dtypes.to_numpy(dtype)))
        except Error as error:
            more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            raise Error(f"at {quote_path(paths[0])}{more}, {error}") from error


def materialise(ckpt: Checkpoint, bridge: Bridge | None) -> Any:
    """Plain containers of a framework's arrays, or of NumPy's."""
    if bridge is not None:
        check_dtypes(ckpt.tensors.items(), bridge)
    found = arrays(ckpt, ckpt.tensors.values())
    if bridge is not None:
        for tensor in found:  # one at a time, so that a framework that copies does not double the memory
            found[tensor] = bridge.from_numpy(found[tensor])
    return ckpt.to_tree(found.__getitem__)
