"""NumPy's array layouts as lazy tensors, for the npy and pickle codecs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckport import Damaged, Data, Kind, Node, Tensor, dtypes, note


class Element(NamedTuple):
    """A NumPy dtype: a plain one, or a structure of `fields`, each a (name, offset, element, shape)."""

    dtype: str
    big_endian: bool = False
    fields: tuple[tuple[str, int, "Element", tuple[int, ...]], ...] = ()

    @property
    def size(self) -> int:
        return dtypes.itemsize(self.dtype)


def array(element: Element, shape: Sequence[int], fortran: bool, data: Data) -> Any:
    """A tensor, or for a structured array a node with one for each field. `data` must be exactly its bytes."""
    tensor = Tensor(element.dtype, shape[::-1] if fortran else shape, data)
    if element.big_endian:
        tensor = Tensor.from_range(data, 0, tensor.dtype, tensor.shape, big_endian=True)
    if fortran:
        tensor = tensor.transpose(range(len(shape))[::-1])
    if not element.fields:
        return tensor
    note("A structured array was opened as one tensor for each of its fields.")
    rows, node = Tensor("uint8", (math.prod(shape), element.size), tensor.data), Node(Kind("object", "numpy.recarray"))
    for name, offset, inner, extent in element.fields:
        if name in node:
            raise Damaged(f"a structured array has two fields '{name}'")
        column = rows.slice(1, offset, offset + inner.size * math.prod(extent))
        node[name] = array(inner, (*shape, *extent), False, column.data)
    return node


def nested(items: list[Any], shape: Sequence[int]) -> Any:
    """An array of objects as nested lists; a 0-d one as its object."""
    if len(shape) > 64:
        raise Damaged(f"an array of objects has {len(shape)} axes")
    if len(items) != math.prod(shape) or (not items and math.prod(filter(None, shape)) > 1 << 16):
        raise Damaged("an array of objects does not have the elements of its shape")
    if len(shape) < 2:
        return list(items) if shape else items[0]
    row = math.prod(shape[1:])
    return [nested(items[index * row : (index + 1) * row], shape[1:]) for index in range(shape[0])]
