"""A dense layer after a flattened convolution: the one difference between torch and Flax that no shape shows."""

from collections.abc import Mapping

from ckport import Path, note, quote_path

from .layouts import Layout, Shape
from .names import Name


def warn_of_flattening(
    decided: Mapping[Name, Layout], shapes: Mapping[Name, Shape], paths: Mapping[Name, Path]
) -> None:
    """Note each dense layer whose input is some convolution's channels many times over, and no other layer's output.

    `shapes` are torch's.
    """
    outputs, inputs = {}, {}
    for name, layout in decided.items():
        if layout.kind != "norm":
            axis = 1 if layout.outputs is None else layout.outputs
            outputs[name], inputs[name] = shapes[name][axis], shapes[name][1 - axis]
    convolutions = [name for name in outputs if len(shapes[name]) > 2]
    dense = [name for name in outputs if len(shapes[name]) == 2]
    consumed = {inputs[name] for name in convolutions}
    last = [name for name in convolutions if outputs[name] not in consumed] or convolutions
    for name in (name for name in dense if decided[name].leaf == "kernel"):
        width = inputs[name]
        feeders = [each for each in last if 1 < outputs[each] < width and width % outputs[each] == 0]
        if feeders and not any(outputs[other] == width for other in (*last, *dense) if other != name):
            channels = max(outputs[each] for each in feeders)
            note(
                f"{quote_path(paths[name])} has {width} inputs, which may be a convolution's {channels} channels at "
                f"{width // channels} positions. If so, the Flax model must flatten with the channels first, as torch "
                "does: `jnp.moveaxis(x, -1, 1).reshape(len(x), -1)`. Otherwise the two compute different things."
            )
