"""Each format's own library, with its default calls: to save a tree of NumPy arrays, and to load one."""

import pickle
from collections.abc import Mapping

import ml_dtypes
import numpy as np

SUFFIXES = {
    "trax": ".pkl",
    "pickle": ".pkl",
    "flax": ".msgpack",
    "orbax": ".orbax",
    "torch": ".pt",
    "npz": ".npz",
    "safetensors": ".safetensors",
}
SEPARATORS = {"npz": "/", "safetensors": "."}


def to_torch(array):
    import torch

    raw = torch.from_numpy(np.array(array).reshape(-1).view("u1"))
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def from_torch(tensor):
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    raw = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    raw = raw.view(torch.uint8).numpy() if raw.numel() else np.zeros(0, "u1")
    if name == "float4_e2m1fn_x2":
        *rows, width = tensor.shape
        return np.stack([raw & 15, raw >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn).reshape(*rows, 2 * width)
    return raw.view(getattr(ml_dtypes, name, name)).reshape(tuple(tensor.shape))


def flatten(tree, path=()):
    """Every leaf of a loaded tree by its path as strings, with torch's tensors as NumPy's."""
    if isinstance(tree, Mapping | list | tuple):
        children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {p: leaf for key, child in children for p, leaf in flatten(child, (*path, str(key))).items()}
    return {path: from_torch(tree) if type(tree).__module__.startswith("torch") else tree}


def save(name, tree, path):
    if name in SEPARATORS:
        tree = {SEPARATORS[name].join(key): array for key, array in flatten(tree).items()}
    if name in ("pickle", "trax"):
        path.write_bytes(pickle.dumps(tree))
    elif name == "flax":
        import flax.serialization

        path.write_bytes(flax.serialization.to_bytes(tree))
    elif name == "orbax":
        import orbax.checkpoint as ocp

        ocp.PyTreeCheckpointer().save(path, tree)
    elif name == "torch":
        import jax
        import torch

        torch.save(jax.tree.map(lambda leaf: to_torch(leaf) if isinstance(leaf, np.ndarray) else leaf, tree), path)
    elif name == "npz":
        np.savez(path, **tree)
    else:
        import safetensors.numpy

        safetensors.numpy.save_file({key: np.array(array, order="C") for key, array in tree.items()}, path)


def load(name, path):
    if name in ("pickle", "trax"):
        return pickle.loads(path.read_bytes())
    if name == "flax":
        import flax.serialization

        return flax.serialization.msgpack_restore(path.read_bytes())
    if name == "orbax":
        import orbax.checkpoint as ocp

        return ocp.PyTreeCheckpointer().restore(path)
    if name == "torch":
        import torch

        return torch.load(path)
    if name == "npz":
        with np.load(path) as archive:
            return dict(archive)
    import safetensors.torch

    return safetensors.torch.load_file(path)
