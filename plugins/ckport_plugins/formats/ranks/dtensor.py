"""Where a DTensor's local tensor lies in the whole. FSDP 2 and tensor parallelism save these.

A pickled one has `_local_tensor` and `_spec`. The spec has the whole shape, the mesh with this rank's coordinate, and a
placement for each axis of the mesh. The fields are torch's private ones, so what is not understood is refused.
"""

import math
from collections.abc import Iterator
from itertools import accumulate, product
from typing import Any, NamedTuple

from ckport import Damaged, Error, Node, Tensor, argument, check_limit

from ...tensors import ceil_div
from ..common.pieces import Piece, Shape, Share
from .trees import children, class_of, count_of, counts_of, field


class _Cut(NamedTuple):
    """An axis of the mesh that shards an axis of the tensor."""

    mesh_axis: int
    size: int  # of that axis of the mesh
    coordinate: int  # this rank's
    split_factor: int  # the rank takes its chunk of each of so many parts; 1 for a plain Shard


def share_of_dtensor(dtensor: Node, file: str) -> Share:
    local, spec = dtensor.get("_local_tensor"), dtensor.get("_spec")
    if type(local) is not Tensor:
        raise _not_understood(f"its local tensor is a {class_of(local) or type(local).__name__}")
    stated = field(spec, "tensor_meta", 0) if field(spec, "tensor_meta") else field(spec, "shape")
    shape = counts_of(stated, "its shape")
    mesh = _mesh_shape(field(spec, "mesh"))
    if "_coordinate_on_dim" not in children(field(spec, "mesh")):
        raise _not_understood("its mesh does not give the rank's coordinate")
    if field(spec, "mesh", "_coordinate_on_dim") is None:  # this rank is not on the mesh
        return Share(shape, local.dtype, [], math.prod(mesh))
    cuts = _cuts(spec, mesh, len(shape))
    held = [_held(size, _in_order(spec, axis, cuts[axis])) for axis, size in enumerate(shape)]
    expected = tuple(sum(map(len, ranges)) for ranges in held)
    if not math.prod(expected) and not math.prod(local.shape):  # an empty shard comes in several shapes
        return Share(shape, local.dtype, [], math.prod(mesh))
    if local.shape != expected:
        raise Damaged(f"its local tensor is {local}, where its placements give the shape {list(expected)}")
    return Share(shape, local.dtype, list(_pieces(local, held, file)), math.prod(mesh))


def _not_understood(what: str) -> Error:
    remedy = f"Save it with torch.distributed.checkpoint, or open one file with {argument('src_format', 'torch')}."
    return Error(f"{what}, so ckport cannot join it", remedy=remedy)


def _mesh_shape(mesh: Any) -> Shape:
    """Older releases keep a tensor of the ranks. Newer ones keep a layout, where an axis may have factors."""
    if type(ranks := field(mesh, "mesh")) is Tensor:
        return ranks.shape
    if type(axes := field(mesh, "_layout", "axes")) is Node:
        return tuple(_product(field(axis, "shape")) for axis in axes.values())
    if (sizes := field(mesh, "_layout", "shape")) is not None:
        return tuple(map(_product, sizes.values() if type(sizes) is Node else [sizes]))
    raise _not_understood("its mesh does not give its shape")


def _product(factors: Any) -> int:
    size = math.prod(map(_product, factors.values())) if type(factors) is Node else factors
    return count_of(size, "the shape of its mesh")


