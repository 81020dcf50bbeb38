"""apax's two shapes of parameters: a model that gives forces holds the energy model as `energy_model`."""

from collections.abc import Callable
from typing import Any

from ckport import Checkpoint, Error, Node, Path, Transform, note

from ...messages import listed
from ..common import children, from_nodes

_LEVEL = "energy_model"


def energy_model() -> Transform:
    """Remove the energy_model level beneath `params`, in the optimizer's state too, so that an EnergyModel loads it.

    Without that level, nothing changes.

    Example: -t energy-model
    """

    def unwrapped(params: Node, path: Path) -> Any:
        if _LEVEL not in params:
            return params
        if others := [(*path, key) for key in params if key != _LEVEL]:
            note(f"energy-model left out {listed(others)}, which the energy model does not own.", loss=True)
        return params[_LEVEL]

    return _each_collection(unwrapped)


def energy_grad_model() -> Transform:
    """Add the energy_model level beneath `params`, in the optimizer's state too, for a model that gives forces.

    With that level, nothing changes.

    Example: -t energy-grad-model
    """
    return _each_collection(lambda params, _: params if _LEVEL in params else Node(params.kind, {_LEVEL: params}))


def _each_collection(change: Callable[[Node, Path], Any]) -> Transform:
    """Change each `params` collection: the model's, and those of the optimizer's trees that mirror it."""

    def apply(ckpt: Checkpoint) -> Checkpoint:
        found = []

        def walk(tree: Any, path: Path) -> Any:
            if not children(tree):
                return tree
            # A train state's `params` holds the variables, whose own `params` is the collection.
            if path[-1:] == ("params",) and not children(tree.get("params")):
                found.append(path)
                return change(tree, path)
            return Node(tree.kind, {key: walk(child, (*path, key)) for key, child in tree.items()})

        result = walk(ckpt.to_nodes(), ())
        if not found:
            raise Error(
                "it has no 'params' collection", remedy="If these are bare parameters, apply 'nest params' first."
            )
        return from_nodes(result, ckpt)

    return apply
