"""Pickled modules and TorchScript objects, which open as their `state_dict()`.

Any other tensor in them goes unused, which the pickle reader reports.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ckport import Damaged, Kind, Node, check_limit, note

from ...tensors import scalar
from ..pickle import Record, attributes, entries, members, plain

ORDERED = Kind("dict", "collections.OrderedDict")
_TABLES = ("_parameters", "_buffers", "_modules")
_TRACED = "torch.fx.graph_module."
_SCRIPTED_PACKED = tuple(
    f"__torch__.torch.classes.quantized.{layer}PackedParamsBase" for layer in ("Linear", "Embedding")
)
_TRACED_LINEAR = re.compile(
    r"ops\.quantized\.linear(_relu|_leaky_relu|_tanh)?\(.{1,500}?, _packed_params\w*, "
    r"(?P<scale>\d+\.?\d*(e[-+]\d+)?), (?P<zero_point>-?\d{1,9})[,)]"
)
_LARGEST_FLOAT32 = 3.4e38
#: Gives a module's own state and its submodules, by name.
Parts = Callable[[Record], tuple[dict[str, Any], dict[str, Any]]]


def build_module(record: Record) -> Any:
    """Any class may be a module. What tells is that its attributes include a module's three tables."""
    is_module = _module_fields(record) is not None or _quantized_convolution(record) is not None
    return _state_dict(record, _eager_parts) if is_module else NotImplemented


def as_module(name: str, state: dict[str, Any]) -> Record:
    """The record of a module with this state dict, which may be another's submodule."""
    module = Record(name, ())
    module.state = {"_parameters": dict(state), "_buffers": {}, "_modules": {}}
    return module


def _module_fields(module: Record) -> dict[Any, Any] | None:
    """A module that fx has traced is a call, with its attributes for the first argument."""
    fields = module.args[0] if module.name.startswith(_TRACED) and module.args else attributes(module)
    return fields if type(fields) is dict and all(name in fields for name in _TABLES) else None


def _eager_parts(module: Record) -> tuple[dict[str, Any], dict[str, Any]]:
    if (fields := _module_fields(module)) is None:  # it pickles itself in a way of its own
        return _quantized_convolution(module) or {"state": module}, {}
    parameters, buffers, children = (entries(fields[name]) for name in _TABLES)
    passing = fields.get("_non_persistent_buffers_set")
    skipped = [plain(name) for name in members(passing)] if passing else []
    kept = {name: value for name, value in (parameters | buffers).items() if name not in skipped}
    return _present(kept | _quantized_state(module, fields, children)), children


def _present(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if value is not None}


def _quantized_state(module: Record, fields: dict[Any, Any], children: dict[Any, Any]) -> dict[str, Any]:
    """What torch's quantized layers keep in plain attributes, and add to their `state_dict()` by hand."""
    state = {name: value for name, value in fields.items() if _is_packed(value)}
    if state and module.name.endswith("PackedParams"):
        return {"dtype": fields.get("dtype"), **{name: _unpacked(value) for name, value in state.items()}}
    if "_packed_params" in children or module.name.endswith(".QFunctional"):
        state |= _output_scale(fields.get("scale"), fields.get("zero_point"))
    return state


def _quantized_convolution(module: Record) -> dict[str, Any] | None:
    """Its state is a tuple of its settings, and then of what its `state_dict()` has, a missing bias too."""
    match module.state:
        case (*_, Record(name="torch._utils._rebuild_qtensor") as weight, bias, float(scale), int(zero_point), bool()):
            return {"weight": weight, "bias": bias, **_output_scale(scale, zero_point)}
    return None


def _output_scale(scale: Any, zero_point: Any) -> dict[str, Any]:
    match scale, zero_point:
        case float(), int() if abs(scale) <= _LARGEST_FLOAT32 and zero_point.bit_length() < 64:
            scale, zero_point = scalar(scale, "float32"), scalar(zero_point, "int64")
    return {"scale": scale, "zero_point": zero_point}


def _is_packed(value: Any) -> bool:
    return type(value) is Record and (value.name == "torch.ScriptObject" or value.name.startswith(_SCRIPTED_PACKED))


def _unpacked(packed: Record) -> Any:
    """In a script it has the name of its class in C++. Otherwise its state is a pair of the content and that name."""
    match packed.state if packed.name == "torch.ScriptObject" else (packed.state, packed.name):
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
            return _quantized_convolution(module) or _present({"state": module.state}), {}
        children = {key: value for key, value in fields.items() if _is_scripted(value) and not _is_packed(value)}
        file, _, name = module.name.rpartition(".")
        lists = rf"^class {re.escape(name)}\(Module\):\n\s+__parameters__ = \[(.*)\]\n\s+__buffers__ = \[(.*)\]"
        if declared := re.search(lists, code(file), re.MULTILINE):
            names = re.findall(r'"([^"]*)"', declared[1] + declared[2])
        else:  # before 1.6, buffers are not listed
            names = [key for key, value in fields.items() if _is_tensor(value)]
        if "scale" not in fields and "_packed_params" in children:
            fields = fields | _traced_output_scale(code(file), name)
        elif "scale" not in fields and name == "QFunctional":
            note("A trace has the scales of quantized sums and products only in its code, which was not read.")
        own = {key: fields.get(key) for key in names} | _quantized_state(module, fields, children)
        return _present(own), children

    return _state_dict(root, parts)


def _traced_output_scale(code: str, name: str) -> dict[str, Any]:
    """Tracing gives each linear layer a class of its own, whose code has these two as literals."""
    body = code.partition(f"class {name}(Module):\n")[2].partition("\nclass ")[0]
    call = _TRACED_LINEAR.search(body)
    return {"scale": float(call["scale"]), "zero_point": int(call["zero_point"])} if call else {}


def _state_dict(root: Record, parts: Parts) -> Node:
    visits = 0

    def walk(module: Record, prefix: str, above: tuple[Record, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal visits
        own, children = parts(module)
        visits += 10 * (len(own) + 1)
        check_limit("depth", len(above), "levels of modules")
        check_limit("leaves", visits // 5, "leaves")
        yield from ((f"{prefix}{name}", value) for name, value in own.items())
        for name, child in children.items():
            if child is not None and type(child) is not Record:
                raise Damaged(f"the submodule {prefix}{name} is no object")
            if child is not None and child not in (*above, module):
                yield from walk(child, f"{prefix}{name}.", (*above, module))

    found = Node(ORDERED, walk(root, "", ()))
    note(
        f"The module {'that fx traced' if root.name.startswith(_TRACED) else root.name} was opened as its state_dict()."
    )
    return found


def _is_scripted(value: Any) -> bool:
    return type(value) is Record and value.name.startswith("__torch__.")


def _is_tensor(value: Any) -> bool:
    return type(value) is Record and "._rebuild_" in value.name
