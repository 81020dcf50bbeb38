"""Between a torch state_dict and Flax variables."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal

from ckport import Checkpoint, Context, Path, Tensor, Transform, note

from ..common import listed
from .deciding import Patterns, Weight, decide
from .layouts import Layout
from .names import (
    Name,
    Names,
    assemble,
    flax_names,
    has_collections,
    is_statistic,
    pair,
    require_model,
    torch_names,
)

_WEIGHTS = ("kernel", "embedding", "scale")
_STATISTICS = {"running_mean": "mean", "running_var": "var"}
_COUNTER = "num_batches_tracked"


def torch_to_flax(
    *,
    linear: Patterns = None,
    conv1d: Patterns = None,
    embedding: Patterns = None,
    conv: Patterns = None,
    conv_transpose: Patterns = None,
    transpose_kernel: Patterns = None,
    norm: Patterns = None,
    counters: Literal["drop", "keep"] = "drop",
    context: Context,
) -> Transform:
    """Turn a torch state_dict into Flax variables: names, layouts, and BatchNorm's statistics in batch_stats.

    With --like, each tensor goes where the template has it, in Linen or NNX. A file does not say what kind of layer
    a weight belongs to. Where neither the template nor the bias does, as for a square weight, it is refused until an
    option names it. conv1d= is GPT-2's Conv1D; conv= covers Conv1d to Conv3d; transpose_kernel= is a ConvTranspose
    that has that flag in Flax. Flax has no num_batches_tracked, so it is dropped unless counters=keep.

    Example: -t 'torch-to-flax conv=** conv_transpose=decoder.up*' --like init.msgpack
    """
    options = {"linear": linear, "conv1d": conv1d, "embedding": embedding, "norm": norm}
    options |= {"conv": conv, "conv_transpose": conv_transpose, "transpose_kernel": transpose_kernel}
    like = context.like

    def apply(ckpt: Checkpoint) -> Checkpoint:
        ours = torch_names(ckpt)
        require_model(ckpt, ours, "subtree state_dict")
        collections = like is None or has_collections(like)
        theirs = {} if like is None else flax_names(like, collections=collections)
        pairs = _pair(ours, theirs)
        wanted = {name: like.tensors[theirs[other]].shape for name, other in pairs.items()} if like else {}
        left_out = _without_a_place(ckpt, ours, pairs, counters)
        weights = [
            Weight(
                name=name,
                path=path,
                other_name=pairs.get(name),
                torch=ckpt.tensors[path].shape,
                flax=wanted.get(name),
                leaf=pairs[name][-1] if name in pairs else None,
                bias=_bias(ckpt, ours, name),
            )
            for name, path in ours.items()
            if name[-1] == "weight" and name not in left_out and (name not in pairs or pairs[name][-1] in _WEIGHTS)
        ]
        decided = decide(weights, options, to_flax=True, has_template=like is not None)

        def new_path(name: Name) -> Path:
            if name in pairs:
                return theirs[pairs[name]]
            leaf = decided[name].leaf if name in decided else _STATISTICS.get(name[-1], name[-1])
            collection = "batch_stats" if name[-1] in (*_STATISTICS, _COUNTER) else "params"
            return (*[collection] * collections, *name[:-1], leaf)

        kept = {name: ckpt.tensors[path] for name, path in ours.items() if name not in left_out}
        moved = _moved(kept, decided, wanted, to_flax=True)
        return assemble(ckpt, ((new_path(name), tensor) for name, tensor in moved.items()), like)

    return apply


def flax_to_torch(
    *,
    linear: Patterns = None,
    conv1d: Patterns = None,
    embedding: Patterns = None,
    conv: Patterns = None,
    conv_transpose: Patterns = None,
    transpose_kernel: Patterns = None,
    norm: Patterns = None,
    context: Context,
) -> Transform:
    """Turn Linen variables, bare parameters or an NNX state into a torch state_dict; the inverse of torch-to-flax.

    It takes the same options, and likewise refuses a square kernel that none of them names. With --like, the names
    are the template's, a weight that the template ties to another is tied again, and num_batches_tracked, which
    Flax lacks, is taken from the template.

    Example: -t 'flax-to-torch linear=**' --like model.pt
    """
    options = {"linear": linear, "conv1d": conv1d, "embedding": embedding, "norm": norm}
    options |= {"conv": conv, "conv_transpose": conv_transpose, "transpose_kernel": transpose_kernel}
    like = context.like

    def apply(ckpt: Checkpoint) -> Checkpoint:
        ours = flax_names(ckpt, collections=has_collections(ckpt))
        require_model(ckpt, ours, "drop step opt_state", "subtree params")
        theirs = {} if like is None else torch_names(like)
        pairs = {own: other for other, own in _pair(theirs, ours).items()}
        wanted = {name: like.tensors[theirs[other]].shape for name, other in pairs.items()} if like else {}
        names = {name: pairs.get(name) or _as_in_torch(name, ours) for name in ours}
        weights = [
            Weight(
                name=name,
                path=path,
                other_name=pairs.get(name),
                torch=wanted.get(name),
                flax=ckpt.tensors[path].shape,
                leaf=name[-1],
                bias=_bias(ckpt, ours, name),
            )
            for name, path in ours.items()
            if name[-1] in _WEIGHTS and names[name][-1] == "weight"
        ]
        decided = decide(weights, options, to_flax=False, has_template=like is not None)
        moved = _moved({name: ckpt.tensors[path] for name, path in ours.items()}, decided, wanted, to_flax=False)
        placed = [(theirs[pairs[name]] if name in pairs else (".".join(names[name]),), moved[name]) for name in ours]
        return assemble(ckpt, [*placed, *(_only_in_torch(dict(placed), theirs, like) if like else ())], like)

    return apply


def _as_in_torch(name: Name, names: Names) -> Name:
    *layer, leaf = name
    if leaf == next((each for each in _WEIGHTS if (*layer, each) in names), None):
        return (*layer, "weight")
    return (*layer, f"running_{leaf}") if is_statistic(name, names) else name


def _pair(torch: Names, flax: Names) -> dict[Name, Name]:
    """The Flax name of each torch name. A parameter that both call `scale` is that, and not a norm's weight."""
    pairs = pair(torch, {name: name for name in flax})
    taken = set(pairs.values())
    rest = {name: path for name, path in flax.items() if name not in taken}
    return pairs | pair(
        (name for name in torch if name not in pairs), {name: _as_in_torch(name, rest) for name in rest}
    )


