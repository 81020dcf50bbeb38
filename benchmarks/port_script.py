"""The ports of ports.py as they are done without ckport: load all of it, change it with torch, and save.

Usage: port_script.py make SAFETENSORS ORBAX
       port_script.py JOB SOURCE TARGET
"""

import os
import sys

DEPTH = 16
#: A Llama of 1.7 GB in bfloat16.
OUTER = {"embed": (32000, 2048), "head_proj": (32000, 2048)}
LAYER = {
    **dict.fromkeys(("q_proj", "o_proj"), (2048, 2048)),
    **dict.fromkeys(("k_proj", "v_proj"), (256, 2048)),
    **dict.fromkeys(("gate_proj", "up_proj"), (5632, 2048)),
    "down_proj": (2048, 5632),
}


def transpose(weights):
    return {name: each.T.contiguous() if name.endswith("_proj") else each for name, each in weights.items()}


def scan(weights):
    import torch

    scanned = transpose({name: weights[name] for name in OUTER})
    for name in LAYER:
        scanned[f"layers.{name}"] = torch.stack([weights[f"layers.{n}.{name}"].T for n in range(DEPTH)], dim=1)
    return scanned


def unscan(source):
    import jax
    import numpy as np
    import orbax.checkpoint as ocp
    import torch

    def as_torch(array):
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)

    checkpointer = ocp.PyTreeCheckpointer()
    shapes = checkpointer.metadata(source).item_metadata.tree
    on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
    weights = jax.tree.map(as_torch, checkpointer.restore(source, restore_args=on_host))
    for name, stack in weights.pop("layers").items():
        weights |= {f"layers.{n}.{name}": layer for n, layer in enumerate(stack.unbind(1))}
    return transpose(weights)


def make(flat_file, scanned_directory):
    """The model as Hugging Face keeps it, and as MaxText does: scanned on axis 1, over a mesh of 4 by 2."""
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
    import jax
    import orbax.checkpoint as ocp
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    shapes = OUTER | {f"layers.{n}.{name}": shape for n in range(DEPTH) for name, shape in LAYER.items()}
    weights = {name: torch.normal(0, 0.02, shape).bfloat16() for name, shape in shapes.items()}
    save_file(weights, flat_file)
    mesh = jax.make_mesh((4, 2), ("rows", "columns"))
    tree = {"layers": {}}
    for name, tensor in scan(weights).items():
        axes = ("rows", None, "columns") if tensor.ndim == 3 else ("rows", "columns")
        array = tensor.view(torch.uint16).numpy().view(jax.numpy.bfloat16)
        parent = tree["layers"] if name.startswith("layers.") else tree
        parent[name.removeprefix("layers.")] = jax.device_put(array, jax.NamedSharding(mesh, jax.P(*axes)))
    ocp.PyTreeCheckpointer().save(scanned_directory, tree)


def port(job, source, target):
    import torch
    from safetensors.torch import load_file, save_file

    dtypes = {"float16": torch.float16, "float8": torch.float8_e4m3fn}
    if job == "unscan":
        weights = unscan(source)
    elif job in dtypes:
        weights = {name: each.to(dtypes[job]) for name, each in load_file(source).items()}
    else:
        weights = {"transpose": transpose, "scan": scan}[job](load_file(source))
    save_file(weights, target)


if __name__ == "__main__":
    command, *places = sys.argv[1:]
    places = map(os.path.abspath, places)
    if command == "make":
        make(*places)
    else:
        port(command, *places)
