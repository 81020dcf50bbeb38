"""Equinox's `tree_serialise_leaves`: an .npy record for each array and each Python number, without names.

Its manual has people write their hyperparameters in front, as one line of JSON. A number is a 0-d array, and bfloat16
is two raw bytes. `order` says which leaf of a tree each record is.
"""

import json
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckport import (
    Checkpoint,
    Context,
    Damaged,
    Data,
    Error,
    Format,
    Holds,
    Leaf,
    Location,
    Metadata,
    Opaque,
    Tensor,
    argument,
    check_limit,
    dtypes,
    note,
)
from ckport.text import some

from ...messages import within
from ...tensors import scalar
from ..common.json_file import parse_json, read_json
from ..common.trailing_bytes import with_tail
from ..npy import EQUINOX_SUFFIX, MAGIC, Header, has_further_array, holds_dtype, npy_header, npy_size
from .order import Order, is_number, paths_to_read, paths_to_write

#: The property that holds the line of JSON.
_HYPERPARAMETERS = "hyperparameters"
_LONGEST_LINE = 1 << 20


def _holds_dtype(dtype: str) -> bool:
    """Of the types that NumPy saves as raw bytes, JAX gives back only bfloat16."""
    return dtype == "bfloat16" or (holds_dtype(dtype) and not dtype.startswith("void"))


class _Record(NamedTuple):
    header: Header
    content: Data

    def value(self, context: Context, wanted: Leaf = None) -> Any:
        """Raw bytes have the type of the template's tensor if they have its size."""
        element, void = self.header.element, "bfloat16"
        if element is not None and type(wanted) is Tensor and wanted.dtype in dtypes.EXTENDED:
            void = wanted.dtype if dtypes.itemsize(wanted.dtype) == element.size else void
        if element is not None and element.dtype == "void8" and not element.fields and void == "bfloat16":
            note("The file does not name the type of its one-byte arrays. They are void8, unless like= gives it.")
            void = "void8"
        value = self.header.value(self.content, context.registry, void)
        return value.numpy().item() if is_number(wanted) and type(value) is Tensor else value


class Equinox(Format):
    """The leaves of an Equinox model. They have no names, so they open as 0, 1, 2 and so on.

    like=CHECKPOINT gives them the paths of a checkpoint of the same model. By default that is the conversion's own
    template, if it has one; like=false keeps the positions.
    A line of JSON in front of them is the property 'hyperparameters', and is written back. hyperparameters=FILE writes
    another, and hyperparameters=false none. order=sorted or order=stored says how the keys of a dict are written.

    Example: ckport convert model.eqx model.safetensors --from 'equinox like=template.pkl'
    """

    holds = Holds(dtypes=_holds_dtype, names=False, properties=True)

    def sniff(self, source: Location) -> bool:
        if source.head.startswith(MAGIC):
            return source.name.lower().endswith(EQUINOX_SUFFIX) or has_further_array(source)
        data = source.data()
        end = len(_first_line(source))
        return end > 0 and data.read(end, min(end + len(MAGIC), data.size)) == MAGIC

    def read(self, source: Location, context: Context, *, like: bool | str = True) -> Checkpoint:
        data, line = source.data(), _first_line(source)
        properties = {_HYPERPARAMETERS: parse_json(line, "its first line")} if line else {}
        records = list(_records(data, len(line)))
        if not records:
            raise Damaged("it has no arrays")
        template = context.open(like) if isinstance(like, str) else context.like if like else None
        tree = [record.value(context) for record in records] if template is None else _named(records, template, context)
        ckpt = Checkpoint.from_tree(tree, metadata=Metadata(properties=properties))
        end = len(line) + sum(len(record.header.text) + record.content.size for record in records)
        return with_tail(ckpt, data, data.slice(end), "the last array")

    def prepare(
        self,
        ckpt: Checkpoint,
        target: Location,
        context: Context,
        *,
        order: Order | None = None,
        hyperparameters: bool | Location = True,
    ) -> Checkpoint:
        paths = paths_to_write(ckpt, context.like, order)
        leaves = {path: _as_tensor(ckpt[path]) if is_number(ckpt[path]) else ckpt[path] for path in paths}
        properties = dict(ckpt.metadata.properties)
        if isinstance(hyperparameters, Location):
            properties[_HYPERPARAMETERS] = read_json(hyperparameters)
        elif not hyperparameters:
            properties.pop(_HYPERPARAMETERS, None)
        elif context.like is not None and _HYPERPARAMETERS in context.like.metadata.properties:
            # The model's own loader reads that line first.
            properties.setdefault(_HYPERPARAMETERS, context.like.metadata.properties[_HYPERPARAMETERS])
        kept = {key: value for key, value in properties.items() if key == _HYPERPARAMETERS and _json_line(value)}
        if lost := [key for key in properties if key not in kept and key != "layout"]:
            note(f"The properties {some(lost)} were left out, because equinox has no place for them.", loss=True)
        if kept:
            note("The hyperparameters are a line of JSON in front, to be read before tree_deserialise_leaves.")
        return Checkpoint(leaves, metadata=ckpt.with_metadata(properties=kept).metadata)

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        with target.create() as out:
            out.write(_json_line(ckpt.metadata.properties.get(_HYPERPARAMETERS)))
            for tensor in ckpt.tensors.values():
                is_raw = tensor.dtype == "bfloat16"
                out.write(npy_header("void16" if is_raw else tensor.dtype, tensor.shape))
                out.write_tensor(tensor)

    def read_back(self, ckpt: Checkpoint, target: Location, context: Context) -> Checkpoint:
        return self.read(target, context, like=False)


