"""Pickled objects which show that the rest of their checkpoint is in other files."""

import math

from ckport import Checkpoint, Empty, Path, Tensor

from ...messages import listed


def missing_part(ckpt: Checkpoint) -> str | None:
    """A sentence on what other files hold; None if the tree is whole."""
    cut, outside = [], []
    for path, kind in ckpt.kinds.items():
        if kind.base != "object":
            continue
        name = kind.name.rpartition(".")[2]
        if name in _IS_WHOLE and not _IS_WHOLE[name](ckpt, path):
            cut.append(path)
        elif name in ("NDArrayWrapper", "ZNDArrayWrapper"):
            outside.append(path)
    if cut:
        return f"It holds only one rank's shard of {listed(cut, 5)}."
    if outside:
        return f"joblib saved {listed(outside, 5)} in files of their own."
    if _is_zero_partition(ckpt):
        return "It is the file of one rank of DeepSpeed's ZeRO, which spreads the weights over all ranks."
    return None


def _is_whole_dtensor(ckpt: Checkpoint, path: Path) -> bool:
    """Its fields are private, so one that is not understood counts as a piece."""
    local, spec = ckpt.get((*path, "_local_tensor")), (*path, "_spec")
    placements = {_class_at(ckpt, (*spec, "placements", axis)) for axis in ckpt.children((*spec, "placements"))}
    if placements == {"Replicate"}:
        return True
    is_summand = any("Partial" in placement for placement in placements)
    return isinstance(local, Tensor) and not is_summand and local.shape == _shape_at(ckpt, (*spec, "tensor_meta", 0))


def _is_whole_sharded_tensor(ckpt: Checkpoint, path: Path) -> bool:
    """Its state starts with the local shards and a description of the whole."""
    shards, whole = (*path, "state", 0), _shape_at(ckpt, (*path, "state", 1, "size"))
    local = (ckpt.get((*shards, index, "tensor")) for index in ckpt.children(shards))
    held = sum(math.prod(tensor.shape) for tensor in local if isinstance(tensor, Tensor))
    return whole is not None and held == math.prod(whole)


_IS_WHOLE = {"DTensor": _is_whole_dtensor, "ShardedTensor": _is_whole_sharded_tensor}


def _is_zero_partition(ckpt: Checkpoint) -> bool:
    if ("ds_version",) not in ckpt:
        return False
    count = ("optimizer_state_dict", "partition_count")  # a number, or one for each group of parameters
    counts = [ckpt.get(count), *(ckpt.get((*count, group)) for group in ckpt.children(count))]
    if any(type(each) is int and each > 1 for each in counts):
        return True
    # In stage 3, the model's file has an empty tensor in place of each parameter that `param_shapes` describes.
    names = (name for group in ckpt.children(("param_shapes",)) for name in ckpt.children(("param_shapes", group)))
    parameters = [tensor for name in names if (tensor := ckpt.tensors.get(("module", name))) is not None]
    return bool(parameters) and all(tensor.shape == (0,) for tensor in parameters)


def _class_at(ckpt: Checkpoint, path: Path) -> str:
    leaf = ckpt.get(path)
    kind = leaf.kind if isinstance(leaf, Empty) else ckpt.kinds.get(path)
    return kind.name.rpartition(".")[2] if kind else ""


def _shape_at(ckpt: Checkpoint, path: Path) -> tuple[int, ...] | None:
    sizes = [ckpt.get((*path, axis)) for axis in ckpt.children(path)]
    shape = tuple(size for size in sizes if type(size) is int)
    return shape if len(shape) == len(sizes) and (sizes or isinstance(ckpt.get(path), Empty)) else None
