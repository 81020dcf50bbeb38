"""The inert things that a pickle's opcodes make in place of objects."""

import reprlib
import struct
from dataclasses import dataclass
from typing import Any, Literal

from ckport import Damaged, Data, check_limit


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that the file names."""

    name: str

    def __repr__(self) -> str:
        return self.name


class Record:
    """A call that was not made, and all that the file then did to its result."""

    __slots__ = ("args", "entries", "items", "kwargs", "made", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self.name, self.args = name, args
        self.kwargs: Any = None
        self.state: Any = None
        self.items: list[Any] | None = None  # appended or added
        self.entries: dict[Any, Any] | None = None  # set by key
        self.made: Any = None  # a builder may keep its result here

    def __repr__(self) -> str:
        plain = [as_key(each) for each in self.args[:4] if isinstance(each, int | float | str | bytes | Payload)]
        return f"{self.name}({', '.join(map(reprlib.repr, plain))})"


@dataclass(slots=True, eq=False)
class Payload:
    """A string that stays in the file. Python 2's `str` may be either text or bytes; only its use tells."""

    data: Data
    type: Literal["bytes", "text", "either"]

    def value(self) -> str | bytes:
        check_limit("header", self.data.size, "bytes in one plain value")
        content = self.data.read()
        if self.type == "bytes":
            return content
        try:
            return content.decode("utf-8", "surrogatepass" if self.type == "text" else "strict")
        except UnicodeDecodeError:
            if self.type == "text":
                raise Damaged("one of its strings is not UTF-8") from None
            return content


def plain(value: Any) -> Any:
    """A `Payload` as its text or bytes; anything else as it is."""
    return value.value() if type(value) is Payload else value


def as_key(key: Any, room: list[int] | None = None) -> Any:
    """A key that is cheap to hash and to show, which a deep or much-shared tuple is not."""
    if type(key) is tuple:
        room = room or [256]
        room[0] -= len(key) + 1
        if room[0] < 0:
            raise ValueError("a key is too large")
        return tuple(as_key(each, room) for each in key)
    return _scalar_key(key) if type(key) is Record and key.name == "numpy.core.multiarray.scalar" else plain(key)


def _scalar_key(scalar: Record) -> Any:
    """As keys, NumPy's numbers and strings are equal to Python's."""
    code, content = plain(scalar.args[0].args[0]), scalar.args[1]
    if type(content) is Record:  # below protocol 3
        content = plain(content.args[0]).encode("latin-1")
    elif type(content) is Payload:
        content = Payload(content.data, "bytes").value()
    if code[0] in "iu":
        return int.from_bytes(content, "little", signed=code[0] == "i")
    if code in ("f4", "f8"):
        return struct.unpack("<f" if code == "f4" else "<d", content)[0]
    return content.decode("utf-32-le") if code[0] == "U" else f"{code}:{content.hex()}"


def call(callee: Any, args: Any) -> Record:
    """The record of a call. Python's own helpers for making an object give way to the object's class."""
    if type(args) is not tuple:
        raise TypeError("arguments must be a tuple")
    name = callee.name if type(callee) is Global else _class_made_by(callee)
    if not name.startswith("copyreg.") or not args:
        return Record(name, args)
    if name == "copyreg.__newobj__":
        return Record(_class_made_by(args[0]), args[1:])
    if name != "copyreg._reconstructor":
        return Record(name, args)
    record, content = Record(_class_made_by(args[0]), ()), args[2]  # the arguments are (class, base, base's value)
    if type(content) is dict:
        record.entries = content
    elif type(content) is list:
        record.items = content
    elif content is not None:
        record.args = content if type(content) is tuple else (content,)
    return record


def _class_made_by(callee: Any) -> str:
    """cloudpickle and dill store a class by value, as calls that would make it."""
    for _ in range(4):
        if type(callee) is Global:
            return callee.name
        if type(callee) is not Record:
            raise TypeError("only a class or function can be called")
        maker, args = callee.name.rpartition(".")[2], callee.args
        if maker in ("_make_skeleton_class", "_make_skeleton_enum", "_create_type") and len(args) > 1:
            return f"__main__.{plain(args[1])!s:.200}" if isinstance(args[1], str | Payload) else "__main__.class"
        if callee.name == "builtins.getattr" and len(args) == 2 and type(args[0]) is Global:
            return f"{args[0].name}.{plain(args[1])!s:.200}" if isinstance(args[1], str | Payload) else callee.name
        if maker not in ("_class_setstate", "_rehydrate_skeleton_class") or not args:
            is_class = len(args) == 3 and isinstance(args[0], str | Payload) and type(args[1]) is tuple
            return f"__main__.{plain(args[0])!s:.200}" if is_class else callee.name
        callee = args[0]
    raise ValueError("a class is made by itself")
