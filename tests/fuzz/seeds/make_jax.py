"""Writes the seeds of Equinox and T5X here."""

from pathlib import Path

import equinox as eqx
import flax.serialization
import jax.numpy as jnp
import numpy as np
import tensorstore


def main():
    here = Path(__file__).parent
    with open(here / "hyperparameters.eqx", "wb") as file:
        file.write(b'{"width": 2, "rates": [0.5, null]}\n')
        eqx.tree_serialise_leaves(file, [jnp.ones(2, "bfloat16"), jnp.ones(1, "float8_e4m3fn"), 3])

    metadata = {"chunks": [2], "compressor": {"id": "gzip"}, "shape": [2]}
    spec = {"driver": "zarr", "dtype": "uint16", "metadata": metadata}
    store = {"kvstore": {"driver": "file", "path": str(here / "t5x/target.w")}}
    tensorstore.open(spec | store, create=True, delete_existing=True).result().write(1).result()
    target = {"w": spec | {"kvstore": {"driver": "gcs"}, "path": "target.w"}}
    tree = {"version": 2, "optimizer": {"target": target, "state": {"step": np.int32(1)}}}
    (here / "t5x/checkpoint").write_bytes(flax.serialization.msgpack_serialize(tree))


if __name__ == "__main__":
    main()
