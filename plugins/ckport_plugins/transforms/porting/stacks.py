"""Layers that torch lists and Flax stacks along an axis, as `scan` and `vmap` do."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, permutations, product

from ckport import Error, Tensor, quote_path

from ..common import member, stacked
from .layouts import Shape, layouts
from .names import Model, Name

Pairing = Callable[[Iterable[Name], Iterable[Name]], dict[Name, Name]]
Index = tuple[int, ...]


@dataclass(frozen=True)
class Stack:
    """One tensor of Flax's that holds many of torch's."""

    name: Name
    members: dict[Index, Name]  # torch's names, by their numbers
    axes: tuple[int, ...]  # for each number, the axis that it counts along

    def member_name(self, index: Index) -> Name:
        return (*self.members[index][:-1], self.name[-1])

    def member(self, tensor: Tensor, index: Index) -> Tensor:
        for axis, position in sorted(zip(self.axes, index, strict=True), reverse=True):
            tensor = member(tensor, position, axis)
        return tensor

    def of(self, tensors: Mapping[Name, Tensor], index: Index = ()) -> Tensor:
        """The members, stacked."""
        if len(index) == len(self.axes):
            return tensors[self.member_name(index)]
        depth = len(index)
        count = 1 + max(each[depth] for each in self.members)
        axis = self.axes[depth] - sum(outer < self.axes[depth] for outer in self.axes[:depth])
        return stacked([self.of(tensors, (*index, position)) for position in range(count)], axis)


def find_stacks(torch: Model, flax: Model, pairing: Pairing, layer_axis: int | None) -> list[Stack]:
    """The tensors of Flax's whose names are those of torch's but for one or two numbers, and whose shapes agree."""
    pairs = pairing(torch.tensors, flax.tensors)
    ours, taken = [name for name in torch.tensors if name not in pairs], set(pairs.values())
    theirs = {name: tensor for name, tensor in flax.tensors.items() if name not in taken}
    stacks: list[Stack] = []
    for numbers in (*combinations(range(3), 1), *combinations(range(3), 2)):
        lists = _lists(ours, numbers)
        found = {other: lists[own] for own, other in pairing(lists, theirs).items()}
        fitting = {name: list(_fitting_axes(torch, members, name, theirs[name])) for name, members in found.items()}
        for name, axes in _agreed({name: axes for name, axes in fitting.items() if axes}, layer_axis, flax):
            stacks.append(Stack(name, found[name], axes))
            del theirs[name]
        used = {name for stack in stacks for name in stack.members.values()}
        ours = [name for name in ours if name not in used]
    return stacks


def unstack(flax: Model, stacks: list[Stack]) -> Model:
    """The model with a tensor for each member, named as torch numbers it."""
    tensors, paths = dict(flax.tensors), dict(flax.paths)
    for stack in stacks:
        whole, path = tensors.pop(stack.name), paths.pop(stack.name)
        for index in stack.members:
            tensors[stack.member_name(index)], paths[stack.member_name(index)] = stack.member(whole, index), path
    return Model(tensors, paths)


def restack(tensors: Mapping[Name, Tensor], stacks: list[Stack]) -> dict[Name, Tensor]:
    members = {stack.member_name(index) for stack in stacks for index in stack.members}
    rest = {name: tensor for name, tensor in tensors.items() if name not in members}
    return rest | {stack.name: stack.of(tensors) for stack in stacks}


def _lists(names: list[Name], numbers: tuple[int, ...]) -> dict[Name, dict[Index, Name]]:
    """Names that are alike but for some numbers, by what is left of them. `numbers` says which: 0 is the first."""
    lists: dict[Name, dict[Index, Name]] = {}
    for name in names:
        places = [at for at, part in enumerate(name[:-1]) if part.isdecimal()]
        if numbers[-1] < len(places):
            chosen = [places[number] for number in numbers]
            rest = tuple(part for at, part in enumerate(name) if at not in chosen)
            lists.setdefault(rest, {})[tuple(int(name[at]) for at in chosen)] = name
    return lists


def _fitting_axes(torch: Model, members: dict[Index, Name], name: Name, whole: Tensor) -> Iterator[tuple[int, ...]]:
    counts = [len(set(numbers)) for numbers in zip(*members, strict=True)]
    shape, *others = {torch.tensors[each].shape for each in members.values()}
    if others or members.keys() != set(product(*map(range, counts))):
        return
    for axes in permutations(range(len(whole.shape)), len(counts)):
        rest = tuple(size for axis, size in enumerate(whole.shape) if axis not in axes)
        if [whole.shape[axis] for axis in axes] == counts and _can_become(shape, rest, name[-1]):
            yield axes


def _can_become(torch: Shape, flax: Shape, leaf: str) -> bool:
    if leaf == "kernel":
        return any(layout.leaf == leaf and layout.links(torch, flax) for layout in layouts(len(torch)))
    return torch == flax or (leaf == "bias" and math.prod(torch) == math.prod(flax))


def _agreed(
    fitting: dict[Name, list[tuple[int, ...]]], layer_axis: int | None, flax: Model
) -> Iterator[tuple[Name, tuple[int, ...]]]:
    """The axes of each stack. Where its own shape leaves a doubt, the others of its module settle it."""
    shared: dict[Name, set[tuple[int, ...]]] = {}
    for name, options in fitting.items():
        shared[name[:1]] = shared.get(name[:1], set(options)) & set(options)
    for name, options in fitting.items():
        named = [axes for axes in options if axes[0] == layer_axis]
        first, *others = named or [axes for axes in options if axes in shared[name[:1]]] or options
        has_many = any(flax.tensors[name].shape[axis] > 1 for axis in first)
        if others and has_many and not named:
            choices = " or ".join(f"layer_axis={axis}" for axis in sorted({axes[0] for axes in options}))
            raise Error(
                f"{quote_path(flax.paths[name])} is {flax.tensors[name]}, so more than one axis may count the layers",
                remedy=f"Add {choices}.",
            )
        yield name, first
