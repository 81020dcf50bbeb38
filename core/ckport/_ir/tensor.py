"""The lazy tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from . import dtypes, indexing
from .data import CHUNK, Cursor, Data
from .errors import Damaged, Error
from .notes import note
from .recipes import computing, rearranging
from .recipes.pieces import Box, Shape, c_strides, replaced, tiling_fault

if TYPE_CHECKING:
    from numpy.typing import NDArray


class HasData(Protocol):
    def data(self) -> Data: ...


class Tensor:
    """A dtype, a shape, and a recipe for C-order little-endian bytes that are read only when asked for.

    Tensors compare by identity: one `Tensor` at two paths is a tie.
    """

    __slots__ = ("data", "dtype", "parents", "shape")

    def __init__(self, dtype: str, shape: Iterable[int], data: Data) -> None:
        self.dtype, self.shape, self.data = dtype, _shape(shape), data
        self.parents: tuple[Tensor, ...] = ()  # lets a dry run show what each path becomes; not public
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
        if strides is None or (strides == c_strides(shape) and all(shape)):
            data = data.slice(offset, offset + math.prod(shape) * width)
        elif len(strides) != len(shape):
            raise Damaged(f"a tensor of the shape {list(shape)} has {len(strides)} strides")
        else:
            data = rearranging.strided(data, offset, width, shape, _shape(strides))
        if big_endian:
            unit = width // 2 if dtype.startswith("complex") else 4 if dtype.startswith("str") else width
            data = computing.byte_swapped(data, width, unit)
        return cls(dtype, shape, data)

    @classmethod
    def from_array(cls, array: Any) -> Tensor:
        """A NumPy array or scalar, which is not copied."""
        import numpy as np

        if has_mask(array):
            note("The mask of a masked array was left out. Give its `data` and its `mask` a path each.", loss=True)
        array = np.asarray(array)
        if array.dtype.hasobject or array.dtype.names:
            raise Error(f"an array of {array.dtype} is not a tensor", remedy="Give each field or element its own path.")
        if array.nbytes and array.flags.c_contiguous and array.dtype.str[0] != ">":
            data = Data.of(array.reshape(-1).view("u1"))
        else:
            data = Data.stream(array.nbytes, partial(computing.array_chunks, array))
        return cls(array.dtype.name, array.shape, data)

    @classmethod
    def from_pieces(cls, dtype: str, shape: Iterable[int], pieces: Iterable[tuple[Sequence[int], Tensor]]) -> Tensor:
        """A tensor from parts, such as chunks or the shards of ranks, each with the index of its first element.

        Raises `Damaged`, naming an element, unless they cover the shape exactly once.

        >>> import numpy as np
        >>> left, right = Tensor.from_array(np.int8([[1], [3]])), Tensor.from_array(np.int8([[2], [4]]))
        >>> Tensor.from_pieces("int8", (2, 2), [((0, 0), left), ((0, 1), right)]).numpy().tolist()
        [[1, 2], [3, 4]]
        """
        shape, parts = _shape(shape), list[tuple[Box, Tensor]]()
        for start, tensor in pieces:
            box = Box(_shape(start), tensor.shape)
            if tensor.dtype != dtype or not len(box.start) == len(box.shape) == len(shape):
                raise Damaged(f"a piece of {dtype}{list(shape)} is {tensor}, at {list(box.start)}")
            if not all(box.shape):
                continue
            if any(first + size > whole for first, size, whole in zip(*box, shape, strict=True)):
                raise Damaged(f"the piece {tensor} at {list(box.start)} reaches beyond the shape {list(shape)}")
            parts.append((box, tensor))
        if all(shape) and (fault := tiling_fault(shape, [box for box, _ in parts])) is not None:
            what = "overlap" if fault[1] else "leave a gap"
            raise Damaged(f"the pieces of {dtype}{list(shape)} {what} at {list(fault[0])}")
        if len(parts) <= 1 or not dtypes.itemsize(dtype):
            data = Data.join(tensor.data for _, tensor in parts)
        else:
            data = rearranging.assembled(shape, dtypes.itemsize(dtype), [(box, each.data) for box, each in parts])
        return cls._derived(dtype, shape, data, [tensor for _, tensor in parts])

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
        flat blocks of the tensors, in any order, and so runs in constant memory and on every core.
        """
        dtype, shape = dtype or tensors[0].dtype, tensors[0].shape if shape is None else _shape(shape)
        declared = computing.Function(function, tuple(tensor.dtype for tensor in tensors), dtype)
        width, widths = dtypes.itemsize(dtype), tuple(dtypes.itemsize(tensor.dtype) for tensor in tensors)
        if elementwise and any(tensor.shape != shape for tensor in tensors):
            raise Error(f"an element-wise function needs equal shapes, not {', '.join(map(str, tensors))}.")
        if elementwise and widths and all(widths):
            data: Data = computing.Elementwise(declared.of_blocks, [tensor.data for tensor in tensors], widths, width)
        else:
            data = computing.Whole(math.prod(shape) * width, partial(_compute, declared, tensors, shape))
        return cls._derived(dtype, shape, data, tensors)

    @classmethod
    def concat(cls, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        """The tensors joined along an axis that they have."""
        first = tensors[0]
        axis = _axis(first, axis)
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for other in tensors:
            alike = (other.dtype, len(other.shape)) == (first.dtype, len(first.shape))
            if not alike or (other.shape[:axis], other.shape[axis + 1 :]) != (before, after):
                raise Error(f"{first} and {other} cannot be joined along axis {axis}.")
        parts = [(tensor.data, tensor.shape) for tensor in tensors]
        data = rearranging.concatenated(parts, dtypes.itemsize(first.dtype), axis)
        return cls._derived(first.dtype, (*before, sum(each.shape[axis] for each in tensors), *after), data, tensors)

    @property
    def nbytes(self) -> int:
        return self.data.size

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: Iterable[int]) -> Tensor:
        """The same bytes in another shape. The result is a new tensor, tied to nothing."""
        shape = _shape(shape)
        if math.prod(shape) != math.prod(self.shape):
            raise Error(f"{self} cannot take the shape {list(shape)}.")
        return self._derived(self.dtype, shape, self.data, [self])

    def view(self, dtype: str) -> Tensor:
        """The same bytes as another dtype of the same width."""
        if dtypes.itemsize(dtype) != self._width:
            raise Error(f"{self} cannot be viewed as {dtype}, which has another width.")
        return self._derived(dtype, self.shape, self.data, [self])

    def transpose(self, axes: Sequence[int]) -> Tensor:
        """The axes in another order, as in NumPy."""
        order = [_axis(self, axis) for axis in axes]
        if sorted(order) != list(range(len(self.shape))):
            raise Error(f"{list(axes)} is not an order of the axes of {self}.")
        data = rearranging.transposed(self.data, self._width, self.shape, order)
        return self._derived(self.dtype, [self.shape[axis] for axis in order], data, [self])

    def slice(self, axis: int, start: int, stop: int) -> Tensor:
        """The elements from `start` to `stop` along an axis."""
        axis = _axis(self, axis)
        if not 0 <= start <= stop <= self.shape[axis]:
            raise Error(f"axis {axis} of {self} has no elements {start} to {stop}.")
        data = rearranging.sliced(self.data, self._width, self.shape, axis, int(start), int(stop))
        return self._derived(self.dtype, (*self.shape[:axis], stop - start, *self.shape[axis + 1 :]), data, [self])

    def flip(self, axis: int) -> Tensor:
        """The elements along an axis in the opposite order."""
        data = rearranging.flipped(self.data, self._width, self.shape, _axis(self, axis))
        return self._derived(self.dtype, self.shape, data, [self])

    def blocks(self, count: int | None = None) -> Iterator[NDArray[Any]]:
        """The elements in order, as flat read-only NumPy arrays of `count` each; the last may have fewer."""
        width = self._width or 1
        cursor, step = Cursor(self.data.chunks()), (count or max(CHUNK // width, 1)) * width
        for start in range(0, self.nbytes, step):
            yield computing.as_array(cursor.take(min(step, self.nbytes - start)), self.dtype)

    def numpy(self) -> NDArray[Any]:
        """Read the whole tensor into a new, writable array."""
        array, raw = allocate(self)
        with blaming(self):
            self.data.fill(0, self.nbytes, raw)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Tensor has to be read to become an array, which copy=False forbids")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __getitem__(self, index: Any) -> Any:
        """What NumPy gives for the same index. Only that part is read."""
        part, rest = self, []
        for axis, wanted, item in indexing.selections(index, self.shape):
            rest.append(item)
            if isinstance(wanted, range):
                part = part._every(axis, wanted)
            elif wanted is not None:
                part = Tensor.concat([part.slice(axis, *run) for run in wanted], axis)
        return part.numpy()[tuple(rest)]

    def _every(self, axis: int, positions: range) -> Tensor:
        """The elements at ascending positions along an axis."""
        span = self.slice(axis, positions[0], positions[-1] + 1) if positions else self.slice(axis, 0, 0)
        if len(positions) == span.shape[axis]:
            return span
        steps = c_strides(span.shape)
        strides = replaced(steps, axis, steps[axis] * positions.step)
        return Tensor.from_range(span.data, 0, self.dtype, replaced(span.shape, axis, len(positions)), strides=strides)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor without axes has no len()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        """Its rows. Left to `__getitem__`, a tensor without axes would pass for an empty one."""
        return map(self.__getitem__, range(len(self)))

    def __int__(self) -> int:
        return int(self._item())

    def __float__(self) -> float:
        return float(self._item())

    def _item(self) -> Any:
        if math.prod(self.shape) != 1:
            raise TypeError(f"only a Tensor of one element is a number, not {self}")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return True  # whatever its length or its values, so that `if tensor := leaves.get(path)` works

    @property
    def _width(self) -> int:
        return dtypes.itemsize(self.dtype)

    @classmethod
    def _derived(cls, dtype: str, shape: Iterable[int], data: Data, parents: Iterable[Tensor]) -> Tensor:
        tensor = cls(dtype, shape, data)
        tensor.parents = tuple(parents)
        return tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.dtype, self.shape, self.data)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __repr__(self) -> str:
        return f"<Tensor {self}>"


def allocate(tensor: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    """An array for a tensor's elements, and a flat view of its bytes."""
    import numpy as np

    array = np.empty(tensor.shape, dtypes.to_numpy(tensor.dtype))
    return array, array.reshape(-1).view("u1")


def has_mask(array: Any) -> bool:
    """Whether it is a NumPy masked array that hides some element."""
    return type(array).__module__.startswith("numpy.ma") and bool(array.mask.any())


@contextmanager
def blaming(tensor: Tensor) -> Iterator[None]:
    """Mark an error as this tensor's, for `naming_tensors`."""
    try:
        yield
    except Error as error:
        error.tensor = tensor
        raise


def _compute(function: computing.Function, tensors: Sequence[Tensor], shape: Shape) -> NDArray[Any]:
    return function.of_arrays([tensor.numpy() for tensor in tensors], shape)


def _axis(tensor: Tensor, axis: int) -> int:
    if not -len(tensor.shape) <= axis < len(tensor.shape):
        raise Error(f"{tensor} has no axis {axis}.")
    return axis % len(tensor.shape)


def _shape(sizes: Iterable[int]) -> Shape:
    shape = tuple(sizes)
    for size in shape:
        if type(size) is not int or not 0 <= size < 1 << 63:
            if type(size).__module__ == "numpy" and type(size).__name__.startswith(("int", "uint")):
                return _shape(map(int, shape))
            raise Damaged(f"{str(list(shape))[:80]} is not a shape")
    if len(shape) > 64:
        raise Damaged(f"a tensor has {len(shape)} axes")
    return shape
