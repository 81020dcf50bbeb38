"""Several paths into one, and back: fused projections, and stacks of layers.

All four find a NAME in the text of a path, between `/` or `.` or the ends, and put another in its place. So the same
spec serves torch's `attn.qkv.weight` and Flax's `attn/qkv/kernel`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, pairwise

from ckport import Checkpoint, Error, Leaf, Path, Pattern, Tensor, Transform, quote_path

from ..messages import at_path
from .common import checked_axis, member, stacked
from .name_matching import NUMBER, NameMatch, Placed, check_layer, find, rebuilt


def chunk(
    name: str,
    parts: tuple[str, ...],
    *patterns: Pattern,
    axis: int,
    sizes: tuple[int, ...] = (),
    optional: bool = False,
) -> Transform:
    """Split each tensor with NAME in its path into PARTS along an axis: equal ones, or of the given sizes=.

    The fused axis is 0 in torch's Linear, and -1 in Flax's Dense and GPT-2's Conv1D. `concat` undoes it.

    Example: -t 'chunk qkv query,key,value axis=-1'
    """
    _check_parts(parts)
    if sizes and (len(sizes) != len(parts) or min(sizes) < 0):
        raise Error(f"sizes= needs one size for each of the {len(parts)} parts.")

    def pieces(tensor: Tensor) -> list[Tensor]:
        length = tensor.shape[checked_axis(tensor, axis)]
        widths = sizes or [length // len(parts)] * len(parts)
        if sum(widths) != length:
            what = f"the sizes {list(sizes)}" if sizes else f"{len(parts)} equal parts"
            raise Error(f"axis {axis} of {tensor} does not divide into {what}", remedy="Give sizes= that add up to it.")
        return [tensor.slice(axis, *bounds) for bounds in pairwise(accumulate(widths, initial=0))]

    def apply(ckpt: Checkpoint) -> Checkpoint:
        cut = cache(pieces)  # a tie stays one
        hits = find(ckpt, [name], patterns, optional)
        return rebuilt(ckpt, {hit.path: _scattered(ckpt, hit, parts, cut) for hit in hits})

    return apply


def concat(parts: tuple[str, ...], name: str, *patterns: Pattern, axis: int, optional: bool = False) -> Transform:
    """Join the tensors whose paths differ only in PARTS along an axis, in that order, under NAME.

    The fused axis is 0 in torch's Linear, and -1 in Flax's Dense and GPT-2's Conv1D. `chunk` undoes it.

    Example: -t 'concat q_proj,k_proj,v_proj qkv axis=0'
    """
    _check_parts(parts)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        hits = find(ckpt, parts, patterns, optional)
        return _gathered(ckpt, hits, lambda _: parts, name, lambda tensors: Tensor.concat(tensors, axis))

    return apply


def stack_layers(
    layer: str, name: str, *patterns: Pattern, axis: int = 0, start: int = 0, optional: bool = False
) -> Transform:
    """Stack the layers called LAYER, in which {} stands for the number, in numeric order under NAME.

    The numbers run from start= without a gap. `unstack-layers` undoes it.

    Example: -t 'stack-layers Block_{} blocks'
    """
    check_layer(layer)

    def join(tensors: Sequence[Tensor]) -> Tensor:
        if other := next((tensor for tensor in tensors if str(tensor) != str(tensors[0])), None):
            raise Error(f"the layers differ: one has {tensors[0]} and another {other}.")
        return stacked(tensors, axis)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        hits = find(ckpt, [layer], patterns, optional)
        stacks: dict[str, set[str]] = {}  # an encoder and a decoder may differ in depth
        for hit in hits:
            stacks.setdefault(hit.before, set()).add(hit.name)
        layers = {before: _numbered(layer, start, len(names)) for before, names in stacks.items()}
        for before, names in layers.items():
            if missing := [each for each in names if each not in stacks[before]]:
                raise Error(
                    f"there is no '{before}{missing[0]}'", remedy=f"Layers count from start={start}, without a gap."
                )
        return _gathered(ckpt, hits, lambda hit: layers[hit.before], name, join)

    return apply


def unstack_layers(
    name: str, layer: str, *patterns: Pattern, axis: int = 0, start: int = 0, optional: bool = False
) -> Transform:
    """Take each tensor with NAME in its path apart, into layers called LAYER, in which {} stands for the number.

    Where {} is a whole part of the path, as in layers/{}, the layers make a list.

    Example: -t 'unstack-layers blocks Block_{}'
    """
    check_layer(layer)

    def pieces(tensor: Tensor) -> list[Tensor]:
        return [member(tensor, position, axis) for position in range(tensor.shape[axis])]

    def apply(ckpt: Checkpoint) -> Checkpoint:
        cut, hits = cache(pieces), find(ckpt, [name], patterns, optional)
        depths = _depths(ckpt, hits, axis)
        moves = {hit.path: _scattered(ckpt, hit, _numbered(layer, start, depths[hit.before]), cut) for hit in hits}
        lists = set()
        for hit in hits:
            numbered = hit.renamed(layer)
            if NUMBER in numbered:
                at = numbered.index(NUMBER)
                moves[hit.path] = [((*new[:at], int(new[at]), *new[at + 1 :]), leaf) for new, leaf in moves[hit.path]]
                lists.add(numbered[:at])
        return rebuilt(ckpt, moves, lists)

    return apply


def _check_parts(parts: Sequence[str]) -> None:
    if len(set(parts)) < max(len(parts), 2):
        raise Error(f"PARTS is two or more different names with commas between, as in q,k,v, not '{','.join(parts)}'.")


def _numbered(layer: str, start: int, count: int) -> list[str]:
    return [layer.replace(NUMBER, str(number)) for number in range(start, start + count)]


def _depths(ckpt: Checkpoint, hits: Sequence[NameMatch], axis: int) -> dict[str, int]:
    """How many layers each stack has."""
    firsts: dict[str, Path] = {}
    for hit in hits:
        if tensor := ckpt.tensors.get(hit.path):
            with at_path(hit.path):
                checked_axis(tensor, axis)
            first = firsts.setdefault(hit.before, hit.path)
            if tensor.shape[axis] != ckpt.tensors[first].shape[axis]:
                raise Error(
                    f"{quote_path(first)} is {ckpt.tensors[first]} and {quote_path(hit.path)} is {tensor}, so axis "
                    f"{axis} does not count the layers of both",
                    remedy="Give another axis=, or a pattern.",
                )
    depths = {before: ckpt.tensors[path].shape[axis] for before, path in firsts.items()}
    for hit in hits:
        if not depths.get(hit.before):
            raise Error(
                f"'{hit.before}{hit.name}' has no tensor with layers", remedy="Add a pattern that leaves it out."
            )
    return depths


def _scattered(ckpt: Checkpoint, hit: NameMatch, names: Sequence[str], cut: Callable[[Tensor], list[Tensor]]) -> Placed:
    """A tensor's pieces under the names. Any other leaf, such as a bias of None, is repeated."""
    leaf = ckpt[hit.path]
    with at_path(hit.path):
        pieces: Sequence[Leaf] = cut(leaf) if isinstance(leaf, Tensor) else [leaf] * len(names)
    return list(zip(map(hit.renamed, names), pieces, strict=True))


