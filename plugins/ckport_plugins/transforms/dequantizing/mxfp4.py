"""MXFP4, as in gpt-oss: NAME_blocks has 16 bytes for each 32 values, and NAME_scales a power of two for them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ckport import Checkpoint, Tensor

from ...messages import at_path
from ..rows import by_rows
from .arithmetic import powers_of_two
from .settings import method_of
from .weights import Settings, Weight, misfit, needed

if TYPE_CHECKING:
    from ..rows import Array

_BYTES, _VALUES = 16, 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def mxfp4(ckpt: Checkpoint, settings: Settings) -> Iterator[Weight]:
    for path, blocks in ckpt.tensors.items():
        if not path or not str(path[-1]).endswith(("_blocks", ".blocks")) or blocks.dtype != "uint8":
            continue
        stem = str(path[-1]).removesuffix("blocks")
        scale_path = (*path[:-1], f"{stem}scales")
        if scale_path not in ckpt and method_of(settings) != "mxfp4":
            continue
        with at_path(path):
            scales = needed(ckpt, scale_path)
            if (
                len(blocks.shape) < 3
                or blocks.shape != (*scales.shape, _BYTES)
                or scales.nbytes * _BYTES != blocks.nbytes
            ):
                raise misfit("MXFP4", blocks=blocks, scales=scales)
        # transformers has the experts as [expert, in, out]. OpenAI's own files, with NAME.blocks, keep the order.
        arrange = _swapped if stem.endswith("_") and len(blocks.shape) == 4 else _in_order
        yield Weight((*path[:-1], stem[:-1]), arrange(blocks, scales.view("uint8")), (path, scale_path))


def _in_order(blocks: Tensor, scales: Tensor) -> Tensor:
    count = math.prod(scales.shape)
    values = by_rows(_values, [blocks.reshape((count, _BYTES, 1)), scales.reshape((count, 1))], "float32", (_VALUES,))
    return values.reshape((*scales.shape[:-1], scales.shape[-1] * _VALUES))


def _swapped(blocks: Tensor, scales: Tensor) -> Tensor:
    """The blocks are transposed rather than the values, which are eight times as large."""
    experts, outputs, groups = scales.shape
    blocks = blocks.transpose((0, 2, 3, 1)).reshape((experts * groups, _BYTES, outputs))
    scales = scales.transpose((0, 2, 1)).reshape((experts * groups, outputs))
    values = by_rows(_values, [blocks, scales], "float32", (_VALUES, outputs))
    return values.reshape((experts, groups * _VALUES, outputs))


def _values(blocks: Array, scales: Array) -> Array:
    """[n, 16, m] bytes and [n, m] scales give [n, 32, m] values. The low nibble comes first."""
    import numpy as np

    table = np.array([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], "f4")
    codes = np.stack([blocks & 15, blocks >> 4], axis=2).reshape(len(blocks), _VALUES, -1)
    values: Array = table.take(codes)
    values *= powers_of_two(scales)[:, None]
    return values
