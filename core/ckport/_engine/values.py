"""Typed values as JSON, for the structure record. Each is an object with one key:

    {"value": JSON}, {"int": HEX}, {"float": HEX}, {"complex": HEX}, {"bytes": HEX}, {"opaque": LABEL}
    {"list": [VALUE…]}, {"tuple": [VALUE…]}, {"dict": [[KEY, VALUE]…]}, {"tensor": [DTYPE, SHAPE, HEX]}

The second line occurs only in metadata, never as a leaf of the tree.
"""

import json
import math
import re
import struct
from collections.abc import Mapping
from typing import Any

from .._ir.data import Data
from .._ir.errors import Error
from .._ir.limits import limit
from .._ir.tensor import Tensor
from .._ir.tree import VALUES, Opaque

_HEX = re.compile(r"[0-9a-f]*")
_PAIRS, _DEEPEST_PAIRS = "pairs", 8


class Misfit(Exception):
    """Why a record is of no use."""

    def __init__(self, why: str = "it is malformed") -> None:
        super().__init__(why)


def encode(value: Any) -> dict[str, Any]:
    match value:
        case Opaque(label):
            return {"opaque": label}
        case bytes():
            return {"bytes": value.hex()}
        case complex():
            return {"complex": struct.pack(">dd", value.real, value.imag).hex()}
        case float() if not math.isfinite(value):
            return {"float": struct.pack(">d", value).hex()}
        case int() if value.bit_length() > 64:
            return {"int": hex(value)}
        case Tensor():
            return {"tensor": [value.dtype, value.shape, value.data.read().hex()]}
        case list() | tuple():
            return {"list" if isinstance(value, list) else "tuple": [encode(item) for item in value]}
        case Mapping():
            if not {str, int}.issuperset(map(type, value)):
                raise Error("its metadata has a key that is neither text nor an integer.")
            return {"dict": [[key, encode(item)] for key, item in value.items()]}
    if not isinstance(value, VALUES):
        raise Error(f"its metadata holds a {type(value).__name__}, which is not a plain value, tensor or container.")
    return {"value": value}


def decode_leaf(node: Any) -> Any:
    match node:
        case {"value": value} if isinstance(value, VALUES):
            return value
        case {"opaque": str(label)}:
            return Opaque(label)
        case {"bytes": str(digits)}:
            return _bytes(digits)
        case {"complex": str(digits)} if len(digits) == 32:
            return complex(*struct.unpack(">dd", _bytes(digits)))
        case {"float": str(digits)} if len(digits) == 16:
            return struct.unpack(">d", _bytes(digits))[0]
        case {"int": str(digits)} if re.fullmatch(r"-?0x[0-9a-f]+", digits):
            return int(digits, 16)
    raise Misfit


def decode(node: Any, depth: int = 0) -> Any:
    if depth > 8 and depth > limit("depth"):
        raise Misfit
    match node:
        case {"list": [*items]}:
            return [decode(item, depth + 1) for item in items]
        case {"tuple": [*items]}:
            return tuple(decode(item, depth + 1) for item in items)
        case {"dict": [*pairs]} if all(type(pair) is list and len(pair) == 2 for pair in pairs):
            if not all(type(key) in (str, int) for key, _ in pairs):
                raise Misfit
            return {key: decode(item, depth + 1) for key, item in pairs}
        case {"tensor": [str(dtype), [*shape], str(digits)]}:
            try:
                return Tensor(dtype, shape, Data.of(_bytes(digits)))
            except Error as error:
                raise Misfit from error
    return decode_leaf(node)


def encode_extra(extra: Any) -> tuple[str, Any]:
    """A kind's `extra` as the text that every release reads, and what else it takes to get it back."""
    if type(extra) is str:
        return extra, None
    if _is_pairs(extra):
        return json.dumps(_as_object(extra), separators=(",", ":")), _PAIRS
    return "", encode(extra)


def decode_extra(text: str, typed: Any) -> Any:
    if typed != _PAIRS:
        return text if typed is None else _hashable(decode(typed))
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise Misfit from error
    if not _is_pairs(pairs):
        raise Misfit
    return pairs


def _is_pairs(value: Any, depth: int = 0) -> bool:
    """Whether it is the items of an object that JSON gives back as it is."""
    if type(value) is not tuple or depth > _DEEPEST_PAIRS:
        return False
    if not all(type(pair) is tuple and len(pair) == 2 and type(pair[0]) is str for pair in value):
        return False
    return len(dict(value)) == len(value) and all(
        type(item) in (bool, str) or (type(item) is int and item.bit_length() <= 64) or _is_pairs(item, depth + 1)
        for _, item in value
    )


def _as_object(value: Any) -> Any:
    return {key: _as_object(item) for key, item in value} if type(value) is tuple else value


def _hashable(value: Any) -> Any:
    if isinstance(value, list | dict):
        raise Misfit
    return tuple(map(_hashable, value)) if type(value) is tuple else value


def _bytes(digits: str) -> bytes:
    if len(digits) % 2 or not _HEX.fullmatch(digits):
        raise Misfit
    return bytes.fromhex(digits)
