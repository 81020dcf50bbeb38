"""torch's quantized tensors, which open as `int_repr`, `scale` and `zero_point`, and the layers that pack them."""

import math
from collections.abc import Iterator
from itertools import count, takewhile

from ckport import Checkpoint, Error, Leaf, Path, Tensor

from ...messages import at_path
from ...tensors import ceil_div, scalar
from .arithmetic import Groups, affine, repeated, unpacked
from .weights import Settings, Weight, beside, name_of

_PACKED = "_packed_params"


def torch_tensors(ckpt: Checkpoint, settings: Settings) -> Iterator[Weight]:
    for path, tensor in ckpt.tensors.items():
        if name_of(path) == "int_repr":
            parts = tuple(beside(path, name) for name in ("int_repr", "scale", "zero_point", "axis"))
            sizes = _size_paths(ckpt, path)
            with at_path(path):
                codes = _spread(tensor, [ckpt[each] for each in sizes]) if sizes else tensor
                values = _values(codes, *(ckpt.get(each) for each in parts[1:]))
            yield _in_its_layer(ckpt, _parent(path), values, (*parts, *sizes))
        elif name_of(path) == "0" and _packing_layer(_parent(path)) is not None:  # a Linear of dtype=torch.float16
            yield _in_its_layer(ckpt, path, tensor, (path,))


def _parent(path: Path) -> Path:
    """Without its last word."""
    head = str(path[-1]).rpartition(".")[0] if path else ""
    return (*path[:-1], head) if head else path[:-1]


def _size_paths(ckpt: Checkpoint, codes: Path) -> list[Path]:
    """quint4x2 and quint2x4 open as flat bytes, with their shape in a list `size`. `join` makes that `size.0`."""
    size = beside(codes, "size")
    joined = takewhile(ckpt.__contains__, (beside(codes, f"size.{axis}") for axis in count()))
    return [(*size, axis) for axis in ckpt.children(size)] or list(joined)


def _spread(packed: Tensor, sizes: list[Leaf]) -> Tensor:
    """A byte for each code. torch reserves whole bytes for each row, but fills them from the front without a gap."""
    shape = [size for size in sizes if type(size) is int and size >= 0]
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    widths = [bits for bits in (2, 4) if rows * ceil_div(columns * bits, 8) == packed.nbytes]
    if len(shape) < len(sizes) or len(widths) != 1:
        raise Error(
            f"its {packed.nbytes:,} bytes and its size do not tell whether it is quint4x2 or quint2x4",
            remedy="Dequantize it in torch.",
        )
    codes = unpacked(Tensor("uint8", (packed.nbytes, 1), packed.data), widths[0], 8 // widths[0])
    return Tensor("uint8", shape, codes.data.slice(0, rows * columns))


def _packing_layer(path: Path) -> Path | None:
    """For LAYER._packed_params._packed_params, or an embedding's like, the outer LAYER._packed_params."""
    is_packed = name_of(path) in (_PACKED, "_packed_weight") and name_of(_parent(path)) == _PACKED
    return _parent(path) if is_packed else None


def _in_its_layer(ckpt: Checkpoint, path: Path, values: Tensor, parts: tuple[Path, ...]) -> Weight:
    """A packed layer gets the names of a plain one. Linear packs a pair of weight and bias; Embedding, a weight."""
    is_pair = name_of(path) == "0"
    packed = _parent(path) if is_pair else path
    if (outer := _packing_layer(packed)) is None:
        return Weight(path, values, parts)
    bias_path = (*path[:-1], 1) if path[-1] == 0 else beside(path, "1")
    bias = {beside(outer, "bias"): ckpt.tensors[bias_path]} if bias_path in ckpt.tensors else {}
    return Weight(beside(outer, "weight"), values, (*parts, bias_path, beside(packed, "dtype")), bias)


def _values(codes: Tensor, scale: Leaf, zero_point: Leaf, axis: Leaf) -> Tensor:
    """Each row of the last axis gets its scale, or where that is the axis of the channels, all the scales."""
    rank, columns = len(codes.shape), math.prod(codes.shape[-1:])
    rows = math.prod(codes.shape[:-1])
    match scale, zero_point, axis:
        case float(scale), int(zero_point), None if abs(scale) < 3e38 and abs(zero_point) < 1 << 63:
            scales = repeated(scalar(scale, "float32").reshape((1, 1)), rows)
            return affine(codes.reshape((rows, columns)), scales, zero_point, Groups(columns)).reshape(codes.shape)
        case Tensor() as scale, Tensor() as zero_point, int(axis) if (
            0 <= axis < rank and scale.shape == zero_point.shape == (codes.shape[axis],)
        ):
            if axis == rank - 1:
                scales, zeros = (repeated(each.reshape((1, columns)), rows) for each in (scale, zero_point))
            else:
                outer, inner = math.prod(codes.shape[:axis]), math.prod(codes.shape[axis + 1 : -1])
                scales, zeros = (
                    repeated(repeated(each, inner).reshape((1, codes.shape[axis] * inner)), outer).reshape((rows, 1))
                    for each in (scale, zero_point)
                )
            return affine(codes.reshape((rows, columns)), scales, zeros, Groups(1)).reshape(codes.shape)
    raise Error(
        "its scale, zero_point and axis are missing, or are not those of a quantized tensor",
        remedy="Dequantize before any transform that changes them.",
    )
