"""torch's MultiheadAttention, whose query, key and value are the thirds of one weight."""

import math

from ckport import argument, note

from ...messages import listed
from .fused import Fusions, Part
from .names import Model, Name

#: Flax's own names first, and then those that people give to four dense layers.
_SPELLINGS = (
    ("query", "key", "value", "out"),
    ("q_proj", "k_proj", "v_proj", "out_proj"),
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("q", "k", "v", "out"),
    ("q", "k", "v", "o"),
)
_APART = ("q_proj_weight", "k_proj_weight", "v_proj_weight")  # where keys or values have a width of their own


def attention(torch: Model, flax: Model | None) -> Fusions:
    """Those of torch's attention layers that the Flax model has as four dense layers."""
    found = [name for name in torch.tensors if name[-1] in ("in_proj_weight", _APART[0])]
    if flax is None:
        if found:
            names = listed([torch.paths[name] for name in found], 1)
            note(f"Left {names} as torch has it: only a template ({argument('like')}) gives the number of heads.")
        return {}
    layers = {name[-2] for name in flax.tensors if name[1:]}
    spelling = next((each for each in _SPELLINGS if layers.issuperset(each)), None)
    if spelling is None or any(name[-1] == "in_proj_weight" for name in flax.tensors):
        return {}
    both_ways = ({**_fusions(name[:-1], spelling, fused=True), **_fusions(name[:-1], spelling)} for name in found)
    return {name: parts for fusions in both_ways for name, parts in fusions.items() if name in torch.tensors}


def merge_heads(flax: Model) -> tuple[Model, Fusions]:
    """Without a torch template: the model with plain matrices in Flax's attention layers, and what those become."""
    tensors, fusions = dict(flax.tensors), dict[Name, list[Part | None]]()
    for module in (name[:-2] for name in flax.tensors if name[-2:] == ("query", "kernel")):
        kernels = [(*module, layer, "kernel") for layer in _SPELLINGS[0]]
        shapes = [tensors[name].shape if name in tensors else () for name in kernels]
        if any(len(shape) != 3 for shape in shapes):
            continue
        width, *heads = shapes[0]
        if math.prod(heads) != width or shapes[3] != (*heads, width) or any([*s[1:]] != heads for s in shapes[:3]):
            continue  # torch's layer has no such sizes
        for kernel in kernels:
            tensors[kernel] = tensors[kernel].reshape((math.prod(tensors[kernel].shape) // width, width))
            if (bias := (*kernel[:-1], "bias")) in tensors:
                tensors[bias] = tensors[bias].reshape((width,))
        fusions |= _fusions(module, _SPELLINGS[0], fused=len(set(shapes[:3])) == 1)
    return Model(tensors, flax.paths), fusions


def _fusions(module: Name, spelling: tuple[str, ...], *, fused: bool = False) -> Fusions:
    *inputs, out = spelling
    weights: list[Part | None] = [Part((*module, layer, "weight")) for layer in inputs]
    apart = {(*module, leaf): [weight] for leaf, weight in zip(_APART, weights, strict=True)}
    return {
        **({(*module, "in_proj_weight"): weights} if fused else apart),
        (*module, "in_proj_bias"): [Part((*module, layer, "bias")) for layer in inputs],
        **{(*module, "out_proj", leaf): [Part((*module, out, leaf))] for leaf in ("weight", "bias")},
    }
