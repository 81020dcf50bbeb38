"""Transforms between frameworks."""

from .nnx import linen_to_nnx, nnx_to_linen
from .torch_flax import flax_to_torch, torch_to_flax

__all__ = ["flax_to_torch", "linen_to_nnx", "nnx_to_linen", "torch_to_flax"]
