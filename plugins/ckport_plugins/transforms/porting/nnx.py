"""Between Flax's two APIs. The layouts are the same; collections, the names of lists and random state are not."""

import re

from ckport import Checkpoint, Context, Path, Transform, note

from ...messages import listed
from .names import Name, Names, assemble, flax_names, has_collections, is_statistic, pair, require_model


def linen_to_nnx(*, lists: tuple[str, ...] = ("layers",), boxed: bool = False, context: Context) -> Transform:
    """Turn Linen variables into an NNX state: one tree, without the level of params and batch_stats.

    With --like, each tensor goes where the template has it, and random state, which Linen does not keep, is taken
    from the template. Otherwise lists= names the attributes that are lists, whose `blocks_0` becomes `blocks/0`, and
    the result is the pure dict that nnx.replace_by_pure_dict takes. boxed=true adds the level `value`, which Orbax
    wants in order to restore an nnx.State.

    Example: -t 'linen-to-nnx lists=blocks,layers'
    """
    like = context.like

    def new_path(name: Name) -> Path:
        parts: list[str] = []
        for part in name:
            member = re.fullmatch(r"(.+?)((?:_[0-9]+)+)", part)
            parts += [member[1], *member[2].split("_")[1:]] if member and member[1] in lists else [part]
        path = tuple(int(part) if _is_index(part) else part for part in parts)
        return (*path, "value") if boxed else path

    def apply(ckpt: Checkpoint) -> Checkpoint:
        ours = flax_names(ckpt, collections=has_collections(ckpt))
        require_model(ckpt, ours, "drop step opt_state", "subtree params")
        theirs = {} if like is None else _nnx_names(like)
        pairs = pair(ours, {name: name for name in theirs})
        placed = [(theirs[pairs[name]] if name in pairs else new_path(name), ckpt.tensors[ours[name]]) for name in ours]
        taken = set(pairs.values())
        random = [path for name, path in theirs.items() if _is_random(name, theirs) and name not in taken]
        if like and random:
            note(f"Took {listed(random, 1)} from the template: Linen keeps no random state.")
            placed += [(path, like.tensors[path]) for path in random]
        return assemble(ckpt, placed, like)

    return apply


def nnx_to_linen(*, context: Context) -> Transform:
    """Turn an NNX state, with or without its level `value`, into Linen variables. Random state is left out.

    With --like, each tensor goes where the template has it. Otherwise `blocks/0` becomes `blocks_0`, a BatchNorm's
    mean and var go to batch_stats, and everything else goes to params.

    Example: -t nnx-to-linen --like init.msgpack
    """
    like = context.like

    def apply(ckpt: Checkpoint) -> Checkpoint:
        ours = _nnx_names(ckpt)
        require_model(ckpt, ours, "subtree model")
        collections = like is None or has_collections(like)
        theirs = {} if like is None else flax_names(like, collections=collections)
        pairs = pair(ours, {name: name for name in theirs})
        random = {name: path for name, path in ours.items() if _is_random(name, ours) and name not in pairs}
        if random:
            note(f"Left out {listed(list(random.values()))}: Linen keeps no random state.", loss=True)

        def new_path(name: Name) -> Path:
            if name in pairs:
                return theirs[pairs[name]]
            parts: list[str] = []
            for part in name:
                parts.append(f"{parts.pop()}_{part}" if parts and _is_index(part) else part)
            collection = "batch_stats" if is_statistic(name, ours) else "params"
            return (collection, *parts) if collections else tuple(parts)

        return assemble(ckpt, ((new_path(name), ckpt.tensors[ours[name]]) for name in ours if name not in random), like)

    return apply


def _nnx_names(ckpt: Checkpoint) -> Names:
    # A module may well have an attribute `params` among others.
    is_linen = has_collections(ckpt) and set(ckpt.children()) <= {"params", "batch_stats"}
    return flax_names(ckpt, collections=is_linen)


def _is_index(part: str) -> bool:
    return re.fullmatch("0|[1-9][0-9]{0,17}", part) is not None


def _is_random(name: Name, names: Names) -> bool:
    """Whether this is one of the two variables of an nnx.RngStream."""
    return name[-1] in ("key", "count") and (*name[:-1], "key") in names and (*name[:-1], "count") in names