def _bias(ckpt: Checkpoint, names: Names, weight: Name) -> tuple[int, ...] | None:
    path = names.get((*weight[:-1], "bias"))
    return None if path is None else ckpt.tensors[path].shape


def _moved(
    tensors: Mapping[Name, Tensor],
    decided: Mapping[Name, Layout],
    wanted: Mapping[Name, tuple[int, ...]],
    *,
    to_flax: bool,
) -> dict[Name, Tensor]:
    """Each tensor in the other framework's layout. A tie stays one if both ends have the same layout."""
    made: dict[tuple[object, ...], Tensor] = {}
    moved = {}
    for name, tensor in tensors.items():
        layout, shape = decided.get(name), wanted.get(name)
        key = tensor, layout, shape
        if layout is not None and to_flax:
            fits = shape is not None and layout.links(tensor.shape, shape)
            tensor = _regrouped(layout.to_flax(tensor), shape if fits else None)
        elif layout is not None:
            fits = shape is not None and len(shape) == len(layout.axes) and layout.links(shape, tensor.shape)
            tensor = layout.to_torch(_regrouped(tensor, layout.flax_shape(shape or ()) if fits else None))
        elif name[-1] == "bias" and shape is not None and 1 in (len(shape), len(tensor.shape)):
            tensor = _regrouped(tensor, shape if math.prod(shape) == math.prod(tensor.shape) else None)
        moved[name] = made.setdefault(key, tensor)
    return moved


def _regrouped(tensor: Tensor, shape: tuple[int, ...] | None) -> Tensor:
    """With the heads of a DenseGeneral split or merged."""
    return tensor if shape is None or shape == tensor.shape else tensor.reshape(shape)


def _without_a_place(ckpt: Checkpoint, ours: Names, pairs: Mapping[Name, Name], counters: str) -> set[Name]:
    """BatchNorm's counters, and the second name of a tied weight that the template has once."""
    placed = {ckpt[ours[name]] for name in pairs}
    tied = [name for name in ours if name not in pairs and name[-1] != _COUNTER and ckpt[ours[name]] in placed]
    dropped = [name for name in ours if name not in pairs and name[-1] == _COUNTER and counters == "drop"]
    if tied:
        note(f"Left out {listed([ours[name] for name in tied], 1)}: the template has that tied weight under one name.")
    if dropped:
        note(f"Left out {listed([ours[name] for name in dropped], 1)}: Flax's BatchNorm counts no batches.", loss=True)
    return {*tied, *dropped}


def _only_in_torch(placed: Mapping[Path, Tensor], theirs: Names, like: Checkpoint) -> Iterator[tuple[Path, Tensor]]:
    """The way back from `_without_a_place`."""
    twins = {like.tensors[path]: tensor for path, tensor in placed.items() if path in like.tensors}
    lacking = {name: path for name, path in theirs.items() if path not in placed}
    counters = [path for name, path in lacking.items() if name[-1] == _COUNTER]
    if counters:
        note(f"Took {listed(counters, 1)} from the template: Flax's BatchNorm counts no batches.")
    for name, path in lacking.items():
        if name[-1] == _COUNTER:
            yield path, like.tensors[path]
        elif like.tensors[path] in twins:
            yield path, twins[like.tensors[path]]
