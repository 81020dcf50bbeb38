"""Several paths into one, and back: fused projections, and stacks of layers.

All four find a NAME in the text of a path, between `/` or `.` or the ends, and put another in its place. So the same
spec serves torch's `attn.qkv.weight` and Flax's `attn/qkv/kernel`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from ckport import Checkpoint, Error, Kind, Leaf, Path, Pattern, Tensor, Transform, parse_path, path_text, quote_path

from .common import checked_axis, listed, member, naming, retyped, stacked

_NUMBER = "{}"


def chunk(
    name: str,
    parts: tuple[str, ...],
    *patterns: Pattern,
    axis: int,
    sizes: tuple[int, ...] = (),
    optional: bool = False,
) -> Transform:
    """Cut each tensor with NAME in its path into PARTS along an axis: equal ones, or of the given sizes=.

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
        hits = _find(ckpt, [name], patterns, optional)
        return _rebuilt(ckpt, {hit.path: _scattered(ckpt, hit, parts, cut) for hit in hits})

    return apply


def concat(parts: tuple[str, ...], name: str, *patterns: Pattern, axis: int, optional: bool = False) -> Transform:
    """Join the tensors whose paths differ only in PARTS along an axis, in that order, under NAME.

    The fused axis is 0 in torch's Linear, and -1 in Flax's Dense and GPT-2's Conv1D. `chunk` undoes it.

    Example: -t 'concat q_proj,k_proj,v_proj qkv axis=0'
    """
    _check_parts(parts)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        hits = _find(ckpt, parts, patterns, optional)
        return _gathered(ckpt, hits, lambda _: parts, name, lambda tensors: Tensor.concat(tensors, axis))

    return apply


def stack_layers(
    layer: str, name: str, *patterns: Pattern, axis: int = 0, start: int = 0, optional: bool = False
) -> Transform:
    """Stack the layers called LAYER, in which {} stands for the number, in numeric order under NAME.

    The numbers run from start= without a gap. `unstack-layers` undoes it.

    Example: -t 'stack-layers Block_{} blocks'
    """
    _check_layer(layer)

    def join(tensors: Sequence[Tensor]) -> Tensor:
        if other := next((tensor for tensor in tensors if str(tensor) != str(tensors[0])), None):
            raise Error(f"the layers differ: one has {tensors[0]} and another {other}.")
        return stacked(tensors, axis)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        hits = _find(ckpt, [layer], patterns, optional)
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
    _check_layer(layer)

    def pieces(tensor: Tensor) -> list[Tensor]:
        return [member(tensor, position, axis) for position in range(tensor.shape[axis])]

    def apply(ckpt: Checkpoint) -> Checkpoint:
        cut, hits = cache(pieces), _find(ckpt, [name], patterns, optional)
        depths = _depths(ckpt, hits, axis)
        moves = {hit.path: _scattered(ckpt, hit, _numbered(layer, start, depths[hit.before]), cut) for hit in hits}
        lists = set()
        for hit in hits:
            numbered = hit.called(layer)
            if _NUMBER in numbered:
                at = numbered.index(_NUMBER)
                moves[hit.path] = [((*new[:at], int(new[at]), *new[at + 1 :]), leaf) for new, leaf in moves[hit.path]]
                lists.add(numbered[:at])
        return _rebuilt(ckpt, moves, lists)

    return apply


class _Hit(NamedTuple):
    """A path whose text is `before + name + after`."""

    path: Path
    before: str
    name: str
    after: str

    def called(self, name: str) -> Path:
        """The path with another name in that place."""
        new, head, tail = (
            parse_path(text) for text in (self.before + name + self.after, self.before, "x" + self.after)
        )
        # The parts before and after the name are the same ones, so an int among them stays an int.
        first, last = max(len(head) - 1, 0), len(tail) - 1
        old_end, new_end = len(self.path) - last, len(new) - last
        return (*self.path[:first], *retyped(new[first:new_end], self.path[first:old_end]), *self.path[old_end:])


_Placed = list[tuple[Path, Leaf]]


def _check_parts(parts: Sequence[str]) -> None:
    if len(set(parts)) < max(len(parts), 2):
        raise Error(f"PARTS is two or more different names with commas between, as in q,k,v, not '{','.join(parts)}'.")


def _check_layer(layer: str) -> None:
    if layer.count(_NUMBER) != 1:
        raise Error(f"'{layer}' needs one {{}} where the layer's number stands, as in Block_{{}}.")


