"""The fp32 state dict of DeepSpeed's ZeRO, as ranges of the ranks' flat buffers.

The optimizer's files have the fp32 copy of every trained parameter, without names or shapes. The model's file has
those, group by group, and also the buffers, the frozen parameters and the ties.

    stages 1 and 2   A group's parameters lie end to end, and each rank has a slice of that.
    stage 3          Each parameter is padded to a multiple of the ranks. A rank has its slices of all, end to end.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from ckport import Damaged, Data, Error, Node, Tensor, dtypes, note
from ckport.text import some

from ...tensors import ceil_div
from ..common.pieces import OTHER_SAVES, Shape
from .trees import children, count_of, counts_of, field

_SLICES_OF_GROUPS, _SLICES_OF_PARAMETERS = "single_partition_of_fp32_groups", "fp32_flat_groups"


@dataclass(frozen=True)
class Partition:
    """What is needed of one rank's optimizer file."""

    file: str
    is_stage_3: bool
    groups: list[Tensor]
    count: int  # of ranks
    paddings: Any  # after each parameter of each group, where the release has them

    @classmethod
    def of(cls, saved: Any, file: str) -> "Partition":
        state = children(field(saved, "optimizer_state_dict"))
        is_stage_3 = _SLICES_OF_PARAMETERS in state
        groups = list(children(state.get(_SLICES_OF_PARAMETERS if is_stage_3 else _SLICES_OF_GROUPS)).values())
        if not groups or not all(type(group) is Tensor for group in groups):
            raise unsupported(f"{file} has no fp32 weights in a layout that ckport knows, as after offloading to NVMe")
        stated, what = state.get("partition_count"), f"the partition_count in {file}"
        counts = set(counts_of(stated, what)) if type(stated) is Node else {count_of(stated, what)}
        if len(counts) > 1:
            raise unsupported("its groups are spread over different ranks, as with expert parallelism")
        if not any(counts):
            raise Damaged(f"{what} is missing or malformed")
        return cls(file, is_stage_3, groups, counts.pop(), state.get("param_alignment_paddings"))


def unsupported(cause: str) -> Error:
    return Error(cause, remedy="Join it with DeepSpeed's ds_to_universal.py, or save the whole model from the trainer.")


def state_dict(model: Any, partitions: Sequence[Partition], models: Callable[[], list[Any]]) -> Node:
    """`model` is the first rank's model file. `models` reads those of all ranks, which stage 3 has."""
    first = partitions[0]
    for other in partitions:
        if (other.is_stage_3, other.count, len(other.groups)) != (first.is_stage_3, first.count, len(first.groups)):
            raise Damaged(f"{first.file} and {other.file} differ in their stage, ranks or groups", remedy=OTHER_SAVES)
    groups = _shapes_by_group(field(model, "param_shapes"))
    module = children(field(model, "module"))
    if first.is_stage_3:
        found = dict(_from_slices_of_parameters(groups, partitions)) | dict(_frozen_in_stage_3(model, models))
    else:
        found = dict(_from_slices_of_groups(groups, partitions)) | children(field(model, "frozen_param_fragments"))
    buffers = {name for name in children(field(model, "buffer_names")).values() if type(name) is str}
    found |= {name: _widened(module[name]) for name in buffers if name in module}
    for alias, name in _ties(model, found, first.is_stage_3):
        if name in found:
            found[alias] = found[name]
    # Stage 1 does not list its frozen parameters. Stage 3 leaves an empty tensor in place of each parameter.
    unlisted = {name: value for name, value in module.items() if name not in found}
    hollow = [name for name, value in unlisted.items() if first.is_stage_3 and _is_placeholder(value)]
    if hollow:
        note(f"Parameters that no rank has saved were left out: {some(hollow, 5)}.", loss=True)
    found |= {name: value for name, value in unlisted.items() if name not in hollow}
    return Node(children={name: found[name] for name in (*module, *found) if name in found})


def _is_placeholder(value: Any) -> bool:
    return type(value) is Tensor and value.shape == (0,)


def _shapes_by_group(listed: Any) -> list[dict[Any, Shape]]:
    if type(listed) is not Node:
        raise unsupported("its model file has no param_shapes, as in DeepSpeed's first releases")
    return [_shapes(group) for group in (listed.values() if listed.kind.is_sequence else [listed])]


def _shapes(listed: Any) -> dict[Any, Shape]:
    return {name: counts_of(shape, f"the shape of '{name}'") for name, shape in children(listed).items()}


