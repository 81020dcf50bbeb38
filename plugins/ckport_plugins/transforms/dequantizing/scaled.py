"""FP8 and int8 weights that are multiplied by a scale: one in all, or one for each channel, group or block."""

import math
from collections.abc import Iterator

from ckport import Checkpoint, Path, Tensor, note

from ...messages import at_path
from ...tensors import ceil_div
from .arithmetic import Groups, affine, matrix, repeated
from .settings import method_of, weight_settings
from .weights import Settings, Weight, beside, misfit, name_of, needed

_USUAL_BLOCK = (128, 128)


def scaled(ckpt: Checkpoint, settings: Settings) -> Iterator[Weight]:
    for path, codes in ckpt.tensors.items():
        is_float8 = codes.dtype.startswith(("float8_e4", "float8_e5"))
        if not (is_float8 or codes.dtype == "int8") or len(codes.shape) < 2:
            continue
        name = name_of(path)
        # Despite its name, the weight is multiplied by scale_inv too.
        names = [f"{name}_scale_inv", f"{name}_scale"]
        if is_float8 and name == "weight":
            names += ["scale", "scale_weight"]
        found = [beside(path, each) for each in names if beside(path, each) in ckpt.tensors]
        is_promised = is_float8 and name == "weight" and bool(method_of(settings))
        if found or is_promised:
            with at_path(path):
                yield _weight(ckpt, path, found[0] if found else beside(path, names[0]), settings)


def _weight(ckpt: Checkpoint, path: Path, scale_path: Path, settings: Settings) -> Weight:
    codes, scales = ckpt.tensors[path], needed(ckpt, scale_path)
    zero_path, index_path = (beside(path, f"{name_of(path)}_{word}") for word in ("zero_point", "g_idx"))
    zeros, index = ckpt.tensors.get(zero_path), ckpt.tensors.get(index_path)
    layout = _layout(codes, scales, settings)
    zeros_fit = zeros is None or zeros.shape == scales.shape
    index_fits = index is None or index.shape == codes.shape[-1:]
    if layout is None or not zeros_fit or not index_fits:
        raise misfit("a scaled weight", weight=codes, scale=scales, zero_point=zeros, g_idx=index)
    (stack, rows, columns), (height, width) = layout

    def for_each_row(grid: Tensor) -> Tensor:
        grid = grid.reshape((stack, ceil_div(rows, height), ceil_div(columns, width)))
        return matrix(repeated(grid, height, axis=1).slice(1, 0, rows))

    codes_by_row = codes.reshape((stack * rows, columns))
    values = affine(codes_by_row, for_each_row(scales), for_each_row(zeros) if zeros else 0, Groups(width, index))
    return Weight(path, values.reshape(codes.shape), (path, scale_path, zero_path, index_path))


def _layout(codes: Tensor, scales: Tensor, settings: Settings) -> tuple[tuple[int, int, int], tuple[int, int]] | None:
    """The weight as a stack of matrices, and the height and width of the block that has one scale."""
    if not codes.nbytes or not scales.nbytes:
        return None
    *leading, rows, columns = codes.shape
    count = math.prod(scales.shape)
    if count == 1:
        return (1, math.prod(leading) * rows, columns), (math.prod(leading) * rows, columns)
    if count == scales.shape[0] == codes.shape[0]:  # for each output channel, or for each expert
        inner_rows = math.prod(codes.shape[1:-1])
        return (count, inner_rows, columns), (inner_rows, columns)
    if len(scales.shape) != len(codes.shape) or list(scales.shape[:-2]) != leading:
        return None
    block = _block((rows, columns), (scales.shape[-2], scales.shape[-1]), settings)
    return None if block is None else ((math.prod(leading), rows, columns), block)


def _block(shape: tuple[int, int], grid: tuple[int, int], settings: Settings) -> tuple[int, int] | None:
    """Blocks at the edges may be short, so the grid of scales alone does not tell their size."""

    def fits(block: tuple[int, int]) -> bool:
        return min(block) > 0 and tuple(map(ceil_div, shape, block)) == grid

    stated = [settings.get("weight_block_size"), *weight_settings(settings, "block_structure")]
    stated += [[1, size] for size in weight_settings(settings, "group_size")]
    for block in stated:
        match block:
            case [int(height), int(width)] if fits((height, width)):
                return height, width
    divides = not any(size % count for size, count in zip(shape, grid, strict=True))
    even = (shape[0] // grid[0], shape[1] // grid[1]) if divides else None
    if even is not None and 1 in even:  # a scale for each row or each column
        return even
    if any(stated):
        return None
    assumed = _USUAL_BLOCK if fits(_USUAL_BLOCK) else even
    if assumed is not None:
        note(f"No config gives the size of the blocks, so {assumed[0]} by {assumed[1]} was assumed. config= names one.")
    return assumed
