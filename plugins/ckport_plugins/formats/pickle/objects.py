"""What stands for each inert record in the tree: a registered type's data, or else a container of its fields."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ckport import Checkpoint, Damaged, Data, Kind, Metadata, Node, Opaque, Registry, dtypes

from .records import Global, Payload, Record, plain

DTYPE = Kind("object", "numpy.dtype")
SLOTS = "slots"  # the `extra` of an object whose attributes are slots
_CODE = re.compile(r"(\w+\.)*(cloudpickle|dill)\.|builtins\.getattr$|functools\.partial$|types\.")


def to_checkpoint(root: Any, registry: Registry, record: str | None = None) -> Checkpoint:
    """The checkpoint for what a `Machine` has loaded."""
    types = registry.pickle_types
    families = sorted((name[:-1] for name in types if name.endswith("*")), key=len, reverse=True)
    makers: dict[str, list[Callable[[Record], Any]]] = {}

    def makers_of(name: str) -> list[Callable[[Record], Any]]:
        if name not in types:
            return [types[f"{start}*"].load() for start in families if name.startswith(start)]
        known = types[name]
        if known.base == "namedtuple":
            return [partial(_namedtuple, Kind("namedtuple", name, known.fields))]
        return [partial(_container, known.base == "dict")] if known.base else [known.load()]

    def expand(value: Any) -> Any:
        if type(value) is Payload:
            return value.value()
        if type(value) is Global:
            module, _, name = value.name.rpartition(".")
            is_dtype = module in ("numpy", "jax.numpy") and name in dtypes.STANDARD
            return Node(DTYPE, {"name": name}) if is_dtype else Opaque(value.name)
        if type(value) is not Record:
            return value.expand() if hasattr(value, "expand") else NotImplemented
        if value.name not in makers:
            makers[value.name] = makers_of(value.name)
        try:
            for make in makers[value.name]:
                if (made := make(value)) is not NotImplemented:
                    return made
            return Opaque("function") if _CODE.match(value.name) else _container(False, value)
        except (IndexError, KeyError, ValueError, TypeError, AttributeError, OverflowError) as error:
            raise Damaged(f"its pickle holds a malformed {value.name}") from error

    return Checkpoint.from_tree(root, expand=expand, metadata=Metadata(record=record))


def _namedtuple(kind: Kind, record: Record) -> Any:
    if len(record.args) != len(kind.fields) or record.state:
        return NotImplemented  # another version of the class, whose names are not known
    return Node(kind, zip(kind.fields, record.args, strict=True))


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
    given = mapping.args[0] if len(mapping.args) == 1 else None
    if type(given) is list:  # Python 2 gives an OrderedDict its items as pairs
        given = {plain(key) if type(key) is not tuple else Record("tuple", key): value for key, value in given}
    elif type(given) is Record and given.entries:
        given = given.entries
    return {**(given if type(given) is dict else {}), **(mapping.entries or {})}


def _container(is_mapping: bool, record: Record) -> Node:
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
    children, extra = entries(record), ""
    if record.name == "collections.defaultdict" and record.args:
        factory = record.args[0]
        made = factory.name if type(factory) is Global else plain(factory.args[0]) if type(factory) is Record else ""
        extra = {"ListType": "list"}.get(made) or made.removeprefix("builtins.") if type(made) is str else ""
    if fields and fields.keys() == {"_metadata"} and (versions := _versions(fields["_metadata"])) is not None:
        extra = versions
    elif record.state is not None and (fields is None or any(children.get(k) is not v for k, v in fields.items())):
        children = {**children, "__dict__": record.state}
    return Node(Kind("dict", record.name, extra=extra), children)


def _versions(metadata: Any) -> str | None:
    """A state dict's `_metadata`, the version of each module, as JSON."""
    try:
        found = {name: entries(facts) for name, facts in entries(metadata).items()}
    except AttributeError:
        return None
    simple = all(type(value) in (int, bool, str) for facts in found.values() for value in facts.values())
    return json.dumps(found, separators=(",", ":")) if simple and all(type(name) is str for name in found) else None


def bytes_of(value: Any, size: int | None = None) -> Data:
    """The bytes of a payload, in whichever form its protocol has them. `size` saves a pass, where it is known."""
    if type(value) is Payload and value.type != "text":
        return value.data
    if type(value) is bytes:
        return Data.of(value)
    if value.name in ("builtins.bytes", "builtins.bytearray") and len(value.args) < 2:
        return bytes_of(value.args[0], size) if value.args else Data.of(b"")
    text, encoding = value.args
    if value.name not in ("_codecs.encode", "builtins.bytearray") or plain(encoding) not in ("latin1", "latin-1"):
        raise ValueError(value.name)
    if type(text) is str:
        return Data.of(text.encode("latin-1"))
    return Data.spool(_latin1(text.data)) if size is None else Data.stream(size, partial(_latin1, text.data))


def _latin1(text: Data) -> Iterator[bytes]:
    """Below protocol 3, Python 3 stores bytes as the text that they are in Latin-1."""
    from codecs import iterdecode

    try:
        yield from (piece.encode("latin-1") for piece in iterdecode(text.chunks(), "utf-8"))
    except UnicodeError as error:
        raise Damaged("an array's bytes are not properly encoded") from error


def build_bytes(record: Record) -> Any:
    if record.name == "_codecs.encode" and plain(record.args[1]) not in ("latin1", "latin-1"):
        return NotImplemented
    return NotImplemented if record.args and type(record.args[0]) is int else Payload(bytes_of(record), "bytes")


def build_set(record: Record) -> Node:
    return Node(Kind("set"), enumerate([*(record.args[0] if record.args else ()), *(record.items or ())]))


def build_complex(record: Record) -> complex:
    return complex(*map(float, record.args))


def build_first(record: Record) -> Any:
    """For a wrapper whose first argument is the thing itself."""
    return record.args[0]
