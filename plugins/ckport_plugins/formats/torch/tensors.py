"""The records that torch's tensors leave in a pickle. A tensor is a view of a storage, counted in elements."""

from dataclasses import dataclass, field
from typing import Any

from ckport import Damaged, Data, Error, Kind, Node, Opaque, Tensor, dtypes, note

from ..pickle import Global, Record, entries, is_count, malformed, plain, sizes_of

#: The dtypes that have a storage class of their own. The others use an untyped storage, counted in bytes.
STORAGES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_DTYPES = {f"{name}Storage": dtype for dtype, name in STORAGES.items()} | {
    "QInt8Storage": "int8",
    "QUInt8Storage": "uint8",
    "QInt32Storage": "int32",
    "UntypedStorage": "uint8",
}
_WRAPPER = "_rebuild_wrapper_subclass"


@dataclass(eq=False, slots=True)
class Storage:
    dtype: str
    count: int
    data: Data | None = None  # in a stream, it is known only after the pickle
    big_endian: bool = False
    _views: dict[Any, Tensor] = field(default_factory=dict)

    @classmethod
    def named(cls, kind: Any, count: Any) -> "Storage":
        if type(kind) is not Global or not is_count(count):
            raise Damaged("its pickle refers to a storage without a class or a size")
        name = kind.name.rpartition(".")[2]
        if name not in _DTYPES:
            raise Error(f"it holds a {kind.name}, which ckport does not read.")
        return cls(_DTYPES[name], count)

    @property
    def nbytes(self) -> int:
        return self.count * dtypes.itemsize(self.dtype)

    def view(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str | None = None) -> Tensor:
        """Equal views are one tensor, which is how a state dict ties weights."""
        if self.data is None or self.data.size < self.nbytes:
            raise Damaged("the data of one of its tensors is missing or short")
        dtype = dtype or self.dtype
        key = dtype, offset, shape, strides
        if key not in self._views or 0 in shape:
            start = offset * dtypes.itemsize(dtype)
            self._views[key] = Tensor.from_range(
                self.data, start, dtype, shape, strides=strides, big_endian=self.big_endian
            )
        return self._views[key]

    def expand(self) -> Tensor:
        """A storage that is saved by itself is its elements."""
        return self.view(0, (self.count,), (1,))


def _view(record: Record, dtype: str | None = None) -> Tensor:
    if len(record.args) < 4:
        raise malformed(record)
    storage, offset, shape, strides = record.args[:4]
    if type(storage) is Record and storage.name == "torch.storage._load_from_bytes":
        from .stream import embedded

        storage = embedded(storage)
    shape, strides = sizes_of(shape), sizes_of(strides)
    if not isinstance(storage, Storage) or not is_count(offset) or len(shape) != len(strides):
        raise malformed(record)
    return storage.view(offset, shape, strides, dtype)


def build_tensor(record: Record) -> Tensor:
    """(storage, offset, shape, strides, requires_grad, hooks), in version 3 the dtype, and perhaps flags."""
    dtype, rest = None, record.args[6:]
    if record.name.endswith("_v3"):
        if not rest or type(rest[0]) is not Global:
            raise malformed(record)
        dtype, rest = rest[0].name.removeprefix("torch."), rest[1:]
    tensor = _view(record, dtype)
    # A lazy conjugate or negative is stored as the original and a flag.
    flags = entries(rest[0]) if rest and rest[0] else {}
    if flags.get("conj") and tensor.dtype.startswith("complex"):
        tensor = Tensor.from_function(lambda block: block.conj(), tensor, elementwise=True)
    if flags.get("neg"):
        if not tensor.dtype.startswith(("complex", "float", "bfloat", "int", "uint")):
            raise malformed(record)
        tensor = Tensor.from_function(lambda block: -block, tensor, elementwise=True)
    return tensor


def build_subclass(record: Record) -> Any:
    """(function, class, arguments, attributes): a tensor with Python attributes, or of a subclass."""
    match record.args:
        case (Global(function), Global(subclass) | Record(name=subclass), _, state) if function.endswith(_WRAPPER):
            inner = Record(subclass, ())
            inner.state = state  # its data is only in its attributes, as in a DTensor
            return inner
        case (Global(function), _, tuple(args), state):
            return _without(state, Record(function, args))
    raise malformed(record)


def build_parameter(record: Record) -> Any:
    if not record.args:
        raise malformed(record)
    return _without(record.args[3] if len(record.args) > 3 else None, record.args[0])


def _without(attributes: Any, tensor: Any) -> Any:
    if attributes:
        note("Python attributes that were set on tensors were left out.", loss=True)
    return tensor


def build_quantized(record: Record) -> Node:
    match record.args[4:]:
        case ((Global(scheme), scale, zero_point, *axis), *_):
            parts = {"int_repr": _view(record), "scale": scale, "zero_point": zero_point}
            return Node(Kind("object", scheme), parts | ({"axis": axis[0]} if axis else {}))
    raise malformed(record)


def build_sparse(record: Record) -> Node:
    match record.args:
        case (Global(layout) | Record(args=(layout, *_)), [*parts]) if type(layout := plain(layout)) is str:
            along = ("crow_indices", "col_indices") if layout.endswith("sr") else ("ccol_indices", "row_indices")
            names = ("indices", "values") if layout.endswith("coo") else (*along, "values")
            if len(parts) > len(names):
                size = list(sizes_of(parts[len(names)]))
                return Node(Kind("object", layout), {**dict(zip(names, parts, strict=False)), "size": size})
    raise malformed(record)


def build_device_tensor(record: Record) -> Any:
    """XLA and other devices save a copy on the CPU, as float32 where the dtype is bfloat16."""
    if len(record.args) < 2:
        raise malformed(record)
    if record.args[1] == Global("torch.bfloat16") and record.name.endswith("numpy"):
        note("bfloat16 tensors of an accelerator were saved as float32, and opened so.")
    return record.args[0]


def build_meta(record: Record) -> Opaque:
    return Opaque("a meta tensor, which has no data")


def build_size(record: Record) -> tuple[Any, ...]:
    match record.args:
        case ([*sizes], *_):
            return tuple(sizes)
    raise malformed(record)
