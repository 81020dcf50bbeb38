"""The lazy tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from .. import dtypes
from .._errors import Damaged, Error
from . import layout
from .data import CHUNK, Cursor, Data

if TYPE_CHECKING:
    from numpy.typing import NDArray


class HasData(Protocol):
    def data(self) -> Data: ...


class Tensor:
    """A dtype, a shape, and C-order little-endian bytes that are read only when asked for.

    Tensors compare by identity: one `Tensor` at two paths is a tie.
    """

    __slots__ = ("_parents", "data", "dtype", "shape")

    def __init__(self, dtype: str, shape: Iterable[int], data: Data) -> None:
        self.dtype, self.shape, self.data = dtype, _shape(shape), data
        self._parents: tuple[Tensor, ...] = ()
        if data.size != math.prod(self.shape) * dtypes.itemsize(dtype):
            raise Damaged(f"a tensor of {self} has {data.size:,} bytes")

    @classmethod
    def from_range(
        cls,
        source: HasData | Data,
        offset: int,
        dtype: str,
        shape: Iterable[int],
        *,
        strides: Sequence[int] | None = None,
        big_endian: bool = False,
    ) -> Tensor:
        """The tensor at a byte `offset` of a `Location` or of other `Data`. `strides` count elements."""
        data, shape = source if isinstance(source, Data) else source.data(), _shape(shape)
        width = dtypes.itemsize(dtype)
        if strides is None or (strides == layout.c_strides(shape) and all(shape)):
            data = data.slice(offset, offset + math.prod(shape) * width)
        else:
            data = layout.strided(data.slice(offset if all(shape) else 0), width, shape, _shape(strides))
        if big_endian:
            unit = width // 2 if dtype.startswith("complex") else 4 if dtype.startswith("str") else width
            data = layout.byte_swapped(data, unit)
        return cls(dtype, shape, data)

    @classmethod
    def from_array(cls, array: Any) -> Tensor:
        """A NumPy array or scalar, which is not copied."""
        import numpy as np

        array = np.asarray(array)
        if array.dtype.hasobject or array.dtype.names:
            raise Error(f"an array of {array.dtype} is not a tensor. Give each field or element its own path.")
        if array.nbytes and array.flags.c_contiguous and array.dtype.str[0] != ">":
            data = Data.of(array.reshape(-1).view("u1"))
        else:
            data = Data.stream(array.nbytes, lambda: layout.array_chunks(array))
        return cls(array.dtype.name, array.shape, data)

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        *tensors: Tensor,
        dtype: str | None = None,
        shape: Iterable[int] | None = None,
        elementwise: bool = False,
    ) -> Tensor:
        """`function` of the tensors as NumPy arrays, called when the result is read.

        The result must have `dtype` and `shape`, by default the first tensor's. An `elementwise` function is given
        flat blocks of the tensors, and so runs in constant memory and on every core.
        """
        kind, size = dtype or tensors[0].dtype, tensors[0].shape if shape is None else _shape(shape)
        count, width = math.prod(size), dtypes.itemsize(kind)

        def call(arrays: list[NDArray[Any]], expected: tuple[int, ...]) -> NDArray[Any]:
            import numpy as np

            name = getattr(function, "__qualname__", type(function).__name__)
            try:
                result = np.asarray(function(*arrays))
            except Error:
                raise
            except Exception as error:
                raise Error(f"the function {name} met {type(error).__name__}: {error}") from error
            if (result.dtype, result.shape) != (dtypes.to_numpy(kind), expected):
                raise Error(
                    f"the function {name} gave {result.dtype}{list(result.shape)}, not {kind}{list(expected)}. "
                    "Declare its result with dtype= and shape=."
                )
            return result

        def on_blocks(*blocks: bytes) -> bytes:
            arrays = [tensor._view(block) for tensor, block in zip(tensors, blocks, strict=True)]
            return call(arrays, arrays[0].shape).tobytes()

        if not elementwise:
            data = layout.whole(count * width, lambda: call([tensor.numpy() for tensor in tensors], size))
        elif all(tensor.shape == size for tensor in tensors):
            data = layout.Elementwise(on_blocks, [tensor.data for tensor in tensors], count, width)
        else:
            raise Error(f"an element-wise function needs equal shapes, not {', '.join(map(str, tensors))}.")
        return cls(kind, size, data)._from(*tensors)

    @classmethod
    def concat(cls, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        """The tensors joined along an axis that they have."""
        first = tensors[0]
        axis = first._axis(axis)
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for other in tensors:
            alike = (other.dtype, len(other.shape)) == (first.dtype, len(first.shape))
            if not alike or (other.shape[:axis], other.shape[axis + 1 :]) != (before, after):
                raise Error(f"{first} and {other} cannot be joined along axis {axis}.")
        data = layout.interleaved([tensor.data for tensor in tensors], math.prod(before))
        return cls(first.dtype, (*before, sum(tensor.shape[axis] for tensor in tensors), *after), data)._from(*tensors)

    @property
    def nbytes(self) -> int:
        return self.data.size

    def reshape(self, shape: Iterable[int]) -> Tensor:
        """The same bytes in another shape. The result is a new tensor, tied to nothing."""
        shape = _shape(shape)
        if math.prod(shape) != math.prod(self.shape):
            raise Error(f"{self} cannot take the shape {list(shape)}.")
        return Tensor(self.dtype, shape, self.data)._from(self)

    def view(self, dtype: str) -> Tensor:
        """The same bytes as another dtype of the same width."""
        if dtypes.itemsize(dtype) != dtypes.itemsize(self.dtype):
            raise Error(f"{self} cannot be viewed as {dtype}, which has another width.")
        return Tensor(dtype, self.shape, self.data)._from(self)

    def transpose(self, axes: Sequence[int]) -> Tensor:
        """The axes in another order, as in NumPy."""
        order = [self._axis(axis) for axis in axes]
        if sorted(order) != list(range(len(self.shape))):
            raise Error(f"{list(axes)} is not an order of the axes of {self}.")
        strides = layout.c_strides(self.shape)
        shape = [self.shape[axis] for axis in order]
        return Tensor.from_range(self.data, 0, self.dtype, shape, strides=[strides[axis] for axis in order])._from(self)

    def slice(self, axis: int, start: int, stop: int) -> Tensor:
        """The elements from `start` to `stop` along an axis."""
        axis, strides = self._axis(axis), layout.c_strides(self.shape)
        if not 0 <= start <= stop <= self.shape[axis]:
            raise Error(f"axis {axis} of {self} has no elements {start} to {stop}.")
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        offset = start * strides[axis] * dtypes.itemsize(self.dtype)
        return Tensor.from_range(self.data, offset, self.dtype, shape, strides=strides)._from(self)

    def blocks(self, count: int | None = None) -> Iterator[NDArray[Any]]:
        """The elements in order, as flat read-only NumPy arrays of `count` each; the last may have fewer."""
        width = dtypes.itemsize(self.dtype) or 1
        cursor, step = Cursor(self.data.chunks()), (count or max(CHUNK // width, 1)) * width
        for start in range(0, self.nbytes, step):
            yield self._view(cursor.take(min(step, self.nbytes - start)))

    def numpy(self) -> NDArray[Any]:
        """Read the whole tensor into a new, writable array."""
        array, fill = self._allocate()
        fill(0, self.nbytes)
        return array

    def _allocate(self) -> tuple[NDArray[Any], Callable[[int, int], None]]:
        """An array, and a function that reads a range of the bytes into it."""
        import numpy as np

        array = np.empty(self.shape, dtypes.to_numpy(self.dtype))
        raw = array.reshape(-1).view("u1")

        def fill(start: int, stop: int) -> None:
            with blaming(self):
                self.data._fill(start, stop, raw[start:stop])

        return array, fill

    def _view(self, block: bytes) -> NDArray[Any]:
        import numpy as np

        return np.frombuffer(block, dtypes.to_numpy(self.dtype))

    def _axis(self, axis: int) -> int:
        if not -len(self.shape) <= axis < len(self.shape):
            raise Error(f"{self} has no axis {axis}.")
        return axis % len(self.shape)

    def _from(self, *parents: Tensor) -> Tensor:
        self._parents = parents  # lets a dry run show what each path becomes
        return self

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __repr__(self) -> str:
        return f"<Tensor {self}>"


@contextmanager
def blaming(tensor: Tensor) -> Iterator[None]:
    """Mark an error as this tensor's, for `naming_tensors`."""
    try:
        yield
    except Error as error:
        error._tensor = tensor
        raise


def _shape(sizes: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(sizes)
    for size in shape:
        if type(size) is not int or not 0 <= size < 1 << 63:
            if type(size).__module__ == "numpy" and type(size).__name__.startswith(("int", "uint")):
                return _shape(map(int, shape))
            raise Damaged(f"{str(list(shape))[:80]} is not a shape")
    if len(shape) > 64:
        raise Damaged(f"a tensor has {len(shape)} axes")
    return shape