def _gathered(
    ckpt: Checkpoint,
    hits: Sequence[NameMatch],
    members: Callable[[NameMatch], Sequence[str]],
    name: str,
    join: Callable[[Sequence[Tensor]], Tensor],
) -> Checkpoint:
    """Each group of paths that differ only in their `members`' names, joined under `name` where its first one was."""
    groups: dict[tuple[str, str], dict[str, NameMatch]] = {}
    for hit in hits:
        groups.setdefault((hit.before, hit.after), {})[hit.name] = hit
    once = cache(join)  # what is tied in every member stays tied
    moves: dict[Path, Placed] = {hit.path: [] for hit in hits}
    for group in groups.values():
        first = next(iter(group.values()))
        if missing := [each for each in members(first) if each not in group]:
            lacking = quote_path(first.renamed(missing[0]))
            raise Error(
                f"there is {quote_path(first.path)} but no {lacking}", remedy="Add a pattern that leaves it out."
            )
        leaves = tuple(ckpt[group[each].path] for each in members(first))
        with at_path(first.path):
            if all(isinstance(leaf, Tensor) for leaf in leaves):
                leaves = (once(leaves),)
            elif len(set(map(repr, leaves))) > 1:
                raise Error("the members are neither all tensors nor all the same value", remedy="Drop them first.")
        moves[first.path] = [(first.renamed(name), leaves[0])]
    return rebuilt(ckpt, moves)
