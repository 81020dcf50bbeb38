"""Transforms that rearrange the elements of one tensor at a time. Without a pattern, each takes every tensor."""

import math
from collections.abc import Callable

from ckport import Checkpoint, Error, Pattern, Tensor, Transform, note

from ..messages import listed
from .common import checked_axis, chosen, is_named, member


def transpose(axes: tuple[int, ...], *patterns: Pattern, optional: bool = False) -> Transform:
    """Put the axes in the order AXES, as NumPy's `transpose` does.

    Example: -t 'transpose 2,3,1,0 conv*.weight'
    """

    def change(tensor: Tensor) -> Tensor:
        if len(axes) != len(tensor.shape):
            raise Error(f"{tensor} does not have {len(axes)} axes", remedy="Add a pattern that leaves it out.")
        return tensor.transpose(axes)

    return _each(change, patterns, optional)


def reshape(shape: tuple[int, ...], *patterns: Pattern, optional: bool = False) -> Transform:
    """Give the same elements, in C order, another SHAPE. One size may be -1; () is a scalar's shape.

    Example: -t 'reshape 768,12,-1 **/query/kernel'
    """
    if shape.count(-1) > 1 or any(size < -1 for size in shape):
        raise Error(f"{list(shape)} is not a shape", remedy="Only one size may be negative, and that is -1.")
    known = math.prod(size for size in shape if size != -1)

    def change(tensor: Tensor) -> Tensor:
        count = math.prod(tensor.shape)
        if -1 in shape and (not known or count % known):
            raise Error(f"{tensor} cannot take the shape {list(shape)}.")
        return tensor.reshape(count // known if size == -1 else size for size in shape)

    return _each(change, patterns, optional)


def index(n: int, *patterns: Pattern, axis: int = 0, optional: bool = False) -> Transform:
    """Keep element N of the first axis, and remove that axis: a member of an ensemble, or one device's replica.

    A tensor without axes stays as it is, unless a pattern names it.

    Example: -t 'index 0 opt_state'
    """

    def apply(ckpt: Checkpoint) -> Checkpoint:
        paths = chosen(ckpt, patterns, optional)
        scalars = {path: None for path in paths if not ckpt.tensors[path].shape and not is_named(path, patterns)}
        if 0 < len(scalars) < len(paths):
            note(f"index left scalars unchanged: {listed(scalars)}.")
            paths = [path for path in paths if path not in scalars]
        return ckpt.map_tensors(lambda tensor: member(tensor, n, axis), paths)

    return apply


def merge_axes(a: int, b: int, *patterns: Pattern, optional: bool = False) -> Transform:
    """Merge the axes from A to B, as `torch.flatten(x, A, B)` does.

    Example: -t 'merge-axes 1 2'
    """

    def change(tensor: Tensor) -> Tensor:
        first, last, shape = checked_axis(tensor, a), checked_axis(tensor, b), tensor.shape
        if first >= last:
            raise Error(f"axis {a} of {tensor} does not come before axis {b}", remedy="To reorder axes, use transpose.")
        return tensor.reshape((*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))

    return _each(change, patterns, optional)


def _each(change: Callable[[Tensor], Tensor], patterns: tuple[Pattern, ...], optional: bool) -> Transform:
    return lambda ckpt: ckpt.map_tensors(change, chosen(ckpt, patterns, optional))
