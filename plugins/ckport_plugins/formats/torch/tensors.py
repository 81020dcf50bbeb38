"""The records that torch's tensors leave in a pickle. A tensor is a view of a storage, counted in elements."""

from dataclasses import dataclass, field
from typing import Any

from ckport import Damaged, Data, Error, Kind, Node, Opaque, Tensor, dtypes, note

from ..pickle import Global, Record, entries, plain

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


@dataclass(eq=False, slots=True)
class Storage:
    dtype: str
    count: int
    data: Data | None = None  # in a stream, it is known only after the pickle
    big_endian: bool = False
    _views: dict[Any, Tensor] = field(default_factory=dict)

    @classmethod
    def named(cls, kind: Global, count: int) -> "Storage":
        name = kind.name.rpartition(".")[2]
        if name not in _DTYPES:
            raise Error(f"it holds a {kind.name}, which ckport does not read.")
        return cls(_DTYPES[name], int(count))

    @property
    def nbytes(self) -> int:
        return self.count * dtypes.itemsize(self.dtype)

    def view(self, offset: int, shape: Any, strides: Any, dtype: str | None = None) -> Tensor:
        """Equal views are one tensor, which is how a state dict ties weights."""
        if self.data is None or self.data.size < self.nbytes:
            raise Damaged("the data of one of its tensors is missing or short")
        dtype = dtype or self.dtype
        key = dtype, int(offset), tuple(map(int, shape)), tuple(map(int, strides))
        if key not in self._views or 0 in shape:
            start = key[1] * dtypes.itemsize(dtype)
            self._views[key] = Tensor.from_range(
                self.data, start, dtype, key[2], strides=key[3], big_endian=self.big_endian
            )
        return self._views[key]

    def expand(self) -> Tensor:
        """A storage that is saved by itself is its elements."""
        return self.view(0, (self.count,), (1,))


def _view(args: tuple[Any, ...], dtype: str | None = None) -> Tensor:
    storage, offset, shape, strides = args[:4]
    if type(storage) is Record and storage.name == "torch.storage._load_from_bytes":
        from .stream import embedded

        storage = embedded(storage)
    view: Tensor = storage.view(offset, _sizes(shape), _sizes(strides), dtype)
    return view


def _sizes(sizes: Any) -> Any:
    return sizes.args[0] if type(sizes) is Record else sizes


def build_tensor(record: Record) -> Tensor:
    args = record.args
    is_v3 = record.name.endswith("_v3")
    tensor = _view(args, args[6].name.removeprefix("torch.") if is_v3 else None)
    flags = args[6 + is_v3] if len(args) > 6 + is_v3 else None
    # A lazy conjugate or negative is stored as the original and a flag.
    if flags and entries(flags).get("conj"):
        tensor = Tensor.from_function(lambda block: block.conj(), tensor, elementwise=True)
    if flags and entries(flags).get("neg"):
        tensor = Tensor.from_function(lambda block: -block, tensor, elementwise=True)
    return tensor


def build_subclass(record: Record) -> Any:
    """(function, class, arguments, attributes): a tensor with Python attributes, or of a subclass."""
    function, _, args, state = record.args
    if function.name.endswith("_rebuild_wrapper_subclass"):  # its data is only in its attributes, as in a DTensor
        inner = Record(record.args[1].name, ())
        inner.state = state
        return inner
    return _without(state, Record(function.name, args))


def build_parameter(record: Record) -> Any:
    return _without(record.args[3] if len(record.args) > 3 else None, record.args[0])


def _without(attributes: Any, tensor: Any) -> Any:
    if attributes:
        note("Python attributes that were set on tensors were left out.", loss=True)
    return tensor


def build_quantized(record: Record) -> Node:
    scheme, scale, zero_point, *axis = record.args[4]
    parts = {
        "int_repr": _view(record.args),
        "scale": scale,
        "zero_point": zero_point,
        **dict(zip(["axis"], axis, strict=False)),
    }
    return Node(Kind("object", scheme.name), parts)


def build_sparse(record: Record) -> Node:
    layout, parts = record.args
    name = layout.name if type(layout) is Global else plain(layout.args[0])
    along = ("crow_indices", "col_indices") if name.endswith("sr") else ("ccol_indices", "row_indices")
    names = ("indices", "values") if name.endswith("coo") else (*along, "values")
    return Node(
        Kind("object", name), {**dict(zip(names, parts, strict=False)), "size": list(_sizes(parts[len(names)]))}
    )


def build_device_tensor(record: Record) -> Any:
    """XLA and other devices save a copy on the CPU, as float32 where the dtype is bfloat16."""
    if record.args[1].name == "torch.bfloat16" and record.name.endswith("numpy"):
        note("bfloat16 tensors of an accelerator were saved as float32, and opened so.")
    return record.args[0]


def build_meta(record: Record) -> Opaque:
    return Opaque("a meta tensor, which has no data")


def build_size(record: Record) -> tuple[int, ...]:
    return tuple(record.args[0])
