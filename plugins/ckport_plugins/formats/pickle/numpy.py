"""The records that NumPy's, JAX's and TensorFlow's arrays leave in a pickle."""

import math
from typing import Any

from ckport import Damaged, Node, Tensor, check_limit, dtypes, note

from ..common.arrays import Element, array, nested
from .objects import DTYPE, attributes, bytes_of
from .records import Global, Record, decoded, is_count, malformed, plain, sizes_of

_OBJECTS = Element("object")
_STRINGS_OF_ANY_LENGTH = "numpy.core._internal._convert_to_stringdtype_kwargs"  # pickled as objects are


def element_of(record: Any, depth: int = 0) -> Element:
    """The dtype that a record describes. `depth` counts the structures around it."""
    if type(record) is not Record or not record.args:
        raise Damaged("its pickle has something else where a dtype belongs")
    if type(record.made) is not Element:  # thousands of arrays share one record
        record.made = _parse_dtype(record, depth)
    found: Element = record.made
    return found


def has_objects(element: Element) -> bool:
    return element is _OBJECTS or any(has_objects(inner) for _, _, inner, _ in element.fields)


def _parse_dtype(record: Record, depth: int) -> Element:
    """The first argument is a type string, or the class of an extended type. The state has the rest."""
    code = plain(record.args[0])
    if type(code) is Global and code.name not in ("numpy.record", "numpy.void"):
        return _extended(code.name, record.state)
    if (type(code) is str and code.startswith(("O", "|O"))) or record.name == _STRINGS_OF_ANY_LENGTH:
        return _OBJECTS
    match record.state or (3, "<", None, None):
        case (_, _, _, [*names], dict(fields), size, *_) if is_count(size):
            check_limit("depth", depth, "levels of nesting")
            return Element(f"void{8 * size}", fields=tuple(_field(plain(name), fields, depth + 1) for name in names))
        case (_, order, _, None, *rest) if type(code) is str and type(order := plain(order)) is str:
            if code in ("M8", "m8") and len(rest) > 4:
                code += _time_unit(rest[4])
            return Element(*dtypes.from_descr(code if code.startswith(("<", ">", "|", "=")) else order + code))
    raise malformed(record)


def _extended(name: str, state: Any) -> Element:
    """A type that another library adds to NumPy. One that ckport lacks is only so many bytes."""
    dtype = name.rpartition(".")[2]
    match state:
        case (_, _, _, _, _, size, *_) if is_count(size) and dtype not in dtypes.STANDARD | dtypes.EXTENDED:
            note(f"Arrays of {name}, a type that ckport lacks, were opened as void{8 * size}.", loss=True)
            return Element(f"void{8 * size}")
    return Element(dtype)


def _time_unit(metadata: Any) -> str:
    match metadata:
        case (_, (name, count, *_)) if is_count(count):
            unit = decoded(bytes_of(name).read(), "ascii")
            return "" if unit == "generic" else f"[{count if count != 1 else ''}{unit}]"
    raise Damaged("its pickle holds a date or time without a unit")


def _field(name: Any, fields: dict[Any, Any], depth: int) -> tuple[str, int, Element, tuple[int, ...]]:
    match fields.get(name) if type(name) is str else None:
        case (Record(state=(_, _, (inner, shape), *_)), offset, *_) if is_count(offset):  # an array in each row
            return name, offset, element_of(inner, depth), sizes_of(shape)
        case (dtype, offset, *_) if is_count(offset):
            return name, offset, element_of(dtype, depth), ()
    raise Damaged("its pickle holds a structured array with a malformed field")


def _array(dtype: Any, shape: Any, fortran: Any, content: Any) -> Any:
    element, shape = element_of(dtype), sizes_of(shape)
    if type(content) is list:  # objects, or the rows of a structure that has some
        return nested(content, shape)
    return array(element, shape, bool(fortran), bytes_of(content, math.prod(shape) * element.size))


def build_array(record: Record, state: Any = None) -> Any:
    match record.state if state is None else state:
        case None:
            return NotImplemented
        case (_, shape, dtype, fortran, content, flags, fill):  # a masked array
            mask = array(Element("bool"), sizes_of(shape), bool(fortran), bytes_of(flags))
            return {"data": _array(dtype, shape, fortran, content), "mask": mask, "fill": fill}
        case (*_, shape, dtype, fortran, content):
            return _array(dtype, shape, fortran, content)
    raise malformed(record)


def build_from_buffer(record: Record) -> Any:
    if len(record.args) < 4:
        raise malformed(record)
    content, dtype, shape, order, *axes = record.args
    made = _array(dtype, shape, plain(order) == "F", content)
    if plain(order) != "K" or not axes or axes[0] is None:
        return made
    if type(made) is not Tensor:
        raise malformed(record)
    return made.transpose(sizes_of(axes[0]))


def build_scalar(record: Record) -> Any:
    if len(record.args) != 2:
        raise malformed(record)
    dtype, content = record.args
    if element_of(dtype).dtype.startswith("str"):
        return decoded(bytes_of(content).read(), "utf-32-le")
    return content if element_of(dtype) is _OBJECTS else _array(dtype, (), False, content)


def build_dtype(record: Record) -> Node:
    return Node(DTYPE, {"name": element_of(record).dtype})


def build_wrapped_array(record: Record) -> Any:
    """(function, arguments, state, …): what NumPy would have pickled, inside a call of another library's."""
    match record.args:
        case (Global("numpy.core.multiarray._reconstruct"), tuple(), tuple(state), *_):
            return build_array(record, state)
    return NotImplemented


def build_variable(record: Record) -> Any:
    """A `tf.Variable` pickles as a call of its class with NumPy's array for the initial value."""
    return record.kwargs.get("initial_value", NotImplemented) if type(record.kwargs) is dict else NotImplemented


def build_jax(record: Record) -> Any:
    """JAX has renamed these functions and classes often, so they are told by their form."""
    fields = attributes(record) or {}
    if "PRNGKeyArray" in record.name and (data := fields.get("_base_array", fields.get("_keys"))) is not None:
        return data
    return build_wrapped_array(record)
