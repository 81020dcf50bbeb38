"""ALF's old parameters."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ckport import Checkpoint, Error, Node, Path, Tensor, Transform, note, quote_path

from ..common import map_nodes

_OLD_FC = re.compile(r"\._linear\.(weight|bias)\Z")
_FC_LAYERS = re.compile(r"(?<![^.])_fc_layers(?=\.\d+\.)")
# Only the categorical network wraps its layer. The others' are `_means_projection_layer` and the like.
_PROJECTION = re.compile(r"(?<![^.])_projection_layer(?=\.(_weight|_bias)\Z)")
#: What an old EncodingNetwork ran before its FC layers. Today's has them in the same list, so the numbers shift.
_EARLIER_PARTS = ("_img_encoding_net.", "_input_preprocessor_modules.")


def alf_legacy(*, networks: bool = False) -> Transform:
    """Do what ALF does to an old checkpoint as it loads it. A newer checkpoint stays as it is.

    X._linear.weight and X._linear.bias become X._weight and X._bias, and X._log_alpha of shape (1,) becomes a scalar.
    networks=true adds the later renames that ALF does not handle: an EncodingNetwork's _fc_layers become _nets,
    and a categorical _projection_layer becomes _projection_layer._module.

    Example: -t 'alf-legacy networks=true'
    """

    def apply(ckpt: Checkpoint) -> Checkpoint:
        ckpt = map_nodes(ckpt, partial(_each_state_dict, _with_new_layers))
        if networks:
            return map_nodes(ckpt, partial(_each_state_dict, _with_new_networks))
        if any(_FC_LAYERS.search(str(part)) for path in ckpt.tensors for part in path):
            note("ALF has since renamed _fc_layers. For a version of 2024, use 'alf-legacy networks=true'.")
        return ckpt

    return apply


def _each_state_dict(change: Callable[[Node, Path], Node], tree: Any, path: Path = ()) -> Any:
    """Any container may be one, since the tree may be a step, one module, or either under other names."""
    if not isinstance(tree, Node):
        return tree
    children = {key: _each_state_dict(change, child, (*path, key)) for key, child in tree.items()}
    return change(Node(tree.kind, children), path)


def _with_new_layers(state: Node, path: Path) -> Node:
    kept, changed = {}, {}
    for key, value in state.items():
        if isinstance(value, Tensor) and _OLD_FC.search(str(key)):
            changed[_unused(_OLD_FC.sub(r"._\1", key), key, state, path)] = value
        elif isinstance(value, Tensor) and str(key).endswith("._log_alpha") and value.shape == (1,):
            changed[key] = value.reshape(())
        else:
            kept[key] = value
    return Node(state.kind, kept | changed)  # ALF too moves what it changes to the end


def _with_new_networks(state: Node, path: Path) -> Node:
    renamed = Node(state.kind)
    for key, value in state.items():
        new = key
        if isinstance(key, str) and isinstance(value, Tensor):
            _refuse_shifted_layers(key, state, path)
            new = _FC_LAYERS.sub("_nets", key)
            if _is_plain_projection(key, value):
                new = _PROJECTION.sub("_projection_layer._module", new)
        renamed[key if new == key else _unused(new, key, state, path)] = value
    return renamed


def _is_plain_projection(key: str, tensor: Tensor) -> bool:
    """A parallel network's layer, which has one more axis, was never wrapped."""
    match = _PROJECTION.search(key)
    return match is not None and len(tensor.shape) == (2 if match[1] == "_weight" else 1)


def _refuse_shifted_layers(key: str, state: Node, path: Path) -> None:
    for match in _FC_LAYERS.finditer(key):
        earlier = tuple(key[: match.start()] + part for part in _EARLIER_PARTS)
        if found := next((other for other in state if str(other).startswith(earlier)), None):
            raise Error(
                f"the number of {quote_path((*path, key))} among _nets depends on the network's configuration, since "
                f"'{found}' comes before it",
                remedy="Rename that network's keys first, with the transform rename.",
            )


def _unused(new: str, old: str, state: Node, path: Path) -> str:
    if new in state:
        raise Error(f"{quote_path((*path, old))} would replace {quote_path((*path, new))}", remedy="Drop one of them.")
    return new
