"""The script that a user writes today: load with one library, save with another, each on its fastest path.

libraries.py convert FORMAT SRC FORMAT DST [bfloat16]
libraries.py load FORMAT SRC
libraries.py make large|many FORMAT DST
"""

import pickle
import sys

import numpy as np


def shapes(workload):
    if workload == "many":
        return {f"layer{number}.weight": (32, 32) for number in range(20_000)}
    block = {"qkv": (1024, 3072), "out": (1024, 1024), "up": (1024, 4096), "down": (4096, 1024)}
    block = {f"{name}.weight": shape for name, shape in block.items()} | {f"{n}.bias": s[1:] for n, s in block.items()}
    return {"wte.weight": (50257, 1024)} | {f"h.{n}.{name}": shape for n in range(34) for name, shape in block.items()}


def load(format, path):
    """A flat dict of NumPy arrays, or of torch's tensors for torch."""
    if format == "torch":
        import torch

        return torch.load(path, mmap=True)
    if format == "safetensors":
        import safetensors.numpy

        return safetensors.numpy.load_file(path)
    if format == "npz":
        return dict(np.load(path))
    if format == "orbax":
        import orbax.checkpoint as ocp

        return ocp.PyTreeCheckpointer().restore(path)
    with open(path, "rb") as file:
        if format == "flax":
            import flax.serialization

            return flax.serialization.msgpack_restore(file.read())
        return pickle.load(file)


def save(format, tree, path):
    is_numpy = isinstance(next(iter(tree.values())), np.ndarray)
    if format == "torch":
        import torch

        torch.save({name: torch.from_numpy(array) for name, array in tree.items()}, path)
    elif format == "safetensors":
        __import__("safetensors.numpy" if is_numpy else "safetensors.torch", fromlist=["save_file"]).save_file(
            tree, path
        )
    elif format == "npz":
        np.savez(path, **tree)
    elif format == "orbax":
        import orbax.checkpoint as ocp

        ocp.PyTreeCheckpointer().save(path, tree)
    else:
        with open(path, "wb") as file:
            if format == "flax":
                import flax.serialization

                file.write(flax.serialization.msgpack_serialize(tree, in_place=True))
            elif format == "trax":
                pickle.dump({"step": 1, "weights": tree, "slots": [], "opt_params": {}}, file)
            else:
                pickle.dump(tree, file, 5)


def main(command, *words):
    if command == "make":
        random = np.random.default_rng(0)
        tree = {name: random.standard_normal(shape, np.float32) for name, shape in shapes(words[0]).items()}
        save(words[1], tree, words[2])
        return
    tree = load(*words[:2])
    if command == "load" and words[0] == "torch":  # mapping a file reads nothing
        tree = {name: tensor.clone().numpy() for name, tensor in tree.items()}
    if words[4:]:
        tree = {name: tensor.bfloat16() for name, tensor in tree.items()}
    if command == "convert":
        save(words[2], tree, words[3])


if __name__ == "__main__":
    main(*sys.argv[1:])
