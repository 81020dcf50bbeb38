"""How each kind of layer lays out its weight in torch and in Flax.

kind              torch                Flax
linear            (out, in)            kernel (in, out)
conv1d            (in, out)            kernel (in, out)          GPT-2's Conv1D, which is no convolution
embedding         (words, features)    embedding, the same
conv              (out, in/groups, …)  kernel (…, in/groups, out)
conv_transpose    (in, out, …)         kernel (…, in, out), flipped along each axis of space
transpose_kernel  (in, out, …)         kernel (…, out, in)       ConvTranspose(transpose_kernel=True)
norm              (features…)          scale, the same
"""

import math
from dataclasses import dataclass

from ckport import Tensor

Shape = tuple[int, ...]

#: What each option says that a layer is.
MEANINGS = {
    "linear": "a Linear",
    "conv1d": "GPT-2's Conv1D",
    "embedding": "an Embedding",
    "conv": "a Conv",
    "conv_transpose": "a ConvTranspose",
    "transpose_kernel": "a ConvTranspose that has transpose_kernel=True in Flax",
    "norm": "the scale of a norm",
}


@dataclass(frozen=True)
class Layout:
    kind: str
    leaf: str  # the name in Flax
    axes: tuple[int, ...]  # for each axis in Flax, the one in torch
    outputs: int | None = None  # the axis in torch that is as long as the bias
    flipped: bool = False

    @property
    def effect(self) -> tuple[object, ...]:
        return self.leaf, self.axes, self.flipped

    def flax_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.axes)

    def torch_shape(self, shape: Shape) -> Shape:
        return tuple(shape[self.axes.index(axis)] for axis in range(len(shape)))

    def links(self, torch: Shape, flax: Shape) -> bool:
        """Whether the shapes agree. A DenseGeneral, as in attention, splits a side of the matrix into heads."""
        moved = self.flax_shape(torch)
        if self.leaf == "kernel" and len(torch) == 2:
            return any((math.prod(flax[:at]), math.prod(flax[at:])) == moved for at in range(1, len(flax)))
        return moved == flax

    def allows_bias(self, torch: Shape, bias: Shape) -> bool:
        if self.outputs is None:
            return self.leaf == "scale" and bias == torch
        return bias != torch and math.prod(bias) == torch[self.outputs]

    def to_flax(self, tensor: Tensor) -> Tensor:
        return self._flip(_transposed(tensor, self.axes))

    def to_torch(self, tensor: Tensor) -> Tensor:
        return _transposed(self._flip(tensor), tuple(map(self.axes.index, range(len(self.axes)))))

    def _flip(self, kernel: Tensor) -> Tensor:
        for axis in range(len(kernel.shape) - 2) if self.flipped else ():
            kernel = kernel.flip(axis)
        return kernel


def layouts(rank: int) -> list[Layout]:
    """The layouts of a torch weight with this many axes, the most common first."""
    space, norm = tuple(range(2, rank)), Layout("norm", "scale", tuple(range(rank)))
    if rank == 2:
        dense = [Layout("linear", "kernel", (1, 0), 0), Layout("conv1d", "kernel", (0, 1), 1)]
        return [*dense, Layout("embedding", "embedding", (0, 1)), norm]
    convolutions = [
        Layout("conv", "kernel", (*space, 1, 0), 0),
        Layout("conv_transpose", "kernel", (*space, 0, 1), 1, flipped=True),
        Layout("transpose_kernel", "kernel", (*space, 1, 0), 1),
    ]
    return [*convolutions, norm] if space else [norm]


def _transposed(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    return tensor if list(axes) == sorted(axes) else tensor.transpose(axes)
