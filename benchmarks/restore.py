"""Orbax restoring one model onto a mesh of 8 devices: from its own checkpoint, and from those that ckport writes.

Orbax's own is saved in the sharding that is restored, which is its best case. The times are of `restore` alone.
"""

import argparse
import os
import shutil
import sys
import time
from pathlib import Path

from measure import CKPORT, Bench, once, row, table

SHARDINGS = {"rows": ("x",), "columns": (None, "x"), "both": ("y", "z")}
OURS = {"ckport": "orbax", "compress=zstd": "orbax compress=zstd", "ocdbt=false": "orbax ocdbt=false"}


def abstract_model(layers, sharding):
    """A transformer's weights, with 50 MB in each layer."""
    os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=8")
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    mesh = jax.make_mesh((4, 2), ("y", "z")) if sharding == "both" else jax.make_mesh((8,), ("x",))

    def array(*shape):
        spec = PartitionSpec(*SHARDINGS[sharding]) if len(shape) > 1 else PartitionSpec()
        return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, spec))

    block = {"qkv": (1024, 3072), "out": (1024, 1024), "up": (1024, 4096), "down": (4096, 1024)}
    layer = {name: {"kernel": array(*shape), "bias": array(shape[1])} for name, shape in block.items()}
    return {f"layer_{number}": layer for number in range(layers)}


def make(layers, sharding, path):
    model = abstract_model(layers, sharding)
    import jax
    import numpy as np
    import orbax.checkpoint as ocp

    random = np.random.default_rng(0)
    weights = jax.tree.map(lambda leaf: jax.device_put(random.standard_normal(leaf.shape, "f4"), leaf.sharding), model)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, weights)


def restore(layers, sharding, path, log):
    model = abstract_model(layers, sharding)
    import jax
    import orbax.checkpoint as ocp

    checkpointer, started = ocp.StandardCheckpointer(), time.perf_counter()
    jax.block_until_ready(checkpointer.restore(path, model))
    with open(log, "a") as file:
        print(time.perf_counter() - started, file=file)


def compare(bench, layers, sharding):
    home = bench.directory / "restore"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    paths = {name: home / f"checkpoint{number}" for number, name in enumerate(["own", *OURS])}
    once([sys.executable, __file__, "--make", layers, sharding, paths["own"]])
    for name, spec in OURS.items():
        once([*CKPORT, "convert", paths["own"], paths[name], "--to", spec])
    os.sync()
    restoring = [sys.executable, __file__, "--restore", layers, sharding]
    costs = bench.race({name: [*restoring, path, f"{path}.log"] for name, path in paths.items()})
    seconds = {name: min(map(float, Path(f"{path}.log").read_text().split())) for name, path in paths.items()}
    row(sharding, *(f"{seconds[name]:.2f} s, {costs[name].megabytes / 1000:.1f} GB" for name in paths))
    shutil.rmtree(home)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", help="where the checkpoints are written; it needs 200 MB for each layer")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    bench = Bench(arguments.directory, arguments.rounds)
    table("Sharded by", "Orbax's own", *OURS)
    for sharding in SHARDINGS:
        compare(bench, arguments.layers, sharding)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--make", layers, *words]:
            make(int(layers), *words)
        case ["--restore", layers, *words]:
            restore(int(layers), *words)
        case _:
            main()