class _Flat:
    """Tensors as one sequence of elements."""

    def __init__(self, parts: Sequence[Tensor], what: str) -> None:
        self.dtype = parts[0].dtype
        self._width = dtypes.itemsize(self.dtype)
        if not self._width or any(part.dtype != self.dtype for part in parts):
            raise Damaged(f"the parts of {what} differ in their dtype", remedy=OTHER_SAVES)
        self._data = Data.join(part.data for part in parts)
        self.size = self._data.size // self._width

    def part(self, start: int, count: int) -> Tensor:
        return Tensor(self.dtype, (count,), self._data.slice(start * self._width, (start + count) * self._width))


def _from_slices_of_groups(
    groups: list[dict[Any, Shape]], partitions: Sequence[Partition]
) -> Iterator[tuple[Any, Tensor]]:
    first = partitions[0]
    if len(groups) != len(first.groups):
        raise Damaged(f"its model has {len(groups)} groups, and {first.file} {len(first.groups)}", remedy=OTHER_SAVES)
    for index, shapes in enumerate(groups):
        flat = _Flat([partition.groups[index] for partition in partitions], f"group {index}")
        listed = field(first.paddings, index)
        paddings = (0,) * len(shapes) if listed is None else counts_of(listed, "a group's paddings")
        sizes = [math.prod(shape) for shape in shapes.values()]
        needed, alignment = sum(sizes) + sum(paddings), 2 * first.count
        if len(paddings) != len(shapes) or ceil_div(needed, alignment) != ceil_div(flat.size, alignment):
            raise Damaged(
                f"group {index} needs {needed:,} elements, and its ranks have {flat.size:,}", remedy=OTHER_SAVES
            )
        start = 0
        for (name, shape), size, padding in zip(shapes.items(), sizes, paddings, strict=True):
            yield name, flat.part(start, size).reshape(shape)
            start += size + padding


def _from_slices_of_parameters(
    groups: list[dict[Any, Shape]], partitions: Sequence[Partition]
) -> Iterator[tuple[Any, Tensor]]:
    shapes = [(name, shape) for group in groups for name, shape in group.items()]
    sizes = [ceil_div(math.prod(shape), len(partitions)) for _, shape in shapes]
    flats = [_Flat(partition.groups, partition.file) for partition in partitions]
    for partition, flat in zip(partitions, flats, strict=True):
        if flat.size != sum(sizes):
            raise Damaged(f"{partition.file} has {flat.size:,} elements, not {sum(sizes):,}", remedy=OTHER_SAVES)
    start = 0
    for (name, shape), size in zip(shapes, sizes, strict=True):
        yield name, _without_padding([flat.part(start, size) for flat in flats], name, shape)
        start += size


def _frozen_in_stage_3(model: Any, models: Callable[[], list[Any]]) -> Iterator[tuple[Any, Tensor]]:
    shapes = _shapes(field(model, "frozen_param_shapes"))
    ranks = models() if shapes else []
    for name, shape in shapes.items():
        slices = [field(each, "frozen_param_fragments", name) for each in ranks]
        size = ceil_div(math.prod(shape), len(ranks))
        for rank, part in enumerate(slices):
            if type(part) is not Tensor or math.prod(part.shape) != size:
                raise Damaged(f"the model file of rank {rank} lacks its {size:,} elements of '{name}'")
        yield name, _without_padding(slices, name, shape)


def _without_padding(slices: list[Tensor], name: Any, shape: Shape) -> Tensor:
    return _Flat(slices, f"'{name}'").part(0, math.prod(shape)).reshape(shape)


def _widened(buffer: Any) -> Any:
    if type(buffer) is Tensor and buffer.dtype in ("float16", "bfloat16"):
        return Tensor.from_function(methodcaller("astype", "float32"), buffer, dtype="float32", elementwise=True)
    return buffer


def _ties(model: Any, found: dict[Any, Any], is_stage_3: bool) -> Iterator[tuple[Any, Any]]:
    """Each alias, with the name that its tensor is stored under."""
    if not is_stage_3:  # before `shared_params`, only the module's own tensors showed it
        tensors = {name: each for name, each in children(field(model, "module")).items() if type(each) is Tensor}
        stored = {tensor: name for name, tensor in tensors.items() if name in found}
        yield from [
            (name, stored[tensor]) for name, tensor in tensors.items() if name not in found and tensor in stored
        ]
    for alias, name in children(field(model, "shared_params")).items():
        if type(name) is str:
            yield alias, name
