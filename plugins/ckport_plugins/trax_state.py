"""Recognising the layouts of Trax's training state, for its format and its transform.

    tuple   ((weights, slots, opt_params), step, History, state)     1.0, 1.1; from 1.1, weights is [model, loss]
    dict    {step, weights, loss_weights, slots, opt_params, …}      1.2
    flat    {step, flat_weights, flat_state, …}                      from 1.3; only the model's code can nest it again
    ppo3    ((weights, slots, opt_params), state, total_opt_step)    PPO 1.0
    ppo4    the same, and a History                                  PPO 1.1 and 1.2

`shards` (1.3.7) and `sidecars` (from 1.3.8) are flat, with the weights in files of their own.
"""

from typing import Literal

from ckport import Checkpoint, Empty, Path

from .tensors import integer

Layout = Literal["tuple", "dict", "flat", "shards", "sidecars", "ppo3", "ppo4"]


def shape_of(ckpt: Checkpoint) -> Layout | None:
    """The layout that a tree has, if it is one of Trax's."""
    keys = ckpt.children()
    if "flat_weights" in keys:
        return "flat"
    if {"step", "weights", "slots", "opt_params"} <= set(keys):
        return "dict"
    layout = _positional_layout(ckpt)
    if layout is None or keys != list(range(len(keys))):
        return None
    params = (0, ckpt.children((0,))[2])
    is_dict = isinstance(ckpt.get(params), Empty) or any(isinstance(key, str) for key in ckpt.children(params))
    return layout if is_dict else None


def weights_path(ckpt: Checkpoint) -> Path:
    """Where the weights lie, also in a state that has been through another format; the root if it is no state."""
    keys = ckpt.children()
    for key in ("flat_weights", "weights"):
        if key in keys:
            return (key,)
    return () if _positional_layout(ckpt) is None else (keys[0], ckpt.children((keys[0],))[0])


def _positional_layout(ckpt: Checkpoint) -> Layout | None:
    keys = ckpt.children()
    if len(keys) not in (3, 4) or len(ckpt.children((keys[0],))) != 3:
        return None
    if len(keys) == 4 and integer(ckpt.get((keys[1],))) is not None:
        return "tuple"
    if integer(ckpt.get((keys[2],))) is None:
        return None
    return "ppo3" if len(keys) == 3 else "ppo4"
