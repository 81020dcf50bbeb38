"""NumPy's .npy: a magic number, a Python dict of `descr`, `fortran_order` and `shape`, and the bytes.

The codec is public: other formats may build on it.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ckport import (
    Checkpoint,
    Context,
    Damaged,
    Data,
    Error,
    Format,
    Holds,
    Location,
    Output,
    Registry,
    Tensor,
    argument,
    dtypes,
    note,
)

from .common.arrays import Element, array
from .common.json_file import decode_text
from .common.trailing_bytes import note_tail, with_tail

__all__ = ["MAGIC", "Header", "Npy", "holds_dtype", "npy_header", "npy_size", "read_npy", "write_npy"]

MAGIC = b"\x93NUMPY"
EQUINOX_SUFFIX = ".eqx"
_LONGEST = 1 << 16  # NumPy itself stops at 10,000


class Header(NamedTuple):
    text: bytes  # all of it, from the magic number on
    element: Element | None  # None for objects, which follow as a pickle
    shape: tuple[int, ...]
    fortran: bool

    @classmethod
    def of(cls, data: Data) -> "Header":
        return cls.read(data.read(0, min(data.size, 128)), partial(data.read, 0))

    @classmethod
    def read(cls, start: bytes, more: Callable[[int], bytes]) -> "Header":
        """From a record's first bytes, and a function that gives as many of them as turn out to be needed."""
        if not start.startswith(MAGIC) or len(start) < 12:
            raise Damaged("an array does not start as .npy does")
        first = 10 if start[6] == 1 else 12
        end = first + int.from_bytes(start[8:first], "little")
        if end > _LONGEST and start.startswith(b"{'descr': [", first):
            raise Error("an array has too many fields to be read", remedy="Save it again as one plain array.")
        if end > _LONGEST:
            raise Damaged("an array's header is too long")
        return _parse(start[:end] if end <= len(start) else more(end), first)

    @property
    def end(self) -> int:
        """The size of the whole record."""
        return len(self.text) + (math.prod(self.shape) * self.element.size if self.element else 0)

    def value(
        self, content: Data, registry: Registry | None = None, void: str | None = None, file: Location | None = None
    ) -> Any:
        """The tensor in the bytes that follow the header, or the tree of an array of objects."""
        element = self.element
        if element is None:
            tree, tail = _objects(content, registry, file)
            note_tail(tail, "an array of objects")
            return tree
        if element.dtype.startswith("void") and not element.fields:
            if void is not None and dtypes.itemsize(void) == element.size:
                element = Element(void)
            elif element.size <= 2:
                like = "bfloat16" if element.size == 2 else "float8_e4m3fn"
                note(f"NumPy did not record the type of the {element.dtype} arrays. Give it, as in void={like}.")
        return array(element, self.shape, self.fortran, content)


@lru_cache(1024)
def _parse(text: bytes, first: int) -> Header:
    import ast
    import re

    source = decode_text(text[first:], "an array's header") if text[6] >= 3 else text[first:].decode("latin-1")
    source = re.sub(r"(?<=\d)L(?=[,)])", "", source).strip()  # Python 2's long integers
    try:
        facts = ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise Damaged("an array's header is malformed") from error
    match facts:
        case {"descr": descr, "fortran_order": fortran, "shape": shape}:
            return Header(text, _element(descr), _shape(shape), bool(fortran))
    raise Damaged("an array's header lacks its type, its order or its shape")


def _shape(sizes: Any) -> tuple[int, ...]:
    is_sequence = type(sizes) in (tuple, list) and len(sizes) <= 64
    if not is_sequence or not all(type(size) is int and 0 <= size < 1 << 63 for size in sizes):
        raise Damaged("an array's header has a malformed shape")
    return tuple(sizes)


def _element(descr: Any) -> Element | None:
    if isinstance(descr, str):
        if descr == "<f1":  # how NumPy records ml_dtypes' float8_e5m2, which it then cannot load
            return Element("float8_e5m2")
        return None if descr.lstrip("|<").startswith("O") else Element(*dtypes.from_descr(descr))
    if not isinstance(descr, list | tuple):
        raise Damaged("an array's header has a malformed type")
    fields, offset = [], 0
    for field in descr:
        match field:
            case (str(name) | (_, str(name)), each, *extent):  # a name may come with a title
                inner, shape = _element(each), _shape(extent[0]) if extent else ()
            case _:
                raise Damaged("an array's header has a malformed field")
        if inner is None:
            return None
        if name:  # padding has none
            fields.append((name, offset, inner, shape))
        offset += inner.size * math.prod(shape)
    return Element(f"void{8 * offset}", fields=tuple(fields))


