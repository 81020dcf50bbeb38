"""The records that torch's tensors leave in a pickle."""

from operator import methodcaller, neg
from typing import Any

from ckport import Kind, Node, Opaque, Tensor, note

from ..pickle import Global, Record, entries, is_count, malformed, plain, sizes_of
from .storages import META, Storage, is_readable
from .stream import embedded

_WRAPPER = "_rebuild_wrapper_subclass"


def _storage(record: Record) -> Storage:
    storage = record.args[0] if len(record.args) >= 4 else None
    if type(storage) is Record and storage.name == "torch.storage._load_from_bytes":
        storage = embedded(storage)
    if not isinstance(storage, Storage):
        raise malformed(record)
    return storage


def _view(record: Record, dtype: str | None = None) -> Tensor:
    storage = _storage(record)
    offset, shape, strides = record.args[1], sizes_of(record.args[2]), sizes_of(record.args[3])
    if not is_count(offset) or len(shape) != len(strides):
        raise malformed(record)
    return storage.view(offset, shape, strides, dtype)


def build_tensor(record: Record) -> Tensor | Opaque:
    """(storage, offset, shape, strides, requires_grad, hooks), in version 3 the dtype, and perhaps flags."""
    dtype, rest = None, record.args[6:]
    if record.name.endswith("_v3"):
        if not rest or type(rest[0]) is not Global:
            raise malformed(record)
        dtype, rest = rest[0].name.removeprefix("torch."), rest[1:]
        if not is_readable(dtype):
            return Opaque(f"a tensor of torch.{dtype}, a type that ckport lacks")
    tensor = _view(record, dtype)
    # A lazy conjugate or negative is stored as the original and a flag.
    flags = entries(rest[0]) if rest and rest[0] else {}
    if flags.get("conj") and tensor.dtype.startswith("complex"):
        tensor = Tensor.from_function(methodcaller("conj"), tensor, elementwise=True)
    if flags.get("neg"):
        if not tensor.dtype.startswith(("complex", "float", "bfloat", "int", "uint")):
            raise malformed(record)
        tensor = Tensor.from_function(neg, tensor, elementwise=True)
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


def build_early_tensor(record: Record) -> Any:
    """Before 0.3, a tensor was an object of its type's class, with (storage, offset, shape, strides) for its state."""
    return Record("torch._utils._rebuild_tensor", record.state) if type(record.state) is tuple else NotImplemented


def build_parameter(record: Record) -> Any:
    match record.args, record.state:
        case (), (tensor, _, _, _, _):  # before 0.4: with the gradient, the hooks and two flags
            return tensor
    if not record.args:
        raise malformed(record)
    return _without(record.args[3] if len(record.args) > 3 else None, record.args[0])


def _without(attributes: Any, tensor: Any) -> Any:
    # DeepSpeed numbers its buffers for its own use while it runs.
    is_bookkeeping = isinstance(attributes, dict) and list(attributes) == ["ds_id"]
    if attributes and not is_bookkeeping:
        note("Python attributes that were set on tensors were left out.", loss=True)
    return tensor


def build_quantized(record: Record) -> Node:
    match record.args[4:]:
        case ((Global(scheme), scale, zero_point, *axis), *_):
            parts: dict[str, Any] = {"scale": scale, "zero_point": zero_point}
            if (storage := _storage(record)).is_packed:  # `int_repr()` gives the bytes too, without the shape
                parts = {"int_repr": storage.expand(), "size": list(sizes_of(record.args[2])), **parts}
            else:
                parts = {"int_repr": _view(record), **parts}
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
    return META


def build_size(record: Record) -> tuple[Any, ...]:
    match record.args:
        case ([*sizes], *_):
            return tuple(sizes)
    raise malformed(record)
