"""The names of the variables of Keras's own layers, which Keras 3 saves only by position."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from ckport import Tensor, dtypes

_LINEAR = ("kernel", "bias")
_RECURRENT = ("kernel", "recurrent_kernel", "bias")
#: By the class, in snake case: all the variables that it can have, in the order that it saves them.
_VARIABLES: dict[str, tuple[str, ...]] = {
    "dense": _LINEAR,
    "einsum_dense": _LINEAR,
    **{f"conv{rank}d{kind}": _LINEAR for rank in (1, 2, 3) for kind in ("", "_transpose")},
    **{f"depthwise_conv{rank}d": _LINEAR for rank in (1, 2)},
    **{f"separable_conv{rank}d": ("depthwise_kernel", "pointwise_kernel", "bias") for rank in (1, 2)},
    **{f"{kind}_cell": _RECURRENT for kind in ("simple_rnn", "lstm", "gru", "conv_lstm")},
    "embedding": ("embeddings",),
    "reversible_embedding": ("embeddings", "reverse_embeddings"),
    "batch_normalization": ("gamma", "beta", "moving_mean", "moving_variance"),
    "layer_normalization": ("gamma", "beta"),
    "group_normalization": ("gamma", "beta"),
    "rms_normalization": ("scale",),
    "normalization": ("mean", "variance", "count"),
    "p_re_lu": ("alpha",),
}
#: The variables that a layer may lack, each with the key of its config that says so, if one does.
_OPTIONAL = {"bias": "use_bias", "gamma": "scale", "beta": "center", "reverse_embeddings": None}
#: The classes of the layers that a layer keeps in its attributes, which no file records.
_PROJECTIONS = {
    f"{private}{role}_dense": "einsum_dense"
    for private in ("", "_")
    for role in ("query", "key", "value", "output", "gate")
}
SUBLAYERS: dict[str, Mapping[str, str]] = {
    "multi_head_attention": _PROJECTIONS,
    "grouped_query_attention": _PROJECTIONS,
    **{kind: {"cell": f"{kind}_cell"} for kind in ("simple_rnn", "lstm", "gru")},
    **{f"conv_lstm{rank}d": {"cell": "conv_lstm_cell"} for rank in (1, 2, 3)},
}


def likely_kind(name: str, variables: Sequence[Any]) -> str | None:
    """For a layer in a subclassed model's attribute, whose class is not saved. An unnamed one is called after it."""
    if name in _VARIABLES:
        return name
    match [each.shape if isinstance(each, Tensor) else None for each in variables]:
        case [(*_, inputs, outputs), (size,)] if size in (outputs, inputs, inputs * outputs):
            return "dense"  # convolutions have the same names; the transposed and depthwise ones have those sizes
        case [(_,) as first, second] if first == second:
            return "layer_normalization"
        case [(_,) as first, *others] if others == [first] * 3:
            return "batch_normalization"
    return None


def variable_names(kind: str | None, config: Mapping[str, Any], variables: Sequence[Any]) -> list[str]:
    """A variable keeps its index unless all the sets of variables that fit the layer agree on its name."""
    possible = _VARIABLES.get(kind or "", ())
    if config.get("rms_scaling"):  # it overrules `scale` and `center`
        config = {"scale": True, "center": False}
    required = {name for name in possible if name not in _OPTIONAL or config.get(_OPTIONAL[name] or "") is True}
    allowed = [name for name in possible if config.get(_OPTIONAL.get(name) or "") is not False]
    fitting = [
        names
        for names in combinations(allowed, len(variables))
        if required.issubset(names) and all(map(_can_be, variables, names))
    ]
    choices = [{names[index] for names in fitting} for index in range(len(variables))]
    return [names.pop() if len(names) == 1 else str(index) for index, names in enumerate(choices)]


def _can_be(variable: Any, name: str) -> bool:
    """A quantized layer has other variables, and integers among them."""
    if not isinstance(variable, Tensor) or dtypes.is_float(variable.dtype) == (name == "count"):
        return False
    return len(variable.shape) >= 2 or not name.endswith(("kernel", "embeddings"))
