"""The bridge to PyTorch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ckport import Checkpoint, Empty, Error, Framework, Path, Tensor, dtypes

from ..packed_floats import FLOAT4, TORCH_FLOAT4, packed, refuse_odd, unpacked

# torch names integers narrower than a byte too, but cannot compute with them.
_EXTENDED = {name for name in dtypes.EXTENDED if name.startswith(("bfloat", "float8", "complex"))}
_DTYPES = {name: getattr(torch, name) for name in {*dtypes.STANDARD, *_EXTENDED, TORCH_FLOAT4} if hasattr(torch, name)}
#: NumPy and torch cannot pass ml_dtypes' types to each other, so these go as integers of their width.
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32"}


class Torch(Framework):
    def __init__(self) -> None:
        # A state_dict has a separate object for each name of a tied weight. The source is held, for its address.
        self._views: dict[tuple[Any, ...], tuple[Any, Tensor]] = {}

    def expand(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            raise Error(f"a {type(value).__name__} is code as well as data", remedy="Pass its state_dict().")
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        dtype = str(value.dtype).removeprefix("torch.")
        if value.layout is not torch.strided or value.is_nested or dtype not in _DTYPES:
            raise Error(
                f"a tensor of {value.dtype} and {value.layout} is not a dense array of a dtype that ckport knows",
                remedy="Call its to_dense() or dequantize() first.",
            )
        if hasattr(value, "full_tensor"):
            raise Error("a DTensor holds only this rank's shard", remedy="Call its full_tensor() on every rank first.")
        if not value.numel():
            return _tensor(value, dtype)
        # On the meta device nothing has an address, but tied weights still share their storage.
        start = (value.untyped_storage(), value.storage_offset()) if value.is_meta else value.data_ptr()
        view = value.device, start, dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
        if view not in self._views:
            self._views[view] = value, _tensor(value, dtype)
        return self._views[view][1]

    def rebuild(self, like: Any, content: Any) -> Any:
        tensor = self.from_numpy(content)
        if not like.is_meta:
            tensor = tensor.to(like.device)
        if isinstance(like, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, requires_grad=like.requires_grad)
        return tensor.requires_grad_(like.requires_grad)

    def from_numpy(self, array: Any) -> Any:
        name = array.dtype.name
        if name == FLOAT4 and TORCH_FLOAT4 in _DTYPES:
            tensor = Tensor.from_array(array)
            refuse_odd(Checkpoint({(): tensor}))
            return torch.from_numpy(packed(tensor).numpy()).view(_DTYPES[TORCH_FLOAT4])
        if name not in _DTYPES:
            raise Error(
                f"torch has no tensors of {name}", remedy="Cast or drop them with a transform, or load into NumPy."
            )
        if name in dtypes.STANDARD:
            return torch.from_numpy(array)
        return torch.from_numpy(array.view(_CARRIERS[array.itemsize])).view(_DTYPES[name])

    def unfilled(self, template: Checkpoint) -> Iterator[Path]:
        """An optimizer has no state before its first step, which is just when a run is resumed."""
        for path, leaf in template.items():
            if type(leaf) is Empty and path[-1:] == ("state",) and "param_groups" in template.children(path[:-1]):
                yield path


def _tensor(value: Any, dtype: str) -> Tensor:
    if dtype == TORCH_FLOAT4:
        return unpacked(_tensor(value.view(torch.uint8), "uint8"))
    if value.device.type == "cpu" and not value.is_conj() and not value.is_neg():
        return Tensor.from_array(_numpy(value, dtype))  # a view
    return Tensor.from_function(partial(_numpy, value, dtype), dtype=dtype, shape=value.shape)


def _numpy(value: Any, dtype: str) -> Any:
    if value.is_meta:
        raise Error("the tensor is on the meta device, where it has no values", remedy="Use a model with real weights.")
    value = value.detach().cpu().resolve_conj().resolve_neg()
    if dtype in dtypes.STANDARD:
        return value.numpy()
    return value.view(_DTYPES[_CARRIERS[value.element_size()]]).numpy().view(dtypes.to_numpy(dtype))
