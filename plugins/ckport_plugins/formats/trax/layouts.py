"""The ways between the layouts of Trax's training state."""

from dataclasses import dataclass
from typing import Any

from ckport import Checkpoint, Error, Kind, Node, Tensor, argument, note

from ...tensors import integer
from ...trax_state import Layout, shape_of

FLAT = ("flat", "shards", "sidecars")
PPO = ("ppo3", "ppo4")
PAIRS, SIDECARS = "Oct-28-2020", "Mar-10-2021"  # the version_timestamp of 1.3.7, and of all later ones


def step_path(shape: Layout | None) -> tuple[str | int] | None:
    """PPO's step is its epoch, which is only in the file's name."""
    if shape is None or shape in PPO:
        return None
    return (1,) if shape == "tuple" else ("step",)


def step_of(ckpt: Checkpoint) -> int | None:
    path = step_path(shape_of(ckpt))
    return None if path is None else integer(ckpt.get(path))


@dataclass
class _State:
    weights: Any
    state: Any = ()
    loss: tuple[Any, Any] | None = None  # the loss layer's weights and state
    slots: Any = ()
    opt_params: Any = None
    step: Any = 0
    history: Any = None


def rearrange(ckpt: Checkpoint, layout: Layout) -> Checkpoint:
    """The same training state in another layout. A tree that is in none is taken for a model's weights."""
    shape, root = shape_of(ckpt), ckpt.to_nodes()
    if shape == "flat" and layout not in FLAT:
        raise Error(f"flat weights cannot become layout={layout}: only the model's code knows their nesting.")
    if shape == "flat":
        _check_flat(root)
    if shape != layout and shape != "flat":
        root = _compose(_decompose(root, shape, ckpt.metadata.step or 0), layout)
    if layout == "sidecars":
        root = _for_loop(root)
    elif layout == "shards":
        root["version_timestamp"] = PAIRS
    return Checkpoint.from_tree(root, metadata=ckpt.metadata)


def _check_flat(root: Node) -> None:
    for key in ("flat_weights", "slots_per_task"):
        if key in root and not isinstance(root[key], Node):
            raise Error(
                f"'{key}' is no list, as when it stands for sidecar files",
                remedy=f"Read the source with {argument('src_format', 'trax')}.",
            )


def with_bfloat16_pairs(ckpt: Checkpoint) -> Checkpoint:
    """A flat state stamped as 1.3.7's, the one version whose Loop has bfloat16 weights in the pickle itself."""
    has_bfloat16 = any(path[0] == "flat_weights" and each.dtype == "bfloat16" for path, each in ckpt.tensors.items())
    if not has_bfloat16 or ckpt.get(("version_timestamp",)) in (None, PAIRS):
        return ckpt
    note("The bfloat16 weights were written as the Loop of Trax 1.3.7 has them. For a later one, pass layout=sidecars.")
    return ckpt.replace({**ckpt, ("version_timestamp",): PAIRS})


def _decompose(root: Any, shape: Layout | None, step: float) -> _State:
    if shape is None:
        return _State(root, step=step)
    if shape == "dict":
        known = {"step", "weights", "loss_weights", "slots", "opt_params", "history", "version_timestamp"}
        if others := root.keys() - known - {"state", "loss_state", "model_state"}:
            note(f"The entries {sorted(map(str, others))} have no place in that layout, and were left out.", loss=True)
        weights = (root["weights"], root["loss_weights"]) if "loss_weights" in root else root["weights"]
        state = root["model_state"] if "model_state" in root else (root.get("state", ()), root.get("loss_state", ()))
        found = _State(weights, state, None, root["slots"], root["opt_params"], root["step"], root.get("history"))
    else:
        weights, slots, params = root[0].values()
        step, state, history = (root[1], root[3], root[2]) if shape == "tuple" else (root[2], root[1], root.get(3))
        found = _State(weights, state, None, slots, params, step, history)
    if shape not in PPO and _ends_in_loss(found.weights) and _ends_in_loss(found.state):
        found.weights, found.state, found.loss = found.weights[0], found.state[0], (found.weights[1], found.state[1])
    elif shape == "dict" and "loss_weights" in root:
        raise Error("its loss layer has weights of its own, which the other layouts cannot keep apart.")
    return found


def _ends_in_loss(pair: Any) -> bool:
    is_pair = isinstance(pair, tuple) or (isinstance(pair, Node) and pair.kind.is_sequence and len(pair) == 2)
    return is_pair and not any(isinstance(leaf, Tensor) for leaf in leaves(pair[1]))


def _compose(it: _State, layout: Layout) -> dict[Any, Any] | tuple[Any, ...]:
    module = "trax.supervised.history" if layout in FLAT else "trax.history"
    history = Node(Kind("object", f"{module}.History"), _history_fields(it.history))
    params, (loss_weights, loss_state) = it.opt_params or {}, it.loss or ((), ())
    if layout == "ppo3" and leaves(it.history):
        note("The history has no place in layout=ppo3, and was left out.", loss=True)
    if layout in PPO:
        ppo3 = (it.weights, it.slots, params), it.state, it.step
        return ppo3 if layout == "ppo3" else (*ppo3, history)
    if layout == "tuple":
        return (([it.weights, loss_weights], it.slots, params), it.step, history, [it.state, loss_state])
    shared = {"slots": it.slots, "opt_params": params, "history": history}
    if layout == "dict":
        weights = {"step": it.step, "weights": it.weights, "loss_weights": loss_weights}
        return {**weights, **shared, "state": it.state, "loss_state": loss_state, "version_timestamp": "Jan-13-2020"}
    flat = {"step": it.step, "flat_weights": leaves(it.weights), "flat_state": leaves(it.state)}
    return {**flat, **shared, "input_signature": None, "version_timestamp": "Jun-18-2020"}


def _for_loop(root: dict[Any, Any]) -> dict[Any, Any]:
    """What the Loop of 1.3.8 expects: a flat list of slots for each task, and the history as a dict."""
    tasks = root["slots_per_task"].values() if "slots_per_task" in root else [root.pop("slots", ())]
    history = _history_fields(root.get("history"))
    changes = {"slots_per_task": [leaves(slots) for slots in tasks], "history": history, "version_timestamp": SIDECARS}
    return {**root, "flat_weights": leaves(root["flat_weights"]), **changes}


def _history_fields(history: Any) -> dict[Any, Any]:
    if history is not None and not isinstance(history, dict):
        raise Error(f"its history is {history!r}, where Trax has a History", remedy="Drop it with a transform.")
    return dict(history or {"_values": {}})


def leaves(tree: Any) -> list[Any]:
    """Depth first, without what is empty, as Trax flattens."""
    if isinstance(tree, dict | list | tuple):
        return [leaf for child in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(child)]
    return [] if tree is None else [tree]
