"""Pickled modules and TorchScript objects, which open as their `state_dict()`.

Any other tensor in them goes unused, which the pickle reader reports.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

from ckport import Damaged, Data, Kind, Node, Tensor, check_limit, note

from ..pickle import Record, attributes, entries, members, plain

ORDERED = Kind("dict", "collections.OrderedDict")
_TABLES = ("_parameters", "_buffers", "_modules")
_LARGEST_FLOAT32 = 3.4e38
#: Gives a module's own state and its submodules, by name.
Parts = Callable[[Record], tuple[dict[str, Any], dict[str, Any]]]


def build_module(record: Record) -> Any:
    """Any class may be a module. What tells is that its attributes include a module's three tables."""
    fields = attributes(record)
    return _state_dict(record, _eager_parts) if fields and all(name in fields for name in _TABLES) else NotImplemented


def _eager_parts(module: Record) -> tuple[dict[str, Any], dict[str, Any]]:
    fields = attributes(module) or {}
    if not all(name in fields for name in _TABLES):  # it pickles itself in a way of its own
        return {"state": module}, {}
    parameters, buffers, children = (entries(fields[name]) for name in _TABLES)
    passing = fields.get("_non_persistent_buffers_set")
    skipped = [plain(name) for name in members(passing)] if passing else []
    kept = {name: value for name, value in (parameters | buffers).items() if name not in skipped}
    return kept | _quantized_state(module, fields, children), children


def _quantized_state(module: Record, fields: dict[Any, Any], children: dict[Any, Any]) -> dict[str, Any]:
    """What torch's quantized layers keep in plain attributes, and add to their `state_dict()` by hand."""
    state = {name: _unpacked(value) for name, value in fields.items() if _is_packed(value)}
    if state and module.name.endswith("PackedParams"):
        return {"dtype": fields.get("dtype"), **state}
    if "_packed_params" in children or module.name.endswith(".QFunctional"):
        match fields.get("scale"), fields.get("zero_point"):
            case float(scale), int(zero_point) if abs(scale) <= _LARGEST_FLOAT32 and zero_point.bit_length() < 64:
                state["scale"] = Tensor("float32", (), Data.of(struct.pack("<f", scale)))
                state["zero_point"] = Tensor("int64", (), Data.of(struct.pack("<q", zero_point)))
            case scale, zero_point:
                state |= {"scale": scale, "zero_point": zero_point}
    return state


def _is_packed(value: Any) -> bool:
    return type(value) is Record and value.name == "torch.ScriptObject"


def _unpacked(packed: Record) -> Any:
    """Its state is a pair of the content and the name of its class in C++."""
    match packed.state:
        case ((_, [weight], *_), str(name)) if name.endswith(".EmbeddingPackedParamsBase"):
            return weight
        case (content, str(name)) if name.endswith(".LinearPackedParamsBase"):
            return content  # the weight and the bias
    return packed  # which is what `state_dict()` holds too


def script_state_dict(root: Record, code: Callable[[str], str]) -> Node:
    """`code` gives a module's source file, whose classes list their parameters and buffers."""

    def parts(module: Record) -> tuple[dict[str, Any], dict[str, Any]]:
        fields = attributes(module)
        if fields is None:
            return {"state": module.state}, {}
        children = {k: v for k, v in fields.items() if type(v) is Record and v.name.startswith("__torch__.")}
        file, _, name = module.name.rpartition(".")
        lists = rf"^class {re.escape(name)}\(Module\):\n\s+__parameters__ = \[(.*)\]\n\s+__buffers__ = \[(.*)\]"
        if declared := re.search(lists, code(file), re.MULTILINE):
            names = re.findall(r'"([^"]*)"', declared[1] + declared[2])
        else:  # before 1.6, buffers are not listed
            names = [key for key, value in fields.items() if _is_tensor(value)]
        return {key: fields.get(key) for key in names}, children

    return _state_dict(root, parts)


def _state_dict(root: Record, parts: Parts) -> Node:
    visits = 0

    def walk(module: Record, prefix: str, above: tuple[Record, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal visits
        own, children = parts(module)
        visits += 10 * (len(own) + 1)
        check_limit("depth", len(above), "levels of modules")
        check_limit("leaves", visits // 5, "leaves")
        yield from ((f"{prefix}{name}", value) for name, value in own.items() if value is not None)
        for name, child in children.items():
            if child is not None and type(child) is not Record:
                raise Damaged(f"the submodule {prefix}{name} is no object")
            if child is not None and child not in (*above, module):
                yield from walk(child, f"{prefix}{name}.", (*above, module))

    found = Node(ORDERED, walk(root, "", ()))
    note(f"The module {root.name} was opened as its state_dict().")
    return found


def _is_tensor(value: Any) -> bool:
    return type(value) is Record and "._rebuild_" in value.name
