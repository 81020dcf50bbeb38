"""Integers of a few bits, packed into int32 words, with a scale and a zero point for each group of inputs.

                        the codes                           the zero points
    GPTQ                qweight [in words, out]             qzeros [groups, out words]
    AWQ                 qweight [in, out words]             qzeros [groups, out words]
    compressed-tensors  weight_packed [out, in words]       weight_zero_point [out words, groups], if any

A model may mix widths, so each layer's comes from its shapes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ckport import Checkpoint, Error, Path, Tensor, dtypes, note

from ...messages import at_path
from ...tensors import ceil_div
from ..rows import by_rows
from .arithmetic import Groups, affine, matrix, unpacked
from .settings import method_of, weight_settings
from .weights import Settings, Weight, beside, misfit, name_of, needed

if TYPE_CHECKING:
    from ..rows import Array

_WORD = 32
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in its word


def gptq_and_awq(ckpt: Checkpoint, settings: Settings) -> Iterator[Weight]:
    for path in (path for path in ckpt.tensors if name_of(path) == "qweight"):
        parts = tuple(beside(path, name) for name in ("qweight", "qzeros", "scales", "g_idx"))
        with at_path(path):
            words, zeros, scales = (needed(ckpt, each) for each in parts[:3])
            are_matrices = all(len(each.shape) == 2 and each.nbytes for each in (words, zeros, scales))
            if not are_matrices or {words.dtype, zeros.dtype} != {"int32"} or not dtypes.is_float(scales.dtype):
                raise misfit("GPTQ or AWQ", qweight=words, qzeros=zeros, scales=scales)
            method = method_of(settings) or ("gptq" if words.shape[1] == scales.shape[1] else "awq")
            if method == "awq":
                values = _awq(words, zeros, scales, settings)
            else:
                values = _gptq(words, zeros, scales, ckpt.tensors.get(parts[3]), settings)
        yield Weight(beside(path, "weight"), values, parts)


def _gptq(words: Tensor, zeros: Tensor, scales: Tensor, index: Tensor | None, settings: Settings) -> Tensor:
    layout = _layout("GPTQ", settings, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    if not settings:
        note("No config gives GPTQ's checkpoint_format, so the usual one was assumed, not gptq_v2. config= names one.")
    groups, outputs = scales.shape
    bits = _width([settings.get("bits")], outputs, zeros.shape[1])
    inputs = 0 if bits is None else words.shape[0] * _WORD // bits if index is None else math.prod(index.shape)
    size = _group_size([settings.get("group_size")], inputs, groups)
    if (
        bits is None
        or (words.shape, zeros.shape[0]) != ((ceil_div(inputs * bits, _WORD), outputs), groups)
        or not (size if index is None else _is_index(index, inputs))
    ):
        raise misfit("GPTQ", qweight=words, qzeros=zeros, scales=scales, g_idx=index)
    zero_points = unpacked(zeros, bits, outputs)
    if layout == "gptq":
        zero_points = Tensor.from_function(partial(_plus_one, bits), zero_points, elementwise=True)
    codes = unpacked(words.transpose((1, 0)), bits, inputs)
    return affine(codes, scales.transpose((1, 0)), zero_points.transpose((1, 0)), Groups(size or inputs, index))


def _plus_one(bits: int, zero_points: Array) -> Array:
    """The first format stores each less one, so that 0 wraps round."""
    restored: Array = (zero_points + 1) & (1 << bits) - 1
    return restored


def _awq(words: Tensor, zeros: Tensor, scales: Tensor, settings: Settings) -> Tensor:
    _layout("AWQ", settings, ("version", "format"), ("gemm",))
    inputs, (groups, outputs) = words.shape[0], scales.shape
    size = _group_size([settings.get("group_size"), settings.get("q_group_size")], inputs, groups)
    if size is None or words.shape[1] * 8 != outputs or zeros.shape != (groups, words.shape[1]):
        raise misfit("4-bit AWQ", qweight=words, qzeros=zeros, scales=scales)
    codes, zero_points = (
        matrix(by_rows(_awq_columns, [each.transpose((1, 0))], "uint8", (8, each.shape[0]))) for each in (words, zeros)
    )
    return affine(codes, scales.transpose((1, 0)), zero_points, Groups(size))


def _awq_columns(words: Array) -> Array:
    import numpy as np

    return np.stack([(words >> 4 * nibble & 15).astype("u1") for nibble in _AWQ_NIBBLES], axis=1)


def compressed_tensors(ckpt: Checkpoint, settings: Settings) -> Iterator[Weight]:
    for path in (path for path in ckpt.tensors if name_of(path) == "weight_packed"):
        parts = tuple(beside(path, f"weight_{word}") for word in ("packed", "scale", "shape", "zero_point", "g_idx"))
        with at_path(path):
            values = _compressed(ckpt, parts, settings)
        yield Weight(beside(path, "weight"), values, parts)


def _compressed(ckpt: Checkpoint, parts: Sequence[Path], settings: Settings) -> Tensor:
    _layout("compressed-tensors", settings, ("format",), ("pack-quantized", "mixed-precision"))
    words, scales, true_shape = (needed(ckpt, each) for each in parts[:3])
    zeros, index = (ckpt.tensors.get(each) for each in parts[3:])
    error = misfit("compressed-tensors", packed=words, scale=scales, shape=true_shape, zero_point=zeros, g_idx=index)
    if (
        len(words.shape) < 2
        or not words.nbytes
        or words.dtype != "int32"
        or not _is_index(true_shape, len(words.shape))
    ):
        raise error
    *leading, outputs, inputs = shape = true_shape.numpy().tolist()  # only this tells how much of a word is padding
    groups = scales.shape[-1] if scales.shape else 0
    bits = _width(weight_settings(settings, "num_bits"), inputs, words.shape[-1])
    size = _group_size(weight_settings(settings, "group_size"), inputs, groups)
    has_rows = words.shape[:-1] == scales.shape[:-1] == (*leading, outputs)
    if bits is None or size is None or not has_rows or not (index is None or _is_index(index, inputs)):
        raise error
    # Codes and zero points are signed, and are packed with this added.
    offset = 1 << bits - 1
    zero_points: Tensor | int = offset
    if zeros is not None and (zeros.dtype, zeros.shape) == ("int8", scales.shape):
        zero_points = Tensor.from_function(partial(_shifted, offset), matrix(zeros), dtype="int16", elementwise=True)
    elif zeros is not None:
        if (zeros.dtype, zeros.shape) != ("int32", (*leading, ceil_div(outputs * bits, _WORD), groups)):
            raise error
        stack = zeros.reshape((math.prod(leading), *zeros.shape[-2:])).transpose((0, 2, 1))
        by_group = unpacked(matrix(stack), bits, outputs).reshape((math.prod(leading), groups, outputs))
        zero_points = matrix(by_group.transpose((0, 2, 1)))
    values = affine(unpacked(matrix(words), bits, inputs), matrix(scales), zero_points, Groups(size, index))
    return values.reshape(shape)


def _shifted(offset: int, zero_points: Array) -> Array:
    shifted: Array = zero_points.astype("i2") + offset
    return shifted


def _layout(scheme: str, settings: Settings, keys: Sequence[str], known: Sequence[str]) -> str:
    """The variant that the settings name under one of the keys; by default the first that is known."""
    stated = "marlin" if settings.get("is_marlin_format") else next(filter(None, map(settings.get, keys)), known[0])
    if (layout := str(stated).lower()) not in known:
        raise Error(
            f"its {scheme} weights have the layout {layout!r}, and ckport reads only {' and '.join(known)}",
            remedy="Use the library that quantized it, or the original weights.",
        )
    return layout


def _width(stated: Sequence[Any], count: int, words: int) -> int | None:
    """The bits of each of `count` numbers that take so many words."""
    fitting = [bits for bits in range(1, 9) if ceil_div(count * bits, _WORD) == words]
    fitting = (
        [bits for bits in fitting if bits in stated]
        or [bits for bits in fitting if count * bits == words * _WORD]
        or fitting
    )
    return fitting[0] if len(fitting) == 1 else None


def _group_size(stated: Sequence[Any], inputs: int, groups: int) -> int | None:
    """The last group may be short, which only the settings can tell."""
    for size in stated:
        if type(size) is int and size > 0 and ceil_div(inputs, size) == groups:
            return size
    return inputs // groups if 0 < groups <= inputs and not inputs % groups else None


def _is_index(tensor: Tensor, length: int) -> bool:
    return tensor.dtype.startswith("int") and tensor.shape == (length,)
