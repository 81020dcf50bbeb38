"""The records that NumPy's and JAX's arrays leave in a pickle."""

import math
from typing import Any

from ckport import Node, dtypes

from ..arrays import Element, array, nested
from .objects import DTYPE, attributes, bytes_of
from .records import Global, Record, plain

_OBJECTS = Element("object")


def _element(record: Record) -> Element:
    """A dtype's first argument is a type string, or the class of an extended type. Its state has the rest."""
    if type(record.made) is Element:  # thousands of arrays share one record
        return record.made
    code = plain(record.args[0])
    state: Any = record.state or (3, "<", None, None)
    if type(code) is Global and code.name not in ("numpy.record", "numpy.void"):
        found = Element(code.name.rpartition(".")[2])
    elif type(code) is str and code.startswith(("O", "|O")):
        found = _OBJECTS
    elif state[3] is not None:
        fields = ((name, *state[4][name][:2]) for name in map(plain, state[3]))
        found = Element(f"void{8 * state[5]}", fields=tuple((name, at, *_field(each)) for name, each, at in fields))
    else:
        if code in ("M8", "m8") and len(state) > 8:
            unit, count = bytes_of(state[8][1][0]).read().decode(), state[8][1][1]
            code += "" if unit == "generic" else f"[{count if count != 1 else ''}{unit}]"
        found = Element(*dtypes.from_descr(code if code[0] in "<>|=" else plain(state[1]) + code))
    record.made = found
    return found


def _field(record: Record) -> tuple[Element, tuple[int, ...]]:
    inner, shape = record.state[2] or (record, ())
    return _element(inner), tuple(shape)


def _array(dtype: Record, shape: Any, fortran: Any, content: Any) -> Any:
    element = _element(dtype)
    if type(content) is list:  # objects, or the rows of a structure that has some
        return nested(content, shape)
    return array(element, shape, bool(fortran), bytes_of(content, math.prod(map(int, shape)) * element.size))


def build_array(record: Record, state: Any = None) -> Any:
    state = record.state if state is None else state
    if state is None:
        return NotImplemented
    if len(state) == 7:  # a masked array
        data = _array(state[2], state[1], state[3], state[4])
        return {"data": data, "mask": array(Element("bool"), state[1], state[3], bytes_of(state[5])), "fill": state[6]}
    shape, dtype, fortran, content = state[-4:]
    return _array(dtype, shape, fortran, content)


def build_from_buffer(record: Record) -> Any:
    content, dtype, shape, order, *axes = record.args
    made = _array(dtype, shape, plain(order) == "F", content)
    return made.transpose(axes[0]) if plain(order) == "K" and axes and axes[0] is not None else made


def build_scalar(record: Record) -> Any:
    dtype, content = record.args
    if _element(dtype).dtype.startswith("str"):
        return bytes_of(content).read().decode("utf-32-le")
    return content if _element(dtype) is _OBJECTS else _array(dtype, (), False, content)


def build_dtype(record: Record) -> Node:
    return Node(DTYPE, {"name": _element(record).dtype})


def build_wrapped_array(record: Record) -> Any:
    """(function, arguments, state, …): what NumPy would have pickled, inside a call of another library's."""
    match record.args:
        case (Global("numpy.core.multiarray._reconstruct"), tuple(), tuple(state), *_):
            return build_array(record, state)
    return NotImplemented


def build_jax(record: Record) -> Any:
    """JAX has renamed these functions and classes often, so they are told by their form."""
    fields = attributes(record) or {}
    if "PRNGKeyArray" in record.name and (data := fields.get("_base_array", fields.get("_keys"))) is not None:
        return data
    return build_wrapped_array(record)
