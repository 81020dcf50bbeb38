"""Runs a pickle's opcodes without running the pickle.

Nothing is imported, looked up or called. A global is only its name, a call is only a `Record` of its arguments, and a
large payload is only the place where it lies in the file.
"""

import codecs
import struct
from collections.abc import Callable
from itertools import count
from typing import Any, Literal

from ckport import Damaged, Data, Error, Location, check_limit, limit

from ..common.item_limit import ItemLimit
from . import numbers
from .records import Global, Payload, Record, Unpickled, as_key, call, decoded, plain

RECORD_MARK = "ckport structure record "  # starts a string that is pushed and popped, which no loader ever sees
_INLINE = 256  # longer payloads stay in the file
_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_BOOLEANS = {b"00": False, b"01": True}  # as protocol 0 spells them
_BATCH = range(1 << 16)  # opcodes between two looks at the limits


class CutShort(Damaged):
    def __init__(self) -> None:
        super().__init__("its pickle is cut short")


class Machine:
    """Reads one pickle after another from `data`. `persistent` gives what stands for a persistent id.

    The larger the `file` that it comes from, the more values it may hold. `after_build` sees each record that has got
    its state, and may read what follows it.
    """

    def __init__(
        self,
        data: Data,
        persistent: Callable[[Any], Any] | None = None,
        *,
        file: Location | None = None,
        after_build: Callable[[Record, "Machine"], None] | None = None,
    ) -> None:
        self.data, self.file = data, data.open()
        self.records: list[Record] = []
        self._structure: str | None = None
        self._persistent, self._after_build = persistent, after_build
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._members, self._item_limit = 0, ItemLimit(file)

    def load(self) -> Unpickled:
        self._stack, self._marks, self._memo, self.records = [], [], {}, []
        rarer = self._rarer_opcodes()
        for batch in count(1):
            if self._run(rarer):
                break
            # A tensor takes about 40 opcodes and 12 places in the memo.
            counts = len(self._stack), len(self._marks), self._members, len(self._memo) // 3, batch << 12
            self._item_limit.check(max(counts))
        if len(self._stack) != 1 or self._marks:
            raise self._broken("it ends in the middle of an object")
        self._memo = {}  # as large as all that was made
        return Unpickled(self._stack.pop(), self.records, self._structure, self.data, self.file.tell())

    def load_within(self) -> Any:
        """The root of a plain pickle that lies amid the opcodes of the one that is being loaded."""
        outer = self._stack, self._marks, self._memo, self.records, self._after_build
        self._after_build = None
        inner = self.load()
        self._stack, self._marks, self._memo, self.records, self._after_build = outer
        self.records += inner.records
        self._item_limit.check(len(self.records) // 3)
        return inner.root

    def _run(self, rarer: dict[bytes, Callable[[], object]]) -> bool:
        """A batch of opcodes, the most common ones inline. True at STOP.

        An opcode whose operands are not on the stack matches no branch but the last.
        """
        read, stack, memo, marks = self.file.read, self._stack, self._memo, self._marks
        push = stack.append
        for _ in _BATCH:
            code = read(1)
            if code == b"\x94" and stack:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif code == b"h":  # BINGET
                index = ord(read(1) or self._take(1))
                push(memo[index] if index in memo else self._recall(index))
            elif code == b"K":  # BININT1
                push(ord(read(1) or self._take(1)))
            elif code == b"r" and stack:  # LONG_BINPUT
                memo[int.from_bytes(read(4), "little")] = stack[-1]
            elif code == b"j":  # LONG_BINGET
                push(self._recall(int.from_bytes(read(4), "little")))
            elif code == b"(":  # MARK
                marks.append(len(stack))
            elif code == b"t" and marks:  # TUPLE
                start = marks.pop()
                stack[start:] = (tuple(stack[start:]),)
            elif code == b"\x86" and len(stack) > 1:  # TUPLE2
                stack[-1] = (stack[-2], stack.pop())
            elif code == b"\x85" and stack:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif (code == b"R" or code == b"\x81") and len(stack) > 1:  # REDUCE, NEWOBJ
                stack[-1] = self._call(stack[-2], stack.pop())
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif code in _STRINGS:
                push(self._string(*_STRINGS[code]))
            elif code == b".":
                return True
            elif code in rarer:
                rarer[code]()
            elif not code:
                raise CutShort
            else:
                raise self._broken(f"{code!r} is no opcode, or lacks its operands")
        return False

    def _rarer_opcodes(self) -> dict[bytes, Callable[[], object]]:
        push = self._stack.append
        return {
            b"\x80": lambda: self._take(1),  # PROTO
            b"\x95": lambda: self._take(8),  # FRAME
            b"0": self._pop,
            b"1": self._marked,  # POP_MARK
            b"2": lambda: push(self._top()),  # DUP
            b"I": lambda: push(self._decimal()),
            b"L": lambda: push(self._decimal()),
            b"M": lambda: push(int.from_bytes(self.file.read(2), "little")),
            b"J": lambda: push(int.from_bytes(self.file.read(4), "little", signed=True)),
            b"\x8a": lambda: push(self._big_int(1)),
            b"\x8b": lambda: push(self._big_int(4)),
            b"F": lambda: push(self._decimal(float)),
            b"G": lambda: push(struct.unpack(">d", self._take(8))[0]),
            b"S": self._quoted,
            b"V": lambda: push(_escaped(self._line())),
            b"\x87": lambda: push(tuple(self._last(3))),
            b"]": lambda: push([]),
            b"l": lambda: push(self._marked()),
            b"a": lambda: self._append(self._last(1)),
            b"e": self._append_batch,
            b"}": lambda: push({}),
            b"d": self._dict,
            b"s": lambda: self._set(self._last(2)),
            b"u": lambda: self._set(self._marked()),
            b"\x8f": lambda: push(Record("builtins.set", ())),  # a record, so that nothing in it is ever hashed
            b"\x90": lambda: self._append(self._marked()),
            b"\x91": lambda: push(Record("builtins.frozenset", (self._marked(),))),
            b"p": lambda: self._memorize(self._decimal()),
            b"q": lambda: self._memorize(self._number(1)),
            b"g": lambda: push(self._recall(self._decimal())),
            b"c": lambda: push(self._global(self._line(), self._line())),
            b"\x93": lambda: push(self._global(*self._last(2))),
            b"\x82": lambda: push(Global(f"extension.{self._number(1)}")),
            b"\x83": lambda: push(Global(f"extension.{self._number(2)}")),
            b"\x84": lambda: push(Global(f"extension.{self._number(4)}")),
            b"i": self._instance,
            b"o": self._object,
            b"\x92": self._new_with_keywords,
            b"b": self._build,
            b"P": lambda: self._load_persistent(decoded(self._line(), "utf-8")),
            b"Q": lambda: self._load_persistent(*self._last(1)),
            b"\x97": self._out_of_band,
            b"\x98": lambda: None,  # READONLY_BUFFER
        }

    def _broken(self, why: str) -> Damaged:
        """The error for an opcode that makes no sense. At the end of the file, the likely cause is a cut."""
        if self.file.tell() >= self.data.size and self.data.read(self.data.size - 1) != b".":
            return CutShort()
        return Damaged(f"its pickle is broken before byte {self.file.tell():,} ({why})")

    def _top(self) -> Any:
        if not self._stack:
            raise self._broken("an opcode lacks its operands")
        return self._stack[-1]

    def _last(self, count: int) -> list[Any]:
        """Take the top `count` items off the stack."""
        items = self._stack[-count:]
        if len(items) < count:
            raise self._broken("an opcode lacks its operands")
        del self._stack[-count:]
        return items

    def _memorize(self, index: int) -> None:
        self._memo[index] = self._top()

    def _recall(self, index: int) -> Any:
        if index not in self._memo:
            raise self._broken("it refers to an object that it has not made")
        return self._memo[index]

    def _call(self, callee: Any, args: Any) -> Record:
        self.records.append(record := call(callee, args))
        return record

    def _take(self, size: int) -> bytes:
        if not 0 <= size <= self.data.size or len(found := self.file.read(size)) < size:
            raise CutShort
        return found

    def _number(self, width: int, *, signed: bool = False) -> int:
        return int.from_bytes(self._take(width), "little", signed=signed)

    def _big_int(self, width: int) -> int:
        size = self._number(width)
        check_limit("header", size, "bytes in one number")
        return self._number(size, signed=True)

    def _line(self) -> bytes:
        line = self.file.readline(limit("header") + 1)
        check_limit("header", len(line), "bytes in one line of a protocol 0 pickle")
        if not line.endswith(b"\n"):
            raise CutShort
        return line[:-1].removesuffix(b"\r") if len(line) < _INLINE else line[:-1]

    def _decimal(self, parse: Callable[[bytes], Any] = int) -> Any:
        """A number on a line of its own."""
        line = self._line().removesuffix(b"L")
        try:
            return parse(line) if line not in _BOOLEANS else _BOOLEANS[line]
        except ValueError:
            raise self._broken("a number is malformed") from None

    def _string(self, width: int, kind: Literal["bytes", "text", "either"]) -> Any:
        read = self.file.read
        size = int.from_bytes(read(width), "little")  # a file that ends here has no STOP either
        if size <= _INLINE and kind != "text":
            return _inline(read(size), kind)
        if size <= _INLINE:
            try:
                return read(size).decode("utf-8", "surrogatepass")
            except UnicodeDecodeError:
                raise self._broken("a string is not UTF-8") from None
        end = self.file.seek(size, 1) if size <= self.data.size else size
        if end > self.data.size:
            raise CutShort
        return Payload(self.data.slice(end - size, end), kind)

    def _quoted(self) -> None:
        line = self._line().removesuffix(b"\r")
        if len(line) < 2 or line[0] != line[-1] or line[0] not in b"\"'":
            raise self._broken("a string lacks its quotes")
        try:
            content, _ = codecs.escape_decode(line[1:-1])
        except ValueError:
            raise self._broken("a string has a malformed escape") from None
        self._stack.append(_inline(content, "either"))

    def _marked(self) -> list[Any]:
        if not self._marks:
            raise self._broken("an opcode lacks its mark")
        start = self._marks.pop()
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _append(self, items: list[Any]) -> None:
        self._members += len(items)
        target = self._top()
        if type(target) is Record:
            target.items = target.items or []
            target = target.items
        if type(target) is not list:
            raise self._broken("only a list or an object can be appended to")
        target.extend(items)

    def _append_batch(self) -> None:
        """A long list comes in batches. Those of nothing but numbers are decoded at once, not opcode by opcode."""
        items = self._marked()
        self._append(items)
        while len(items) == numbers.BATCH:
            start = self.file.tell()
            items, size = numbers.decode_batch(self.file.read(numbers.LONGEST_BATCH))
            self.file.seek(start + size)
            self._append(items)
            self._item_limit.check(self._members)

    def _set(self, items: list[Any]) -> None:
        self._members += len(items) // 2
        target = self._top()
        if type(target) is Record:
            target.entries = target.entries or {}
            target = target.entries
        if type(target) is not dict or len(items) % 2:
            raise self._broken("only a dict or an object can be given keys, each with a value")
        keys = [key if type(key) is str else as_key(key) for key in items[::2]]
        target.update(zip(keys, items[1::2], strict=True))

    def _dict(self) -> None:
        items = self._marked()
        self._stack.append({})
        self._set(items)

    def _build(self) -> None:
        if len(self._stack) < 2 or type(self._stack[-2]) is not Record:
            raise self._broken("only an object can be given a state")
        state = self._stack.pop()
        self._stack[-1].state = state
        if self._after_build is not None:
            self._after_build(self._stack[-1], self)

    def _pop(self) -> None:
        if self._marks and self._marks[-1] == len(self._stack):
            self._marks.pop()
        elif isinstance(top := self._last(1)[0], str | Payload) and not self._stack:
            text = plain(top)
            is_ours = type(text) is str and text.startswith(RECORD_MARK)
            self._structure = text.removeprefix(RECORD_MARK) if is_ours else None

    def _global(self, module: Any, name: Any) -> Global:
        module, name = (decoded(each, "utf-8") if type(each) is bytes else each for each in map(plain, (module, name)))
        if type(module) is not str or type(name) is not str:
            raise self._broken("the name of a class or function is not text")
        return Global(_MODULES.get(module, module).replace("numpy._core", "numpy.core") + "." + name)

    def _instance(self) -> None:
        self._stack.append(self._call(self._global(self._line(), self._line()), tuple(self._marked())))

    def _object(self) -> None:
        items = self._marked()
        if not items:
            raise self._broken("an object lacks its class")
        self._stack.append(self._call(items[0], tuple(items[1:])))

    def _new_with_keywords(self) -> None:
        callee, args, keywords = self._last(3)
        self._stack.append(record := self._call(callee, args))
        record.kwargs = keywords

    def _load_persistent(self, identifier: Any) -> None:
        if self._persistent is None:
            raise Error(
                "its pickle refers to data that is kept elsewhere",
                remedy="Name the archive or checkpoint that holds it.",
            )
        self._stack.append(self._persistent(identifier))

    def _out_of_band(self) -> None:
        raise Error("its pickle was saved with out-of-band buffers, which are not in the file.")


def _inline(content: bytes, kind: str) -> Any:
    if kind == "either":
        return Payload(Data.of(content) if len(content) < 1 << 16 else Data.spool([content]), "either")
    return content


def _escaped(line: bytes) -> Any:
    text = decoded(line, "raw-unicode-escape")
    return text if len(text) < 1 << 16 else Payload(Data.spool([text.encode("utf-8", "surrogatepass")]), "text")


_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
_STRINGS: dict[bytes, tuple[int, Literal["bytes", "text", "either"]]] = {
    b"\x8c": (1, "text"),
    b"X": (4, "text"),
    b"\x8d": (8, "text"),
    b"C": (1, "bytes"),
    b"B": (4, "bytes"),
    b"\x8e": (8, "bytes"),
    b"\x96": (8, "bytes"),
    b"U": (1, "either"),
    b"T": (4, "either"),
}
