"""What Orbax can hold, and the trees that it could not load."""

import re
from collections.abc import Mapping

from ckport import Checkpoint, Empty, Error, Holds, Kind, Leaf, Opaque, Path, Tensor, argument, dtypes, quote_path

from ..msgpack import holds_value
from .chunking import chunk_key
from .items import TOP_FILES
from .stores import PROCESS
from .tree import array_name

_LONGEST_NAME = 255  # in bytes, on nearly every file system

# Orbax gives tuples back as lists and classes as dicts, but tells them apart when they are empty.
_TUPLE, _CLASS = Kind("list", extra="Tuple"), Kind("dict", extra="None")
#: What Orbax gives back as None, as it does optax's EmptyState.
EMPTY_CLASS = Empty(_CLASS)


def _kind(kind: Kind) -> Kind:
    return {"dict": Kind(), "list": Kind("list"), "set": Kind("list"), "tuple": _TUPLE}.get(kind.base, _CLASS)


def _holds_value(value: object) -> bool:
    return -(1 << 63) <= value < 1 << 63 if type(value) is int else not isinstance(value, bytes | complex)


_NOT_IN_TENSORSTORE = {"complex32", "float8_e4m3", "float6_e2m3fn", "float6_e3m2fn", "uint2", "uint4"}
HOLDS = Holds(
    dtypes=dtypes.STANDARD | (dtypes.EXTENDED - _NOT_IN_TENSORSTORE),
    zero_size=False,
    sep=None,
    kind=_kind,
    values=_holds_value,
    record=True,
    attributes=True,
    directory=True,
)


def check_tree(ckpt: Checkpoint, *, ocdbt: bool) -> None:
    """Refuse an empty tree, as Orbax does, and one whose arrays cannot each have the name that Orbax looks for."""
    if not any(_is_held(leaf) and (path or type(leaf) is not Empty) for path, leaf in ckpt.items()):
        raise Error("the tree holds nothing that Orbax can load", remedy="Choose another format.")
    rename = f"Rename it with {argument('transforms')}."
    arrays: dict[str, Path] = {}
    strings: dict[str, Path] = {}
    for path, leaf in ckpt.items():
        if path and isinstance(leaf, Tensor | int | float | str) and _holds_value(leaf):
            name = array_name(path)
            if (other := (strings if type(leaf) is str else arrays).setdefault(name, path)) != path:
                raise Error(
                    f"{quote_path(other)} and {quote_path(path)} would both be named '{name}', "
                    "and Orbax would keep only one",
                    remedy=f"Rename one with {argument('transforms')}.",
                )
    for name, path in strings.items():
        if re.search("~(?![01])", name) or any(name[:end] in strings for end, c in enumerate(name) if c == "/"):
            raise Error(f"Orbax could not find the string at {quote_path(path)} by that name", remedy=rename)
    for name, path in arrays.items():
        if _is_no_path(name):
            raise Error(f"Orbax could not find the array at {quote_path(path)} by the name {name!r}", remedy=rename)
        if not ocdbt and (flaw := _flaw_as_directory(name, arrays, ckpt)) is not None:
            raise Error(f"{quote_path(path)} would be the directory {name!r}, {flaw}", remedy=rename)


def _is_held(leaf: Leaf) -> bool:
    return type(leaf) is not Opaque and _holds_value(leaf)


def _is_no_path(name: str) -> bool:
    """Orbax takes an array's name for a relative path, also in OCDBT."""
    return "\0" in name or not holds_value(name) or not {"", ".", ".."}.isdisjoint(name.replace("\\", "/").split("/"))


def _flaw_as_directory(name: str, arrays: Mapping[str, Path], ckpt: Checkpoint) -> str | None:
    parts = name.split("/")
    if any(len(part.encode()) > _LONGEST_NAME for part in parts):
        return f"whose name is over {_LONGEST_NAME} bytes"
    if parts[0] in TOP_FILES or PROCESS.fullmatch(parts[0]) or name.endswith(".__lock"):
        return "a name that Orbax keeps for itself"
    for depth in range(1, len(parts)):
        if (above := arrays.get("/".join(parts[:depth]))) is not None:
            rank = len(leaf.shape) if isinstance(leaf := ckpt[above], Tensor) else 0
            if parts[depth] in (".zarray", chunk_key((0,) * rank)):
                return f"where a file of {quote_path(above)} lies"
    return None