def _first_line(source: Location) -> bytes:
    """The hyperparameters with their newline; nothing if the file does not start with such a line."""
    if not source.head.startswith(b"{"):
        return b""
    data = source.data()
    start = source.head if b"\n" in source.head else data.read(0, min(data.size, _LONGEST_LINE))
    return start[: start.find(b"\n") + 1]


def _json_line(value: object) -> bytes:
    """Nothing for a value that could not be read back as hyperparameters."""
    try:
        line = json.dumps(value).encode() + b"\n"
    except (TypeError, ValueError):
        return b""
    return line if isinstance(value, dict) and len(line) <= _LONGEST_LINE else b""


def _records(data: Data, at: int) -> Iterator[_Record]:
    """Each record from a position on, up to the end or to bytes of another kind."""
    count = 0
    while at < data.size and MAGIC.startswith(data.read(at, min(at + len(MAGIC), data.size))):
        check_limit("leaves", count := count + 1, "leaves")
        rest = data.slice(at)
        with within(f"in leaf {count - 1}"):
            header = Header.of(rest)
            size = npy_size(rest) if header.element is None else header.end
            content = rest.slice(len(header.text), size)
        yield _Record(header, content)
        at += size


def _named(records: list[_Record], template: Checkpoint, context: Context) -> Any:
    """The template's tree with the file's values. As in Equinox, what is never saved comes from the template."""
    paths = paths_to_read([record.header.shape for record in records], template)
    found = {path: record.value(context, template[path]) for path, record in zip(paths, records, strict=True)}
    leaves = {path: found.get(path, leaf) for path, leaf in template.items() if type(leaf) is not Opaque}
    return template.replace(leaves).to_nodes()


def _as_tensor(number: Any) -> Tensor:
    """A Python number as NumPy saves it."""
    if type(number) is complex:
        return Tensor("complex128", (), Data.of(struct.pack("<2d", number.real, number.imag)))
    if type(number) is int and not -(1 << 63) <= number < 1 << 64:
        remedy = f"Leave it out with {argument('transforms', 'drop PATH')}."
        raise Error("it has an integer of over 64 bits, which Equinox cannot load", remedy=remedy)
    return scalar(number, "uint64") if type(number) is int and number >= 1 << 63 else scalar(number)
