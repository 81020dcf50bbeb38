"""Arrays that a project pickles in its own way: as a call of its function with bytes, a dtype and a shape.

That function is never run, so what it would make is taken as known only when the three account for each other exactly.
"""

import math
from typing import Any

from ckport import Data, Error, Tensor, dtypes

from ..common.arrays import Element, array
from .numpy import element_of
from .objects import bytes_of
from .records import Global, Payload, Record, is_count, plain

_BYTES = ("_codecs.encode", "builtins.bytes", "builtins.bytearray")
_LIBRARIES = ("numpy", "jax.numpy", "ml_dtypes", "torch")
_NUMBERS = dtypes.STANDARD | dtypes.EXTENDED
_LONGEST_NAME = 40
_KERAS_LOADERS = ("._unpickle_model", ".pickle_utils.deserialize_model_from_bytecode")


def rebuilt_array(record: Record) -> Tensor | None:
    """The array, if all that the record has is bytes, a dtype and a shape, in any order, and their sizes agree."""
    parts = _parts(record)
    if len(parts) != 3:
        return None
    shapes = [shape for shape in map(_shape, parts) if shape is not None]
    if len(shapes) != 1:
        return None
    try:
        elements = [element for element in map(_element, parts) if element is not None]
        contents = [_content(part) for part in parts if _is_bytes(part) and _element(part) is None]
    except Error:  # what only resembles a dtype or bytes
        return None
    if len(elements) != 1 or len(contents) != 1 or contents[0].size != math.prod(shapes[0]) * elements[0].size:
        return None
    tensor: Tensor = array(elements[0], shapes[0], False, contents[0])
    return tensor


def wrapped_bytes(record: Record) -> Any:
    """What a file in memory holds, or a pickled Keras model, whose weights then open under their own paths."""
    match record.args, record.state:
        case (), (content, _, None) if record.name == "_io.BytesIO":
            return content
        case (content,), None if record.name.endswith(_KERAS_LOADERS):
            return content
    return None


def _parts(record: Record) -> list[Any]:
    """What the call is given, as arguments or as its state. Anything further might change the meaning of the bytes."""
    if record.items or record.entries or len(record.args) > 3:
        return []
    parts = list(record.args)
    for more in (record.kwargs, record.state):
        if more is not None and (type(more) not in (dict, tuple, list) or len(more) > 3):
            return []
        parts += more.values() if type(more) is dict else more or ()
    return parts


def _shape(part: Any) -> tuple[int, ...] | None:
    sizes = part.args[0] if type(part) is Record and part.name == "torch.Size" and part.args else part
    return tuple(sizes) if type(sizes) in (tuple, list) and len(sizes) <= 64 and all(map(is_count, sizes)) else None


def _is_bytes(part: Any) -> bool:
    if type(part) is Record:
        return part.name in _BYTES
    return type(part) is bytes or (type(part) is Payload and part.type != "text")


def _content(part: Any) -> Data:
    """Below protocol 3 the bytes must be decoded, which is done once however many calls share them."""
    if type(part) is not Record:
        return bytes_of(part)
    if part.made is None:
        part.made = bytes_of(part)
    content: Data = part.made
    return content


def _element(part: Any) -> Element | None:
    """A type of numbers whose width is certain, as that of "float" or "int" is not."""
    if type(part) is Record and part.name == "numpy.dtype":
        element = element_of(part)
    elif (name := _type_name(part)) is None:
        return None
    elif name in _NUMBERS:
        element = Element(name)
    else:
        try:
            element = Element(*dtypes.from_descr(name))
        except Error:
            return None
    return element if element.dtype in _NUMBERS else None


def _type_name(part: Any) -> str | None:
    if type(part) is Payload and part.type == "either" and part.data.size <= _LONGEST_NAME:
        part = plain(part)
    text = part.name if type(part) is Global else part
    if type(text) is not str or len(text) > _LONGEST_NAME:
        return None
    library, _, name = text.rpartition(".")
    return name if not library or library in _LIBRARIES else None
