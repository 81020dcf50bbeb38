"""Pre-Linen Flax's names.

`flax.nn` numbered a module's unnamed submodules with one counter (Conv_0, BatchNorm_1, Conv_2). Linen has a counter
for each class (Conv_0, BatchNorm_0, Conv_1).
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ckport import Checkpoint, Error, Kind, Node, Path, Transform, note

from ...messages import listed
from ..common import children, map_nodes

_NUMBERED = re.compile(r"(.*)_(\d+)$")
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")
_FROZEN_DICT = Kind("dict", "flax.core.frozen_dict.FrozenDict")


def pre_linen(path: Path = ()) -> Transform:
    """Renumber the keys beneath PATH as Flax's `convert_pre_linen` does: NAME_N counts from 0 for each NAME.

    That also renumbers layers that were named by hand, such as layer_1 and layer_3, so apply it only to old trees.

    Example: -t 'pre-linen optimizer'
    """

    def apply(ckpt: Checkpoint) -> Checkpoint:
        result = map_nodes(ckpt, renumbered, path)
        if whole_paths := [old for old in ckpt if old not in result and any(str(key)[:1] == "/" for key in old)]:
            note(
                f"pre-linen cannot give the statistics at {listed(whole_paths, 1)} the names of their layers, since "
                "their keys are whole paths. To keep them, use linen-variables or optim-to-optax instead."
            )
        return result

    return apply


def dopamine_linen() -> Transform:
    """Renumber a pre-Linen bundle's online and target networks, and wrap each in a FrozenDict with `params`.

    A network that has `params` is Linen's already, and stays as it is.

    Example: -t dopamine-linen
    """

    def apply(ckpt: Checkpoint) -> Checkpoint:
        networks = [key for key in ("online_params", "target_params") if ckpt.children((key,))]
        if not networks:
            raise Error("it has neither 'online_params' nor 'target_params', so it is not the bundle of a JAX agent.")
        for key in networks:
            if "params" not in ckpt.children((key,)):
                ckpt = map_nodes(ckpt, lambda tree: Node(_FROZEN_DICT, {"params": renumbered(tree)}), (key,))
        return ckpt

    return apply


def renumbered(tree: Any, guide: Any = None) -> Any:
    """`tree` with the names that Linen gives to the keys of `guide`, by default its own. Lists are not entered."""
    guide = tree if guide is None else guide
    if not isinstance(tree, Node) or tree.kind.is_sequence:
        return tree
    names = _linen_names(children(guide)) if tree.kind.base == "dict" else {}  # a class's fields are not submodules
    keys = [*(key for key in names if key in tree), *(key for key in tree if key not in names)]
    return Node(tree.kind, [(names.get(key, key), renumbered(tree[key], children(guide).get(key, ()))) for key in keys])


def _linen_names(keys: Iterable[object]) -> dict[object, str]:
    """Each string key's new name, in natural order."""
    names: dict[object, str] = {}
    counts = Counter[str]()
    for key in sorted((key for key in keys if isinstance(key, str)), key=_natural):
        names[key] = key
        if match := _NUMBERED.match(key):
            names[key] = f"{match[1]}_{counts[match[1]]}"
            counts[match[1]] += 1
    return names


def _natural(key: str) -> list[str | float]:
    """Flax's order, in which a number is a float with its sign and exponent."""
    return [float(piece) if index % 2 else piece for index, piece in enumerate(_NUMBER.split(key))]
