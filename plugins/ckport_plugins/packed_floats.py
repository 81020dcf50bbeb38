"""FP4 as torch and safetensors store it: two elements to a byte, the first in the low four bits.

Like strides and byte order, the packing belongs to the file. A tensor has a byte for each element.
"""

from typing import Any

from ckport import Checkpoint, Error, Tensor, quote_path

FLOAT4 = "float4_e2m1fn"
TORCH_FLOAT4 = "float4_e2m1fn_x2"


def unpacked(pairs: Tensor) -> Tensor:
    """The FP4 tensor in a tensor of uint8. Its last axis is twice as long."""
    *rows, width = pairs.shape or (1,)
    spread = Tensor.from_function(_spread, pairs, dtype="uint16", elementwise=True)
    return Tensor(FLOAT4, (*rows, 2 * width), spread.data)


def packed(tensor: Tensor) -> Tensor:
    """The inverse of `unpacked`, for a tensor that `refuse_odd` has passed."""
    *rows, width = tensor.shape
    pairs = Tensor("uint16", (*rows, width // 2), tensor.data)
    return Tensor.from_function(_squeeze, pairs, dtype="uint8", elementwise=True)


def refuse_odd(ckpt: Checkpoint) -> None:
    for path, tensor in ckpt.tensors.items():
        if tensor.dtype == FLOAT4 and (not tensor.shape or tensor.shape[-1] % 2):
            raise Error(
                f"{quote_path(path)} is {tensor}, but FP4 is stored in pairs along the last axis",
                remedy="Cast or drop it first with a transform, or choose another format.",
            )


def _spread(pairs: Any) -> Any:
    wide = pairs.astype("<u2")
    return (wide | wide << 4) & 0x0F0F


def _squeeze(pairs: Any) -> Any:
    return (pairs & 0x0F | pairs >> 4 & 0xF0).astype("u1")
