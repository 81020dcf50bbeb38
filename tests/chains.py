"""Random chains of steps, each done both to a `Tensor` and to its NumPy array."""

import itertools
import math

import numpy as np

from ckport import Tensor


def transpose(rng, tensor, array):
    order = rng.permutation(array.ndim).tolist()
    return tensor.transpose(order), array.transpose(order)


def flip(rng, tensor, array):
    axis = int(rng.integers(array.ndim))
    return tensor.flip(axis), np.flip(array, axis)


def cut(rng, tensor, array):
    axis = int(rng.integers(array.ndim))
    start = int(rng.integers((array.shape[axis] + 1) // 2))
    stop = int(rng.integers(array.shape[axis] // 2, array.shape[axis])) + 1
    return tensor.slice(axis, start, stop), array.take(range(start, stop), axis)


def split_axis(rng, tensor, array):
    axis = int(rng.integers(array.ndim))
    size = array.shape[axis]
    outer = int(rng.choice([each for each in range(1, size + 1) if size % each == 0]))
    shape = (*array.shape[:axis], outer, size // outer, *array.shape[axis + 1 :]) if array.ndim < 5 else array.shape
    return tensor.reshape(shape), array.reshape(shape)


def reshape(rng, tensor, array):
    shape = rng.permutation(array.shape).tolist()
    if len(shape) > 2:
        shape[:2] = [math.prod(shape[:2])]
    return tensor.reshape(shape), array.reshape(shape)


def widen(rng, tensor, array):
    dtype, offset = str(rng.choice(["int32", "int64"])), int(rng.integers(9))

    def function(block):
        return block.astype(dtype) + offset

    return Tensor.from_function(function, tensor, dtype=dtype, elementwise=True), function(array)


def parts(rng, tensor, array):
    """Three parts along an axis. Each gets a function of its own, as from `cast`."""
    axis = int(rng.integers(array.ndim))
    edges = sorted({0, *rng.integers(array.shape[axis], size=2).tolist(), array.shape[axis]})
    found = []
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        part = Tensor.from_function(
            lambda block, n=number: block + n, tensor.slice(axis, start, stop), elementwise=True
        )
        found.append((part, array.take(range(start, stop), axis) + number))
    return axis, found


def rejoin(rng, tensor, array):
    axis, found = parts(rng, tensor, array)
    tensors, arrays = zip(*reversed(found), strict=True)
    return Tensor.concat(tensors, axis), np.concatenate(arrays, axis)


def restack(rng, tensor, array):
    """Unstack the shortest axis, and stack the layers on another."""
    old, new = int(np.argmin(array.shape)), int(rng.integers(array.ndim))
    if array.shape[old] > 16:
        return tensor, array
    shape = list(np.delete(array.shape, old))
    shape.insert(new, 1)
    layers = [tensor.slice(old, index, index + 1).reshape(shape) for index in range(array.shape[old])]
    return Tensor.concat(layers, new), np.moveaxis(array, old, new)


def add_mirror(rng, tensor, array):
    mirror, mirrored = flip(rng, tensor, array)
    return Tensor.from_function(np.add, tensor, mirror, elementwise=True), array + mirrored


#: These use each element once, and keep to axes that describe the stored order.
MOVES = [transpose, transpose, flip, widen, rejoin, restack]
STEPS = [*MOVES, cut, cut, split_axis, reshape, add_mirror]


def chain(rng, tensor, array, steps=STEPS, most=6):
    for _ in range(rng.integers(1, most + 1)):
        tensor, array = steps[rng.integers(len(steps))](rng, tensor, array)
    return tensor, array
