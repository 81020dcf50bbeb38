"""`merge`: filling what the source lacks from another checkpoint."""

from __future__ import annotations

from typing import Any

from ckport import Checkpoint, Error, Kind, Node, Path, Tensor, Transform, argument, note, path_text, quote_path

from ...messages import listed
from ..common import exists, from_nodes
from ..lora import has_lora_names
from .pairing import MOST_LISTED, shared_subtrees, source_name


def merge(other: Checkpoint, *, at: Path = (), step: str | None = None) -> Transform:
    """Fill the paths that the source lacks from OTHER, and report them. What the source has stays as it is.

    at= limits it to one subtree; step= is the other's step.

    Example: -t 'merge fresh_init.msgpack'
    """

    def apply(ckpt: Checkpoint) -> Checkpoint:
        if has_lora_names(other) and not has_lora_names(ckpt):
            _point_to_lora(ckpt, other)
        root, theirs = shared_subtrees(ckpt, other, at)
        tree, filled = theirs.to_nodes(), [root]
        if exists(ckpt, root):
            filled.clear()
            tree = _filled(ckpt.subtree(root).to_nodes(), tree, root, filled)
        result = ckpt.graft(root, from_nodes(tree, ckpt))
        leaves = [path for path in result if path not in ckpt]
        names = leaves if len(leaves) <= MOST_LISTED else filled
        note(
            f"merge filled from {source_name(other)}: {listed(names, MOST_LISTED) or 'nothing, as nothing is missing'}."
        )
        return result

    return apply


def _point_to_lora(ckpt: Checkpoint, adapter: Checkpoint) -> None:
    """Only a model that PEFT has wrapped has any use for the adapter's own names."""
    remedy = f"To merge it into the weights, pass {argument('transforms', f'lora {source_name(adapter)}')}."
    ours, theirs = (any(path_text(path).startswith("base_model") for path in each.tensors) for each in (ckpt, adapter))
    if theirs and not ours:
        raise Error("that is a LoRA adapter, and merge would only put its tensors beside the model's", remedy=remedy)
    note(f"merge put the adapter's tensors beside the model's. {remedy}")


def _filled(ours: Any, theirs: Any, path: Path, filled: list[Path]) -> Any:
    """Our tree with what only theirs has, whose paths are added to `filled`."""
    if isinstance(ours, Node) and isinstance(theirs, Node):
        keys = {str(key): key for key in ours}
        merged = dict(ours)
        for key, child in theirs.items():
            if str(key) in keys:
                key = keys[str(key)]
                merged[key] = _filled(ours[key], child, (*path, key), filled)
            else:
                key = int(key) if ours.kind.is_sequence and str(key).isdecimal() else key
                merged[key] = child
                filled.append((*path, key))
        # A list or namedtuple that had become a dict, because it lacked a member, is whole again.
        if len(ours) < len(merged) and ours.kind == Kind() and merged.keys() == theirs.keys():
            return Node(theirs.kind, {key: merged[key] for key in theirs})
        return Node(ours.kind, merged)
    if any(isinstance(a, Node) and a and b is not None for a, b in [(ours, theirs), (theirs, ours)]):
        raise Error(
            f"{quote_path(path)} is a container in one checkpoint and a leaf in the other", remedy="Drop the source's."
        )
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.shape != theirs.shape:
        note(f"merge kept {quote_path(path)} as {ours}, though the other has {theirs}. To take that, drop it first.")
    return ours