def _numbered(layer: str, start: int, count: int) -> list[str]:
    return [layer.replace(_NUMBER, str(number)) for number in range(start, start + count)]


def _find(ckpt: Checkpoint, names: Sequence[str], patterns: Sequence[Pattern], optional: bool) -> list[_Hit]:
    """The first place in each selected path where one of the names stands."""
    longest_first = sorted(names, key=len, reverse=True)
    choices = "|".join("[0-9]+".join(map(re.escape, name.split(_NUMBER))) for name in longest_first)
    paths = ckpt.match(*patterns, optional=optional) if patterns else list(ckpt)
    for end in ("(?![^/.])", r"(?=\\/)"):  # the second is a slash inside a name, as in TensorFlow's
        regex = re.compile(rf"(.*?)(?<![^/.])({choices}){end}(.*)", re.DOTALL)
        if hits := [_Hit(path, *match.groups()) for path in paths if (match := regex.match(path_text(path)))]:
            break
    if not hits and not optional:
        raise Error(
            f"no path has '{names[0]}' as a whole name, between / or dots", remedy=f"Paths include {listed(paths)}."
        )
    return hits


def _depths(ckpt: Checkpoint, hits: Sequence[_Hit], axis: int) -> dict[str, int]:
    """How many layers each stack has."""
    firsts: dict[str, Path] = {}
    for hit in hits:
        if tensor := ckpt.tensors.get(hit.path):
            with naming(hit.path):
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


def _scattered(ckpt: Checkpoint, hit: _Hit, names: Sequence[str], cut: Callable[[Tensor], list[Tensor]]) -> _Placed:
    """A tensor's pieces under the names. Any other leaf, such as a bias of None, is repeated."""
    leaf = ckpt[hit.path]
    with naming(hit.path):
        pieces: Sequence[Leaf] = cut(leaf) if isinstance(leaf, Tensor) else [leaf] * len(names)
    return list(zip(map(hit.called, names), pieces, strict=True))


def _gathered(
    ckpt: Checkpoint,
    hits: Sequence[_Hit],
    members: Callable[[_Hit], Sequence[str]],
    name: str,
    join: Callable[[Sequence[Tensor]], Tensor],
) -> Checkpoint:
    """Each group of paths that differ only in their `members`' names, joined under `name` where its first one was."""
    groups: dict[tuple[str, str], dict[str, _Hit]] = {}
    for hit in hits:
        groups.setdefault((hit.before, hit.after), {})[hit.name] = hit
    once = cache(join)  # what is tied in every member stays tied
    moves: dict[Path, _Placed] = {hit.path: [] for hit in hits}
    for group in groups.values():
        first = next(iter(group.values()))
        if missing := [each for each in members(first) if each not in group]:
            lacking = quote_path(first.called(missing[0]))
            raise Error(
                f"there is {quote_path(first.path)} but no {lacking}", remedy="Add a pattern that leaves it out."
            )
        leaves = tuple(ckpt[group[each].path] for each in members(first))
        with naming(first.path):
            if all(isinstance(leaf, Tensor) for leaf in leaves):
                leaves = (once(leaves),)
            elif len(set(map(repr, leaves))) > 1:
                raise Error("the members are neither all tensors nor all the same value", remedy="Drop them first.")
        moves[first.path] = [(first.called(name), leaves[0])]
    return _rebuilt(ckpt, moves)


def _rebuilt(ckpt: Checkpoint, moves: dict[Path, _Placed], lists: Iterable[Path] = ()) -> Checkpoint:
    """The checkpoint with what `moves` gives in place of each of its paths."""
    leaves: dict[Path, Leaf] = {}
    kinds = dict(ckpt.kinds)
    for old, kept in ckpt.items():
        for new, leaf in moves.get(old, [(old, kept)]):
            if new in leaves:
                raise Error(f"{quote_path(new)} would exist twice", remedy="Choose another name, or drop it first.")
            leaves[new] = leaf
            if new != old:
                kinds.update({after: ckpt.kinds.get(before, Kind()) for before, after in _inner(old, new)})
    kinds.update(dict.fromkeys(lists, Kind("list")))
    kinds = {path: kind for path, kind in kinds.items() if kind != Kind()}
    return Checkpoint(leaves, kinds=kinds, metadata=ckpt.metadata)


def _inner(old: Path, new: Path) -> Iterator[tuple[Path, Path]]:
    """The containers between the changed name and the leaf, before and after."""
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
        yield old, new
