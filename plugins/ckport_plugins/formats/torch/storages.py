"""torch's storages. A tensor is a view of one, counted in elements."""

from dataclasses import dataclass, field
from typing import Any

from ckport import Damaged, Data, Error, Opaque, Tensor, dtypes, note

from ...packed_floats import TORCH_FLOAT4, unpacked
from ..pickle import Global, is_count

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
    "QUInt4x2Storage": "uint8",
    "QUInt2x4Storage": "uint8",
    "QInt32Storage": "int32",
    "UntypedStorage": "uint8",
}
#: Quantized storages with several elements in a byte.
_PACKED = ("QUInt4x2Storage", "QUInt2x4Storage")
#: torch's types that give their bits no meaning.
_BITS = {"bits1x8": "uint8", "bits2x4": "uint8", "bits4x2": "uint8", "bits8": "uint8", "bits16": "uint16"}

META = Opaque("a meta tensor, which has no data")


def is_readable(dtype: str) -> bool:
    """For the name of one of torch's dtypes."""
    return dtype in dtypes.STANDARD or dtype in dtypes.EXTENDED or dtype in _BITS or dtype == TORCH_FLOAT4


@dataclass(eq=False, slots=True)
class Storage:
    dtype: str
    count: int
    data: Data | None = None  # in a stream, it is known only after the pickle
    big_endian: bool = False
    is_packed: bool = False
    _views: dict[Any, Tensor] = field(default_factory=dict)

    @classmethod
    def named(cls, kind: Any, count: Any) -> "Storage":
        if type(kind) is not Global or not is_count(count):
            raise Damaged("its pickle refers to a storage without a class or a size")
        name = kind.name.rpartition(".")[2]
        if name not in _DTYPES:
            raise Error(f"it holds a {kind.name}, which ckport does not read.")
        return cls(_DTYPES[name], count, is_packed=name in _PACKED)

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
            stored = "uint8" if dtype == TORCH_FLOAT4 else _BITS.get(dtype, dtype)
            start = offset * dtypes.itemsize(stored)
            tensor = Tensor.from_range(self.data, start, stored, shape, strides=strides, big_endian=self.big_endian)
            if dtype in _BITS:
                note(f"Tensors of torch.{dtype}, a type that ckport lacks, were opened as {stored}.", loss=True)
            self._views[key] = unpacked(tensor) if dtype == TORCH_FLOAT4 else tensor
        return self._views[key]

    def expand(self) -> Tensor:
        """A storage that is saved by itself is its elements."""
        return self.view(0, (self.count,), (1,))
