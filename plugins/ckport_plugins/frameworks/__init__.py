"""The built-in frameworks."""

import ckport


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    for name, bridge, summary in (
        ("jax", "Jax", "arrays, PRNG keys and every pytree: TrainState, FrozenDict, nnx.State"),
        ("torch", "Torch", "tensors, parameters and state_dicts"),
        ("tensorflow", "TensorFlow", "tensors and variables"),
    ):
        boxes = ["value"] if name == "jax" else []  # nnx.Param and its kin
        registry.add_framework(
            name, f"{__name__}.{name}:{bridge}", modules=[name], summary=summary, extra=name, boxes=boxes
        )
