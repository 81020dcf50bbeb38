"""GGUF's blocks, through the `gguf` package."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

from ckport import Checkpoint, Error, Tensor

from ...gguf_blocks import BLOCK_TYPES, split_label, type_and_shape
from ...messages import at_path
from ..rows import by_rows
from .weights import Settings, Weight

if TYPE_CHECKING:
    from ..rows import Array


def ggml(ckpt: Checkpoint, settings: Settings) -> Iterator[Weight]:
    for path, blocks in ckpt.tensors.items():
        if blocks.dtype == "uint8" and (labelled := split_label(path)):
            own, label = labelled
            with at_path(path):
                values = _values(blocks, label) if label in BLOCK_TYPES and _has_arithmetic(label) else None
            yield Weight(own, values, (path,))


def _values(blocks: Tensor, label: str) -> Tensor:
    kind, (_, shape) = BLOCK_TYPES[label], type_and_shape(label, blocks)
    one_to_a_row = blocks.reshape((blocks.nbytes // kind.size, kind.size))
    return by_rows(partial(_dequantized, label), [one_to_a_row], "float32", (kind.values,)).reshape(shape)


def _dequantized(label: str, blocks: Array) -> Array:
    import gguf

    # As one row, since the library loops over rows in Python.
    values: Array = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[label])
    return values.reshape(len(blocks), -1)


@cache
def _has_arithmetic(label: str) -> bool:
    try:
        import numpy as np

        _dequantized(label, np.zeros((1, BLOCK_TYPES[label].size), "u1"))
    except ImportError as error:
        remedy = "Install it with: pip install 'ckport[gguf]'."
        raise Error("dequantizing GGUF's blocks needs the gguf package", remedy=remedy) from error
    except (KeyError, NotImplementedError):
        return False
    return True
