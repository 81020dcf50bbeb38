"""Python's own objects in a pickle: the attributes of any class, mappings, sets, bytes and complex numbers."""

import codecs
from collections.abc import Iterator
from functools import partial
from typing import Any

from ckport import Damaged, Data, Kind, Node

from .records import Global, Payload, Record, as_key, latin1, malformed, plain

DTYPE = Kind("object", "numpy.dtype")
SLOTS = "slots"  # the `extra` of an object whose attributes are slots
_LATIN1 = ("latin1", "latin-1")

#: The `extra` of a state dict: each module's name with the pairs of its `_metadata`, such as ("version", 2).
Versions = tuple[tuple[str, tuple[tuple[str, bool | int | str], ...]], ...]


def attributes(record: Record) -> dict[Any, Any] | None:
    """An object's attributes, slots too; None if its state is not made of any."""
    state = record.state
    parts = state if type(state) is tuple and len(state) == 2 and type(state[1]) is dict else (state,)
    if not all(part is None or type(part) is dict or (type(part) is Record and part.entries) for part in parts):
        return None
    return {key: value for part in parts if part is not None for key, value in entries(part).items()}


def entries(mapping: Any) -> dict[Any, Any]:
    """The items of a dict, or of the record of any mapping."""
    if type(mapping) is dict:
        return mapping
    if type(mapping) is not Record:
        raise Damaged("its pickle has something else where a mapping belongs")
    given = mapping.args[0] if len(mapping.args) == 1 else None
    if type(given) is list:  # Python 2 gives an OrderedDict its items as pairs
        if not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in given):
            raise malformed(mapping)
        given = {as_key(key) if type(key) is not tuple else Record("tuple", key): value for key, value in given}
    elif type(given) is Record and given.entries:
        given = given.entries
    return {**(given if type(given) is dict else {}), **(mapping.entries or {})}


def container(is_mapping: bool, record: Record) -> Node:
    """An object of any class, as the container of its fields."""
    name, args, fields = record.name, record.args, attributes(record)
    if is_mapping or record.entries is not None or (len(args) == 1 and type(args[0]) is dict and fields == {}):
        return _mapping(record, fields)
    if record.state is None and not record.kwargs and bool(args) != bool(record.items):
        return Node(Kind("tuple" if args else "list", name), enumerate(args or record.items or ()))
    rest = {"args": args, "kwargs": record.kwargs, "items": record.items}
    children = dict(fields) if fields is not None else {"state": record.state}
    children |= {key if key not in children else f"__{key}__": value for key, value in rest.items() if value}
    return Node(Kind("object", name, extra=SLOTS if type(record.state) is tuple and fields else ""), children)


def _mapping(record: Record, fields: dict[Any, Any] | None) -> Node:
    children = entries(record)
    extra: str | Versions = _factory_name(record) if record.name == "collections.defaultdict" else ""
    if fields and fields.keys() == {"_metadata"} and (versions := _versions(fields["_metadata"])) is not None:
        extra = versions
    elif record.state is not None and (fields is None or any(children.get(k) is not v for k, v in fields.items())):
        children = {**children, "__dict__": record.state}
    return Node(Kind("dict", record.name, extra=extra), children)


def _factory_name(defaultdict: Record) -> str:
    match defaultdict.args:
        case (Global(name), *_):
            return name.removeprefix("builtins.")
        case (Record(args=(name, *_)), *_) if type(name := plain(name)) is str:  # cloudpickle and dill look types up
            return "list" if name == "ListType" else str(name).removeprefix("builtins.")
    return ""


def _versions(metadata: Any) -> Versions | None:
    """A state dict's `_metadata`; None if it holds more than torch puts there."""
    if type(metadata) not in (dict, Record):
        return None
    found = {}
    for module, facts in entries(metadata).items():
        if type(module) is not str or type(facts) not in (dict, Record):
            return None
        found[module] = entries(facts)
        if not all(type(key) is str and is_simple(value) for key, value in found[module].items()):
            return None
    return tuple((module, tuple(facts.items())) for module, facts in found.items())


def is_simple(value: Any) -> bool:
    return type(value) in (bool, str) or (type(value) is int and value.bit_length() <= 64)


def bytes_of(value: Any, size: int | None = None) -> Data:
    """The bytes of a payload, in whichever form its protocol has them. `size` saves a pass, where it is known."""
    while type(value) is Record and value.name in ("builtins.bytes", "builtins.bytearray") and len(value.args) < 2:
        value = value.args[0] if value.args else b""
    if type(value) is Payload and value.type != "text":
        return value.data
    if type(value) is bytes:
        return Data.of(value)
    match value:
        case Record(name="_codecs.encode" | "builtins.bytearray", args=(text, encoding)) if plain(encoding) in _LATIN1:
            if type(text) is str:
                return Data.of(latin1(text))
            if type(text) is Payload:
                chunks = partial(_latin1_chunks, text.data)
                return Data.spool(chunks()) if size is None else Data.stream(size, chunks)
    raise Damaged("its pickle has something else where bytes belong")


def _latin1_chunks(text: Data) -> Iterator[bytes]:
    decoder, left = codecs.getincrementaldecoder("utf-8")(), text.size
    for chunk in text.chunks():
        left -= len(chunk)
        try:
            piece = decoder.decode(chunk, final=not left)
        except UnicodeDecodeError:
            raise Damaged("an array's bytes are not properly encoded") from None
        yield latin1(piece)


def build_bytes(record: Record) -> Any:
    match record.name, record.args:
        case "_codecs.encode", (_, encoding, *_) if plain(encoding) not in _LATIN1:
            return NotImplemented
        case _, (int(), *_):
            return NotImplemented
    return Payload(bytes_of(record), "bytes")


def members(record: Any) -> list[Any]:
    """The elements of a set."""
    match record:
        case Record(args=()):
            return record.items or []
        case Record(args=([*given], *_)):
            return [*given, *(record.items or ())]
    raise Damaged("its pickle holds a malformed set")


def build_set(record: Record) -> Node:
    return Node(Kind("set"), enumerate(members(record)))


def build_complex(record: Record) -> complex:
    if len(record.args) > 2 or not all(type(part) in (float, int) for part in record.args):
        raise malformed(record)
    try:
        return complex(*record.args)
    except OverflowError:
        raise malformed(record) from None


def build_first(record: Record) -> Any:
    """For a wrapper whose first argument is the thing itself."""
    if not record.args:
        raise malformed(record)
    return record.args[0]
