"""The factory's typed signature is the spec's parser, and its docstring is the help."""

from ckport import Checkpoint, Pattern, Tensor, Transform, dtypes


def scale(factor: float, *patterns: Pattern, optional: bool = False) -> Transform:
    """Multiply the floating-point tensors that match, or all of them, by FACTOR.

    Example: -t 'npydir-scale 0.5 params/**'
    """

    def times(tensor: Tensor) -> Tensor:
        if not dtypes.is_float(tensor.dtype):
            return tensor
        # Nothing is read here. The function runs later, on one block at a time.
        return Tensor.from_function(lambda block: (block * factor).astype(block.dtype), tensor, elementwise=True)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        return ckpt.map_tensors(times, ckpt.match(*patterns, optional=optional) if patterns else None)

    return apply
