"""The inert things that a pickle's opcodes make in place of objects."""

import reprlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ckport import Damaged, Data, check_limit

_WIDEST_KEY = 14_000  # in bits; Python refuses to print an integer of over 4,300 digits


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


@dataclass
class Unpickled:
    """What a pickle made."""

    root: Any
    records: list[Record]  # every call, also those whose result the root does not hold
    structure: str | None  # ckport's structure record
    data: Data  # which the pickle starts
    end: int  # of the pickle, and of any bytes that belong to it
    what: str = "the first pickle"  # ends there, in a message

    @classmethod
    def of(cls, root: Any, records: Iterable[Record] = ()) -> "Unpickled":
        """For a tree that was put together from several members of an archive, and so has no bytes of its own."""
        return cls(root, list(records), None, Data.of(b""), 0)

    @property
    def tail(self) -> Data:
        return self.data.slice(self.end)


def malformed(record: Record) -> Damaged:
    return Damaged(f"its pickle holds a malformed {record.name}")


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


def sizes_of(value: Any) -> tuple[int, ...]:
    """A shape, strides or offsets: a sequence of counts, or a `torch.Size`."""
    sizes = value.args[0] if type(value) is Record and value.args else value
    if type(sizes) is not tuple and type(sizes) is not list:
        raise Damaged("its pickle has something else where a shape belongs")
    for size in sizes:
        if not is_count(size):
            raise Damaged("its pickle holds a malformed shape")
    return tuple(sizes)


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def as_key(key: Any, room: list[int] | None = None) -> Any:
    """A key that is cheap to hash and to show, which a deep or much-shared tuple is not."""
    if type(key) is tuple:
        room = room or [256]
        room[0] -= len(key) + 1
        if room[0] < 0:
            raise Damaged("its pickle has a key that is too large")
        return tuple(as_key(each, room) for each in key)
    if type(key) in (list, dict):
        raise Damaged(f"its pickle has a {type(key).__name__} as a key")
    if type(key) is int and key.bit_length() > _WIDEST_KEY:
        raise Damaged("its pickle has a key that is too large")
    return _scalar_key(key) if type(key) is Record and key.name == "numpy.core.multiarray.scalar" else plain(key)


def _scalar_key(scalar: Record) -> Any:
    """As keys, NumPy's numbers and strings are equal to Python's."""
    match scalar.args:
        case (Record(args=(code, *_)), Record(args=(text, *_))) if type(text := plain(text)) is str:
            content = latin1(text)  # below protocol 3
        case (Record(args=(code, *_)), Payload(data)):
            check_limit("header", data.size, "bytes in one plain value")
            content = data.read()
        case (Record(args=(code, *_)), bytes(content)):
            pass
        case _:
            raise malformed(scalar)
    match plain(code), len(content):
        case str(code), size if code.startswith(("i", "u")) and size <= 8:
            return int.from_bytes(content, "little", signed=code[0] == "i")
        case ("f4", 4) | ("f8", 8):
            return struct.unpack("<f" if len(content) == 4 else "<d", content)[0]
        case str(code), _:
            return decoded(content, "utf-32-le") if code.startswith("U") else f"{code}:{content.hex()}"
    raise malformed(scalar)


def decoded(content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError:
        raise Damaged(f"one of its strings is not {encoding}") from None


def latin1(text: str) -> bytes:
    """Below protocol 3, Python 3 stores bytes as the text that they are in Latin-1."""
    try:
        return text.encode("latin-1")
    except UnicodeEncodeError:
        raise Damaged("its pickle holds bytes that are not properly encoded") from None


def call(callee: Any, args: Any) -> Record:
    """The record of a call. Python's own helpers for making an object give way to the object's class."""
    if type(args) is not tuple:
        raise Damaged("its pickle has a call whose arguments are no tuple")
    if type(callee) is Record and callee.name == "functools.partial":
        match callee.state:
            case (Global(function), (), keywords, _):  # as a `tf.Variable` is made
                record = Record(function, args)
                record.kwargs = keywords
                return record
    name = callee.name if type(callee) is Global else _class_made_by(callee)
    if not name.startswith("copyreg.") or not args:
        return Record(name, args)
    if name == "copyreg.__newobj__":
        return Record(_class_made_by(args[0]), args[1:])
    if name != "copyreg._reconstructor" or len(args) != 3:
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
    """cloudpickle and dill store a class or a function by value, as calls that would make it."""
    for _ in range(4):
        if type(callee) is Global:
            return callee.name
        if type(callee) is not Record:
            raise Damaged("its pickle calls what is neither a class nor a function")
        maker, args = callee.name.rpartition(".")[2], callee.args
        if maker in ("_make_skeleton_class", "_make_skeleton_enum", "_create_type") and len(args) > 1:
            return f"__main__.{plain(args[1])!s:.200}" if isinstance(args[1], str | Payload) else "__main__.class"
        if (function := _function_made_by(callee)) is not None:
            return f"__main__.{function}"
        if callee.name == "builtins.getattr" and len(args) == 2 and type(args[0]) is Global:
            return f"{args[0].name}.{plain(args[1])!s:.200}" if isinstance(args[1], str | Payload) else callee.name
        if maker not in ("_class_setstate", "_rehydrate_skeleton_class") or not args:
            is_class = len(args) == 3 and isinstance(args[0], str | Payload) and type(args[1]) is tuple
            return f"__main__.{plain(args[0])!s:.200}" if is_class else callee.name
        callee = args[0]
    raise Damaged("its pickle has a class that is made by itself")


def _function_made_by(callee: Record) -> str | None:
    """The name in the code of a function that is stored by value, or of a method, which is made from one."""
    match callee.args:
        case (Record() as function, _) if callee.name.endswith(("._builtin_type", "._load_type", "types.MethodType")):
            callee = function
    if not callee.name.endswith(("._make_function", "._create_function")) or not callee.args:
        return None
    code = callee.args[0]
    # Its other arguments differ between versions of Python, but the first two texts are its file and its name.
    texts = [each for each in code.args[:20] if type(each) is str] if type(code) is Record else []
    return texts[1][:200] if len(texts) > 1 else None
