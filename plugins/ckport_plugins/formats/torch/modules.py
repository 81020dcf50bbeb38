"""Pickled modules and TorchScript objects, which open as their `state_dict()`."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ckport import Kind, Node, check_limit, note

from ..pickle import Record, attributes, entries, plain

ORDERED = Kind("dict", "collections.OrderedDict")
_TABLES = ("_parameters", "_buffers", "_modules")
#: Gives a module's own state by name, its other attributes, and its submodules.
Parts = Callable[[Record], tuple[dict[str, Any], dict[str, Any], dict[str, Record]]]


def build_module(record: Record) -> Any:
    """Any class may be a module. What tells is that its attributes include a module's three tables."""
    fields = attributes(record)
    return _state_dict(record, _eager_parts) if fields and all(name in fields for name in _TABLES) else NotImplemented


def _eager_parts(module: Record) -> tuple[dict[str, Any], dict[str, Any], dict[str, Record]]:
    fields = attributes(module) or {}
    parameters, buffers, children = (entries(fields.get(name, {})) for name in _TABLES)
    passing = fields.get("_non_persistent_buffers_set")
    skipped = [plain(name) for name in [*(passing.args or [()])[0], *(passing.items or ())]] if passing else []
    kept = {name: value for name, value in (parameters | buffers).items() if name not in skipped}
    others = fields | {name: value for name, value in buffers.items() if name in skipped}
    if not all(name in fields for name in _TABLES):  # it pickles itself in a way of its own
        return {"state": module}, {}, {}
    return kept, others, children


def script_state_dict(root: Record, code: Callable[[str], str]) -> Node:
    """`code` gives a module's source file, whose classes list their parameters and buffers."""

    def parts(module: Record) -> tuple[dict[str, Any], dict[str, Any], dict[str, Record]]:
        fields = attributes(module)
        if fields is None:
            return {"state": module.state}, {}, {}
        children = {k: v for k, v in fields.items() if type(v) is Record and v.name.startswith("__torch__.")}
        file, _, name = module.name.rpartition(".")
        lists = rf"^class {re.escape(name)}\(Module\):\n\s+__parameters__ = \[(.*)\]\n\s+__buffers__ = \[(.*)\]"
        if declared := re.search(lists, code(file), re.MULTILINE):
            names = re.findall(r'"([^"]*)"', declared[1] + declared[2])
        else:  # before 1.6, buffers are not listed
            names = [key for key, value in fields.items() if _is_tensor(value)]
        return {key: fields.get(key) for key in names}, {k: v for k, v in fields.items() if k not in names}, children

    return _state_dict(root, parts)


def _state_dict(root: Record, parts: Parts) -> Node:
    omitted: list[str] = []
    visits = 0

    def walk(module: Record, prefix: str, above: tuple[Record, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal visits
        own, others, children = parts(module)
        visits += 10 * (len(own) + 1)
        check_limit("depth", len(above), "levels of modules")
        check_limit("leaves", visits // 5, "leaves")
        yield from ((f"{prefix}{name}", value) for name, value in own.items() if value is not None)
        omitted.extend(f"{prefix}{name}" for name, value in others.items() if _is_tensor(value))
        for name, child in children.items():
            if child is not None and child not in (*above, module):
                yield from walk(child, f"{prefix}{name}.", (*above, module))

    found = Node(ORDERED, walk(root, "", ()))
    note(f"The module {root.name} was opened as its state_dict().")
    if omitted:
        note(f"Tensors that are not in that state_dict() were left out: {', '.join(omitted[:5])}.", loss=True)
    return found


def _is_tensor(value: Any) -> bool:
    return type(value) is Record and "._rebuild_" in value.name
