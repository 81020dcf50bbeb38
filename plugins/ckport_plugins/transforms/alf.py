"""ALF's old parameters."""

import re
from typing import Any

from ckport import Error, Node, Path, Tensor, Transform, quote_path

from .common import map_nodes

_OLD_FC = re.compile(r"\._linear\.(weight|bias)\Z")


def alf_legacy() -> Transform:
    """Do what ALF does to an old checkpoint as it loads it. A newer checkpoint stays as it is.

    X._linear.weight and X._linear.bias become X._weight and X._bias, and X._log_alpha of shape (1,) becomes a scalar.

    Example: -t alf-legacy
    """
    return lambda ckpt: map_nodes(ckpt, _updated)


def _updated(tree: Any, path: Path = ()) -> Any:
    if not isinstance(tree, Node):
        return tree
    kept, changed = {}, {}
    for key, value in tree.items():
        if isinstance(value, Tensor) and _OLD_FC.search(str(key)):
            new = _OLD_FC.sub(r"._\1", key)
            if new in tree:
                raise Error(f"{quote_path((*path, key))} would replace {quote_path((*path, new))}. Drop one of them.")
            changed[new] = value
        elif isinstance(value, Tensor) and str(key).endswith("._log_alpha") and value.shape == (1,):
            changed[key] = value.reshape(())
        else:
            kept[key] = _updated(value, (*path, key))
    return Node(tree.kind, kept | changed)  # ALF too moves what it changes to the end
