"""Between a torch state_dict and Flax variables."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Literal

from ckport import Checkpoint, Context, Path, Tensor, Transform, note

from ...messages import listed
from .attention import attention, merge_heads
from .deciding import Patterns, Weight, decide
from .flattening import warn_of_flattening
from .fused import dense_layers, join, split
from .layouts import Layout
from .names import (
    Model,
    Name,
    assemble,
    flax_names,
    has_collections,
    is_statistic,
    pair,
    require_model,
    torch_names,
)
from .recurrent import recurrent, with_biases
from .stacks import find_stacks, restack, unstack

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
    layer_axis: int | None = None,
    counters: Literal["drop", "keep"] = "drop",
    context: Context,
) -> Transform:
    """Turn a torch state_dict into Flax variables: names, layouts, and BatchNorm's statistics in batch_stats.

    With --like, each tensor goes where the template has it, in Linen or NNX. A file does not say what kind of layer
    a weight belongs to. Where neither the template nor the bias does, as for a square weight, it is refused until an
    option names it. conv1d= is GPT-2's Conv1D; conv= covers Conv1d to Conv3d; transpose_kernel= is a ConvTranspose
    that has that flag in Flax. Flax has no num_batches_tracked, so it is dropped unless counters=keep.

    With a template, MultiheadAttention, LSTM, GRU and RNN become Flax's dense layers, and layers are stacked as it
    has them; layer_axis= says along which axis, where the shapes do not.

    Example: -t 'torch-to-flax conv=** conv_transpose=decoder.up*' --like init.msgpack
    """
    options = {"linear": linear, "conv1d": conv1d, "embedding": embedding, "norm": norm}
    options |= {"conv": conv, "conv_transpose": conv_transpose, "transpose_kernel": transpose_kernel}
    like = context.like
    splits_later, stacks_later = _may_follow(context, "chunk"), _may_follow(context, "stack-layers")
    sums_later = _may_follow(context)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        names = torch_names(ckpt)
        require_model(ckpt, names, "subtree state_dict")
        collections = like is None or has_collections(like)
        template = None if like is None else Model.of(like, flax_names(like, collections=collections))
        ours = Model.of(ckpt, names)
        heads = {} if splits_later else attention(ours, template)
        cells = {} if sums_later else recurrent(ours, template)
        fusions = {**heads, **cells}
        ours, dense = split(with_biases(ours, fusions), fusions), dense_layers(fusions)
        theirs = template or Model({}, {})
        stacks = [] if stacks_later else find_stacks(ours, theirs, _pair, layer_axis)
        unstacked = unstack(theirs, stacks).tensors
        pairs = _pair(ours.tensors, unstacked)
        wanted = {name: unstacked[other].shape for name, other in pairs.items()}
        left_out = _without_a_place(ours, pairs, counters)
        kept = {name: tensor for name, tensor in ours.tensors.items() if name not in left_out}
        weights = [
            Weight(
                name=name,
                path=ours.paths[name],
                other_name=pairs.get(name),
                torch=tensor.shape,
                flax=wanted.get(name),
                leaf=pairs[name][-1] if name in pairs else None,
                bias=_bias(ours, name),
                is_linear=name in dense,
            )
            for name, tensor in kept.items()
            if name[-1] == "weight" and (name not in pairs or pairs[name][-1] in _WEIGHTS)
        ]
        decided = decide(weights, options, to_flax=True, has_template=like is not None)
        warn_of_flattening(decided, {name: kept[name].shape for name in decided}, ours.paths)

        def new_path(name: Name) -> Path:
            leaf = decided[name].leaf if name in decided else _STATISTICS.get(name[-1], name[-1])
            collection = "batch_stats" if name[-1] in (*_STATISTICS, _COUNTER) else "params"
            return (collection, *name[:-1], leaf) if collections else (*name[:-1], leaf)

        moved = _moved(kept, decided, wanted, to_flax=True)
        paired = restack({other: moved[name] for name, other in pairs.items()}, stacks)
        placed = [(theirs.paths[name], tensor) for name, tensor in paired.items()]
        strays = [(new_path(name), tensor) for name, tensor in moved.items() if name not in pairs]
        return assemble(ckpt, placed + strays, like)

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
    layer_axis: int | None = None,
    context: Context,
) -> Transform:
    """Turn Linen variables, bare parameters or an NNX state into a torch state_dict; the inverse of torch-to-flax.

    It takes the same options, and likewise refuses a square kernel that none of them names. With --like, the names
    are the template's, a weight that the template ties to another is tied again, and num_batches_tracked, which
    Flax lacks, is taken from the template. A recurrent cell's summed biases come back as the sum and zeros.

    Example: -t 'flax-to-torch linear=**' --like model.pt
    """
    options = {"linear": linear, "conv1d": conv1d, "embedding": embedding, "norm": norm}
    options |= {"conv": conv, "conv_transpose": conv_transpose, "transpose_kernel": transpose_kernel}
    like = context.like
    fuses_later, unstacks_later = _may_follow(context, "concat"), _may_follow(context, "unstack-layers")
    sums_later = _may_follow(context)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        names = flax_names(ckpt, collections=has_collections(ckpt))
        require_model(ckpt, names, "drop step opt_state", "subtree params")
        ours = Model.of(ckpt, names)
        if like is None:
            template = theirs = Model({}, {})
            ours, fusions = (ours, {}) if fuses_later else merge_heads(ours)
        else:
            template = Model.of(like, torch_names(like))
            heads = {} if fuses_later else attention(template, ours)
            cells = {} if sums_later else recurrent(template, ours)
            fusions = {**heads, **cells}
            theirs = split(with_biases(template, fusions), fusions, is_template=True)
        stacks = [] if unstacks_later else find_stacks(theirs, ours, _pair, layer_axis)
        ours, dense = unstack(ours, stacks), dense_layers(fusions)
        pairs = {own: other for other, own in _pair(theirs.tensors, ours.tensors).items()}
        wanted = {name: theirs.tensors[other].shape for name, other in pairs.items()}
        renamed = {name: pairs.get(name) or _as_in_torch(name, ours.tensors) for name in ours.tensors}
        weights = [
            Weight(
                name=name,
                path=ours.paths[name],
                other_name=pairs.get(name),
                torch=wanted.get(name),
                flax=tensor.shape,
                leaf=name[-1],
                bias=_bias(ours, name),
                is_linear=renamed[name] in dense,
            )
            for name, tensor in ours.tensors.items()
            if name[-1] in _WEIGHTS and renamed[name][-1] == "weight"
        ]
        decided = decide(weights, options, to_flax=False, has_template=like is not None)
        moved = _moved(ours.tensors, decided, wanted, to_flax=False)
        warn_of_flattening(decided, {name: moved[name].shape for name in decided}, ours.paths)
        parts = join({renamed[name]: tensor for name, tensor in moved.items() if renamed[name] in dense}, fusions)
        rest = [(renamed[name], tensor) for name, tensor in moved.items() if renamed[name] not in dense]
        placed = [(template.paths.get(name, (".".join(name),)), tensor) for name, tensor in (*rest, *parts.items())]
        return assemble(ckpt, [*placed, *(_only_in_torch(dict(placed), template.paths, like) if like else ())], like)

    return apply


def _may_follow(context: Context, *names: str) -> bool:
    """Whether the chain goes on with one of these transforms, or with one that may do anything."""
    entries = (context.registry.transforms.get(each or "") for each in context.following)
    return any(entry is None or not entry.is_built_in or entry.name in names for entry in entries)


def _as_in_torch(name: Name, names: Container[Name]) -> Name:
    *layer, leaf = name
    if leaf == next((each for each in _WEIGHTS if (*layer, each) in names), None):
        return (*layer, "weight")
    return (*layer, f"running_{leaf}") if is_statistic(name, names) else name


def _pair(torch: Iterable[Name], flax: Iterable[Name]) -> dict[Name, Name]:
    """The Flax name of each torch name. A parameter that both call `scale` is that, and not a norm's weight."""
    pairs = pair(torch, {name: name for name in flax})
    taken = set(pairs.values())
    rest = dict.fromkeys(name for name in flax if name not in taken)
    return pairs | pair(
        (name for name in torch if name not in pairs), {name: _as_in_torch(name, rest) for name in rest}
    )


def _bias(model: Model, weight: Name) -> tuple[int, ...] | None:
    bias = model.tensors.get((*weight[:-1], "bias"))
    return None if bias is None else bias.shape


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


def _without_a_place(model: Model, pairs: Mapping[Name, Name], counters: str) -> set[Name]:
    """BatchNorm's counters, and the second name of a tied weight that the template has once."""
    ours, placed = model.paths, {model.tensors[name] for name in pairs}
    tied = [name for name in ours if name not in pairs and name[-1] != _COUNTER and model.tensors[name] in placed]
    dropped = [name for name in ours if name not in pairs and name[-1] == _COUNTER and counters == "drop"]
    if tied:
        note(f"Left out {listed([ours[name] for name in tied], 1)}: the template has that tied weight under one name.")
    if dropped:
        note(f"Left out {listed([ours[name] for name in dropped], 1)}: Flax's BatchNorm counts no batches.", loss=True)
    return {*tied, *dropped}


def _only_in_torch(
    placed: Mapping[Path, Tensor], theirs: Mapping[Name, Path], like: Checkpoint
) -> Iterator[tuple[Path, Tensor]]:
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