def read_npy(data: Data, registry: Registry | None = None, void: str | None = None) -> Any:
    """The lazy tensor in one .npy record. An array of objects needs a `registry`, and gives its tree."""
    value, tail = _first_record(data, registry, void)
    note_tail(tail, "the first array")
    return value


def npy_size(data: Data) -> int:
    """The bytes of the .npy record that `data` starts with. In a file of several, the next one starts there."""
    from .pickle import load_pickle

    header = Header.of(data)
    if header.element is None:
        return header.end + load_pickle(data.slice(header.end)).end
    return data.slice(0, header.end).size  # refuses a record that is cut short


def has_further_array(file: Location) -> bool:
    """Whether a second record follows the first, as in Equinox's files."""
    data = file.data()
    try:
        header = Header.of(data)
    except Error:  # reading it will say what is wrong
        return False
    end = header.end + len(MAGIC)
    return header.element is not None and end <= data.size and data.read(header.end, end) == MAGIC


def _first_record(
    data: Data, registry: Registry | None, void: str | None, file: Location | None = None
) -> tuple[Any, Data]:
    """Its value, and the bytes that follow it."""
    header = Header.of(data)
    if header.element is not None:
        return header.value(data.slice(len(header.text), header.end), void=void), data.slice(header.end)
    return _objects(data.slice(len(header.text)), registry, file)


def _objects(content: Data, registry: Registry | None, file: Location | None) -> tuple[Any, Data]:
    """The tree of a pickled array, and the bytes that follow it."""
    from .pickle import load_pickle, to_tree

    if registry is None:
        raise Error("it holds an array of objects, where only numbers are expected.")
    found = load_pickle(content, file=file)
    return to_tree(found, registry).to_nodes(), found.tail


def holds_dtype(dtype: str) -> bool:
    """Whether np.load gives the dtype back."""
    return dtypes.to_descr(dtype) is not None


@lru_cache(1024)
def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    text = f"{{'descr': '{dtypes.to_descr(dtype)}', 'fortran_order': False, 'shape': {shape}, }}".encode()
    text += b" " * (-(len(text) + 11) % 64) + b"\n"
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text


def write_npy(tensor: Tensor, out: Output) -> None:
    out.write(npy_header(tensor.dtype, tensor.shape))
    out.write_tensor(tensor)


class Npy(Format):
    """One NumPy array. An array of objects, as np.save makes of a dict, opens as its tree.

    void=DTYPE names the type of an array that NumPy saved as raw bytes, as it does bfloat16.

    Example: ckport convert model.safetensors embedding.npy -t 'subtree wte.weight'
    """

    holds = Holds(dtypes=holds_dtype, sep=None, bare_root=True)

    def sniff(self, source: Location) -> bool:
        return not source.name.lower().endswith(EQUINOX_SUFFIX) and not has_further_array(source)

    def read(self, source: Location, context: Context, *, void: str | None = None) -> Checkpoint:
        value, tail = _first_record(source.data(), context.registry, void, source)
        ckpt = Checkpoint.from_tree(value)
        if tail.read(0, min(tail.size, len(MAGIC))) == MAGIC:  # as Equinox saves the leaves of a model
            rest = f"It is the first of several arrays in one file; the others take {tail.size:,} bytes."
            return ckpt.with_metadata(partial=f"{rest} {argument('src_format', 'equinox')} opens them all.")
        return with_tail(ckpt, source.data(), tail, "the first array")

    def prepare(self, ckpt: Checkpoint, target: Location) -> Checkpoint:
        if () not in ckpt.tensors:
            raise Error(
                "npy holds exactly one tensor",
                remedy=f"Take one out with {argument('transforms', 'subtree PATH')}, or write an npz.",
            )
        return ckpt

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        with target.create() as out:
            write_npy(ckpt.tensors[()], out)
