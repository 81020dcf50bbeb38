"""Bytes that are computed from others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import dtypes
from ..data import CHUNK, Access, Bytes, Cursor, Data, Planner, Stream
from ..errors import Bug, Error
from .pieces import Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Freeing one large block raises glibc's trim threshold, so a chunk's temporaries are not faulted in afresh each time.
bytes(8 * CHUNK)


class Elementwise(Data):
    """`function` of equally many elements of each input at a time. Any range costs only its own elements."""

    __slots__ = ("_function", "_sources", "width", "widths")

    def __init__(self, function: Callable[..., Bytes], sources: Sequence[Data], widths: Shape, width: int) -> None:
        self._function, self._sources, self.widths, self.width = function, sources, widths, width
        self.size = sources[0].size // widths[0] * width

    def buffers(self, start: int, stop: int) -> Iterator[Bytes]:
        first, last = start // self.width, -(-stop // self.width)
        cursors = [
            (Cursor(source.buffers(first * width, last * width)), width)
            for source, width in zip(self._sources, self.widths, strict=True)
        ]
        batch = max(CHUNK // max(self.width, *self.widths), 1)
        for index in range(first, last, batch):
            count, at = min(batch, last - index), index * self.width
            result = self._function(*(cursor.take(count * width) for cursor, width in cursors))
            yield result[max(start - at, 0) : stop - at]

    def inputs(self) -> Sequence[Data]:
        return self._sources

    def with_inputs(self, inputs: Sequence[Data]) -> Data:
        return Elementwise(self._function, inputs, self.widths, self.width)

    def planned(self, planner: Planner, tile: int) -> Data:
        return super().planned(planner, tile // len(self._sources))  # a tile of each is in memory

    def cuts(self) -> Sequence[int] | None:
        elements = shared_cuts(self._sources, self.widths)
        return None if elements is None else [index * self.width for index in elements]

    def _part(self, start: int, stop: int) -> Data:
        if start % self.width or stop % self.width:
            return super()._part(start, stop)
        first, end = start // self.width, stop // self.width
        inputs = zip(self._sources, self.widths, strict=True)
        return self.with_inputs([source.slice(first * width, end * width) for source, width in inputs])

    def recipe(self) -> tuple[Any, ...]:
        return Elementwise, (self._function, list(self._sources), self.widths, self.width)

    def function(self) -> object:
        return self._function


def shared_cuts(sources: Sequence[Data], widths: Sequence[int]) -> list[int] | None:
    """The elements from which all the sources can be read side by side; None if any will do."""
    shared: set[int] | None = None
    for source, width in zip(sources, widths, strict=True):
        if (cuts := source.cuts()) is not None:
            elements = {at // width for at in cuts if at % width == 0}
            shared = elements if shared is None else shared & elements
    return None if shared is None else sorted(shared)


class Whole(Stream):
    """The bytes of an array that is computed all at once."""

    __slots__ = ()

    def __init__(self, size: int, compute: Callable[[], NDArray[Any]]) -> None:
        super().__init__(size, partial(_computed_chunks, compute))

    def access(self) -> Access:
        return Access.WHOLE

    def recipe(self) -> tuple[Any, ...]:
        assert isinstance(self._make, partial)
        return Whole, (self.size, *self._make.args)


def _computed_chunks(compute: Callable[[], NDArray[Any]]) -> Iterator[bytes]:
    return array_chunks(compute())


def array_chunks(array: NDArray[Any]) -> Iterator[bytes]:
    """An array's C-order little-endian bytes, without a copy of the whole."""
    if array.nbytes <= CHUNK or array.ndim == 0:
        yield (array.byteswap() if array.dtype.str[0] == ">" else array).tobytes()
    elif (rows := CHUNK * len(array) // array.nbytes) > 0:
        for start in range(0, len(array), rows):
            yield from array_chunks(array[start : start + rows])
    else:
        for index in range(len(array)):
            yield from array_chunks(array[index, ...])


@dataclass(frozen=True)
class Function:
    """A user's function of NumPy arrays, whose result is held to what was declared."""

    function: Callable[..., Any]
    input_dtypes: tuple[str, ...]
    dtype: str

    def of_arrays(self, arrays: Sequence[NDArray[Any]], shape: Shape) -> NDArray[Any]:
        import numpy as np

        name = f"the function {getattr(self.function, '__qualname__', type(self.function).__name__)}"
        try:
            result = np.asarray(self.function(*arrays))
        except Error:
            raise
        except Exception as error:
            raise Bug(name, error) from error
        if (result.dtype, result.shape) != (dtypes.to_numpy(self.dtype), shape):
            raise Error(
                f"{name} gave {result.dtype}{list(result.shape)}, not {self.dtype}{list(shape)}",
                remedy="Declare its result with dtype= and shape=.",
            )
        return result

    def of_blocks(self, *blocks: Bytes) -> Bytes:
        arrays = [as_array(block, dtype) for block, dtype in zip(blocks, self.input_dtypes, strict=True)]
        return self.of_arrays(arrays, arrays[0].shape).tobytes()  # a copy, since the function may reuse its array


def as_array(block: Bytes, dtype: str) -> NDArray[Any]:
    """A flat, read-only view."""
    import numpy as np

    return np.frombuffer(block if type(block) is bytes else memoryview(block).toreadonly(), dtypes.to_numpy(dtype))


def byte_swapped(data: Data, width: int, unit: int) -> Data:
    """Elements of `width` bytes, with the bytes of each `unit` in them reversed."""
    return Elementwise(partial(_swap, unit), [data], (width,), width) if unit > 1 else data


def _swap(unit: int, block: Bytes) -> bytes:
    return as_array(block, "uint8").reshape(-1, unit)[:, ::-1].tobytes()