def _cuts(spec: Any, mesh: Shape, axes: int) -> list[list[_Cut]]:
    """For each axis of the tensor, the axes of the mesh that shard it."""
    placements = list(children(field(spec, "placements")).values())
    coordinates = counts_of(field(spec, "mesh", "_coordinate_on_dim"), "its coordinate")
    if not len(placements) == len(coordinates) == len(mesh) or any(map(int.__ge__, coordinates, mesh)):
        raise Damaged(f"its placements or its coordinate do not fit its mesh, {list(mesh)}")
    cuts: list[list[_Cut]] = [[] for _ in range(axes)]
    for mesh_axis, placement in enumerate(placements):
        name = class_of(placement)
        if "Partial" in name and mesh[mesh_axis] > 1:
            raise Error(
                "its placement is Partial, so the ranks hold terms that were yet to be reduced",
                remedy="Redistribute it to Replicate or Shard before saving.",
            )
        if name in ("Shard", "_StridedShard"):
            axis = field(placement, "dim")
            factor = count_of(placement.get("split_factor", 1), "its split factor")
            if type(axis) is not int or not -axes <= axis < axes or not factor:
                raise Damaged("one of its placements is malformed")
            cuts[axis].append(_Cut(mesh_axis, mesh[mesh_axis], coordinates[mesh_axis], factor))
        elif name not in ("Replicate", "Partial"):
            raise _not_understood(f"it has the placement {name or placement!r:.80}")
    return cuts


def _in_order(spec: Any, axis: int, cuts: list[_Cut]) -> list[_Cut]:
    """The cuts of one axis in the order in which they were made: that of the mesh, unless the spec says more."""
    if field(spec, "use_strided_shard_as_shard_order") is not False and (order := _order_by_factors(cuts)) is not None:
        return order
    for entry in children(field(spec, "shard_order")).values():
        if field(entry, 0) == axis:
            mesh_axes = counts_of(field(entry, 1), "its shard order")
            if sorted(mesh_axes) == [cut.mesh_axis for cut in cuts]:
                return sorted(cuts, key=lambda cut: mesh_axes.index(cut.mesh_axis))
    return cuts


def _order_by_factors(cuts: list[_Cut]) -> list[_Cut] | None:
    """The plain cuts that strided ones stand for, if they do.

    FSDP shards what tensor parallelism has sharded already, though its axis of the mesh comes first. It says so by a
    split factor: the number of chunks that there were before its own cut.
    """
    order: list[_Cut] = []
    for cut in reversed(cuts):
        chunks_before = list(accumulate((each.size for each in order), int.__mul__, initial=1))
        if cut.split_factor not in chunks_before:
            return None
        order.insert(chunks_before.index(cut.split_factor), cut._replace(split_factor=1))
    return order


def _held(size: int, cuts: list[_Cut]) -> list[range]:
    """The indices along an axis that are left to the rank, in their local order."""
    held = [range(size)]
    for cut in cuts:
        check_limit("leaves", cut.split_factor * len(held), "pieces of one tensor")
        positions = range(sum(map(len, held)))
        parts = (_chunk(positions, cut.split_factor, index) for index in range(cut.split_factor))
        held = [each for part in parts for each in _at(held, _chunk(part, cut.size, cut.coordinate))]
    return held


def _chunk(whole: range, count: int, index: int) -> range:
    """As torch.chunk cuts: each is rounded up, so the last ones may be short or empty."""
    size = ceil_div(len(whole), count)
    return whole[index * size : (index + 1) * size]


def _at(ranges: list[range], positions: range) -> Iterator[range]:
    """What lies at these positions of the ranges, taken as one sequence."""
    for each, start in zip(ranges, accumulate(map(len, ranges), initial=0), strict=False):
        if part := each[max(positions.start - start, 0) : max(positions.stop - start, 0)]:
            yield part


def _pieces(local: Tensor, held: list[list[range]], file: str) -> Iterator[Piece]:
    check_limit("leaves", math.prod(map(len, held)), "pieces of one tensor")
    placed = [list(zip(ranges, accumulate(map(len, ranges), initial=0), strict=False)) for ranges in held]
    for box in product(*placed):
        piece = local
        for axis, (indices, local_start) in enumerate(box):
            if len(indices) < local.shape[axis]:
                piece = piece.slice(axis, local_start, local_start + len(indices))
        yield Piece(tuple(indices.start for indices, _ in box), piece, file)
