"""TorchScript from torch 1.0 to 1.2, which later versions no longer load.

`model.json` has the tree of modules and a table of tensors. A parameter gives its place in that table, and any other
attribute its place in `attributes.pkl`. The code's constants are the rest of the table.
"""

import re
from collections.abc import Iterator
from typing import Any

from ckport import Damaged, Node, Tensor, check_limit, note

from ..common.json_file import parse_json
from ..pickle import Machine, Record, Unpickled, is_count
from .members import Members
from .modules import ORDERED
from .saved import with_constants
from .storages import Storage

MODEL = "model.json"
_NOT_DATA = re.compile(r"code/.*|debug/.*|libs(\.py|/.*)")
_DTYPES = {
    **{name.upper(): name for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16")},
    "FLOAT": "float32",
    "DOUBLE": "float64",
}


def load_early_script(members: Members, constants: bool) -> Unpickled:
    model = parse_json(members.read(MODEL), f"its member '{MODEL}'")
    storages: dict[str, Storage] = {}
    table = [_tensor(described, members, storages) for described in _listed(model, "tensors")]
    attributes = Machine(members.open("attributes.pkl")).load().root if "attributes.pkl" in members else ()
    places = dict(_places(model.get("mainModule"), "", attributes, 0))
    state = Node(ORDERED, {name: _item(table, place) for name, place in places.items()})
    used = set(places.values())
    others = {f"CONSTANTS.c{place}": tensor for place, tensor in enumerate(table) if place not in used}
    note("The script was opened as its state_dict().")
    members.note_unread(_NOT_DATA)
    return Unpickled.of(with_constants(state, others, constants, "script"))


def _places(module: Any, prefix: str, attributes: Any, depth: int) -> Iterator[tuple[str, int]]:
    """The name of each parameter and buffer, with its place in the table."""
    check_limit("depth", depth, "levels of modules")
    for parameter in _listed(module, "parameters"):
        yield f"{prefix}{parameter.get('name')}", _number(parameter.get("tensorId", 0))
    for attribute in _listed(module, "attributes"):
        if attribute.get("type") != "Tensor":
            continue
        match _item(attributes, _number(attribute.get("id", 0))):
            case Record(args=(place,)) | Record(state=(place,) | place):  # each version has pickled it in its own way
                yield f"{prefix}{attribute.get('name')}", _number(place)
    for child in _listed(module, "submodules"):
        yield from _places(child, f"{prefix}{child.get('name')}.", attributes, depth + 1)


def _tensor(described: dict[str, Any], members: Members, storages: dict[str, Storage]) -> Tensor:
    match {"dims": [], "strides": [], "offset": 0} | described:
        case {
            "data": {"key": str(key)},
            "dataType": str(kind),
            "dims": [*dims],
            "strides": [*strides],
            "offset": start,
        }:
            if key not in storages:
                data = members.open(key)
                storages[key] = Storage("uint8", data.size, data)
            if kind in _DTYPES:
                shape, steps = tuple(map(_number, dims)), tuple(map(_number, strides))
                return storages[key].view(_number(start), shape, steps, _DTYPES[kind])
    raise _malformed()


def _listed(parent: Any, key: str) -> list[dict[str, Any]]:
    items = parent.get(key, []) if type(parent) is dict else None
    if type(items) is not list or not all(type(item) is dict for item in items):
        raise _malformed()
    return items


def _item(items: Any, place: int) -> Any:
    if type(items) not in (list, tuple) or place >= len(items):
        raise _malformed()
    return items[place]


def _number(value: Any) -> int:
    """Protobuf's JSON writes an int64 as text."""
    if not is_count(value) and not (type(value) is str and re.fullmatch(r"[0-9]{1,18}", value)):
        raise _malformed()
    return int(value)


def _malformed() -> Damaged:
    return Damaged(f"its {MODEL} is malformed")
