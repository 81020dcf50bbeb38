"""Loading a checkpoint into the very classes of a live template."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error
from .._ir.paths import Part, Path, quote_path
from .._ir.tensor import Tensor
from .._ir.tree import VALUES, Node, expand_python
from . import like, live
from .operation import Operation
from .progress import Progress


def load(ckpt: Checkpoint, reference: Any, into: str | None, operation: Operation, progress: Progress) -> Any:
    """The tree that `ckport.load` returns."""
    bridges = live.Bridges(operation.registry)
    target = None if into is None or into == "numpy" else bridges[into]
    if operation.like is None or live.is_place(reference) or isinstance(reference, Checkpoint):
        return live.materialise(ckpt, target, operation.memory, progress)
    rebuilder = _Rebuilder(ckpt, operation.like, operation, bridges, target, progress, keep_kinds=into is None)
    return rebuilder.build(reference, ())


class _Rebuilder:
    def __init__(
        self,
        ckpt: Checkpoint,
        wanted: Checkpoint,
        operation: Operation,
        bridges: live.Bridges,
        target: live.Bridge | None,
        progress: Progress,
        keep_kinds: bool,
    ) -> None:
        self._wanted, self._bridges, self._target, self._keep_kinds = wanted, bridges, target, keep_kinds
        self._memory = operation.memory
        self._found = like.check(ckpt, wanted, operation.registry)
        self._unfilled = like.unfilled(wanted, bridges)
        tensors = {path: leaf for path, leaf in self._found.items() if type(leaf) is Tensor}
        if target is not None:
            live.check_dtypes(tensors.items(), target)
        self._arrays = live.arrays(ckpt, tensors.values(), self._memory, progress)
        # What the template keeps apart must not share memory, even if the checkpoint ties it.
        self._users: dict[Tensor, set[object]] = {}
        for path, tensor in tensors.items():
            self._users.setdefault(tensor, set()).add(wanted[path])
        self._made: dict[tuple[Tensor, object], Any] = {}

    def build(self, value: Any, path: Path) -> Any:
        if type(value) in VALUES:
            return self._found.get(path, value)
        if path in self._unfilled and path in self._found:
            owner = self._unfilled[path] if self._keep_kinds else self._target
            return live.materialise(Checkpoint.from_tree(_with_int_keys(self._found[path])), owner, self._memory)
        bridge, stand_in = self._bridges.expand(value)
        if bridge is None:
            stand_in = value if type(value) in (Tensor, Node) else expand_python(value)
        if type(stand_in) is Tensor:
            return self._array(value, bridge, path)
        if path in self._wanted and path not in self._found and type(stand_in) is not Node:
            return value  # a function, say
        if type(stand_in) is not Node:
            assert bridge is not None
            return bridge.rebuild(value, self.build(stand_in, path))
        if stand_in and path in self._wanted:
            raise Error(f"the template has a cycle at {quote_path(path)}", remedy="Leave that part out of it.")
        children = {key: self.build(child, (*path, _part(key))) for key, child in stand_in.items()}
        return _container(value, children) if bridge is None else bridge.rebuild(value, children)

    def _array(self, value: Any, bridge: live.Bridge | None, path: Path) -> Any:
        key = tensor, user = self._found[path], self._wanted[path]
        if key not in self._made:
            self._users[tensor].remove(user)
            array = self._arrays[tensor].copy() if self._users[tensor] else self._arrays.pop(tensor)
            try:
                self._made[key] = self._convert(array, value, bridge)
            except Error as error:
                error.within(f"at {quote_path(path)}")
                raise
        return self._made[key]

    def _convert(self, array: Any, value: Any, bridge: live.Bridge | None) -> Any:
        import numpy as np

        if bridge is not None and (self._keep_kinds or bridge is self._target):
            return bridge.rebuild(value, array)
        if self._target is not None:
            return self._target.from_numpy(array)
        return array[()] if isinstance(value, np.generic) else array


def _part(key: Any) -> Part:
    return key if type(key) is int else str.__str__(key) if isinstance(key, str) else repr(key)


def _with_int_keys(node: Node) -> Node:
    """No template says what these keys were, and many formats make "0" of 0."""
    return Node(node.kind, {int(key) if str(key).isdecimal() else key: child for key, child in node.items()})


def _container(like: Any, children: dict[Any, Any]) -> Any:
    """A container of Python's, of the class of `like`."""
    if isinstance(like, tuple) and hasattr(like, "_make"):
        return like._make(children.values())
    if isinstance(like, list | tuple | set | frozenset):
        return type(like)(children.values())
    if isinstance(like, Mapping) and not isinstance(like, dict):
        return type(like)(children)  # type: ignore[call-arg]
    made = copy.copy(like)  # keeps what is no item, such as a state_dict's `_metadata`
    for key, child in children.items():
        if isinstance(made, dict):
            made[key] = child
        else:
            object.__setattr__(made, key, child)  # a dataclass, which may be frozen
    return made
